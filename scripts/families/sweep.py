"""Runs each job on a family, and judges it: a view works, or graftfs has said why not."""

import contextlib
import enum
import io
import re
import shutil
import subprocess
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from families.damage import DAMAGE, damaged
from families.jobs import TRANSFORMERS_JOBS
from families.mlx_jobs import MLX_JOBS, from_mlx_trial
from families.tiny import Family
from families.trial import Subject, Trial

JOBS = {"transformers": TRANSFORMERS_JOBS | {"from-mlx": from_mlx_trial}, "mlx-lm": MLX_JOBS}
LOADER_OF = {job: loader for loader, jobs in JOBS.items() for job in jobs}
LOADER_OF |= dict.fromkeys(DAMAGE, "transformers")
LOADERS = "transformers", "vLLM", "SGLang", "mlx-lm"


class Verdict(enum.StrEnum):
    RIGHT = "right"
    MOSTLY_PLAIN = "mostly plain"  # Right, and graftfs says that it left most weights alone.
    TEXT_ONLY = "text only"  # Right, and graftfs says that the source had lost its towers.
    LOADERS_BUG = "loader's bug"  # Warned of, and the loader's own tool fails alike.
    WARNED = "warned"
    REFUSED = "refused"
    SILENT = "broken in silence"
    FALSE_ALARM = "false alarm"
    MISSED = "missed"  # The source's damage is not reported.
    NOT_APPLICABLE = "not applicable"


# The words of the warnings that a right view may have.
ADVICE = {"left most weights alone": Verdict.MOSTLY_PLAIN, "takes only text": Verdict.TEXT_ONLY}
FAULTS = Verdict.SILENT, Verdict.FALSE_ALARM


@dataclass
class Outcome:
    family: str
    job: str
    verdict: Verdict
    detail: str = ""


def failure_of(action: Callable[[], object]) -> str:
    """Empty if it succeeds. The libraries' progress bars are dropped."""
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            action()
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1].name
        return " ".join(f"{type(error).__name__} in {place}: {error}".split())[:300]
    return ""


def concerns(warning: str, loader: str) -> bool:
    """A warning that names only other loaders says nothing of this one."""
    return loader in warning or not any(other in warning for other in LOADERS)


def judge(trial: Trial, loader: str, program: Path, view: Path) -> tuple[Verdict, str]:
    command = [program, "export", trial.source, view, *trial.flags, "--cache-size", "0"]
    command += ["--umask", "022"]  # Or the private shards that safetensors saves bring a warning.
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    if done.returncode != 0:
        return Verdict.REFUSED if done.returncode == 2 else Verdict.SILENT, done.stderr.strip()
    lines = done.stderr.splitlines()
    warnings = [line for line in lines if "warning" in line]
    warnings = [line for line in warnings if concerns(line, loader) or "left most" in line]
    advice = {line: ADVICE[words] for line in warnings for words in ADVICE if words in line}
    warnings = [line for line in warnings if line not in advice]
    failure = failure_of(lambda: trial.check(view))
    if not failure and warnings:
        return Verdict.FALSE_ALARM, warnings[0]
    if not failure:
        return next(((verdict, line) for line, verdict in advice.items()), (Verdict.RIGHT, ""))
    if not warnings:
        return Verdict.SILENT, failure
    theirs, make = view.with_name("reference"), trial.reference
    made = make is not None and not failure_of(lambda: make(view, theirs))
    fails_alike = made and failure_of(lambda: trial.check(theirs)).startswith(failure.split(":")[0])
    return Verdict.LOADERS_BUG if fails_alike else Verdict.WARNED, f"{warnings[0]} ({failure})"


def judge_damage(subject: Subject, kind: str, program: Path) -> tuple[Verdict, str]:
    folder = damaged(subject, kind)
    command = [program, "plan", folder, "--for", "transformers"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    if done.returncode == 2 and re.search("--allow (missing-weights|weight-shape)", done.stderr):
        return Verdict.RIGHT, ""
    if failure := failure_of(lambda: subject.load(folder)):
        return Verdict.MISSED, failure
    return Verdict.NOT_APPLICABLE, "transformers does without it"


def run_job(subject: Subject, job: str, program: Path) -> Outcome:
    if job in DAMAGE:
        return Outcome(subject.family.name, job, *judge_damage(subject, job, program))
    loader, trials = LOADER_OF[job], []
    if failure := failure_of(lambda: trials.append(JOBS[loader][job](subject))):
        return Outcome(subject.family.name, job, Verdict.NOT_APPLICABLE, failure)
    try:
        verdict = judge(trials[0], loader, program, subject.folder / "view")
        return Outcome(subject.family.name, job, *verdict)
    finally:
        for name in ("view", "reference"):
            shutil.rmtree(subject.folder / name, ignore_errors=True)


def sweep_family(family: Family, jobs: list[str], program: Path, folder: Path) -> list[Outcome]:
    subject = Subject(family, folder / family.name)
    if failure := failure_of(lambda: subject.f32):
        return [Outcome(family.name, job, Verdict.NOT_APPLICABLE, failure) for job in jobs]
    return [run_job(subject, job, program) for job in jobs]
