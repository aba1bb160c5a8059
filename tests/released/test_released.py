"""The program against what a release left behind. record.py says how the data are made."""

import json
import os
import shutil
import struct
import tarfile

import numpy as np
import pytest
from harness import graftfs, mounted, refusal, report, write_recipe
from mounts import view_status
from released import record
from released.cases import CASES, FINISHED, FIRST, PARTIAL, UNPINNED
from released.models import write_models
from released.record import NO_KEY, entries, hashes, recipe

TABLE = record.read_table()
FACTS = {release: json.loads(record.cache_facts(release).read_text()) for release in FINISHED}
AGAIN = "delete the case's rows and run tests/released/record.py"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with the sources, whose inodes and times the release never saw."""
    folder = tmp_path_factory.mktemp("released")
    write_models(folder / "sources")
    return folder


@pytest.fixture
def on_disk(tmp_path):
    with record.released_disk(tmp_path / "disk") as folder:
        yield folder


@pytest.fixture
def release():
    return FIRST


@pytest.fixture
def old_cache(cache, release):
    """The test's cache, as the release left it."""
    with tarfile.open(record.cache_archive(release)) as archive:
        for member in archive.getmembers():
            member.uid, member.gid = os.geteuid(), os.getegid()
        archive.extractall(cache)
    return cache


def released_hashes(case):
    return {file: sha256 for file, (_, sha256) in TABLE[case].items()}


def fault(released, now):
    """What is wrong with a file's row, and what to do about it."""
    if not released or not now:
        return f"the release had {'this' if released else 'no such'} file. If meant, {AGAIN}"
    if now[0] != released[0]:
        return (
            f"another key ({'the same' if now[1] == released[1] else 'other'} bytes), so released "
            f"caches would be recomputed. Keep the key, or if the bytes had to change, {AGAIN}"
        )
    if now[0] == NO_KEY:
        return f"other bytes, so pins of released exports would fail. If meant, {AGAIN}"
    return (
        "the same key with other bytes, so released caches would serve stale ones. Restore the "
        f"bytes, or raise the version in the job's `definition`, then {AGAIN}"
    )


@pytest.mark.parametrize("case", CASES)
def test_keys_and_bytes_are_the_released_ones(root, case):
    assert case in TABLE, "the case has no rows; run tests/released/record.py"
    released, now = TABLE[case], record.observe(root, case)
    faults = [
        f"{file}: {fault(released.get(file), now.get(file))}"
        for file in sorted(released | now)
        if released.get(file) != now.get(file)
    ]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_every_row_has_its_case():
    assert set(TABLE) <= set(CASES)


def test_every_step_and_scheme_has_a_row():
    call = json.loads(graftfs("schema").stdout)["definitions"]["steps"]["anyOf"][0]["properties"]
    steps = set(call) - {"optional"}
    schemes = set(call["quantize"]["anyOf"][0]["properties"]["scheme"]["anyOf"][0]["enum"])
    assert "strip" in steps and "fp8" in schemes
    undecoded = {name for name in schemes if not name.startswith(("gguf-", "mmproj-", "same"))}
    for case in TABLE.keys() & CASES.keys():
        for view in CASES[case].get("views", {".": CASES[case]}).values():
            steps -= {name for step in view["steps"] for name in step}
            last = view["steps"][-2:]
            schemes -= {s for s in schemes if last[-1:] == [{"quantize": s}]}
            undecoded -= {s for s in undecoded if last == [{"quantize": s}, {"dequantize": "f32"}]}
    missing = sorted(steps | schemes | {f"dequantize of {name}" for name in undecoded})
    assert not missing, "add cases to tests/released/cases.py, and run record.py"


def assert_served_from_cache(target, case, mnt, cache, release=FIRST):
    with mounted(target, mnt):
        assert hashes(mnt) == released_hashes(case)
        assert view_status(mnt)["bytes_computed"] == 0
    warmed = report("warm", target, "--copies")["files"]
    assert warmed and all(file["was_cached"] for file in warmed)
    assert report("verify", target)["faults"] == []
    assert entries(cache) == FACTS[release]["entries"]


