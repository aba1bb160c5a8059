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

# By id. A caller may keep only the folder's path, so garbage collection must not end a mount.
_unclosed: dict[int, Mount] = {}


def mount(target: Target, **options: Any) -> Mount:
    """Shows the target in a temporary folder, until `close()`, the end of a `with` block or exit.

    A model that was loaded from it stays usable after that. Where FUSE is not available, the folder
    is made of real files.
    """
    return Mount(target, options)


def _await_folder(ours: socket.socket, command: Command) -> str:
    said = b""
    try:
        while not said.endswith(b"\0"):
            if not (more := ours.recv(4096)):
                raise command.failure()
            said += more
    except BaseException:
        command.stop()
        raise
    return os.fsdecode(said[:-1])


class Mount(str):
    """What `graftfs.mount` returns. It is the folder's path as text, which every loader takes.

    `folder` has it as a Path, which is also what `with` gives.
    """

    folder: Path
    _socket: socket.socket
    _command: Command
    _owner: int
    _is_mounted: bool

    def __new__(cls, target: Target, options: Mapping[str, Any]) -> Mount:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                words = ["--", *_HOLDER]
                command = Command("run", [target], {**options, "linger": True}, words, theirs)
            self = super().__new__(cls, _await_folder(ours, command))
        except BaseException:
            ours.close()
            raise
        command.is_serving = True
        self.folder, self._socket, self._command = Path(str(self)), ours, command
        self._owner, self._is_mounted = os.getpid(), os.path.ismount(self)
        _unclosed[id(self)] = self
        return self

    def __enter__(self) -> Path:
        if id(self) not in _unclosed:
            raise Error("the mount is closed")
        return self.folder

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            self.close()
        except Error:
            if error is None:
                raise

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """transformers copies its arguments, and a worker may get them. Both want only the path."""
        return str, (str(self),)

    def __truediv__(self, name: str | os.PathLike[str]) -> Path:
        return self.folder / name

    def close(self) -> None:
        """Removes the folder. Raises if its files changed under a reader while it was there."""
        if _unclosed.pop(id(self), None) is None:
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
