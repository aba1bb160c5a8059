"""The table of docs/families.md, which has a row for each set of families that fare alike."""

import importlib.metadata
from collections import Counter
from pathlib import Path

from families.sweep import LOADER_OF, Verdict
from families.tiny import Family, all_families

PAGE = Path(__file__).resolve().parents[2] / "docs/families.md"
CELLS = {
    Verdict.RIGHT: "✓",
    Verdict.MOSTLY_PLAIN: "plain",
    Verdict.TEXT_ONLY: "text",
    Verdict.LOADERS_BUG: "bug",
    Verdict.WARNED: "warned",
    Verdict.REFUSED: "refused",
    Verdict.SILENT: "**silent**",
    Verdict.FALSE_ALARM: "**false alarm**",
    Verdict.MISSED: "missed",
    Verdict.NOT_APPLICABLE: "",
}

Results = dict[Family, dict[str, Verdict]]


def label_of(family: Family) -> str:
    """The model_type, or the class if an earlier one has that model_type."""
    first = next(each for each in all_families().values() if each.model_type == family.model_type)
    return family.model_type if first == family else family.name


def cells_of(verdicts: dict[str, Verdict]) -> tuple[str, ...]:
    return tuple(CELLS[verdicts[job]] for job in LOADER_OF)


def tally(results: Results, job: str) -> tuple[int, int, int]:
    """How many are right, how many fail by the loader's own bug, and how many were tried."""
    counts = Counter(verdicts[job] for verdicts in results.values())
    right = counts[Verdict.RIGHT] + counts[Verdict.MOSTLY_PLAIN] + counts[Verdict.TEXT_ONLY]
    return right, counts[Verdict.LOADERS_BUG], len(results) - counts[Verdict.NOT_APPLICABLE]


def table_rows(results: Results) -> list[list[str]]:
    versions = {loader: importlib.metadata.version(loader) for loader in set(LOADER_OF.values())}
    tallies = [tally(results, job) for job in LOADER_OF]
    rows = [
        ["families", *(f"`{job}`" for job in LOADER_OF)],
        ["---"] * (len(LOADER_OF) + 1),
        ["**loader**", *(f"{loader} {versions[loader]}" for loader in LOADER_OF.values())],
        ["**tried**", *(str(tried) for _, _, tried in tallies)],
        ["**right**", *(str(right) for right, _, _ in tallies)],
        ["**loader's bug**", *(str(bugs) for _, bugs, _ in tallies)],
        [
            "**right, of the rest**",
            *(f"{right / (tried - bugs):.1%}" for right, bugs, tried in tallies),
        ],
    ]
    alike: dict[tuple[str, ...], list[str]] = {}
    for family, verdicts in results.items():
        alike.setdefault(cells_of(verdicts), []).append(label_of(family))
    for cells, labels in sorted(
        alike.items(), key=lambda row: (not any(row[0]), -len(row[1]), row[0])
    ):
        rows.append([", ".join(sorted(labels, key=str.lower)), *cells])
    return rows


def page_with(results: Results) -> str:
    """The page's text with a new table, which is its end."""
    text = PAGE.read_text().partition("| families |")[0]
    return text + "".join(f"| {' | '.join(row)} |\n" for row in table_rows(results))


def documented() -> dict[str, tuple[str, ...]]:
    """The page's cells, by label."""
    lines = PAGE.read_text().partition("| families |")[2].splitlines()
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {label: tuple(cells) for labels, *cells in rows for label in labels.split(", ")}
