"""The experts step on hand-built models. The sweep of families loads its results."""

import numpy as np
import pytest
from harness import as_raw, graftfs, random_bf16, read_config, read_tensors, refusal, write_model

COUNT = 8


def block(layer):
    return f"model.layers.{layer}.mlp"


def values(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def tensors_of(kept_by_layer, stacked):
    tensors = {}
    for layer, kept in kept_by_layer.items():
        stack = values(layer, COUNT, 4, COUNT)[kept]
        if stacked:
            tensors[f"{block(layer)}.experts.down_proj"] = stack
        else:
            tensors |= {
                f"{block(layer)}.experts.{i}.down_proj.weight": w for i, w in enumerate(stack)
            }
        tensors[f"{block(layer)}.gate.weight"] = values(10, COUNT, 4)[kept]
        tensors[f"{block(layer)}.gate.e_score_correction_bias"] = values(11, COUNT)[kept]
        tensors[f"{block(layer)}.shared_experts.gate_proj.weight"] = values(12, COUNT, 4)
    return tensors


def source(folder, stacked=False, **config):
    config = {
        "model_type": "deepseek_v3",
        "n_routed_experts": COUNT,
        "num_experts_per_tok": 2,
    } | config
    whole = dict.fromkeys((0, 1), list(range(COUNT)))
    return write_model(folder / "source", tensors_of(whole, stacked), config=config)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("[0, 2, 5]", {0: [0, 2, 5], 1: [0, 2, 5]}),
        ('"7,5-"', None),
        ('{0: [7, 1, 2], 1: "5-"}', {0: [7, 1, 2], 1: [5, 6, 7]}),
    ],
)
def test_experts_routers_and_the_config_follow(tmp_path, stacked, keep, kept):
    command = (
        "export",
        source(tmp_path, stacked),
        tmp_path / "out",
        "--step",
        f"experts: {{keep: {keep}}}",
    )
    if kept is None:
        assert "listed twice" in refusal(*command)
        return
    assert not graftfs(*command).stderr
    wanted = {name: as_raw(each) for name, each in tensors_of(kept, stacked).items()}
    assert read_tensors(tmp_path / "out") == wanted
    assert read_config(tmp_path / "out")["n_routed_experts"] == 3


@pytest.mark.parametrize(("keep", "groups"), [("[0, 3, 4, 5]", 2), ("[0, 1, 2, 5]", 1)])
def test_routing_by_groups_stays_only_if_they_are_filled_evenly(tmp_path, keep, groups):
    model = source(tmp_path, n_group=2, topk_group=1)
    said = graftfs("export", model, tmp_path / "out", "--step", f"experts: {{keep: {keep}}}").stderr
    assert read_config(tmp_path / "out")["n_group"] == groups
    assert ("groups" in said) == (groups == 1)


@pytest.mark.parametrize(
    ("keep", "cause"),
    [
        ("[0, 8]", "no expert 8"),
        ("[3]", "num_experts_per_tok = 2"),
        ("{0: [0, 1]}", "no list for '1'"),
        ("{0: [0, 1], 1: [0, 1, 2]}", "one count"),
        ("{0-2: [0, 1]}", "layer 2"),
        ("[a]", "not an expert number"),
    ],
)
def test_refusals(tmp_path, keep, cause):
    assert cause in refusal("plan", source(tmp_path), "--step", f"experts: {{keep: {keep}}}")


def test_quantized_stacks_are_pruned_with_their_scales(tmp_path):
    tensors = {
        f"{block(0)}.experts.down_proj": random_bf16(0, 4, 64, 64),
        f"{block(0)}.gate.weight": random_bf16(1, 4, 64),
    }
    model = write_model(tmp_path / "source", tensors, config={"num_experts": 4})
    prune, quantize = ("--step", "experts: {keep: [3, 1]}"), ("--quantize", "mlx-q4")
    graftfs("diff", model, *prune, *quantize, model, *quantize, *prune)


def test_a_router_that_disagrees_with_its_experts_is_a_fault(tmp_path):
    by_hand = "--strip", "*.experts.[6-7].*", "--step", "config: {set: {n_routed_experts: 6}}"
    said = refusal("plan", source(tmp_path), *by_hand, "--strict")
    assert f"{block(0)}.gate.weight routes to 8 experts, but {block(0)} has 6" in said
