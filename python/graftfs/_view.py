"""A view whose tensors are read in this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from ._ahead import groups_of, read_ahead
from ._command import Error, Target
from ._flags import as_json, flags_of, word_of
from ._frameworks import WRAPPERS, framework_named, shown_shape
from ._library import Handle, Stored, log_messages, progress_line
from ._progress import Bar
from ._ranks import Ranks
from ._slices import Slice
from ._task import Task
from ._thin_folder import ThinFolder

# The limits on tensors that were computed with another, and have not been asked for yet.
_SPARE_BYTES = 64 << 20
_SPARE_GROUPS = 16


def open(target: Target, framework: str = "pt", **options: Any) -> View:
    """Plans the target, to read its tensors in this process with no mount and no copy on disk.

    They are torch's, unless `framework` is "np" or "mlx". `store=True` keeps what is computed in
    the cache.
    """
    return View(target, framework, options)


class _GroupRead:
    """The tensors of one computation. Each is given out once, since its taker may write to it."""

    def __init__(self, handle: Handle, group: list[Stored]) -> None:
        self.unclaimed = {tensor.number: tensor.size for tensor in group}
        self.task = Task(lambda: dict(zip(group, handle.read(group))))


class View:
    """What `graftfs.open` returns. Any thread may use it, and so may a forked child."""

    # Threads share only dicts and attributes, each change to which is atomic. There is no lock,
    # since a fork or a Ctrl-C could leave one held.

    def __init__(self, target: Target, framework: str, options: Mapping[str, Any]) -> None:
        self._framework = framework_named(framework)
        self._wrap = WRAPPERS[self._framework]()
        flags = [flag for option in options.items() for flag in flags_of(*option)]
        if isinstance(target, Mapping):
            word, recipe, source = "-", as_json(target), target.get("from")
        else:
            word, recipe, source = word_of(target), None, target
        self._name = _folder_name(source)
        handle = _open_handle([word, *flags], recipe)
        self._open: Handle | None = handle
        self._tensors = {tensor.name: tensor for tensor in handle.tensors()}
        self._groups = groups_of(each for each in self._tensors.values() if each.is_computed)
        self._spares: dict[int, _GroupRead] = {}
        self._folders: dict[str, ThinFolder] = {}
        self._last_computed_bytes = 0

    def __enter__(self) -> View:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with contextlib.suppress(*[] if error is None else [Error]):
            self.close()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __reduce__(self) -> NoReturn:
        raise TypeError("a view cannot be pickled; send view.folder, and open that")

    def close(self) -> None:
        """Raises if a source has changed, since moved tensors show that. Tensors stay valid."""
        handle, self._open = self._open, None
        self._spares.clear()
        with contextlib.suppress(KeyError):
            self._folders.pop("thin").close()
        if handle is not None:
            self._last_computed_bytes = handle.computed_bytes()
            handle.check()
            del handle
            log_messages()

    def _handle(self) -> Handle:
        if (handle := self._open) is None:
            raise Error("the view is closed")
        return handle

    def _find(self, name: str) -> Stored:
        if name not in self._tensors:
            raise Error(f"the view has no tensor {name!r}")
        return self._tensors[name]

    @property
    def folder(self) -> Path:
        """The thin folder, with the config and the tokenizer. Closing the view removes it."""
        handle, folder = self._handle(), self._folders.get("thin")
        return (folder or self._folders.setdefault("thin", ThinFolder(handle, self._name))).path

    @property
    def computed_bytes(self) -> int:
        """How many bytes this process has computed for the view, repeats included."""
        handle = self._open
        return self._last_computed_bytes if handle is None else handle.computed_bytes()

    def keys(self) -> list[str]:
        """The names of the tensors, sorted."""
        return sorted(self._tensors)

    def get_tensor(self, name: str) -> Any:
        return self._show(self._find(name), self._read(self._find(name)))

    def get_slice(self, name: str) -> Slice:
        whole = functools.partial(self.get_tensor, name)
        return Slice(self._find(name), self._handle, whole, self._wrap)

    def items(
        self, names: Iterable[str] | None = None, *, group: Any = None
    ) -> Generator[tuple[str, Any], None, None]:
        """Every tensor, or those in `names`, computed ahead on every core.

        If each rank of a torch.distributed `group` makes this call, they share the work.
        """
        with (ranks := Ranks(group)):
            self._handle()
            tensors = list(self._tensors.values())
            if names is not None:
                tensors = sorted(set(map(self._find, [names] if isinstance(names, str) else names)))
        return self._items(read_ahead(self._handle, tensors, ranks))

    def _items(
        self, read: Generator[tuple[Stored, memoryview], None, None]
    ) -> Generator[tuple[str, Any], None, None]:
        with contextlib.closing(read):
            yield from itertools.starmap(lambda at, data: (at.name, self._show(at, data)), read)

    def _show(self, tensor: Stored, data: memoryview) -> Any:
        return self._wrap(tensor, data, shown_shape(tensor))

    def _read(self, tensor: Stored) -> memoryview:
        """Codes and their scales are computed once, though a loader asks for them one by one."""
        handle, group = self._handle(), self._groups.get(tensor.group, [])
        if len(group) < 2 or not tensor.is_computed:
            return handle.read([tensor])[0]
        read = self._spares.setdefault(tensor.group, _GroupRead(handle, group))
        if read.unclaimed.pop(tensor.number, None) is None:
            read = _GroupRead(handle, group)
            del read.unclaimed[tensor.number]
            self._spares[tensor.group] = read
        self._drop_spares()
        return read.task.result().pop(tensor)

    def _drop_spares(self) -> None:
        """Keeps the newest group that has any, and those before it that fit."""
        kept = size = 0
        for group, read in reversed(self._spares.copy().items()):
            sizes = read.unclaimed.copy().values()
            size += sum(sizes)
            if sizes and (kept == 0 or (kept < _SPARE_GROUPS and size <= _SPARE_BYTES)):
                kept += 1
            else:
                self._spares.pop(group, None)


def _open_handle(words: list[str], recipe: str | None) -> Handle:
    """Planning may download or hash for long, so the caller shows how far it has got."""
    bar = Bar()

    def meanwhile() -> None:
        log_messages()
        bar.draw(progress_line())

    # The task keeps no reference that would delay `close`.
    opened: list[Handle] = []
    try:
        Task(lambda: opened.append(Handle(words, recipe))).result(meanwhile)
    finally:
        bar.draw("")
    return opened.pop()


def _folder_name(source: Any) -> str:
    """That of the source, since loaders name a model and its remote code after its folder."""
    name = Path(os.fsdecode(source)).name if isinstance(source, (str, os.PathLike)) else ""
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).strip(".")[:100] or "model"
