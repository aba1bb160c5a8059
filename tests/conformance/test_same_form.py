"""`quantize: same` on safetensors: weights keep their bytes or, if changed, their form."""

import itertools
import json

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import safetensors.torch
import tiny_models
import torch
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationScheme,
    initialize_module_for_quantization,
    preset_name_to_scheme,
)
from downloads import distance
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    read_tensors,
    refusal,
    report,
    write_model,
)
from llmcompressor.entrypoints.model_free import lifecycle
from quantized import (
    BLOCK_FP8,
    block_fp8,
    decoder,
    differing,
    exported,
    random_bytes,
    random_fp8,
    recipe,
    refused,
)
from torch_models import tensors_in

DECODE, SAME = {"dequantize": "f32"}, {"quantize": "same"}
NUMBERS = itertools.count()


def scale(tensors, value):
    return {"scale": {"tensors": tensors, "value": value}}


def values_of(folder):
    return tensors_in(exported(folder.with_name(f"{folder.name}-{next(NUMBERS)}"), folder, DECODE))


def forms(tensors):
    return {name: tensor[:2] for name, tensor in tensors.items()}


def integers(**arguments):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))


SCHEMES = {
    **{
        preset: preset_name_to_scheme(preset, ["Linear"])
        for preset in "FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W4A8 W4A16 W4A16_ASYM NVFP4 MXFP4A16".split()  # noqa: SIM905
    },
    "3-bit asymmetric": integers(num_bits=3, strategy="group", group_size=32, symmetric=False),
}


def compressed(values, scheme):
    layer = torch.nn.Linear(values.shape[1], values.shape[0], bias=False, dtype=values.dtype)
    layer.weight.data = values.clone()
    initialize_module_for_quantization(layer, scheme.model_copy(deep=True), force_zero_point=False)
    lifecycle.calibrate_weight(layer)
    compress_module(layer)
    return layer


