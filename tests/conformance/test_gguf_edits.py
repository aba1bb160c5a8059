"""Edits of GGUF files, against the same edit of the model that they came from."""

import llama_cpp
import pytest
from gguf_models import assert_answers_like, exported, write_family
from harness import diagnostic_codes, graftfs, mounted, refusal, write_recipe
from quantized import differing

F16 = ["--quantize", "gguf-f16"]


@pytest.mark.parametrize(
    ("family", "order"),
    [
        ("llama-3", "0-2,1-4,8"),
        ("qwen3.5", "0,3,1,3"),
        ("gemma-3", "0-1,5,2-3,5"),
        ("deepseek-v3", "0,0,2"),
        ("gpt-oss", "0,0,1"),
    ],
)
def test_layers(family, order, tmp_path):
    source = write_family(tmp_path / "source", family)
    edited = exported(
        exported(source, tmp_path / "whole.gguf", *F16), tmp_path / "edited.gguf", "--layers", order
    )
    assert_answers_like(exported(source, tmp_path / "model", "--layers", order), edited, tmp_path)
    graftfs("diff", edited, exported(tmp_path / "model", tmp_path / "plain.gguf", *F16))


def test_an_order_without_a_period_gets_the_converters_list(tmp_path):
    source, order = write_family(tmp_path / "source", "qwen3.5"), ["--layers", "0-3,3,1"]
    graftfs("export", source, plain := tmp_path / "plain", *order)
    keys, tensors = llama_cpp.read(
        llama_cpp.convert(plain, tmp_path / "b.gguf", pre="qwen35", fuse=True)
    )
    fused = llama_cpp.convert(source, tmp_path / "a.gguf", pre="qwen35", fuse=True)
    assert "blk.0.attn_qkv_gate.weight" in tensors and diagnostic_codes(fused) == []
    graftfs("export", fused, edited := tmp_path / "edited.gguf", *order)
    assert differing(llama_cpp.read(edited)[1], tensors) == []
    graftfs("export", plain, converted := tmp_path / "converted.gguf", *F16)
    for model in (edited, converted):
        name = "qwen35.attention.recurrent_layers"
        assert llama_cpp.read(model)[0][name] == keys[name]
        assert diagnostic_codes(model) == ["loader-misreads"]

    # A block that replaces another takes the place of its fused weights too.
    graft = f"graft: {{from: {converted}, tensors: 'blk.0.*', replace: true}}"
    assert diagnostic_codes(fused, "--step", graft) == []


def test_gemma_keeps_its_attention_scale_at_the_depth_that_llama_cpp_goes_by(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    source = write_family(
        tmp_path / "source",
        "gemma-3",
        num_hidden_layers=2,
        layer_types=kinds,
        hidden_size=64,
        num_attention_heads=8,
        intermediate_size=64,
    )
    order = ["--layers", ",".join(["0-1"] * 31)]
    deep = exported(exported(source, tmp_path / "whole.gguf", *F16), tmp_path / "deep.gguf", *order)
    assert_answers_like(exported(source, tmp_path / "plain", *order), deep, tmp_path, 0.05)
    assert_answers_like(source, exported(deep, tmp_path / "back.gguf", "--layers", "0-1"), tmp_path)


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe"])
def test_a_grafted_mtp_head_drafts_for_llama_server(family, tmp_path, mnt):
    source = write_family(tmp_path / "source", family)
    whole = exported(source, tmp_path / "whole.gguf", "--quantize", "gguf-q8_0")
    bare = exported(source, tmp_path / "bare.gguf", "--strip", "mtp.*", "--quantize", "gguf-q8_0")
    graftfs("diff", bare, exported(whole, tmp_path / "stripped.gguf", "--strip", "blk.4.*"))
    assert "should be an MTP head" in refusal("plan", whole, "--strip", "*.nextn.*", "--strict")

    views = {
        "donor": {"from": source, "steps": [{"quantize": "gguf-q8_0"}]},
        "grafted": {
            "from": bare,
            "steps": [{"graft": {"from": "view:donor", "tensors": "blk.4.*"}}],
        },
    }
    graftfs(
        "diff", whole, write_recipe(tmp_path / "recipe.json", {"views": views}), "--view", "grafted"
    )
    with mounted(bare, mnt, "--graft", f"blk.4.*={whole}", "--strict"):
        assert [
            differing(*sides)
            for sides in zip(llama_cpp.read(mnt / "model.gguf"), llama_cpp.read(whole), strict=True)
        ] == [[], []]
        port = llama_cpp.free_port()
        command = [
            llama_cpp.program("llama-server"),
            "-m",
            mnt / "model.gguf",
            "--port",
            port,
            "-t",
            1,
            "--spec-type",
            "draft-mtp",
        ]
        with llama_cpp.serving(command, port, "/health", tmp_path / "log"):
            body = {
                "prompt": "The",
                "n_predict": 8,
                "temperature": 0,
                "grammar": "root ::= [a-z]+ [a-z]{40}",
            }
            assert llama_cpp.request(port, "/completion", body)["timings"]["draft_n"] > 0


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]])
def test_parts_that_llama_gguf_split_made_are_joined(flags, tmp_path, mnt):
    source = write_family(tmp_path / "source", "qwen3")
    whole = exported(source, tmp_path / "whole.gguf", *F16)
    (parts := tmp_path / "parts").mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 9, *flags, whole, parts / "tiny")
    for target in (parts, *parts.iterdir()):
        graftfs("diff", whole, target)
    with mounted(max(parts.iterdir()), mnt):
        assert_answers_like(source, mnt / "model.gguf", tmp_path)
    llama_cpp.run("llama-gguf-split", "--merge", min(parts.iterdir()), tmp_path / "merged.gguf")
    graftfs("diff", whole, tmp_path / "merged.gguf")


def test_llama_cpp_follows_edited_keys(tmp_path):
    source = write_family(tmp_path / "source", "qwen3")
    whole = exported(source, tmp_path / "whole.gguf", *F16)
    keys = {
        "qwen3.rope.freq_base": 500,
        "qwen3.rope.scaling.type": "linear",
        "qwen3.rope.scaling.factor": 2,
    }
    edited = exported(
        write_recipe(tmp_path / "recipe.json", {"from": whole, "output": {"metadata": keys}}),
        tmp_path / "edited.gguf",
    )
    step = "config: {set: {rope_parameters: {rope_type: linear, factor: 2.0, rope_theta: 500}}}"
    assert_answers_like(exported(source, tmp_path / "plain", "--step", step), edited, tmp_path)


def test_a_gguf_of_floats_is_quantized_as_llama_quantize_does_it(tmp_path):
    whole = llama_cpp.convert(write_family(tmp_path / "source", "llama-2"), tmp_path / "whole.gguf")
    ours = exported(whole, tmp_path / "ours.gguf", "--quantize", "gguf-Q4_K_M")
    graftfs("diff", ours, llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "q4_k_m"))
