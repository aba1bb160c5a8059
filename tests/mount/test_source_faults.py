"""A source changes under a mount. Readers get its old bytes or an error."""

import errno
import mmap
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import needs
import pytest
from harness import graftfs, mounted, read_tree
from mounts import (
    MIB,
    Q4,
    bindfs,
    differing,
    exported,
    largest_shard,
    layered_model,
    server_of,
    shell,
    shows,
    view_status,
    wait_until,
)

STEPS = {"copied": ("--rename", "model.*=m.*"), "computed": Q4}
NO_HEALING = ("-o", "settle=600")


def rewrite(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(MIB)
        file.write(bytes(before.st_size - MIB))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rewrite_through_a_mapping(path):
    before = path.stat()
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[MIB:] = bytes(before.st_size - MIB)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rewrite_and_delete(path):
    rewrite(path)
    path.unlink()


def replace(path):
    path.with_name("new").write_bytes(bytes(path.stat().st_size))
    path.with_name("new").replace(path)


def truncate(path):
    os.truncate(path, 20 * MIB)


@pytest.fixture
def source(tmp_path):
    return layered_model(tmp_path / "model", layers=1, rows=8192) / "model.safetensors"


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    "change", [truncate, rewrite, rewrite_through_a_mapping, rewrite_and_delete]
)
def test_a_source_changed_in_place_is_an_error(source, mnt, tmp_path, change, steps):
    log = tmp_path / "log"
    with mounted(source.parent, mnt, *STEPS[steps], "--log-file", log, *NO_HEALING):
        shard = largest_shard(mnt)
        with open(shard, "rb", buffering=0) as file:
            change(source)
            with pytest.raises(OSError) as in_read:
                os.pread(file.fileno(), MIB, shard.stat().st_size - MIB)
        with pytest.raises(OSError) as in_open:
            shard.open()
        assert in_read.value.errno == in_open.value.errno == errno.EIO
        assert str(source) in view_status(mnt)["last_errors"][-1]["message"]
    assert str(source) in log.read_text()


@pytest.mark.parametrize("cover", ["mv {} {}.moved", "chmod 600 {}", "ln {} {}.link"])
@pytest.mark.parametrize("stays_mapped", [False, True])
def test_a_harmless_change_does_not_cover_a_write_through_a_mapping(
    source, mnt, cover, stays_mapped
):
    with mounted(source.parent, mnt, *STEPS["copied"], *NO_HEALING), open(source, "r+b") as file:
        before = source.stat()
        with mmap.mmap(file.fileno(), 0) as mapping:
            mapping[5 * MIB] ^= 1
            os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
            shell(*cover.replace("{}", str(source)).split())
            if not stays_mapped:
                mapping.close()
                file.close()
            with pytest.raises(OSError, match="Input/output"):
                largest_shard(mnt).read_bytes()


def test_a_write_through_a_mapping_after_the_folder_was_renamed(source, mnt, tmp_path):
    with mounted(source.parent, mnt, *STEPS["copied"], *NO_HEALING):
        rewrite_through_a_mapping(source.parent.rename(tmp_path / "moved") / source.name)
        with pytest.raises(OSError, match="Input/output"):
            largest_shard(mnt).read_bytes()


HARMLESS = [
    "chmod -R a+r model",
    "chown -R 0:0 model",
    "cp -al model snapshot && rm -r snapshot",
    "tar --atime-preserve -cf model.tar model",
    f"{sys.executable} -c \"import os; os.setxattr('model/model.safetensors', 'user.a', b'1')\"",
    "mv model/model.safetensors away && mv away model/model.safetensors",
]


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("command", HARMLESS, ids=["chmod", "chown", "cp", "tar", "xattr", "mv"])
def test_what_changes_no_byte_is_harmless(source, mnt, tmp_path, command, steps):
    if command.startswith("chown"):
        needs.require(needs.ROOT)
    expected = exported(source.parent, *STEPS[steps])
    with mounted(source.parent, mnt, *STEPS[steps], *NO_HEALING):
        shard = largest_shard(mnt)
        with open(shard, "rb") as held:
            shell("sh", "-c", command, cwd=tmp_path)
            assert bool(held.read() == expected[shard.name])
        assert differing(mnt, expected) == []
        assert view_status(mnt)["errors"] == 0


