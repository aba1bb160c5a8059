"""The tutorial, as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import needs
from harness import PROGRAM, ROOT, TIMEOUT, watchdog

# A file's block follows the words "as `NAME`:", and one of text shows parts of the last output.
BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


def test_each_command_prints_what_the_tutorial_says(smollm, smollm_base, tmp_path):
    needs.require(needs.MOUNT)
    script = "set -e; trap 'graftfs unmount --force mnt 2>/dev/null || true' EXIT\n"
    expected = []
    for name, kind, text in BLOCK.findall((ROOT / "docs" / "tutorial.md").read_text()):
        if name:
            (tmp_path / name).write_text(text)
        elif kind == "sh":
            script += f"{text}echo END OF BLOCK\n"
            expected.append([])
        else:
            expected[-1] = [line for line in text.splitlines() if line != "..."]
    path = f"{PROGRAM.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    with watchdog(tmp_path / "mnt"):
        done = subprocess.run(
            ["bash", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path},
            capture_output=True, text=True, timeout=2 * TIMEOUT,
        )  # fmt: skip
    assert done.returncode == 0 and "graftfs: warning" not in done.stderr, done.stderr
    *outputs, _ = done.stdout.split("END OF BLOCK\n")
    assert sum(map(len, expected)) > 8
    for lines, output in zip(expected, outputs, strict=True):
        for line in lines:
            assert " ".join(line.split()) in " ".join(output.split()), output
