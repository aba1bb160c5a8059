"""The mixes of GGUF against llama-quantize: with an imatrix, with `types`, and in parts."""

import functools
import itertools
import json
from collections import namedtuple

import llama_cpp
import numpy as np
import pytest
from gguf_models import FAMILIES, PROSE, assert_answers_like, exported, write_family
from harness import diagnostic_codes, graftfs, mounted, refusal, report, write_recipe
from quantized import differing

MIXES = """q8_0 q6_k q5_k_m q5_k_s q5_1 q5_0 q4_k_m q4_k_s q4_1 q4_0 iq4_nl iq4_xs
    q3_k_l q3_k_m q3_k_s q2_k""".split()  # noqa: SIM905
# A family, and what differs from its usual settings.
MODELS = {
    "gqa": ("llama-2", {"num_key_value_heads": 1, "intermediate_size": 256}),
    "odd": ("llama-3", {"num_hidden_layers": 2, "intermediate_size": 96}),
    "moe": ("qwen3-moe", {"num_hidden_layers": 1, "moe_intermediate_size": 64}),
    "eight": ("mixtral", {"num_hidden_layers": 1, "intermediate_size": 32}),
}
Model = namedtuple("Model", "source whole imatrix")


def with_imatrix(source, folder):
    whole = exported(source, folder / "bf16.gguf", "--quantize", "gguf-bf16")
    return Model(source, whole, llama_cpp.imatrix(whole, folder / "imatrix.gguf"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("mixes")
        family, changes = MODELS.get(name, (name, {}))
        return with_imatrix(write_family(folder / "source", family, **changes), folder)

    return make


def quantize(mix, **keys):
    """The flag for a `quantize` step."""
    step = {"scheme": f"gguf-{mix}"} | {key: value for key, value in keys.items() if value}
    return "--step", json.dumps({"quantize": step}, default=str)


def types_in(view):
    return {each["name"]: each["dtype"] for each in view["tensors"]}


def our_types(*target):
    [view] = report("ls", *target)["views"]
    return types_in(view)


def assert_same_file(ours, theirs):
    (keys, tensors), (their_keys, their_tensors) = llama_cpp.read(ours), llama_cpp.read(theirs)
    # ggml writes a matrix of one row as a vector.
    for side in (tensors, their_tensors):
        side |= {name: (kind, data) for name, (kind, _, data) in side.items()}
    assert differing(tensors, their_tensors) == []
    assert keys.keys() == their_keys.keys()
    # llama-quantize records the whole path.
    assert set(differing(keys, their_keys)) <= {"quantize.imatrix.file", "quantize.imatrix.dataset"}


def assert_like_llama_quantize(model, mix, weighted, scratch, types=None, flags=()):
    ours = scratch / "ours.gguf"
    step = quantize(mix, imatrix=weighted and model.imatrix, types=types)
    graftfs("export", model.source, ours, *step, "--strict", "--force")
    flags = [*flags, "--imatrix", model.imatrix] if weighted else flags
    assert_same_file(ours, llama_cpp.quantize(model.whole, scratch / "theirs.gguf", mix, *flags))


@pytest.mark.parametrize(
    ("mix", "weighted", "name"),
    [
        (*case, name)
        for case, name in zip(
            itertools.product(MIXES, [False, True]), itertools.cycle(["gqa", "odd", "moe"])
        )
    ],
)
def test_each_mix_is_what_llama_quantize_writes(mix, weighted, name, made, tmp_path):
    assert_like_llama_quantize(made(name), mix, weighted, tmp_path)


@pytest.mark.nightly
@pytest.mark.parametrize("name", MODELS)
def test_each_mix_is_so_on_each_kind_of_model(name, made, tmp_path):
    for mix, weighted in itertools.product(MIXES, [False, True]):
        assert_like_llama_quantize(made(name), mix, weighted, tmp_path)


@pytest.mark.nightly
@pytest.mark.parametrize("mix", ["q4_k_m", "iq4_xs", "q3_k_m", "q2_k"])
def test_a_published_model_gets_the_bytes_of_llama_quantize(mix, smollm, tmp_path):
    assert_like_llama_quantize(with_imatrix(smollm, tmp_path), mix, True, tmp_path)


def assert_same_choices(model, steps, cases, scratch):
    """Compares only the types, which takes no arithmetic."""
    step_of = {
        f"{mix}-{weighted}": json.loads(quantize(mix, imatrix=weighted and model.imatrix)[1])
        for mix, weighted in cases
    }
    views = {
        name: {"from": model.source, "steps": [*steps, step]} for name, step in step_of.items()
    }
    listed = report("ls", write_recipe(scratch / "mixes.json", {"views": views}))["views"]
    ours = {view["name"]: types_in(view) for view in listed}
    recipe = {"from": model.source, "steps": [*steps, {"quantize": "gguf-bf16"}]}
    whole = exported(write_recipe(scratch / "whole.json", recipe), scratch / "whole.gguf")
    for mix, weighted in cases:
        flags = ["--imatrix", model.imatrix] if weighted else []
        theirs = llama_cpp.chosen_types(whole, mix, *flags)
        assert (mix, weighted, differing(ours[f"{mix}-{weighted}"], theirs)) == (mix, weighted, [])


@pytest.mark.parametrize(
    ("name", "layers", "weighted", "mixes"),
    [
        ("gqa", 17, False, MIXES),
        ("gqa", 17, True, ["q5_0", "q4_0", "iq4_nl", "iq4_xs"]),
        ("odd", 80, False, ["q4_k_m", "q4_k_s", "iq4_xs", "q3_k_m", "q3_k_s", "q2_k"]),
        ("eight", 9, False, MIXES),
    ],
)
def test_deeper_models_get_the_same_types(name, layers, weighted, mixes, made, tmp_path):
    steps = [{"layers": ",".join("0" * layers)}]
    assert_same_choices(made(name), steps, [(mix, weighted) for mix in mixes], tmp_path)


@pytest.mark.parametrize(
    ("family", "changes"), [("lfm-2", {}), ("gemma-4", {"num_global_key_value_heads": 2})]
)
def test_the_first_blocks_count_of_heads_stands_for_all(family, changes, tmp_path):
    source = write_family(tmp_path / "source", family, num_key_value_heads=1, **changes)
    cases = [("q2_k", False), ("iq4_xs", False)]
    assert_same_choices(Model(source, None, None), [], cases, tmp_path)


@pytest.mark.nightly
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_the_same_types_and_weighted_bytes(family, made, tmp_path):
    assert_same_choices(made(family), [], list(itertools.product(MIXES, [False, True])), tmp_path)
    assert_like_llama_quantize(made(family), "q3_k_m", True, tmp_path)


@pytest.mark.parametrize(
    ("name", "mix", "weighted", "types", "flags"),
    [
        (
            "gqa",
            "q4_k_m",
            True,
            {"blk.0.ffn_up.*": "Q2_K", "blk.0.*": "iq4_xs", "output.weight": "f16"},
            r"--tensor-type blk\.0\.ffn_up=q2_k --tensor-type blk\.0\.=iq4_xs "
            "--output-tensor-type f16",
        ),
        (
            "odd",
            "q3_k_m",
            False,
            {"output.weight": "q5_1", "*.ffn_down.weight": "q6_k"},
            "--output-tensor-type q5_1 --tensor-type ffn_down=q6_k",
        ),
        (
            "odd",
            "q8_0",
            True,
            {"output.weight": "q5_1", "token_embd.weight": "q3_k"},
            "--output-tensor-type q5_1 --token-embedding-type q3_k",
        ),
        (
            "moe",
            "iq4_xs",
            True,
            {"re:.*ffn_(up|gate).*": "q3_k", "token_embd.weight": "bf16"},
            "--tensor-type ffn_(up|gate)=q3_k --token-embedding-type bf16",
        ),
        ("gqa", "bf16", False, {"token_embd.weight": "q8_0"}, "--token-embedding-type q8_0"),
    ],
)
def test_types_are_the_overrides_of_llama_quantize(
    name, mix, weighted, types, flags, made, tmp_path
):
    assert_like_llama_quantize(made(name), mix, weighted, tmp_path, types, flags.split())


@pytest.mark.parametrize("name", ["gqa", "moe"])
def test_a_given_type_shifts_the_mix_as_in_llama_quantize(name, made, tmp_path):
    deep = ["--layers", ",".join("0" * 10)]
    whole = exported(made(name).source, tmp_path / "deep.gguf", *deep, "--quantize", "gguf-bf16")
    ours = our_types(whole, *quantize("q4_k_m", types={"blk.0.*": "q8_0"}))
    assert ours == llama_cpp.chosen_types(whole, "q4_k_m", "--tensor-type", r"blk\.0\.=q8_0")
    assert ours["blk.1.attn_v.weight"] == "Q6_K"


def test_types_are_copied_from_any_part_of_another_gguf(made, tmp_path):
    model = made("moe")
    flags = ["--tensor-type", "ffn_up=iq4_nl", "--imatrix", model.imatrix]
    theirs = llama_cpp.quantize(model.whole, tmp_path / "theirs.gguf", "q3_k_m", *flags)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, theirs, tmp_path / "part")
    step = quantize("q8_0", imatrix=model.imatrix, types=tmp_path / "part-00002-of-00002.gguf")
    assert_same_file(exported(model.source, tmp_path / "ours.gguf", *step), theirs)


def test_copied_types_cross_a_tie_and_leave_the_rest_to_the_mix(made, tmp_path):
    model, types = made("gqa"), {"output.weight": "q5_1", "token_embd.weight": "q4_0"}
    other = exported(model.source, tmp_path / "other.gguf", *quantize("q2_k", types=types))
    step = quantize("q8_0", types=other)
    tied = ["--allow", "missing-weights", "--strip", "output.weight"]
    assert our_types(model.whole, *tied, *step)["token_embd.weight"] == "Q5_1"

    graftfs("export", other, tmp_path / "less.gguf", *tied, "--strip", "blk.1.ffn_up.weight")
    step = quantize("q8_0", types=tmp_path / "less.gguf")
    assert our_types(model.source, *step) == our_types(other) | {
        "output.weight": "Q4_0",
        "blk.1.ffn_up.weight": "Q8_0",
    }
    assert "blk.1.ffn_up.weight" in graftfs("plan", model.source, *step).stdout


def test_types_that_cannot_be_copied_are_refused_by_name(made, tmp_path):
    model = made("gqa")
    flags = ["--tensor-type", r"blk\.1\.attn_v=iq3_s"]
    grid = llama_cpp.quantize(model.whole, tmp_path / "grid.gguf", "q8_0", *flags)
    short = exported(model.whole, tmp_path / "short.gguf", "--layers", "0")
    for types, cause in [
        (grid, "cannot encode IQ3_S (for blk.1.attn_v.weight)"),
        (made("moe").whole, "its architecture is qwen3moe"),
        (made("odd").whole, "has the shape"),
        (short, "it has 1 layer"),
        (model.source, "not GGUF"),
        ({"*.attn_q.weight": "iq2_xs"}, "IQ2_XS (for blk.0.attn_q.weight and 1 more)"),
        ({"*.attn_q.weight": "nvfp4"}, "cannot encode NVFP4"),
        ({"*.attn_q.weight": "q4_k_m"}, "did you mean 'q4_k'"),
        (["attn_q"], "a map such as"),
        ("attn_q=q8_0", "a map such as"),
    ]:
        assert cause in refusal("plan", model.source, *quantize("q4_k_m", types=types))
    # A tensor that has such a type needs no encoder.
    assert our_types(grid, *quantize("q4_0", types=grid)) == our_types(grid)
    for scheme in ("fp8", "mlx-q4", "same", "mmproj-f16"):
        step = {"quantize": {"scheme": scheme, "types": {"*": "q8_0"}}}
        assert "`types`" in refusal("plan", model.source, "--step", json.dumps(step))


@pytest.mark.parametrize(
    ("pattern", "changed"),
    [
        ("attn_v", ["blk.0.attn_v.weight", "blk.1.attn_v.weight"]),
        (r"\.(1|7)\.ffn_(up|down)", ["blk.1.ffn_down.weight", "blk.1.ffn_up.weight"]),
        ("re:1.attn_q", ["blk.1.attn_q.weight"]),
        ("*.mlp.down_proj.weight", ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]),
        ("lm_head", ["output.weight"]),
    ],
)
def test_the_hint_for_a_pattern_of_another_kind_works(pattern, changed, made):
    source = made("gqa").source
    hinted = refusal("plan", source, *quantize("q4_0", types={pattern: "q8_0"})).split("'")[-2]
    types = our_types(source, *quantize("q4_0", types={hinted: "q8_0"}))
    assert sorted(name for name in types if types[name] == "Q8_0") == changed


