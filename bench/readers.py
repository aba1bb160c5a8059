"""Ways to load a model folder. Each reads every byte of its shards."""

import mmap
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from safetensors import safe_open

Reader = Callable[[Path], None]

PIECE_BYTES = 16 << 20
SINK = np.ones(PIECE_BYTES, np.uint8)

# A rank takes an eighth of every 32 KiB, as one that owns some columns of each row does.
RANK = """
import mmap, sys
for path in sys.argv[2:]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as data:
        for at in range(int(sys.argv[1]) * 4096, len(data), 32768):
            data[at : at + 4096]
"""


def shards_of(folder: Path) -> list[Path]:
    shards = sorted(folder.glob("*.safetensors"))
    assert shards, f"{folder} has no shards"
    return shards


def by_mmap(folder: Path) -> None:
    """Copies each shard out of a private mapping, as a loader does on the way to a device."""
    for shard in shards_of(folder):
        with open(shard, "rb") as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
        for start in range(0, len(data), PIECE_BYTES):
            piece = data[start : start + PIECE_BYTES]
            SINK[: len(piece)] = piece


def consume(tensor: torch.Tensor) -> None:
    for piece in tensor.reshape(-1).view(torch.uint8).split(PIECE_BYTES):
        SINK[: len(piece)] = piece.numpy()


def by_safe_open(folder: Path) -> None:
    for shard in shards_of(folder):
        with safe_open(shard, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                consume(file.get_tensor(name))


def by_transformers(folder: Path) -> None:
    # On a CPU the weights stay mapped, and would be read only by the first request.
    for tensor in transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict().values():
        consume(tensor)


def by_mlx(folder: Path) -> None:
    for shard in shards_of(folder):
        mx.eval(mx.load(str(shard)))


def by_read(folder: Path) -> None:
    for shard in shards_of(folder):
        shard.read_bytes()


def by_eight_ranks(folder: Path) -> None:
    shards = [str(shard) for shard in shards_of(folder)]
    ranks = [subprocess.Popen([sys.executable, "-Sc", RANK, str(n), *shards]) for n in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8


READERS: dict[str, Reader] = {
    "`safe_open` in name order": by_safe_open,
    "`from_pretrained`": by_transformers,
    "`mx.load`": by_mlx,
    "whole-file `read()`": by_read,
    "eight strided ranks": by_eight_ranks,
}
