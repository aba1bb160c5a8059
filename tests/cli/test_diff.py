"""`diff`, with figures from numpy."""

import re
import shutil

import numpy as np
import pytest
from harness import graftfs, read_tensors, refusal, report, write_model, write_recipe


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def differences(*args):
    [view] = report("diff", *args, status=1)["views"]
    return view


def names(entries):
    return [entry["name"] for entry in entries]


def figures(a, b):
    a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
    expected = {
        "max_error": np.abs(a - b).max(),
        "relative_rms": np.linalg.norm(a - b) / np.linalg.norm(a),
        "cosine": a @ b / np.linalg.norm(a) / np.linalg.norm(b),
    }
    return pytest.approx(expected, rel=1e-9)


def test_copies_are_equal_however_they_are_sharded(tmp_path):
    first, second = {"a": normal(0, 5), "empty": normal(0, 0, 4)}, {"b": normal(1, 700, 500)}
    one = write_model(tmp_path / "one", first | second, config={"x": float("nan"), "y": 1})
    two = write_model(tmp_path / "two", second, first, config={"y": 1, "x": float("nan")})
    result = report("diff", one, two)
    assert result["same"]
    assert result["views"][0]["unchanged"] == 3
    assert "No differences" in graftfs("diff", one, two).stdout


def test_every_kind_of_difference(tmp_path):
    big = normal(0, 700, 500)
    last_bit = big.copy()
    last_bit.view(np.uint32)[-1, -1] ^= 1
    before = {"same": normal(1, 4), "bit": big, "shape": normal(2, 2, 3), "old": normal(3, 2000)}
    after = {
        "same": normal(1, 4),
        "bit": last_bit,
        "shape": normal(2, 3, 2),
        "new": normal(3, 2000),
    }
    # These two agree in all but their ends, so are no rename.
    before["gone"], after["come"] = big, last_bit
    one = write_model(tmp_path / "one", before, config={"a": 1, "b": {"c": [1], "d": None}})
    two = write_model(tmp_path / "two", after, config={"a": 1, "b": {"c": [2]}, "e": {"f": 0}})

    view = differences(one, two)
    assert view["added"] == [{"name": "come", "dtype": "F32", "shape": [700, 500], "scheme": None}]
    assert names(view["removed"]) == ["gone"]
    assert view["renamed"] == [{"a": "old", "b": "new"}]
    assert names(view["changed"]) == ["bit", "shape"]
    assert view["unchanged"] == 1
    assert view["config"] == [
        {"file": "config.json", "key": "b.c", "a": [1], "b": [2]},
        {"file": "config.json", "key": "b.d", "a": None},
        {"file": "config.json", "key": "e", "b": {"f": 0}},
    ]
    text = graftfs("diff", one, two, status=1).stdout
    for words in "[2, 3] -> [3, 2]", "-> new", "[1] -> [2]", "1 tensor added, 1 removed":
        assert words in text


def test_renames_fold_only_when_they_pair_in_order(tmp_path):
    model = write_model(tmp_path / "m", {f"old.{n}.w": normal(n, 4) for n in range(12)})
    text = graftfs("diff", model, model, "--rename", "old.{n}.w=new.{n+1}.w", status=1).stdout
    assert "old.[0-11].w  -> new.[1-12].w" in text

    turned = write_model(tmp_path / "t", {f"new.{11 - n}.w": normal(n, 4) for n in range(12)})
    assert "old.10.w  -> new.1.w" in graftfs("diff", model, turned, status=1).stdout


def test_equal_tensors_are_renamed_one_to_one(tmp_path):
    one = write_model(tmp_path / "one", {f"a.{n}": np.ones(4, np.float32) for n in (2, 10, 11)})
    two = write_model(tmp_path / "two", {f"b.{n}": np.ones(4, np.float32) for n in (2, 10)})
    view = differences(one, two)
    assert view["renamed"] == [{"a": "a.2", "b": "b.2"}, {"a": "a.10", "b": "b.10"}]
    assert names(view["removed"]) == ["a.11"]


def test_step_flags_bind_to_the_target_before_them(tmp_path):
    model = write_model(tmp_path / "m", {"a": normal(0, 4), "b": normal(1, 4)})
    view = differences(model, "--strip", "a", model, "--strip", "b")
    assert (names(view["added"]), names(view["removed"])) == (["a"], ["b"])


