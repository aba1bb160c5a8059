"""`repack`, from what the real libraries write to what the real loaders read."""

import functools
import shutil
from functools import partial

import llama_cpp
import numpy as np
import pytest
import repacked
import torch
from compressed_tensors.entrypoints.convert import AutoAWQConverter, ModelOptNvfp4Converter
from gguf_models import edit_config, edit_tensors
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    read_tensors,
    refusal,
    report,
)
from repacked import (
    by_auto_round,
    by_compressed_tensors,
    by_llama_cpp,
    by_mlx,
    exported,
    notes,
    with_steps,
)
from torch_models import tensors_in

CT, MLX, GGUF = "compressed-tensors", "mlx", "gguf"
MIXED = {
    "model.layers.1.self_attn.v_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"bits": 16},
    "o_proj": {"bits": 2},
}
# How each source is written, and from a model of which dtype.
SOURCES = {
    "awq": (partial(by_auto_round, kind="auto_awq", sym=False), "f16"),
    "gptq": (partial(by_auto_round, kind="auto_gptq", group_size=64, layer_config=MIXED), "f16"),
    "gptq-3": (partial(by_auto_round, kind="auto_round", sym=False, bits=3, group_size=32), "f16"),
    "int4": (partial(by_compressed_tensors, scheme="W4A16", group_size=32), "bf16"),
    "int4-zeros": (partial(by_compressed_tensors, scheme="W4A16_ASYM", group_size=64), "f16"),
    "int8": (partial(by_compressed_tensors, scheme="W8A16"), "bf16"),
    "int8-rows": (partial(by_compressed_tensors, scheme="W8A8"), "f16"),
    "nvfp4": (partial(by_compressed_tensors, scheme="NVFP4A16"), "bf16"),
    "mxfp4": (partial(by_compressed_tensors, scheme="MXFP4A16"), "bf16"),
    "modelopt": (partial(repacked.as_modelopt, algorithm="NVFP4"), "bf16"),
    "modelopt-fp8": (partial(repacked.as_modelopt, algorithm="FP8"), "bf16"),
    "mlx-q4": (by_mlx, "f16"),
    **{
        f"mlx-{mode}": (partial(by_mlx, bits=int(mode[-1]), mode=mode), "bf16")
        for mode in ("mxfp4", "mxfp8", "nvfp4")
    },
    **{
        mix: (partial(by_llama_cpp, mix=mix), "f16")
        for mix in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K_M", "Q5_K_S")
    },
}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
QUICK = [
    "qwen3 awq mlx",
    "qwen3 awq gguf",
    "qwen3 awq compressed-tensors",
    "qwen3 gptq compressed-tensors",
    "qwen3 Q4_0 compressed-tensors",
    "qwen3 Q4_K_M mlx",
    "qwen3-moe int4-zeros mlx",
    "qwen3 modelopt compressed-tensors",
    "qwen3-moe modelopt gguf",
    "qwen3.5 int4 gguf",
]
NIGHTLY = [
    f"{family} {kind} {target}"
    for family, kind, targets in [
        ("qwen3-moe", "awq", [CT]),
        ("qwen3", "gptq", [MLX, GGUF]),
        ("llama-3", "gptq-3", [CT, MLX, GGUF]),
        ("qwen3", "int8", [MLX, GGUF]),
        ("qwen3", "int8-rows", [MLX, GGUF]),
        ("qwen3", "mxfp4", [MLX, GGUF]),
        ("qwen3", "modelopt-fp8", [CT]),
        ("qwen3", "mlx-mxfp4", [CT]),
        ("qwen3", "mlx-mxfp8", [CT]),
        ("qwen3", "mlx-nvfp4", [CT, GGUF]),
        ("mistral", "nvfp4", [GGUF]),
        ("mistral", "Q8_0", [CT, MLX, GGUF]),
        ("mistral", "Q4_1", [MLX]),
        ("mistral", "Q5_1", [MLX]),
        ("mistral", "Q5_K_S", [MLX]),
        ("llama-2", "int4", [MLX, GGUF]),
        ("phi-3", "int4", [MLX, GGUF]),
        ("gemma-3", "int4", [GGUF]),
        ("mixtral", "Q4_0", [CT, MLX]),
        ("mixtral", "int4", [GGUF]),
        ("deepseek-v3", "int4", [MLX, GGUF]),
        ("qwen3.5", "int4", [MLX]),
        ("qwen3.5", "Q5_0", [CT, MLX]),
        ("qwen3.5", "modelopt", [CT, GGUF]),
        ("qwen3.5-moe", "Q8_0", [CT, GGUF]),
    ]
    for target in targets
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("repack")

    @functools.cache
    def model(family, dtype):
        return repacked.write_family(
            root / f"{family.replace('.', '')}-{dtype}", family, DTYPES[dtype]
        )

    @functools.cache
    def quantized(family, kind):
        write, dtype = SOURCES[kind]
        plain = model(family, dtype)
        return write(plain, plain.with_name(f"{plain.name}-{kind}"))

    return quantized


def repack(to, **keys):
    return {"repack": {"to": to, **keys}}


def loaded(start, folder, target, *steps):
    if target == GGUF:
        return repacked.in_llama_cpp(exported(start, folder.with_suffix(".gguf"), *steps))
    load = repacked.in_mlx if target == MLX else repacked.in_transformers
    return load(exported(start, folder, *steps))


def reference(start, folder, target, *steps):
    """mlx-lm needs to be told of a model that is not in its own format."""
    if target != MLX:
        return loaded(start, folder, target, *steps)
    graftfs("export", with_steps(start, *steps), folder, "--for", "mlx-lm")
    return repacked.in_mlx(folder)


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(case, marks=pytest.mark.nightly) for case in NIGHTLY]
)
def test_the_loader_gets_the_values_and_answers_of_the_source(source, tmp_path, case):
    family, kind, target = case.split()
    start, dtype = source(family, kind), SOURCES[kind][1]
    assert "moved the codes" in notes(start, repack(target))
    weights, logits = loaded(start, tmp_path / "moved", target, repack(target))
    # Only ggml does not round the values that it decodes.
    is_unrounded = kind.startswith("Q") and target == MLX
    plain = [{"dequantize": "f32" if is_unrounded else dtype}]
    plain += [{"quantize": f"gguf-{dtype}"}] if target == GGUF else []
    expected, expected_logits = reference(start, tmp_path / "plain", target, *plain)
    for name, values in expected.items():
        pair = torch.tensor(np.stack([weights[name], values]))
        assert torch.equal(*(pair if is_unrounded else pair.to(DTYPES[dtype]))), name
    # llama.cpp rounds the inputs of quantized weights.
    assert distance(logits, expected_logits) < (0.1 if target == GGUF else 0.04)


