"""Where the kernel will not mount, `run` gives the same files and `mount` says what to do."""

import os

import pytest
from harness import PROGRAM, SMOLLM, graftfs, published_model
from mounts import POD, Q4, as_user, disk, layered_model, shared_host, shell

SUMS = ["--", "sh", "-c", "cd {} && find -L . -type f | sort | xargs sha256sum"]
USER = as_user(65534)
PLACES = {
    "no device": (
        "mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3",
        USER,
        "--device /dev/fuse",
    ),
    "closed device": ("chmod 600 /dev/fuse", USER, "chmod 666 /dev/fuse"),
    "no helper": ("mount --bind /dev/null /usr/bin/fusermount3", USER, "fuse3 package"),
    "no capability": ("true", POD, "--cap-add SYS_ADMIN"),
}


@pytest.mark.parametrize("place", PLACES)
def test_run_goes_on_and_mount_advises(place):
    change, user, advice = PLACES[place]
    with shared_host() as (folder, enter):
        model = layered_model(folder / "model", layers=2, rows=256)
        (folder / "home").mkdir()
        (folder / "home").chmod(0o777)
        flags = [*Q4, "--cache", folder / "home" / "cache"]
        shell(*enter, "sh", "-c", change)
        done = shell(*enter, *user, "graftfs", "run", model, *flags, *SUMS)
        assert done.stdout == graftfs("run", model, *Q4, *SUMS).stdout != ""
        [line] = done.stderr.splitlines()
        assert "cannot mount" in line
        said = shell(*enter, *user, "graftfs", "mount", model, folder / "home", *Q4,
                     "--cache-size=0", status=2).stderr  # fmt: skip
        assert advice in said and (
            "container" not in said or place in ("no device", "no capability")
        )


def test_a_gguf_of_copied_and_computed_tensors():
    target = [published_model(SMOLLM), "--layers", "0-1", "--quantize", "gguf-bf16"]
    mounted = graftfs("run", *target, *SUMS).stdout
    assert "model.gguf" in mounted
    for _ in range(2):
        assert graftfs("run", "--no-mount", *target, *SUMS).stdout == mounted


@pytest.mark.parametrize("flags", [(), ("--lazy",), ("--cache-size", "0"), Q4])
def test_from_the_hub(hub, model, flags):
    expected = graftfs("run", model, *(Q4 if flags == Q4 else ()), *SUMS).stdout
    assert graftfs("run", "--no-mount", "org/model", *flags, *SUMS).stdout == expected


def test_copies_are_clones_where_the_disk_can_share_blocks(tmp_path):
    image = tmp_path / "xfs.img"
    image.touch()
    os.truncate(image, 320 << 20)
    shell("mkfs.xfs", "-q", image)
    with disk(tmp_path / "xfs", "-o", "loop", image) as xfs:
        target = [layered_model(xfs / "model"), "--rename", "model.*=*", "--cache", xfs / "cache"]
        os.sync()
        free = os.statvfs(xfs).f_bfree
        found = graftfs("run", "--no-mount", *target, *SUMS).stdout
        assert found == graftfs("run", *target[:3], *SUMS).stdout
        assert list((xfs / "cache").rglob("shard"))
        assert (free - os.statvfs(xfs).f_bfree) * 4096 < 4 << 20


@pytest.mark.root
@pytest.mark.parametrize(
    "limit", ["echo 1048576 > /proc/sys/kernel/shmmax", "echo 0 > /proc/sys/kernel/shmmni"]
)
def test_run_goes_on_without_shared_memory(source, mnt, limit):
    limited = ["unshare", "--ipc", "sh", "-c", f'{limit} && exec "$@"', "sh", PROGRAM]
    done = shell(*limited, "run", source, *SUMS)
    assert done.stdout == graftfs("run", source, *SUMS).stdout and "shared memory" in done.stderr
    assert "kernel.shmmax" in shell(*limited, "mount", source, mnt, status=2).stderr
