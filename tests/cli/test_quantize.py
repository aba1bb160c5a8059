"""Which weights `quantize` takes, what it declares, and what it refuses."""

import errno
import json
import struct

import numpy as np
import pytest
from harness import (
    bf16,
    graftfs,
    mount_status,
    mounted,
    random_bf16,
    read_tree,
    refusal,
    write_model,
)
from quantized import (
    MLX_SCHEMES,
    PRESETS,
    assert_config_fits,
    declared_group,
    decoder,
    differing,
    exported,
    modules_with,
    recipe,
    refused,
    shown,
    weights,
)

LAYER = "model.layers.0"
SPARED_BY_ALL = [
    "model.visual.blocks.0.attn.qkv",
    "audio_tower.layers.0.fc1",
    "mtp.fc",
    "model.layers.2.self_attn.o_proj",
]
SPARED_FOR_SERVERS = ["model.embed_tokens", "lm_head", "model.layers.1.mlp.gate"]


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", decoder(), config={"num_hidden_layers": 2})


@pytest.fixture
def every_kind(tmp_path):
    tensors = decoder() | weights(*SPARED_BY_ALL, *SPARED_FOR_SERVERS)
    tensors |= weights(f"{LAYER}.linear_attn.conv1d", shape=(8, 1, 128))
    tensors |= weights(f"{LAYER}.self_attn.q_norm", shape=(2, 128))
    tensors[f"{LAYER}.linear_attn.A_log"] = random_bf16(1, 4, 128)
    return write_model(tmp_path / "kinds", tensors, config={"num_hidden_layers": 2})


def projections():
    return {module for module in modules_with(decoder(), ".weight") if module.endswith("_proj")}


@pytest.mark.parametrize("scheme", PRESETS)
def test_default_choice_for_servers(every_kind, mnt, scheme):
    tensors, config = shown(mnt, every_kind, {"quantize": scheme})
    assert modules_with(tensors, ".weight_scale") == projections()
    assert_config_fits(tensors, config)
    # Loaders have their own names for the modules of a tower.
    assert declared_group(config, "visual.blocks.0.attn.qkv_proj") is None


def test_default_choice_for_mlx(every_kind, mnt):
    with mounted(every_kind, mnt, "--quantize", "mlx-q4"):
        for shard in mnt.glob("*.safetensors"):
            data = shard.read_bytes()
            header = json.loads(data[8 : 8 + struct.unpack("<Q", data[:8])[0]])
            assert header["__metadata__"]["format"] == "mlx"
    tensors, config = shown(mnt, every_kind, {"quantize": "mlx-q4"})
    assert modules_with(tensors, ".scales") == projections() | set(SPARED_FOR_SERVERS)
    assert config["quantization"] == config["quantization_config"] == MLX_SCHEMES["mlx-q4"]


def test_a_stored_head_that_is_tied_stays_plain(tmp_path, mnt):
    tensors = decoder(1) | weights("lm_head")
    source = write_model(tmp_path / "tied", tensors, config={"tie_word_embeddings": True})
    assert "lm_head.scales" not in shown(mnt, source, {"quantize": "mlx-q4"})[0]
    step = {"quantize": {"scheme": "w8a16", "tensors": "model.embed_tokens.weight"}}
    assert "tied" in refused(tmp_path, source, step)


def test_a_named_head_gets_a_target_of_its_own(every_kind, mnt):
    head = {"quantize": {"scheme": "fp8", "tensors": "lm_head.weight"}}
    tensors, config = shown(mnt, every_kind, {"quantize": "fp8"}, head)
    assert_config_fits(tensors, config)
    (group,) = config["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear", "lm_head"]


def test_tensors_replaces_the_choice_and_skip_trims_it(every_kind, mnt):
    step = {"scheme": "fp8", "tensors": ["mtp.*", f"{LAYER}.*"], "skip": "*.self_attn.*"}
    tensors, config = shown(mnt, every_kind, {"quantize": step})
    mlp = {f"{LAYER}.mlp.{part}_proj" for part in ("gate", "up", "down")}
    assert modules_with(tensors, ".weight_scale") == mlp | {"mtp.fc"}
    assert_config_fits(tensors, config)


