"""A file changes under a reader that has it by passthrough, shared pages or a link."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PRELOAD, graftfs, mount_status, mounted
from mounts import (
    Q4,
    QUICK,
    RENAME,
    bindfs,
    crash,
    differing,
    exported,
    largest_shard,
    layered_model,
    read_afresh,
    view_status,
    wait_until,
    without_server,
)

pytestmark = pytest.mark.concurrent

# Maps a shard and closes it, as safetensors does. It then runs each line that it is given.
READER = """
import ctypes, glob, os, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
path = max(sorted(glob.glob(sys.argv[1] + "/*.safetensors")), key=lambda p: os.lstat(p).st_size)
file, size = os.open(path, os.O_RDONLY), ctypes.c_size_t(os.stat(path).st_size)
start = ctypes.c_void_p(libc.mmap(None, size, 1, 2, file, ctypes.c_size_t(0)))
os.close(file)
def unmap():
    libc.munmap(start, size)
def scribble(path):
    times = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(times.st_size // 2)
        file.write(b"XX")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""
ROUTES = {"whole": (), "renamed": RENAME, "cached": Q4, "linked": ("--symlinks",)}


@pytest.fixture
def source(tmp_path):
    return layered_model(tmp_path / "source", layers=2, rows=512)


@pytest.fixture(params=ROUTES)
def route(request, source, cache):
    """The view's flags, and the file that its reader has."""
    if request.param != "cached":
        return ROUTES[request.param], min(source.glob("*.safetensors"))
    graftfs("warm", source, *Q4)
    return Q4, next(cache.glob("v1/*/shard"))


def start_reader(folder):
    environment = os.environ | {"LD_PRELOAD": str(PRELOAD)}
    command = [sys.executable, "-S", "-c", READER, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    reader = subprocess.Popen(command, env=environment, text=True, **pipes)
    assert reader.stdout.readline()
    return reader


def tell(reader, line):
    print(line, file=reader.stdin, flush=True)
    assert reader.stdout.readline()


def run_reader(source, flags, lines, status):
    words = ["--", sys.executable, "-S", "-c", READER, "{}"]
    return graftfs("run", source, *flags, *QUICK, *words, input=lines, status=status).stderr


def changes(mnt):
    return mount_status(mnt)["changed_under_readers"]


def test_run_fails_however_soon_its_command_ends(source, route):
    flags, behind = route
    said = run_reader(source, flags, f"scribble('{behind}'); os._exit(0)\n", status=2)
    assert "changed under a reader" in said


def test_run_stops_a_command_that_goes_on_but_not_while_it_writes(source, tmp_path):
    lines = f"""file = open('{min(source.glob("*.safetensors"))}', 'r+b', 0); file.write(b'XX')
import time; time.sleep(3); open('{tmp_path}/written', 'w'); file.close(); time.sleep(100)\n"""
    assert "stopping the command" in run_reader(source, RENAME, lines, status=2)
    assert (tmp_path / "written").exists()


@pytest.mark.parametrize("crashes", [False, True])
def test_a_mount_logs_and_counts_it(source, route, mnt, tmp_path, crashes):
    flags, behind = route
    with mounted(source, mnt, *flags, *QUICK, "--log-file", tmp_path / "log"):
        with start_reader(mnt) as reader:
            assert changes(mnt) == 0
            if crashes:
                with without_server(mnt):
                    tell(reader, f"scribble('{behind}')")
            else:
                tell(reader, f"scribble('{behind}')")
            assert changes(mnt) == 1
        crash(mnt)
        assert "graftfs_changed_under_readers_total 1" in (mnt / ".graftfs/metrics").read_text()
        assert "load the model again" in graftfs("status", mnt).stdout
    assert "changed under a reader" in (tmp_path / "log").read_text()


def test_a_mapping_that_a_child_has_inherited_counts(source, mnt):
    with mounted(source, mnt), start_reader(mnt) as reader:
        tell(reader, "os.fork() and os._exit(0)")
        reader.wait()
        assert changes(mnt) == 0
        tell(reader, f"scribble('{min(source.glob('*.safetensors'))}')")
        assert changes(mnt) == 1


@pytest.mark.parametrize("route", ["whole", "renamed", "cached"], indirect=True)
def test_a_reader_that_has_finished_is_not_concerned(source, route, mnt):
    flags, behind = route
    with mounted(source, mnt, *flags), start_reader(mnt) as reader:
        tell(reader, "unmap()")
        wait_until(lambda: view_status(mnt)["open_files"] == 0)
        assert changes(mnt) == 0
        tell(reader, f"scribble('{behind}')")
        assert changes(mnt) == 0


@pytest.mark.parametrize("route", ["whole", "renamed", "cached"], indirect=True)
def test_what_changes_no_byte_is_harmless(source, route):
    flags, behind = route
    folder = behind.parent
    lines = f"os.system('chmod 400 {behind}; ln {behind} {folder}/other; rm -r {folder}')\n"
    assert run_reader(source, flags, lines, status=0) == ""


def test_a_config_that_has_been_read_may_be_saved_again(source):
    script = f"cat {{}}/config.json; echo '[]' > {source}/config.json"
    assert graftfs("run", source, *RENAME, "--", "sh", "-c", script).stderr == ""


def test_a_cache_that_is_deleted_is_no_change_to_a_new_server_either(source, cache, mnt):
    graftfs("warm", source, *Q4)
    with mounted(source, mnt, *Q4), start_reader(mnt):
        shutil.rmtree(cache)
        crash(mnt)
        assert changes(mnt) == 0


def test_damaged_checksums_are_not_blamed_on_a_sound_shard(source, cache, mnt):
    graftfs("warm", source, *Q4)
    expected = exported(source, *Q4)
    shard = next(cache.glob("v1/*/shard"))
    with mounted(source, mnt, *Q4), start_reader(mnt), open(shard, "rb") as held:
        # The daemon may drop its name from the cache at any time.
        behind, sums = Path(f"/proc/self/fd/{held.fileno()}"), shard.with_name("sums")
        with open(sums, "r+b") as file:
            file.write(b"x" * sums.stat().st_size)
        behind.chmod(0o600)
        assert changes(mnt) == 0 and differing(mnt, expected) == []
        flip_keeping_the_time(behind, behind.stat().st_size // 2)
        assert changes(mnt) == 1


@pytest.mark.parametrize("fate", ["erased", "deleted"])
def test_a_write_is_noticed_when_the_checksums_are_gone(source, cache, mnt, fate):
    graftfs("warm", source, *Q4)
    shard = next(cache.glob("v1/*/shard"))
    sums = shard.with_name("sums")
    with mounted(source, mnt, *Q4), start_reader(mnt):
        with without_server(mnt):
            flip_keeping_the_time(shard, -1001)
            sums.unlink() if fate == "deleted" else sums.write_bytes(bytes(sums.stat().st_size))
        assert changes(mnt) == 1


def shard_without_checksums(source, cache):
    graftfs("warm", source, *Q4)
    shard = next(cache.glob("v1/*/shard"))
    shard.with_name("sums").unlink()
    return shard


@pytest.mark.parametrize("source_changes", [False, True])
def test_a_shard_without_checksums_is_compared_with_its_sources(source, cache, source_changes):
    shard = shard_without_checksums(source, cache)
    lines = f"scribble('{min(source.glob('*.safetensors'))}')\n" if source_changes else ""
    said = run_reader(source, Q4, f"{lines}os.chmod('{shard}', 0o400)\n", 2 * source_changes)
    assert ("or cannot be checked" in said) == source_changes


def test_run_fails_if_the_last_check_does_not_end(source, cache, tmp_path):
    with bindfs(source, tmp_path / "slow", "-o", "attr_timeout=0") as disk:
        shard = shard_without_checksums(tmp_path / "slow", cache)
        lines = f"""os.kill({disk}, {signal.SIGSTOP:d})
while any(") T" not in open(t).read() for t in glob.glob("/proc/{disk}/task/*/stat")): pass
os.chmod("{shard}", 0o400)\n"""
        assert "could not be checked in time" in run_reader(tmp_path / "slow", Q4, lines, status=2)


def test_links_never_lead_to_shards_of_two_saves(source, mnt, tmp_path):
    new = layered_model(tmp_path / "new", layers=2, rows=512, seed=7)
    first, second = sorted(path.name for path in source.glob("*.safetensors"))
    with mounted(source, mnt, "--symlinks", *QUICK):
        (new / first).rename(source / first)
        with pytest.raises(OSError) as raised:
            (mnt / first).read_bytes()
        assert raised.value.errno == errno.EIO
        (new / second).rename(source / second)
        wait_until(lambda: view_status(mnt)["generation"] > 1)
        assert (mnt / first).read_bytes() == (source / first).read_bytes()


def flip_keeping_the_time(path, offset):
    times = path.stat()
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset % times.st_size)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 0x40]), offset % times.st_size)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("offset", [20, -1001], ids=["header", "tensor"])
@pytest.mark.parametrize("steps", [Q4, RENAME], ids=["computed", "copy"])
@pytest.mark.parametrize("way", [(), ("-o", "nopassthrough"), ("--no-mount",)])
def test_a_finished_shard_that_was_written_is_never_served(
    source, cache, tmp_path, way, steps, offset
):
    graftfs("warm", source, *steps, "--copies")
    flip_keeping_the_time(next(cache.glob("v1/*/shard")), offset)
    for out in (tmp_path / "first", tmp_path / "second"):
        graftfs("run", source, *steps, *way, "--", "cp", "-r", "{}", out)
        assert differing(out, exported(source, *steps)) == []
    graftfs("verify", source, *steps)


