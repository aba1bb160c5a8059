"""A quantized weight moves with its scales, and the config follows."""

import json

import numpy as np
import pytest
from harness import graftfs, mounted, read_config, read_tree, refusal, write_model
from quantized import (
    BLOCK_FP8,
    MLX_SCHEMES,
    assert_config_fits,
    block_fp8,
    decoder,
    differing,
    exported,
    modules_with,
    random_bytes,
    random_fp8,
    recipe,
    refused,
    shown,
    weights,
)

DOWN = [f"model.layers.{layer}.mlp.down_proj" for layer in range(3)]


@pytest.fixture
def plain(tmp_path):
    return write_model(tmp_path / "plain", decoder(), config={"num_hidden_layers": 2})


@pytest.fixture
def head(tmp_path):
    tensors = weights("mtp.fc", "mtp.mlp.down_proj") | weights("mtp.norm", shape=(128,))
    return write_model(tmp_path / "head", tensors, config={})


@pytest.fixture
def mixed(plain, tmp_path):
    """w4a16, but for one weight in fp8 and one in BF16."""
    body = {"scheme": "w4a16", "skip": "*.down_proj.weight"}
    down = {"scheme": "fp8", "tensors": f"{DOWN[1]}.weight"}
    return exported(tmp_path / "mixed", plain, {"quantize": body}, {"quantize": down})


def graft(donor, tensors="*", **more):
    return {"graft": {"from": donor, "tensors": tensors, **more}}


def fp8_model(folder, **settings):
    tensors = block_fp8(*DOWN[:2]) | weights(DOWN[2], "model.layers.2.mlp.gate", "lm_head")
    return write_model(folder, tensors, config={"quantization_config": BLOCK_FP8 | settings})


def edit_settings(folder, edit):
    config = read_config(folder)
    edit(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def test_a_quantized_source_is_shown_unchanged(mixed, mnt):
    with mounted(mixed, mnt, "--strict"):
        assert read_tree(mnt) == read_tree(mixed)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "nvfp4", "mlx-q4"])
def test_a_weight_moves_with_its_scales(plain, tmp_path, mnt, scheme):
    source = exported(tmp_path / "source", plain, {"quantize": scheme})
    stored, _ = shown(mnt, source)

    def parts(module, under):
        return {n.replace(module, under): t for n, t in stored.items() if n.startswith(module)}

    tensors, _ = shown(
        mnt,
        source,
        {"keep": "*.down_proj.weight"},
        {"copy": {f"{DOWN[0]}.weight": "copied.weight"}},
        {"strip": f"{DOWN[0]}.weight"},
        {"rename": {f"{DOWN[1]}.weight": "renamed.weight"}},
        graft(source, f"{DOWN[0]}.weight", rename={"*": "grafted.weight"}),
    )
    expected = parts(DOWN[0], "copied") | parts(DOWN[1], "renamed") | parts(DOWN[0], "grafted")
    assert len(expected) >= 6
    assert not differing(tensors, expected)


def test_naming_a_companion_alone_is_a_warning(mixed, tmp_path):
    step = {"strip": ["model.norm.weight", "*.weight_scale"]}
    assert "weight_scale" in refusal("plan", recipe(tmp_path, mixed, step), "--strict")


@pytest.mark.parametrize(
    "step",
    [
        {"rename": {"model.*": "language_model.model.*"}},
        {
            "rename": {
                "model.layers.0.*": "model.layers.1.*",
                "model.layers.1.*": "model.layers.0.*",
            }
        },
        {"copy": {"model.layers.{n}.*": "model.layers.{n+2}.*"}},
        {"copy": {"model.embed_tokens.weight": "lm_head.weight"}},
        {"strip": "model.layers.0.*"},
        {"strip": "model.layers.1.*"},
        {"keep": "*.down_proj.weight"},
        {"layers": "1,0,1"},
        {"dequantize": {"to": "bf16", "tensors": "model.layers.1.*"}},
    ],
)
@pytest.mark.parametrize("expressions", [False, True])
def test_groups_and_ignore_list_follow(mixed, mnt, step, expressions):
    def use_expressions(settings):
        settings["ignore"] = ["re:.*lm_head", "re:.*embed_tokens", r"re:.*\.0\.mlp\.down"]
        settings["config_groups"]["group_1"]["targets"] = [r"re:.*\.1\.mlp\.down"]

    if expressions:
        edit_settings(mixed, use_expressions)
    tensors, config = shown(mnt, mixed, step)
    assert_config_fits(tensors, config)
    settings = config["quantization_config"]
    groups = settings["config_groups"].values()
    listed = settings["ignore"] + [target for group in groups for target in group["targets"]]
    known = modules_with(tensors, ".weight") | {"lm_head", "Linear"}
    known |= modules_with(tensors, ".weight_packed")
    assert {name for name in listed if not name.startswith("re:")} <= known
    assert len(set(listed)) == len(listed)
    formats = {group["format"] for group in groups}
    assert settings["format"] == (formats.pop() if len(formats) == 1 else "mixed-precision")


