"""`for`, `architecture`, and what each loader is known to misread."""

import re

import pytest
from harness import (
    graftfs,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    report,
    write_model,
    write_recipe,
)

LAYER = "model.layers.0"
ATTENTION = [f"{LAYER}.self_attn.{part}_proj" for part in "qkvo"]
EXPERTS = [f"{LAYER}.mlp.experts.{i}.{p}_proj" for i in (0, 1) for p in ("gate", "up", "down")]


def model(folder, kind, *modules, columns=128, **config):
    tensors = {f"{name}.weight": random_bf16(i, 128, columns) for i, name in enumerate(modules)}
    return write_model(folder / "source", tensors, config={"model_type": kind} | config)


def exported(folder, source, *steps, **view):
    """The quantized modules, the quantization config and the warnings."""
    out = folder / f"out-{len(list(folder.glob('out-*')))}"
    recipe = write_recipe(folder / "recipe.json", {"from": source, "steps": steps, **view})
    said = graftfs("export", recipe, out, "--strict").stderr
    scaled = (name for name in read_tensors(out) if name.endswith(("_scale", ".scales")))
    modules = {name.rpartition(".")[0] for name in scaled}
    return modules, read_config(out)["quantization_config"], said


def covers(entries, module):
    return any(re.match(e[3:], module) if e.startswith("re:") else e == module for e in entries)


MISREADS = {
    "nvfp4 experts": ("qwen3_moe", "nvfp4", "transformers", "transformers 5.27", "vllm"),
    "mxfp4 experts": ("qwen3_moe", "mxfp4", "sglang", "SGLang 1.0", "vllm"),
}


@pytest.mark.parametrize(
    ("kind", "scheme", "wrong", "named", "right"), MISREADS.values(), ids=MISREADS
)
def test_a_misread_is_advice_or_an_error_or_nothing(tmp_path, kind, scheme, wrong, named, right):
    plan = "plan", model(tmp_path, kind, *ATTENTION, *EXPERTS), "--quantize", scheme
    assert f"{named} would misread {LAYER}.mlp.experts.0" in graftfs(*plan, "--strict").stderr
    assert named in report(*plan)["views"][0]["warnings"][0]
    assert named in refusal(*plan, "--for", wrong)
    assert not graftfs(*plan, "--for", right).stderr


def test_the_flag_overrules_the_recipe_and_a_view_inherits(tmp_path):
    source = model(tmp_path, "qwen3_moe", *ATTENTION, *EXPERTS)
    views = {
        "plain": {"from": source, "for": "transformers"},
        "small": {"from": "view:plain", "steps": [{"quantize": "nvfp4"}]},
    }
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    assert "view 'small': transformers" in refusal("plan", recipe)
    graftfs("plan", recipe, "--for", "vllm")
    assert "did you mean 'sglang'" in refusal("plan", recipe, "--for", "sglnag")


@pytest.mark.parametrize(
    ("scheme", "loader"), [("mlx-q4", "vllm"), ("fp8", "mlx-lm"), ("fp8", "llama.cpp")]
)
def test_a_loader_that_lacks_the_format_is_an_error(tmp_path, scheme, loader):
    source = model(tmp_path, "llama", *ATTENTION)
    assert "read" in refusal("plan", source, "--quantize", scheme, "--for", loader)
    assert not graftfs("plan", source, "--quantize", scheme).stderr


SPARED = [
    ("deepseek_v32", "fp8", "self_attn.indexer.wk", None),
    ("glm_moe_dsa", "w4a16", "self_attn.indexer.weights_proj", None),
    ("deepseek_v4", "fp8", "attn.compressor.wgate", None),
    ("qwen3_5", "fp8-block", "linear_attn.in_proj_a", None),
    ("deepseek_v3", "mlx-mxfp4", "self_attn.kv_b_proj", None),
    ("deepseek_v3", "nvfp4", "self_attn.kv_b_proj", "sglang"),
]


@pytest.mark.parametrize(("kind", "scheme", "module", "loader"), SPARED)
def test_what_a_loader_needs_plain_is_spared(tmp_path, kind, scheme, module, loader):
    source = model(tmp_path, kind, *ATTENTION, f"{LAYER}.{module}")
    view = {"for": loader} if loader else {}
    modules, _, said = exported(tmp_path, source, {"quantize": scheme}, **view)
    assert (modules, said) == (set(ATTENTION), "")
    modules, _, said = exported(tmp_path, source, {"quantize": {"scheme": scheme, "tensors": "*"}})
    assert f"{LAYER}.{module}" in modules
    assert f"would misread {LAYER}.{module}.weight" in said


def test_internvl_keeps_its_projector_plain_for_servers_only(tmp_path):
    source = model(tmp_path, "internvl_chat", *ATTENTION, "mlp1.1")
    assert "mlp1.1" not in exported(tmp_path, source, {"quantize": "fp8"})[0]
    assert "mlp1.1" in exported(tmp_path, source, {"quantize": "fp8"}, **{"for": "transformers"})[0]


