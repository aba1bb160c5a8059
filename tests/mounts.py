"""What the tests of live mounts share: models, readers, and places with other rules."""

import contextlib
import ctypes
import errno
import mmap
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import needs
from harness import (
    PRELOAD,
    PROGRAM,
    TIMEOUT,
    graftfs,
    is_mounted,
    mount_status,
    random_bf16,
    read_tree,
    write_model,
)

MIB = 1 << 20
Q4 = ("--quantize", "mlx-q4")
RENAME = ("--rename", "model.*=m.*")
QUICK = ("-o", "settle=1")
# Starts a command as root in a container, which can neither mount nor make a mount namespace.
POD = ["setpriv", "--bounding-set=-sys_admin"]
Q4_IN_SHARDS = {"steps": [{"quantize": "mlx-q4"}], "output": {"shard_size": "3MiB"}}


def layered_model(folder, layers=4, rows=2048, seed=0):
    """A shard for each layer, with 4 KiB of weight for each row, and a norm."""
    shards = [
        {
            f"model.layers.{n}.mlp.up_proj.weight": random_bf16(seed + n, rows, 2048),
            f"model.layers.{n}.norm.weight": random_bf16(seed + 100 + n, 2048),
        }
        for n in range(layers)
    ]
    return write_model(folder, *shards, config={"model_type": "llama", "seed": seed})


def exported(target, *flags):
    """The files that `export` writes without a cache, by name."""
    with tempfile.TemporaryDirectory() as folder:
        graftfs("export", target, Path(folder) / "out", *flags, "--cache-size", "0")
        return read_tree(Path(folder) / "out")


def differing(folder, expected):
    """The names of the files that are not as expected; pytest would take long to show bytes."""
    found = read_tree(folder)
    return [name for name in found | expected if found.get(name) != expected.get(name)]


def view_status(folder):
    [view] = mount_status(folder)["views"]
    return view


def server_of(folder):
    return mount_status(folder)["server_pid"]


def crash(folder):
    """Kills the mount's server, and waits until it is gone. The next may still be starting."""
    server = server_of(folder)
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: has_ended(server))


@contextlib.contextmanager
def without_server(folder):
    """The server is dead for the length of the block, and the keeper starts no other."""
    with stopped(mount_status(folder)["pid"]):
        crash(folder)
        yield


def read_afresh(fd):
    """All of an open file, without the pages that the kernel has of it."""
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(fd, os.fstat(fd).st_size + 1, 0)


def drop_mapped_pages(pid, path):
    """Evicts a file's pages from a process that maps it, as a shortage of memory would."""
    needs.require(needs.ROOT)
    process_madvise, page_out = 440, 21
    process = os.pidfd_open(pid)
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        if line.endswith(str(path)):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            span = (ctypes.c_size_t * 2)(start, end - start)
            assert ctypes.CDLL(None).syscall(process_madvise, process, span, 1, page_out, 0) > 0
    os.close(process)
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def largest_shard(folder):
    return max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)


def mapped(path):
    """A mapping as loaders hold one. Python's keeps a descriptor of its own."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def disk_bytes(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total


def wait_until(condition, seconds=60):
    """Returns the first true result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def wait_until_cached(folder):
    def is_cached():
        cache = view_status(folder)["cache"]
        return cache["finished_files"] == cache["files"]

    wait_until(is_cached)


def is_ending(pid):
    """Its main thread has ended. Another may still hold its files and locks."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def has_ended(pid):
    try:
        return is_ending(pid) and len(os.listdir(f"/proc/{pid}/task")) <= 1
    except OSError:
        return True


def children_of(pid):
    children = []
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            children += map(int, task.read_text().split())
    return children


def shows(folder, expected):
    """Whether the folder reads as expected, rather than giving EIO. Other bytes fail the test."""
    try:
        assert differing(folder, expected) == []
    except OSError as error:
        assert error.errno == errno.EIO
        return False
    return True


def python(code, *args):
    """Starts another process, for readers that a signal or a fault may end."""
    command = [sys.executable, "-S", "-c", code, *map(str, args)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def shell(*command, status=0, **options):
    command = [str(word) for word in command]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert status is None or done.returncode == status, f"{command}: {done.stderr}"
    return done


@contextlib.contextmanager
def disk(folder, *options):
    """Another file system on `folder`, with the options of mount(8)."""
    needs.require(needs.ROOT)
    folder.mkdir(exist_ok=True)
    shell("mount", *options, folder)
    try:
        yield folder
    finally:
        shell("umount", "--lazy", folder)


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def bindfs(folder, place, *options):
    """Shows `folder` on `place` through FUSE. Yields the pid to stop for a disk that stalls."""
    needs.require(needs.ROOT)
    folder.mkdir(exist_ok=True)
    place.mkdir(exist_ok=True)
    with subprocess.Popen(["bindfs", "-f", *options, folder, place]) as daemon:
        try:
            wait_until(lambda: is_mounted(place))
            yield daemon.pid
        finally:
            shell("umount", "--lazy", place, status=None)
            daemon.kill()


@contextlib.contextmanager
def namespace(*options):
    """Yields the words that run a command in a mount namespace of its own."""
    needs.require(needs.ROOT)
    command = ["unshare", "--mount", *options, "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield ["nsenter", "--mount", "--target", holder.pid]


def as_user(uid):
    return ["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"]


@contextlib.contextmanager
def shared_host():
    """A namespace set up as Debian sets up FUSE for users, and a folder that they can all reach.

    Yields the folder and the words that enter the namespace, where `graftfs` is on PATH.
    """
    with tempfile.TemporaryDirectory() as name, namespace() as enter:
        folder = Path(name)
        folder.chmod(0o755)
        tools = folder / "tools"
        tools.mkdir()
        shell(*enter, "mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", tools)
        # The build, and a libfuse beside it, may lie where only root can look.
        linked = [line.split() for line in shell("ldd", PROGRAM).stdout.splitlines()]
        own = [words[2] for words in linked if len(words) > 3 and not words[2].startswith("/lib")]
        shell(*enter, "cp", PROGRAM, PRELOAD, *own, tools)
        shell(*enter, "mknod", "-m", "666", tools / "fuse", "c", 10, 229)
        shell(*enter, "mount", "--bind", tools / "fuse", "/dev/fuse")
        (folder / "fuse.conf").write_text("user_allow_other\n")
        shell(*enter, "mount", "--bind", folder / "fuse.conf", "/etc/fuse.conf")
        path = f"PATH={tools}:{Path(shutil.which('setpriv')).parent}:/usr/sbin:/sbin:/bin"
        yield folder, [*enter, "env", path, f"LD_LIBRARY_PATH={tools}"]