def test_a_bias_that_only_gptq_loaders_take_is_reported(source, tmp_path):
    start = shutil.copytree(source("qwen3", "gptq"), tmp_path / "biased")
    bias = {"model.layers.0.mlp.down_proj.bias": torch.zeros(256)}
    edit_tensors(start, lambda tensors: tensors.update(bias))
    assert "unused-weights" in diagnostic_codes(start, "--step", "repack: mlx")


def test_mlx_moves_to_q4_1(source, tmp_path):
    start = source("qwen3", "mlx-q4")
    weights, logits = loaded(start, tmp_path / "moved", GGUF, repack(GGUF))
    keys, tensors = llama_cpp.read(tmp_path / "moved.gguf")
    assert tensors["token_embd.weight"][0] == "Q4_1" and keys["general.file_type"][1] == 3
    theirs = repacked.in_mlx(start)[0]
    assert np.array_equal(weights["blk.1.ffn_down.weight"], theirs["model.layers.1.mlp.down_proj"])
    assert np.array_equal(weights["token_embd.weight"], theirs["model.embed_tokens"])


@pytest.mark.nightly
def test_the_experts_of_gpt_oss_move_as_mlx_lm_reads_them(tmp_path):
    def as_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            grid = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 122, grid, dtype=torch.uint8)

    start = repacked.write_family(tmp_path / "gpt-oss", "gpt-oss", torch.bfloat16)
    edit_tensors(start, as_mxfp4)
    edit_config(start, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))
    ours = loaded(start, tmp_path / "mlx", MLX, repack(MLX))
    theirs = reference(start, tmp_path / "stored", MLX)
    assert all(np.array_equal(ours[0][name], values) for name, values in theirs[0].items())
    assert distance(ours[1], theirs[1]) < 0.04
    files = [
        exported(start, tmp_path / f"{number}.gguf", step)
        for number, step in enumerate([repack(GGUF), {"quantize": "gguf-bf16"}])
    ]
    assert llama_cpp.read(files[0]) == llama_cpp.read(files[1])


def test_the_tensors_are_those_of_compressed_tensors_converter(source, tmp_path):
    modelopt = ModelOptNvfp4Converter(targets=["re:.*_proj$"])
    for kind, converter in {"awq": AutoAWQConverter(), "modelopt": modelopt}.items():
        start = source("qwen3", kind)
        ours, theirs = (
            tensors_in(exported(start, tmp_path / kind, repack(CT))),
            converter.process(tensors_in(start)),
        )
        assert len(ours) == len(theirs)
        for name, tensor in theirs.items():
            own = ours[name.replace("k_proj.k_", "k_").replace("v_proj.v_", "v_")]
            assert torch.equal(*(each.flatten().view(torch.uint8) for each in (own, tensor))), name
    assert read_config(tmp_path / "modelopt")["quantization_config"]["kv_cache_scheme"]
    again = exported(
        source("qwen3", "modelopt"), tmp_path / "again", {"dequantize": "bf16"}, repack(CT)
    )
    assert read_tensors(again) == read_tensors(tmp_path / "modelopt")


