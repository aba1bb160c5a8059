"""Decoders against their libraries, or against the format's definition where none runs here."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from harness import read_tensors, refusal, write_model
from llmcompressor.entrypoints.model_free import lifecycle
from quantized import (
    BLOCK_FP8,
    PRESETS,
    awkward_values,
    block_fp8,
    differing,
    exported,
    random_bytes,
    random_fp8,
    shown,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def raw(tensor):
    name = next(name for name, dtype in DTYPES.items() if dtype == tensor.dtype)
    return name.upper(), list(tensor.shape), tensor.contiguous().view(torch.uint8).numpy().tobytes()


def bytes_of(tensor):
    _, shape, data = tensor
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).reshape(shape)


def fp8_values(tensor):
    return bytes_of(tensor).view(torch.float8_e4m3fn).float()


def fp4_values(tensor):
    codes = bytes_of(tensor).long()
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]


def powers_of_two(tensor):
    return torch.exp2(bytes_of(tensor).double() - 127).float()


def scaled(values, scales, rows, columns):
    spread = scales.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return values * spread[..., : values.shape[-2], : values.shape[-1]]


def integers(**arguments):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))


LIBRARY_SCHEMES = {
    **{
        preset: preset_name_to_scheme(preset, ["Linear"])
        for preset in [*PRESETS.values(), "FP8", "W8A8", "W4A16_ASYM", "MXFP8A16", "NVFP4"]
    },
    "3-bit asymmetric": integers(num_bits=3, strategy="group", group_size=32, symmetric=False),
    "8-bit by row": integers(num_bits=8, strategy="channel"),
}


def compressed_layer(values, scheme):
    layer = torch.nn.Linear(values.shape[1], values.shape[0], bias=False, dtype=values.dtype)
    layer.weight.data = values
    initialize_module_for_quantization(layer, scheme, force_zero_point=False)
    lifecycle.calibrate_weight(layer)
    compress_module(layer)
    return layer


def saved_layer(folder, layer):
    folder.mkdir()
    tensors = {f"proj.{name}": tensor.contiguous() for name, tensor in layer.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    group = layer.quantization_scheme.model_dump(mode="json")
    settings = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
@pytest.mark.parametrize("scheme", LIBRARY_SCHEMES)
def test_compressed_tensors(tmp_path, mnt, scheme, dtype):
    values = awkward_values(dtype).repeat(2, 1)
    if scheme != "FP8_BLOCK":
        values = values[:203]
    layer = compressed_layer(values, LIBRARY_SCHEMES[scheme].model_copy(deep=True))
    source = saved_layer(tmp_path / "source", layer)
    decompress_module(layer)
    expected = raw(layer.weight.data)
    tensors, config = shown(mnt, source, {"dequantize": expected[0].lower()})
    assert not differing(tensors, {"proj.weight": expected})
    assert config == {}


def test_padded_rows_are_an_error_not_extra_columns(tmp_path):
    values = awkward_values(torch.bfloat16)[:, :250].contiguous()
    layer = compressed_layer(values, integers(num_bits=4, strategy="channel"))
    source = saved_layer(tmp_path / "source", layer)
    assert "250 columns" in refusal("export", source, tmp_path / "out", "--dequantize")


@pytest.mark.parametrize("target", DTYPES)
@pytest.mark.parametrize("shape", [(256, 384), (700, 1100), (5, 3), (3, 200, 130)], ids=str)
def test_block_fp8_with_its_scales_in_another_shard(tmp_path, mnt, shape, target):
    codes, scales = block_fp8("proj", shape=shape).items()
    config = {"quantization_config": BLOCK_FP8}
    source = write_model(tmp_path / "source", dict([codes]), dict([scales]), config=config)
    values = scaled(fp8_values(codes[1]), torch.from_numpy(scales[1]), 128, 128)
    tensors, _ = shown(mnt, source, {"dequantize": target})
    assert not differing(tensors, {"proj.weight": raw(values.to(DTYPES[target]))})


def test_the_block_size_comes_from_the_config(tmp_path, mnt):
    codes, scales = random_fp8(1, 100, 100), torch.arange(1.0, 9).reshape(4, 2)
    tensors = {"proj.weight": codes, "proj.weight_scale_inv": scales.numpy()}
    config = {"quantization_config": BLOCK_FP8 | {"weight_block_size": [32, 64]}}
    source = write_model(tmp_path / "source", tensors, config=config)
    expected = {"proj.weight": raw(scaled(fp8_values(codes), scales, 32, 64))}
    assert not differing(shown(mnt, source, {"dequantize": "f32"})[0], expected)


@pytest.mark.parametrize("code_dtype", ["I8", "U8"])
def test_fp8_and_fp4_with_e8m0_scales(tmp_path, mnt, code_dtype):
    dense, expert = "layers.0.attn.wo_a", "layers.0.ffn.experts.0.w1"
    tensors = {
        f"{dense}.weight": random_fp8(1, 200, 300),
        f"{dense}.scale": random_bytes(2, "F8_E8M0", 2, 3, high=140),
        f"{expert}.weight": random_bytes(3, code_dtype, 70, 64),
        f"{expert}.scale": random_bytes(4, "F8_E8M0", 70, 4, high=140),
        "layers.0.hc_attn_scale": raw(torch.ones(3)),
    }
    config = {"quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"}}
    source = write_model(tmp_path / "source", tensors, config=config)
    expected = {"layers.0.hc_attn_scale": raw(torch.ones(3))}
    for module, read, block in [(dense, fp8_values, (128, 128)), (expert, fp4_values, (1, 32))]:
        scales = powers_of_two(tensors[f"{module}.scale"])
        values = scaled(read(tensors[f"{module}.weight"]), scales, *block)
        expected[f"{module}.weight"] = raw(values.bfloat16())
    assert not differing(shown(mnt, source, {"dequantize": "bf16"})[0], expected)


@pytest.mark.parametrize("target", ["bf16", "f32"])
@pytest.mark.parametrize("shape", [(3, 70, 5), (2, 1500, 50)], ids=str)
def test_mxfp4_blocks_equal_transformers(tmp_path, mnt, shape, target):
    name = "model.layers.0.mlp.experts.down_proj"
    blocks, scales = (
        random_bytes(1, "U8", *shape, 16),
        random_bytes(2, "U8", *shape, low=100, high=140),
    )
    bias = {f"{name}_bias": raw(torch.ones(shape[:2]))}
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales} | bias
    config = {"quantization_config": {"quant_method": "mxfp4"}}
    source = write_model(tmp_path / "source", tensors, config=config)
    values = convert_moe_packed_tensors(bytes_of(blocks), bytes_of(scales), dtype=DTYPES[target])
    tensors, _ = shown(mnt, source, {"dequantize": target})
    assert not differing(tensors, {name: raw(values)} | bias)


@pytest.mark.parametrize("target", DTYPES)
def test_modelopt_nvfp4(tmp_path, mnt, target):
    codes, scales = random_bytes(1, "U8", 50, 48), random_bytes(2, "F8_E4M3", 50, 6, high=127)
    global_scale = np.array(0.000123, np.float32)
    tensors = {
        "proj.weight": codes,
        "proj.weight_scale": scales,
        "proj.weight_scale_2": global_scale,
        "proj.input_scale": np.array(0.5, np.float32),
    }
    source = write_model(tmp_path / "source", tensors, config={})
    side = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": []}}
    (source / "hf_quant_config.json").write_text(json.dumps(side))
    values = scaled(fp4_values(codes), fp8_values(scales) * torch.from_numpy(global_scale), 1, 16)
    expected = {"proj.weight": raw(values.to(DTYPES[target]))}
    assert not differing(shown(mnt, source, {"dequantize": target})[0], expected)
    assert not differing(
        read_tensors(exported(tmp_path / "out", source, {"dequantize": target})), expected
    )


def test_a_nan_code_fails_export_with_the_name(tmp_path):
    tensors = block_fp8("proj") | {"proj.weight": ("F8_E4M3", [128, 128], b"\x7f" * 128 * 128)}
    source = write_model(tmp_path / "source", tensors, config={"quantization_config": BLOCK_FP8})
    assert "proj.weight" in refusal("export", source, tmp_path / "out", "--dequantize")
