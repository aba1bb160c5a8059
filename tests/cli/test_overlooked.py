"""Parts of a model that a step could pass over in silence."""

import numpy as np
import pytest
from harness import (
    as_raw,
    graftfs,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    report,
    write_model,
    write_shard,
)

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 11422654\n"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# 1, 2, 3 and 4 in E4M3.
CODES = "F8_E4M3", [2, 2], bytes([0x38, 0x40, 0x44, 0x48])


def full(value, *shape):
    return np.full(shape or (2, 2), value, np.float32)


@pytest.mark.parametrize(
    ("name", "matters"), [("tokenizer.json", True), ("spiece.model", True), ("logo.png", False)]
)
def test_an_lfs_pointer_in_place_of_a_needed_file_is_a_fault(tmp_path, name, matters):
    source = write_model(tmp_path / "source", {"x": full(1)})
    (source / name).write_text(POINTER)
    said = graftfs("plan", source, "--strict", status=2 if matters else 0).stderr
    assert (f"{name} is a Git LFS pointer" in said) == matters


def test_a_variant_keeps_the_name_of_its_index(tmp_path):
    (tmp_path / "source").mkdir()
    write_shard(tmp_path / "source" / "model.bf16.safetensors", {"a": full(1), "b": full(2)})
    graftfs(
        "export", tmp_path / "source", tmp_path / "out", "--step", "scale: {tensors: a, value: 2}"
    )
    index = read_config(tmp_path / "out", "model.safetensors.index.bf16.json")
    assert set(index["weight_map"].values()) == {p.name for p in tmp_path.glob("out/*.safetensors")}
    assert len(list(tmp_path.glob("out/*index*"))) == 1


@pytest.mark.parametrize("body_is_mlx", [True, False])
def test_a_graft_across_norm_conventions_is_a_fault_until_it_is_shifted(tmp_path, body_is_mlx):
    def model(name, mlx, **tensors):
        conv = full(1, 2, 4, 1) if mlx else full(1, 2, 1, 4)
        tensors["model.layers.0.linear_attn.conv1d.weight"] = conv
        return write_model(tmp_path / name, tensors, config={"model_type": "qwen3_5"})

    head = {"mtp.layers.0.input_layernorm.weight": full(0, 2)}
    body, alike, other = (
        model("body", body_is_mlx),
        model("a", body_is_mlx, **head),
        model("b", not body_is_mlx, **head),
    )
    graft, shift = ("--graft", f"mtp.*={other}", "--strict"), 1 if body_is_mlx else -1
    assert f"`add` {shift} " in refusal("plan", body, *graft)
    graftfs("plan", body, *graft, "--step", f"add: {{tensors: 'mtp.*', value: {shift}}}")
    graftfs("plan", body, "--graft", f"mtp.*={alike}", "--strict")


@pytest.mark.parametrize("tied_first", [True, False])
def test_a_tied_model_blends_with_an_untied_one(tmp_path, tied_first):
    config = {"model_type": "qwen3", "tie_word_embeddings": False}
    tied = write_model(
        tmp_path / "a", {EMBEDDING: full(1)}, config=config | {"tie_word_embeddings": True}
    )
    untied = write_model(tmp_path / "b", {EMBEDDING: full(3), HEAD: full(7)}, config=config)
    first, second = (tied, untied) if tied_first else (untied, tied)
    assert not graftfs(
        "export", first, tmp_path / "out", "--step", f"blend: {{with: {{{second}: 0.5}}}}"
    ).stderr
    assert read_tensors(tmp_path / "out") == {EMBEDDING: as_raw(full(2)), HEAD: as_raw(full(4))}
    assert read_config(tmp_path / "out") == config


def test_what_a_blend_leaves_out_is_named(tmp_path):
    first = write_model(tmp_path / "a", {"body": full(1)})
    second = write_model(tmp_path / "b", {"body": full(3), "pooler": full(3)})
    for folder in (first, second):
        write_model(folder / "2_Dense", {"linear.weight": full(1)})
    said = graftfs(
        "plan", first, "--step", f"blend: {{with: {{{second}: 0.5}}}}", "--strict"
    ).stderr
    assert "pooler" in said and "2_Dense/model.safetensors" in said
    assert not graftfs(
        "plan", first, "--step", f"blend: {{with: {{{second}: 0.5}}, tensors: body}}"
    ).stderr


@pytest.mark.parametrize(
    ("scale", "others"),
    [
        ("scale_weight", ["q.scale_input", "scaled_fp8"]),
        ("weight_scale", ["q.input_scale"]),
        ("w_scale", []),
    ],
)
def test_a_single_fp8_file_is_decoded_by_its_scale_and_never_cast(tmp_path, scale, others):
    tensors = {"q.weight": CODES, f"q.{scale}": full(0.5, 1)} | dict.fromkeys(others, full(9, 1))
    source = write_shard(tmp_path / "scaled.safetensors", tensors)
    assert "dequantize" in refusal("plan", source, "--cast", "bf16")
    rename = ["--rename", "*.w_scale=*.weight_scale"] if scale == "w_scale" else []
    if rename:
        assert "cannot tell how" in refusal("plan", source, "--dequantize")
    graftfs("export", source, tmp_path / "out", *rename, "--step", "dequantize: f32")
    assert read_tensors(tmp_path / "out") == {"q.weight": as_raw(np.float32([[0.5, 1], [1.5, 2]]))}


def test_the_scales_of_the_kv_cache_leave_with_the_last_quantized_weight(tmp_path):
    tensors = {"self_attn.k_scale": full(1, 1), "self_attn.v_proj.v_scale": full(1, 1)}
    for module in ("self_attn.o_proj", "mlp.down_proj"):
        tensors |= {f"{module}.weight": CODES, f"{module}.weight_scale": full(1, 1)}
    source = write_model(
        tmp_path / "source", tensors, config={"quantization_config": {"quant_method": "fp8"}}
    )
    graftfs("export", source, tmp_path / "part", "--step", "dequantize: {tensors: mlp.*}")
    assert "self_attn.k_scale" in read_tensors(tmp_path / "part")
    graftfs("export", source, tmp_path / "whole", "--dequantize")
    assert set(read_tensors(tmp_path / "whole")) == {
        "self_attn.o_proj.weight",
        "mlp.down_proj.weight",
    }


def test_diff_compares_the_other_files(tmp_path):
    first, second = (write_model(tmp_path / name, {"x": random_bf16(0, 2)}) for name in "ab")
    for folder, files in {
        first: {"same": "1", "old": "", "t.json": "1"},
        second: {"same": "1", "new": "", "t.json": "2"},
    }.items():
        for name, text in files.items():
            (folder / name).write_text(text)
    found = report("diff", first, second, status=1)["views"][0]["files"]
    assert {each["name"]: each["change"] for each in found} == {
        "new": "added",
        "old": "removed",
        "t.json": "changed",
    }
    assert "3 other files changed" in graftfs("diff", first, second, status=1).stdout