def test_gguf_keeps_the_input_scales_of_each_expert(source, tmp_path):
    _, tensors = llama_cpp.read(
        exported(source("qwen3-moe", "modelopt"), tmp_path / "a.gguf", repack(GGUF))
    )
    assert tensors["blk.0.ffn_up_exps.input_scale"] == (
        "F32",
        [4],
        np.float32([0.007] * 4).tobytes(),
    )


def test_without_exact_biases_are_rounded_and_the_model_is_smaller(source, tmp_path):
    start = source("qwen3", "awq")
    exact, rounded = (
        exported(start, tmp_path / f"{each}.gguf", repack(GGUF, exact=each))
        for each in (True, False)
    )
    name = "blk.0.ffn_up.weight"
    assert [llama_cpp.read(each)[1][name][0] for each in (exact, rounded)] == ["Q5_0", "Q4_1"]
    assert 0 < distance(*(repacked.in_llama_cpp(each)[0][name] for each in (rounded, exact))) < 1e-3
    biases = tensors_in(exported(start, tmp_path / "mlx", repack(MLX, exact=False)))[
        "model.layers.0.mlp.up_proj.biases"
    ]
    assert biases.dtype == torch.float16


def test_codes_that_need_no_change_stay_copies(source):
    def copied_bytes(*steps):
        (view,) = report("plan", with_steps(source("qwen3.5", "int4"), *steps))["views"]
        return sum(each["size"] for each in view["files"] if each["served"] != "computed")

    assert copied_bytes(repack(CT)) == copied_bytes()
    assert copied_bytes(repack(MLX)) > 0.9 * copied_bytes()


def test_a_scale_that_f16_cannot_hold_fails_the_read_unless_it_has_no_effect(source, tmp_path):
    start, module = (
        shutil.copytree(source("qwen3.5", "int4"), tmp_path / "a"),
        "model.language_model.layers.1.mlp.up_proj",
    )
    edit_tensors(start, lambda tensors: tensors[f"{module}.weight_scale"][3].fill_(1.1e-7))
    message = refusal("export", with_steps(start, repack(GGUF)), tmp_path / "a.gguf")
    assert module in message and "exact: false" in message
    exported(start, tmp_path / "b.gguf", repack(GGUF, exact=False))
    edit_tensors(start, lambda tensors: tensors[f"{module}.weight_packed"][3].fill_(-0x77777778))
    exported(start, tmp_path / "c.gguf", repack(GGUF))


@pytest.mark.parametrize(
    ("kind", "target", "cause", "scheme"),
    [
        ("mlx-q4", CT, "biases", "fp8"),
        ("modelopt", MLX, "global scale", "mlx-q8"),
        ("gptq", GGUF, "g_idx", "gguf-q8_0"),
    ],
)
def test_what_cannot_move_is_refused_with_advice_that_works(
    source, tmp_path, kind, target, cause, scheme
):
    start = shutil.copytree(source("qwen3", kind), tmp_path / "a")
    if kind == "gptq":
        edit_config(start, lambda config: config["quantization_config"].update(desc_act=True))
        for file in start.glob("quant*.json"):
            file.unlink()
        edit_tensors(
            start,
            lambda tensors: tensors.update(
                {k: v.flip(0) for k, v in tensors.items() if "g_idx" in k}
            ),
        )
    message = refusal("plan", with_steps(start, repack(target)))
    assert "_proj.weight" in message and cause in message and f"`quantize: {scheme}`" in message
    assert "repack" not in notes(start, {"dequantize": "bf16"}, {"quantize": scheme})


def test_a_plan_points_to_repack_where_quantize_would_lose(source):
    start = source("qwen3", "awq")
    assert "`repack: gguf`" in notes(start, {"quantize": "gguf-q4_0"})
    assert "`repack: mlx`" in notes(start, {"dequantize": "f16"}, {"quantize": "mlx-q4"})
    changed = [{"dequantize": "f16"}, {"scale": {"tensors": "*_proj.weight", "value": 2}}]
    assert "repack" not in notes(start, *changed, {"quantize": "mlx-q4"})
    assert "`quantize`" in refusal("plan", with_steps(start, *changed, repack(MLX)))
    graftfs("plan", start, "--step", "repack: mlx", "--strict")
