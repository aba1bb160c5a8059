"""Cutting and joining quantized weights: the scales must still belong to their rows."""

import mlx.core as mx
import numpy as np
import pytest
from harness import (
    graftfs,
    mounted,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    write_model,
    write_recipe,
)

SPLIT = {"split": {"tensors": "qk.weight", "into": ["q.weight", "k.weight"], "sizes": [256, 40]}}
CONCAT = {"concat": {"tensors": ["q.weight", "k.weight"], "into": "qk.weight"}}
STACK = {"stack": {"experts.{i}.weight": "experts.weight"}}
UNSTACK = {"unstack": {"experts.weight": "experts.{i}.weight"}}
EXPERTS = {f"experts.{i}.weight": (136, 256) for i in range(3)}
MOVES = {
    "split": ({"qk.weight": (296, 256)}, [SPLIT]),
    "concat": ({"q.weight": (128, 256), "k.weight": (40, 256)}, [CONCAT]),
    "rejoin": ({"qk.weight": (296, 256)}, [SPLIT, CONCAT]),
    "stack": (EXPERTS, [STACK]),
    "unstack": (EXPERTS, [STACK, UNSTACK]),
    "layers": ({f"layers.{i}.up.weight": (8, 128) for i in range(2)}, [{"layers": "1,0,1"}]),
}


@pytest.fixture
def quantized(tmp_path):
    """Writes a quantized model, and gives a function that makes recipes on it."""

    def write(scheme, shapes):
        tensors = {name: random_bf16(seed, *shapes[name]) for seed, name in enumerate(shapes)}
        plain = write_model(tmp_path / "plain", tensors, config={"torch_dtype": "bfloat16"})
        graftfs("export", plain, tmp_path / "model", "--quantize", scheme)
        return lambda *steps: write_recipe(tmp_path / "r.json", {"from": "model", "steps": steps})

    return write


@pytest.mark.parametrize(
    "scheme, move",
    [(scheme, move) for scheme in ("mlx-q3", "fp8", "fp8-block", "w4a16") for move in MOVES]
    + [("nvfp4", "split"), ("nvfp4", "rejoin"), ("mxfp4", "concat")],
)
def test_moving_then_decoding_equals_decoding_then_moving(quantized, tmp_path, mnt, scheme, move):
    shapes, steps = MOVES[move]
    recipe = quantized(scheme, shapes)
    graftfs("export", recipe({"dequantize": "bf16"}, *steps), tmp_path / "expected")
    with mounted(recipe(*steps), mnt):
        assert "quantization_config" in read_config(mnt)
        graftfs("export", mnt, tmp_path / "decoded", "--dequantize")
    assert read_tensors(tmp_path / "decoded") == read_tensors(tmp_path / "expected")


def test_stacked_experts_equal_what_mlx_makes_of_the_stack(quantized, tmp_path, mnt):
    recipe = quantized("mlx-q4", EXPERTS)
    plain = mx.load(str(tmp_path / "plain" / "model.safetensors"))
    expected = mx.quantize(mx.stack([plain[name] for name in EXPERTS]), stream=mx.cpu)
    with mounted(recipe(STACK), mnt):
        found = mx.load(str(mnt / "model.safetensors"))
        for part, wanted in zip(("weight", "scales", "biases"), expected, strict=True):
            assert mx.array_equal(found[f"experts.{part}"], wanted)


def test_block_fp8_takes_the_names_that_go_with_a_stack(tmp_path, mnt):
    experts = {}
    for i in range(2):
        experts[f"experts.{i}.down_proj.weight"] = "F8_E4M3", [1, 128], bytes([i] * 128)
        experts[f"experts.{i}.down_proj.weight_scale_inv"] = np.float32([[i + 1]])
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = write_model(tmp_path / "model", experts, config={"quantization_config": blocks})
    with mounted(model, mnt, "--step", "stack: {'experts.{i}.*.weight': 'experts.*'}"):
        assert read_tensors(mnt) == {
            "experts.down_proj": ("F8_E4M3", [2, 1, 128], bytes([0] * 128 + [1] * 128)),
            "experts.down_proj_scale_inv": ("F32", [2, 1, 1], np.float32([1, 2]).tobytes()),
        }
        unstack = "unstack: {'experts.*': 'experts.{i}.*.weight'}"
        graftfs("export", mnt, tmp_path / "back", "--step", unstack)
    assert read_tensors(tmp_path / "back") == read_tensors(model)


def test_the_stored_shape_follows(quantized, mnt):
    with mounted(quantized("w4a16", MOVES["split"][0])(SPLIT), mnt):
        assert read_tensors(mnt)["k.weight_shape"] == ("I64", [2], np.int64([40, 256]).tobytes())


@pytest.mark.parametrize(
    "scheme, steps",
    [
        ("mlx-q4", [{"concat": CONCAT["concat"] | {"axis": 1}}]),
        ("fp8", [{"split": {"tensors": "q.weight", "into": ["a.weight", "b.weight"], "axis": 1}}]),
        ("fp8-block", [CONCAT]),
        ("fp8-block", [{"split": {"tensors": "q.weight", "into": ["a.weight", "b.weight"]}}]),
        ("nvfp4", [CONCAT]),
        ("fp8", [{"dequantize": {"to": "bf16", "tensors": "q.weight"}}, CONCAT]),
        ("fp8", [{"unstack": {"q.weight": "q.{i}.weight"}}]),
        ("fp8", [{"permute": {"tensors": "q.weight", "axes": [1, 0]}}]),
        ("fp8", [{"resize": {"tensors": "q.weight", "size": 200}}]),
        ("fp8", [{"add": {"tensors": "q.weight", "value": 1}}]),
        ("fp8", [{"scale": {"tensors": "q.weight", "value": 2}}]),
        ("fp8", [{"zero": "q.weight"}]),
        ("fp8", [{"blend": {"with": {"plain": 0.5}, "tensors": "q.weight"}}]),
    ],
)
def test_other_changes_point_to_dequantize(quantized, scheme, steps):
    recipe = quantized(scheme, {"q.weight": (192, 128), "k.weight": (192, 128)})
    message = refusal("plan", recipe(*steps))
    assert "q.weight" in message and "dequantize" in message
