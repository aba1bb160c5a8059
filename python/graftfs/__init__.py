"""Show a changed language model as real files, without copying it.

    with graftfs.mount({"from": "./base", "steps": [{"lora": "./adapter"}]}) as folder:
        model = AutoModelForCausalLM.from_pretrained(folder)

Or read it in this process, with no mount:

    model = graftfs.load(AutoModelForCausalLM, "./base", lora="./adapter")

A target is a recipe as a dict, the path of a recipe, or a model. Keywords are the command's flags,
so `cache_size="20G"` is `--cache-size 20G`. Warnings go to the logger "graftfs".
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._command import LOG, Command, Error, Target
from ._slices import Slice
from ._transformers import load
from ._view import View, open

__all__ = [
    "Error", "Slice", "Target", "View",
    "diff", "export", "load", "ls", "mount", "open", "plan", "verify", "warm",
]  # fmt: skip

# The command of `run`. It names the folder, and ends when its socket does, so the mount cannot
# outlive this process however that dies.
_HOLDER = ["/bin/sh", "-c", 'printf "%s\\0" "$0"; read -r _ <&1; exit 0', "{}"]


@contextlib.contextmanager
def mount(target: Target, **options: Any) -> Iterator[Path]:
    """Shows the target in a temporary folder for the length of a `with` block.

    A model that was loaded in the block stays usable after it. Where FUSE is not available, the
    folder is made of real files.
    """
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            command = Command("run", [target], options | {"linger": True}, ["--", *_HOLDER], theirs)
        said = b""
        try:
            while not said.endswith(b"\0"):
                if not (more := ours.recv(4096)):
                    raise command.failure()
                said += more
        except BaseException:
            command.stop()
            raise
        command.is_serving = True
        folder = Path(os.fsdecode(said[:-1]))
        owner, is_mounted = os.getpid(), os.path.ismount(folder)
        has_failed = False
        try:
            yield folder
        finally:
            # A forked child that leaves the block leaves the mount to its parent.
            if os.getpid() == owner:
                has_failed = is_mounted and _has_changed_under_reader(folder)
                # A forked worker may hold the socket too, so closing it would not be enough.
                ours.shutdown(socket.SHUT_WR)
                if is_mounted:
                    _wait_until_gone(folder, command)
                else:
                    has_failed = command.wait() != 0
        if has_failed:
            raise Error(
                "the view's files changed or went away during the block, so a model that was loaded"
                ' from them may be wrong; the logger "graftfs" has the cause'
            )


def _has_changed_under_reader(folder: Path) -> bool:
    try:
        status = json.loads((folder / ".graftfs" / "status.json").read_bytes())
    except OSError:
        return True  # graftfs has ended the mount.
    return bool(status["changed_under_readers"])


def _wait_until_gone(folder: Path, command: Command) -> None:
    # Another run of the same view may take the name at once, so the wait needs an end.
    deadline = time.monotonic() + 5
    while (
        os.path.lexists(folder) and command.process.poll() is None and time.monotonic() < deadline
    ):
        time.sleep(0.002)


def _report(
    name: str, targets: Sequence[Target], options: Mapping[str, Any], *words: str
) -> dict[str, Any]:
    command = Command(name, targets, {**options, "json": True}, words, subprocess.PIPE)
    assert command.process.stdout is not None
    try:
        with command.process.stdout as output:
            text = output.read()
        # 1 means that diff or verify found something, which the report tells.
        if command.wait() not in (0, 1):
            raise command.failure()
    finally:
        command.stop()
    report: dict[str, Any] = json.loads(text)
    return report


def plan(target: Target, **options: Any) -> dict[str, Any]:
    """What each step does, and what it costs."""
    return _report("plan", [target], options)


def ls(target: Target, pattern: str | None = None, **options: Any) -> dict[str, Any]:
    """The tensors, or those that match the pattern."""
    return _report("ls", [target], options, *([] if pattern is None else ["--", pattern]))


def diff(a: Target, b: Target, **options: Any) -> dict[str, Any]:
    """How two targets differ. Steps given as keywords apply to `b`."""
    return _report("diff", [a, b], options)


def verify(target: Target, **options: Any) -> dict[str, Any]:
    """Reads every byte, and reports faults of pins, values and the cache."""
    return _report("verify", [target], options)


def warm(target: Target, **options: Any) -> dict[str, Any]:
    """Fills the cache."""
    return _report("warm", [target], options)


def export(target: Target, folder: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Writes the files that a mount would show."""
    return _report("export", [target], options, "--", os.fspath(folder))


def _register_with_vllm() -> None:
    """vLLM calls this whenever it starts, so a release that the loader does not fit must go on."""
    try:
        from . import _vllm  # noqa: F401
    except ImportError as error:
        LOG.warning("this vLLM cannot have --load-format graftfs: %s", error)
