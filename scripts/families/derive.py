"""Gathers the facts of every family into the derived part of the architecture table."""

import contextlib

from families.derive_counts import derive_experts, derive_layers
from families.derive_mlx import derive_mlx
from families.derive_names import derive_names
from families.derive_weights import derive_weights
from families.outline import Outline
from families.table import COMMON, Facts
from families.tiny import Family

# A class that needs another library, or has no default config that builds, stays unknown.
UNBUILT: Facts = {"unbuilt": True}


def outline_of(family: Family) -> Outline | None:
    for config in (family.config, family.model_class.config_class):
        with contextlib.suppress(Exception):
            return Outline(family, config())
    return None


def facts_of(family: Family) -> Facts:
    """Only what differs from the common decoder."""
    if (outline := outline_of(family)) is None:
        return UNBUILT
    facts = derive_mlx(family)
    facts |= derive_names(outline) | derive_weights(outline)
    if outline.config.architectures:  # Only a tiny config has counts that are known.
        facts |= derive_layers(outline) | derive_experts(outline)
    return {key: value for key, value in facts.items() if value and value != COMMON.get(key)}


def table_of(facts: dict[Family, Facts]) -> dict[str, Facts]:
    """The first class of a model_type speaks for it. Another lists only where it differs."""
    table: dict[str, Facts] = {}
    for family, own in facts.items():
        if own == UNBUILT:
            continue
        usual = table.setdefault(family.model_type, own)
        keys = sorted(key for key in usual | own if usual.get(key) != own.get(key))
        if keys:
            table[family.name] = {key: own.get(key) for key in keys}
    return table