def test_an_indivisible_weight_is_left_alone_with_its_partners(tmp_path, mnt):
    tensors = decoder(1)
    for expert in range(2):
        prefix = f"{LAYER}.mlp.experts.{expert}"
        tensors |= weights(f"{prefix}.gate_proj", f"{prefix}.up_proj", shape=(96, 128))
        tensors |= weights(f"{prefix}.down_proj", shape=(128, 96))
    source = write_model(tmp_path / "odd", tensors, config={})

    tensors, config = shown(mnt, source, {"quantize": "w4a16"})
    assert not any(".experts." in module for module in modules_with(tensors, ".weight_scale"))
    assert_config_fits(tensors, config)
    plan = graftfs("plan", source, "--quantize", "w4a16", "--json").stdout
    assert "groups of 128 do not divide its 96 columns" in plan and "fused with" in plan

    tensors, _ = shown(mnt, source, {"quantize": {"scheme": "w4a16", "group_size": 32}})
    assert tensors[f"{LAYER}.mlp.experts.1.down_proj.weight_scale"][1] == [128, 3]
    named = {"quantize": {"scheme": "w4a16", "tensors": "*.experts.*"}}
    assert f"96 columns of {LAYER}.mlp.experts.0.down_proj" in refused(tmp_path, source, named)


def test_skipping_a_fused_weight_spares_its_partners(source, mnt):
    tensors, config = shown(
        mnt, source, {"quantize": {"scheme": "fp8", "skip": f"{LAYER}.*.k_proj.*"}}
    )
    spared = {f"{LAYER}.self_attn.{part}_proj" for part in "qkv"}
    assert modules_with(tensors, ".weight_scale") == projections() - spared
    assert_config_fits(tensors, config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("q4", "unknown scheme 'q4'"),
        ({"scheme": "mlx-q4", "group_size": 48}, "group size 48"),
        ({"scheme": "fp8", "tensor": "*"}, "'tensors'"),
        ({"scheme": "fp8", "tensors": "model.norm.weight"}, "model.norm.weight is a norm"),
        ({"scheme": "fp8", "tensors": "*.q_proj.weight"}, "servers fuse"),
        ({"scheme": "fp8", "skip": "*"}, "takes none"),
    ],
)
def test_refusals(source, tmp_path, arguments, message):
    assert message in refused(tmp_path, source, {"quantize": arguments})


def test_quantizing_twice_points_to_dequantize(source, tmp_path):
    for again in ("nvfp4", "mlx-q4", {"scheme": "nvfp4", "tensors": "*.o_proj.weight"}):
        assert "dequantize" in refused(tmp_path, source, {"quantize": "fp8"}, {"quantize": again})


def test_transposed_weights_are_refused(tmp_path, mnt):
    gpt2 = write_model(tmp_path / "gpt2", weights("h.0.attn.c_attn", shape=(128, 384)))
    linear = write_model(tmp_path / "linear", weights("h.0.attn.c_attn", shape=(384, 128)))
    for scheme in ("fp8", "mlx-q4"):
        assert "c_attn.weight [128, 384] is stored transposed" in refused(
            tmp_path, gpt2, {"quantize": scheme}
        )
    assert "h.0.attn.c_attn.weight_scale" in shown(mnt, linear, {"quantize": "fp8"})[0]


def test_stacked_experts_left_plain_are_ignored_as_servers_name_them(tmp_path, mnt):
    experts = {
        "mtp.mlp.experts.gate_up_proj": random_bf16(1, 2, 256, 128),
        "mtp.mlp.experts.down_proj": random_bf16(2, 2, 128, 128),
    }
    source = write_model(tmp_path / "source", decoder(1) | experts, config={})
    _, config = shown(mnt, source, {"quantize": "fp8"})
    for part in ("gate", "up", "down"):
        assert declared_group(config, f"mtp.mlp.experts.0.{part}_proj") is None


def test_mixed_precision_for_servers(source, mnt):
    down = {"quantize": {"scheme": "fp8", "tensors": "*.down_proj.weight"}}
    tensors, config = shown(mnt, source, down, {"quantize": "w4a16"})
    assert modules_with(tensors, ".weight_scale") == projections()
    assert_config_fits(tensors, config)
    settings = config["quantization_config"]
    assert settings["format"] == "mixed-precision"
    assert {group["format"]: group["targets"] for group in settings["config_groups"].values()} == {
        "float-quantized": [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)],
        "pack-quantized": ["Linear"],
    }


