"""A source changes under a mount. Readers get its old bytes or an error."""

import errno
import os

import pytest
from harness import graftfs, mounted
from mounts import MIB, Q4, differing, exported, largest_shard, layered_model, view_status

STEPS = {"copied": ("--rename", "model.*=m.*"), "computed": Q4}


def rewrite(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(MIB)
        file.write(bytes(before.st_size - MIB))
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
@pytest.mark.parametrize("change", [truncate, rewrite, rewrite_and_delete])
def test_a_source_changed_in_place_is_an_error(source, mnt, tmp_path, change, steps):
    log = tmp_path / "log"
    with mounted(source.parent, mnt, *STEPS[steps], "--log-file", log):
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


def test_a_reload_takes_up_the_rewritten_source(source, mnt):
    with mounted(source.parent, mnt, *Q4, "-o", "settle=1"):
        largest_shard(mnt).read_bytes()
        rewrite(source)
        graftfs("reload", mnt)
        assert differing(mnt, exported(source.parent, *Q4)) == []