def test_a_step_that_concerns_no_setting_leaves_the_config_file_alone(mixed, mnt):
    edit_settings(mixed, lambda settings: None)
    with mounted(mixed, mnt, "--strip", "model.norm.weight", "--strip", "*.o_proj.weight"):
        assert (mnt / "config.json").read_bytes() == (mixed / "config.json").read_bytes()


def test_a_plain_head_joins_the_ignore_list(mixed, head, mnt):
    expected = read_config(mixed)
    expected["quantization_config"]["ignore"] += ["mtp.fc", "mtp.mlp.down_proj"]
    assert shown(mnt, mixed, graft(head))[1] == expected


@pytest.mark.parametrize("key", ["modules_to_not_convert", "ignored_layers"])
def test_block_fp8_lists_follow(tmp_path, head, mnt, key):
    source = fp8_model(tmp_path / "source", **{key: ["lm_head", DOWN[2]]})
    _, config = shown(mnt, source, graft(head), {"rename": {"model.layers.2.*": "last.*"}})
    listed = ["lm_head", "mtp.fc", "mtp.mlp.down_proj", "last.mlp.down_proj"]
    assert config["quantization_config"] == BLOCK_FP8 | {key: listed}


def test_a_new_list_still_spares_the_head(tmp_path, head, mnt):
    source = fp8_model(tmp_path / "source")
    _, config = shown(mnt, source, {"rename": {"model.*": "body.*"}})
    assert config["quantization_config"] == BLOCK_FP8
    _, config = shown(mnt, source, graft(head, "mtp.fc.weight"))
    assert config["quantization_config"]["modules_to_not_convert"] == ["lm_head", "mtp.fc"]


def test_a_declaration_in_text_config_stays_there(tmp_path, head, mnt):
    config = {"text_config": {"quantization_config": BLOCK_FP8}}
    source = write_model(tmp_path / "source", block_fp8(DOWN[0]), config=config)
    _, config = shown(mnt, source, graft(head))
    assert list(config) == ["text_config"]
    assert "mtp.fc" in config["text_config"]["quantization_config"]["modules_to_not_convert"]
    assert shown(mnt, source, {"dequantize": "bf16"})[1] == {"text_config": {}}


