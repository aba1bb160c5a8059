"""concat, split, stack, unstack, permute and resize, against numpy."""

import itertools
import math

import numpy as np
import pytest
from harness import (
    graftfs,
    mounted,
    read_config,
    read_tensors,
    refusal,
    write_model,
    write_recipe,
)

DTYPES_BY_BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"],
    16: ["I16", "U16", "F16", "BF16"],
    32: ["I32", "U32", "F32"],
    64: ["C64", "F64", "I64", "U64"],
}
BITS = {dtype: bits for bits, dtypes in DTYPES_BY_BITS.items() for dtype in dtypes}


def codes(dtype, *shape, seed=0):
    """Random bit patterns, one array element for each element of the dtype."""
    kind = f"<u{math.ceil(BITS[dtype] / 8)}"
    return np.random.default_rng(seed).integers(0, 2 ** BITS[dtype], shape, dtype=kind)


def packed(dtype, array):
    data = np.ascontiguousarray(array)
    if BITS[dtype] < 8:
        bits = np.unpackbits(data.reshape(-1, 1), axis=1, count=BITS[dtype], bitorder="little")
        data = np.packbits(bits, bitorder="little")
    return dtype, list(array.shape), data.tobytes()


def by_dtype(arrays_of):
    """The arrays that `arrays_of(dtype)` names, for every dtype, as `DTYPE.name`."""
    return {
        f"{dtype}.{name}": packed(dtype, array)
        for dtype in BITS
        for name, array in arrays_of(dtype).items()
    }


@pytest.fixture
def recipe(tmp_path):
    def write(tensors, *steps, config=None):
        model = write_model(tmp_path / "model", tensors, config=config)
        return write_recipe(tmp_path / "recipe.json", {"from": model, "steps": steps})

    return write


@pytest.fixture
def view(recipe, mnt, cache):
    """The tensors that some steps give. Unless `computed`, they must leave the cache empty."""

    def read(tensors, *steps, computed=False):
        with mounted(recipe(tensors, *steps), mnt):
            result = read_tensors(mnt)
        cached = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
        assert (cached > 0) == computed
        return result

    return read


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_joins_every_dtype_on_any_axis(view, axis):
    def parts(dtype):
        sides = {"q": 8, "k": 0, "v": 4}
        shapes = {name: np.insert([3, 4], axis % 3, side) for name, side in sides.items()}
        return {name: codes(dtype, *shape, seed=ord(name)) for name, shape in shapes.items()}

    step = {"concat": {"tensors": ["*.q", "*.k", "*.v"], "into": "*.qkv", "axis": axis}}
    expected = by_dtype(lambda dtype: {"qkv": np.concatenate([*parts(dtype).values()], axis)})
    assert view(by_dtype(parts), step) == expected


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("sizes", [None, [8, 0, 4]])
def test_split_cuts_every_dtype_on_any_axis(view, axis, sizes):
    def parts(dtype):
        places = np.cumsum(sizes)[:-1] if sizes else 3
        return dict(zip("abc", np.split(codes(dtype, 12, 12, 12), places, axis), strict=True))

    step = {"tensors": "*.x", "into": ["*.a", "*.b", "*.c"], "axis": axis}
    step |= {"sizes": sizes} if sizes else {}
    source = by_dtype(lambda dtype: {"x": codes(dtype, 12, 12, 12)})
    assert view(source, {"split": step}) == by_dtype(parts)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [0, 4, 8, 20])
def test_resize_cuts_or_pads_every_dtype(view, axis, size):
    def resized(dtype):
        padded = np.pad(codes(dtype, 8, 8), [(0, 12 * (axis == each)) for each in (0, 1)])
        return {"x": padded.take(range(size), axis)}

    source = by_dtype(lambda dtype: {"x": codes(dtype, 8, 8)})
    step = {"resize": {"tensors": "*", "axis": axis, "size": size}}
    assert view(source, step) == by_dtype(resized)


