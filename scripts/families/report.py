"""The table in results.tsv, which has a row for each family and a column for each job.

A family is named by its model_type, and a further class of the same type by its own name.
"""

import importlib.metadata
from collections import Counter
from pathlib import Path

from families.sweep import LOADER_OF, Verdict
from families.tiny import Family, all_families

TABLE = Path(__file__).resolve().with_name("results.tsv")
CELLS = {
    Verdict.RIGHT: "right",  # With no warning about this loader.
    Verdict.MOSTLY_PLAIN: "plain",  # Right, with a warning that most weights stay unquantized.
    Verdict.TEXT_ONLY: "text",  # Right for text, with a warning that mlx-lm left out the towers.
    # The loader fails, graftfs warns of it, and it fails alike on its reference tool's output.
    Verdict.LOADERS_BUG: "bug",
    Verdict.WARNED: "warned",  # The view is wrong, and graftfs says so.
    Verdict.REFUSED: "refused",
    Verdict.SILENT: "SILENT",
    Verdict.FALSE_ALARM: "FALSE ALARM",
    Verdict.MISSED: "missed",  # transformers trips over the damage, and graftfs does not report it.
    Verdict.NOT_APPLICABLE: "-",  # The job cannot be set up without graftfs either.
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


def table_text(results: Results) -> str:
    loaders = [f"{each} {importlib.metadata.version(each)}" for each in LOADER_OF.values()]
    rows = [[label_of(family), *cells_of(verdicts)] for family, verdicts in results.items()]
    rows.sort(key=lambda row: row[0].lower())
    rows = [["family", *LOADER_OF], ["loader", *loaders], *rows]
    return "".join("\t".join(row) + "\n" for row in rows)


def recorded() -> dict[str, tuple[str, ...]]:
    """The table's cells, by label."""
    rows = (line.split("\t") for line in TABLE.read_text().splitlines())
    return {label: tuple(cells) for label, *cells in rows}
