"""Maps and reads each shard of a view in random ways, and compares it with an export.

Usage: random_reader.py VIEW EXPORT SEED. It prints the mount's status. It needs only Python.
"""

import ctypes
import errno
import mmap
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p, string_at
from mmap import MAP_POPULATE, MAP_PRIVATE, MAP_SHARED, PAGESIZE, PROT_READ, PROT_WRITE
from pathlib import Path

MAP_FIXED, MAY_MOVE, MOVE_TO, FAILED = 0x10, 1, 2, 2**64 - 1
ROUNDS = 30

libc = ctypes.CDLL(None, use_errno=True)
for name, result, *arguments in [
    ("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long),
    ("mremap", c_void_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p),
    ("munmap", c_int, c_void_p, c_size_t),
    ("mprotect", c_int, c_void_p, c_size_t, c_int),
    ("pread", c_ssize_t, c_int, c_void_p, c_size_t, c_long),
]:
    getattr(libc, name).restype, getattr(libc, name).argtypes = result, arguments


def whole_pages(length):
    return -(-length // PAGESIZE) * PAGESIZE


def reserve(length):
    return libc.mmap(None, length, 0, MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def check_mapping(rng, fd, content):
    """`content` is the file with the zeros that fill its last page."""
    offset = rng.choice([0, rng.randrange(len(content) // PAGESIZE) * PAGESIZE])
    length = rng.choice([len(content) - offset, rng.randint(1, len(content) - offset)])
    sharing = rng.choice([MAP_SHARED, MAP_PRIVATE])
    protection = rng.choice([0, PROT_READ, PROT_READ | PROT_WRITE * (sharing == MAP_PRIVATE)])
    place = rng.choice([None, None, reserve(length)])
    flags = sharing | rng.choice([0, MAP_POPULATE]) | (MAP_FIXED if place else 0)
    ctypes.set_errno(0)
    start = libc.mmap(place, length, protection, flags, fd, offset)
    assert start != FAILED and place in (None, start) and ctypes.get_errno() == 0
    length, expected = whole_pages(length), bytearray(content[offset:])

    may_write = libc.mprotect(start, length, PROT_READ | PROT_WRITE) == 0
    assert may_write == (sharing == MAP_PRIVATE)
    if may_write:
        for at in (rng.randrange(length) for _ in range(5)):
            expected[at] ^= 0xFF
            ctypes.memset(start + at, expected[at], 1)
    assert libc.mprotect(start, length, PROT_READ) == 0
    assert string_at(start, length) == expected[:length]

    first_page = offset
    for _ in range(2):
        cut = rng.choice([0, 0, 0, rng.randrange(length // PAGESIZE) * PAGESIZE])
        assert cut == 0 or libc.munmap(start, cut) == 0
        start, length, offset, expected = start + cut, length - cut, offset + cut, expected[cut:]
        wanted = whole_pages(rng.randint(1, len(expected)))
        target = rng.choice([None, reserve(wanted)])
        moved = libc.mremap(start, length, wanted, MAY_MOVE | (MOVE_TO if target else 0), target)
        if moved == FAILED:
            assert offset > first_page and ctypes.get_errno() == errno.EFAULT
            break
        assert target in (None, moved)
        start, length = moved, wanted
        expected[length:] = content[offset + length :]
        assert string_at(start, length) == expected[:length]
    assert string_at(start, length) == expected[:length]
    assert libc.munmap(start, length) == 0


def check_read(rng, fd, content):
    offset = rng.choice([0, rng.randrange(len(content) + 100)])
    length = rng.randrange(2 << rng.randrange(15, 24))
    expected, buffer = content[offset : offset + length], bytearray(length)
    cuts = [0, *sorted(rng.randint(0, length) for _ in range(2)), length]
    parts = [memoryview(buffer)[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]
    assert os.pread(fd, length, offset) == expected
    assert buffer[: os.preadv(fd, parts, offset)] == expected
    os.lseek(fd, offset, os.SEEK_SET)
    found = os.read(fd, length) if rng.randrange(2) else buffer[: os.readv(fd, parts)]
    assert found == expected and os.lseek(fd, 0, os.SEEK_CUR) == offset + len(expected)


def check_shared_position(fd, content):
    """Threads that read from one descriptor get each block once between them."""
    step = 200_000
    os.lseek(fd, 0, os.SEEK_SET)
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: list(iter(lambda: os.read(fd, step), b"")), range(4))
    blocks = [content[at : at + step] for at in range(0, len(content), step)]
    assert sorted(block for share in shares for block in share) == sorted(blocks)


def check_shard(seed, path, content):
    rng, fd = random.Random(seed), os.open(path, os.O_RDONLY)
    direct = os.open(path, os.O_RDONLY | os.O_DIRECT)
    for _ in range(ROUNDS):
        check_read(rng, fd, content)
        with mmap.mmap(-1, 1 << 20) as buffer:
            at = rng.randrange(len(content) // PAGESIZE) * PAGESIZE
            assert buffer[: os.preadv(direct, [buffer], at)] == content[at : at + len(buffer)]
        check_mapping(rng, fd, content.ljust(whole_pages(len(content)), b"\0"))
    check_shared_position(fd, content)
    assert libc.pread(fd, None, 1 << 20, 0) == -1 and ctypes.get_errno() == errno.EFAULT
    assert libc.mmap(None, len(content), PROT_WRITE, MAP_SHARED, fd, 0) == FAILED
    assert ctypes.get_errno() == errno.EACCES


def main():
    view, export, seed = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    for shard in sorted(export.glob("*.safetensors")):
        # A forked worker must find its parent's mapping whole, and be able to make its own.
        with open(view / shard.name, "rb") as file:
            inherited = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        worker = os.fork()
        check_shard(f"{seed} {shard.name} {worker == 0}", view / shard.name, shard.read_bytes())
        assert inherited[:] == shard.read_bytes()
        if worker == 0:
            os._exit(0)
        assert os.waitpid(worker, 0)[1] == 0
    print((view / ".graftfs" / "status.json").read_text())


if __name__ == "__main__":
    main()
