"""A view whose source has changed follows it by itself, and no load mixes the old with the new."""

import os
import subprocess
import time

import numpy as np
import pytest
from harness import PROGRAM, graftfs, is_mounted, mounted, read_tree, write_recipe, write_shard
from mounts import (
    Q4,
    QUICK,
    RENAME,
    differing,
    exported,
    layered_model,
    python,
    shell,
    shows,
    view_status,
    wait_until,
)

pytestmark = pytest.mark.concurrent


# Takes the first shard, and on a word from the test the last, twice.
LOADER = """
import ctypes, os, sys
first, last, way = sys.argv[1:]
file = os.open(first, os.O_RDONLY)
if way == "mapped":
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 2, file, ctypes.c_size_t(0))
    os.close(file)
print(flush=True)
input()
if way == "open":
    os.fstat(file)
for _ in range(2):
    try:
        open(last).close()
        print("opened")
    except OSError as error:
        print(error.strerror)
"""


def overwrite(folder, tmp_path):
    """Saves other weights over the old ones, as a trainer does."""
    for name, content in read_tree(layered_model(tmp_path / "new", 2, 64, seed=7)).items():
        (folder / name).write_bytes(content)


def wait_until_healed(mnt):
    wait_until(lambda: view_status(mnt)["generation"] > 1)


@pytest.mark.parametrize("steps", [(), RENAME, Q4])
@pytest.mark.parametrize("change", ["touch", "overwrite"])
def test_new_readers_get_the_source_as_it_is_now(source, mnt, tmp_path, steps, change):
    with mounted(source, mnt, *steps, *QUICK):
        shell("sha256sum", *mnt.iterdir())
        shell("touch", *source.iterdir()) if change == "touch" else overwrite(source, tmp_path)
        wait_until_healed(mnt)
        assert differing(mnt, exported(source, *steps)) == []


@pytest.mark.parametrize("reloads", [False, True])
def test_a_loader_that_retries_does_not_hold_it_back(source, mnt, tmp_path, reloads):
    settle = "settle=600" if reloads else "settle=2"
    with mounted(source, mnt, *RENAME, "-o", settle), open(mnt / "config.json"):
        overwrite(source, tmp_path)
        retry = 'until cat "$0"/*.safetensors >/dev/null 2>&1; do sleep 0.1; done'
        with subprocess.Popen(["timeout", "60", "sh", "-c", retry, mnt]) as loader:
            wait_until(lambda: view_status(mnt)["errors"] > 0)
            if reloads:
                graftfs("reload", mnt)
        assert loader.returncode == 0
        expected = exported(source, *RENAME)
        wait_until(lambda: shows(mnt, expected))


@pytest.mark.parametrize("way", ["open", "mapped"])
def test_a_load_under_way_is_told_rather_than_given_new_shards(source, mnt, tmp_path, way):
    with mounted(source, mnt, *QUICK):
        loader = python(LOADER, *sorted(mnt.glob("*.safetensors")), way)
        loader.stdout.readline()
        overwrite(source, tmp_path)
        wait_until_healed(mnt)
        assert loader.communicate("\n")[0].splitlines() == ["Input/output error", "opened"]


@pytest.mark.root
def test_so_is_each_loader_that_the_daemon_cannot_see(source, mnt, tmp_path):
    """As when it runs in a container of its own."""
    command = ["unshare", "--pid", "--fork", "--kill-child", PROGRAM, "mount", "-f", source, mnt]
    with subprocess.Popen([*command, "-o", "settle=4"]) as container:
        try:
            wait_until(lambda: is_mounted(mnt))
            ranks = [python(LOADER, *sorted(mnt.glob("*.safetensors")), "open") for _ in range(2)]
            for rank in ranks:
                rank.stdout.readline()
            overwrite(source, tmp_path)
            wait_until_healed(mnt)
            assert all(rank.communicate("\n")[0].startswith("Input/output") for rank in ranks)
            wait_until(lambda: shows(mnt, read_tree(source)))
        finally:
            container.kill()


def test_it_waits_for_the_writer_and_for_a_sound_file(source, mnt, tmp_path):
    shard, log = sorted(source.glob("*.safetensors"))[0], tmp_path / "log"
    sound = shard.read_bytes()
    with mounted(source, mnt, *RENAME, *QUICK, "--log-file", log):
        with open(shard, "r+b", buffering=0) as writer:
            writer.seek(-2, os.SEEK_END)
            writer.write(b"\0\0")
            time.sleep(3.5)  # Without the writer, the view would heal in this time.
            assert view_status(mnt)["generation"] == 1
            writer.truncate(100)
        wait_until(lambda: "cannot be rebuilt" in log.read_text())
        assert not shows(mnt, {})
        shard.write_bytes(sound)
        wait_until_healed(mnt)
        assert differing(mnt, exported(source, *RENAME)) == []


def test_it_keeps_the_recipe_the_pins_and_the_other_views(source, model, mnt, tmp_path):
    pinned = layered_model(tmp_path / "pinned", layers=1, rows=64)
    (tmp_path / "pins").write_text(shell("sha256sum", "model.safetensors", cwd=pinned).stdout)
    views = {"free": source, "pinned": {"path": pinned, "pins": "pins"}, "other": model}
    recipe = write_recipe(tmp_path / "r.json", {"views": {v: {"from": views[v]} for v in views}})
    with mounted(recipe, mnt, *QUICK):
        other = view_status(mnt / "other")["generation"]
        first = view_status(mnt / "free")["generation"]
        write_recipe(recipe, {"views": {"free": {"from": model}}})
        write_shard(pinned / "model.safetensors", {"other": np.zeros(4, np.float32)})
        overwrite(source, tmp_path)
        wait_until(lambda: view_status(mnt / "free")["generation"] > first)
        assert differing(mnt / "free", read_tree(source)) == []
        assert not shows(mnt / "pinned", {})
        assert view_status(mnt / "other")["generation"] == other
