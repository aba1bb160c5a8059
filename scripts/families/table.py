"""Reads and writes the architecture table, and words sets of names as its patterns."""

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

Facts = dict[str, Any]

FOLDER = Path(__file__).resolve().parents[2] / "overlay/model/architectures"
COMMON: Facts = json.loads((FOLDER / "written.json").read_text())["*"]
WIDTH = 100


@cache
def expression(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        return re.compile(pattern[3:])
    return re.compile(re.escape(pattern).replace(r"\*", ".*"))


def is_common(name: str, *marks: str) -> bool:
    """Whether the common decoder gives the name one of these marks."""
    return any(expression(each).fullmatch(name) for mark in marks for each in COMMON[mark])


def shape_of(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def patterns_for(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """For each name, its shortest ending that none of the others has."""
    shapes = {shape_of(name) for name in names}
    rivals = {shape_of(name) for name in others} - shapes
    patterns = set()
    for shape in shapes:
        words = shape.split(".")
        least = 2 if words[-1] in ("weight", "bias") else 1
        starts = (start for start in range(len(words) - least, 0, -1) if words[start] != "*")
        endings = ("*." + ".".join(words[start:]) for start in starts)
        free = (each for each in endings if not any(map(expression(each).fullmatch, rivals)))
        patterns.add(next(free, shape))
    return sorted(patterns)


def pretty(value: Any, indent: int, taken: int) -> str:
    """JSON with each value on one line, if it fits beside the `taken` columns."""
    if len(line := json.dumps(value)) + taken < WIDTH or not isinstance(value, dict | list):
        return line
    margin = " " * (indent + 1)
    if isinstance(value, list):
        lines = [margin + pretty(item, indent + 1, indent + 1) for item in value]
    else:
        leads = (f"{margin}{json.dumps(key)}: " for key in value)
        pairs = zip(leads, value.values(), strict=True)
        lines = [lead + pretty(item, indent + 1, len(lead)) for lead, item in pairs]
    return line[0] + "\n" + ",\n".join(lines) + "\n" + " " * indent + line[-1]


def table_text(table: dict[str, Facts]) -> str:
    return pretty(dict(sorted(table.items(), key=lambda entry: entry[0].lower())), 0, 0) + "\n"
