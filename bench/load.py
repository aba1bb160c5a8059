"""Loads folders in a process of its own, as the command of `graftfs run`, and reports the cost.

Usage: load.py READER FOLDER...
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
from readers import READERS

SPARE_BYTES = 5 << 30


def touch_spare_memory() -> None:
    """A virtual machine may give free memory back to its host, and then take seconds a gigabyte to
    get it again. That would swamp either side, so it happens here."""
    np.ones(SPARE_BYTES, np.uint8)


def page_cache_bytes() -> int:
    [cached] = re.findall(r"^Cached:\s*(\d+)", Path("/proc/meminfo").read_text(), re.M)
    return int(cached) * 1024


def main() -> None:
    reader, *folders = sys.argv[1:]
    touch_spare_memory()
    before, start = page_cache_bytes(), time.perf_counter()
    for folder in folders:
        READERS[reader](Path(folder))
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "page_cache_bytes": page_cache_bytes() - before}))


if __name__ == "__main__":
    main()
