"""What the commands that do not mount take from the cache, and put into it."""

import os

import needs
import pytest
from harness import PROGRAM, graftfs, report
from mounts import Q4, differing, exported, layered_model, shell


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return layered_model(tmp_path_factory.mktemp("model"), layers=2)


def test_export_takes_sound_chunks_from_the_cache_and_adds_none(model, cache, tmp_path):
    expected = exported(model, *Q4)

    def source_reads(name):
        log = tmp_path / f"{name}.log"
        trace = "strace", "--follow-forks", "-y", "--trace=pread64", "--output", log
        # LeakSanitizer cannot work under a tracer.
        env = os.environ | {"LSAN_OPTIONS": "detect_leaks=0"}
        shell(*trace, PROGRAM, "export", model, tmp_path / name, *Q4, env=env)
        assert differing(tmp_path / name, expected) == []
        return log.read_text().count(str(model))

    cold = source_reads("cold")
    assert not cache.exists()
    graftfs("warm", model, *Q4)
    warm = source_reads("warm")
    assert warm < cold / 2  # The headers and the norms are still read.

    # As a failing disk would leave it, with its size and time as they were.
    [cached] = cache.glob("v1/*/shard")
    sealed, content = cached.stat(), cached.read_bytes()
    cached.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    os.utime(cached, ns=(sealed.st_atime_ns, sealed.st_mtime_ns))
    assert source_reads("damaged") > warm
    assert not cached.exists()


@pytest.mark.skipif(needs.SANITIZED, reason="a sanitizer needs address space")
def test_commands_make_do_with_the_threads_that_they_can_start(model, tmp_path):
    # The stacks of 256 threads would take 2 GiB.
    limited = "prlimit", f"--as={1 << 30}", f"--stack={8 << 20}", PROGRAM
    shell(*limited, "export", model, tmp_path / "out", *Q4, "--threads", 256)
    assert differing(tmp_path / "out", exported(model, *Q4)) == []
    shell(*limited, "warm", model, *Q4, "--threads", 256)
    shell(*limited, "diff", model, model, *Q4, "--values", "--threads", 256, status=1)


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