def test_the_daemon_checks_what_it_reads_even_if_no_time_has_changed(source, cache, mnt):
    graftfs("warm", source, *Q4)
    shard = next(cache.glob("v1/*/shard"))
    flip_keeping_the_time(shard, -1001)
    Path(shard.parent, "stamp").write_text(str(shard.stat().st_ctime_ns))
    with mounted(source, mnt, *Q4, "-o", "nopassthrough"):
        assert differing(mnt, exported(source, *Q4)) == []


def test_a_cache_that_was_copied_is_checked_once_and_then_shared_again(
    source, cache, mnt, tmp_path
):
    graftfs("warm", source, *Q4)
    subprocess.run(["cp", "-a", cache, tmp_path / "copy"], check=True)
    for is_checked in (False, True):
        with mounted(source, mnt, *Q4, "--cache", tmp_path / "copy"), start_reader(mnt):
            status = view_status(mnt)
            assert (
                status["passthrough_opens"] + status["shared_pages"]["mapped_bytes"] > 0
            ) or not is_checked
            assert differing(mnt, exported(source, *Q4)) == []
            assert view_status(mnt)["bytes_computed"] == 0


def test_a_second_open_does_not_join_a_passthrough_of_other_bytes(source, cache, mnt):
    graftfs("warm", source, *Q4)
    right = max(exported(source, *Q4).values(), key=len)
    with mounted(source, mnt, *Q4), open(largest_shard(mnt)):
        flip_keeping_the_time(next(cache.glob("v1/*/shard")), -1001)
        try:
            with open(largest_shard(mnt)) as file:
                assert bool(read_afresh(file.fileno()) == right)
        except OSError as error:
            assert error.errno == errno.EIO and mount_status(mnt)["passthrough"]["enabled"]