@pytest.mark.concurrent
def test_values_match_numpy_on_any_number_of_threads(tmp_path):
    random = np.random.default_rng(0)
    # Long enough for two threads to share.
    long = random.integers(-100, 100, 2**25 + 5, np.int8)
    before = {"f": normal(0, 601, 501), "i": np.arange(9), "long": long}
    after = {"f": before["f"].astype(np.float16), "i": normal(1, 9, dtype=np.float64)}
    after["long"] = long // 2
    one, two = write_model(tmp_path / "one", before), write_model(tmp_path / "two", after)
    view = differences(one, two, "--values", "--threads", 1)
    assert names(view["changed"]) == list(before)
    for changed in view["changed"]:
        assert changed["values"] == figures(before[changed["name"]], after[changed["name"]])
    assert differences(one, two, "--values", "--threads", 5) == view


def test_undefined_figures_are_null(tmp_path):
    ones = np.ones(3, np.float32)
    one = write_model(tmp_path / "one", {"nan": ones, "shape": ones, "zero": 0 * ones})
    two = write_model(tmp_path / "two", {"nan": ones * np.nan, "shape": ones[:2], "zero": ones})
    assert [changed["values"] for changed in differences(one, two, "--values")["changed"]] == [
        {"max_error": None, "relative_rms": None, "cosine": None},
        None,
        {"max_error": 1, "relative_rms": None, "cosine": None},
    ]


def test_a_total_says_what_it_leaves_out(tmp_path):
    ones = np.ones(4, np.float32)
    before = dict.fromkeys(["fine", "nan", "shape"], ones) | {"gone": 5 * ones}
    after = {"fine": 2 * ones, "nan": ones * np.inf, "shape": ones[:2], "new": 7 * ones}
    before["complex"], after["complex"] = ones.astype(np.complex64), 2 * ones.astype(np.complex64)
    one, two = write_model(tmp_path / "one", before), write_model(tmp_path / "two", after)
    view = differences(one, two, "--values")
    assert view["values"] is None and differences(one, two)["measured"] is None
    reasons = ["undecoded", "reshaped", "not_finite", "added", "removed"]
    assert view["measured"] == {
        "tensors": 1,
        "values": figures(ones, 2 * ones),
        "left_out": dict.fromkeys(reasons, 1),
    }
    text = graftfs("diff", one, two, "--values", status=1).stdout
    assert "All changes" not in text and text.splitlines()[-1].startswith("Only 1 of 6 changes")
    # A tensor without figures must not take those of its table's other rows away.
    assert re.search(r"fine +1 +1 +1.000000", text)
    whole = graftfs(
        "diff", one, one, "--step", "scale: {tensors: fine, value: 2}", "--values", status=1
    )
    assert whole.stdout.splitlines()[-1].startswith("All changes")


def test_values_of_a_quantized_view(tmp_path):
    weights = {f"layers.{n}.proj.weight": normal(n, 48, 128) for n in range(2)}
    model = write_model(tmp_path / "m", weights, config={})
    graftfs("export", model, tmp_path / "q", "--quantize", "mlx-q8")
    stored = read_tensors(tmp_path / "q")

    def decode(module):
        codes = np.frombuffer(stored[module + ".weight"][2], np.uint8).reshape(-1, 64)
        scales, biases = (
            np.frombuffer(stored[module + part][2], np.float32)[:, None]
            for part in (".scales", ".biases")
        )
        return codes * scales + biases

    decoded = [decode(name.removesuffix(".weight")) for name in weights]
    for target in [model, "--quantize", "mlx-q8"], [tmp_path / "q"]:
        view = differences(model, *target, "--values")
        assert (view["added"], names(view["changed"])) == ([], list(weights))
        assert view["changed"][0]["b"]["scheme"] == "mlx-q8"
        assert view["changed"][1]["values"] == figures(weights["layers.1.proj.weight"], decoded[1])
        assert view["values"] == figures(np.stack(list(weights.values())), np.stack(decoded))
    graftfs("diff", model, "--quantize", "mlx-q8", tmp_path / "q")


def test_recipes_of_several_views(tmp_path):
    model = write_model(tmp_path / "m", {"a": normal(0, 4), "b": normal(1, 4)})
    whole, cut = {"from": model}, {"from": model, "steps": [{"strip": "a"}]}
    one = write_recipe(tmp_path / "one.json", {"views": {"whole": whole, "cut": cut}})
    two = write_recipe(tmp_path / "two.json", {"views": {"whole": whole, "more": cut}})

    views = report("diff", one, two, status=1)["views"]
    assert [(view["a"], view["b"], view["unchanged"]) for view in views] == [
        ("whole", "whole", 2),
        ("cut", None, 0),
        (None, "more", 0),
    ]
    graftfs("diff", one, shutil.copy(one, tmp_path / "copy.json"))
    assert "--view" in refusal("diff", model, one)
    assert names(differences(model, one, "--view", "cut")["removed"]) == ["a"]
    assert names(differences(one, one, "--view", "cut..whole")["added"]) == ["a"]
    assert "absent" in refusal("diff", model, model, "--view", "absent")
