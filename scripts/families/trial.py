"""One job on one family: what graftfs is asked, and how to tell that the result is right."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from families.running import distance, load
from families.tiny import Family

EXACT = 1e-3


class NotApplicable(Exception):
    """The job cannot be set up for the family, with or without graftfs."""


class Subject:
    """A family's tiny model, saved when it is first needed."""

    def __init__(self, family: Family, folder: Path) -> None:
        self.family, self.folder = family, folder

    def saved(self, dtype: torch.dtype) -> Path:
        folder = self.folder / str(dtype).removeprefix("torch.")
        if not (folder / "config.json").exists():
            self.family.random_model(self.family.config()).to(dtype).save_pretrained(folder)
        return folder

    @cached_property
    def f32(self) -> Path:
        return self.saved(torch.float32)

    @cached_property
    def bf16(self) -> Path:
        return self.saved(torch.bfloat16)

    def load(self, folder: Path) -> Any:
        return load(self.family, folder)


@dataclass
class Trial:
    source: Path
    flags: list[str]
    # Raises if the model in the folder is wrong.
    check: Callable[[Path], None]
    # Writes what the loader's own tool makes of the job, given the view to copy choices from.
    reference: Callable[[Path, Path], None] | None = None


def require_near(found: torch.Tensor, wanted: torch.Tensor, limit: float, what: str) -> None:
    if not (error := distance(found, wanted)) < limit:
        raise ValueError(f"{what} are off by {error:.3g}")


def require_mostly_near(found: torch.Tensor, wanted: torch.Tensor, limit: float) -> None:
    """For the median token, since the least error can send a token to another expert."""
    rows = zip(found.flatten(0, -2), wanted.flatten(0, -2), strict=True)
    ranked = sorted(rows, key=lambda pair: distance(*pair))
    require_near(*ranked[len(ranked) // 2], limit, "the logits")
