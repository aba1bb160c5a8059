"""Whatever happens to the cache or its daemon, readers get the same bytes."""

import errno
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PROGRAM, graftfs, is_mounted, mount_status, mounted, refusal, write_recipe
from mounts import (
    MIB,
    Q4,
    Q4_IN_SHARDS,
    differing,
    disk,
    disk_bytes,
    exported,
    has_ended,
    largest_shard,
    mapped,
    shell,
    view_status,
    wait_until,
    wait_until_cached,
)

KILL_ROUNDS = int(os.environ.get("GRAFTFS_KILL_ROUNDS", 20))


def read_until_it_fails(folder, expected, seed, killed):
    """Returns the places that gave wrong bytes. Only a killed daemon excuses an error."""
    try:
        for name in random.Random(seed).sample(sorted(expected), len(expected)):
            with open(folder / name, "rb", buffering=0) as file:
                while (offset := file.tell()) < len(expected[name]):
                    data = file.read(300_000)
                    if not data or data != expected[name][offset : offset + len(data)]:
                        return [(name, offset)]
    except OSError as error:
        # A request that was under way is aborted.
        if not killed.is_set() or error.errno not in (errno.ENOTCONN, errno.ECONNABORTED):
            raise
    return []


def test_killed_while_the_cache_fills(sharded, mnt, cache):
    recipe, expected = sharded
    with mounted(recipe, mnt):
        started = time.monotonic()
        assert read_until_it_fails(mnt, expected, 0, threading.Event()) == []
        reading = time.monotonic() - started
        wait_until_cached(mnt)
        filling = time.monotonic() - started
    for seed in range(KILL_ROUNDS):
        choice = random.Random(seed)
        shutil.rmtree(cache)
        for _ in range(choice.choice([1, 1, 2])):
            graftfs("mount", recipe, mnt)
            daemon, killed = mount_status(mnt)["pid"], threading.Event()
            with ThreadPoolExecutor() as pool:
                reader = pool.submit(read_until_it_fails, mnt, expected, seed, killed)
                time.sleep(choice.uniform(0, choice.choice([reading, filling])))
                killed.set()
                os.kill(daemon, signal.SIGKILL)
                assert reader.result(60) == [], seed
            wait_until(lambda pid=daemon: has_ended(pid))
            # Otherwise the next `mount` has to clear it.
            if choice.random() < 0.5:
                graftfs("unmount", mnt)
                assert not is_mounted(mnt)
        with mounted(recipe, mnt):
            assert differing(mnt, expected) == [], seed
            wait_until_cached(mnt)
        assert not is_mounted(mnt)
        graftfs("verify", recipe)


def scribble(path):
    with open(path, "r+b") as file:
        for offset in range(0, path.stat().st_size, 100_003):
            file.seek(offset)
            file.write(b"damage")


DAMAGE = {
    "overwritten": scribble,
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 3),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("which", ["data", "records", "all"])
@pytest.mark.parametrize("state", ["partial", "finished", "partial and mounted", "mounted"])
def test_damaged_files(model, quantized, mnt, cache, state, which, damage):
    def do_damage():
        files = [path for path in cache.rglob("*") if path.is_file()]
        data = [path for path in files if path.stat().st_size > MIB]
        assert data
        for path in {"data": data, "records": set(files) - set(data), "all": files}[which]:
            DAMAGE[damage](path)

    with mounted(model, mnt, *Q4):
        if "partial" in state:
            with open(largest_shard(mnt), "rb") as file:
                file.read(MIB)
            wait_until(lambda: view_status(mnt)["cache"]["stored_bytes"] > 0)
    if "partial" not in state:
        graftfs("warm", model, *Q4)
    if "mounted" not in state:
        do_damage()
    with mounted(model, mnt, *Q4):
        if "mounted" in state:
            largest_shard(mnt).open().close()
            do_damage()
        assert differing(mnt, quantized) == []
    with mounted(model, mnt, *Q4):
        assert differing(mnt, quantized) == []


def test_the_whole_cache_deleted_under_a_mount(sharded, mnt, cache):
    recipe, expected = sharded
    with mounted(recipe, mnt):
        largest_shard(mnt).read_bytes()
        shutil.rmtree(cache, ignore_errors=True)
        assert differing(mnt, expected) == []


