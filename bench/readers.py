"""Ways to load a model folder. Each reads every byte, and imports only what it needs."""

import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

Reader = Callable[[Path], None]

PIECE_BYTES = 16 << 20
SINK = np.ones(PIECE_BYTES, np.uint8)
STREAMS = 16
# They stand for pinned memory, and start on pages, as O_DIRECT wants.
STREAM_SINKS = [
    mmap.mmap(-1, PIECE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) for _ in range(STREAMS)
]

# A rank takes an eighth of every 32 KiB, as one that owns some columns of each row does.
RANK = """
import mmap, sys
for path in sys.argv[2:]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        for at in range(int(sys.argv[1]) * 4096, len(data), 32768):
            data[at : at + 4096]
"""


def shards_of(folder: Path) -> list[Path]:
    shards = sorted(p for p in folder.iterdir() if p.suffix in (".safetensors", ".gguf", ".bin"))
    assert shards, f"{folder} has no shards"
    return shards


def by_mmap(folder: Path, flags: int = 0) -> None:
    """Copies each shard out of a mapping from start to end, as llama.cpp does."""
    for shard in shards_of(folder):
        with open(shard, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | flags, mmap.PROT_READ)
        data = np.frombuffer(mapping, np.uint8)
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            SINK[: len(piece)] = piece


def consume(tensor: Any) -> None:
    import torch

    for piece in tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES):
        SINK[: len(piece)] = piece.numpy()


def by_safe_open(folder: Path) -> None:
    for shard in shards_of(folder):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                consume(file.get_tensor(name))


def by_library(folder: Path, **options: Any) -> None:
    """Takes the tensors of a view of the folder in this process."""
    import graftfs

    with graftfs.open(folder, **options) as view:
        for _, tensor in view.items():
            consume(tensor)
            del tensor


def by_transformers(folder: Path) -> None:
    import transformers

    # On a CPU the weights stay mapped, and would be read only by the first request.
    for tensor in transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict().values():
        consume(tensor)


def by_mlx(folder: Path) -> None:
    import mlx.core as mx

    for shard in shards_of(folder):
        mx.eval(mx.load(str(shard)))


def by_read(folder: Path) -> None:
    for shard in shards_of(folder):
        shard.read_bytes()


def by_streams(folder: Path, flags: int = 0) -> None:
    """Threads that take blocks in turn with pread, as streaming loaders do."""
    files = [os.open(shard, os.O_RDONLY | flags) for shard in shards_of(folder)]
    blocks = [(fd, at) for fd in files for at in range(0, os.fstat(fd).st_size, PIECE_BYTES)]

    def stream(number: int) -> int:
        return sum(os.preadv(fd, [STREAM_SINKS[number]], at) for fd, at in blocks[number::STREAMS])

    with ThreadPoolExecutor(STREAMS) as pool:
        assert sum(pool.map(stream, range(STREAMS))) == sum(os.fstat(fd).st_size for fd in files)
    for fd in files:
        os.close(fd)


def by_eight_ranks(folder: Path) -> None:
    shards = [str(shard) for shard in shards_of(folder)]
    ranks = [subprocess.Popen([sys.executable, "-Sc", RANK, str(n), *shards]) for n in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8


NAME_ORDER, THREADS, POPULATE = "`safe_open`", "16 threads of `pread`", "`MAP_POPULATE`"
PRETRAINED = "`from_pretrained`"
READERS: dict[str, Reader] = {
    NAME_ORDER: by_safe_open,
    THREADS: by_streams,
    "16 threads with `O_DIRECT`": partial(by_streams, flags=os.O_DIRECT),
    POPULATE: partial(by_mmap, flags=mmap.MAP_POPULATE),
    PRETRAINED: by_transformers,
    "`mx.load`": by_mlx,
    "whole-file `read()`": by_read,
    "eight strided ranks": by_eight_ranks,
}
