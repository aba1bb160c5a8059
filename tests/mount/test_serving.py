"""A sound view, on a sound machine."""

import errno
import json
import os
import re
import signal
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    PROGRAM,
    bf16,
    graftfs,
    is_mounted,
    mount_status,
    mounted,
    random_bf16,
    read_tensors,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)
from mounts import (
    MIB,
    Q4,
    as_user,
    differing,
    disk_bytes,
    exported,
    has_ended,
    largest_shard,
    layered_model,
    mapped,
    namespace,
    shared_host,
    shell,
    view_status,
    wait_until,
    wait_until_cached,
)

MOVES = ("--strip", "*.0.norm.*", "--rename", "model.layers.1.*=other.*")


def test_a_view_without_steps_is_the_source(model, mnt):
    with mounted(model, mnt):
        assert differing(mnt, read_tree(model)) == []


@pytest.mark.parametrize("options", ["ro", "nopassthrough"])
@pytest.mark.parametrize("steps", [MOVES, Q4, (*MOVES, "--quantize", "nvfp4")])
def test_mount_and_export_give_the_same_bytes(model, mnt, steps, options):
    expected = exported(model, *steps)
    for _ in ("computed", "cached"):
        with mounted(model, mnt, *steps, "-o", options):
            shard = largest_shard(mnt)
            with mapped(shard) as mapping:
                assert bool(mapping[:] == expected[shard.name])
            assert differing(mnt, expected) == []


def test_moving_tensors_takes_no_disk(model, mnt, cache, tmp_path):
    donor = write_model(tmp_path / "donor", {"mtp.weight": random_bf16(9, 512, 2048)})
    with mounted(model, mnt, *MOVES, "--graft", f"mtp.*={donor}"):
        assert read_tensors(mnt)["mtp.weight"] == random_bf16(9, 512, 2048)
    assert disk_bytes(cache) < 64 * 1024


def test_listing_and_reading_headers_computes_little(mnt, tmp_path):
    from safetensors import safe_open

    with mounted(layered_model(tmp_path / "model", layers=16), mnt, *Q4):
        shell("ls", "-lR", mnt)
        for shard in mnt.glob("*.safetensors"):
            with safe_open(shard, "np") as file:
                assert file.keys()
        view = view_status(mnt)
    assert view["bytes_computed"] < view["cache"]["needed_bytes"] / 10


@pytest.mark.parametrize("share", [1, 0.5])
def test_a_second_mount_computes_nothing(model, quantized, mnt, share):
    computed = []
    for _ in range(2):
        with mounted(model, mnt, *Q4):
            shard = largest_shard(mnt)
            wanted = quantized[shard.name][: int(shard.stat().st_size * share)]
            with open(shard, "rb") as file:
                assert bool(file.read(len(wanted)) == wanted)
            computed.append(view_status(mnt)["bytes_computed"])
    assert computed[0] >= len(wanted) - 4096
    # After half a read, prefetch may get further the second time.
    assert computed[1] <= (0 if share == 1 else len(quantized[shard.name]) - len(wanted) + 4096)


@pytest.mark.root
def test_whole_and_finished_shards_pass_through_where_they_can(model, quantized, mnt):
    version = re.search(r"libfuse3\.so\.(\d+)", shell("ldd", PROGRAM).stdout)[1]
    graftfs("warm", model, *Q4)
    for steps, expected in [((), read_tree(model)), (Q4, quantized)]:
        with mounted(model, mnt, *steps):
            passthrough = mount_status(mnt)["passthrough"]
            shard = largest_shard(mnt)
            assert bool(shard.read_bytes() == expected[shard.name])
            served = view_status(mnt)["bytes_served"]
        # libfuse 3.17 brought both passthrough and the library's fourth version.
        assert passthrough["enabled"] == (version != "3"), passthrough
        assert (served == 0) == passthrough["enabled"]
        assert passthrough["enabled"] or "3.17" in passthrough["reason"]


