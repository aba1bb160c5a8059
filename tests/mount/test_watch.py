"""Sweeps in a mount: what their views share, and `--watch`."""

import os
import shutil
import time
from pathlib import Path

import pytest
from harness import (
    graftfs,
    mount_status,
    mounted,
    random_bf16,
    read_tree,
    refusal,
    write_model,
    write_recipe,
)
from mounts import crash, exported, server_of, shell, view_status, wait_until
from shards import FIRST, INDEX, SECOND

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


def watched_runs(tmp_path, *steps):
    view = {"each": {"run": {"folders": "./out/*"}}, "from": "./out/${run}", "steps": steps}
    return write_recipe(tmp_path / "runs.json", {"views": {"${run}": view}})


def write_halves(folder, seed):
    halves = [{name: random_bf16(seed, 64, 64)} for name in "ab"]
    return write_model(folder, *halves, config={"model_type": "test"})


@pytest.mark.parametrize("way", ["renamed", "in place", "across a crash", "before the mount"])
def test_a_folder_that_is_saved_again_never_shows_two_saves(tmp_path, mnt, way):
    best = write_halves(tmp_path / "out" / "best", 1)
    time.sleep(1.2 if way == "before the mount" else 0.02)
    new = write_halves(tmp_path / "new", 2)
    save = shutil.copy if way == "in place" else shutil.move
    if way == "before the mount":
        os.replace(shutil.copy(new / FIRST, best / "first"), best / FIRST)
    with mounted(watched_runs(tmp_path), mnt, *WATCH):
        assert listing(mnt) == ([] if way == "before the mount" else ["best"])
        save(new / FIRST, best / FIRST)
        wait_until(lambda: listing(mnt) == [])
        if way == "across a crash":
            crash(mnt)
        # Another folder causes a reload meanwhile.
        write_run(tmp_path / "out" / "other", 3)
        wait_until(lambda: listing(mnt))
        assert listing(mnt) == ["other"]
        save(new / SECOND, best / SECOND)
        wait_until(lambda: "best" in listing(mnt))
        assert read_tree(mnt / "best") == read_tree(best)


def test_a_save_under_way_is_seen_at_once_and_a_new_index_accepts_one_new_shard(tmp_path, mnt):
    best = write_halves(tmp_path / "out" / "best", 1)
    time.sleep(0.02)
    new = write_halves(tmp_path / "new", 2)
    with open(best / ".tmpAb12Cd", "wb") as saving, mounted(watched_runs(tmp_path), mnt, *WATCH):
        assert listing(mnt) == []
        saving.close()
        wait_until(lambda: listing(mnt))
        (best / ".tmpAb12Cd").unlink()
        (new / FIRST).rename(best / FIRST)
        wait_until(lambda: listing(mnt) == [])
        assert "`touch` its index" in graftfs("status", mnt).stdout
        (best / INDEX).touch()
        wait_until(lambda: listing(mnt))
        assert read_tree(mnt / "best") == read_tree(best)


def test_a_copy_that_took_the_index_before_the_last_shard_is_whole(tmp_path):
    first, copy = write_halves(tmp_path / "first", 1), tmp_path / "out" / "copy"
    copy.mkdir(parents=True)
    for name in (FIRST, INDEX, "config.json"):
        shutil.copy(first / name, copy)
    with open(copy / "optimizer.pt", "w") as slow:
        time.sleep(1.2)
        slow.write("state")
    shutil.copy(first / SECOND, copy)
    assert graftfs("run", watched_runs(tmp_path), "--", "ls", "{}").stdout == "copy\n"


def test_a_save_that_was_cut_off_between_two_shards_is_left_out(tmp_path):
    best = write_halves(tmp_path / "out" / "best", 1)
    write_run(tmp_path / "out" / "other", 1)
    os.utime(best / FIRST, (0, time.time() + 5))
    (best / ".tmpAb12Cd").touch()
    done = graftfs("run", watched_runs(tmp_path), "--", "ls", "{}")
    assert done.stdout == "other\n" and "only some of its shards" in done.stderr


