"""What follows `layers` in particular families, and the ways to write an order."""

import json

import numpy as np
import pytest
from harness import as_raw, graftfs, read_config, read_tensors, refusal, write_model


def layers(order, prefix="model.layers"):
    return {
        f"{prefix}.{new}.mlp.weight": np.full(2, old, np.float32) for new, old in enumerate(order)
    }


def raw(tensors):
    return {name: as_raw(each) for name, each in tensors.items()}


def export(tmp_path, tensors, config, *flags):
    source = write_model(tmp_path / "source", tensors, config=config)
    said = graftfs("export", source, tmp_path / "out", *flags).stderr
    return read_tensors(tmp_path / "out"), read_config(tmp_path / "out"), said


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        (["--layers", "4-"], [4, 5]),
        (["--layers", "0,3-"], [0, 3, 4, 5]),
        (["--step", 'layers: {drop: "1,3-4"}'], [0, 2, 5]),
        (["--step", "layers: {drop: 2-}"], [0, 1]),
    ],
)
def test_orders(tmp_path, flags, order):
    tensors, config, _ = export(tmp_path, layers(range(6)), {"num_hidden_layers": 6}, *flags)
    assert (tensors, config) == (raw(layers(order)), {"num_hidden_layers": len(order)})


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ("{drop: 6}", "no layer 6"),
        ("{drop: 0-}", "every layer"),
        ("6-", "no layer 6"),
        ("{order: 1, drop: 2}", "either"),
        ("{prefix: model.layers}", "either"),
    ],
)
def test_bad_orders(tmp_path, step, cause):
    source = write_model(tmp_path / "source", layers(range(6)))
    assert cause in refusal("plan", source, "--step", f"layers: {step}")


SLIDING, FULL = "sliding_attention", "full_attention"
SETTINGS = {
    "a count left to its default": (
        {"model_type": "llava", "text_config": {"model_type": "llama"}},
        {"text_config": {"model_type": "llama", "num_hidden_layers": 3}},
    ),
    "a list left to its default": (
        {"model_type": "gemma2", "num_hidden_layers": 4},
        {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, FULL]},
    ),
    "a list in place of a count": (
        {"model_type": "nemotron_h", "layers_block_type": ["a", "b", "c", "d"]},
        {"layers_block_type": ["b", "c", "d"]},
    ),
    "a map by number": (
        {"num_hidden_layers": 4, "per_layer_config": {"0": {"a": 1}, "3": {"a": 2}}},
        {"num_hidden_layers": 3, "per_layer_config": {"2": {"a": 2}}},
    ),
    "numbers from 1": (
        {"num_hidden_layers": 4, "linear_attn_config": {"kda_layers": [1, 2, 4]}},
        {"num_hidden_layers": 3, "linear_attn_config": {"kda_layers": [1, 3]}},
    ),
}


@pytest.mark.parametrize(("before", "changes"), SETTINGS.values(), ids=SETTINGS)
def test_settings(tmp_path, before, changes):
    assert export(tmp_path, layers(range(4)), before, "--layers", "1-")[1:] == (
        before | changes,
        "",
    )


def test_gemma_4_keeps_a_slice_for_each_layer_outside_the_stack(tmp_path):
    def model(order):
        table = np.arange(36, dtype=np.float32).reshape(3, 6, 2)[:, order].reshape(3, -1)
        outside = {"embed_tokens_per_layer": table, "per_layer_model_projection": table.T.copy()}
        return layers(order) | {f"model.{name}.weight": each for name, each in outside.items()}

    config = {"model_type": "gemma4_text", "num_hidden_layers": 6, "num_kv_shared_layers": 4}
    config["layer_types"] = [SLIDING, FULL] * 3
    tensors, after, said = export(tmp_path, model(list(range(6))), config, "--layers", "0-1,4-5")
    assert (tensors, after["num_kv_shared_layers"], said) == (raw(model([0, 1, 4, 5])), 2, "")
    assert "last layer" in refusal("plan", tmp_path / "source", "--layers", "0-4", "--strict")


def test_t5_keeps_its_position_bias_first_and_its_encoder_whole(tmp_path):
    bias = {
        "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight": np.ones(
            (2, 2), np.float32
        )
    }
    rest = layers(range(3), "encoder.block") | bias
    before = {"model_type": "t5", "num_layers": 3, "is_encoder_decoder": True}
    found = export(tmp_path, layers(range(3), "decoder.block") | rest, before, "--layers", "1-")
    assert found == (
        raw(layers([1, 2], "decoder.block") | rest),
        before | {"num_decoder_layers": 2},
        "",
    )


def test_other_json_files_follow(tmp_path):
    config = {"model_type": "whisper", "decoder_layers": 4}
    source = write_model(
        tmp_path / "source", layers(range(4), "model.decoder.layers"), config=config
    )
    (source / "generation_config.json").write_text(
        json.dumps({"alignment_heads": [[0, 1], [2, 0], [3, 2]]})
    )
    (source / "params.json").write_text(json.dumps({"n_layers": 4}))
    out = tmp_path / "out"
    graftfs("export", source, out, "--layers", "0,3")
    assert read_config(out, "generation_config.json") == {"alignment_heads": [[0, 1], [1, 2]]}
    assert read_config(out, "params.json") == {"n_layers": 2}


def test_kinds_of_layers_that_no_setting_explains_are_refused(tmp_path):
    tensors = layers(range(4)) | {"model.layers.1.extra.weight": np.ones(1, np.float32)}
    source = write_model(tmp_path / "source", tensors, config={"num_hidden_layers": 4})
    said = graftfs("plan", source, "--layers", "1-", status=2).stderr
    assert "model.layers.0.extra.weight" in said
    assert not graftfs("plan", tmp_path / "source", "--layers", "0-2").stderr
