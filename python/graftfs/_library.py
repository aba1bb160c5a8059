"""The C interface of libgraftfs. ctypes releases the GIL for each call."""

from __future__ import annotations

import ctypes
import functools
import logging
import operator
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

from ._command import LOG, Error, program


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_uint64)),
        ("rank", c_size_t),
        ("size", c_uint64),
        ("group", c_size_t),
        ("is_computed", c_int),
    ]


class _Part(ctypes.Structure):
    _fields_ = [("tensor", c_size_t), ("offset", c_uint64), ("size", c_uint64), ("data", c_void_p)]


_SIGNATURES: dict[str, Sequence[Any]] = {
    "error": [c_char_p],
    "next_message": [c_char_p, POINTER(c_int)],
    "progress": [c_char_p],
    "open": [c_void_p, POINTER(c_char_p), c_size_t, c_char_p],
    "close": [None, c_void_p],
    "tensors": [POINTER(_Tensor), c_void_p, POINTER(c_size_t)],
    "digest": [c_char_p, c_void_p],
    "read": [c_int, c_void_p, POINTER(_Part), c_size_t],
    "free": [None, c_void_p],
    "check": [c_int, c_void_p],
    "write_thin_folder": [c_int, c_void_p, c_char_p],
    "computed_bytes": [c_uint64, c_void_p],
}
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING)

# A finalizer that calls the object's `release`. It runs no Python code, which would swallow a
# Ctrl-C, and needs no global, which may be gone at exit.
_RELEASE: Any = property(operator.attrgetter("release"))


class Stored(NamedTuple):
    """A tensor as the view's files would store it."""

    number: int
    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    group: int
    is_computed: bool


class _Memory(ctypes.Array):
    """What graftfs_read allocated. Only slices are handed on, so one type serves every size."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 50
    release: Callable[[], None]
    __del__ = _RELEASE


@functools.cache
def _load(program: str) -> ctypes.CDLL:
    """The program's own, as a build or a wheel places it, or else the system's."""
    found = shutil.which(program)
    folder = os.path.dirname(os.path.realpath(found or program))
    places = [f"{folder}/{each}/libgraftfs.so" for each in (".", "../libexec/graftfs") if found]
    try:
        library = ctypes.CDLL(next(filter(os.path.isfile, places), "libgraftfs.so.0"))
    except OSError as error:
        raise Error(f"cannot load libgraftfs, which comes with graftfs's wheel: {error}") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"graftfs_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def _library() -> ctypes.CDLL:
    return _load(program())


def log_messages(library: ctypes.CDLL | None = None) -> None:
    library, level = library or _library(), c_int()
    while (text := library.graftfs_next_message(level)) is not None:
        LOG.log(_LEVELS[level.value], "%s", text.decode(errors="replace"))


def progress_line() -> str:
    return str(_library().graftfs_progress().decode())


class Handle:
    """An open view.

    Each call holds a reference to it, and the last reference closes it. So a view is never closed
    under a call, and there is no lock that a fork or a Ctrl-C could leave held.
    """

    release: Callable[[], None] = staticmethod(lambda: None)
    __del__ = _RELEASE

    def __init__(self, words: Sequence[str], recipe: str | None) -> None:
        if any("\0" in word for word in words):
            raise Error("a path or a keyword holds a null character")
        self._library = _library()
        array = (c_char_p * len(words))(*map(os.fsencode, words))
        text = None if recipe is None else recipe.encode(errors="surrogateescape")
        self._view = self._library.graftfs_open(array, len(words), text)
        if self._view:
            self.release = functools.partial(self._library.graftfs_close, self._view)
        self._conclude(0 if self._view else -1)

    def _conclude(self, status: int) -> None:
        error = self._library.graftfs_error() if status else None
        log_messages(self._library)
        if error is not None:
            raise Error(error.decode(errors="replace"))

    def tensors(self) -> list[Stored]:
        count = c_size_t()
        table = self._library.graftfs_tensors(self._view, count)
        return [
            Stored(
                number,
                tensor.name.decode(errors="surrogateescape"),
                tensor.dtype.decode(),
                tuple(tensor.shape[: tensor.rank]),
                tensor.size,
                tensor.group,
                bool(tensor.is_computed),
            )
            for number, tensor in enumerate(table[: count.value])
        ]

    def digest(self) -> str:
        return str(self._library.graftfs_digest(self._view).decode())

    def computed_bytes(self) -> int:
        return int(self._library.graftfs_computed_bytes(self._view))

    def check(self) -> None:
        self._conclude(self._library.graftfs_check(self._view))

    def write_thin_folder(self, folder: os.PathLike[str]) -> None:
        self._conclude(self._library.graftfs_write_thin_folder(self._view, os.fsencode(folder)))

    def _fill(self, parts: Sequence[Any]) -> Iterable[_Part]:
        array = (_Part * len(parts))(*parts)
        self._conclude(self._library.graftfs_read(self._view, array, len(parts)))
        return array

    def _own(self, part: _Part) -> memoryview:
        memory = _Memory.from_address(part.data)
        memory.release = functools.partial(self._library.graftfs_free, part.data)
        return memoryview(memory).cast("B")[: part.size]

    def read(self, tensors: Sequence[Stored]) -> list[memoryview]:
        """Each tensor's bytes, in memory of its own."""
        parts = self._fill([(each.number, 0, each.size, None) for each in tensors if each.size])
        filled = map(self._own, parts)
        return [next(filled) if each.size else memoryview(bytearray()) for each in tensors]

    def read_runs(self, tensor: Stored, offsets: Sequence[int], size: int) -> memoryview:
        """Runs of one size, joined."""
        if len(offsets) == 1:
            [part] = self._fill([(tensor.number, offsets[0], size, None)])
            return self._own(part)
        joined = bytearray(len(offsets) * size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(joined))
        self._fill([(tensor.number, at, size, start + n * size) for n, at in enumerate(offsets)])
        return memoryview(joined)