@pytest.mark.parametrize(
    ("before", "after"),
    [([FIRST], SECOND), ([SECOND], FIRST), ([FIRST, FIRST, SECOND, SECOND, FIRST], SECOND)],
)
def test_a_loader_that_pauses_does_not_go_on_with_another_save(tmp_path, mnt, before, after):
    best = write_halves(tmp_path / "best", 1)
    with mounted(best, mnt, "-o", "settle=1"):
        for name in before:
            (mnt / name).read_bytes()
        shutil.rmtree(best)
        write_halves(best, 2)
        graftfs("reload", mnt)
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        with pytest.raises(OSError, match="Input/output"):
            (mnt / after).read_bytes()
        assert read_tree(mnt) == read_tree(best)


def test_views_that_are_served_outlast_a_fault_that_all_would_have(tmp_path, mnt):
    base = write_run(tmp_path / "base", 0)
    write_run(tmp_path / "out" / "1", 1)
    with mounted(watched_runs(tmp_path, {"blend": {"with": {"./base": 0.5}}}), mnt, *WATCH):
        before = read_tree(mnt)
        base.rename(tmp_path / "away")
        write_run(tmp_path / "out" / "2", 2)
        wait_until(lambda: mount_status(mnt)["reload"]["left_out"])
        assert mount_status(mnt)["reload"]["pending"] == [] and read_tree(mnt) == before


def test_links_do_not_keep_a_deleted_checkpoint_on_the_disk(tmp_path, mnt):
    first = write_run(tmp_path / "out" / "1", 1)
    with mounted(watched_runs(tmp_path), mnt, *WATCH, "--symlinks"):
        read_tree(mnt)
        shutil.rmtree(first)
        server = server_of(mnt)
        wait_until(
            lambda: str(first) not in shell("ls", "-l", f"/proc/{server}/fd", status=None).stdout
        )


@pytest.mark.concurrent
def test_a_refused_checkpoint_leaves_out_only_its_own_view(tmp_path, mnt):
    def left_out():
        return [view["view"] for view in mount_status(mnt)["reload"]["left_out"]]

    out = tmp_path / "out"
    write_run(out / "1", 1)
    write_halves(out / "2", 2)
    recipe = watched_runs(tmp_path, {"rename": {"w": "v"}})
    assert "'w'" in refusal("export", recipe, tmp_path / "export")
    with mounted(recipe, mnt, *WATCH, "--log-file", tmp_path / "log"):
        assert listing(mnt) == ["1"] and left_out() == ["2"]
        assert "view '2' is left out" in (tmp_path / "log").read_text()
        crash(mnt)
        assert "view '2'" in graftfs("status", mnt).stdout
        shutil.rmtree(out / "1")
        wait_until(lambda: listing(mnt) == [])
        write_run(out / "3", 3)
        wait_until(lambda: listing(mnt) == ["3"])
        # An edit that suits no folder is the recipe's fault.
        watched_runs(tmp_path, {"rename": {"typo": "v"}})
        wait_until(lambda: mount_status(mnt)["reload"]["failures"] == 1)
        assert listing(mnt) == ["3"]


def test_an_idle_watch_reads_no_header_again(tmp_path, mnt):
    def bytes_read():
        return int(Path(f"/proc/{server}/io").read_text().split()[1])

    names = {f"layer.{number}": random_bf16(0, 1) for number in range(20_000)}
    write_model(tmp_path / "out" / "without-config", names)
    with mounted(watched_runs(tmp_path), mnt, *WATCH):
        server = server_of(mnt)
        before = bytes_read()
        write_run(tmp_path / "out" / "whole", 1)
        wait_until(lambda: listing(mnt))
        assert bytes_read() - before < 500_000
