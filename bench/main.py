"""Runs graftfs and its peer in turn for each measure, and prints Markdown tables of the medians."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import kernel_rates
import models
from chart import HEADLINES, chart, times
from measures import Measure, Measures
from release_measures import release_measures
from rig import Rig, Run
from training_measures import training_measures

BUILD = Path(__file__).resolve().parent.parent / "build"
HEADING = """| measure | against | graftfs, s | peer, s | ratio | runs | memory |
|---|---|--:|--:|--:|--:|---|"""


@dataclass(frozen=True)
class Result:
    measure: Measure
    ours: list[Run]
    peer: list[Run]

    @property
    def ratio(self) -> float:
        return median(self.peer) / median(self.ours)

    @property
    def peak_mib(self) -> float:
        return max(run.private_bytes or run.peak_bytes for run in self.ours) / 2**20

    @property
    def more_page_cache(self) -> float:
        return max(0, statistics.median(run.more_page_cache or 0 for run in self.ours))

    @property
    def written_bytes(self) -> int:
        return max(run.written_bytes or 0 for run in self.ours)


def median(runs: list[Run]) -> float:
    return statistics.median(run.figure for run in runs)


def compare(measure: Measure, repeats: int | None) -> Result:
    result = Result(measure, [], [])
    ours = repeats or measure.repeats
    peer = repeats or measure.peer_repeats or ours
    sides = [(measure.ours, result.ours, ours), (measure.peer, result.peer, peer)]
    for repeat in range(ours):
        # Each run gets other memory than the one before, which in strict turns can favour a side.
        for side, runs, count in sides[:: -1 if repeat % 2 else 1]:
            if len(runs) < count:
                runs.append(side())
    return result


def spread(runs: list[Run]) -> str:
    figures = [run.figure for run in runs]
    if runs[0].computed_bytes is not None:
        return f"{median(runs):.2f} GB"
    extremes = f" ({min(figures):.2f}–{max(figures):.2f})" if len(runs) > 1 else ""
    return f"{median(runs):.2f}{extremes}"


def row(result: Result) -> str:
    measure, ours = result.measure, result.ours[0]
    memory = [f"{result.peak_mib:.0f} MiB"] if result.peak_mib else []
    if measure.most_page_cache or ours.written_bytes is not None:
        memory.append(f"{result.more_page_cache:.1%} more page cache")
    if ours.written_bytes is not None:
        memory.append(f"{result.written_bytes:,} bytes written")
    ratio = times(result.ratio)
    if ours.computed_bytes is not None:
        ratio = f"{times(1 / result.ratio)} as many"
    runs = "/".join(dict.fromkeys(str(len(side)) for side in (result.ours, result.peer)))
    cells = [measure.name, measure.against, spread(result.ours), spread(result.peer), ratio, runs]
    return f"| {' | '.join(cells)} | {', '.join(memory)} |"


def misses(result: Result) -> Iterator[str]:
    measure = result.measure
    if measure.goal and result.ratio < measure.goal:
        yield f"{times(result.ratio)}, for a goal of {times(measure.goal)}"
    if measure.most_seconds and median(result.ours) > measure.most_seconds:
        yield f"{median(result.ours):.1f} s, for a goal of {measure.most_seconds} s"
    if measure.most_mib and result.peak_mib > measure.most_mib:
        yield f"{result.peak_mib:.0f} MiB, for a goal of {measure.most_mib} MiB"
    if measure.most_page_cache and result.more_page_cache > measure.most_page_cache:
        most = measure.most_page_cache
        yield f"{result.more_page_cache:.1%} more page cache, for a goal of {most:.0%}"
    if result.written_bytes:
        yield f"{result.written_bytes:,} bytes written, for a goal of none"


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


class Report:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.missed: list[str] = []
        self.failed: list[str] = []
        self.ratios: dict[str, float] = {}

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """A failure is noted, and does not end the run."""
        with chatter_into(self.log):
            start = time.perf_counter()
            try:
                yield
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                self.failed.append(f"{name}: {error!r}")
            print(f"{time.perf_counter() - start:.0f} s for {name}")

    def section(self, title: str, measures: list[Measure], repeats: int | None) -> None:
        if measures:
            print(f"\n## {title}\n\n{HEADING}", flush=True)
        for measure in measures:
            line = f"| {measure.name} | {measure.against} | failed | | | | |"
            with self.attempt(measure.name):
                result = compare(measure, repeats)
                line = row(result)
                self.ratios[measure.name] = result.ratio
                self.missed += [f"{measure.name}: {miss}" for miss in misses(result)]
            print(line, flush=True)

    def finish(self) -> None:
        for title, lines in {
            "Missed goals": self.missed,
            f"Failed; see {self.log}": self.failed,
        }.items():
            if lines:
                print(f"\n## {title}\n", *(f"- {line}" for line in lines), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_folder = Path(tempfile.gettempdir()) / "graftfs-bench"
    parser.add_argument("--folder", type=Path, default=default_folder, help="keeps the models")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="for names of measures or tables"
    )
    parser.add_argument(
        "--all", action="store_true", help="adds the extra measures, which are slow"
    )
    parser.add_argument(
        "--chart", type=Path, metavar="SVG", help="draws the headline measures, and runs no others"
    )
    parser.add_argument("--repeats", type=int, help="in place of each measure's own number")
    parser.add_argument("--tiny", action="store_true", help="uses tiny models, to try the scripts")
    parser.add_argument("--program", type=Path, default=BUILD / "graftfs")
    parser.add_argument("--kernels", type=Path, default=BUILD / "bench" / "kernel_bench")
    options = parser.parse_args()
    start, folder = time.perf_counter(), options.folder.resolve()
    rig = Rig(options.program.resolve(), folder / "tiny" if options.tiny else folder, options.tiny)
    report = Report(rig.folder / "log")
    print(hardware(rig.folder, rig.program), flush=True)

    size = models.TINY if options.tiny else models.Size()
    measures = Measures(rig, size)
    tables = measures.tables()
    tables.append(("A release", partial(release_measures, measures)))
    tables.append(("Training checkpoints", partial(training_measures, rig, size)))
    if options.chart:
        # Only listing the measures of these would make large models.
        tables = [each for each in tables if each[0] not in ("Chains and large plans", "Repacking")]
        options.only = f"^({'|'.join(map(re.escape, HEADLINES))})$"
    for title, group in tables:
        chosen: list[Measure] = []
        with report.attempt(f"the models for {title}"):
            chosen = [
                measure
                for measure in group()
                if (options.all or not measure.is_extra)
                and any(re.search(options.only, text) for text in (measure.name, title))
            ]
        report.section(title, chosen, options.repeats)
    if re.search(options.only, "Kernels"):
        rows: list[kernel_rates.Row] = []
        with report.attempt("Kernels"):
            rows = kernel_rates.measure(options.kernels)
        print(f"\n## Kernels\n\n{kernel_rates.table(rows)}")
    if options.chart and not report.failed:
        options.chart.write_text(chart(report.ratios))
    report.finish()
    print(f"\nThe run took {(time.perf_counter() - start) / 60:.1f} minutes.")
    sys.exit(1 if report.failed else 0)


if __name__ == "__main__":
    main()
