"""Two files are never taken for one, however alike their headers, inode numbers and times."""

import contextlib
import os
import shutil

import numpy as np
import pytest
from harness import graftfs, mounted, report, write_recipe
from mounts import (
    MIB,
    Q4,
    bindfs,
    differing,
    disk,
    exported,
    layered_model,
    shell,
    view_status,
    wait_until,
)

IMAGE_TOOLS = {
    "squashfs": "mksquashfs {folder} {image} -all-time 1000 -mkfs-time 1000 -noD -quiet",
    "erofs": "mkfs.erofs -T 1000 {image} {folder}",
    "ext4": "env E2FSPROGS_FAKE_TIME=1000 mkfs.ext4 -q -d {folder} {image} 16M",
}


@pytest.fixture
def twins(tmp_path):
    """Two models that differ in a few values, far from either end."""
    first = layered_model(tmp_path / "first", layers=1, rows=512)
    second = shutil.copytree(first, tmp_path / "second")
    data = np.memmap(second / "model.safetensors", np.uint8, "r+")
    data[MIB + 1 : MIB + 9] ^= 0x04
    del data
    for path in (*first.iterdir(), *second.iterdir()):
        os.utime(path, (1000, 1000))
    return first, second


def image_of(folder, kind):
    image = folder.with_suffix(".img")
    shell(*(word.format(folder=folder, image=image) for word in IMAGE_TOOLS[kind].split()))
    if kind == "ext4":
        shell("debugfs", "-w", "-R", "set_inode_field model.safetensors ctime @1000", image)
    return image


def status_of(folder):
    found = (folder / "model.safetensors").stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def assert_each_gets_its_own_bytes(twins, mnt, shown):
    """`shown` is a context that shows a twin in some folder. Returns the status of each there."""
    statuses = []
    for twin in twins:
        with shown(twin) as folder:
            graftfs("warm", folder, *Q4)
            with mounted(folder, mnt, *Q4):
                assert differing(mnt, exported(twin, *Q4)) == []
                assert view_status(mnt)["bytes_computed"] == 0
            statuses.append(status_of(folder))
    assert exported(twins[0], *Q4) != exported(twins[1], *Q4)
    return statuses


@pytest.mark.parametrize("kind", IMAGE_TOOLS)
@pytest.mark.parametrize("under_overlayfs", [False, True])
def test_images_mounted_in_turn_at_one_path(twins, mnt, tmp_path, kind, under_overlayfs):
    (tmp_path / "empty").mkdir()
    layers = "-t", "overlay", "-o", f"lowerdir={tmp_path}/image:{tmp_path}/empty", "overlay"

    @contextlib.contextmanager
    def shown(twin):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(
                disk(tmp_path / "image", "-o", "loop,ro", image_of(twin, kind))
            )
            yield (
                stack.enter_context(disk(tmp_path / "top", *layers)) if under_overlayfs else folder
            )

    first, second = assert_each_gets_its_own_bytes(twins, mnt, shown)
    assert first == second


@pytest.mark.parametrize("kind", IMAGE_TOOLS)
def test_diff_tells_two_images_apart(twins, tmp_path, kind):
    with (
        disk(tmp_path / "a", "-o", "loop,ro", image_of(twins[0], kind)) as first,
        disk(tmp_path / "b", "-o", "loop,ro", image_of(twins[1], kind)) as second,
    ):
        assert status_of(first) == status_of(second)
        assert "up_proj" in graftfs("diff", first, second, status=1).stdout
        graftfs("diff", first, twins[0])


def test_a_remembered_hash_does_not_vouch_for_another_image(twins, tmp_path):
    (tmp_path / "pins").write_text(shell("sha256sum", "model.safetensors", cwd=twins[0]).stdout)
    source = {"path": tmp_path / "image", "pins": "pins"}
    recipe = write_recipe(tmp_path / "r.json", {"from": source, "steps": [{"quantize": "mlx-q4"}]})
    images = [image_of(twin, "squashfs") for twin in twins]
    for image, status, was_cached in [(0, 0, False), (1, 2, None), (0, 0, True)]:
        with disk(tmp_path / "image", "-o", "loop,ro", images[image]):
            done = graftfs("warm", recipe, status=status)
            assert ("SHA-256" in done.stderr) == (status == 2)
            assert ("1 was there" in done.stdout) == bool(was_cached)


def test_warm_says_when_its_work_will_not_outlast_a_mount(twins, tmp_path):
    with disk(tmp_path / "image", "-o", "loop,ro", image_of(twins[0], "squashfs")) as folder:
        assert "pin the source" in graftfs("warm", folder, *Q4).stderr
    assert graftfs("warm", twins[0], *Q4).stderr == ""


def test_two_graftfs_mounts_as_sources(twins, mnt, tmp_path):
    assert_each_gets_its_own_bytes(twins, mnt, lambda twin: mounted(twin, tmp_path / "lower"))
    with mounted(twins[0], tmp_path / "a") as first, mounted(twins[1], tmp_path / "b") as second:
        graftfs("diff", first, second, status=1)


def test_two_fuse_mounts_in_turn(twins, mnt, tmp_path):
    @contextlib.contextmanager
    def shown(twin):
        with bindfs(twin, tmp_path / "fuse"):
            yield tmp_path / "fuse"

    assert_each_gets_its_own_bytes(twins, mnt, shown)


def test_a_disk_keeps_its_cache_wherever_it_is_mounted(twins, tmp_path):
    """As a shared disk does, which each host mounts under another device number."""
    shell("mkfs.ext4", "-q", tmp_path / "disk.img", "16M")
    with disk(tmp_path / "here", "-o", "loop", tmp_path / "disk.img") as folder:
        shutil.copytree(twins[0], folder / "model")
        graftfs("warm", folder / "model", *Q4)
    wait_until(lambda: shell("losetup", "--associated", tmp_path / "disk.img").stdout == "")
    with disk(tmp_path / "there", "-o", "loop,ro", tmp_path / "disk.img") as folder:
        assert [file["was_cached"] for file in report("warm", folder / "model", *Q4)["files"]] == [
            True
        ]


def test_inode_numbers_follow_path_and_content(twins, mnt):
    def numbers(model):
        with mounted(model, mnt):
            listed = {entry.name: entry.inode() for entry in os.scandir(mnt)}
            assert listed == {name: (mnt / name).stat().st_ino for name in listed}
            return listed

    first, second = map(numbers, twins)
    assert numbers(twins[0]) == first
    assert len({*first.values()}) == 2 and first["model.safetensors"] != second["model.safetensors"]
