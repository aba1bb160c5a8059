"""The bars of long work, as the program draws them on a terminal."""

from __future__ import annotations

import os
import shutil
import sys


def is_watched() -> bool:
    """Whether standard error is a terminal or a notebook, unless GRAFTFS_PROGRESS decides."""
    if wanted := os.environ.get("GRAFTFS_PROGRESS"):
        return wanted == "1"
    return sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)


class Bar:
    def __init__(self) -> None:
        self._shown = ""

    def draw(self, line: str) -> None:
        """An empty line removes the bar."""
        line = line.rstrip()[: shutil.get_terminal_size().columns - 1]
        if line != self._shown and is_watched():
            # The cursor stays at the start, so that a message takes the bar's place.
            print(line.ljust(len(self._shown)), end="\r", file=sys.stderr, flush=True)
            self._shown = line