def test_a_pattern_that_changes_nothing_is_reported(made):
    for types, codes in [
        ({"*.attn_v.*": "q8_0", "*.attn_x.*": "q8_0"}, ["unmatched-pattern"]),
        ({"*_norm.weight": "q8_0"}, ["no-effect"]),
        ({"*": "q8_0", "*.attn_v.*": "q4_0"}, ["no-effect"]),
        ({"*_norm.weight": "f32", "*": "q8_0"}, []),
    ]:
        assert diagnostic_codes(made("gqa").source, *quantize("q4_0", types=types)) == codes
    both = quantize("q4_0", types={"output.weight": "q8_0", "token_embd.weight": "q4_1"})
    assert diagnostic_codes(made("odd").source, *both) == ["no-effect"]


def test_the_keys_of_an_imatrix_last_as_long_as_its_tensors(made, tmp_path):
    model = made("gqa")
    first = llama_cpp.quantize(
        model.whole, tmp_path / "first.gguf", "q5_k_m", "--imatrix", model.imatrix
    )
    for mix, stays in [("q5_k_m", True), ("q4_0", False)]:
        [view] = report("ls", first, *quantize(mix))["views"]
        assert any(key.startswith("quantize.imatrix.") for key in view["metadata"]) == stays
    flags = ["--allow-requantize", "--imatrix", model.imatrix]
    assert_same_file(
        exported(first, tmp_path / "ours.gguf", *quantize("q3_k_l", imatrix=model.imatrix)),
        llama_cpp.quantize(first, tmp_path / "theirs.gguf", "q3_k_l", *flags),
    )


@pytest.mark.parametrize("size", ["20KB", "200KB"])
def test_llama_cpp_answers_from_the_parts_of_a_mount(size, made, tmp_path, mnt):
    model = made("gqa")
    step = quantize("iq4_xs", imatrix=model.imatrix, types={"*.attn_*": "q8_0"})
    whole = exported(model.source, tmp_path / "whole.gguf", *step)
    with mounted(model.source, mnt, *step, "--shard-size", size):
        [first] = mnt.glob("model-00001-of-*.gguf")
        logits, _ = llama_cpp.last_logits(first, PROSE, tmp_path)
    np.testing.assert_array_equal(logits, llama_cpp.last_logits(whole, PROSE, tmp_path)[0])
    assert_answers_like(model.source, whole, tmp_path, 0.2)
