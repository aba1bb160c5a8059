"""The ranks of a torch.distributed group, while they read one view together."""

from __future__ import annotations

import contextlib
import enum
import os
import time
from collections.abc import Sequence
from typing import Any

from ._command import LOG, Error

# How long the others wait for a rank that neither comes nor computes, in seconds.
_PATIENCE = 60


class Verdict(enum.Enum):
    SAME = "same"
    DIFFERENT = "different"
    # A rank has stopped reading, so from now on each is on its own.
    APART = "apart"


class Ranks:
    """Ranks meet in the group's store before each broadcast.

    A meeting has one verdict, the first that is written, and it is SAME only if every rank has
    come. So a broadcast begins only if all will join it. A rank that fails or stops writes the
    verdict of its next meeting and waits for nobody, which leaves the group fit for other use.
    """

    def __init__(self, group: Any) -> None:
        if isinstance(group, int):  # What new_group gives to the ranks that it leaves out.
            raise Error("this rank is not in the group")
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        # A forked child is no rank, and must not use its parent's connections.
        self._member = os.getpid() if self.size > 1 else None
        self._meeting = 0
        if self.size > 1:
            import torch.distributed as dist

            # Groups that were split from one another may share a store.
            name = f"graftfs/{dist.get_global_rank(group, 0)}"
            store = dist.distributed_c10d._get_process_group_store(group)
            reading = store.add(f"{name}/readings/{self.rank}", 1)
            self._store = dist.PrefixStore(f"{name}/{reading}", store)

    @property
    def are_together(self) -> bool:
        return self._member == os.getpid()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and self.are_together:
            has_failed = isinstance(error, Exception)
            # The store may have ended with the process that served it.
            with contextlib.suppress(RuntimeError):
                self._propose(f"rank {self.rank}: {error}" if has_failed else Verdict.APART.value)

    def _propose(self, verdict: str) -> None:
        self._store.compare_set(f"{self._meeting}/verdict", "", verdict)

    def show_life(self) -> None:
        if self.are_together:
            self._store.add("life", 1)

    def meet(self, token: str = "-") -> Verdict:
        """Waits for the others and tells if all have brought this token, or raises their error."""
        if not self.are_together:
            return Verdict.APART
        store, meeting = self._store, self._meeting
        if store.compare_set(f"{meeting}/token", "", token).decode() != token:
            self._propose(Verdict.DIFFERENT.value)
        elif store.add(f"{meeting}/count", 1) == self.size:
            self._propose(Verdict.SAME.value)
        verdict = self._await_verdict()
        self._meeting += 1
        if verdict not in (Verdict.SAME.value, Verdict.DIFFERENT.value):
            self._member = None
            if verdict != Verdict.APART.value:
                raise Error(verdict)
        return Verdict(verdict)

    def _await_verdict(self) -> str:
        # The store's own wait takes no Ctrl-C, and holds up other users of its connection.
        key, life = f"{self._meeting}/verdict", 0
        start = since = time.monotonic()
        while not self._store.check([key]):
            now = time.monotonic()
            if now - since > _PATIENCE:
                before, life, since = life, self._store.add("life", 0), now
                if life == before:
                    LOG.warning("a rank is not reading, so the others go on without sharing work")
                    self._propose(Verdict.APART.value)
            time.sleep(min(0.01, 0.0001 + (now - start) / 8))
        return str(self._store.get(key).decode(errors="replace"))

    def broadcast(self, data: Sequence[memoryview], owner: int) -> bool:
        """Fills `data` with the owner's. Once the ranks are apart, it only returns False."""
        import torch
        import torch.distributed as dist

        if not self.are_together:
            return False
        tensors = [torch.frombuffer(each, dtype=torch.uint8) for each in data if each]
        sent = tensors
        backend = str(dist.get_backend(self._group))
        if "nccl" in backend and "cpu:" not in backend:
            stage = torch.Tensor.to if self.rank == owner else torch.empty_like
            sent = [stage(tensor, device="cuda") for tensor in tensors]
        if self.meet() is Verdict.APART:
            return False
        source = dist.get_global_rank(self._group, owner)
        for work in [dist.broadcast(each, source, self._group, async_op=True) for each in sent]:
            work.wait()
        if sent is not tensors and self.rank != owner:
            for tensor, received in zip(tensors, sent):
                tensor.copy_(received)
        return True