def test_stack_orders_by_number_and_unstack_undoes_it(view):
    whole = by_dtype(lambda dtype: {"all": codes(dtype, 12, 3, 4)})
    members = by_dtype(lambda dtype: {f"e.{i}": x for i, x in enumerate(codes(dtype, 12, 3, 4))})
    for name, array in {"scalar": codes("F32", 3), "empty": codes("F32", 2, 0, 4)}.items():
        whole[f"{name}.all"] = packed("F32", array)
        members |= {f"{name}.e.{i}": packed("F32", x) for i, x in enumerate(array)}
    assert view(members, {"stack": {"*.e.{i}": "*.all"}}) == whole
    assert view(whole, {"unstack": {"*.all": "*.e.{i}"}}) == members


def test_steps_may_reuse_the_names_that_they_free(view):
    a, b = codes("U8", 2, 3), codes("U8", 2, 3, seed=1)
    result = view(
        {"a": a, "b": b},
        {"concat": {"tensors": ["b", "a"], "into": "a"}},
        {"split": {"tensors": "a", "into": ["a", "b"]}},
    )
    assert result == {"a": packed("U8", b), "b": packed("U8", a)}


def test_permute_in_every_order(view):
    source, steps, expected = {}, [], {}
    shapes = {"U8": (5, 33, 2, 7), "BF16": (3, 1, 70, 37), "F32": (2, 3, 4, 5), "I64": (9, 2, 1, 3)}
    for number, axes in enumerate(itertools.permutations(range(4))):
        steps.append({"permute": {"tensors": f"{number}.*", "axes": axes}})
        for dtype, shape in shapes.items():
            source[f"{number}.{dtype}"] = packed(dtype, codes(dtype, *shape))
            expected[f"{number}.{dtype}"] = packed(dtype, codes(dtype, *shape).transpose(axes))
    assert view(source, *steps, computed=True) == expected


def test_permute_moves_whole_bytes_of_every_dtype(view):
    source = by_dtype(lambda dtype: {"x": codes(dtype, 3, 5, 4)})
    expected = by_dtype(lambda dtype: {"x": codes(dtype, 3, 5, 4).swapaxes(0, 1)})
    assert (
        view(source, {"permute": {"tensors": "*", "axes": [1, 0, -1]}}, computed=True) == expected
    )


@pytest.mark.parametrize(
    "shape, axes, computed",
    [
        ((6, 1, 4), (0, 2, 1), False),
        ((5, 7, 2049), (1, 0, 2), False),
        ((3, 0, 2), (2, 1, 0), False),
        ((), (), False),
        # These take several bands: with reads that skip gaps or span them, and that end inside
        # a row or a slab.
        ((1031, 9001), (1, 0), True),
        ((4_500_001, 2), (1, 0), True),
        ((3, 1_500_007), (1, 0), True),
        ((2, 2101, 2203), (0, 2, 1), True),
        ((70, 301, 223), (0, 2, 1), True),
        ((37, 3, 2, 151, 149), (4, 0, 3, 1, 2), True),
    ],
)
def test_permute_of_large_and_trivial_shapes(view, shape, axes, computed):
    array = codes("U16", *shape)
    result = view({"x": array}, {"permute": {"tensors": "x", "axes": axes}}, computed=computed)
    assert result == {"x": packed("U16", array.transpose(axes))}


def test_permute_reads_from_other_steps(view):
    a, b = codes("U16", 300, 500), codes("U16", 300, 200, seed=1)
    result = view(
        {"a": a, "b": b},
        {"concat": {"tensors": ["a", "b"], "into": "x", "axis": 1}},
        {"permute": {"tensors": "x", "axes": [1, 0]}},
        {"resize": {"tensors": "x", "axis": 1, "size": 333}},
        {"permute": {"tensors": "x", "axes": [1, 0]}},
        computed=True,
    )
    assert result == {"x": packed("U16", np.pad(np.hstack([a, b]), [(0, 33), (0, 0)]))}


def test_vocab_size_follows_once_embedding_and_head_agree(recipe, mnt):
    tensors = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], codes("U8", 10, 4))
    config = {"vocab_size": 10, "text_config": {"vocab_size": 10, "eos_token_id": [2, 9]}}

    def vocab_sizes(*steps):
        with mounted(recipe(tensors, *({"resize": step} for step in steps), config=config), mnt):
            return read_config(mnt)["vocab_size"], read_config(mnt)["text_config"]["vocab_size"]

    embedding, head = ({"tensors": name, "size": 16} for name in tensors)
    assert vocab_sizes(embedding) == (10, 10)
    assert vocab_sizes(embedding, head) == (16, 16)
    assert vocab_sizes({"tensors": "*", "axis": 1, "size": 16}) == (10, 10)
    shorter = recipe(tensors, {"resize": {"tensors": "*", "size": 9}}, config=config)
    assert "eos_token_id lies outside" in refusal("plan", shorter, "--strict")


