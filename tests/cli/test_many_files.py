"""Thousands of shards and cache entries cost no more each than a few."""

import os
import resource
import subprocess

import needs
import pytest
from harness import PROGRAM, graftfs, random_bf16, refusal, report, write_model, write_recipe


def open_file_limit(count):
    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def tensors(count, seed=0):
    return [{f"layers.{n}.weight": random_bf16(seed + n, 8, 64)} for n in range(count)]


def in_many_shards(folder, count, seed=0):
    """A recipe that computes `count` shards from one."""
    write_model(folder, {k: v for tensor in tensors(count, seed) for k, v in tensor.items()})
    recipe = {"from": folder, "steps": [{"cast": "f32"}], "output": {"shard_size": 3000}}
    return write_recipe(folder.with_suffix(".json"), recipe)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("many"), *tensors(300), config={})
    for number in range(300):
        (folder / f"{number}.txt").write_text("x")
    return folder


@pytest.mark.parametrize("command", ["ls", "plan"])
def test_looking_holds_no_file_open(many, command):
    assert report(command, many, preexec_fn=open_file_limit(128)) == report(command, many)


@pytest.mark.skipif(needs.SANITIZED, reason="a sanitizer needs descriptors too")
def test_too_few_descriptors_names_the_limit(many, tmp_path):
    message = refusal("export", many, tmp_path / "out", preexec_fn=open_file_limit(128))
    assert "limit of 128" in message and "ulimit" in message
    assert not (tmp_path / "out").exists()


def test_warm_holds_no_finished_shard_open(tmp_path):
    recipe = in_many_shards(tmp_path / "model", 300)
    for was_cached in (False, True):
        files = report("warm", recipe, preexec_fn=open_file_limit(128))["files"]
        assert [file["was_cached"] for file in files] == [was_cached] * 300


@pytest.mark.parametrize("limit", [(), ("--cache-size", "8MiB")], ids=["with room", "evicting"])
def test_filling_the_cache_does_not_count_it_for_each_shard(tmp_path, limit):
    count, trace = 200, tmp_path / "trace"
    graftfs("warm", in_many_shards(tmp_path / "other", count, seed=1000), *limit)
    recipe = in_many_shards(tmp_path / "model", count)
    # LeakSanitizer cannot run under a tracer.
    variables = os.environ | {"LSAN_OPTIONS": "detect_leaks=0"}
    command = ["strace", "-f", "-o", trace, "-e", "trace=openat", PROGRAM, "warm", recipe, *limit]
    subprocess.run(command, check=True, env=variables, timeout=180)
    # Counting for each would read 60,000 records.
    assert count < trace.read_text().count('entry.json"') < 50 * count
    assert report("cache", "ls")["bytes"] <= 8 << 20
    assert (len(report("cache", "ls")["entries"]) < 2 * count) == bool(limit)
