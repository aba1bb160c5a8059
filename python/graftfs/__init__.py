"""Show a changed language model as real files, without copying it.

    with graftfs.mount({"from": "./base", "steps": [{"lora": "./adapter"}]}) as folder:
        model = AutoModelForCausalLM.from_pretrained(folder)

Or read it in this process, with no mount:

    model = graftfs.load(AutoModelForCausalLM, "./base", lora="./adapter")

A target is a recipe as a dict, the path of a recipe, or a model. Keywords are the command's flags,
so `cache_size="20G"` is `--cache-size 20G`. Warnings go to the logger "graftfs".
"""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from ._command import LOG, Command, Error, Target
from ._mount import Mount, mount
from ._slices import Slice
from ._transformers import load
from ._view import View, open

__all__ = [
    "Error", "Mount", "Slice", "Target", "View",
    "diff", "export", "load", "ls", "mount", "open", "plan", "verify", "warm",
]  # fmt: skip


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