def test_steps_leave_the_tensors_of_a_missing_shard_alone(tmp_path):
    model = write_model(tmp_path / "model", {"a": codes("U8", 4)}, {"b": codes("U8", 4)})
    (model / "model-00002-of-00002.safetensors").unlink()

    def resize(name):
        steps = [{"resize": {"tensors": name, "size": 2}}, {"keep": name}]
        return write_recipe(tmp_path / "recipe.json", {"from": model, "steps": steps})

    graftfs("export", resize("a"), tmp_path / "out")
    assert read_tensors(tmp_path / "out") == {"a": packed("U8", codes("U8", 4)[:2])}
    assert "model-00002-of-00002.safetensors" in refusal("plan", resize("b"))


@pytest.mark.parametrize(
    "step, message",
    [
        ({"concat": {"tensors": ["*.q", "*.k"], "into": "*.qk"}}, "1.q has no partner"),
        ({"concat": {"tensors": ["0.q", "wide"], "into": "x"}}, "U8 [2, 3] and U8 [2, 5]"),
        ({"concat": {"tensors": ["0.q", "signed"], "into": "x"}}, "U8 [2, 3] and I8 [2, 3]"),
        ({"concat": {"tensors": ["0.q", "0.k"], "into": "x", "axis": 2}}, "has no axis 2"),
        ({"concat": {"tensors": ["0.q", "0.k"], "into": "wide"}}, "wide"),
        ({"concat": {"tensors": [r"re:\d\.q", "0.k"], "into": "x"}}, "0.q and 1.q both match"),
        ({"concat": {"tensors": "*.q", "into": "x"}}, "at least two"),
        ({"split": {"tensors": "wide", "into": ["a", "b"], "axis": 1}}, "give `sizes`"),
        ({"split": {"tensors": "wide", "into": ["a", "b"], "sizes": [1, 2]}}, "add up to 3"),
        ({"split": {"tensors": "wide", "into": ["a", "b"], "sizes": [2]}}, "needs as many"),
        ({"split": {"tensors": "wide", "into": ["a", "b"], "sizes": [3, -1]}}, "not -1"),
        ({"split": {"tensors": "nibbles", "into": ["a", "b"], "axis": 1}}, "inside a byte"),
        ({"stack": {"{i}.k": "k"}}, "k has no tensor for index 1, before 2.k"),
        ({"stack": {"*.q": "q"}}, "needs {i}"),
        ({"stack": {"0.{i}": "x"}}, "not a number"),
        ({"stack": {"{i}.*": "x"}}, "would both be at index 0"),
        ({"unstack": {"wide": "x"}}, "needs {i}"),
        ({"unstack": {"scalar": "x.{i}"}}, "scalar: shape [] has no axis 0"),
        ({"unstack": {"hollow": "x.{i}"}}, "more than 4000000 tensors"),
        ({"permute": {"tensors": "wide", "axes": [0, 0]}}, "each axis of shape [2, 5] once"),
        ({"permute": {"tensors": "wide", "axes": [0]}}, "each axis of shape [2, 5] once"),
        ({"permute": {"tensors": "nibbles", "axes": [1, 0]}}, "share a byte"),
        ({"resize": {"tensors": "wide", "size": 2**50}}, "overflows"),
        ({"resize": {"tensors": "nibbles", "axis": 1, "size": 3}}, "inside a byte"),
        ({"resize": {"tensors": "wide", "sise": 1}}, "'size'"),
    ],
)
def test_refusals(recipe, step, message):
    tensors = dict.fromkeys(["0.q", "0.k", "1.q", "2.k"], codes("U8", 2, 3))
    tensors |= {
        "wide": codes("U8", 2, 5),
        "signed": packed("I8", codes("I8", 2, 3)),
        "nibbles": packed("F4", codes("F4", 2, 6)),
        "scalar": codes("U8"),
        "hollow": ("U8", [2**40, 0], b""),
    }
    assert message in refusal("plan", recipe(tensors, step))