def test_symlinks_lead_to_whole_source_shards_only(model, mnt):
    with mounted(model, mnt, *MOVES, "--symlinks"):
        links = sorted(path.readlink().name for path in mnt.iterdir() if path.is_symlink())
        assert links == [f"model-0000{n}-of-00004.safetensors" for n in (3, 4)]
        assert differing(mnt, exported(model, *MOVES)) == []


def test_asking_for_a_files_birth_time_is_answered(model, mnt):
    with mounted(model, mnt):
        assert shell("stat", "--format=%W %h", mnt / "config.json").stdout == "0 1\n"


def test_nothing_can_be_written(model, mnt):
    with mounted(model, mnt):
        config = mnt / "config.json"
        for change in (config.unlink, (mnt / "new").touch, lambda: config.write_text("")):
            with pytest.raises(OSError) as raised:
                change()
            assert raised.value.errno == errno.EROFS


def test_the_unlisted_folder_shows_the_inside(mnt, tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    model = write_model(tmp_path / "model", {"a": bf16(values), "../b/c": values})
    with mounted(model, mnt, "--rename", "a=z"):
        assert ".graftfs" not in os.listdir(mnt)
        inside = mnt / ".graftfs"
        assert "rename" in (inside / "plan.txt").read_text()
        rows = [line.split("\t") for line in (inside / "tensors.tsv").read_text().splitlines()]
        assert rows[0] == ["name", "dtype", "shape", "bytes", "file", "origin"]
        assert {row[0]: row[3] for row in rows[1:]} == {"z": "12", "../b/c": "24"}
        arrays = list((inside / "tensors").iterdir())
        assert len(arrays) == 2 and inside / "tensors" / "z.npy" in arrays
        assert all(np.array_equal(np.load(path), values) for path in arrays)


def test_status_metrics_and_cache_commands_follow_a_load(model, mnt):
    with mounted(model, mnt, *Q4):
        assert "0% of" in graftfs("status", mnt).stdout
        size = len(largest_shard(mnt).read_bytes())
        wait_until_cached(mnt)
        assert "100% of" in graftfs("status", mnt).stdout
        assert report("status", mnt)["views"][0]["cache"]["stored_bytes"] == size
        metrics = (mnt / ".graftfs" / "metrics").read_text()
        assert f'graftfs_cache_stored_bytes{{view="."}} {size}\n' in metrics
        assert "# TYPE graftfs_errors_total counter\n" in metrics
        assert report("cache", "prune")["removed"] == []
    [entry] = report("cache", "ls")["entries"]
    assert entry["finished"] and not entry["in_use"] and entry["bytes"] >= size
    assert report("cache", "prune", "--cache-size", "1G")["removed"] == []
    assert report("cache", "prune")["removed"] == [entry]
    assert "0 entries" in graftfs("cache", "ls").stdout


def test_unmount_waits_for_the_daemon_and_spares_a_mount_in_use(model, mnt):
    graftfs("mount", model, mnt)
    daemon = mount_status(mnt)["pid"]
    assert "already mounted" in refusal("mount", model, mnt)
    with open(mnt / "config.json"):
        assert "in use" in refusal("unmount", mnt)
    graftfs("unmount", mnt)
    assert not is_mounted(mnt) and has_ended(daemon)
    assert str(mnt) in refusal("unmount", mnt)


def test_run_gives_the_folder_and_returns_the_status(model):
    script = 'cat {}/config.json; echo; echo "$0"; exit 7'
    output = graftfs("run", model, *Q4, "--", "sh", "-c", script, "{}", status=7).stdout
    assert '"quantization"' in output
    assert not os.path.exists(output.splitlines()[-1])
    graftfs("run", model, "--", "./no such program", status=127)


def test_run_forwards_signals(model):
    script = "trap 'exit 9' TERM; echo {}; while sleep 0.05; do :; done"
    command = [PROGRAM, "run", model, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        folder = process.stdout.readline().strip()
        assert is_mounted(folder)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 9
    assert not is_mounted(folder)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_run_leaves_no_mount(model, kill):
    command = [PROGRAM, "run", model, "--", "sh", "-c", "cd {}; echo {}; exec sleep 600"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        folder = run.stdout.readline().strip()
        assert is_mounted(folder)
        kill(run.pid, signal.SIGKILL)
    wait_until(lambda: not is_mounted(folder) and not os.path.lexists(folder))


def test_without_fuse_the_error_points_to_export(model, mnt):
    with namespace() as enter:
        shell(*enter, "mount", "-t", "tmpfs", "tmpfs", "/dev")
        message = shell(*enter, PROGRAM, "mount", model, mnt, status=2).stderr
    assert "/dev/fuse" in message and "graftfs export" in message


def test_export_refuses_a_folder_that_holds_something(model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine").touch()
    assert "not empty" in refusal("export", model, tmp_path / "out")
    assert str(model) in refusal("export", model, model / "inside")
    assert os.listdir(tmp_path / "out") == ["mine"] and not (model / "inside").exists()


def test_a_nan_is_an_error_with_the_tensors_name(mnt, tmp_path):
    dtype, shape, data = random_bf16(0, 4096, 2048)
    data = data[: 12 * MIB] + struct.pack("<H", 0x7FC0) + data[12 * MIB + 2 :]
    model = write_model(tmp_path / "model", {"bad.weight": (dtype, shape, data)}, config={})
    with mounted(model, mnt, *Q4, "--log-file", tmp_path / "log"):
        with pytest.raises(OSError) as raised:
            largest_shard(mnt).read_bytes()
        assert raised.value.errno == errno.EIO
        assert "bad.weight" in view_status(mnt)["last_errors"][0]["message"]
    assert re.search(r"error: .*bad\.weight", (tmp_path / "log").read_text())
    assert "bad.weight" in refusal("warm", model, *Q4)
    told = graftfs("run", model, *Q4, "--", "sh", "-c", "cat {}/*.safetensors >/dev/null", status=1)
    assert "bad.weight" in told.stderr


def test_views_of_one_recipe_are_folders(model, mnt, tmp_path):
    views = {"a/b": {"from": model}, "q": {"from": "view:a/b", "steps": [{"quantize": "mlx-q4"}]}}
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    with mounted(recipe, mnt):
        assert sorted(os.listdir(mnt)) == ["a", "q"]
        assert differing(mnt, exported(recipe)) == []
        assert view_status(mnt / "q")["name"] == "q"


@pytest.mark.parametrize("name", ["mnt\r", "a\vb\fc", "a b\tc\nd\\e", "-"])
def test_a_mount_point_with_any_white_space_is_found(source, tmp_path, name):
    (tmp_path / name).mkdir()
    graftfs("mount", source, tmp_path / name)
    try:
        assert is_mounted(tmp_path / name)
        graftfs("reload", tmp_path / name)
    finally:
        graftfs("unmount", tmp_path / name)
    assert os.listdir(tmp_path / name) == []


@pytest.mark.root
def test_status_lists_a_users_own_mounts(tmp_path):
    with shared_host() as (folder, enter):
        model = layered_model(folder / "model", layers=1, rows=8)
        live, dead = folder / "a mount\\040", folder / "dead"

        def listed(*user):
            found = json.loads(shell(*enter, *user, "graftfs", "status", "--json").stdout)["mounts"]
            return {Path(each["mount"]): each for each in found if str(folder) in each["mount"]}

        try:
            for point in (live, dead):
                point.mkdir()
                shell(*enter, "graftfs", "mount", model, point)
            os.kill(listed()[dead]["status"]["pid"], signal.SIGKILL)
            wait_until(lambda: "has died" in (listed()[dead]["error"] or ""))
            assert listed()[live]["status"]["views"][0]["files"] == 2
            text = shell(*enter, "graftfs", "status").stdout
            assert "a mount" in text and "has died" in text
            assert listed(*as_user(1234)) == {}
        finally:
            for point in (live, dead):
                shell(*enter, "graftfs", "unmount", point, "--force")
