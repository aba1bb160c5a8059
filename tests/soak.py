"""Kills a mount's server at random, and harms its cache, while readers compare it with an export.

Usage: soak.py [--seed N] [--faults N] [--folder DIR]. It prints what it did and the pauses as JSON,
and fails on a wrong byte, an error at a reader, a hang or a leak. The seed fixes the faults and
their delays, but not what the processes have reached by then.
"""

import argparse
import contextlib
import ctypes
import json
import mmap
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from harness import PROGRAM, graftfs, is_mounted, mount_status, write_recipe
from mounts import MIB, children_of, exported, has_ended, layered_model, wait_until

PAGE = mmap.PAGESIZE
HANG_SECONDS = 25
FAULTS_PER_MOUNT = 250
SEAL_TIME = 1_000_000_000  # A shard has it from the start of publishing.


def read_mapped(fd, offset, length):
    with mmap.mmap(fd, 0, access=mmap.ACCESS_COPY) as mapping:
        return mapping[offset : offset + length]


def read_plain(fd, offset, length):
    return os.pread(fd, length, offset)


def read_direct(fd, offset, length):
    with mmap.mmap(-1, length) as buffer:
        return buffer[: os.preadv(fd, [buffer], offset)]


WAYS = {"mmap": read_mapped, "pread": read_plain, "direct": read_direct}


def read_at_random(way, seed, files, stop, reads):
    """Half of its files stay open for life, as a model server's do."""
    rng, flags = random.Random(seed), os.O_RDONLY | (os.O_DIRECT if way == "direct" else 0)
    paths = sorted(files)
    held = {path: os.open(path, flags) for path in paths[seed % 2 :: 2]}
    while not stop.is_set():
        path = rng.choice(paths)
        fd = held.get(path) or os.open(path, flags)
        offset = rng.randrange(len(files[path]))
        length = rng.randrange(1, 2 << rng.randrange(12, 21))
        if way == "direct":
            offset, length = offset // PAGE * PAGE, -(-length // PAGE) * PAGE
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        is_right = WAYS[way](fd, offset, length) == files[path][offset : offset + length]
        assert is_right, f"{way} read wrong bytes of {path} at {offset}+{length}"
        assert os.fstat(fd).st_size == len(files[path]) and path.name in os.listdir(path.parent)
        if path not in held:
            os.close(fd)
        reads.value += 1
        time.sleep(0.003)


def read_reloaded(folder, versions, stop, reads):
    """A load takes all of its files from one version, and then leaves the view time to settle."""
    while not stop.is_set():
        found = {name: (folder / name).read_bytes() for name in versions[0]}
        assert any(found == version for version in versions), "a load is of no one version"
        reads.value += 1
        stop.wait(4)


