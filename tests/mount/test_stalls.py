"""A disk or another process stops, and readers who do not need it go on."""

import contextlib
import fcntl
import os
import signal
import subprocess

import pytest
from harness import PROGRAM, graftfs, mounted, write_recipe
from mounts import (
    Q4,
    bindfs,
    children_of,
    differing,
    disk,
    exported,
    largest_shard,
    shell,
    stopped,
    view_status,
    wait_until,
    wait_until_cached,
)

pytestmark = pytest.mark.concurrent

# 64 MiB, which is more than may wait to be written.
WIDER = ("--cast", "f32")


@contextlib.contextmanager
def frozen(folder):
    shell("fsfreeze", "--freeze", folder)
    try:
        yield
    finally:
        shell("fsfreeze", "--unfreeze", folder)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cache_disk_that_does_not_answer(model, mnt, cache, tmp_path, is_warm):
    expected = exported(model, *WIDER)
    with bindfs(tmp_path / "beneath", cache) as cache_disk:
        if is_warm:
            graftfs("warm", model, *WIDER)
        with mounted(model, mnt, *WIDER, "--threads", "1"):
            with stopped(cache_disk):
                assert differing(mnt, expected) == []
                assert view_status(mnt)["errors"] == 0
            wait_until_cached(mnt)
        graftfs("verify", model, *WIDER)


def test_a_cache_disk_that_stops_under_an_open_file(model, quantized, mnt, cache, tmp_path):
    with bindfs(tmp_path / "beneath", cache) as cache_disk:
        graftfs("warm", model, *Q4)
        with mounted(model, mnt, *Q4, "-o", "nopassthrough"):
            shard = largest_shard(mnt)
            with open(shard, "rb") as file, stopped(cache_disk):
                assert bool(file.read() == quantized[shard.name])


@pytest.mark.parametrize("steps", [WIDER, ("--rename", "model.*=m.*")], ids=["written", "cloned"])
def test_a_cache_disk_that_takes_no_writes(model, mnt, tmp_path, steps):
    shell("truncate", "--size", "320M", tmp_path / "image")
    shell("mkfs.xfs", "-m", "reflink=1", tmp_path / "image")
    with disk(tmp_path / "xfs", "-o", "loop", tmp_path / "image") as xfs:
        shell("cp", "-r", model, xfs / "model")
        with mounted(xfs / "model", mnt, *steps, "--cache", xfs / "cache", "--threads", "1"):
            with frozen(xfs):
                assert differing(mnt, exported(model, *steps)) == []
            wait_until_cached(mnt)
    (tmp_path / "image").unlink()


def test_a_source_disk_stalls_only_its_own_views(model, quantized, mnt, tmp_path):
    views = {
        name: {"from": source, "steps": [{"quantize": "mlx-q4"}]}
        for name, source in {"slow": tmp_path / "slow", "local": model}.items()
    }
    recipe = write_recipe(tmp_path / "r.json", {"views": views})
    with bindfs(model, tmp_path / "slow") as slow, mounted(recipe, mnt, "--threads", "1"):
        shard = largest_shard(mnt / "slow")
        with stopped(slow):
            command = ["sha256sum", shard]
            readers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(40)]
            wait_until(lambda: view_status(mnt / "slow")["open_files"] == len(readers))
            assert differing(mnt / "local", quantized) == []
            assert [reader.poll() for reader in readers] == [None] * len(readers)
        assert len({reader.communicate()[0] for reader in readers}) == 1
        assert differing(mnt / "slow", quantized) == []


@pytest.mark.parametrize("command", ["ls", "prune"])
def test_a_suspended_cache_command(model, sharded, mnt, tmp_path, command):
    graftfs("warm", model, "--quantize", "mlx-q3")
    log = tmp_path / "trace"
    stop = "-o", log, "-e", "trace=getdents64", "-e", "inject=getdents64:signal=STOP:when=1"
    with subprocess.Popen(
        ["strace", *stop, PROGRAM, "cache", command, "--cache-size=1G"]
    ) as tracer:
        wait_until(lambda: log.exists() and "stopped by SIGSTOP" in log.read_text())
        try:
            with mounted(sharded[0], mnt):
                assert differing(mnt, sharded[1]) == []
                wait_until_cached(mnt)
        finally:
            os.kill(children_of(tracer.pid)[0], signal.SIGKILL)


def test_a_process_that_keeps_the_cache_locked(model, mnt, cache):
    with mounted(model, mnt, *WIDER, "--threads", "1"), open(cache / "v1" / "locks", "r+") as locks:
        fcntl.lockf(locks, fcntl.LOCK_EX, 1)
        assert differing(mnt, exported(model, *WIDER)) == []
        assert view_status(mnt)["cache"]["stored_bytes"] == 0
