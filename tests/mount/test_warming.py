"""`run` and `mount --warm` fill the cache before anything is read."""

import json
import shutil
import struct
import subprocess
import time
from pathlib import Path

import needs
import pytest
from harness import (
    PROGRAM,
    graftfs,
    mount_status,
    mounted,
    random_bf16,
    read_tree,
    report,
    write_model,
    write_recipe,
)
from mounts import (
    Q4,
    crash,
    differing,
    exported,
    layered_model,
    shows,
    view_status,
    wait_until,
    wait_until_cached,
)

pytestmark = pytest.mark.concurrent

STATUS = ("cat", "{}/.graftfs/status.json")


@pytest.fixture
def run():
    """Starts `run` with a command that reads nothing, and returns its folder."""
    needs.require(needs.MOUNT)
    started = []

    def start(*words):
        command = [PROGRAM, "run", *words, "--", "sh", "-c", "echo {}; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, text=True, **pipes))
        return Path(started[-1].stdout.readline().rstrip("\n"))

    yield start
    for process in started:
        process.communicate(timeout=60)
        assert process.returncode == 0


def computed_in_a_while(folder):
    time.sleep(0.4)
    return sum(view["bytes_computed"] for view in mount_status(folder)["views"])


def two_views(source, folder):
    views = {name: {"from": source, "steps": [{"quantize": name}]} for name in ("mlx-q4", "mlx-q8")}
    return write_recipe(folder / "two.json", {"views": views})


def test_a_command_that_reads_late_gets_finished_files(run, sharded):
    recipe, expected = sharded
    folder = run(recipe)
    wait_until_cached(folder)
    before = view_status(folder)
    assert before["opens"] == 0 and 0 < before["bytes_computed"] <= before["cache"]["needed_bytes"]
    assert differing(folder, expected) == []
    after = view_status(folder)
    assert after["bytes_computed"] == before["bytes_computed"]
    if mount_status(folder)["passthrough"]["enabled"]:
        assert after["passthrough_opens"] >= after["cache"]["files"] == 4


def test_nothing_is_computed_unless_it_is_wanted_and_can_be_kept(run, source, mnt, tmp_path):
    folders = [
        run(source, *Q4, "--no-warm"),
        run(two_views(source, tmp_path)),
        run(source, *Q4, "--cache-size", "0"),
        run(source, *Q4, "--cache-size", "100K", "--cache", tmp_path / "small"),
    ]
    with mounted(source, mnt, *Q4):
        assert [computed_in_a_while(folder) for folder in [mnt, *folders]] == [0] * 5


def test_a_mount_warms_every_view_and_those_of_a_reload(source, mnt, tmp_path):
    recipe = two_views(source, tmp_path)
    with mounted(recipe, mnt, "-o", "warm"):
        wait_until_cached(mnt / "mlx-q4")
        wait_until_cached(mnt / "mlx-q8")
        write_recipe(recipe, {"views": {"new": {"from": source, "steps": [{"cast": "f32"}]}}})
        graftfs("reload", mnt)
        wait_until((mnt / "new").exists)
        wait_until_cached(mnt / "new")
        assert differing(mnt / "new", exported(source, "--cast", "f32")) == []


def test_a_new_server_goes_on_warming(source, mnt, cache):
    with mounted(source, mnt, *Q4, "--warm"):
        wait_until_cached(mnt)
        for entry in cache.glob("v1/*/shard"):
            shutil.rmtree(entry.parent)
        crash(mnt)
        wait_until_cached(mnt)
        assert view_status(mnt)["bytes_computed"] > 0
        assert differing(mnt, exported(source, *Q4)) == []


def test_an_early_end_waits_for_nothing_and_its_chunks_are_used(tmp_path):
    # Each layer is computed on its own, which makes 4 GiB of input.
    model = layered_model(tmp_path / "model", layers=1, rows=512)
    steps = [{"layers": [0] * 2000}, {"quantize": "mlx-q4"}]
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "steps": steps})
    wait = """until grep -q '"stored_bytes": *[1-9]' {}/.graftfs/status.json; do sleep 0.01; done"""
    assert graftfs("run", recipe, "--", "sh", "-c", wait).stderr == ""
    [view] = json.loads(graftfs("run", recipe, "--no-warm", "--", *STATUS).stdout)["views"]
    assert 0 < view["cache"]["stored_bytes"] < view["cache"]["needed_bytes"] / 2
    assert not any(entry["in_use"] for entry in report("cache", "ls")["entries"])


def test_entries_in_use_are_not_evicted(run, source, mnt, cache):
    limit = ("--cache-size", "400K")
    graftfs("warm", source, "--quantize", "mlx-q8", *limit)
    [shard] = cache.glob("v1/*/shard")
    with mounted(source, mnt, "--quantize", "mlx-q8", *limit):
        assert computed_in_a_while(run(source, *Q4, *limit)) == 0 and shard.exists()


def test_a_nan_is_left_for_the_reader_and_other_files_are_warmed(mnt, tmp_path):
    dtype, shape, data = random_bf16(0, 64, 2048)
    tensors = {"a.weight": (dtype, shape, struct.pack("<H", 0x7FC0) + data[2:])}
    model = write_model(tmp_path / "model", tensors | {"b.weight": (dtype, shape, data)}, config={})
    log = tmp_path / "log"
    with mounted(model, mnt, *Q4, "--shard-size", "100K", "--warm", "--log-file", log):
        wait_until(lambda: view_status(mnt)["cache"]["finished_files"] == 1)
        assert view_status(mnt)["errors"] == 0 and "NaN" not in log.read_text()
        assert not shows(mnt, {})
        assert "a.weight" in view_status(mnt)["last_errors"][0]["message"]


def test_a_lazy_source_is_not_downloaded(run, hub):
    folder = run("hf://org/model", *Q4, "--lazy")
    hub.take_requests()
    assert computed_in_a_while(folder) == 0 and hub.take_requests() == []


def test_a_changed_source_is_warmed_anew(source, mnt):
    with mounted(source, mnt, *Q4, "--warm", "-o", "settle=1"):
        wait_until_cached(mnt)
        other = layered_model(source.with_name("other"), layers=2, rows=64, seed=7)
        for name, content in read_tree(other).items():
            (source / name).write_bytes(content)
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        wait_until_cached(mnt)
        assert differing(mnt, exported(source, *Q4)) == []
