"""`run` without a mount. tests/mount/test_no_fuse.py compares it with one."""

import contextlib
import fcntl
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAM, graftfs, read_tree, refusal, report, write_model, write_recipe
from mounts import Q4, differing, disk, exported, layered_model, wait_until

RENAMED = ("--rename", "model.layers.0.*=first.*")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = layered_model(tmp_path_factory.mktemp("model"), layers=3, rows=512)
    (folder / "tokenizer.json").write_text('{"a": 1}' + " " * 2_000_000)
    (folder / "notes").mkdir()
    (folder / "notes" / "empty").touch()
    return folder


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    yield tmp_path / "tmp"
    assert list((tmp_path / "tmp").iterdir()) == []


def start(*words):
    command = [PROGRAM, "run", "--no-mount", *words, "--", "sh", "-c", "echo {}; cat"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


@contextlib.contextmanager
def running(*words, warning=""):
    with start(*words) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        yield Path(line.rstrip("\n"))
        errors = process.communicate()[1]
    assert process.returncode == 0 and (warning in errors if warning else errors == "")


def stamps(folder):
    files = (path for path in folder.rglob("shard"))
    return {path: path.stat().st_ino for path in files}


@pytest.mark.parametrize("steps", [(), RENAMED, Q4])
def test_a_second_run_makes_nothing(model, cache, steps):
    expected = exported(model, *steps)
    with running(model, *steps) as folder:
        assert differing(folder, expected) == []
    first = stamps(cache)
    with running(model, *steps) as folder:
        assert differing(folder, expected) == []
        shards = {path.stat().st_ino for path in folder.glob("*.safetensors")}
        assert shards <= {path.stat().st_ino for path in [*model.iterdir(), *first]}
    assert stamps(cache) == first


def test_it_takes_what_warm_has_stored(model, cache):
    graftfs("warm", model, *Q4)
    warmed = stamps(cache)
    with running(model, *Q4) as folder:
        assert set(warmed.values()) <= {path.stat().st_ino for path in folder.iterdir()}
    assert warmed.items() <= stamps(cache).items()


def test_what_it_uses_is_not_evicted(model, tmp_path):
    with running(model, *Q4) as folder:
        assert report("cache", "prune")["removed"] == []
        refusal("warm", model, "--cast", "f16", "--cache-size", "7MiB")
        assert differing(folder, exported(model, *Q4)) == []
    assert report("cache", "prune")["removed"] != []


@pytest.mark.parametrize(("size", "warning"), [("0", ""), ("100KiB", "--cache-size")])
def test_without_room_in_the_cache(model, size, warning):
    with running(model, *Q4, "--cache-size", size, warning=warning) as folder:
        assert differing(folder, exported(model, *Q4)) == []


def test_several_views_and_the_exit_status(model, tmp_path):
    views = {"a": {"from": model}, "b/c": {"from": model, "steps": [{"cast": "f16"}]}}
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    with running(recipe) as folder:
        assert differing(folder, exported(recipe)) == []
    graftfs("run", "--no-mount", recipe, "--", "sh", "-c", "exit 7", status=7)


def test_a_failed_computation_leaves_nothing(tmp_path):
    values = np.ones((4096, 512), np.float32)
    values[-1, -1] = np.nan
    model = write_model(tmp_path / "nan", {"model.layers.0.mlp.up_proj.weight": values})
    assert "NaN" in refusal("run", "--no-mount", model, *Q4, "--", "true")
    assert report("cache", "ls")["entries"] == []


@pytest.mark.parametrize("steps", [RENAMED, ("--cast", "f32")])
def test_a_full_disk_leaves_nothing(model, tmp_path, monkeypatch, steps):
    with disk(tmp_path / "small", "-t", "tmpfs", "-o", "size=1m", "tmpfs") as small:
        monkeypatch.setenv("TMPDIR", str(small))
        done = graftfs(
            "run",
            "--no-mount",
            model,
            *steps,
            "--cache",
            small / "cache",
            "--",
            "echo",
            "ran",
            status=2,
        )
        assert "No space left" in done.stderr and done.stdout == ""
        assert [path.name for path in small.iterdir()] == ["cache"]
        assert report("cache", "ls", "--cache", small / "cache")["entries"] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_before_the_command_leaves_nothing(model, cache, tmp_path, number):
    """It is held up as another process would hold it, by the lock on the cache's inventory."""
    (cache / "v1").mkdir(parents=True)
    with open(cache / "v1" / "locks", "w") as locks:
        fcntl.lockf(locks, fcntl.LOCK_EX, 1)
        process = start(model, *Q4)
        wait_until(
            lambda: (
                len(os.listdir(f"/proc/{process.pid}/task")) > 1
                and any(tmp_path.rglob("graftfs-*"))
            )
        )
        process.send_signal(number)
    assert process.communicate()[0] == ""
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert all(entry["finished"] for entry in report("cache", "ls")["entries"])


def test_killed_while_the_command_runs(model):
    before = read_tree(model)
    with start(model, *RENAMED) as process:
        folder = Path(process.stdout.readline().strip())
        process.kill()
        process.communicate()
    assert differing(model, before) == [] and list(folder.parent.iterdir()) == []


def test_what_only_a_mount_can_do_is_refused(model):
    assert "--watch needs a mount" in refusal("run", "--no-mount", "--watch", model, "--", "true")
