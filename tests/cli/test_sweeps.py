"""`each`, `--set`, and sorting a diff."""

import json

import numpy as np
import pytest
from harness import graftfs, read_config, read_tensors, refusal, report, write_model, write_recipe


def write_run(folder, value=1.0):
    tensors = {f"model.layers.{n}.w": np.full(4, value, np.float32) for n in range(3)}
    return write_model(folder, tensors, config={"num_hidden_layers": 3})


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_run(tmp_path / "model")


def sweep(tmp_path, name, each, source="./model", *steps):
    view = {"each": each, "from": source, "steps": list(steps)}
    return write_recipe(tmp_path / "sweep.json", {"views": {name: view}})


def names(*target):
    return [view["name"] for view in report("plan", *target)["views"]]


def value_in(folder):
    return float(np.frombuffer(read_tensors(folder)["model.layers.0.w"][2], np.float32)[0])


def test_each_combination_is_a_view(tmp_path):
    steps = [{"scale": {"tensors": "*", "value": "${w}"}}, {"layers": {"drop": "${n}"}}]
    recipe = sweep(tmp_path, "${n}/w-${w}", {"n": "0-1", "w": [0.5, 2]}, "./model", *steps)
    assert names(recipe) == ["0/w-0.5", "0/w-2", "1/w-0.5", "1/w-2"]
    graftfs("export", recipe, "out")
    assert [value_in(tmp_path / "out" / name) for name in names(recipe)] == [0.5, 2, 0.5, 2]
    assert read_config(tmp_path / "out/1/w-2")["num_hidden_layers"] == 2


def test_a_name_keeps_its_type_alone_and_other_text_stays(tmp_path, monkeypatch):
    monkeypatch.setenv("MODEL", str(tmp_path / "model"))
    (tmp_path / "recipe.yaml").write_text("""
views:
  "v${n}":
    each: {n: [7], flag: [true], word: ["1.0"], list: [[1, 2]]}
    from: ${MODEL}
    steps:
      - config:
          set: {"key${n}": "${n}", b: "${flag}", c: "${word}", d: "${list}", e: "${n}${n}",
                f: "${other} ${${n}} ${n", g: "${given}", h: "${text}", i: "${more}"}
""")
    given = ["--set", "given=0.25", "--set", "text=*.a, b: ${n}", "--set", "more=[a, 1]"]
    graftfs("export", "recipe.yaml", "out", *given)
    assert read_config(tmp_path / "out/v7") == {
        "num_hidden_layers": 3, "key7": 7, "b": True, "c": "1.0", "d": [1, 2], "e": "77",
        "f": "${other} ${7} ${n", "g": 0.25, "h": "*.a, b: ${n}", "i": ["a", 1],
    }  # fmt: skip


def test_set_replaces_the_values_of_each(tmp_path):
    recipe = sweep(tmp_path, "w-${w}", {"w": [1, 2, 3]})
    assert names(recipe, "--set", "w=0.5") == ["w-0.5"]
    assert names(recipe, "--set", "w=[4, 5]") == names(recipe, "--set", "w=4-5") == ["w-4", "w-5"]


def test_set_goes_with_the_target_before_it(tmp_path):
    scaled = {"from": "./model", "steps": {"scale": {"tensors": "*", "value": "${w}"}}}
    recipe = write_recipe(tmp_path / "recipe.json", scaled)
    found = report("diff", recipe, "--set", "w=1", recipe, "--set", "w=3", "--values", status=1)
    assert found["views"][0]["values"]["max_error"] == 2


def test_names_expand_in_a_mergekit_config_and_in_references_to_views(tmp_path):
    write_run(tmp_path / "other", 3)
    (tmp_path / "mean.yaml").write_text("""
merge_method: linear
models:
  - {model: ./model, parameters: {weight: 1}}
  - model: ./other
    parameters:
      weight: ${w}
""")
    each = {"w": [1, 3]}
    views = {
        "${w}": {"each": each, "from": "./mean.yaml"},
        "again-${w}": {"each": each, "from": "view:${w}"},
    }
    graftfs("export", write_recipe(tmp_path / "sweep.json", {"views": views}), "out")
    assert [value_in(tmp_path / "out" / name) for name in ("1", "3", "again-3")] == [2, 2.5, 2.5]


