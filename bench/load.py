"""Loads folders in a process of its own, as the command of `graftfs run`, and reports the cost."""

import argparse
import importlib
import json
import re
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from readers import NAME_ORDER, READERS, by_library, consume


def touch_spare_memory(gib: int) -> None:
    """A virtual machine may give free memory back to its host, and then take seconds a gigabyte to
    get it again. That would swamp either side, so it happens here."""
    np.ones(gib << 30, np.uint8)


def total_in(file: str, *keys: str) -> int:
    found = re.findall(rf"^(?:{'|'.join(keys)}):\s*(\d+)( kB)?", Path(file).read_text(), re.M)
    return sum(int(number) * (1024 if unit else 1) for number, unit in found)


page_cache_bytes = partial(total_in, "/proc/meminfo", "Cached")
written_bytes = partial(total_in, "/proc/self/io", "write_bytes")
private_bytes = partial(total_in, "/proc/self/status", "RssAnon", "RssShmem")


def is_in_a_file(address: int) -> bool:
    mappings = re.findall(
        r"^(\w+)-(\w+) \S+ \S+ \S+ [1-9]", Path("/proc/self/maps").read_text(), re.M
    )
    return any(int(start, 16) <= address < int(end, 16) for start, end in mappings)


def peak_private_bytes(folder: Path, options: dict[str, Any]) -> int:
    """Loads the view again, since watching it takes time. The tensor in hand does not count."""
    import graftfs

    peak = held = 0
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.001):
            before = held
            peak = max(peak, private_bytes() - max(before, held))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    with graftfs.open(folder, **options) as view:
        for _, tensor in view.items():
            held = 0 if is_in_a_file(tensor.data_ptr()) else tensor.nbytes
            consume(tensor)
            del tensor
            held = 0
    done.set()
    watcher.join()
    return peak


def main() -> None:
    began = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--open", type=json.loads, help="uses graftfs.open, with these keywords")
    parser.add_argument("--after", type=float, default=0, help="seconds from the start to the load")
    parser.add_argument("--spare-gib", type=int, default=2)
    options = parser.parse_args()
    read = READERS[options.reader]
    if options.reader == NAME_ORDER:
        importlib.import_module("torch")
    if options.open is not None:
        importlib.import_module("graftfs")
        read = partial(by_library, **options.open)
    touch_spare_memory(options.spare_gib)
    time.sleep(max(0, began + options.after - time.perf_counter()))

    cached, written, private = page_cache_bytes(), written_bytes(), private_bytes()
    start = time.perf_counter()
    for folder in options.folders:
        read(folder)
    cost = {"seconds": time.perf_counter() - start, "page_cache_bytes": page_cache_bytes() - cached}
    if options.open is not None:
        cost["written_bytes"] = written_bytes() - written
        cost["private_bytes"] = peak_private_bytes(options.folders[0], options.open) - private
    print(json.dumps(cost))


if __name__ == "__main__":
    main()