@pytest.mark.parametrize("limit", [(), ("--cache-size", "1G")])
def test_a_full_disk(sharded, mnt, cache, limit):
    recipe, expected = sharded
    with disk(cache, "-t", "tmpfs", "-o", "size=8m", "tmpfs"), mounted(recipe, mnt, *limit):
        with open(largest_shard(mnt), "rb") as file:
            file.read(8)
        shell("dd", "if=/dev/zero", f"of={cache}/filler", "bs=64k", status=1)
        assert differing(mnt, expected) == []
        assert view_status(mnt)["errors"] == 0
        assert "cache" in refusal("warm", recipe, *limit)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_read_only_disk(sharded, mnt, cache, is_warm):
    recipe, expected = sharded
    with disk(cache, "-t", "tmpfs", "tmpfs"):
        if is_warm:
            graftfs("warm", recipe)
        shell("mount", "-o", "remount,ro", cache)
        with mounted(recipe, mnt):
            assert differing(mnt, expected) == []
            assert (view_status(mnt)["bytes_computed"] == 0) == is_warm


@pytest.mark.parametrize("limit", [0, MIB, 5 * MIB])
def test_the_size_limit_holds(sharded, mnt, cache, limit):
    recipe, expected = sharded
    with mounted(recipe, mnt, "--cache-size", limit):
        assert differing(mnt, expected) == []
        assert disk_bytes(cache) <= limit
    assert max(-1, limit - 2 * MIB) < disk_bytes(cache) <= limit


def test_the_default_limit_leaves_half_the_disk(sharded, mnt, cache):
    recipe, expected = sharded
    with disk(cache, "-t", "tmpfs", "-o", "size=12m", "tmpfs"):
        with mounted(recipe, mnt):
            assert differing(mnt, expected) == []
        assert 4 * MIB < disk_bytes(cache) <= 6 * MIB


def test_eviction_takes_the_least_recently_used(model, mnt):
    def computed(scheme):
        with mounted(model, mnt, "--quantize", scheme, "--cache-size", "20MiB"):
            largest_shard(mnt).read_bytes()
            return view_status(mnt)["bytes_computed"] > 0

    # These take 9, 7 and 5 MiB.
    order = ["mlx-q4", "mlx-q3", "mlx-q4", "mlx-q2", "mlx-q4", "mlx-q3"]
    assert [computed(scheme) for scheme in order] == [True, True, False, True, False, True]


@pytest.mark.concurrent
def test_two_daemons_and_a_warm_share_a_cache_under_eviction(model, sharded, tmp_path, cache):
    def load(recipe, expected, folder):
        for _ in range(4):
            with mounted(recipe, folder, "--cache-size", "16MiB"):
                assert differing(folder, expected) == []

    def warm_and_prune():
        for _ in range(4):
            # There may be no room beside the mounted views.
            done = graftfs("warm", sharded[0], "--cache-size", "16MiB", status=None)
            assert done.returncode == 0 or "--cache-size" in done.stderr, done.stderr
            graftfs("cache", "prune")

    other = Q4_IN_SHARDS | {"from": model, "steps": [{"quantize": "nvfp4"}]}
    other = write_recipe(tmp_path / "other.json", other)
    with ThreadPoolExecutor(4) as pool:
        tasks = [
            pool.submit(load, *sharded, tmp_path / "a"),
            pool.submit(load, *sharded, tmp_path / "b"),
            pool.submit(load, other, exported(other), tmp_path / "c"),
            pool.submit(warm_and_prune),
        ]
        for task in tasks:
            task.result()
    assert disk_bytes(cache) <= 16 * MIB
    graftfs("verify", sharded[0])


@pytest.mark.concurrent
def test_a_shard_finishes_while_it_is_mapped(model, quantized, mnt):
    with mounted(model, mnt, *Q4):
        shard = largest_shard(mnt)
        with mapped(shard) as mapping:
            assert bool(mapping[:] == quantized[shard.name])
            wait_until_cached(mnt)
            assert differing(mnt, quantized) == []
            assert bool(mapping[:] == quantized[shard.name])
        wait_until(lambda: view_status(mnt)["open_files"] == 0)
        before = view_status(mnt)["passthrough_opens"]
        assert bool(shard.read_bytes() == quantized[shard.name])
        passed = view_status(mnt)["passthrough_opens"] - before
        assert passed == mount_status(mnt)["passthrough"]["enabled"]


@pytest.mark.concurrent
@pytest.mark.parametrize("parts", [1, 3, 7])
def test_warming_in_parts_leaves_nothing_to_compute(sharded, mnt, parts):
    recipe, expected = sharded
    commands = [[PROGRAM, "warm", recipe, "--part", f"{part}/{parts}"] for part in range(parts)]
    processes = [subprocess.Popen(command) for command in commands]
    assert [process.wait(120) for process in processes] == [0] * parts
    with mounted(recipe, mnt):
        assert differing(mnt, expected) == []
        assert view_status(mnt)["bytes_computed"] == 0
