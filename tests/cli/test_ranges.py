"""Ranges in patterns, as `ls` prints them."""

import numpy as np
import pytest
from harness import graftfs, read_tensors, refusal, write_model


def kept(tmp_path, names, pattern):
    source = write_model(tmp_path / "source", dict.fromkeys(names, np.zeros(1, np.float32)))
    graftfs("export", source, tmp_path / "out", "--keep", pattern)
    return set(read_tensors(tmp_path / "out"))


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [("layers.[0-3].w", [0, 1, 2, 3]), ("layers.[1,9-11]*", [1, 9, 10, 11]), ("*[2].*", [2])],
)
def test_a_range_matches_whole_numbers(tmp_path, pattern, numbers):
    names = [f"layers.{number}.w" for number in range(25)]
    assert kept(tmp_path, names, pattern) == {names[number] for number in numbers}


@pytest.mark.parametrize(
    "numbers", [[0, 1, 2, 7], range(3, 40, 4), [n for n in range(40) if n % 4 < 3]]
)
@pytest.mark.parametrize("form", ["layers.{}.w", "head_{:02}.w"])
def test_what_ls_prints_selects_the_same_tensors(tmp_path, numbers, form):
    chosen = {form.format(number) for number in numbers}
    listed = write_model(tmp_path / "listed", dict.fromkeys(chosen, np.zeros(1, np.float32)))
    (folded,) = (word for word in graftfs("ls", listed).stdout.split() if word.endswith("].w"))
    assert kept(tmp_path, [form.format(number) for number in range(45)], folded) == chosen


def test_a_literal_match_comes_first(tmp_path):
    assert kept(tmp_path, ["a.[0-1].w", "a.0.w"], "a.[0-1].*") == {"a.[0-1].w"}


def test_a_huge_range_is_refused(tmp_path):
    source = write_model(tmp_path / "source", {"a.0": np.zeros(1, np.float32)})
    assert "more than 10000 numbers" in refusal("plan", source, "--keep", "a.[0-99999999999]")