def test_modelopt_files_follow(tmp_path, head, mnt):
    tensors = weights("lm_head", DOWN[1]) | {
        f"{DOWN[0]}.weight": random_bytes(1, "U8", 8, 16),
        f"{DOWN[0]}.weight_scale": random_fp8(2, 8, 2),
        f"{DOWN[0]}.weight_scale_2": np.array(0.5, np.float32),
        f"{DOWN[0]}.input_scale": np.array(0.25, np.float32),
    }
    listed = ["lm_head", "model.layers.1*"]
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": listed}
    source = write_model(tmp_path / "source", tensors, config={"quantization_config": settings})
    side = {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": listed}}
    (source / "hf_quant_config.json").write_text(json.dumps(side))

    steps = graft(head, "mtp.fc.weight"), {"rename": {"model.layers.0.*": "model.layers.10.*"}}
    with mounted(recipe(tmp_path, source, *steps), mnt):
        expected = ["lm_head", "mtp.fc", DOWN[1]]
        assert read_config(mnt)["quantization_config"]["ignore"] == expected
        assert (
            read_config(mnt, "hf_quant_config.json")["quantization"]["exclude_modules"] == expected
        )
    with mounted(source, mnt, "--dequantize"):
        assert read_config(mnt) == {}
        assert not (mnt / "hf_quant_config.json").exists()


def test_mlx_overrides_follow(plain, tmp_path, mnt):
    body = {"quantize": {"scheme": "mlx-q4", "skip": "*.down_proj.weight"}}
    down = {"quantize": {"scheme": "mlx-q8", "tensors": f"{DOWN[1]}.weight"}}
    source = exported(tmp_path / "source", plain, body, down)
    config = read_config(source)
    config["quantization"][DOWN[0]] = False
    (source / "config.json").write_text(json.dumps(config))

    _, config = shown(mnt, source, {"layers": "1,0,1"})
    overrides = {DOWN[0]: MLX_SCHEMES["mlx-q8"], DOWN[1]: False, DOWN[2]: MLX_SCHEMES["mlx-q8"]}
    assert (
        config["quantization"] == config["quantization_config"] == MLX_SCHEMES["mlx-q4"] | overrides
    )
    assert (
        shown(mnt, source, {"strip": "*.down_proj.weight"})[1]["quantization"]
        == MLX_SCHEMES["mlx-q4"]
    )


def test_a_quantized_donor_brings_its_config(plain, head, tmp_path, mnt):
    donor = exported(tmp_path / "donor", head, {"quantize": {"scheme": "nvfp4", "tensors": "*"}})
    tensors, config = shown(mnt, plain, graft(donor))
    assert modules_with(tensors, ".weight_scale") == {"mtp.fc", "mtp.mlp.down_proj"}
    assert_config_fits(tensors, config)
    tensors, config = shown(mnt, plain, {"quantize": "fp8"}, graft(donor))
    assert_config_fits(tensors, config)


def test_a_mixture_of_methods_is_refused(mixed, tmp_path):
    donor = fp8_model(tmp_path / "donor")
    message = refused(tmp_path, mixed, graft(donor, f"{DOWN[0]}.weight", replace=True))
    assert all(word in message for word in ("compressed-tensors", "fp8", "dequantize"))


@pytest.mark.parametrize("step", [{"dequantize": "f16"}, {"keep": "model.embed_tokens.weight"}])
@pytest.mark.parametrize("scheme", ["fp8", "mlx-q4"])
def test_the_keys_leave_with_the_last_quantized_weight(plain, mnt, scheme, step):
    quantize = {"quantize": {"scheme": scheme, "tensors": "*.o_proj.weight"}}
    assert shown(mnt, plain, quantize, step)[1] == read_config(plain)


def test_a_dropped_declaration_stays_dropped(mixed, mnt):
    steps = {"config": {"drop": ["quantization_config"]}}, {"rename": {"model.*": "*"}}
    assert "quantization_config" not in shown(mnt, mixed, *steps)[1]


def test_a_weight_whose_scale_was_not_downloaded_is_absent(tmp_path, mnt):
    tensors = block_fp8(DOWN[0])
    scale = {f"{DOWN[0]}.weight_scale_inv": tensors.pop(f"{DOWN[0]}.weight_scale_inv")}
    config = {"quantization_config": BLOCK_FP8}
    source = write_model(tmp_path / "source", tensors | weights("mtp.fc"), scale, config=config)
    (source / "model-00002-of-00002.safetensors").unlink()

    assert shown(mnt, source, {"strip": f"{DOWN[0]}.weight"}) == (weights("mtp.fc"), {})
    assert "model-00002-of-00002" in refused(tmp_path, source, {"dequantize": "bf16"})


def test_a_single_file_of_block_fp8_needs_no_config(tmp_path, mnt):
    source = fp8_model(tmp_path / "source")
    alone, _ = shown(mnt, source / "model.safetensors", {"dequantize": "bf16"})
    assert not differing(alone, shown(mnt, source, {"dequantize": "bf16"})[0])


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (np.ones((1, 2), np.float32), "[1, 2]"),
        (np.ones((1, 1), np.int32), "I32"),
        (None, "no scales"),
    ],
)
def test_scales_that_do_not_fit_are_not_decoded(tmp_path, scales, message):
    tensors = {"proj.weight": random_fp8(1, 128, 128)}
    if scales is not None:
        tensors["proj.weight_scale_inv"] = scales
    source = write_model(tmp_path / "source", tensors, config={"quantization_config": BLOCK_FP8})
    error = refusal("plan", source, "--dequantize")
    assert "proj.weight" in error and message in error
    assert message in refusal("plan", source, "--strict")


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("gptq", {"checkpoint_format": "marlin"}),
        ("gptq", {"pack_dtype": "int16"}),
        ("awq", {"version": "gemv"}),
        ("auto-round", {"data_type": "mx_fp"}),
        ("qqq", {}),
    ],
)
def test_an_unknown_method_moves_but_is_refused_by_name(tmp_path, mnt, method, settings):
    parts = {
        "qweight": np.ones((16, 8), np.int32),
        "qzeros": np.ones((1, 1), np.int32),
        "scales": np.ones((1, 8), np.float16),
    }
    tensors = {f"{module}.{part}": value for module in "ab" for part, value in parts.items()}
    config = {"quantization_config": {"quant_method": method, "bits": 4} | settings}
    source = write_model(tmp_path / "source", tensors | weights("lm_head"), config=config)

    tensors, followed = shown(mnt, source, {"strip": "a.weight"}, {"rename": {"b.*": "c.*"}})
    assert set(tensors) == {"lm_head.weight", *(f"c.{part}" for part in parts)}
    assert followed == config
    for flags in (["--dequantize"], ["--quantize", "fp8"], ["--cast", "f16"]):
        error = refusal("plan", source, *flags)
        assert all(word in error for word in [method, *settings.values()])
    error = refusal("plan", source, "--step", "scale: {tensors: a.weight, value: 2}")
    assert "dequantize" not in error


@pytest.mark.parametrize(
    ("ignore", "warning"),
    [
        (["lm_head"], f"{DOWN[0]}.weight is not quantized"),
        (["lm_head", "re:.*down_proj"], f"{DOWN[1]}.weight is quantized"),
    ],
)
def test_plan_warns_of_an_ignore_list_at_odds(mixed, ignore, warning):
    edit_settings(mixed, lambda settings: settings.update(ignore=ignore))
    graftfs("plan", mixed)
    assert warning in refusal("plan", mixed, "--strict")


def test_plan_warns_of_fused_partners_that_disagree(mixed, tmp_path):
    step = {"dequantize": {"to": "bf16", "tensors": "*.q_proj.weight"}}
    assert "servers fuse" in refusal("plan", recipe(tmp_path, mixed, step), "--strict")
