"""A changed recipe replaces its views, and never in the middle of a load."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import graftfs, mount_status, mounted, read_tree, refusal, report, write_recipe
from mounts import differing, exported, layered_model, python, view_status, wait_until

pytestmark = pytest.mark.concurrent

# Python's own mmap would keep the file open; loaders do not.
MAP_AND_CLOSE = """
import ctypes, os, sys
file = os.open(sys.argv[1], os.O_RDONLY)
ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 2, file, ctypes.c_size_t(0))
os.close(file)
print(flush=True)
input()
"""


@pytest.fixture
def models(tmp_path):
    return [layered_model(tmp_path / f"model{seed}", rows=64, seed=seed * 10) for seed in (0, 1)]


@pytest.fixture
def recipe(tmp_path):
    return tmp_path / "recipe.json"


@pytest.mark.parametrize("steps", [[], [{"quantize": "mlx-q4"}]])
def test_no_load_mixes_two_generations(models, recipe, mnt, steps):
    old, new = (exported(write_recipe(recipe, {"from": m, "steps": steps})) for m in models)

    def load_for_a_while():
        deadline, loads = time.monotonic() + 3, []
        while time.monotonic() < deadline:
            loads.append(read_tree(mnt) == old)
        return loads

    write_recipe(recipe, {"from": models[0], "steps": steps})
    with mounted(recipe, mnt, "-o", "settle=2"), ThreadPoolExecutor() as pool:
        assert differing(mnt, old) == []
        loaders = [pool.submit(load_for_a_while) for _ in range(3)]
        write_recipe(recipe, {"from": models[1], "steps": steps})
        os.kill(mount_status(mnt)["pid"], signal.SIGHUP)
        wait_until(lambda: view_status(mnt)["reload_pending"])
        assert all(all(loader.result()) for loader in loaders)
        wait_until(lambda: not view_status(mnt)["reload_pending"])
        assert differing(mnt, new) == []


def test_a_mapping_holds_its_view_and_no_other(models, recipe, mnt):
    write_recipe(
        recipe, {"views": {name: {"from": models[0]} for name in ("held", "idle", "gone")}}
    )
    with mounted(recipe, mnt, "-o", "settle=1"):
        loader = python(MAP_AND_CLOSE, next((mnt / "held").glob("*.safetensors")))
        loader.stdout.readline()
        names = ("held", "idle", "new")
        write_recipe(recipe, {"views": {name: {"from": models[1]} for name in names}})
        assert report("reload", mnt) == {"pending": ["held"]}
        assert sorted(os.listdir(mnt)) == list(names)
        assert differing(mnt / "held", read_tree(models[0])) == []
        assert differing(mnt / "idle", read_tree(models[1])) == []
        loader.communicate("\n")
        wait_until(lambda: not mount_status(mnt)["reload"]["pending"])
        assert differing(mnt / "held", read_tree(models[1])) == []


def test_a_bad_or_unchanged_recipe_changes_nothing(models, recipe, mnt):
    write_recipe(recipe, {"from": models[0]})
    with mounted(recipe, mnt):
        inode = (mnt / "config.json").stat().st_ino
        write_recipe(recipe, {"from": models[1], "steps": [{"strip": "nothing"}]})
        assert "nothing" in refusal("reload", mnt)
        assert "refused" in graftfs("status", mnt).stdout
        assert differing(mnt, read_tree(models[0])) == []
        write_recipe(recipe, {"from": models[0]})
        assert report("reload", mnt) == {"pending": []}
        assert (mnt / "config.json").stat().st_ino == inode
        assert mount_status(mnt)["reload"]["error"] is None


def test_a_reload_cannot_make_the_daemon_read_its_own_mount(models, recipe, mnt):
    write_recipe(recipe, {"views": {"a": {"from": models[0]}}})
    with mounted(recipe, mnt):
        write_recipe(recipe, {"views": {"a": {"from": mnt / "a"}}})
        assert "mount point" in refusal("reload", mnt)
