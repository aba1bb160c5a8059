"""Mounts that download as they are read, from a Hub that is wrong or silent."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import graftfs, is_mounted, mount_status, mounted, write_recipe
from hub_server import Reply, silence
from mounts import (
    Q4,
    differing,
    exported,
    has_ended,
    largest_shard,
    shell,
    shows,
    view_status,
    wait_until,
)

pytestmark = pytest.mark.concurrent

REMOTE = "hf://org/model"


@pytest.fixture
def mend(hub):
    """The Hub sends wrong values in the first shard until this is called."""
    files, name = hub.commits[hub.commit], "model-00001-of-00004.safetensors"
    sound = files[name]
    files[name] = sound[:100_000] + bytes(4000) + sound[104_000:]
    return lambda: files.update({name: sound})


def read_start(mnt):
    """Computes from the wrong range, without completing the download."""
    with open(largest_shard(mnt), "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        file.read(64 * 1024)
    wait_until(lambda: view_status(mnt)["cache"]["stored_bytes"] > 0)


@pytest.mark.parametrize("flags", [(), ("--lazy",)])
@pytest.mark.parametrize("found_by", ["the mount", "a later process"])
def test_nothing_computed_from_a_bad_download_is_served_again(
    mend, quantized, mnt, found_by, flags
):
    with mounted(REMOTE, mnt, "--lazy", *Q4, "-o", "settle=600"):
        read_start(mnt)
        if found_by == "the mount":
            shell("sha256sum", largest_shard(mnt), status=1)
            assert "SHA-256" in str(view_status(mnt)["last_errors"])
    if found_by == "a later process":
        assert "SHA-256" in graftfs("verify", REMOTE, status=2).stderr
    mend()
    with mounted(REMOTE, mnt, *flags, *Q4):
        assert differing(mnt, quantized) == []


def test_a_mount_heals_once_another_process_finds_its_download_bad(mend, quantized, mnt):
    with mounted(REMOTE, mnt, "--lazy", *Q4, "-o", "settle=1"):
        read_start(mnt)
        assert "SHA-256" in graftfs("verify", REMOTE, status=2).stderr
        mend()
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        wait_until(lambda: shows(mnt, quantized))


def test_a_bad_download_adds_nothing_in_the_place_of_a_lost_shard(hub, mend, model, mnt, cache):
    files = hub.commits[hub.commit]
    bad = dict(files)
    mend()
    graftfs("warm", REMOTE, *Q4)
    [shard] = cache.glob("v1/*/shard")
    for download in {path.parent for path in cache.glob("v1/*/entry.json")} - {shard.parent}:
        shutil.rmtree(download)
    files.update(bad)
    with mounted(REMOTE, mnt, "--lazy", *Q4, "-o", "nopassthrough,settle=600"):
        shard.unlink()
        shell("sha256sum", largest_shard(mnt), status=1)
    mend()
    with mounted(REMOTE, mnt, *Q4):
        assert differing(mnt, exported(model, *Q4)) == []


def test_what_a_sound_download_gave_is_kept(hub, quantized, mnt):
    for flags, computes in [(("--lazy",), True), ((), False), (("--lazy",), False)]:
        with mounted(REMOTE, mnt, *flags, *Q4):
            assert differing(mnt, quantized) == []
            assert (view_status(mnt)["bytes_computed"] > 0) == computes


@pytest.mark.parametrize("steps", [[{"rename": {"model.*": "m.*"}}], [{"quantize": "mlx-q4"}]])
def test_a_silent_hub_fails_its_readers_and_no_others(hub, model, quantized, mnt, tmp_path, steps):
    views = {
        "remote": {"from": REMOTE, "steps": steps},
        "local": {"from": model, "steps": [{"quantize": "mlx-q4"}]},
    }
    recipe = write_recipe(tmp_path / "r.json", {"views": views})

    def read(block):
        words = f"if={shard}", "of=/dev/null", "bs=4096", "count=1", f"skip={block}"
        return shell("dd", *words, status=None)

    def mount(deadline):
        variables = {"GRAFTFS_READ_DEADLINE": deadline, "HF_HUB_DOWNLOAD_TIMEOUT": "600"}
        graftfs("mount", recipe, mnt, "--lazy", "--threads", "1", env=os.environ | variables)

    blocks = range(100, 2000, 19)
    with ThreadPoolExecutor(len(blocks)) as pool:
        mount("600")
        shard, hub.fault = largest_shard(mnt / "remote"), silence
        readers = [pool.submit(read, block) for block in blocks]
        wait_until(lambda: view_status(mnt / "remote")["open_files"] >= len(blocks))
        assert differing(mnt / "local", quantized) == []
        assert not any(reader.done() for reader in readers)
        graftfs("unmount", "--force", mnt)

        # Far more readers than threads: each deadline that began in its turn would add up.
        hub.fault = lambda *_: None
        mount("2")
        hub.fault = silence
        failures = pool.map(read, blocks, timeout=30)
        assert all("Input/output error" in done.stderr for done in failures)
        assert "deadline" in str(view_status(mnt / "remote")["last_errors"])


@pytest.mark.parametrize("way", ["unmount", "SIGTERM"])
def test_a_reload_that_waits_for_the_hub_does_not_keep_the_daemon(hub, model, mnt, tmp_path, way):
    recipe = write_recipe(tmp_path / "r.json", {"from": model})
    graftfs("mount", recipe, mnt)
    daemon = mount_status(mnt)["pid"]
    hub.fault = lambda request, _: request.kind == "blob" and Reply(429, b"", {"Retry-After": 300})
    write_recipe(recipe, {"from": REMOTE})
    os.kill(daemon, signal.SIGHUP)
    wait_until(lambda: any(request.kind == "blob" for request in hub.requests))
    graftfs("unmount", mnt) if way == "unmount" else os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: has_ended(daemon))
    assert not is_mounted(mnt)
