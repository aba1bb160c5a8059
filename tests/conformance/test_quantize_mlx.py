"""The MLX schemes and their decoders, against mlx and mlx-lm on the CPU."""

import json

import mlx.core as mx
import mlx_lm
import pytest
import torch
from harness import mounted, read_config, read_tensors, refusal
from mlx_lm.utils import load_model
from quantized import MLX_SCHEMES, differing, recipe, reference_inputs, shown


def as_stored(folder, arrays):
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return read_tensors(folder)


def quantized_by_mlx(source, settings):
    """The stored arrays, and those that mlx decodes them to."""
    stored, decoded = {}, {}
    for name, array in mx.load(str(source / "model.safetensors")).items():
        if array.ndim < 2 or array.shape[-1] % settings["group_size"]:
            stored[name] = decoded[name] = array
            continue
        parts = mx.quantize(array, **settings)
        module = name.removesuffix(".weight")
        stored |= dict(zip([name, f"{module}.scales", f"{module}.biases"], parts, strict=False))
        decoded[name] = mx.dequantize(*parts, **settings)
    return stored, decoded


def test_a_q4_view_equals_mlx_lm_convert_and_generates_text(smollm, tmp_path, mnt):
    converted = tmp_path / "converted"
    mlx_lm.convert(str(smollm), str(converted), quantize=True, q_bits=4, q_group_size=64)
    with mounted(smollm, mnt, "--quantize", "mlx-q4"):
        assert not differing(read_tensors(mnt), read_tensors(converted))
        for key in ("quantization", "quantization_config"):
            assert read_config(mnt)[key] == read_config(converted)[key]
        model, tokenizer = mlx_lm.load(str(mnt))
        assert "5" in mlx_lm.generate(model, tokenizer, "2, 3, 4,", max_tokens=2)


@pytest.mark.parametrize("scheme", [name for name in MLX_SCHEMES if name != "mlx-q4"])
def test_a_view_of_a_published_model_equals_mlx_and_loads(smollm, tmp_path, mnt, scheme):
    stored, _ = quantized_by_mlx(smollm, MLX_SCHEMES[scheme])
    with mounted(smollm, mnt, "--quantize", scheme):
        assert not differing(read_tensors(mnt), as_stored(tmp_path / "expected", stored))
        model, _ = load_model(mnt)
        layer = model.layers[0].mlp.up_proj
        settings = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        assert settings == MLX_SCHEMES[scheme]
        assert mx.isfinite(model(mx.array([[1]]))).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("scheme", "group_size"),
    [*((name, None) for name in MLX_SCHEMES), ("mlx-q3", 32), ("mlx-q4", 128)],
)
def test_scheme_and_decoder_equal_mlx(smollm, tmp_path, mnt, scheme, group_size, dtype):
    source = reference_inputs(tmp_path / "source", smollm, dtype)
    settings = MLX_SCHEMES[scheme] | ({"group_size": group_size} if group_size else {})
    stored, decoded = quantized_by_mlx(source, settings)
    step = {"quantize": {"scheme": scheme, "group_size": settings["group_size"]}}
    assert not differing(shown(mnt, source, step)[0], as_stored(tmp_path / "stored", stored))

    (tmp_path / "stored" / "config.json").write_text(json.dumps({"quantization": settings}))
    decode = {"dequantize": as_stored(tmp_path / "all", decoded)["awkward.mixed.weight"][0].lower()}
    # For a group of subnormals, mlx's power-of-two scale wraps around, and decodes to infinity.
    broken = [name for name, array in decoded.items() if not mx.isfinite(array).all()]
    if broken:
        assert scheme.startswith("mlx-mx") and all(name.startswith("awkward") for name in broken)
        assert "NaN" in refusal("export", recipe(tmp_path, tmp_path / "stored", decode), mnt)
        cleaned = mx.load(str(source / "model.safetensors"))
        for name in broken:
            cleaned[name] = mx.where(mx.abs(cleaned[name]) < 1e-30, 0, cleaned[name])
        as_stored(tmp_path / "cleaned", cleaned)
        stored, decoded = quantized_by_mlx(tmp_path / "cleaned", settings)
        mx.save_safetensors(str(tmp_path / "stored" / "model.safetensors"), stored)
    expected = as_stored(tmp_path / "decoded", decoded)
    assert not differing(shown(mnt, tmp_path / "stored", decode)[0], expected)


def test_mixed_precision_and_stacked_experts_equal_mlx_lm_convert(smollm, tmp_path, mnt):
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=4,
        num_experts_per_tok=2,
    )
    model = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    apart, stacked, converted = tmp_path / "apart", tmp_path / "stacked", tmp_path / "converted"
    model.save_pretrained(apart)
    model.save_pretrained(stacked, save_original_format=False)
    for folder in (apart, stacked):
        settings = read_config(folder) | {"num_experts": 4, "rope_theta": 1e4}
        (folder / "config.json").write_text(json.dumps(settings))
    transformers.AutoTokenizer.from_pretrained(smollm).save_pretrained(apart)
    mlx_lm.convert(str(apart), str(converted), quantize=True)
    tokens = mx.array([[1, 2, 3]])
    expected = load_model(converted)[0](tokens)

    # graftfs spells out the mode that mlx-lm leaves to its default.
    settings = read_config(converted)["quantization"]
    settings |= {key: value | {"mode": "affine"} for key, value in settings.items() if "." in key}
    routers = {"quantize": {"scheme": "mlx-q8", "tensors": "*.mlp.gate.weight"}}
    stack = {"stack": {"*.experts.{i}.{p}.weight": "*.switch_mlp.{p}.weight"}}
    for source, steps in [(stacked, []), (apart, [stack])]:
        with mounted(recipe(tmp_path, source, *steps, routers, {"quantize": "mlx-q4"}), mnt):
            assert not differing(read_tensors(mnt), read_tensors(converted))
            assert read_config(mnt)["quantization"] == settings
            assert mx.array_equal(load_model(mnt)[0](tokens), expected)