@pytest.mark.parametrize(("release", "case"), [(r, c) for r in FINISHED for c in FINISHED[r]])
def test_shards_of_pinned_sources_are_used(root, old_cache, mnt, release, case):
    assert_served_from_cache(recipe(root, case), case, mnt, old_cache, release)


@pytest.mark.parametrize("case", UNPINNED)
def test_shards_of_an_ordinary_disk_are_used(on_disk, old_cache, mnt, case):
    assert_served_from_cache(recipe(on_disk, case, pins=False), case, mnt, old_cache)


def test_remembered_hashes_are_used(on_disk, old_cache):
    def notes():
        return {note: note.stat().st_mtime_ns for note in (old_cache / "v1" / "notes").iterdir()}

    before = notes()
    graftfs("warm", recipe(on_disk, "chain"))
    assert notes() == before, "a source was hashed again"


@pytest.mark.parametrize("case", PARTIAL)
def test_only_the_rest_of_a_partial_shard_is_computed(root, old_cache, mnt, case):
    target, stored = recipe(root, case), FACTS[FIRST]["partial_bytes"][case]
    with mounted(target, mnt):
        assert view_status(mnt)["cache"]["stored_bytes"] == stored
        assert hashes(mnt) == released_hashes(case)
        shard = (mnt / "model.safetensors").read_bytes()
        missing = len(shard) - 8 - struct.unpack_from("<Q", shard)[0] - stored
        assert view_status(mnt)["bytes_computed"] == missing > 0
    assert report("verify", target)["faults"] == []


@pytest.mark.parametrize("case", PARTIAL)
def test_checksums_are_stored_as_released(root, old_cache, mnt, tmp_path, case):
    record.fill_one_chunk(recipe(root, case), mnt, tmp_path / "new")
    key, _ = TABLE[case]["model.safetensors"]
    old, new = (np.fromfile(c / "v1" / key / "sums", "u1") for c in (old_cache, tmp_path / "new"))
    old = old[: len(new)]  # The release kept reductions after the checksums.
    assert old.any() and (new == old)[old != 0].all()


@pytest.mark.parametrize("release", FINISHED)
def test_entries_are_listed_and_pruned(old_cache, release):
    listed = FACTS[release]["entries"]
    assert entries(old_cache) == listed
    assert {entry["key"] for entry in report("cache", "prune")["removed"]} == set(listed)
    assert [path.name for path in (old_cache / "v1").iterdir() if path.is_dir()] == []


def assert_holds(new, old, where=""):
    """`new` may have gained keys at any depth, and differs in nothing else."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where}/{key} is gone"
            assert_holds(new[key], value, f"{where}/{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, value in enumerate(old):
            assert_holds(new[index], value, f"{where}/{index}")
    else:
        assert new == old, where


def test_a_new_manifest_holds_all_of_the_released_one(root, tmp_path):
    released = json.loads(record.MANIFEST.read_text())
    del released["version"]
    written = record.export_with_manifest(root, tmp_path / "out")
    assert_holds(json.loads(written.read_text()), released)


def test_the_released_manifest_pins_an_export(root, tmp_path):
    out = tmp_path / "out"
    shutil.copyfile(record.MANIFEST, record.export_with_manifest(root, out))
    source = {"path": "./out", "pins": "./out/graftfs-manifest.json#/files"}
    target = write_recipe(tmp_path / "recipe.json", {"from": source})
    graftfs("export", target, tmp_path / "accepted")

    shard = min(out.glob("*.safetensors"))
    data = shard.read_bytes()
    shard.unlink()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    message = refusal("export", target, tmp_path / "refused")
    assert shard.name in message and "SHA-256" in message


def test_the_released_thin_folder_gives_its_view(root, tmp_path):
    sample = json.loads(record.THIN.read_text().replace(record.THIN_ROOT, str(root)))
    thin = write_recipe(tmp_path / "graftfs.json", sample["graftfs.json"])
    graftfs("export", thin, tmp_path / "out")
    assert hashes(tmp_path / "out") == sample["hashes"]
