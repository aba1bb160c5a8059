"""`cast` against torch."""

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import bf16, read_tensors, refusal, write_model
from quantized import decoder, differing, refused, shown

TARGETS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def saved(folder, tensors):
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("target", TARGETS)
def test_cast_equals_torch(tmp_path, mnt, target):
    values = torch.randn(300, 500, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    values *= torch.logspace(-9, 1, 500)
    dtypes = [*TARGETS.values(), torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = {str(dtype): values.to(dtype) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(0.1), "empty": torch.zeros(0, 4), "ids": torch.arange(5)}
    cast = {n: t.to(TARGETS[target]) if t.is_floating_point() else t for n, t in tensors.items()}
    actual, _ = shown(mnt, saved(tmp_path / "source", tensors), {"cast": target})
    assert not differing(actual, read_tensors(saved(tmp_path / "expected", cast)))


def test_only_a_whole_cast_changes_the_config(tmp_path, mnt):
    def config(dtype):
        return {"torch_dtype": dtype, "text_config": {"dtype": dtype}}

    source = write_model(tmp_path / "source", decoder(1), config=config("bfloat16"))
    assert shown(mnt, source, {"cast": "f16"})[1] == config("float16")
    step = {"to": "f32", "tensors": "*norm.weight", "skip": "model.norm.weight"}
    tensors, partial = shown(mnt, source, {"cast": step})
    assert partial == config("bfloat16")
    assert [n for n in tensors if tensors[n][0] == "F32"] == [
        "model.layers.0.input_layernorm.weight"
    ]


def test_overflow_is_an_error(tmp_path):
    source = write_model(tmp_path / "source", {"large": bf16(np.full(3, 1e5))})
    assert "large" in refusal("export", source, tmp_path / "out", "--cast", "f16")


def test_refusals(tmp_path):
    source = write_model(tmp_path / "source", decoder(1))
    assert "expected one of bf16, " in refused(tmp_path, source, {"cast": "f64"})
    assert "swap the two" in refused(tmp_path, source, {"quantize": "fp8"}, {"cast": "f16"})
    assert "no tensor is quantized" in refused(tmp_path, source, {"dequantize": "f16"})
