"""Loads folders in a process of its own, as the command of `graftfs run`, and reports the cost.

Usage: load.py READER FOLDER...
"""

import importlib
import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from readers import NAME_ORDER, READERS


def touch_spare_memory(gib: int) -> None:
    """A virtual machine may give free memory back to its host, and then take seconds a gigabyte to
    get it again. That would swamp either side, so it happens here."""
    np.ones(gib << 30, np.uint8)


def page_cache_bytes() -> int:
    [cached] = re.findall(r"^Cached:\s*(\d+)", Path("/proc/meminfo").read_text(), re.M)
    return int(cached) * 1024


def main() -> None:
    reader, *folders = sys.argv[1:]
    if reader == NAME_ORDER:
        importlib.import_module("torch")
    touch_spare_memory(2)
    before, start = page_cache_bytes(), time.perf_counter()
    for folder in folders:
        READERS[reader](Path(folder))
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "page_cache_bytes": page_cache_bytes() - before}))


if __name__ == "__main__":
    main()
