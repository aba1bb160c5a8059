"""Loads a view in several ranks over gloo, and prints how many bytes they computed in all.

Usage: ranks.py COUNT FOLDER KEYWORDS_AS_JSON
"""

import json
import os
import sys
import tempfile

import graftfs
import torch
import torch.distributed as dist
from readers import consume


def load(rank: int, count: int, store: str, folder: str, options: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    with graftfs.open(folder, **json.loads(options)) as view:
        for _, tensor in view.items(group=dist.group.WORLD):
            consume(tensor)
        computed = torch.tensor(view.computed_bytes)
    dist.all_reduce(computed)
    if rank == 0:
        print(int(computed), flush=True)
    dist.destroy_process_group()


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    count = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, f"{folder}/store", *sys.argv[2:])
        torch.multiprocessing.start_processes(load, arguments, count, start_method="fork")


if __name__ == "__main__":
    main()
