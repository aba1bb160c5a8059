"""One run of the graftfs program."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, Union

from ._flags import as_json, flags_of, word_of
from ._progress import Bar

Target = Union[Mapping[str, Any], str, "os.PathLike[str]"]

LOG = logging.getLogger("graftfs")
_LINE_END = re.compile(rb"(?<=[\r\n])")
_LOG_LINE = re.compile(r"(?:graftfs: (debug|info|warning|error): )?(.*)")


class Error(Exception):
    """graftfs refused the input, or failed."""

    __module__ = "graftfs"


@functools.cache
def _installed_program() -> str:
    """The one that came with this package, since a notebook's PATH often lacks its folder."""
    # `pip install --target` puts it here, and records another place.
    places = [str(Path(__file__).parent.parent / "bin" / "graftfs")]
    with contextlib.suppress(metadata.PackageNotFoundError):
        files = metadata.files("graftfs") or []
        places += [str(file.locate()) for file in files if file.parts[-2:] == ("bin", "graftfs")]
    return next(filter(os.path.isfile, places), "graftfs")


def program() -> str:
    return os.environ.get("GRAFTFS_PROGRAM") or _installed_program()


class Command:
    def __init__(
        self,
        name: str,
        targets: Sequence[Target],
        options: Mapping[str, Any],
        last_words: Sequence[str],
        output: Any,
    ) -> None:
        words = [program(), name]
        recipes = []
        with contextlib.ExitStack() as files:
            for target in targets:
                if isinstance(target, Mapping):
                    file = files.enter_context(tempfile.TemporaryFile(buffering=0))
                    file.write(as_json(target).encode())
                    file.seek(0)
                    recipes.append(file.fileno())
                    words.append(f"/dev/fd/{file.fileno()}")
                else:
                    words.append(word_of(target))
            for option in options.items():
                words += flags_of(*option)
            # In a session of its own, a Ctrl-C that Python catches does not end the mount.
            self.process = subprocess.Popen(
                [*words, *last_words],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.PIPE,
                pass_fds=recipes,
                start_new_session=True,
                env=os.environ | {"GRAFTFS_PROGRESS": "1"},
            )
        # From then on an error belongs to a read, and no exception of ours can tell of it.
        self.is_serving = False
        self._error: str | None = None
        self._listener = threading.Thread(target=self._listen, name="graftfs", daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self.process.stderr is not None
        bar, rest = Bar(), b""
        with self.process.stderr as pipe:
            while more := os.read(pipe.fileno(), 1 << 16):
                *lines, rest = _LINE_END.split(rest + more)
                for line in (each.decode(errors="replace") for each in lines):
                    # A bar ends with a carriage return, and a message takes its place.
                    bar.draw(line if line.endswith("\r") else "")
                    if line.endswith("\n"):
                        self._log(line)
        bar.draw("")
        self.process.wait()

    def _log(self, line: str) -> None:
        parts = _LOG_LINE.match(line)
        assert parts is not None
        level, message = parts[1] or "error", parts[2]
        if level == "error" and not self.is_serving:
            self._error = message
        else:
            LOG.log(getattr(logging, level.upper()), "%s", message)

    def wait(self) -> int:
        self._listener.join()
        return self.process.wait()

    def stop(self) -> None:
        """Ends it, if it still runs, in a way that lets it tidy up."""
        self.process.terminate()
        self.wait()

    def failure(self) -> Error:
        status = self.wait()
        return Error(self._error or f"graftfs ended with status {status}")