class Soak:
    def __init__(self, folder, seed):
        self.rng, self.folder = random.Random(seed), folder
        self.mnt, self.cache = folder / "mnt", folder / "cache"
        self.mnt.mkdir()
        self.model = layered_model(folder / "model", seed=seed)
        self.small = layered_model(folder / "small", layers=2, rows=64, seed=seed)
        self.counts, self.pauses, self.reads = Counter(), [], 0
        self.versions = []
        for dtype in ("f32", "f16"):
            files = exported(self.save_recipe(dtype))
            reloaded = [name for name in files if name.startswith("reloaded/")]
            self.versions.append({Path(name).name: files.pop(name) for name in reloaded})
        self.files = {self.mnt / name: content for name, content in files.items()}

    def save_recipe(self, dtype):
        views = {
            "whole": {"from": self.model},
            "copied": {"from": self.model, "steps": [{"rename": {"model.*": "m.*"}}]},
            "computed": {
                "from": self.model,
                "steps": [{"quantize": "mlx-q4"}],
                "output": {"shard_size": "3MiB"},
            },
            "reloaded": {"from": self.small, "steps": [{"cast": dtype}]},
        }
        write_recipe(self.folder / "next.json", {"views": views})
        return (self.folder / "next.json").rename(self.folder / "recipe.json")

    def mount_words(self, folder):
        options = "settle=1" if self.passes_through else "settle=1,nopassthrough"
        log = ("--log-file", self.folder / "log")
        return (
            "mount",
            self.folder / "recipe.json",
            folder,
            "--cache",
            self.cache,
            "-o",
            options,
            *log,
        )

    def sleep(self, most):
        time.sleep(self.rng.uniform(0, most))

    def kill(self, kind, number=signal.SIGKILL):
        self.counts[kind] += 1
        os.kill(self.server, number)

    def await_successor(self, since=None):
        """The pause lasts until a new server has answered a read."""
        while (status := mount_status(self.mnt))["server_pid"] == self.server:
            time.sleep(0.001)
        assert read_direct(self.probe, MIB, PAGE) == self.probed[MIB : MIB + PAGE]
        if since is not None:
            self.pauses.append(time.monotonic() - since)
        self.server = status["server_pid"]

    def kill_and_await(self, kind, number=signal.SIGKILL):
        since = time.monotonic()
        self.kill(kind, number)
        self.await_successor(since)

    def while_serving(self):
        # Some live long enough to recover, or the keeper would rightly give up.
        self.sleep(self.rng.choice([0.002, 0.02, 0.02, 0.2]))
        self.kill_and_await("kills while serving")

    def for_want_of_memory(self):
        """As earlyoom kills: the memory is gone before the threads are."""
        process_mrelease, server, since = 448, os.pidfd_open(self.server), time.monotonic()
        self.kill("kills that reclaim its memory at once")
        ctypes.CDLL(None).syscall(process_mrelease, server, 0)
        os.close(server)
        self.await_successor(since)

    def by_sigterm(self):
        self.kill_and_await("SIGTERMs", signal.SIGTERM)

    def while_recovering(self):
        self.kill("kills while serving")
        for _ in range(self.rng.randint(1, 4)):
            wait_until(lambda: has_ended(self.server))
            while not (successors := set(children_of(self.keeper)) - {self.server}):
                time.sleep(0.0005)
            [self.server] = successors
            self.sleep(statistics.median(self.pauses[-20:] or [0.03]))
            self.kill("kills of a successor as it starts")
        self.await_successor()

    def while_reloading(self):
        self.save_recipe(self.rng.choice(["f16", "f32"]))
        os.kill(self.server, signal.SIGHUP)
        # Now and then the view gets time to settle, so that a kill may meet its replacement.
        self.sleep(1.5 if self.rng.random() < 0.05 else 0.01)
        self.kill_and_await("kills after a reload request")

    def while_restarting(self):
        with subprocess.Popen([PROGRAM, "restart", self.mnt], stderr=subprocess.PIPE) as restart:
            self.sleep(0.1)
            victim = self.rng.choice(children_of(self.keeper) or [self.server])
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
                self.counts["kills during a restart"] += 1
            assert restart.wait() == 0 or b"signal 9" in restart.stderr.read()
        wait_until(lambda: has_ended(victim))
        self.server = mount_status(self.mnt)["server_pid"]

    def while_publishing(self):
        """Without its name, a finished shard is computed again, and read in order it fills."""
        for path in self.cache.glob("v1/*/shard"):
            path.unlink(missing_ok=True)
        shard = self.rng.choice(sorted(self.mnt.glob("computed/*.safetensors")))
        fd = os.open(shard, os.O_RDONLY | os.O_DIRECT)
        assert bool(read_direct(fd, 0, 4 * MIB) == self.files[shard])
        os.close(fd)
        parts, deadline = list(self.cache.glob("v1/*/part")), time.monotonic() + 0.3
        while parts and time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError):
                if any(part.stat().st_mtime == SEAL_TIME for part in parts):
                    return self.kill_and_await("kills while a shard is published")
            time.sleep(0.0002)
        self.kill_and_await("kills while serving")

    def at_first_start(self):
        """There is no reader yet, so the mount may fail, but it must leave nothing."""
        other = self.folder / "other"
        other.mkdir(exist_ok=True)
        command = [PROGRAM, *self.mount_words(other), "-f"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as keeper:
            while not (first := children_of(keeper.pid)):
                time.sleep(0.0005)
            self.sleep(0.03)
            os.kill(first[0], signal.SIGKILL)
            self.counts["kills of a first server"] += 1
            wait_until(
                lambda: (
                    keeper.poll() == 2
                    or (set(children_of(keeper.pid)) - set(first) and is_mounted(other))
                )
            )
            if keeper.poll() is None:
                assert (other / "whole" / "config.json").read_bytes() == self.config
                keeper.terminate()
                assert keeper.wait() == 0
        assert not is_mounted(other)

    def prune(self):
        self.kill("kills while serving")
        self.counts["prunes"] += 1
        graftfs("cache", "prune", "--cache", self.cache)
        self.await_successor()

    def damage(self):
        """Whoever has a shard open by passthrough sees a write to it, so that is only deleted."""
        self.counts["damages"] += 1
        if self.rng.random() < 0.1:
            return shutil.rmtree(self.cache, ignore_errors=True)
        path = self.rng.choice(sorted(self.cache.glob("v1/*/*")) or [self.cache / "none"])
        way = self.rng.choice(["delete", "truncate", "overwrite"])
        with contextlib.suppress(FileNotFoundError):
            if way == "delete" or (self.passes_through and path.name in ("part", "shard")):
                return path.unlink()
            with open(path, "r+b", buffering=0) as file:
                file.seek(self.rng.randint(0, path.stat().st_size))
                file.truncate() if way == "truncate" else file.write(b"damage" * 20)

    WEIGHTS = {
        while_serving: 30,
        while_recovering: 15,
        while_reloading: 15,
        while_publishing: 6,
        while_restarting: 3,
        at_first_start: 2,
        for_want_of_memory: 10,
        by_sigterm: 3,
        prune: 5,
        damage: 15,
    }

    def start_readers(self, stop):
        jobs = [(read_at_random, way, self.rng.getrandbits(32), self.files) for way in WAYS]
        jobs.append((read_reloaded, self.mnt / "reloaded", self.versions))
        readers = {}
        for target, *arguments in jobs:
            reads = multiprocessing.RawValue("q")
            reader = multiprocessing.Process(target=target, args=(*arguments, stop, reads))
            reader.start()
            readers[reader] = reads
        return readers

    def check_nothing_leaked(self, descriptors):
        """A handle that nobody has would keep a view from ever being replaced."""
        self.save_recipe("f32")
        graftfs("reload", self.mnt, status=None)
        graftfs("reload", self.mnt)
        wait_until(lambda: not mount_status(self.mnt)["reload"]["pending"], 20)
        wait_until(lambda: not any(v["open_files"] for v in mount_status(self.mnt)["views"]), 20)
        wait_until(lambda: len(os.listdir(f"/proc/{self.keeper}/fd")) <= descriptors, 20)
        assert all(
            (self.mnt / "reloaded" / n).read_bytes() == v for n, v in self.versions[0].items()
        )

    def run_mount(self, faults, passes_through):
        self.passes_through, goal = passes_through, self.counts.total() + faults
        graftfs(*self.mount_words(self.mnt))
        status, stop = mount_status(self.mnt), multiprocessing.Event()
        self.keeper, self.server = status["pid"], status["server_pid"]
        descriptors = len(os.listdir(f"/proc/{self.keeper}/fd"))
        self.config = self.files[self.mnt / "whole" / "config.json"]
        readers = self.start_readers(stop)
        try:
            probed = min(self.mnt.glob("copied/*.safetensors"))
            self.probe, self.probed = os.open(probed, os.O_RDONLY | os.O_DIRECT), self.files[probed]
            while self.counts.total() < goal:
                signal.alarm(HANG_SECONDS)
                self.rng.choices(list(self.WEIGHTS), self.WEIGHTS.values())[0](self)
                assert all(reader.is_alive() for reader in readers), "a reader has failed"
            signal.alarm(0)
            os.close(self.probe)
            stop.set()
            for reader, reads in readers.items():
                reader.join(HANG_SECONDS)
                assert reader.exitcode == 0 and reads.value > 0, "a reader has failed, or hangs"
                self.reads += reads.value
            self.check_nothing_leaked(descriptors)
        finally:
            graftfs("unmount", "--force", self.mnt, status=None)
            for reader in readers:
                reader.kill()


def on_hang(*_):
    raise TimeoutError("the mount hangs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--folder", help="where to work; default: the temporary folder")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, on_hang)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        soak = Soak(Path(folder), arguments.seed)
        mounts = 2 * -(-arguments.faults // (2 * FAULTS_PER_MOUNT))
        try:
            for number in range(mounts):
                soak.run_mount(-(-arguments.faults // mounts), passes_through=number % 2 == 0)
        except BaseException:
            print((Path(folder) / "log").read_text()[-3000:], file=sys.stderr)
            raise
        swaps = (Path(folder) / "log").read_text().count("was rebuilt")
    summary = {
        "faults": soak.counts.total(),
        "kinds": dict(sorted(soak.counts.items())),
        "reads": soak.reads,
        "views_replaced": swaps,
        "median_pause_ms": round(1000 * statistics.median(soak.pauses), 1),
        "worst_pause_ms": round(1000 * max(soak.pauses), 1),
        "seconds": round(time.monotonic() - started),
    }
    print(json.dumps(summary, indent=2))


if __name__ == "__main__":
    main()
