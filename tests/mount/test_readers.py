"""Readers that are many, direct, interrupted or left behind."""

import errno
import hashlib
import mmap
import os
import signal

import pytest
from harness import graftfs, is_mounted, mount_status, mounted
from hub_server import silence
from mounts import (
    MIB,
    Q4,
    children_of,
    differing,
    exported,
    has_ended,
    largest_shard,
    layered_model,
    python,
    server_of,
    shell,
    view_status,
    wait_until,
)

pytestmark = pytest.mark.concurrent

RANK = """
import hashlib, mmap, sys
file, rank = open(sys.argv[1], "rb"), int(sys.argv[2])
data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
input()
strides = (data[at : at + 5000] for at in range(rank * 5000, len(data), 40000))
print(hashlib.sha256(b"".join(strides)).hexdigest())
"""

STUCK = """
import mmap, os, signal, sys
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
path, way = sys.argv[1:]
file = os.open(path, os.O_RDONLY | (os.O_DIRECT if way == "direct" else 0))
if way == "mmap":
    mmap.mmap(file, 0, access=mmap.ACCESS_COPY)[4 << 20]
else:
    os.preadv(file, [mmap.mmap(-1, 4096)], 4 << 20)
"""


def test_eight_ranks_compute_each_chunk_once(model, quantized, mnt):
    with mounted(model, mnt, *Q4):
        shard = largest_shard(mnt)
        ranks = [python(RANK, shard, rank) for rank in range(8)]
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        data = quantized[shard.name]
        for number, rank in enumerate(ranks):
            strides = (data[at : at + 5000] for at in range(number * 5000, len(data), 40000))
            expected = hashlib.sha256(b"".join(strides)).hexdigest()
            assert rank.communicate(timeout=120)[0].strip() == expected
        header = 8 + int.from_bytes(data[:8], "little")
        assert view_status(mnt)["bytes_computed"] == len(data) - header


@pytest.mark.parametrize("steps", [(), ("--rename", "model.*=m.*"), Q4])
def test_direct_reads_up_to_and_past_the_end(model, mnt, steps):
    expected = exported(model, *steps)
    with mounted(model, mnt, *steps), mmap.mmap(-1, 3 * MIB) as buffer:
        shard = largest_shard(mnt)
        with open(os.open(shard, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            for offset in reversed(range(0, shard.stat().st_size + 3 * MIB, 2 * MIB + 4096)):
                count = os.preadv(file.fileno(), [buffer], offset)
                assert bool(buffer[:count] == expected[shard.name][offset : offset + 3 * MIB])


def read_without_readahead(file, length):
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
    while file.tell() < length:
        file.read(MIB // 8)


def helper_of(server):
    wait_until(lambda: children_of(server))
    [helper] = children_of(server)
    return helper


def test_the_kernel_is_advised_ahead_of_a_loader_and_no_further(mnt, tmp_path):
    model = layered_model(tmp_path / "model", layers=1, rows=40960)
    with mounted(model, mnt, "--rename", "model.*=m.*", "--cache-size", "0"):
        daemon, shard = mount_status(mnt)["pid"], largest_shard(mnt)
        with open(shard, "rb", buffering=0) as file:
            read_without_readahead(file, 40 * MIB)
            wait_until(lambda: view_status(mnt)["bytes_served"] > 48 * MIB)
            helper = helper_of(server_of(mnt))
            assert view_status(mnt)["bytes_served"] < 80 * MIB
        os.kill(daemon, signal.SIGKILL)
        wait_until(lambda: has_ended(daemon) and has_ended(helper))


def test_advice_goes_on_after_a_loader_has_left_a_file(mnt, tmp_path):
    model = layered_model(tmp_path / "model", layers=2, rows=20480)
    with mounted(model, mnt, "--rename", "model.*=m.*", "--cache-size", "0"):
        first, second = sorted(mnt.glob("*.safetensors"))
        with open(first, "rb", buffering=0) as file:
            read_without_readahead(file, 20 * MIB)
            helper = helper_of(server_of(mnt))
            # It gets the rest of its advice only when the file is closed.
            os.kill(helper, signal.SIGSTOP)
            read_without_readahead(file, 80 * MIB)
        os.kill(helper, signal.SIGCONT)
        before = view_status(mnt)["bytes_served"]
        with open(second, "rb", buffering=0) as file:
            read_without_readahead(file, 40 * MIB)
            wait_until(lambda: view_status(mnt)["bytes_served"] - before > 56 * MIB)


def test_a_killed_adviser_comes_back(mnt, tmp_path):
    model = layered_model(tmp_path / "model", layers=2, rows=20480)
    with mounted(model, mnt, "--rename", "model.*=m.*", "--cache-size", "0"):
        server = server_of(mnt)
        first, second = sorted(mnt.glob("*.safetensors"))
        with open(first, "rb", buffering=0) as file:
            read_without_readahead(file, 80 * MIB)
        killed = helper_of(server)
        os.kill(killed, signal.SIGKILL)
        wait_until(lambda: children_of(server) not in ([], [killed]))
        before = view_status(mnt)["bytes_served"]
        with open(second, "rb", buffering=0) as file:
            read_without_readahead(file, 40 * MIB)
            wait_until(lambda: view_status(mnt)["bytes_served"] - before > 56 * MIB)


@pytest.fixture
def stalled(hub, mnt):
    """A mount whose workers wait for a server of ours that has stopped sending."""
    graftfs("mount", "hf://org/model", mnt, "--lazy", "--threads", "1", *Q4)
    hub.take_requests()
    hub.fault = silence
    return hub


def start_stuck_reader(hub, shard, way):
    reader = python(STUCK, shard, way)
    wait_until(lambda: hub.requests)
    return reader


@pytest.mark.parametrize(
    ("way", "sent", "status"),
    [("read", "SIGKILL", -9), ("mmap", "SIGKILL", -9), ("direct", "SIGKILL", -9)]
    + [("mmap", "SIGTERM", -15), ("direct", "SIGUSR1", 5)],
)
def test_a_waiting_reader_can_be_ended_and_ls_answers(stalled, quantized, mnt, way, sent, status):
    reader = start_stuck_reader(stalled, largest_shard(mnt), way)
    assert "config.json" in shell("ls", "-l", mnt).stdout
    assert (mnt / "config.json").read_bytes() == quantized["config.json"]
    assert reader.poll() is None
    reader.send_signal(getattr(signal, sent))
    assert reader.wait(8) == status
    stalled.fault = lambda *_: None
    stalled.closed.set()
    assert differing(mnt, quantized) == []


def test_sigterm_releases_a_waiting_reader(stalled, mnt):
    daemon = mount_status(mnt)["pid"]
    reader = start_stuck_reader(stalled, largest_shard(mnt), "read")
    os.kill(daemon, signal.SIGTERM)
    assert reader.wait(8) == 1
    wait_until(lambda: not is_mounted(mnt) and has_ended(daemon), 20)


def test_sigterm_with_files_open(model, quantized, mnt):
    graftfs("mount", model, mnt, *Q4)
    daemon, shard = mount_status(mnt)["pid"], largest_shard(mnt)
    file = os.open(shard, os.O_RDONLY)
    assert os.pread(file, 4096, 0) == quantized[shard.name][:4096]
    os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: has_ended(daemon))
    assert not is_mounted(mnt)
    with pytest.raises(OSError) as raised:
        os.pread(file, 4096, 8 * MIB)
    assert raised.value.errno in (errno.ENOTCONN, errno.EIO)
    os.closerange(file, file + 1)
