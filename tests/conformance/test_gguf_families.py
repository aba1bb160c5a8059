"""Each family as GGUF: against llama.cpp's converter and quantizer, and loaded by llama.cpp."""

import functools

import llama_cpp
import numpy as np
import pytest
import transformers
from gguf_models import FAMILIES, PROSE, reference_logits, write_family
from harness import graftfs, mounted
from llama_cpp import differing

MIXES = ["gguf-q8_0", "gguf-q4_0", "gguf-q4_k_s", "gguf-q4_k_m", "gguf-q5_k_m", "gguf-q6_k"]
WITH_SPECIAL_TOKENS = f"<|im_start|>user\n{PROSE}<|im_end|>\n<|im_start|> 42 <think>"
# Computed with exp or pow.
INEXACT = ("ssm_a", "rope_freqs.weight")
# llama.cpp does not read these. It would read general.name only for Phi-3, whose ids are checked.
UNREAD = ("general.", "tokenizer.ggml.add_sep_token")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda family: write_family(tmp_path_factory.mktemp("tiny"), family))


def exported(source, out, scheme, *flags):
    graftfs("export", source, out, *flags, "--quantize", scheme, "--strict")
    return out


def assert_same_tensors(ours, theirs):
    for name in differing(ours, theirs):
        assert name.endswith(INEXACT) and ours[name][:2] == theirs[name][:2], name
        np.testing.assert_allclose(*(np.frombuffer(side[name][2], np.float32) for side in (ours, theirs)), rtol=1e-5)


def assert_answers_like(folder, model, scratch, tolerance=0.01):
    logits, ids = llama_cpp.last_logits(model, PROSE, scratch)
    expected = reference_logits(folder, ids)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_what_the_converter_writes(family, made, tmp_path):
    source, pre = made(family), FAMILIES[family][1]
    keys, tensors = llama_cpp.read(exported(source, tmp_path / "ours.gguf", "gguf-bf16"))
    their_keys, their_tensors = llama_cpp.read(llama_cpp.convert(source, tmp_path / "theirs.gguf", pre=pre))
    assert_same_tensors(tensors, their_tensors)
    read = {name: value for name, value in their_keys.items() if not name.startswith(UNREAD)}
    for name in ("general.architecture", "general.file_type", "general.quantization_version"):
        read[name] = their_keys[name]
    assert {name: keys.get(name) for name in read} == read


@pytest.mark.parametrize("family", FAMILIES)
def test_each_mix_is_what_llama_quantize_writes(family, made, tmp_path):
    whole = exported(made(family), tmp_path / "bf16.gguf", "gguf-bf16")
    for mix in MIXES:
        keys, tensors = llama_cpp.read(exported(made(family), tmp_path / f"{mix}.gguf", mix))
        their_keys, their_tensors = llama_cpp.read(llama_cpp.quantize(whole, tmp_path / "theirs.gguf", mix))
        # ggml writes a matrix of one row as a vector.
        for side in (tensors, their_tensors):
            side |= {name: (kind, [n for n in shape if n > 1], data) for name, (kind, shape, data) in side.items()}
        assert (mix, differing(tensors, their_tensors), differing(keys, their_keys)) == (mix, [], [])


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_answers_as_transformers_does(family, made, tmp_path, mnt):
    source = made(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    with mounted(source, mnt, "--quantize", "gguf-f16", "--for", "llama.cpp"):
        assert [path.name for path in mnt.glob("[!.]*")] == ["model.gguf"]
        for text in (PROSE, WITH_SPECIAL_TOKENS):
            assert llama_cpp.token_ids(mnt / "model.gguf", text) == tokenizer.encode(text)
        assert_answers_like(source, mnt / "model.gguf", tmp_path)
