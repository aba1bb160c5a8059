"""Reading all of a view in batches, ahead of the loader, alone or with other ranks."""

from __future__ import annotations

import collections
import functools
import hashlib
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

from ._command import LOG, Error
from ._library import Handle, Stored
from ._ranks import Ranks, Verdict
from ._task import Task

_BATCH_BYTES = 32 << 20
_BATCH_TENSORS = 1024
_BATCHES_AHEAD = 3
# With what the library holds, this stays under 256 MiB.
_AHEAD_BYTES = 128 << 20


class _Batch(NamedTuple):
    tensors: list[Stored]
    size: int
    # The rank that computes it, or None if its tensors are only moved.
    owner: int | None


def groups_of(tensors: Iterable[Stored]) -> dict[int, list[Stored]]:
    groups: dict[int, list[Stored]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.group, []).append(tensor)
    return groups


def _batches(tensors: Sequence[Stored], ranks: int) -> list[_Batch]:
    """Whole groups, in order. A computed batch goes to the rank that has least so far."""
    limit = _BATCH_BYTES
    if ranks > 1:
        limit = min(limit, sum(each.size for each in tensors if each.is_computed) // (4 * ranks))
    runs: list[list[Stored]] = []
    room, was_computed = 0, False
    for group in groups_of(tensors).values():
        size, is_computed = sum(each.size for each in group), group[0].is_computed
        fits = runs and size <= room and len(runs[-1]) < _BATCH_TENSORS
        if not fits or (ranks > 1 and is_computed != was_computed):
            runs.append([])
            room, was_computed = limit if is_computed else _BATCH_BYTES, is_computed
        runs[-1] += group
        room -= size
    batches, shares = [], [0] * ranks
    for run in runs:
        size = sum(each.size for each in run)
        owner = shares.index(min(shares)) if run[0].is_computed else None
        if owner is not None:
            shares[owner] += size
        batches.append(_Batch(run, size, owner))
    return batches


class _Window:
    """The batches that this process reads, of which the first few are under way."""

    def __init__(
        self, handle: Callable[[], Handle], batches: Iterable[_Batch], largest: int
    ) -> None:
        self._handle = handle
        self._budget = max(_AHEAD_BYTES, 2 * largest - _AHEAD_BYTES)
        self._waiting = collections.deque(batches)
        self._started: collections.deque[Task[list[memoryview]]] = collections.deque()
        # The bytes that were started, and that the loader has not been given.
        self._held = 0

    def _read(self, batch: _Batch) -> list[memoryview]:
        return self._handle().read(batch.tensors)

    def advance(self, given: int = 0) -> None:
        self._held -= given
        while self._waiting and len(self._started) < _BATCHES_AHEAD:
            if self._held > _BATCH_BYTES and self._held + self._waiting[0].size > self._budget:
                return
            batch = self._waiting.popleft()
            self._held += batch.size
            self._started.append(Task(functools.partial(self._read, batch)))
            self._started[-1].start()

    def take(self, meanwhile: Callable[[], None]) -> list[memoryview]:
        return self._started.popleft().result(meanwhile)


def read_ahead(
    handle: Callable[[], Handle], tensors: Sequence[Stored], ranks: Ranks
) -> Generator[tuple[Stored, memoryview], None, None]:
    with ranks:
        shares = _can_share(handle, tensors, ranks)
        batches = _batches(tensors, ranks.size)
        largest = max((each.size for each in tensors), default=0)

        def is_mine(batch: _Batch) -> bool:
            return not shares or batch.owner in (None, ranks.rank)

        window = _Window(handle, filter(is_mine, batches), largest)
        window.advance()
        for at, batch in enumerate(batches):
            if is_mine(batch):
                data = window.take(ranks.show_life)
            else:
                data = [memoryview(bytearray(each.size)) for each in batch.tensors]
            if not shares:
                _compare(batch, data, ranks)
            elif batch.owner is not None and not ranks.broadcast(data, batch.owner):
                shares = False
                window = _Window(handle, batches[at:], largest)
                window.advance()
                data = window.take(ranks.show_life)
            # No reference is kept to what the loader has been given.
            data.reverse()
            for tensor in batch.tensors:
                window.advance(tensor.size if is_mine(batch) else 0)
                yield tensor, data.pop()
        handle().check()
        ranks.meet()


def _can_share(handle: Callable[[], Handle], tensors: Sequence[Stored], ranks: Ranks) -> bool:
    if not ranks.are_together:
        return False
    if ranks.meet(hashlib.sha256(repr(tensors).encode()).hexdigest()) is Verdict.DIFFERENT:
        raise Error("the ranks have opened views with different tensors")
    verdict = ranks.meet(handle().digest())
    if verdict is Verdict.DIFFERENT and ranks.rank == 0:
        LOG.warning(
            "the ranks' views are not known to be the same, so each computes all of its own and"
            " they compare the bytes; if their sources are copies, pins let them share the work"
        )
    return verdict is Verdict.SAME


def _compare(batch: _Batch, data: Sequence[memoryview], ranks: Ranks) -> None:
    """Copies of one file have other identities, so only the bytes can tell if views are equal."""
    if ranks.are_together:
        checksum = functools.reduce(lambda so_far, more: zlib.crc32(more, so_far), data, 0)
        if ranks.meet(str(checksum)) is Verdict.DIFFERENT:
            name = batch.tensors[0].name
            raise Error(f"the ranks have opened different views: {name} or one after it differs")