@pytest.mark.parametrize("name", SCHEMES)
def test_a_changed_weight_is_as_close_as_compressed_tensors_makes_it(tmp_path, name):
    torch.manual_seed(0)
    layer = compressed(torch.randn(203, 256) / 50, SCHEMES[name])
    source = tmp_path / "source"
    source.mkdir()
    tensors = {
        f"{module}.{part}": tensor.contiguous().clone()
        for module in ("kept", "changed")
        for part, tensor in layer.state_dict().items()
    }
    safetensors.torch.save_file(tensors, source / "model.safetensors")
    groups = {"group_0": layer.quantization_scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    (source / "config.json").write_text(json.dumps({"quantization_config": settings}))

    steps = DECODE, scale("changed.weight", 3), {"add": {"tensors": "changed.*", "value": 0.01}}
    out = exported(tmp_path / "out", source, *steps, SAME)
    before, after = read_tensors(source), read_tensors(out)
    assert forms(after) == forms(before)
    assert {name.split(".")[0] for name in differing(after, before)} == {"changed"}

    wanted = values_of(source)["changed.weight"] * 3 + 0.01
    theirs = compressed(wanted, SCHEMES[name])
    for part, tensor in tensors_in(out).items():
        if part.startswith("changed."):
            getattr(layer, part.removeprefix("changed.")).data = tensor
    for each in (layer, theirs):
        decompress_module(each)
    assert distance(layer.weight.data, wanted) < 1.03 * distance(theirs.weight.data, wanted)


@pytest.mark.parametrize(("scheme", "step"), [("w4a16", 0.36), ("w8a16", 0.021)])
def test_a_slight_change_survives_with_little_noise_and_the_config_stays(tmp_path, scheme, step):
    name, change = "model.layers.0.mlp.up_proj.weight", step / 50
    config = {"model_type": "llama", "dtype": "float16"}
    values = np.random.default_rng(0).standard_normal((1030, 256)).astype(np.float16)
    plain = write_model(tmp_path / "plain", {name: values}, config=config)
    source = exported(tmp_path / "source", plain, {"quantize": scheme})
    steps = DECODE, {"add": {"tensors": name, "value": change}}, SAME
    out = exported(tmp_path / "out", source, *steps)
    moved = values_of(out)[name] - values_of(source)[name]
    assert moved.mean().item() == pytest.approx(change, rel=0.1)
    # A new grid would add 0.29 steps.
    assert moved.std() < 0.18 * step
    assert read_config(out) == read_config(source)
    graftfs("diff", out, recipe(tmp_path, source, *steps), "--threads", "1")


def modelopt():
    tensors = {
        "p.weight": random_bytes(1, "U8", 50, 48),
        "p.weight_scale": random_bytes(2, "F8_E4M3", 50, 6, low=100, high=127),
        "p.weight_scale_2": np.array(0.000123, np.float32),
        "p.input_scale": np.array(0.5, np.float32),
    }
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def powers(*shape):
    return random_bytes(2, "F8_E8M0", *shape, low=115, high=120)


# Each has the tensors, the declaration, and the relative error of its rounding.
OTHER_FORMS = {
    "block FP8": (block_fp8("p", shape=(200, 300)), BLOCK_FP8, 0.03),
    "FP8 with E8M0": (
        {"p.weight": random_fp8(1, 200, 300), "p.scale": powers(2, 3)},
        BLOCK_FP8,
        0.03,
    ),
    "FP4 with E8M0": (
        {"p.weight": random_bytes(3, "I8", 70, 64), "p.scale": powers(70, 4)},
        BLOCK_FP8,
        0.2,
    ),
    "gpt-oss": (
        {
            "p_blocks": random_bytes(1, "U8", 3, 70, 5, 16),
            "p_scales": random_bytes(2, "U8", 3, 70, 5, low=115, high=120),
        },
        {"quant_method": "mxfp4"},
        0.2,
    ),
    "ModelOpt": (*modelopt(), 0.05),
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_forms_that_no_scheme_writes(tmp_path, form):
    tensors, settings, rounding = OTHER_FORMS[form]
    source = write_model(tmp_path / "source", tensors, config={"quantization_config": settings})
    assert read_tensors(exported(tmp_path / "back", source, DECODE, SAME)) == read_tensors(source)
    out = exported(tmp_path / "out", source, DECODE, scale("*", -2.6), SAME)
    assert forms(read_tensors(out)) == forms(read_tensors(source))
    assert read_config(out)["quantization_config"].items() >= settings.items()
    ((name, values),) = values_of(source).items()
    assert distance(values_of(out)[name], -2.6 * values) < rounding


@pytest.fixture(scope="module")
def finetune(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    base = tiny_models.make("llama", folder / "base")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(base, settings).save_pretrained(folder / "adapter")
    return folder


@pytest.mark.parametrize("scheme", ["fp8", "w8a16", "mlx-q8"])
def test_an_adapter_answers_in_the_loader_of_the_download(tmp_path, finetune, scheme):
    source = exported(tmp_path / "source", finetune / "base", {"quantize": scheme})
    lora = {"lora": finetune / "adapter"}
    out = exported(tmp_path / "out", source, DECODE, lora, SAME)
    assert read_config(out) == read_config(source)
    changed = differing(read_tensors(out), read_tensors(source))
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "down_proj"}

    base = tiny_models.load("llama", finetune / "base")
    untaught = tiny_models.logits(base)
    wanted = tiny_models.logits(peft.PeftModel.from_pretrained(base, finetune / "adapter"))
    if scheme.startswith("mlx"):
        model, _ = mlx_lm.utils.load_model(out)
        found = torch.tensor(np.array(model(mx.array([tiny_models.TOKENS]))[0]))
    else:
        found = tiny_models.logits(tiny_models.load("llama", out))
    assert tiny_models.distance(found, wanted) < tiny_models.distance(untaught, wanted) / 3


@pytest.mark.parametrize(
    ("scheme", "strength", "low", "high"), [("mlx-q8", 1, 0.98, 1.02), ("mlx-q2", 0.01, 0, 0.3)]
)
def test_diff_says_how_much_of_an_adapter_survives(tmp_path, finetune, scheme, strength, low, high):
    source = exported(tmp_path / "source", finetune / "base", {"quantize": scheme})
    lora = {"lora": {"from": finetune / "adapter", "scale": strength}}
    old, new, wanted = (
        values_of(source),
        values_of(exported(tmp_path / "out", source, DECODE, lora, SAME)),
        tensors_in(exported(tmp_path / "exact", source, DECODE, lora)),
    )
    names = [name for name in old if "q_proj" in name or "down_proj" in name]
    asked, made = (
        torch.cat([(side[n] - old[n]).flatten() for n in names]) for side in (wanted, new)
    )
    share = float(asked @ made / (asked @ asked))
    assert low < share < high

    view = recipe(tmp_path, source, DECODE, lora, SAME)
    assert ("rounded-change" in diagnostic_codes(view)) == (scheme == "mlx-q2")
    survival = report("diff", source, view, "--values", status=1)["views"][0]["survival"]
    assert survival["share"] == pytest.approx(share, abs=1e-3)
    assert survival["noise"] == pytest.approx(
        float((made - share * asked).norm() / asked.norm()), rel=1e-2
    )
    assert sorted(each["name"] for each in survival["tensors"]) == sorted(names)
    said = graftfs("diff", source, view, "--values", status=1).stdout
    assert f"4 weights, {share:.0%} survives" in said


def test_a_weight_keeps_its_form_through_steps_that_move_it(tmp_path):
    cache_scales = {f"model.layers.{n}.self_attn.k_scale": np.float32([n + 1]) for n in range(3)}
    plain = write_model(
        tmp_path / "plain", decoder(3) | cache_scales, config={"num_hidden_layers": 3}
    )
    source = exported(
        tmp_path / "source",
        plain,
        {"quantize": {"scheme": "w4a16", "tensors": "*.0.*_proj.weight"}},
        {"quantize": {"scheme": "fp8", "tensors": "*.1.*_proj.weight"}},
    )
    layers = {"layers": "2,0,1,0"}
    moved = exported(tmp_path / "moved", source, layers)
    out = exported(tmp_path / "out", source, DECODE, layers, SAME)
    assert not differing(read_tensors(out), read_tensors(moved))

    halves = {"split": {"tensors": "*.up_proj.weight", "into": ["*.a.weight", "*.b.weight"]}}
    zero = {"zero": "*.3.*.o_proj.weight"}
    moved = exported(tmp_path / "cut", source, layers, halves)
    out = exported(tmp_path / "changed", source, DECODE, layers, halves, zero, SAME)
    assert forms(read_tensors(out)) == forms(read_tensors(moved))
    assert not values_of(out)["model.layers.3.self_attn.o_proj.weight"].any()


def test_fused_weights_keep_one_global_scale(tmp_path):
    plain = write_model(tmp_path / "plain", decoder(1), config={})
    source = exported(tmp_path / "source", plain, {"quantize": "nvfp4"})

    def global_scales(folder):
        tensors = read_tensors(folder)
        return {tensors[f"model.layers.0.self_attn.{p}_proj.weight_global_scale"][2] for p in "qkv"}

    one = exported(tmp_path / "one", source, DECODE, scale("*.q_proj.weight", 1.1), SAME)
    assert global_scales(one) == global_scales(source)
    every = exported(tmp_path / "every", source, DECODE, scale("*.self_attn.*", 5), SAME)
    assert len(global_scales(every) - global_scales(source)) == len(global_scales(every)) == 1
    query = "model.layers.0.self_attn.q_proj.weight"
    assert distance(values_of(every)[query], 5 * values_of(source)[query]) < 0.01

    clipped = recipe(tmp_path, source, DECODE, scale(query, 5), SAME)
    assert "outgrown the global scale" in refusal("export", clipped, tmp_path / "clipped")


def test_skip_leaves_a_changed_weight_unrounded(tmp_path):
    plain = write_model(tmp_path / "plain", decoder(1), config={})
    source = exported(tmp_path / "source", plain, {"quantize": "w4a16"})
    down = "model.layers.0.mlp.down_proj"
    same = {"quantize": {"scheme": "same", "skip": f"{down}.weight"}}
    out = exported(tmp_path / "out", source, DECODE, scale(f"{down}.weight", 2), same)
    assert read_tensors(out)[f"{down}.weight"][0] == "F32"
    assert down in read_config(out)["quantization_config"]["ignore"]


def test_same_needs_a_decoded_weight_of_a_shape_that_fits(tmp_path):
    plain = write_model(tmp_path / "plain", decoder(1), config={})
    assert "none was decoded" in refused(tmp_path, plain, SAME)
    narrow = {"resize": {"tensors": "*.up_proj.weight", "axis": 1, "size": 100}}
    for scheme in ("w4a16", "mlx-q4"):
        message = refused(tmp_path, plain, {"quantize": scheme}, DECODE, narrow, SAME)
        assert "up_proj.weight: its shape [128, 100] does not fit" in message
