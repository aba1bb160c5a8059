"""GGUF files as sources, written and read back by llama.cpp's own Python package."""

import hashlib
import struct

import llama_cpp
import numpy as np
import pytest
from harness import graftfs, random_bf16, refusal, report, write_model, write_recipe
from llama_cpp import Type, ValueType, gguf, values_of

KEYS = {
    "llama.block_count": (ValueType.UINT32, 3),
    "llama.embedding_length": (ValueType.UINT32, 256),
    "llama.feed_forward_length": (ValueType.INT32, [10, 11, 12]),
    "llama.rope.freq_base": (ValueType.FLOAT32, 1e4),
    "general.name": (ValueType.STRING, "tiny"),
    "own.small": (ValueType.INT8, -3),
    "own.large": (ValueType.UINT64, 2**63),
    "tokenizer.ggml.tokens": (ValueType.STRING, ["a", "é", "\x1b[31m"]),
    "tokenizer.ggml.eos_token_id": (ValueType.UINT32, 2),
    "tokenizer.ggml.add_bos_token": (ValueType.BOOL, True),
    "tokenizer.chat_template": (ValueType.STRING, "{{ broken"),
}


def weights(seed=0):
    random = np.random.default_rng(seed)
    tensors = {"token_embd.weight": random.standard_normal((3, 256)).astype(np.float16)}
    for block in range(3):
        values = random.standard_normal((5, 256), np.float32)
        tensors[f"blk.{block}.attn_norm.weight"] = values[0, :7]
        tensors[f"blk.{block}.attn_q.weight"] = (Type.Q8_0, gguf.quantize(values, Type.Q8_0))
        tensors[f"blk.{block}.ffn_up.weight"] = (
            Type.IQ4_XS,
            random.integers(64, size=(3, 136), dtype=np.uint8),
        )
    return tensors


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return llama_cpp.write(tmp_path / "source" / "tiny.gguf", KEYS, weights())


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "parts").mkdir()
    llama_cpp.write(tmp_path / "parts" / "tiny.gguf", KEYS, weights(), split_max_tensors=4)
    return sorted((tmp_path / "parts").iterdir())


def shown(tmp_path, target, *flags):
    """The keys and tensors of a view."""
    (out := tmp_path / "out.gguf").unlink(missing_ok=True)
    graftfs("export", target, out, *flags)
    return llama_cpp.read(out)


def with_metadata(source, metadata):
    return write_recipe(
        source.parent.parent / "recipe.json", {"from": source, "output": {"metadata": metadata}}
    )


def test_an_unchanged_file_is_served_whole_however_it_is_named(source, tmp_path):
    for name in ("mmproj-F16.gguf", "imatrix.gguf", "._tiny.gguf", "README.md"):
        (source.parent / name).write_text("other")
    (blob := tmp_path / "sha256-0123").write_bytes(source.read_bytes())
    for number, target in enumerate([source, source.parent, blob]):
        [view] = report("plan", target)["views"]
        assert [(file["path"], file["served"]) for file in view["files"]] == [
            ("model.gguf", "whole")
        ]
        graftfs("export", target, tmp_path / str(number))
        assert (tmp_path / str(number) / "model.gguf").read_bytes() == source.read_bytes()
    assert "mmproj-F16.gguf" in report("plan", source.parent)["views"][0]["hidden"]


def test_ls_gives_types_shapes_and_keys(source):
    [view] = report("ls", source)["views"]
    keys, tensors = llama_cpp.read(source)
    assert {
        each["name"]: (each["dtype"], each["shape"], each["bytes"]) for each in view["tensors"]
    } == {name: (kind, shape, len(data)) for name, (kind, shape, data) in tensors.items()}
    assert view["metadata"] == values_of(keys)
    assert "blk.[0-2].ffn_up.weight" in graftfs("ls", source).stdout


@pytest.mark.parametrize("alignment", [8, 32, 8192])
def test_strip_rename_and_graft_are_copies(alignment, tmp_path):
    keys = KEYS | {"general.alignment": (ValueType.UINT32, alignment)}
    source, donor = (
        llama_cpp.write(tmp_path / f"{seed}.gguf", keys, weights(seed)) for seed in (0, 1)
    )
    flags = [
        "--strip",
        "blk.1.attn_q.weight",
        "--rename",
        "token_embd.*=output.*",
        "--graft",
        f"token_embd.*={donor}",
    ]
    expected_keys, expected = llama_cpp.read(source)
    del expected["blk.1.attn_q.weight"]
    expected["output.weight"] = expected["token_embd.weight"]
    expected["token_embd.weight"] = llama_cpp.read(donor)[1]["token_embd.weight"]
    assert shown(tmp_path, source, *flags) == (expected_keys, expected)
    assert report("plan", source, *flags)["bytes"]["computed"] == 0
    graftfs("verify", tmp_path / "out.gguf")


