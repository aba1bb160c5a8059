"""A program built with -DGRAFTFS_MOUNT=OFF. scripts/test-without-mount runs these."""

import needs
import pytest
from harness import PROGRAM
from mounts import shell

pytestmark = pytest.mark.skipif(not needs.BUILT_WITHOUT_MOUNT, reason="needs -DGRAFTFS_MOUNT=OFF")


def test_it_does_not_link_libfuse():
    libraries = shell("ldd", PROGRAM).stdout
    assert "libc.so" in libraries and "libfuse3.so" not in libraries


@pytest.mark.parametrize(
    "words", ["mount a b", "run a -- true", "unmount a", "status a", "reload a"]
)
def test_the_mount_commands_say_why_and_point_to_export(words):
    message = shell(PROGRAM, *words.split(), status=2).stderr
    assert "without FUSE" in message and "export" in message
