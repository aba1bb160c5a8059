"""A server dies, and the next gives the same bytes or an error."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import needs
import numpy as np
import pytest
from harness import (
    ROOT,
    TIMEOUT,
    graftfs,
    mount_status,
    mounted,
    random_bf16,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
    write_shard,
)
from hub_server import silence
from mounts import (
    MIB,
    Q4,
    QUICK,
    RENAME,
    bindfs,
    children_of,
    crash,
    differing,
    exported,
    largest_shard,
    layered_model,
    mapped,
    python,
    read_afresh,
    server_of,
    shell,
    shows,
    view_status,
    wait_until,
    wait_until_cached,
    without_server,
)

pytestmark = pytest.mark.concurrent

NO_PASSTHROUGH = ("-o", "nopassthrough")


def statuses(folder):
    return {
        path: (status.st_ino, status.st_size, status.st_mode, status.st_mtime)
        for path in [folder, *folder.rglob("*")]
        for status in [path.lstat()]
    }


def assert_eio(action):
    with pytest.raises(OSError) as raised:
        action()
    assert raised.value.errno == errno.EIO


@pytest.mark.parametrize("steps", [(), RENAME, Q4])
def test_what_is_open_stays_open(model, mnt, steps):
    expected = exported(model, *steps)
    with mounted(model, mnt, *steps):
        keeper, before, shard = mount_status(mnt)["pid"], statuses(mnt), largest_shard(mnt)
        with (
            open(shard, "rb") as file,
            mapped(shard) as mapping,
            os.scandir(mnt) as listing,
            open(mnt / ".graftfs" / "status.json", "rb", buffering=0) as status,
        ):
            start = status.read(100)
            crash(mnt)
            assert bool(mapping[:] == expected[shard.name])
            assert bool(read_afresh(file.fileno()) == expected[shard.name])
            assert sorted(entry.name for entry in listing) == sorted(expected)
            assert json.loads(start + status.readall())["restarts"] == 0
            # The kernel wants this open in the mode of the earlier ones.
            assert differing(mnt, expected) == []
            wait_until(lambda: view_status(mnt)["open_files"] == 2)
        wait_until(lambda: view_status(mnt)["open_files"] == 0)
        after = report("status", mnt)
        assert (after["pid"], after["restarts"], after["recovery"]["enabled"]) == (keeper, 1, True)
        assert children_of(keeper) == [after["server_pid"]] and statuses(mnt) == before
        assert "after 1 restart" in graftfs("status", mnt).stdout
        assert "graftfs_restarts_total 1\n" in (mnt / ".graftfs" / "metrics").read_text()


def write_inputs(folder):
    """One input of every kind that a plan reads, and a recipe that uses them all."""
    import torch

    for seed in (1, 2):
        layered_model(folder / "runs" / f"step-{seed}", layers=2, rows=64, seed=seed * 10)
    base = layered_model(folder / "base", layers=2, rows=64)
    (base / os.fsdecode(b"caf\xe9.txt")).write_text("a name that is not UTF-8")
    sums = [f"{hashlib.sha256(v).hexdigest()}  {k}\n" for k, v in read_tree(base).items()]
    (folder / "pins.txt").write_text("".join(line for line in sums if "caf\udce9" not in line))
    write_model(folder / "donor", {"mtp.weight": random_bf16(9, 64, 64)}, config={})
    (folder / "adapter").mkdir()
    module = "base_model.model.model.layers.0.mlp.up_proj"
    factors = {"A": np.ones((2, 2048), np.float16), "B": np.ones((64, 2), np.float16)}
    write_shard(
        folder / "adapter" / "adapter_model.safetensors",
        {f"{module}.lora_{name}.weight": factor for name, factor in factors.items()},
    )
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    models = [{"model": name, "parameters": {"weight": 0.5}} for name in ("base", "runs/step-1")]
    write_recipe(folder / "merge.yaml", {"merge_method": "linear", "models": models})
    torch.save({"ema": {"w": torch.arange(12.0)}, "raw": {"w": torch.ones(3)}}, folder / "both.pt")
    steps = [{"lora": "adapter"}, {"graft": {"from": "donor", "tensors": "mtp.*"}}]
    views = {
        "plain": {"from": "base"},
        "pinned": {"from": {"path": "base", "pins": "pins.txt"}, "steps": steps},
        "quantized": {"from": "view:pinned", "steps": [{"quantize": "mlx-q4"}]},
        "merged": {"from": "merge.yaml"},
        "torch": {"from": "both.pt#/ema"},
        "file": {"from": "donor/model.safetensors"},
        "${run}": {"each": {"run": {"folders": "runs/step-*"}}, "from": "runs/${run}"},
    }
    return write_recipe(folder / "recipe.json", {"views": views})


@pytest.mark.parametrize("when", ["before the crash", "while no server runs"])
def test_every_input_and_the_cache_may_be_gone(tmp_path, mnt, when):
    inputs = tmp_path / "inputs"
    expected = exported(write_inputs(inputs))
    words = ["recipe.json", "../mnt", "--cache=../own", "--log-file=log", *NO_PASSTHROUGH]
    graftfs("mount", *words, cwd=inputs)
    before = statuses(mnt)
    if when == "before the crash":
        shutil.rmtree(inputs)
    with without_server(mnt):
        for folder in (inputs, tmp_path / "own"):
            shutil.rmtree(folder, ignore_errors=True)
    crash(mnt)
    assert differing(mnt, expected) == [] and statuses(mnt) == before
    assert mount_status(mnt)["cache"] == str(tmp_path / "own")
    graftfs("restart", mnt)


def test_a_piped_recipe_and_links(source, mnt):
    graftfs("mount", "-", mnt, "--symlinks", input=json.dumps({"from": str(source)}))
    links = {path: path.readlink() for path in mnt.glob("*.safetensors")}
    source.rename(source.with_name("moved"))
    graftfs("restart", mnt)
    assert len(links) == 2 and {path: path.readlink() for path in links} == links


def test_an_edited_recipe_or_config_waits_for_a_reload(source, tmp_path, mnt):
    recipe = write_recipe(tmp_path / "r.json", {"from": source, "steps": [{"quantize": "mlx-q4"}]})
    old = exported(recipe)
    with mounted(recipe, mnt):
        write_recipe(recipe, {"from": source, "steps": [{"cast": "f32"}]})
        (source / "config.json").write_text('{"model_type": "llama"}')
        crash(mnt)
        assert differing(mnt, old) == []
        graftfs("reload", mnt)
        crash(mnt)
        assert differing(mnt, exported(recipe)) == []


def write_and_hide(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0" * 4)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    path.chmod(0o640)


HARMLESS = {
    "chmod": lambda path: path.chmod(0o600),
    "xattr": lambda path: os.setxattr(path, "user.note", b"1"),
    "link": lambda path: os.link(path, path.parent.parent / "link"),
    "replace": lambda path: write_shard(path.with_name("new"), {}).rename(path),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_while_no_server_runs(source, mnt, change):
    expected = exported(source, *RENAME)
    with mounted(source, mnt, *RENAME):
        with without_server(mnt):
            HARMLESS[change](largest_shard(source))
        assert differing(mnt, expected) == [] and view_status(mnt)["generation"] == 1


@pytest.mark.parametrize("padding", [0, MIB], ids=["recorded header", "header read again"])
@pytest.mark.parametrize("steps", [RENAME, Q4])
def test_a_write_while_no_server_runs_gives_eio_and_heals(tmp_path, mnt, steps, padding):
    source = write_model(tmp_path / "source", {}, config={})
    tensors = {"model.w.weight": random_bf16(0, 64, 2048)}
    written = write_shard(source / "model.safetensors", tensors, {"pad": "x" * padding})
    with mounted(source, mnt, *steps, *QUICK), open(largest_shard(mnt), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        with without_server(mnt):
            write_and_hide(written)
        assert_eio(lambda: os.pread(file.fileno(), 100, size - 100))
        assert "changed in place" in str(view_status(mnt)["last_errors"])
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        crash(mnt)
        # This process was loading the old view, and the next server still has to tell it.
        assert_eio((mnt / "config.json").read_bytes)
        graftfs("restart", mnt)
        assert differing(mnt, exported(source, *steps)) == []
        assert_eio(lambda: os.pread(file.fileno(), 100, size - 100))


def test_a_view_that_is_lost_takes_no_other_with_it(source, tmp_path, mnt):
    (tmp_path / "large").mkdir()
    tensors, metadata = {"w": random_bf16(0, 8, 8)}, {"pad": "x" * MIB}
    large = write_shard(tmp_path / "large" / "model.safetensors", tensors, metadata)
    views = {"a": {"from": large.parent}, "b": {"from": source}}
    with mounted(write_recipe(tmp_path / "r.json", {"views": views}), mnt):
        with without_server(mnt):
            large.write_text("no longer a model")
        assert_eio((mnt / "a" / "model.safetensors").read_bytes)
        assert differing(mnt / "b", read_tree(source)) == []


@pytest.mark.parametrize("steps", [(), Q4])
def test_the_hub_may_be_gone_and_the_cache_pruned(hub, model, mnt, steps):
    expected = exported(model, *steps)
    with mounted("hf://org/model", mnt, *steps):
        hub.close()
        with without_server(mnt):
            assert report("cache", "prune")["removed"] == []
        assert differing(mnt, expected) == []
        crash(mnt)
        assert differing(mnt, expected) == []


def test_a_download_that_is_lost_is_made_again_or_fails(hub, model, mnt, monkeypatch):
    monkeypatch.setenv("GRAFTFS_READ_DEADLINE", "1")
    expected = read_tree(model)
    with mounted("hf://org/model", mnt, "--cache-size", "0"):
        hub.publish("org/model", {"config.json": b"{}"})
        hub.fault = silence
        crash(mnt)
        assert_eio(largest_shard(mnt).read_bytes)
        hub.fault = lambda *_: None
        hub.closed.set()
        wait_until(lambda: shows(mnt, expected))


def test_a_lazy_download_that_fails_its_hash_is_not_served_by_the_next_server(hub, model, mnt):
    def corrupt(request, reply):
        if request.kind == "blob":
            reply.body = reply.body.replace(b"\x3d\x3d", b"\x3e\x3e")

    hub.fault = corrupt
    with mounted("hf://org/model", mnt, "--lazy", "-o", "settle=600"):
        shard = largest_shard(mnt)
        with open(shard, "rb", buffering=0) as file:
            assert bool(file.read(MIB) != (model / shard.name).read_bytes()[:MIB])
        assert_eio(shard.read_bytes)
        hub.fault = lambda *_: None
        crash(mnt)
        assert_eio(shard.read_bytes)


def test_a_request_that_was_taken_is_answered_by_the_next_server(hub, quantized, mnt):
    with mounted("hf://org/model", mnt, "--lazy", *Q4):
        hub.take_requests()
        hub.fault = silence
        code = "import os, sys; print(os.pread(os.open(sys.argv[1], 0), 8, 4 << 20).hex())"
        shard = largest_shard(mnt)
        patient, killed = python(code, shard), python(code, shard)
        for _ in range(2):
            wait_until(hub.take_requests)
            crash(mnt)
        killed.kill()
        assert killed.wait(8) == -9
        hub.fault = lambda *_: None
        hub.closed.set()
        assert (
            patient.communicate(timeout=60)[0].strip() == quantized[shard.name][4 * MIB :][:8].hex()
        )


@pytest.mark.parametrize("way", ["open", "mapped"])
def test_a_pending_reload_stays_pending(source, tmp_path, mnt, way):
    other = layered_model(tmp_path / "other", layers=2, rows=64, seed=7)
    old, new = read_tree(source), read_tree(other)
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    hold = """
import ctypes, os, sys
file = os.open(sys.argv[1], os.O_RDONLY)
if sys.argv[2] == "mapped":
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4096), 1, 2, file, ctypes.c_size_t(0))
    os.close(file)
