"""A mount sizes itself by what it may use, and shares that among its readers."""

import json
import os

import needs
import pytest
from harness import PROGRAM, graftfs, mounted, write_recipe
from mounts import MIB, differing, layered_model, python, shell, view_status, wait_until_cached

RANK = """
import sys, time
with open(sys.argv[1], "rb", buffering=0) as file:
    input()
    while file.read(1 << 20):
        time.sleep(0.03)  # Slower than compute, which so gets ahead of it.
"""


@pytest.mark.skipif(needs.SANITIZED, reason="a sanitizer needs address space")
def test_status_shows_the_limits_of_the_process(model):
    limits = ("taskset", "--cpu-list", min(os.sched_getaffinity(0)), "prlimit", f"--as={900 * MIB}")
    done = shell(*limits, PROGRAM, "run", model, "--", "cat", "{}/.graftfs/status.json")
    assert json.loads(done.stdout)["budget"] == {"cores": 1, "memory": 900 * MIB, "threads": 1}


@pytest.mark.concurrent
def test_a_large_budget_gives_the_same_bytes_and_fills_the_cache(sharded, mnt, tmp_path):
    recipe, expected = sharded
    graftfs("warm", recipe, "--threads", 32, "--cache", tmp_path / "warmed")
    for cache, computes in [("empty", True), ("empty", False), ("warmed", False)]:
        with mounted(recipe, mnt, "--threads", 32, "--cache", tmp_path / cache):
            assert differing(mnt, expected) == []
            wait_until_cached(mnt)
            assert (view_status(mnt)["bytes_computed"] > 0) == computes


def test_eight_ranks_on_eight_shards_compute_little_twice(mnt, tmp_path):
    model = layered_model(tmp_path / "model", layers=1, rows=6144)
    steps = [{"layers": [0] * 8}, {"cast": "f32"}]
    recipe = {"from": model, "steps": steps, "output": {"shard_size": "49MiB"}}
    with mounted(
        write_recipe(tmp_path / "r.json", recipe), mnt, "--cache-size", "0", "--threads", 2
    ):
        ranks = [python(RANK, shard) for shard in mnt.glob("*.safetensors")]
        assert len(ranks) == 8
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        assert [rank.wait(120) for rank in ranks] == [0] * 8
        view = view_status(mnt)
        assert view["bytes_computed"] < 1.1 * view["bytes"]