def test_mixed_precision_for_mlx(source, mnt):
    embedding = {"quantize": {"scheme": "mlx-mxfp8", "tensors": "model.embed_tokens.weight"}}
    body = {"quantize": {"scheme": "mlx-q4", "skip": "model.embed_tokens.weight"}}
    expected = MLX_SCHEMES["mlx-q4"] | {"model.embed_tokens": MLX_SCHEMES["mlx-mxfp8"]}
    for steps in ([body, embedding], [embedding, body]):
        _, config = shown(mnt, source, *steps)
        assert config["quantization"] == config["quantization_config"] == expected


def test_nvfp4_shares_its_global_scale_across_shards(tmp_path, mnt):
    sets = [
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"],
        ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
        ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        ["mlp.experts.0.gate_proj", "mlp.experts.0.up_proj"],
        ["mlp.experts.1.w1", "mlp.experts.1.w3"],
        ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        ["mlp.experts.0.down_proj"],
    ]
    shards = [{}, {}, {}]
    for number, members in enumerate(sets):
        for place, member in enumerate(members):
            largest = 2.0 ** (number - place)
            shards[place][f"{LAYER}.{member}.weight"] = bf16(np.full((2, 16), -largest))
    tensors, _ = shown(mnt, write_model(tmp_path / "source", *shards), {"quantize": "nvfp4"})
    for number, members in enumerate(sets):
        for member in members:
            scale = tensors[f"{LAYER}.{member}.weight_global_scale"][2]
            assert struct.unpack("<f", scale) == (2688 / 2.0**number,), member


@pytest.mark.parametrize("scheme", [*PRESETS, "mlx-q4", "mlx-mxfp4", "mlx-nvfp4", "mlx-mxfp8"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_fails_export(tmp_path, scheme, value):
    values = np.ones((128, 128))
    values[77, 5] = value
    name = f"{LAYER}.self_attn.v_proj.weight"
    source = write_model(tmp_path / "source", decoder(1) | {name: bf16(values)})
    assert name in refusal("export", source, tmp_path / "out", "--quantize", scheme)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "mlx-q4"])
def test_a_value_that_is_not_finite_gives_eio(tmp_path, mnt, scheme):
    name = f"{LAYER}.self_attn.v_proj.weight"
    source = write_model(
        tmp_path / "source", decoder(1) | {name: bf16(np.full((128, 128), np.nan))}
    )
    with mounted(source, mnt, "--quantize", scheme):
        with pytest.raises(OSError) as error:
            read_tree(mnt)
        assert error.value.errno == errno.EIO
        assert name in json.dumps(mount_status(mnt))


@pytest.mark.parametrize("first", ["fp8-block", "nvfp4", "w4a16", "mlx-q3"])
def test_a_chain_equals_its_steps_and_stores_only_its_result(tmp_path, mnt, cache, first):
    tensors = weights("mlp.gate_proj", "mlp.up_proj", shape=(1024, 2048))
    source = write_model(tmp_path / "source", tensors, config={})
    stored = exported(tmp_path / "stored", source, {"quantize": first})
    decoded = exported(tmp_path / "decoded", stored, {"dequantize": "bf16"})

    chain = [{"dequantize": "bf16"}, {"quantize": "nvfp4"}]
    actual = shown(mnt, stored, *chain)
    cached = sum(path.stat().st_blocks * 512 for path in cache.rglob("*"))
    assert cached < 1.2 * sum(len(data) for _, _, data in actual[0].values())
    for other in (shown(mnt, decoded, chain[1]), shown(mnt, source, {"quantize": first}, *chain)):
        assert not differing(actual[0], other[0])
        assert actual[1] == other[1]


def test_partial_blocks_are_a_warning(tmp_path):
    source = write_model(tmp_path / "source", weights("o_proj", shape=(192, 128)))
    step = {"quantize": "fp8-block"}
    view = recipe(tmp_path, source, step)
    assert "partial blocks" in graftfs("plan", view, "--strict").stderr
    assert "partial blocks" in refusal("plan", view, "--for", "vllm")
