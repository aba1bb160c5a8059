"""The layers step: which tensors move, and how the config follows."""

import numpy as np
import pytest
from harness import graftfs, mounted, read_config, read_tensors, refusal, write_model, write_recipe


def stack_of(prefix, numbers):
    """Layers that each hold the number they had in the source."""
    return {
        f"{prefix}.{place}.{part}": np.array([number], np.uint8)
        for place, number in enumerate(numbers)
        for part in ("norm.weight", "mlp.experts.0.weight")
    }


@pytest.fixture
def recipe(tmp_path):
    def write(stacks, config, layers):
        tensors = {}
        for prefix, count in stacks.items():
            tensors |= stack_of(prefix, range(count))
        model = write_model(tmp_path / "model", tensors, config=config)
        return write_recipe(tmp_path / "r.json", {"from": model, "steps": [{"layers": layers}]})

    return write


@pytest.fixture
def view(recipe, mnt):
    """Checks which old layers each stack ends with, and gives the config."""

    def check(stacks, config, layers, expected):
        with mounted(recipe(stacks, config, layers), mnt):
            found = {name: data for name, (_, _, data) in read_tensors(mnt).items()}
            result = read_config(mnt) if (mnt / "config.json").exists() else None
        wanted = {}
        for prefix, count in stacks.items():
            wanted |= stack_of(prefix, expected.get(prefix, range(count)))
        assert found == {name: array.tobytes() for name, array in wanted.items()}
        return result

    return check


@pytest.mark.parametrize(
    "order, expected",
    [
        ("0-2, 1-2,11", [0, 1, 2, 1, 2, 11]),
        ("11-9", [11, 10, 9]),
        (10, [10]),
        ([3, "0-1"], [3, 0, 1]),
        ({"order": "1,0", "prefix": "transformer.h."}, [1, 0]),
    ],
)
def test_orders(view, order, expected):
    config = view({"transformer.h": 12}, {"n_layer": 12}, order, {"transformer.h": expected})
    assert config == {"n_layer": len(expected)}


def test_a_model_without_a_config_gets_none(view):
    assert view({"layers": 3}, None, "2,0", {"layers": [2, 0]}) is None


VISION_LANGUAGE = {"model.language_model.layers": 3, "model.visual.blocks": 3, "mtp.layers": 1}


def vision_language_config(types="abc", depth=3, mtp=1):
    text = {"num_hidden_layers": len(types), "layer_types": [*types], "mtp_num_hidden_layers": mtp}
    return {"text_config": text, "vision_config": {"depth": depth}}


@pytest.mark.parametrize(
    "layers, expected, changes",
    [
        ("2,0", {"model.language_model.layers": [2, 0]}, {"types": "ca"}),
        ({"order": 1, "prefix": "model.visual.blocks"}, {"model.visual.blocks": [1]}, {"depth": 1}),
        ({"order": "0,0", "prefix": "mtp.layers"}, {"mtp.layers": [0, 0]}, {"mtp": 2}),
    ],
)
def test_each_stack_has_its_own_settings(view, layers, expected, changes):
    config = view(VISION_LANGUAGE, vision_language_config(), layers, expected)
    assert config == vision_language_config(**changes)


def test_the_decoder_goes_before_the_encoder(view):
    config = {"num_hidden_layers": 3, "encoder_layers": 3, "decoder_layers": 3}
    stacks = {"model.encoder.layers": 3, "model.decoder.layers": 3}
    result = view(stacks, config, "0,2", {"model.decoder.layers": [0, 2]})
    assert result == config | {"decoder_layers": 2}


def test_layers_past_the_count_follow_the_last(view):
    config = {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 2,
        "compress_ratios": [0, 1, 2, 3, 9],
    }
    result = view({"model.layers": 5}, config, "0,3", {"model.layers": [0, 3, 4]})
    assert result == {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "compress_ratios": [0, 3, 9],
    }


def test_lists_follow_only_if_they_go_by_layer(view):
    unrelated = {"eos_token_id": [7, 8, 9], "mrope_section": [1, 2, 3], "sizes": [1, 2]}
    config = unrelated | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [0, 2],
        "no_rope_layers": [1, 1, 0],
        "intermediate_size": [10, 20, 30],
        "hybrid_override_pattern": "M*-",
    }
    assert view({"model.layers": 3}, config, "2,1,2,1", {"model.layers": [2, 1, 2, 1]}) == {
        **unrelated,
        "num_hidden_layers": 4,
        "mlp_only_layers": [0, 2],
        "no_rope_layers": [0, 1, 0, 1],
        "intermediate_size": [30, 20, 30, 20],
        "hybrid_override_pattern": "-*-*",
    }
    result = view({"model.layers": 3}, config, "1,0,0", {"model.layers": [1, 0, 0]})
    assert result["mlp_only_layers"] == [1, 2]


@pytest.mark.parametrize("key", ["first_k_dense_replace", "decoder_sparse_step"])
def test_a_setting_that_cannot_follow_is_a_warning(recipe, key):
    config = {"num_hidden_layers": 4, key: 2}
    graftfs("plan", recipe({"model.layers": 4}, config, "0-3,2-3"), "--strict")
    assert f"{key} is 2" in refusal("plan", recipe({"model.layers": 4}, config, "3,0"), "--strict")


@pytest.mark.parametrize(
    "stacks, layers, message",
    [
        ({"model.layers": 3}, "0-3", "model.layers has no layer 3"),
        ({"model.layers": 4}, "0-3", "past the config's count of 3"),
        ({"model.layers": 3}, "0..2", "'0..2' is not a layer number"),
        ({"model.layers": 3}, "-1", "'-1' is not a layer number"),
        ({"model.layers": 3}, "", "names no layer"),
        ({"model.layers": 3}, "0-99999999999", "at most 100000 layers"),
        ({"model.layers": 3}, {"order": 0, "prefix": "h"}, "one of model.layers"),
        ({"a.layers": 3, "b.layers": 3}, "0", "one of a.layers, b.layers"),
    ],
)
def test_refusals(recipe, stacks, layers, message):
    assert message in refusal("plan", recipe(stacks, {"num_hidden_layers": 3}, layers))


@pytest.mark.parametrize("count", [2.0, "2"])
def test_a_count_that_is_no_whole_number_is_refused(tmp_path, count):
    tensors = {f"model.layers.{n}.weight": ("U8", [1], b"x") for n in range(2)}
    model = write_model(tmp_path / "odd", tensors, config={"num_hidden_layers": count})
    assert "num_hidden_layers" in refusal("plan", model, "--step", "layers: '1,0,1'")
