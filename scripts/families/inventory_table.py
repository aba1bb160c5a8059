"""Writes the inventories of all families as inventory.json, where a part lists only what differs
from the most similar one."""

import contextlib
import importlib
import inspect
import json
import re
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, PreTrainedModel

from families.derive_inventory import derive_inventory
from families.outline import Outline
from families.probes import Prober, Survey, quick_builds, sections_of
from families.table import Facts
from families.tiny import Family

HEAD = re.compile(r"(score|classifier|qa_outputs)\.weight")
COMMON_DECODER = "LlamaForCausalLM"


@dataclass
class Inventory:
    # Each as its class, its facts, and the rest of its row in `parts`. The first has the heads.
    parts: list[tuple[str, Facts, list[str]]]
    facts: Facts


def kin_of(family: Family, survey: Survey) -> dict[str, str]:
    """The other classes that save the same backbone, each with the weight of its task's head."""
    config = family.config()
    prefix = family.model_class.base_model_prefix + "."
    first = survey.samples[0].shapes
    names = (name for name in first if survey.owners[name][0] and name not in survey.in_memory)
    backbone = {name.removeprefix(prefix): first[name] for name in names}
    kin = {}
    for name, each in vars(importlib.import_module(family.model_class.__module__)).items():
        is_model = isinstance(each, type) and issubclass(each, PreTrainedModel)
        if is_model and each.config_class is type(config) and name != family.name:
            with contextlib.suppress(Exception):  # It may be abstract, or need other settings.
                saved = Outline(Family(name, family.model_type, family.kind), config).saved
                shapes = {k.removeprefix(prefix): tuple(v.shape) for k, v in saved.items()}
                if backbone and backbone.items() <= shapes.items():
                    kin[name] = next(filter(HEAD.fullmatch, saved), "")
    return kin


def pattern_of(expression: str) -> str:
    """A config may decide which layers it names, so a number stands for any."""
    if "(?" in expression:  # RE2 does not look around.
        return "*"
    return "re:.*(?:" + re.sub(r"(?<=\.)\d+", r"\\d+", expression) + ").*"


def unseen_modules(family: Family, survey: Survey) -> list[str]:
    """A pattern for the layers that the class's code can build, and that no sample had."""
    source = inspect.getsource(importlib.import_module(family.model_class.__module__))
    built = re.findall(r"self\.(\w+) = \(?\s*[\w.]*(?:Linear|Norm|Conv|Embedding\b)\w*\(", source)
    unseen = set(built).difference(*(name.split(".") for name in survey.owners))
    unseen = {each for each in unseen if "rotary" not in each}
    return [rf"\.({'|'.join(sorted(unseen))})\."] if unseen else []


def inventory_from(prober: Prober, survey: Survey) -> Inventory:
    family, found = prober.family, derive_inventory(prober, survey)
    free = {
        f"{path}{key}."
        for path, section in sections_of(family.config())
        for key, kind in section.sub_configs.items()
        if kind is AutoConfig or "CONFIG_MAPPING" in type(section).__post_init__.__code__.co_names
    }
    parts = [(family.name, found.pop(("", "", "", ""), {}), ["", ""])]
    for (name, section, model_type, prefix), facts in sorted(found.items()):
        row = [prefix, section.removesuffix("."), *[model_type] * (section in free)]
        parts.append((name, facts, row))
    ignored = {*survey.ignored, *unseen_modules(family, survey)}
    more = {"kin": kin_of(family, survey), "ignored": sorted(set(map(pattern_of, ignored)))}
    return Inventory(parts, {key: value for key, value in more.items() if value})


def inventory_of(family: Family) -> Inventory | bool:
    """False for a class that needs another library, or does not build small."""
    with quick_builds():
        try:
            prober = Prober(family)
            prober.shapes(prober.base)
        except Exception:
            return False
        return inventory_from(prober, prober.run())


def patch_from(old: Facts, new: Facts) -> Facts:
    return {key: new.get(key) for key in sorted(old | new) if old.get(key) != new.get(key)}


def inventory_table(inventories: dict[Family, Any]) -> dict[str, Facts]:
    table: dict[str, Facts] = {}
    parts: dict[str, Facts] = {}

    def name_of(model_class: str, facts: Facts) -> str:
        costs = {name: len(json.dumps(patch_from(each, facts))) for name, each in parts.items()}
        like = min(costs, key=lambda name: costs[name], default="")
        if like and parts[like] == facts:
            return like
        name = f"{model_class}/{sum(each.startswith(model_class + '/') for each in parts)}"
        is_near = like and costs[like] + len(like) < len(json.dumps(facts))
        table[name] = {"like": like} | patch_from(parts[like], facts) if is_near else facts
        parts[name] = facts
        return name

    keys: dict[Family, str] = {}
    for family in (each for each in inventories if inventories[each]):
        keys[family] = family.name if family.model_type in keys.values() else family.model_type
    # Plain decoders go first, so that the models which hold one can name it.
    for family in sorted(keys, key=lambda f: (f.name != COMMON_DECODER, len(inventories[f].parts))):
        own = inventories[family]
        rows = [[name_of(name, facts), *row] for name, facts, row in own.parts]
        table[keys[family]] = {"class": family.name, "model_type": family.model_type, "parts": rows}
        table[keys[family]] |= own.facts
    return table
