"""Runs graftfs and its peer in turn for each measure, and prints medians, spread and ratios."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import kernel_rates
from measures import Measure, Measures
from rig import Rig, Run

BUILD = Path(__file__).resolve().parent.parent / "build"
# A side that has used this long is not run again, once it has two runs.
ENOUGH_SECONDS = 30


@dataclass(frozen=True)
class Result:
    measure: Measure
    ours: list[Run]
    peer: list[Run]

    @property
    def ratio(self) -> float:
        return median(self.peer) / median(self.ours)


def median(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


def compare(measure: Measure, repeats: int) -> Result:
    result = Result(measure, [], [])
    sides = [(measure.ours, result.ours), (measure.peer, result.peer)]
    for repeat in range(repeats):
        # Each run gets other memory than the one before, which in strict turns can favour a side.
        for side, runs in sides[:: -1 if repeat % 2 else 1]:
            if len(runs) < 2 or sum(run.seconds for run in runs) < ENOUGH_SECONDS:
                runs.append(side())
    return result


def spread(runs: list[Run]) -> str:
    seconds = [run.seconds for run in runs]
    return f"{median(runs):.2f} ({min(seconds):.2f}–{max(seconds):.2f})"


def beside_goal(figure: str, goal: str, is_met: bool) -> str:
    return f"{figure} ({goal}{'' if is_met else ', missed'})"


def row(result: Result) -> str:
    measure, peak = result.measure, max(run.peak_bytes for run in result.ours) / 2**20
    ratio = f"{result.ratio:.{0 if result.ratio >= 10 else 1 if result.ratio >= 2 else 2}f}×"
    if measure.goal:
        ratio = beside_goal(ratio, f"{measure.goal:.2g}×", result.ratio >= measure.goal)
    memory = f"{peak:.0f} MiB" if peak else ""
    if measure.most_mib:
        memory = beside_goal(memory, f"{measure.most_mib} MiB", peak <= measure.most_mib)
    if measure.most_page_cache:
        more = statistics.median(run.more_page_cache or 0 for run in result.ours)
        most = measure.most_page_cache
        memory = beside_goal(f"{more:.1%} more page cache", f"{most:.0%}", more <= most)
    cells = [measure.name, measure.against, spread(result.ours), spread(result.peer), ratio, memory]
    return f"| {' | '.join(cells)} |"


def hardware(folder: Path, program: Path) -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    name = "".join(re.findall(r"model name\s*: (.*)", cpu)[:1]) or platform.machine()
    simd = next((each for each in ("avx512f", "avx2", "asimd") if each in cpu), "no SIMD")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    disk = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", folder], text=True).strip()
    [libfuse] = re.findall(
        r"=> (\S*libfuse3\.so\S*)", subprocess.check_output(["ldd", program], text=True)
    )
    return (
        f"{name}, {os.cpu_count()} cores, {simd}; {memory:.0f} GiB; {disk}; "
        f"Linux {platform.release()}; {Path(libfuse).resolve().name}"
    )


@contextmanager
def chatter_into(log: Path) -> Iterator[None]:
    """The peers' progress bars and logs would bury the table."""
    kept = [os.dup(1), os.dup(2)]
    try:
        with open(log, "a") as file:
            for number in (1, 2):
                os.dup2(file.fileno(), number)
        yield
    finally:
        sys.stdout.flush()
        for number, original in enumerate(kept, 1):
            os.dup2(original, number)
            os.close(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_folder = Path(tempfile.gettempdir()) / "graftfs-bench"
    parser.add_argument("--folder", type=Path, default=default_folder, help="keeps the models")
    parser.add_argument("--only", default="", metavar="REGEX", help="for the measures' names")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--program", type=Path, default=BUILD / "graftfs")
    options = parser.parse_args()
    rig = Rig(options.program.resolve(), options.folder.resolve())
    print(hardware(rig.folder, rig.program), end="\n\n")
    if re.search(options.only, "kernels"):
        print(
            kernel_rates.table(kernel_rates.measure(BUILD / "bench" / "kernel_bench")), end="\n\n"
        )

    print("| measure | against | graftfs, s | peer, s | ratio (goal) | memory (goal) |")
    print("|---|---|--:|--:|---|---|", flush=True)
    for measure in Measures(rig).all():
        if re.search(options.only, measure.name):
            with chatter_into(rig.folder / "log"):
                result = compare(measure, options.repeats)
            print(row(result), flush=True)


if __name__ == "__main__":
    main()
