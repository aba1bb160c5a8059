"""When the keeper replaces a server, when it refuses to, and when it ends the mount."""

import contextlib
import ctypes
import errno
import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import needs
import pytest
from harness import PROGRAM, graftfs, is_mounted, mount_status, mounted, refusal, report
from hub_server import silence
from mounts import (
    MIB,
    Q4,
    bindfs,
    children_of,
    crash,
    differing,
    has_ended,
    is_ending,
    largest_shard,
    python,
    read_afresh,
    server_of,
    shell,
    stopped,
    view_status,
    wait_until,
)

pytestmark = pytest.mark.concurrent

UNSANITIZED = pytest.mark.skipif(needs.SANITIZED, reason="it preloads a library")

# Hides from a server the flag by which Linux 6.9 offers to resend, in the INIT that it reads.
OLD_KERNEL = """
#include <linux/fuse.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t read(int fd, void* data, size_t room) {
  const ssize_t size = syscall(SYS_read, fd, data, room);
  struct fuse_in_header* header = data;
  if (size > (ssize_t)sizeof *header && header->len == size && header->opcode == FUSE_INIT)
    ((struct fuse_init_in*)(header + 1))->flags2 &= ~(1U << 7);
  return size;
}
"""

READER = """
import os, sys
file = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT)
print(flush=True)
input()
try:
    os.pread(file, 4096, 0)
except OSError as error:
    print(error.errno)
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the program, for a test to upgrade."""
    return Path(shutil.copy(PROGRAM, tmp_path / "graftfs"))


def install(path, content):
    """By a rename, as package managers do."""
    new = path.with_name("new")
    new.write_bytes(content)
    new.chmod(0o755)
    new.rename(path)


def script(text):
    return f"#!/bin/sh\n{text}\n".encode()


def program_of(mnt):
    return os.stat(f"/proc/{server_of(mnt)}/exe").st_ino


def segments_of(keeper):
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [int(row[1]) for row in rows if row[4] == str(keeper)]


