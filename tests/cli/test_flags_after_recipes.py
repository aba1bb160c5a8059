"""Step flags after a recipe add to each of its views."""

import json

import numpy as np
import pytest
from harness import graftfs, read_tensors, refusal, report, write_model, write_recipe

DOUBLE = ["--step", "scale: {tensors: w, value: 2}"]


def model_of(folder, **values):
    tensors = {name: np.full(4, value, np.float32) for name, value in values.items()}
    return write_model(folder, tensors, config={})


def values_in(folder):
    return {name: np.frombuffer(data, "f4")[0] for name, (*_, data) in read_tensors(folder).items()}


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """It lies in a folder of its own, where `./model` is another model than in the working one."""
    monkeypatch.chdir(tmp_path)
    model_of(tmp_path / "model", extra=7)
    model_of(tmp_path / "recipes" / "model", w=1, extra=0)
    more = {"each": {"n": [10]}, "from": "view:a", "steps": [{"add": {"tensors": "w", "value": 2}}]}
    views = {"a": {"from": "./model", "steps": [{"strip": "extra"}]}, "b": more}
    return write_recipe(tmp_path / "recipes" / "recipe.json", {"views": views})


def test_a_view_that_is_built_on_another_gets_them_once(recipe, tmp_path):
    graftfs("export", recipe, "out", *DOUBLE, "--manifest")
    assert [values_in(tmp_path / "out" / view) for view in "ab"] == [{"w": 2}, {"w": 6}]
    manifest = json.loads((tmp_path / "out" / "graftfs-manifest.json").read_text())
    assert manifest["flag_steps"] == [{"scale": {"tensors": "w", "value": 2}}]


def test_their_paths_start_at_the_working_folder_also_in_a_thin_folder(recipe, tmp_path):
    flags = ["--graft", "extra=./model", *DOUBLE]
    graftfs("export", recipe, "out", "--view", "b", *flags)
    graftfs("export", recipe, "thin", *flags, "--thin")
    graftfs("export", tmp_path / "thin" / "b", tmp_path / "again", cwd="/")
    assert values_in(tmp_path / "out") == values_in(tmp_path / "again") == {"w": 6, "extra": 7}


def test_they_take_the_variables_of_a_sweep(recipe, tmp_path):
    graftfs("export", recipe, "out", "--view", "b", "--step", "scale: {tensors: w, value: '${n}'}")
    assert values_in(tmp_path / "out") == {"w": 30}


def test_in_diff_they_belong_to_the_recipe_before_them(recipe):
    views = report("diff", recipe, recipe, *DOUBLE, "--values", status=1)["views"]
    assert [view["values"]["max_error"] for view in views] == [1, 3]


def test_run_gives_other_flags_another_folder(recipe):
    def folder(*flags):
        return graftfs("run", recipe, "--view", "a", "--thin", *flags, "--", "echo", "{}").stdout

    assert folder(*DOUBLE) == folder(*DOUBLE) != folder()


def test_a_card_tells_of_them(recipe, tmp_path):
    write_recipe(recipe, {"from": "./model", "output": {"card": True}})
    graftfs("export", recipe, "out", "--strip", "extra", "--graft", f"extra={tmp_path}/model")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "graft" in card.partition("by flags")[2] and str(tmp_path) not in card


def test_a_base_belongs_in_the_recipe(recipe):
    assert "base: SOURCE" in refusal("plan", recipe, "--base", "./model")
