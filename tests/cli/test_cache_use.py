"""What the commands that do not mount take from the cache, and put into it."""

import os

import pytest
from harness import graftfs, report
from mounts import Q4, differing, exported, largest_shard, layered_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return layered_model(tmp_path_factory.mktemp("model"), layers=2)


def test_export_takes_what_the_cache_holds_and_adds_nothing(model, cache, tmp_path):
    graftfs("export", model, tmp_path / "cold", *Q4)
    assert not cache.exists()
    graftfs("warm", model, *Q4)
    # Only a byte that differs can show where an export came from. The time is the file's seal.
    [cached] = cache.glob("v1/*/shard")
    sealed, content = cached.stat(), cached.read_bytes()
    marked = content[:-1] + bytes([content[-1] ^ 1])
    cached.write_bytes(marked)
    os.utime(cached, ns=(sealed.st_atime_ns, sealed.st_mtime_ns))
    graftfs("export", model, tmp_path / "warm", *Q4)
    assert bool(largest_shard(tmp_path / "warm").read_bytes() == marked)

    cached.touch()
    graftfs("export", model, tmp_path / "damaged", *Q4)
    assert differing(tmp_path / "damaged", exported(model, *Q4)) == []


def test_views_share_their_reductions(model, cache, tmp_path):
    def stored():
        entries = [e for e in report("cache", "ls")["entries"] if e["kind"] == "reductions"]
        files = [path for entry in entries for path in (cache / "v1" / entry["key"]).iterdir()]
        return {path: path.stat().st_ino for path in files if path.name != "entry.json"}

    renamed = "--quantize", "nvfp4", "--rename", "model.*=*"
    graftfs("warm", model, "--quantize", "nvfp4")
    before = stored()
    assert len(before) == 2
    assert not report("warm", model, *renamed)["files"][0]["was_cached"]
    assert stored() == before, "a reduction was computed and stored again"
    graftfs("export", model, tmp_path / "out", *renamed)
    assert differing(tmp_path / "out", exported(model, *renamed)) == []