def test_folders_are_those_that_hold_a_whole_model(tmp_path):
    runs = tmp_path / "out [1]"
    for step in (500, 1000, 1500, 2000, 2500, 3000):
        (write_run(runs / f"checkpoint-{step}", step) / "optimizer.pt").write_text("state")
    (runs / "checkpoint-500" / "README.md").write_text("the base's card")
    (runs / "checkpoint-1500" / "config.json").unlink()
    shard = runs / "checkpoint-2000" / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    (runs / "checkpoint-2500" / "model.safetensors").rename(
        runs / "checkpoint-2500" / "model-00001-of-00002.safetensors"
    )
    (runs / "checkpoint-notes").write_text("a file")
    write_run(runs / "checkpoint-${HOME}")
    recipe = sweep(runs, "${run}", {"run": {"folders": "./checkpoint-*"}}, "./${run}")
    with open(runs / "checkpoint-3000" / "model.safetensors", "r+b"):
        graftfs("export", recipe, "out")
    assert sorted(str(path.relative_to(tmp_path / "out")) for path in tmp_path.glob("out/*/*")) == [
        f"checkpoint-{step}/{file}"
        for step in (1000, 500)
        for file in ("config.json", "model.safetensors")
    ]
    assert names(recipe) == ["checkpoint-500", "checkpoint-1000", "checkpoint-3000"]


def test_set_may_name_what_only_a_view_without_folders_uses(tmp_path):
    later = {
        "each": {"run": {"folders": "none-*"}},
        "from": "./${run}",
        "steps": {"cast": "${dtype}"},
    }
    views = {"base": {"from": "./model"}, "${run}": later}
    recipe = write_recipe(tmp_path / "sweep.json", {"views": views})
    assert names(recipe, "--set", "dtype=f16") == ["base"]


def test_a_folder_is_named_from_the_first_wildcard_on(tmp_path):
    for run in ("x", "y"):
        write_run(tmp_path / "runs" / run / "final")
    recipe = sweep(tmp_path, "${run}", {"run": {"folders": "runs/*/final/"}}, "runs/${run}")
    assert names(recipe) == ["x/final", "y/final"]


def test_a_thousand_views_and_no_more(tmp_path):
    assert len(names(sweep(tmp_path, "${a}-${b}", {"a": "1-40", "b": "1-25"}))) == 1000
    recipe = sweep(tmp_path, "${a}-${b}", {"a": "0-40", "b": "1-25"})
    assert "this makes 1025 views, and a recipe may have 1000" in refusal("plan", recipe)


@pytest.mark.parametrize(
    ("name", "each", "flags", "message"),
    [
        ("same", {"w": [1, 2]}, [], "two views would be called 'same'"),
        ("${w}", {"w": [".."]}, [], "a view cannot be called '..'"),
        ("v${w}", {"w": [[1]]}, [], "${w} is no single value"),
        ("${w}", {"w": []}, [], "has no values"),
        ("${w}", {"w": "0.1, 0.2"}, [], "as a list, as [0.1, 0.2]"),
        ("${w}", {"w": {"folder": "*"}}, [], "did you mean 'folders'"),
        ("${w}", {"w": {"folders": "none-*"}}, [], "no folder that matches 'none-*'"),
        ("${w}", {"a b": [1]}, [], "'a b' is not a name"),
        ("${w}", {"w": [1]}, ["--set", "x=1"], "--set x: the target has no ${x}"),
        ("${w}", {"w": [1]}, ["--set", "w"], "expected NAME=VALUE"),
    ],
)
def test_a_faulty_sweep_is_refused(tmp_path, name, each, flags, message):
    assert message in refusal("plan", sweep(tmp_path, name, each), *flags)


def test_a_sweep_that_expands_too_far_is_refused(tmp_path):
    step = {"config": {"set": {"long": "${text}" * 1000}}}
    recipe = sweep(tmp_path, "${n}", {"n": "1-9", "text": ["x" * 100_000]}, "./model", step)
    assert "expands to over 256 MiB" in refusal("plan", recipe)


def test_a_diff_sorts_by_the_size_of_the_change():
    steps = [
        word
        for layer, value in enumerate([1.1, 3, 2])
        for word in ("--step", json.dumps({"scale": {"tensors": f"*.{layer}.w", "value": value}}))
    ]
    target = ["diff", "model", "model", *steps, "--sort", "change"]
    order = [f"model.layers.{layer}.w" for layer in (1, 2, 0)]
    changed = report(*target, status=1)["views"][0]["changed"]
    assert [row["name"] for row in changed] == order
    assert changed[0]["values"]["relative_rms"] == 2
    words = graftfs(*target, "--all", status=1).stdout.split()
    assert [word for word in words if word in order] == order