print(flush=True)
input()
"""
    with mounted(recipe, mnt, *QUICK):
        holder = python(hold, largest_shard(mnt), way)
        holder.stdout.readline()
        write_recipe(recipe, {"from": other})
        keeper = mount_status(mnt)["pid"]
        with without_server(mnt):
            os.kill(keeper, signal.SIGHUP)
        wait_until(lambda: view_status(mnt)["reload_pending"])
        shutil.rmtree(other)
        crash(mnt)
        assert "other" in refusal("reload", mnt)
        time.sleep(1.5)  # Longer than a view takes to settle, which this one must not.
        assert view_status(mnt)["reload_pending"] and differing(mnt, old) == []
        holder.communicate("\n")
        wait_until(lambda: not view_status(mnt)["reload_pending"])
        assert differing(mnt, new) == []


def test_the_time_without_a_server_does_not_settle_a_view(source, tmp_path, mnt):
    other = layered_model(tmp_path / "other", layers=2, rows=64, seed=7)
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    with mounted(recipe, mnt, "-o", "settle=3,nopassthrough"):
        with open(largest_shard(mnt), "rb"):
            write_recipe(recipe, {"from": other})
            os.kill(mount_status(mnt)["pid"], signal.SIGHUP)
            wait_until(lambda: view_status(mnt)["reload_pending"])
        wait_until(lambda: view_status(mnt)["open_files"] == 0)
        with without_server(mnt):
            time.sleep(3.2)
        server_of(mnt)
        time.sleep(0.4)  # A server that counted the gap would swap the view by now.
        assert differing(mnt, read_tree(source)) == []


def test_a_write_by_another_host_is_not_forgotten(source, tmp_path, mnt):
    """An earlier chmod must not be taken for the cause of the new change time."""
    name = largest_shard(source).name
    with (
        bindfs(source, tmp_path / "remote", "-o", "attr_timeout=0"),
        mounted(tmp_path / "remote", mnt, *RENAME, "-o", "settle=600"),
    ):
        (tmp_path / "remote" / name).chmod(0o640)
        assert shows(mnt, exported(source, *RENAME))
        write_and_hide(source / name)
        for _ in range(2):
            assert_eio(lambda: read_tree(mnt))
            crash(mnt)


def test_watch_sees_an_edit_that_no_server_saw(source, tmp_path, mnt):
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    with mounted(recipe, mnt, "--watch", *QUICK):
        with without_server(mnt):
            write_recipe(recipe, {"from": source, "steps": [{"cast": "f32"}]})
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        assert differing(mnt, exported(recipe)) == []


def test_a_reload_that_keeps_killing_the_server_is_refused(hub, source, tmp_path, mnt):
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    with mounted(recipe, mnt):
        hub.fault = silence
        write_recipe(recipe, {"from": "hf://org/model"})
        os.kill(mount_status(mnt)["pid"], signal.SIGHUP)
        for _ in range(3):
            wait_until(hub.take_requests)
            crash(mnt)
        wait_until(lambda: mount_status(mnt)["reload"]["error"])
        assert "died 3 times" in mount_status(mnt)["reload"]["error"]
        assert differing(mnt, read_tree(source)) == []


def test_the_keeper_lets_go_of_sources_that_no_view_needs(source, tmp_path, mnt):
    def held(pid):
        links = shell("find", f"/proc/{pid}/fd", "-printf", "%l\n", status=None).stdout
        return {Path(link).parent.name for link in links.splitlines() if ".safetensors" in link}

    other = layered_model(tmp_path / "other", layers=2, rows=64, seed=7)
    views = {"a": {"from": source}, "b": {"from": other}}
    recipe = write_recipe(tmp_path / "r.json", {"views": views})
    with mounted(recipe, mnt):
        keeper = mount_status(mnt)["pid"]
        crash(mnt)
        assert held(keeper) == {"source", "other"}
        write_recipe(recipe, {"views": {"a": views["a"]}})
        graftfs("reload", mnt)
        wait_until(lambda: held(keeper) == held(server_of(mnt)) == {"source"})


def test_a_passed_through_shard_that_is_damaged_is_opened_no_more(model, mnt, cache):
    graftfs("warm", model, *Q4)
    with mounted(model, mnt, *Q4), open(largest_shard(mnt), "rb"):
        wait_until_cached(mnt)
        is_passed_through = view_status(mnt)["passthrough_opens"] > 0
        with without_server(mnt):
            [shard] = cache.glob("v1/*/shard")
            os.truncate(shard, 100)
        assert shows(mnt, exported(model, *Q4)) != is_passed_through


def test_a_short_soak(tmp_path):
    faults = 60 if needs.SANITIZED else 400
    command = [
        sys.executable,
        ROOT / "tests" / "soak.py",
        f"--faults={faults}",
        "--folder",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["faults"] >= faults
