"""Runs a task for each family in a process of its own, so that a library's crash costs only one."""

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from families.tiny import Family

SECONDS = 300


def work(task: Callable[[Family], Any], family: Family, pipe: Connection) -> None:
    signal.alarm(SECONDS)
    torch.set_num_threads(1)
    pipe.send(task(family))


def for_each(task: Callable[[Family], Any], families: Iterable[Family]) -> Iterator[Any]:
    """Each family with its result, or with None if its process died, as they finish."""
    gc.freeze()  # Or each process would copy the libraries' pages as it collects.
    waiting = list(families)[::-1]
    running: dict[Any, tuple[Family, multiprocessing.Process]] = {}
    while waiting or running:
        while waiting and len(running) < len(os.sched_getaffinity(0)):
            family = waiting.pop()
            ours, theirs = multiprocessing.Pipe(duplex=False)
            process = multiprocessing.Process(target=work, args=(task, family, theirs))
            process.start()
            theirs.close()
            running[ours] = family, process
        ready: list[Any] = wait(list(running))
        for pipe in ready:
            family, process = running.pop(pipe)
            try:
                result = pipe.recv()
            except EOFError:
                result = None
            process.join()
            yield family, result
