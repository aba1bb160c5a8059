"""Shards that only move bytes, made into files that the kernel can pass through."""

import os
import shutil

import pytest
from harness import graftfs, mount_status, mounted, report
from mounts import MIB, differing, disk, exported, largest_shard, shell, view_status

RENAME = ("--rename", "model.*=renamed.*")


def used_bytes(folder):
    os.sync()
    facts = os.statvfs(folder)
    return (facts.f_blocks - facts.f_bfree) * facts.f_frsize


def assert_passed_through(mnt):
    if mount_status(mnt)["passthrough"]["enabled"]:
        assert view_status(mnt)["bytes_served"] < MIB


@pytest.fixture
def xfs(model, tmp_path):
    """The model, on a file system that can share blocks."""
    shell("truncate", "--size", "320M", tmp_path / "image")
    shell("mkfs.xfs", "-m", "reflink=1", tmp_path / "image")
    with disk(tmp_path / "xfs", "-o", "loop", tmp_path / "image") as folder:
        shutil.copytree(model, folder / "model")
        yield folder
    (tmp_path / "image").unlink()


def test_ranges_are_cloned_at_almost_no_disk(xfs, model, mnt):
    expected, before = exported(model, *RENAME), used_bytes(xfs)
    with mounted(xfs / "model", mnt, *RENAME, "--cache", xfs / "cache"):
        assert differing(mnt, expected) == []
        assert_passed_through(mnt)
    graftfs("export", xfs / "model", xfs / "out", *RENAME)
    assert differing(xfs / "out", expected) == []
    assert used_bytes(xfs) - before < 2 * MIB


def test_a_clone_of_a_changed_source_is_not_used(xfs, mnt):
    flags = (*RENAME, "--cache", xfs / "cache")
    graftfs("warm", xfs / "model", *flags, "--copies")
    with open(largest_shard(xfs / "model"), "r+b") as file:
        file.seek(MIB)
        file.write(b"changed")
    with mounted(xfs / "model", mnt, *flags):
        assert differing(mnt, exported(xfs / "model", *RENAME)) == []


def test_warm_copies_trades_disk_for_passthrough(model, mnt):
    assert report("warm", model, *RENAME)["files"] == []
    assert report("warm", model, *RENAME, "--copies")["bytes"] > 32 * MIB
    with mounted(model, mnt, *RENAME):
        assert differing(mnt, exported(model, *RENAME)) == []
        assert_passed_through(mnt)