@contextlib.contextmanager
def in_foreground(program, model, mnt, *flags, **options):
    command = [program, "mount", "-f", model, mnt, *Q4, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as keeper:
        try:
            assert "serving" in keeper.stderr.readline()
            yield keeper
        finally:
            keeper.terminate()


def test_restart_takes_the_program_now_installed(installed, model, quantized, mnt):
    with in_foreground(installed, model, mnt) as keeper, open(largest_shard(mnt), "rb") as file:
        old = program_of(mnt)
        install(installed, PROGRAM.read_bytes())
        crash(mnt)
        assert program_of(mnt) == old
        answer = report("restart", mnt)
        assert (answer["server_pid"], answer["restarts"]) == (server_of(mnt), 2)
        assert program_of(mnt) == installed.stat().st_ino != old
        installed.unlink()
        crash(mnt)
        assert program_of(mnt) != old and mount_status(mnt)["pid"] == keeper.pid
        assert bool(read_afresh(file.fileno()) == quantized[Path(file.name).name])
    assert keeper.returncode == 0 and not is_mounted(mnt)


def test_restart_follows_a_link_that_an_upgrade_has_changed(installed, model, mnt, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(PROGRAM)
    with in_foreground(link, model, mnt):
        link.unlink()
        link.symlink_to(installed)
        graftfs("restart", mnt)
        assert program_of(mnt) == installed.stat().st_ino


def with_other_bytes():
    """A program that writes another key in the config of a quantized view."""
    return PROGRAM.read_bytes().replace(b"group_size\0", b"GROUP_SIZE\0")


UNFIT = {
    "missing": (None, "No such file"),
    "silent": (lambda: script("exit 0"), "status 0"),
    "crashing": (lambda: script("kill -SEGV $$"), "signal 11"),
    "hanging": (lambda: script("exec sleep 60"), "in time"),
    "other bytes": (with_other_bytes, "config.json: a new server cannot give the same bytes"),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_restart_to_an_unfit_program_is_refused(installed, model, quantized, mnt, kind):
    content, cause = UNFIT[kind]
    flags = ("-o", "recovery=1") if kind == "hanging" else ()
    with in_foreground(installed, model, mnt, *flags) as keeper:
        server = server_of(mnt)
        install(installed, content()) if content else installed.unlink()
        assert cause in refusal("restart", mnt)
        assert "refused" in graftfs("status", mnt).stdout
        assert children_of(keeper.pid) == [server] and differing(mnt, quantized) == []


def test_restart_is_refused_for_state_of_another_version(model, quantized, mnt):
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.POINTER(ctypes.c_uint64)
    with mounted(model, mnt, *Q4):
        [segment] = segments_of(mount_status(mnt)["pid"])
        version = libc.shmat(segment, None, 0)
        version[0] += 1
        libc.shmdt(version)
        assert "version 2" in refusal("restart", mnt)
        assert mount_status(mnt)["restarts"] == 0 and differing(mnt, quantized) == []


def test_the_old_program_returns_if_the_new_fails_after_its_trial(installed, model, quantized, mnt):
    with in_foreground(installed, model, mnt):
        old = program_of(mnt)
        install(installed, script(f'[ "$1" != --take-over ] && exec {PROGRAM} "$@"'))
        assert "status 1" in refusal("restart", mnt)
        assert program_of(mnt) == old and differing(mnt, quantized) == []


def test_restart_does_not_wait_for_ever_for_a_stopped_keeper(model, mnt):
    with mounted(model, mnt, "-o", "recovery=1"), stopped(mount_status(mnt)["pid"]):
        assert "may be stopped" in refusal("restart", mnt)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "never ready"])
def test_without_a_server_the_mount_ends(model, mnt, number):
    with in_foreground(PROGRAM, model, mnt, "-o", "recovery=1") as keeper:
        reader = python(READER, largest_shard(mnt))
        reader.stdout.readline()
        os.kill(first := server_of(mnt), signal.SIGSTOP)
        print(file=reader.stdin, flush=True)
        os.kill(first, signal.SIGKILL)
        while keeper.poll() is None:
            children = set(children_of(keeper.pid)) - {first}
            # After the unmount, a child is LeakSanitizer's.
            for child in children if is_mounted(mnt) else ():
                with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                    os.kill(child, number)
                    # One that got through its start meanwhile would never be missed.
                    if len(os.listdir(f"/proc/{child}/task")) > 1:
                        os.kill(child, signal.SIGKILL)
        assert "no server has recovered within 1 s" in keeper.stderr.read()
    assert keeper.returncode == 2 and not is_mounted(mnt)
    # It was answered by one that got through, or else released.
    assert reader.communicate(timeout=10)[0].strip() in ("", str(errno.ECONNABORTED))


def test_a_request_that_is_never_answered_counts_against_the_time(hub, mnt):
    with in_foreground(PROGRAM, "hf://org/model", mnt, "--lazy", "-o", "recovery=3") as keeper:
        hub.take_requests()
        hub.fault = silence
        code = "import os, sys; os.pread(os.open(sys.argv[1], 0), 8, 4 << 20)"
        reader = python(code, largest_shard(mnt))
        wait_until(hub.take_requests)
        with contextlib.suppress(OSError):
            while keeper.poll() is None:
                crash(mnt)
                time.sleep(0.5)
        assert keeper.wait(30) == 2 and reader.wait(10) == 1


@pytest.mark.parametrize("returns", [True, False])
def test_a_crash_while_a_sources_disk_stalls(model, quantized, mnt, tmp_path, returns):
    code = "import os, sys; os.pread(os.open(sys.argv[1], 0), 8, 4 << 20)"
    flags = ("-o", f"recovery={60 if returns else 1}")
    with (
        bindfs(model, tmp_path / "slow") as disk,
        in_foreground(PROGRAM, tmp_path / "slow", mnt, *flags) as keeper,
    ):
        shard, server = largest_shard(mnt), server_of(mnt)
        with stopped(disk):
            reader = python(code, shard)
            wait_until(lambda: view_status(mnt)["open_files"] == 1)
            os.kill(server, signal.SIGKILL)
            wait_until(lambda: is_ending(server))
            assert returns or (reader.wait(30) == 1 and not is_mounted(mnt))
        if returns:
            assert reader.wait(30) == 0 and differing(mnt, quantized) == []
    assert keeper.returncode == (0 if returns else 2)


@pytest.mark.root
def test_a_server_that_cannot_finish_its_exit_is_replaced(model, quantized, mnt):
    """A tracer holds one of its threads, as a disk that stalls may."""
    seize, detach, stops_at_exit = 0x4206, 17, 0x40
    with in_foreground(PROGRAM, model, mnt) as keeper:
        server = server_of(mnt)
        thread = max(set(map(int, os.listdir(f"/proc/{server}/task"))) - {server})
        assert ctypes.CDLL(None).ptrace(seize, thread, None, stops_at_exit) == 0
        try:
            os.kill(server, signal.SIGKILL)
            assert differing(mnt, quantized) == []
            assert "waits for a disk" in keeper.stderr.readline()
        finally:
            ctypes.CDLL(None).ptrace(detach, thread, None, 0)


@pytest.fixture
def old_kernel(tmp_path):
    shell("gcc", "-shared", "-fPIC", "-o", tmp_path / "old.so", "-xc", "-", input=OLD_KERNEL)
    return os.environ | {"LD_PRELOAD": str(tmp_path / "old.so")}


@UNSANITIZED
def test_a_kernel_that_cannot_resend_allows_restart_but_no_crash(old_kernel, model, quantized, mnt):
    with in_foreground(PROGRAM, model, mnt, "--cache-size=0", env=old_kernel) as keeper:
        assert not report("status", mnt)["recovery"]["enabled"]
        assert "cannot resend" in graftfs("status", mnt).stdout
        shard = largest_shard(mnt)
        loop = f"for n in 1 2 3 4 5; do dd if={shard} iflag=direct bs=64k status=none; done"
        with open(mnt.parent / "copy", "wb") as copy:
            reader = subprocess.Popen(["sh", "-ec", loop], stdout=copy)
        while reader.poll() is None:
            graftfs("restart", mnt)
        assert bool((mnt.parent / "copy").read_bytes() == 5 * quantized[shard.name])
        with open(shard, "rb") as file:
            crash(mnt)
            assert keeper.wait(30) == 2 and not is_mounted(mnt)
            with pytest.raises(OSError):
                os.pread(file.fileno(), 1, 8 * MIB)
        assert "cannot resend" in keeper.stderr.read()


@pytest.mark.parametrize("crashes", [0, 1])
def test_a_killed_keeper_leaves_nothing_running(model, mnt, crashes):
    graftfs("mount", model, mnt, *Q4)
    for _ in range(crashes):
        crash(mnt)
    status = mount_status(mnt)
    assert segments_of(status["pid"])
    os.kill(status["pid"], signal.SIGKILL)
    wait_until(lambda: has_ended(status["server_pid"]) and not segments_of(status["pid"]))
    assert "has died" in refusal("status", mnt)


@pytest.mark.parametrize("way", ["unmount", "fusermount3", "SIGTERM"])
def test_every_way_to_unmount_ends_a_successor_too(model, mnt, way):
    with in_foreground(PROGRAM, model, mnt) as keeper:
        crash(mnt)
        server = server_of(mnt)
        if way == "SIGTERM":
            keeper.terminate()
        else:
            graftfs("unmount", mnt) if way == "unmount" else shell("fusermount3", "-u", mnt)
        assert keeper.wait(60) == 0 and has_ended(server) and not is_mounted(mnt)


def test_a_server_that_is_told_to_end_is_replaced(model, quantized, mnt):
    with mounted(model, mnt, *Q4):
        os.kill(server := server_of(mnt), signal.SIGTERM)
        wait_until(lambda: server_of(mnt) != server)
        assert differing(mnt, quantized) == []


KILL_SERVER = """kill -9 $(sed -n 's/.*"server_pid": \\(.*\\),/\\1/p' {}/.graftfs/status.json)"""


def test_runs_command_outlives_a_server(model, quantized):
    command = (
        f'exec 3<{{}}/config.json; {KILL_SERVER}; LD_PRELOAD= "$0" restart {{}}; cat <&3; exit 7'
    )
    done = graftfs("run", model, *Q4, "--", "sh", "-ec", command, PROGRAM, status=7)
    assert done.stdout.encode() == quantized["config.json"]


@UNSANITIZED
@pytest.mark.parametrize("flags", [(), ("--linger",)])
def test_run_ends_its_command_with_the_mount(old_kernel, model, flags):
    command = f"{KILL_SERVER}; exec sleep 600"
    assert "cannot resend" in refusal(
        "run", model, *flags, "--", "sh", "-c", command, env=old_kernel
    )


def test_a_frozen_server_is_replaced(model, quantized, mnt):
    with in_foreground(PROGRAM, model, mnt, "-o", "recovery=3"):
        os.kill(frozen := server_of(mnt), signal.SIGSTOP)
        assert report("status", mnt)["restarts"] == 1 and has_ended(frozen)
        assert differing(mnt, quantized) == []


@pytest.mark.root
def test_so_is_one_whose_clock_goes_on_while_it_takes_no_request(model, quantized, mnt):
    seize, interrupt, all_children = 0x4206, 0x4207, 0x40000000
    with in_foreground(PROGRAM, model, mnt, "-o", "recovery=6"):
        tasks = list(Path(f"/proc/{server_of(mnt)}/task").iterdir())
        # A thread names itself when it first runs.
        wait_until(lambda: not any(") R" in (t / "stat").read_text() for t in tasks))
        receivers = [int(t.name) for t in tasks if (t / "comm").read_text() == "graftfs-fuse\n"]
        for thread, request in itertools.product(receivers, (seize, interrupt)):
            assert ctypes.CDLL(None).ptrace(request, thread, 0, 0) == 0
        for thread in receivers:
            os.waitpid(thread, all_children)
        assert differing(mnt, quantized) == [] and mount_status(mnt)["restarts"] == 1
        for thread in receivers:
            os.waitpid(thread, all_children)


def test_a_mount_that_was_suspended_as_a_whole_keeps_its_server(model, mnt):
    with in_foreground(PROGRAM, model, mnt, "-o", "recovery=6") as keeper:
        with stopped(server_of(mnt)), stopped(keeper.pid):
            time.sleep(3)
        assert mount_status(mnt)["restarts"] == 0


def test_the_time_for_a_new_server_follows_the_time_of_the_plan(installed, hub, mnt):
    """A slow Hub and a slow start stand in for a large plan."""
    hub.fault = lambda request, reply: time.sleep(1.5) if request.kind == "tree" else None
    with in_foreground(installed, "hf://org/model", mnt, "-o", "recovery=1"):
        assert mount_status(mnt)["recovery"]["seconds"] >= 6
        install(installed, script(f'sleep 1.5; exec {PROGRAM} "$@"'))
        assert report("restart", mnt)["restarts"] == 1
