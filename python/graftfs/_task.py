"""A call on a helper thread, for which a caller can wait and still take a Ctrl-C."""

from __future__ import annotations

import _thread
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Result = TypeVar("_Result")


class Task(Generic[_Result]):
    """Any thread may start it or wait for it, and the call is made once.

    Only helper threads take the lock, and signals never interrupt them. Each process has a lock of
    its own, so a forked child makes the call again if its parent had not finished.
    """

    def __init__(self, call: Callable[[], _Result]) -> None:
        self._call = call
        self._locks: dict[int, threading.Lock] = {}
        self._results: list[_Result] = []
        self._error: BaseException | None = None

    def _is_done(self) -> bool:
        return bool(self._results) or self._error is not None

    def _run(self, ended: threading.Lock) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            try:
                if not self._is_done():
                    self._results.append(self._call())
            except BaseException as error:
                self._error = error
        ended.release()

    def start(self) -> threading.Lock:
        """Returns a lock that is held until the call has ended."""
        ended = threading.Lock()
        ended.acquire()
        # A Ctrl-C can break Thread.start halfway. An exit does not wait for this kind of thread.
        _thread.start_new_thread(self._run, (ended,))
        return ended

    def result(self, meanwhile: Callable[[], None] = lambda: None) -> _Result:
        if not self._is_done():
            ended = self.start()
            while not ended.acquire(timeout=0.1):
                meanwhile()
        if self._error is not None:
            raise self._error
        return self._results[0]
