"""A program built with -DGRAFTFS_MOUNT=OFF. scripts/test-without-mount runs these."""

import needs
import numpy as np
import pytest
from harness import PROGRAM, write_model
from mounts import shell

pytestmark = pytest.mark.skipif(not needs.BUILT_WITHOUT_MOUNT, reason="needs -DGRAFTFS_MOUNT=OFF")


def test_it_does_not_link_libfuse():
    libraries = shell("ldd", PROGRAM).stdout
    assert "libc.so" in libraries and "libfuse3.so" not in libraries


@pytest.mark.parametrize("words", ["mount a b", "unmount a", "status a", "reload a"])
def test_the_mount_commands_say_why_and_point_to_export(words):
    message = shell(PROGRAM, *words.split(), status=2).stderr
    assert "without FUSE" in message and "export" in message


def test_run_goes_on_with_real_files(tmp_path):
    model = write_model(tmp_path / "model", {"w": np.ones(4, np.float32)})
    done = shell(
        PROGRAM, "run", model, "--", "cmp", "{}/model.safetensors", model / "model.safetensors"
    )
    assert "built without FUSE" in done.stderr
