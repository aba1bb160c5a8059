"""A temporary thin folder."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from ._command import LOG
from ._library import Handle


class ThinFolder:
    """It lasts until it is closed or Python ends. Only the process that made it removes it."""

    def __init__(self, handle: Handle, name: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="graftfs-"), name)
        self._owner = os.getpid()
        try:
            handle.write_thin_folder(self.path)
        except BaseException:
            self.remove()
            raise
        self._written = self._stamps()
        atexit.register(self.close)

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        files = {path: path.lstat() for path in self.path.rglob("*") if not path.is_dir()}
        return {path: (status.st_size, status.st_mtime_ns) for path, status in files.items()}

    def edited_files(self) -> list[Path]:
        """Those of its own that have been changed since."""
        now = self._stamps()
        return [path for path, stamp in self._written.items() if now.get(path, stamp) != stamp]

    def close(self) -> None:
        """Removes it, unless the user has saved something in it."""
        if os.getpid() == self._owner and self._stamps().items() - self._written.items():
            atexit.unregister(self.close)
            LOG.warning("%s is kept, since files have been saved or changed in it", self.path)
        else:
            self.remove()

    def remove(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._owner:
            shutil.rmtree(self.path.parent, ignore_errors=True)
