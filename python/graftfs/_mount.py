"""A view in a temporary folder."""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._command import Command, Error, Target

# The command of `run`. It names the folder, and ends when its socket does, so the mount cannot
# outlive this process however that dies.
_HOLDER = ["/bin/sh", "-c", 'printf "%s\\0" "$0"; read -r _ <&1; exit 0', "{}"]

# A caller may keep only the folder's path, so garbage collection must not end a mount.
_unclosed: set[Mount] = set()


def mount(target: Target, **options: Any) -> Mount:
    """Shows the target in a temporary folder, until `close()`, the end of a `with` block or exit.

    A model that was loaded from it stays usable after that. Where FUSE is not available, the folder
    is made of real files.
    """
    return Mount(target, options)


class Mount:
    """What `graftfs.mount` returns. It serves as the path of its `folder`, which `with` gives."""

    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                words = ["--", *_HOLDER]
                self._command = Command("run", [target], {**options, "linger": True}, words, theirs)
            self.folder = self._await_folder()
        except BaseException:
            self._socket.close()
            raise
        self._command.is_serving = True
        self._owner, self._is_mounted = os.getpid(), os.path.ismount(self.folder)
        _unclosed.add(self)

    def _await_folder(self) -> Path:
        said = b""
        try:
            while not said.endswith(b"\0"):
                if not (more := self._socket.recv(4096)):
                    raise self._command.failure()
                said += more
        except BaseException:
            self._command.stop()
            raise
        return Path(os.fsdecode(said[:-1]))

    def __enter__(self) -> Path:
        if self not in _unclosed:
            raise Error("the mount is closed")
        return self.folder

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Error:
            if error is None:
                raise

    def __fspath__(self) -> str:
        return str(self.folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<graftfs.Mount {self.folder}{'' if self in _unclosed else ', closed'}>"

    def __reduce__(self) -> tuple[type[Path], tuple[str]]:
        """transformers copies its arguments, and a worker may get them. Both want only the path."""
        return Path, (str(self),)

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.folder / name

    def close(self) -> None:
        """Removes the folder. Raises if its files changed under a reader while it was there."""
        try:
            _unclosed.remove(self)
        except KeyError:
            return
        with self._socket:
            # A forked child leaves the mount to its parent.
            if os.getpid() != self._owner:
                return
            has_failed = self._is_mounted and self._has_changed_under_reader()
            # A forked worker may hold the socket too, so closing it would not be enough.
            self._socket.shutdown(socket.SHUT_WR)
            if self._is_mounted:
                self._wait_until_gone()
            else:
                has_failed = self._command.wait() != 0
        if has_failed:
            raise Error(
                "the view's files changed or went away while it was mounted, so a model that was"
                ' loaded from them may be wrong; the logger "graftfs" has the cause'
            )

    def _has_changed_under_reader(self) -> bool:
        try:
            status = json.loads((self.folder / ".graftfs" / "status.json").read_bytes())
        except OSError:
            return True  # graftfs has ended the mount.
        return bool(status["changed_under_readers"])

    def _wait_until_gone(self) -> None:
        # Another run of the same view may take the name at once, so the wait needs an end.
        deadline = time.monotonic() + 5
        while (
            os.path.lexists(self.folder)
            and self._command.process.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.002)