SGLANG_NAMES = {
    "fused": (
        "llama",
        [*ATTENTION, *(f"{LAYER}.mlp.{name}" for name in "abcde")],
        [{"quantize": {"scheme": "fp8", "tensors": "*.self_attn.*"}}, {"quantize": "w4a16"}],
        f"{LAYER}.self_attn.qkv_proj",
    ),
    "MTP": (
        "glm4_moe",
        [*ATTENTION, "model.layers.1.self_attn.o_proj"],
        [{"quantize": "fp8"}],
        "model.decoder.self_attn.o_proj",
    ),
    "experts": (
        "mixtral",
        [*ATTENTION, f"{LAYER}.block_sparse_moe.experts.0.w1"],
        [{"quantize": {"scheme": "fp8", "skip": "*.experts.*"}}],
        f"{LAYER}.block_sparse_moe.experts.0.gate_proj",
    ),
}


@pytest.mark.parametrize(
    ("kind", "modules", "steps", "name"), SGLANG_NAMES.values(), ids=SGLANG_NAMES
)
def test_sglang_gets_its_own_names(tmp_path, kind, modules, steps, name):
    mtp = int(kind == "glm4_moe")
    source = model(tmp_path, kind, *modules, num_hidden_layers=1, num_nextn_predict_layers=mtp)
    _, config, said = exported(tmp_path, source, *steps)
    assert "SGLang" in said and "--for sglang" in said and name not in str(config)
    _, config, said = exported(tmp_path, source, *steps, **{"for": "sglang"})
    listed = (
        config["config_groups"]["FP8_DYNAMIC"]["targets"] if kind == "llama" else config["ignore"]
    )
    assert name in listed and not said


@pytest.mark.parametrize(
    ("kind", "members"),
    [
        ("olmo_hybrid", ["q_proj", "k_proj", "v_proj", "g_proj"]),
        ("glm5_next", ["q_proj", "b_proj", "f_a_proj", "g_a_proj"]),
        ("deepseek_v4", ["wkv", "wgate"]),
        ("qwen4_exp", ["key_proj", "value_proj"]),
    ],
)
def test_weights_that_vllm_fuses_share_a_global_scale(tmp_path, kind, members):
    source = model(tmp_path, kind, *(f"{LAYER}.attn.{name}" for name in [*members, "o_proj"]))
    graftfs("export", source, tmp_path / "out", "--quantize", "nvfp4", "--for", "vllm")
    tensors = read_tensors(tmp_path / "out")
    *fused, apart = (
        tensors[f"{LAYER}.attn.{n}.weight_global_scale"][2] for n in [*members, "o_proj"]
    )
    assert len(set(fused)) == 1 and apart not in fused


def test_leaving_most_weights_alone_names_the_group_size_that_takes_them(tmp_path):
    tensors = {f"{name}.weight": random_bf16(0, 128, 192) for name in ATTENTION}
    source = write_model(
        tmp_path / "source", tensors | {"mlp.weight": random_bf16(1, 128, 128)}, config={}
    )
    assert "`group_size: 64`" in exported(tmp_path, source, {"quantize": "w4a16"})[2]
    assert not exported(tmp_path, source, {"quantize": {"scheme": "w4a16", "group_size": 64}})[2]
    assert not exported(
        tmp_path, source, {"quantize": "w4a16"}, {"quantize": "fp8"}, **{"for": "vllm"}
    )[2]


def test_an_unknown_model_type_names_its_guesses(tmp_path):
    source = model(tmp_path, "novel", *ATTENTION, num_hidden_layers=1)
    assert "a tied head is lm_head" in exported(tmp_path, source, {"quantize": "fp8"})[2]
    assert "'novel'" in graftfs("plan", source, "--layers", "0,0", "--strict").stderr
    assert not graftfs("plan", source, "--cast", "f16").stderr
    assert not exported(tmp_path, source, {"quantize": "fp8"}, architecture={"like": "llama"})[2]


def test_like_borrows_the_facts_of_a_family(tmp_path):
    source = model(tmp_path, "novel", *ATTENTION, "model.decoder.embed_tokens")
    step = {"quantize": "fp8"}
    assert "proj_out" not in exported(tmp_path, source, step)[1]["ignore"]
    assert (
        "proj_out"
        in exported(tmp_path, source, step, architecture={"like": "whisper"})[1]["ignore"]
    )
    recipe = write_recipe(tmp_path / "bad.json", {"from": source, "architecture": {"like": "lama"}})
    assert "'lama'" in refusal("plan", recipe)


def test_a_recipe_overrules_facts_by_pattern(tmp_path):
    others = "table", f"{LAYER}.mlp.gate", f"{LAYER}.mlp.chooser", "eyes.fc"
    source = model(tmp_path, "novel", *ATTENTION, *others)
    facts = {
        "embedding": "table.weight",
        "linear": "*.mlp.gate.weight",
        "router": "*.chooser.weight",
        "tower": "eyes.*",
        "output_head": "scores.weight",
        "ties": ["table.weight", "scores.weight"],
        "renames": {"eyes.*": "model.vision.*"},
    }
    modules, config, said = exported(tmp_path, source, {"quantize": "fp8"}, architecture=facts)
    assert (modules, said) == ({*ATTENTION, f"{LAYER}.mlp.gate"}, "")
    assert covers(config["ignore"], "scores") and covers(config["ignore"], "model.vision.fc")


def test_decoded_mlx_stacks_come_apart_for_other_loaders(tmp_path):
    source = model(tmp_path, "qwen3_moe", *ATTENTION, *EXPERTS)
    graftfs("export", source, tmp_path / "mlx", "--quantize", "mlx-q4")
    graftfs("export", tmp_path / "mlx", tmp_path / "out", "--dequantize", "--for", "vllm")
    assert read_tensors(tmp_path / "out").keys() == read_tensors(source).keys()
