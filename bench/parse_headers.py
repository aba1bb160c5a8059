"""Prints how long `json.loads` takes over a model's index and headers.

It runs in a process of its own, since the libraries of the other peers slow the garbage collector.
"""

import json
import struct
import sys
import time
from pathlib import Path


def parse(model: Path) -> list[object]:
    parsed = [json.loads(index.read_bytes()) for index in model.glob("*.index.json")]
    for shard in sorted(model.glob("*.safetensors")):
        with open(shard, "rb") as file:
            parsed.append(json.loads(file.read(*struct.unpack("<Q", file.read(8)))))
    return parsed


if __name__ == "__main__":
    start = time.perf_counter()
    kept = parse(Path(sys.argv[1]))  # So that freeing it is not timed.
    print(time.perf_counter() - start)
