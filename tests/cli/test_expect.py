"""The expect step passes what holds, and says what does not."""

import json

import pytest
from harness import graftfs, random_bf16, refusal, write_model, write_recipe

HIDDEN = {"$ref": "config.json#/hidden_size", "from": "model"}


@pytest.fixture
def recipe(tmp_path):
    tensors = {f"layers.{number}.up.weight": random_bf16(number, 6, 64) for number in range(5)}
    tensors["norm.weight"] = random_bf16(5, 64)
    write_model(tmp_path / "model", tensors, config={"hidden_size": 64})
    facts = {"layers": 5, "names": ["layers.*", "norm.weight"], "lora": {"r": 8, "alpha": 16.0}}
    (tmp_path / "facts.json").write_text(json.dumps(facts))
    return lambda *steps: write_recipe(tmp_path / "r.json", {"from": "model", "steps": steps})


def test_what_holds_passes(recipe):
    expectations = {
        "only": {"$ref": "facts.json#/names"},
        "has": ["layers.4.*", "norm.weight"],
        "lacks": "mtp.*",
        "count": {"layers.*": {"$ref": "facts.json#/layers"}, "mtp.*": 0},
        "shape": {"layers.*": [None, HIDDEN], "norm.weight": [64]},
        "equal": [
            [{"$ref": "facts.json#/lora"}, {"alpha": 16, "r": 8}],
            [{"$ref": "facts.json#/dropout", "default": 0}, 0],
        ],
    }
    graftfs("plan", recipe({"expect": expectations}), "--strict")


def test_quantized_weights_keep_their_shape_and_show_their_parts(recipe):
    holds = {"only": "*.weight", "shape": {"layers.*": [6, 64]}, "count": {"*.scales": 5}}
    graftfs("plan", recipe({"quantize": "mlx-q4"}, {"expect": holds}))
    fails = recipe({"quantize": "mlx-q4"}, {"expect": {"lacks": "*.scales"}})
    assert "layers.0.up.scales" in refusal("plan", fails)


@pytest.mark.parametrize(
    "expectation, message",
    [
        ({"only": "layers.*"}, "allows 1 tensor (norm.weight)"),
        ({"has": ["layers.*", "norm.wieght"]}, "the closest are norm.weight"),
        ({"lacks": ["mtp.*", "layers.*"]}, "'layers.*', which matches 5 tensors (layers.0.up"),
        ({"count": {"layers.*": 4}}, "should be 4, but it matches 5 tensors"),
        ({"count": {"layers.*": "5"}}, "must be a number"),
        ({"count": [5]}, "takes a map"),
        ({"shape": {"*.weight": [6, HIDDEN]}}, "norm.weight should be [6,64], but it is [64]"),
        ({"shape": {"head.*": [1]}}, "'head.*', which matches no tensor"),
        ({"equal": [[1, 1], [HIDDEN, 32]]}, "64 (from config.json#/hidden_size) should equal 32"),
        ({"equal": [[{"r": 8}, {"r": 8, "alpha": 1}]]}, "should equal"),
        ({"equal": [["8", 8]]}, '"8" should equal 8'),
        ({"equal": [1, 1]}, "a list of pairs"),
        ({"lack": "x"}, "'lacks'"),
        ({}, "nothing to check"),
    ],
)
def test_what_fails_is_named(recipe, expectation, message):
    assert message in refusal("plan", recipe({"expect": expectation}))


def test_a_failed_check_leaves_no_export(recipe, tmp_path):
    refusal("export", recipe({"expect": {"has": "mtp.*"}}), tmp_path / "out")
    assert not (tmp_path / "out").exists()
