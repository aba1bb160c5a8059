"""Without a mount, nothing that the command of `run` does reaches a source or the cache."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PROGRAM, graftfs, read_tree, report
from mounts import (
    MIB,
    POD,
    RENAME,
    as_user,
    children_of,
    differing,
    disk,
    exported,
    has_ended,
    layered_model,
    mapped,
    shared_host,
    shell,
    wait_until,
)

pytestmark = pytest.mark.root

USER = as_user(65534)
# How the command is started, and whether it then gets a namespace.
HOSTS = {
    "root": ([], [], True),
    "user": (USER, [], True),
    "root in a pod": (POD, [], False),
    "user in a pod": (USER, ["--linger"], False),
}
VIEWS = {"whole": (), "renamed": RENAME, "computed": ("--cast", "f16")}
SHARD = "$(ls {}/*.safetensors | head -1)"
WRITERS = {
    "in place": f"printf XX | dd of={SHARD} bs=1 seek=5000 conv=notrunc",
    "by its real path": f"echo XX >> $(realpath {SHARD})",
    "over it": f"echo XX > {SHARD}",
    "by rename": f"echo XX > {{}}/new && mv {{}}/new {SHARD}",
    "a tokenizer": "echo XX > {}/tokenizer.json",
    "in a subfolder": "echo XX > {}/1_Pooling/config.json",
    "a new file": "mkdir {}/trained && echo XX > {}/trained/weights",
}


class Host:
    def __init__(self, folder, enter, name):
        user, self.flags, self.binds = HOSTS[name]
        self.home = folder / "home"
        self.model = layered_model(self.home / "model", layers=2, rows=64)
        (self.model / "tokenizer.json").write_text("{}" + " " * 2 * MIB)
        (self.model / "1_Pooling").mkdir()
        (self.model / "1_Pooling" / "config.json").write_text("{}")
        shell("chown", "-R", 65534 if user is USER else 0, self.home)
        places = [f"TMPDIR={self.home}", f"GRAFTFS_CACHE={self.home / 'cache'}"]
        self.words = [*enter, "env", "-C", self.home, *places, *user, "graftfs"]

    def run(self, steps, script, **options):
        command = [*self.words, "run", "--no-mount", "model", *steps, *self.flags]
        return shell(*command, "--", "sh", "-c", script, **options)

    def cached(self):
        return {path: path.read_bytes() for path in self.home.glob("cache/v1/*/shard")}


@pytest.fixture(params=HOSTS)
def host(request):
    with shared_host() as (folder, enter):
        yield Host(folder, enter, request.param)


@pytest.mark.parametrize("view", VIEWS)
def test_a_save_fails_or_is_kept_and_nothing_else_changes(host, view):
    host.run(VIEWS[view], "true {}")
    source, cached = read_tree(host.model), host.cached()
    times = [path.stat().st_ctime_ns for path in host.model.rglob("*")]
    for name, script in WRITERS.items():
        done = host.run(VIEWS[view], f"chmod -R u+w {{}}; {script} && echo saved", status=None)
        assert (done.stdout == "") == host.binds, name
        if host.binds:
            assert done.returncode != 0 and "Read-only file system" in done.stderr
        else:
            kept = Path(re.search("are kept in (.*)", done.stderr)[1])
            assert [b"XX" in data for data in read_tree(kept).values()] == [True], name
        assert differing(host.model, source) == [] and host.cached() == cached, name
    assert times == [path.stat().st_ctime_ns for path in host.model.rglob("*")]


@pytest.mark.parametrize("view", VIEWS)
def test_a_copy_of_the_folder_outlasts_the_cache(host, view):
    host.run(
        VIEWS[view], 'cp -r {} out && test "$(realpath {}/1_Pooling/*)" = {}/1_Pooling/config.json'
    )
    shell(*host.words, "cache", "prune")
    assert host.cached() == {} and not any(p.is_symlink() for p in host.home.glob("out/**/*"))
    assert differing(host.home / "out", exported(host.model, *VIEWS[view])) == []


def test_a_shard_takes_its_room_at_most_once(host):
    inodes = "stat -c %i {}/*.safetensors"
    for view, steps in VIEWS.items():
        first = host.run(steps, inodes).stdout
        assert host.run(steps, inodes).stdout == first
        stored = host.model.iterdir() if view == "whole" and host.binds else host.cached()
        assert set(map(int, first.split())) <= {path.stat().st_ino for path in stored}


def test_one_run_does_not_read_what_another_writes(host):
    other = " ".join(["graftfs run --no-mount model --cast f16", *host.flags, "-- sh -c"])
    writes = "'chmod u+w $0/*; for f in $0/*; do echo XX > $f; done' {{}}"
    sums = "cat {}/*.safetensors {}/*.json | sha256sum"
    done = host.run(VIEWS["computed"], f"{sums}; {other} {writes}; {sums}")
    assert len(set(done.stdout.splitlines())) == 1
    reads = f"{other} 'cat $0/*.safetensors | sha256sum' {{{{}}}}"
    right = host.run(VIEWS["computed"], reads).stdout
    assert (
        host.run(
            VIEWS["computed"], f"chmod u+w {SHARD}; echo XX > {SHARD}; {reads}", status=None
        ).stdout
        == right
    )


def test_shards_that_are_replaced_by_rename_stay_as_they_were(host):
    new = layered_model(host.home / "new", layers=2, rows=64, seed=9)
    new.chmod(0o777)
    sums = "cat {}/*.safetensors | sha256sum"
    before, after = host.run((), f"{sums}; mv new/* model; {sums}").stdout.splitlines()
    assert before == after


def test_a_source_that_is_overwritten_is_not_read_or_fails_the_run(host):
    sums = "cat {}/*.safetensors | sha256sum"
    done = host.run((), f"{sums}; echo XX | tee model/*.safetensors >&2; {sums}", status=None)
    assert len(set(done.stdout.splitlines())) == (2 if host.binds else 1)
    assert done.returncode == (2 if host.binds else 0)
    assert ("changed in place" in done.stderr) == host.binds


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    layered_model(tmp_path / "new", layers=2, rows=64, seed=9)
    return layered_model(tmp_path / "model", layers=2, rows=64)


def in_pod(*words, **options):
    return shell(*POD, PROGRAM, "run", "--no-mount", *words, **options)


@pytest.mark.parametrize("change", ["cp", "mv"])
def test_with_symlinks_any_change_of_a_source_stops_the_command(model, change):
    script = f"test -L {SHARD} && {change} new/*.safetensors model && exec sleep 100"
    done = in_pod(model, "--symlinks", "-o", "settle=1", "--", "sh", "-c", script, status=2)
    assert "changed under a reader" in done.stderr and "stopping the command" in done.stderr


def test_a_source_that_cannot_be_written_is_not_copied(model, tmp_path, cache):
    with disk(tmp_path / "volume", "--bind", "-o", "ro", model) as volume:
        script = f"realpath {SHARD}; echo XX > {SHARD}"
        done = in_pod(volume, "--", "sh", "-c", script, status=2)
    assert done.stdout.startswith(str(volume)) and "Read-only file system" in done.stderr
    assert list(cache.rglob("shard")) == []


def test_outside_the_namespace_a_replaced_shard_is_gone_rather_than_new(model):
    command = [PROGRAM, "run", "--no-mount", model, "--", "sh", "-c", "echo {}; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        first, second = sorted(Path(run.stdout.readline().strip()).glob("*.safetensors"))
        os.rename(Path("new", second.name), model / second.name)
        wait_until(lambda: not second.exists())
        assert first.exists()
    assert run.returncode == 0


@pytest.mark.parametrize("enter", [[], POD], ids=["bound", "lent"])
def test_a_write_to_the_cache_fails_the_run_that_has_the_file(model, cache, enter):
    code = """if True:
        import glob, os, sys
        [shard] = glob.glob(sys.argv[1] + "/v1/*/shard")
        times = os.stat(shard)
        with open(shard, "r+b") as file:
            file.seek(5000)
            file.write(b"XX")
        os.utime(file.name, ns=(times.st_atime_ns, times.st_mtime_ns))"""
    words = [*enter, PROGRAM, "run", "--no-mount", model, "--cast", "f16", "--"]
    done = shell(*words, sys.executable, "-c", code, cache, "{}", status=2)
    assert "its copy in the cache was written to" in done.stderr
    shell(*words, "cp", "-r", "{}", "out")
    assert differing(Path("out"), exported(model, "--cast", "f16")) == []


def test_a_file_that_an_earlier_runs_reader_still_has_is_not_lent(model, cache):
    in_pod(model, "--cast", "f16", "--", "true", "{}")
    [shard] = cache.glob("v1/*/shard")
    right = shard.read_bytes()
    with mapped(shard) as earlier:
        in_pod(model, "--cast", "f16", "--", "sh", "-c", WRITERS["in place"])
        assert bool(earlier[:] == right)


def test_prune_tidies_up_after_a_pod_that_was_killed(model, cache):
    script = "echo XX > {}/saved; echo; exec cat"
    command = [*POD, PROGRAM, "run", "--no-mount", model, "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        assert report("cache", "prune")["removed"] == []
        helpers = children_of(run.pid)
        os.kill(run.pid, signal.SIGSTOP)
        for pid in [*helpers, run.pid]:
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, helpers)))
    assert "are kept in" in graftfs("cache", "prune").stderr
    assert list(read_tree(cache / "run").values()) == [b"XX\n"]
