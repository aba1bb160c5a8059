"""Records what a release makes: the table of keys and hashes, a cache, a manifest, a thin folder.

Run it as root, in tests/, with the program of the release:

    GRAFTFS_PROGRAM=PROGRAM python -m released.record

It only adds what is missing: rows for cases that have none, and files that are not in data/. To
record something again, delete it first. A cache is named for the commit that filled it. Commit
a192ccf made the disk and the manifest.
"""

import contextlib
import hashlib
import json
import lzma
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import graftfs, mounted, read_tree, report
from mounts import disk, shell, view_status, wait_until
from released import cases
from released.models import write_models

DATA = Path(__file__).parent / "data"
TABLE = DATA / "outputs.tsv"
DISK = DATA / "disk.ext4.xz"
MANIFEST = DATA / "graftfs-manifest.json"
THIN = DATA / "thin-1.json"  # The record of a thin folder in format 1, and the hashes of its view.
THIN_ROOT = "/released"
NO_KEY = "-"

Rows = dict[str, tuple[str, str]]  # The key and SHA-256 of each file of a case.


def cache_archive(release: str) -> Path:
    return DATA / f"cache-{release}.tar.xz"


def cache_facts(release: str) -> Path:
    return DATA / f"cache-{release}.json"


def read_table() -> dict[str, Rows]:
    table: dict[str, Rows] = {}
    for line in TABLE.read_text().splitlines()[1:]:
        case, file, key, sha256 = line.split("\t")
        table.setdefault(case, {})[file] = key, sha256
    return table


def recipe(root: Path, case: str, pins: bool = True) -> Path:
    """The case's recipe, written beside the folder `sources` in `root`."""
    path = root / f"{case}.json"
    path.write_text(
        json.dumps(cases.CASES[case] if pins else cases.without_pins(cases.CASES[case]))
    )
    return path


def hashes(folder: Path) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest() for name, data in read_tree(folder).items()}


def entries(cache: Path) -> dict[str, dict[str, Any]]:
    listed = report("cache", "ls", "--cache", cache)["entries"]
    return {e["key"]: {fact: e[fact] for fact in ("kind", "label", "finished")} for e in listed}


def observe(root: Path, case: str) -> Rows:
    """The rows of a case, as the program makes them with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        cache, out = Path(scratch, "cache"), Path(scratch, "out")
        graftfs("warm", recipe(root, case), "--copies", "--cache", cache)
        keys = {entry["label"]: key for key, entry in entries(cache).items()}
        graftfs("export", recipe(root, case), out, "--cache-size", "0")
        return {file: (keys.get(file, NO_KEY), sha256) for file, sha256 in hashes(out).items()}


@contextlib.contextmanager
def released_disk(root: Path) -> Iterator[Path]:
    """A new folder `root`, whose `sources` have the inodes and times that the release saw."""
    root.mkdir()
    (root / "image").write_bytes(lzma.decompress(DISK.read_bytes()))
    with disk(root / "sources", "-t", "ext4", "-o", "loop,ro", root / "image"):
        yield root


def fill_one_chunk(target: Path, mnt: Path, cache: Path) -> int:
    """Leaves a partial shard in the cache, and returns how many bytes of it were computed."""
    with mounted(target, mnt, "--cache", cache):
        # Prefetch only runs forwards, and O_DIRECT keeps the kernel from reading around the byte.
        file = os.open(mnt / "model.safetensors", os.O_RDONLY | os.O_DIRECT)
        os.pread(file, 1, os.fstat(file).st_size - 1)
        os.close(file)
        wait_until(lambda: view_status(mnt)["cache"]["stored_bytes"] > 0)
        return int(view_status(mnt)["bytes_computed"])


def export_with_manifest(root: Path, out: Path) -> Path:
    # The manifest names sources as the command line leads to them.
    target = recipe(root, cases.WITH_MANIFEST).name
    graftfs("export", target, out, "--manifest", "--cache-size", "0", cwd=root)
    return out / MANIFEST.name


def record_thin(root: Path) -> None:
    (root / "merge.json").write_text(json.dumps(cases.THIN_MERGE))
    (root / "thin.yaml").write_text(cases.THIN)
    flags = "--view", "small", "--set", "w=0.25", "--shard-size", "8kB", "--cache-size", "0"
    graftfs("export", "thin.yaml", "thin", "--thin", *flags, cwd=root)
    graftfs("export", "thin.yaml", "full", *flags, cwd=root)
    text = (root / "thin" / "graftfs.json").read_text().replace(str(root.resolve()), THIN_ROOT)
    sample = {"graftfs.json": json.loads(text), "hashes": hashes(root / "full")}
    THIN.write_text(json.dumps(sample, indent=2) + "\n")


def record_table(root: Path) -> None:
    if not TABLE.exists():
        TABLE.write_text("case\tfile\tkey\tsha256\n")
    known = read_table()
    with TABLE.open("a") as table:
        for case in (case for case in cases.CASES if case not in known):
            for file, (key, sha256) in sorted(observe(root, case).items()):
                print(case, file, key, sha256, sep="\t", file=table)


def record_disk(root: Path) -> None:
    image = root / "image"
    # Smaller inodes have no nanoseconds.
    shell("mkfs.ext4", "-q", "-I", 256, "-N", 32, "-O", "^has_journal", image, "512K")
    with disk(root / "writable", "-o", "loop", image) as folder:
        write_models(folder, *cases.ON_DISK)
    shell("tune2fs", "-M", "/", image)  # The superblock remembers where it was mounted.
    DISK.write_bytes(lzma.compress(image.read_bytes()))


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def record_cache(root: Path, release: str) -> None:
    cache = root / release
    for case in cases.FINISHED[release]:
        graftfs("warm", recipe(root, case), "--copies", "--cache", cache)
    stored = {}
    if release == cases.FIRST:
        stored = {c: fill_one_chunk(recipe(root, c), root / "mnt", cache) for c in cases.PARTIAL}
        with released_disk(root / "disk") as on_disk:
            for case in cases.UNPINNED:
                # With pins, it leaves notes that hold wherever the disk is mounted.
                for pins in (False, True):
                    graftfs("warm", recipe(on_disk, case, pins), "--copies", "--cache", cache)
    facts = {"entries": entries(cache), "partial_bytes": stored}
    cache_facts(release).write_text(json.dumps(facts, indent=2, sort_keys=True) + "\n")
    with tarfile.open(cache_archive(release), "w:xz", format=tarfile.GNU_FORMAT) as archive:
        archive.add(cache, ".", filter=without_owner)


def main() -> None:
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_models(root / "sources")
        record_table(root)
        if not DISK.exists():
            record_disk(root)
            cache_archive(cases.FIRST).unlink(missing_ok=True)  # Its keys were another disk's.
        for release in cases.FINISHED:
            if not (cache_archive(release).exists() and cache_facts(release).exists()):
                record_cache(root, release)
        if not MANIFEST.exists():
            shutil.copyfile(export_with_manifest(root, root / "out"), MANIFEST)
        if not THIN.exists():
            record_thin(root)


if __name__ == "__main__":
    main()
