"""What a test may need of the machine. For root, and under CI, nothing is ever left out."""

import os
from pathlib import Path

import pytest

ROOT = "root"
MOUNT = "a mount"
LLAMA_CPP = "llama.cpp and Ollama, which scripts/setup installs if it finds micromamba"
DEPS = Path(os.environ.get("GRAFTFS_DEPS", Path(__file__).resolve().parent.parent / ".deps"))
BUILT_WITHOUT_MOUNT = os.environ.get("GRAFTFS_MOUNT") == "OFF"
SANITIZED = "GRAFTFS_SANITIZED" in os.environ


def has(need):
    if need == MOUNT and BUILT_WITHOUT_MOUNT:
        return False
    if os.geteuid() == 0 or "CI" in os.environ:
        return True
    if need == LLAMA_CPP:
        return (DEPS / "llama.cpp").exists()
    return need == MOUNT and os.access("/dev/fuse", os.R_OK | os.W_OK)


def require(need):
    if not has(need):
        pytest.skip(f"needs {need}")