def test_on_a_file_system_of_other_hosts_too(source, mnt, tmp_path):
    expected, shared = exported(source.parent, *STEPS["copied"]), tmp_path / "shared"
    with bindfs(source.parent, shared), mounted(shared, mnt, *STEPS["copied"], *NO_HEALING):
        shell("chmod", "-R", "a+r", shared)
        assert differing(mnt, expected) == []
        # As from another host, of which this kernel hears nothing.
        rewrite(source)
        wait_until(lambda: not shows(mnt, expected))


def read_until_error(descriptor, offset, expected, writing):
    """Returns the errno, or None for wrong bytes. Only a writer excuses an error."""
    with open(descriptor) as file, mmap.mmap(-1, MIB) as buffer:
        try:
            # A read of several requests is cut short at the first that fails.
            while expected.startswith(buffer[: os.preadv(file.fileno(), [buffer], offset)]):
                pass
        except OSError as error:
            if not writing.is_set():
                raise
            return error.errno


def holds_lease(pid):
    locks = Path("/proc/locks").read_text().splitlines()
    return any({"LEASE", str(pid)} <= set(line.split()) for line in locks)


@pytest.mark.concurrent
@pytest.mark.parametrize("seed", range(5))
def test_a_writer_that_races_spliced_reads_is_never_seen(mnt, tmp_path, seed):
    model = layered_model(tmp_path / "model", layers=1, seed=seed)
    expected = exported(model, *STEPS["copied"])
    with ThreadPoolExecutor(7) as pool, mounted(model, mnt, *STEPS["copied"], "--cache-size", "0"):
        server, shard = server_of(mnt), largest_shard(mnt)
        old = expected[shard.name][2 * MIB : 3 * MIB]
        # Opened here, since a thread may start after the write, when `open` itself fails.
        opened = [os.open(shard, os.O_RDONLY | os.O_DIRECT) for _ in range(6)]
        writing = threading.Event()
        readers = [pool.submit(read_until_error, fd, 2 * MIB, old, writing) for fd in opened]
        wait_until(lambda: holds_lease(server))
        writing.set()
        # Far sooner than the kernel would break the lease.
        pool.submit(rewrite, model / "model.safetensors").result(timeout=20)
        assert [reader.result() for reader in readers] == [errno.EIO] * 6
        wait_until(lambda: not holds_lease(server))
        assert server_of(mnt) == server


def test_a_source_that_is_open_for_writing_serves_until_it_is_written(source, mnt):
    expected = exported(source.parent, *STEPS["copied"])
    with open(source, "r+b"), mounted(source.parent, mnt, *STEPS["copied"]):
        assert differing(mnt, expected) == []


@pytest.mark.parametrize("steps", [(), *STEPS.values()])
@pytest.mark.parametrize("change", [os.unlink, replace, lambda path: path.chmod(0o400)])
def test_a_source_deleted_or_replaced_serves_on(source, mnt, change, steps):
    expected = exported(source.parent, *steps)
    with mounted(source.parent, mnt, *steps):
        change(source)
        assert differing(mnt, expected) == []


def test_the_cache_of_a_rewritten_source_is_not_used(source, mnt):
    graftfs("warm", source.parent, *Q4)
    old = exported(source.parent, *Q4)
    rewrite(source)
    with mounted(source.parent, mnt, *Q4):
        assert differing(mnt, exported(source.parent, *Q4)) == []
        assert largest_shard(mnt).name in differing(mnt, old)


@pytest.mark.parametrize("noticed", [False, True], ids=["at once", "once the daemon has noticed"])
def test_a_reload_takes_up_the_rewritten_source(source, mnt, noticed):
    with mounted(source.parent, mnt, *Q4, *(NO_HEALING if noticed else ())):
        old = read_tree(mnt)
        rewrite(source)
        if noticed:
            wait_until(lambda: not shows(mnt, old))
        graftfs("reload", mnt)
        assert differing(mnt, exported(source.parent, *Q4)) == []