def test_layers_moves_the_keys_that_have_a_value_for_each_block(source, tmp_path):
    keys, tensors = shown(tmp_path, source, "--layers", "2,0")
    assert values_of(keys)["llama.block_count"] == 2
    assert keys["llama.feed_forward_length"] == (["ARRAY", "INT32"], [12, 10])
    assert values_of(keys)["tokenizer.ggml.tokens"] == KEYS["tokenizer.ggml.tokens"][1]
    assert tensors["blk.0.ffn_up.weight"] == llama_cpp.read(source)[1]["blk.2.ffn_up.weight"]
    assert shown(tmp_path, source, "--strip", "blk.2.*") == shown(
        tmp_path, source, "--layers", "0-1"
    )
    assert "block 1 has no tensors" in refusal("plan", source, "--strip", "blk.1.*", "--strict")


def test_layers_says_what_it_guesses_of_another_architecture(tmp_path):
    source = llama_cpp.write(
        tmp_path / "odd.gguf", {"odd.block_count": (ValueType.UINT32, 3)}, weights(), "odd"
    )
    assert (
        "does not know the architecture 'odd'" in graftfs("plan", source, "--layers", "0,2").stderr
    )
    assert "architecture 'odd' may be quantized" in refusal(
        "plan", source, "--quantize", "gguf-q8_0"
    )


