"""Each merge method against mergekit."""

import merging
import pytest
import tiny_models
import torch
from harness import read_tree
from merging import assert_close, both, weights_of, with_graftfs, with_mergekit

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GRADIENT = [{"filter": "mlp", "value": [0.1, 0.9, 0.4]}, {"value": 0.3}]


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def family(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("family")
    return merging.write_family(root, dtype=request.param, num_hidden_layers=3), request.param


def config(method, weights, base="base", **parameters):
    models = [{"model": name, "parameters": {"weight": w}} for name, w in zip("abcd", weights)]  # noqa: B905
    return {"merge_method": method, "models": models, "base_model": base, "parameters": parameters}


THREE = [0.5, GRADIENT, 0.9]
# These round each step as mergekit does, so 16-bit results have the same bits.
SAME_STEPS = {
    "task_arithmetic": config("task_arithmetic", [0.7, GRADIENT, -0.4]),
    "task_arithmetic, normalized": config(
        "task_arithmetic", THREE, normalize=True, **{"lambda": 0.8}
    ),
    "ties": config("ties", THREE, density=[0.2, 0.7]),
    "ties, a negative weight": config("ties", [1, -0.5], density=0.5, normalize=False),
    "ties, whole": config("ties", THREE),
    "ties, a few": config("ties", THREE, density=[0, 1e-6, 0.01]),
    "breadcrumbs": config("breadcrumbs", THREE, density=0.6, gamma=0.05),
    "breadcrumbs, no room for gamma": config("breadcrumbs", THREE, density=0.995),
    "breadcrumbs_ties": config("breadcrumbs_ties", THREE, density=[0.9, 0.3], normalize=True),
    "dare_ties, whole": config("dare_ties", THREE),
}
ROUNDED_ONCE = {
    "linear": config("linear", THREE, None),
    "linear, with a base": config("linear", [0.2, 0.3], normalize=False, weight=0.5),
    "passthrough, scaled": config("passthrough", [1], None, scale=GRADIENT),
    "slerp": config("slerp", [1], t=GRADIENT),
    "slerp, beyond the ends": config("slerp", [1], "b", t=[-0.5, 0, 1, 1.5]),
    "nuslerp": config("nuslerp", [0.3, GRADIENT], None),
    "nuslerp of task vectors": config("nuslerp", [0.3, GRADIENT]),
    "nuslerp by rows": config("nuslerp", [0.3, 0.6], nuslerp_flatten=False),
    "nuslerp by columns": config("nuslerp", [1, 2], nuslerp_flatten=False, nuslerp_row_wise=True),
    "multislerp": config("multislerp", THREE, None),
    "multislerp of task vectors": config("multislerp", THREE, normalize_weights=False),
    "model_stock": config("model_stock", THREE),
    "model_stock by rows": config("model_stock", [1, 1], filter_wise=True),
    "nearswap": config("nearswap", [1], t=[0.001, 0.01]),
    "karcher": config("karcher", THREE, None),
    "task vectors, rescaled": config("breadcrumbs", THREE, density=0.5, rescale=True),
}


@pytest.mark.parametrize("case", SAME_STEPS)
def test_task_arithmetic_equals_mergekit(family, tmp_path, case):
    root, dtype = family
    assert_close(*both(root, SAME_STEPS[case], tmp_path), steps=1 if dtype == torch.float32 else 0)


@pytest.mark.parametrize("case", ROUNDED_ONCE)
def test_a_method_equals_mergekit_to_rounding(family, tmp_path, case):
    root, dtype = family
    ours, theirs = both(root, ROUNDED_ONCE[case], tmp_path)
    # In BF16, mergekit's steps towards the Karcher mean take angles from cosines of 8 bits.
    assert_close(ours, theirs, steps=8 if dtype == torch.float32 or case == "karcher" else 3)
    if dtype != torch.float32:
        # The difference is mergekit's own rounding: its result in F32 is within half a step.
        exact = with_mergekit(root, ROUNDED_ONCE[case] | {"dtype": "float32"}, tmp_path / "exact")
        for name, wanted in weights_of(exact, "llama").items():
            limit = 0.51 * torch.finfo(dtype).eps * wanted.abs().max()
            assert "rescaled" in case or (ours[name] - wanted).abs().max() <= limit, name


def test_without_a_stable_sort_only_ties_at_the_threshold_differ(family, tmp_path):
    root, _ = family
    ours, theirs = both(root, config("ties", [1], density=0.4), tmp_path, stable=False)
    base, tuned = weights_of(root / "base", "llama"), weights_of(root / "a", "llama")
    for name, wanted in theirs.items():
        sizes = (tuned[name] - base[name]).abs()
        threshold = sizes.flatten().sort(descending=True).values[int(0.4 * sizes.numel()) - 1]
        assert (sizes[ours[name] != wanted] == threshold).all(), name
        assert (ours[name] != base[name]).sum() == (wanted != base[name]).sum(), name


def changes(weights, base):
    return torch.cat([(weights[name].double() - base[name]).flatten() for name in base])


RANDOM = ["dare_linear", "dare_ties", "della", "della_linear"]


@pytest.mark.parametrize("weights", [[1], [0.6, 0.3, 0.5]], ids=len)
@pytest.mark.parametrize("method", RANDOM)
def test_a_random_method_matches_in_density_scale_and_sign(family, tmp_path, method, weights):
    root, _ = family
    base = weights_of(root / "base", "llama")
    vector = changes(weights_of(root / "a", "llama"), base)
    is_large = vector.abs() > vector.abs().median()

    def figures(merged):
        change = changes(merged, base)
        moved = change != 0
        found = {
            "density": moved.double().mean(),
            "density among the large": moved[is_large].double().mean(),
            "mean size": change.abs().mean() / vector.abs().mean(),
            "spread": change.std() / vector.std(),
            "sign agreement": (change.sign() == vector.sign())[moved].double().mean(),
        }
        return {name: float(figure) for name, figure in found.items()}

    ours, theirs = both(root, config(method, weights, density=0.4, epsilon=0.3), tmp_path)
    assert figures(ours) == pytest.approx(figures(theirs), rel=0.015)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_della_ranks_a_stack_of_experts_along_mergekits_axis(tmp_path, kind):
    root = merging.write_family(tmp_path, kind)
    base, model = weights_of(root / "base", kind), tiny_models.load(kind, root / "a")
    stacks = {name: each for name, each in model.named_parameters() if each.dim() == 3}
    for name, each in stacks.items():
        each.data = base[name] + torch.linspace(0.001, 0.01, each.shape[1])[:, None]
    model.save_pretrained(root / "a")

    def kept_in_each_half(merged):
        moved = [(merged[name] != base[name]).double().chunk(2, dim=1) for name in stacks]
        return [float(half.mean()) for halves in moved for half in halves]

    ours, theirs = both(root, config("della", [1], density=0.5, epsilon=0.4), tmp_path, kind)
    assert kept_in_each_half(ours) == pytest.approx(kept_in_each_half(theirs), abs=0.03)
    assert kept_in_each_half(ours)[:2] == pytest.approx([0.3, 0.7], abs=0.03)


@pytest.mark.parametrize("method", RANDOM)
def test_a_random_method_repeats_exactly_unless_the_seed_changes(family, tmp_path, method):
    root, _ = family
    merge = config(method, [0.5, 0.5], density=0.5)
    first = read_tree(with_graftfs(root, merge, tmp_path / "first", "--threads", 1))
    assert first == read_tree(with_graftfs(root, merge | {"seed": 0}, tmp_path / "again"))
    assert first != read_tree(with_graftfs(root, merge | {"seed": 1}, tmp_path / "other"))


# What mergekit's own lists of tensors expect.
VISION = tiny_models.FAMILIES["qwen3_vl_moe"][1]["vision_config"]
GEMMA_EYES = tiny_models.FAMILIES["gemma3"][1]["vision_config"]
AS_PUBLISHED = {
    "gemma3": {"vision_config": GEMMA_EYES | {"vision_use_head": False}},
    "t5": {"feed_forward_proj": "gated-gelu"},
    "qwen3_vl_moe": {"vision_config": VISION | {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}},
}
ON_EVERY_FAMILY = {
    "slerp": config("slerp", [1], "b", t=[{"filter": "up_proj", "value": 0.8}, *GRADIENT]),
    "ties": config("ties", [[0.2, 0.9], GRADIENT], density=0.5),
}

# mergekit's own merges of these lack their experts.
BEYOND_MERGEKIT = {"ernie4_5_moe", "jamba"}


@pytest.mark.parametrize("case", ON_EVERY_FAMILY)
@pytest.mark.parametrize("kind", sorted(set(tiny_models.FAMILIES) - {"llama"} - BEYOND_MERGEKIT))
def test_other_families_answer_as_mergekits_do(tmp_path, kind, case):
    root = merging.write_family(tmp_path, kind, **AS_PUBLISHED.get(kind, {}))
    merge = ON_EVERY_FAMILY[case]
    ours = tiny_models.load(kind, with_graftfs(root, merge, tmp_path / "ours"))
    theirs = tiny_models.load(kind, with_mergekit(root, merge, tmp_path / "theirs"))
    assert_close(ours.state_dict(), theirs.state_dict(), steps=8)
    assert tiny_models.distance(tiny_models.logits(ours), tiny_models.logits(theirs)) < 1e-4
