"""Sweeps in a mount: what their views share, and `--watch`."""

import shutil

import pytest
from harness import mount_status, mounted, random_bf16, read_tree, write_model, write_recipe
from mounts import exported, wait_until

WATCH = ("--watch", "-o", "settle=1")


def write_run(folder, seed):
    return write_model(folder, {"w": random_bf16(seed, 64, 64)}, config={"step": seed})


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.concurrent
def test_checkpoints_appear_once_they_are_whole_and_go_with_their_folders(tmp_path, mnt):
    view = {"each": {"run": {"folders": "./out/checkpoint-*"}}, "from": "./out/${run}"}
    recipe = write_recipe(tmp_path / "runs.json", {"views": {"${run}": view}})
    with mounted(recipe, mnt, *WATCH):
        assert listing(mnt) == []
        late = write_run(tmp_path / "out" / "checkpoint-2", 2)
        with open(late / "model.safetensors", "r+b"):
            first = write_run(tmp_path / "out" / "checkpoint-1", 1)
            wait_until(lambda: listing(mnt))
            assert listing(mnt) == ["checkpoint-1"]
            [before] = mount_status(mnt)["views"]
        wait_until(lambda: listing(mnt) == ["checkpoint-1", "checkpoint-2"])
        assert read_tree(mnt / "checkpoint-2") == read_tree(late)
        assert mount_status(mnt)["views"][0]["generation"] == before["generation"]
        shutil.rmtree(first)
        wait_until(lambda: listing(mnt) == ["checkpoint-2"])
        assert mount_status(mnt)["reload"]["requested"] == 3


def test_an_edit_reloads_and_a_broken_one_leaves_the_views(tmp_path, mnt):
    for seed, name in enumerate("ab"):
        write_run(tmp_path / name, seed)
    config = tmp_path / "merge.yaml"
    text = "{merge_method: passthrough, models: [{model: %s}]}"
    config.write_text(text % "a")
    recipe = write_recipe(tmp_path / "recipe.json", {"views": {"one": {"from": "./merge.yaml"}}})
    with mounted(recipe, mnt, *WATCH):
        config.write_text(text % "./missing")
        wait_until(lambda: mount_status(mnt)["reload"]["failures"] == 1)
        assert read_tree(mnt / "one") == read_tree(tmp_path / "a")
        config.write_text(text % "b")
        wait_until(lambda: mount_status(mnt)["views"][0]["generation"] > 1)
        assert read_tree(mnt / "one") == read_tree(tmp_path / "b")
        write_recipe(recipe, {"views": {"two": {"from": "./a"}}})
        wait_until(lambda: listing(mnt) == ["two"])
        assert mount_status(mnt)["reload"]["failures"] == 1


@pytest.mark.concurrent
@pytest.mark.parametrize(("method", "reductions"), [("slerp", 1), ("ties", 2), ("dare_ties", 1)])
def test_views_that_differ_in_a_weight_share_their_reductions(tmp_path, mnt, method, reductions):
    for seed, name in enumerate(["base", "tuned"]):
        write_model(tmp_path / name, {"w": random_bf16(seed, 1200, 2048)})
    parameters = {"t": "${w}"} if method == "slerp" else {"weight": "${w}", "density": 0.5}
    merge = {"merge_method": method, "base_model": "base", "models": [{"model": "tuned"}]}
    view = {"each": {"w": [0.2, 0.4, 0.6]}, "from": merge | {"parameters": parameters}}
    recipe = write_recipe(tmp_path / "sweep.json", {"views": {"${w}": view}})
    with mounted(recipe, mnt):
        assert read_tree(mnt) == exported(recipe)
        assert mount_status(mnt)["reductions_computed"] == reductions
    with mounted(recipe, mnt, "--set", "w=0.9"):
        assert read_tree(mnt) == exported(recipe, "--set", "w=0.9")
        assert mount_status(mnt)["reductions_computed"] == 0