def test_metadata_keeps_types_drops_and_adds(source, tmp_path):
    (tmp_path / "good.jinja").write_text("{{ mended }}\n", "utf-8-sig", newline="\r\n")
    edits = {
        "tokenizer.chat_template": {"$text": "good.jinja"},
        "general.name": 1.5,
        "llama.rope.freq_base": 500000,
        "own.small": 100,
        "own.large": None,
        "llama.feed_forward_length": [1, 2, 3],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.eot_token_id": 1,
        "llama.rope.scaling.factor": 4,
        "own.ratio": 0.5,
        "own.words": ["x", 2],
        "own.debt": -(2**40),
    }
    keys, tensors = llama_cpp.read(source)
    del keys["own.large"]
    keys |= {
        "tokenizer.chat_template": (["STRING"], "{{ mended }}\n"),
        "general.name": (["STRING"], "1.5"),
        "llama.rope.freq_base": (["FLOAT32"], 5e5),
        "own.small": (["INT8"], 100),
        "llama.feed_forward_length": (["ARRAY", "INT32"], [1, 2, 3]),
        "tokenizer.ggml.add_bos_token": (["BOOL"], False),
        "tokenizer.ggml.eot_token_id": (["UINT32"], 1),
        "llama.rope.scaling.factor": (["FLOAT32"], 4),
        "own.ratio": (["FLOAT32"], 0.5),
        "own.words": (["ARRAY", "STRING"], ["x", "2"]),
        "own.debt": (["INT64"], -(2**40)),
    }
    assert shown(tmp_path, with_metadata(source, edits)) == (keys, tensors)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"own.small": 128}, "own.small: 128 is not a value of type i8"),
        ({"llama.block_count": -1}, "not a value of type u32"),
        ({"llama.block_count": 2.5}, "not a value of type u32"),
        ({"llama.rope.freq_base": "high"}, "not a value of type f32"),
        ({"tokenizer.ggml.add_bos_token": 1}, "not a value of type bool"),
        ({"llama.feed_forward_length": 1}, "it holds an array"),
        ({"tokenizer.ggml.eos_token_id": 3}, "one of the 3 tokens"),
        ({"general": {"name": "x"}}, "write a key in full"),
        ({"general.alignment": 48}, "a power of two"),
        ({"general.architecture": None}, "a model needs general.architecture"),
        ({"llama.rope.scaling.type": "dynamic"}, "llama.cpp knows none"),
        ({"general.name": "my-Phi3"}, "changes how llama.cpp tokenizes"),
        ({"split.count": 2}, "cannot set"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(edit, cause, source):
    message = refusal("plan", with_metadata(source, edit), "--strict")
    assert "recipe.json:1" in message and cause in message


def test_diff_tells_keys_renames_and_values(source, tmp_path):
    changed = weights() | {
        "blk.0.attn_q.weight": (Type.Q4_0, gguf.quantize(np.ones((5, 256), np.float32), Type.Q4_0))
    }
    changed["output.weight"] = changed.pop("token_embd.weight")
    other = llama_cpp.write(
        tmp_path / "other.gguf", KEYS | {"general.name": (ValueType.STRING, "\x1b[2J")}, changed
    )
    [view] = report("diff", source, other, "--values", status=1)["views"]
    assert view["renamed"] == [{"a": "token_embd.weight", "b": "output.weight"}]
    assert [(each["key"], each["b"]) for each in view["config"]] == [("general.name", "\x1b[2J")]
    [tensor] = view["changed"]
    before = gguf.dequantize(weights()["blk.0.attn_q.weight"][1], Type.Q8_0)
    assert tensor["values"]["max_error"] == pytest.approx(np.abs(before - 1).max())
    assert "\x1b" not in graftfs("diff", source, other, status=1).stdout


def test_verify_finds_a_scale_that_is_not_finite(tmp_path):
    tensors = weights()
    tensors["blk.1.attn_q.weight"][1][2, 34:36] = np.array([np.nan], np.float16).view(np.uint8)
    [fault] = report("verify", llama_cpp.write(tmp_path / "bad.gguf", KEYS, tensors), status=1)[
        "faults"
    ]
    assert fault["tensor"] == "blk.1.attn_q.weight" and "[2, 32]" in fault["message"]


def test_any_part_stands_for_the_whole(source, parts, tmp_path):
    assert len(parts) == 3
    for target in (*parts, parts[0].parent):
        assert shown(tmp_path, target) == llama_cpp.read(source)


def test_pins_cover_every_part_and_may_list_other_models(parts, tmp_path):
    lines = [f"{hashlib.sha256(part.read_bytes()).hexdigest()}  {part.name}\n" for part in parts]
    (tmp_path / "sums").write_text("".join(lines) + f"{'0' * 64}  tiny-Q2_K.gguf\n")
    recipe = write_recipe(tmp_path / "recipe.json", {"from": {"path": parts[0], "pins": "sums"}})
    graftfs("verify", recipe)
    parts[2].write_bytes(parts[2].read_bytes()[:-1] + b"x")
    assert parts[2].name in graftfs("verify", recipe, status=1).stdout


def test_parts_that_make_no_whole_are_refused(source, parts, tmp_path):
    other = tmp_path / "other.gguf"
    llama_cpp.write(other, KEYS, dict(list(weights().items())[:9]), split_max_tensors=4)
    good = parts[2].read_bytes()
    for content, cause in [
        (good[:-40], "truncated"),
        (parts[1].read_bytes(), "is in both"),
        (
            (tmp_path / "other-00003-of-00003.gguf").read_bytes(),
            "split.tensors.count is not the 9 tensors",
        ),
        (good.replace(b"split.no\2\0\0\0\2", b"split.no\2\0\0\0\1"), "does not make it part 3"),
    ]:
        parts[2].write_bytes(content)
        assert cause in refusal("ls", parts[0])
    alone = parts[0].rename(tmp_path / "renamed.gguf")
    assert "its split.count is 3" in refusal("ls", alone)
    for target in (parts[1], parts[1].parent):
        assert "split into 3 files, and tiny-00001-of-00003.gguf is missing" in refusal(
            "ls", target
        )
    (source.parent / "second.gguf").write_bytes(source.read_bytes())
    assert "several GGUF models" in refusal("ls", source.parent)


def put(after, skip, layout, value):
    """Overwrites the field that lies `skip` bytes after the first `after`."""

    def change(data):
        struct.pack_into(layout, data, data.index(after) + len(after) + skip, value)
        return data

    return change


Q = b"blk.0.attn_q.weight"
LIES = {
    "empty": (lambda data: b"", "truncated: only 0 bytes"),
    "pointer": (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "page": (lambda data: b"<!DOCTYPE html><html>", "HTML page"),
    "magic": (lambda data: b"GGML" + data[4:], "not GGUF"),
    "version": (put(b"GGUF", 0, "<I", 1), "GGUF version 1"),
    "big-endian": (put(b"GGUF", 0, ">I", 3), "big-endian"),
    "tensor count": (put(b"GGUF", 4, "<Q", 2**60), f"claims {2**60} tensors"),
    "fewer tensors": (put(b"GGUF", 4, "<Q", 9), "trailing bytes"),
    "key count": (put(b"GGUF", 12, "<Q", 2**40), f"claims {2**40} keys"),
    "key length": (put(b"GGUF", 20, "<Q", 2**63), "has a name of"),
    "string length": (put(b"general.name", 4, "<Q", 2**64 - 1), "key 'general.name': truncated"),
    "value type": (put(b"general.name", 0, "<I", 13), "unknown type of value 13"),
    "nested": (put(b"ggml.tokens", 4, "<I", 9), "array of arrays"),
    "array length": (
        put(b"forward_length", 8, "<Q", 2**62),
        "elements, which the file cannot hold",
    ),
    "same key": (
        lambda data: data.replace(b"own.small", b"own.large"),
        "'own.large' appears twice",
    ),
    "no architecture": (
        lambda data: data.replace(b"l.architecture", b"l.architectura"),
        "has no general.architecture",
    ),
    "same tensor": (lambda data: data.replace(b"blk.1.ffn", b"blk.0.ffn"), "appears twice"),
    "rank": (put(Q, 0, "<I", 5), "claims 5 axes"),
    "row": (put(Q, 4, "<Q", 250), "not whole blocks of 32"),
    "overflow": (put(Q, 12, "<Q", 2**63), "overflows"),
    "larger": (put(Q, 12, "<Q", 6), "but the tensors before it end at"),
    "type": (put(Q, 20, "<I", 4), "unknown ggml type 4"),
    "offset": (put(Q, 24, "<Q", 0), "its offset is 0"),
    "cut short": (lambda data: data[:-100], "truncated: 92 bytes of its tensors are missing"),
    "appended": (lambda data: data + bytes(5), "5 trailing bytes"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_damaged_file_is_refused_with_the_cause(lie, source):
    change, cause = LIES[lie]
    source.write_bytes(change(bytearray(source.read_bytes())))
    message = refusal("ls", source)
    assert "tiny.gguf" in message and cause in message


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("llama", {"general.type": (ValueType.STRING, "imatrix")}, "an imatrix"),
    ],
)
def test_companion_files_are_refused_by_name(architecture, keys, cause, tmp_path):
    assert cause in refusal(
        "ls", llama_cpp.write(tmp_path / "file.gguf", keys, weights(), architecture)
    )


def test_what_does_not_suit_gguf_is_refused(source, tmp_path):
    plain = write_model(tmp_path / "plain", {"token_embd.weight": random_bf16(0, 3, 256)})
    alien = llama_cpp.write(tmp_path / "alien.gguf", {}, weights(), "qwen2")
    narrow = llama_cpp.write(
        tmp_path / "narrow.gguf", {"llama.embedding_length": (ValueType.UINT32, 64)}, weights()
    )
    for target, flags, cause in [
        (source, ["--cast", "f32"], "does not work on GGUF"),
        (source, ["--step", "config: {set: {a: 1}}"], "metadata"),
        (source, ["--quantize", "fp8"], "schemes that start with gguf-"),
        (source, ["--rename", f"token_embd.weight={'x' * 64}"], "63 bytes in a name"),
        (source, ["--graft", f"*={plain}"], "only the target is GGUF"),
        (plain, ["--graft", f"blk.*={source}"], "only the donor is GGUF"),
        (source, ["--graft", f"*={alien}"], "architecture is qwen2"),
        (source, ["--graft", f"*={narrow}"], "hidden size 64"),
        (plain, ["--step", f"blend: {{with: {{{source}: 0.5}}}}"], "does not work on GGUF"),
        (source, ["--for", "vllm"], "only GGUF"),
        (plain, ["--for", "llama.cpp"], "quantize: gguf-"),
    ]:
        assert cause in refusal("plan", target, *flags)
    for output, cause in [
        ({"container": "safetensors"}, "cannot show it as"),
        ({"index": "always"}, "no index"),
    ]:
        assert cause in refusal(
            "plan", write_recipe(tmp_path / "recipe.json", {"from": source, "output": output})
        )


def test_export_to_a_file_replaces_nothing_and_leaves_nothing_else(source, tmp_path):
    out = source.with_name("shorter.gguf")
    assert report("export", source, out, "--layers", "0") == {
        "folder": str(source.parent),
        "files": [{"path": "shorter.gguf", "size": out.stat().st_size}],
    }
    before = source.read_bytes()
    assert "it exists" in refusal("export", out, source)
    assert "the input" in refusal("export", source, source, "--layers", "0", "--force")
    assert "export to a folder" in refusal(
        "export", source, source.with_name("third.gguf"), "--manifest"
    )
    assert source.read_bytes() == before and set(source.parent.iterdir()) == {source, out}

    plain = write_model(tmp_path / "plain", {"weight": random_bf16(0, 4)})
    assert "GGUF needs" in refusal("export", plain, tmp_path / "plain.gguf")
    graftfs("export", plain, f"{tmp_path}/plain.gguf/")
    assert (tmp_path / "plain.gguf" / "model.safetensors").exists()
