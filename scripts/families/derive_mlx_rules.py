"""How to undo what mlx-lm does to a family's tensors. mlx_rules.h explains the table.

Each stored tensor gets values from a range of its own, so that each of mlx-lm's shows what it was
made of. The first program that gives the stored tensors back becomes their rule.
"""

import contextlib
import importlib.util
import re
import tempfile
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import MODEL_REMAPPING

from families.mlx_download import for_mlx_lm, loaded_by_mlx, published_tensors, variants_of
from families.table import Facts
from families.tiny import Family, all_families
from families.trial import Subject

Arrays = list[Any]
RANGE = 4

WORDS: dict[str, Callable[[Arrays], Arrays]] = {
    "turn": lambda arrays: [each.swapaxes(-1, -2) for each in arrays],
    "turn_first": lambda arrays: [arrays[0].swapaxes(-1, -2), *arrays[1:]],
    "join": lambda arrays: [np.concatenate(arrays, -2)],
    "alternate": lambda a: [np.stack(a, 2).reshape(len(a[0]), -1, *a[0].shape[2:])],
    "unstack": lambda arrays: list(*arrays),
    "flatten": lambda arrays: [each.reshape(-1, each.shape[2]) for each in arrays],
    "channels": lambda arrays: [np.moveaxis(each, -1, 1) for each in arrays],
    "vector": lambda arrays: [each.reshape(1) for each in arrays],
    "less_one": lambda arrays: [each - 1 for each in arrays],
}
PROGRAMS = ["", "less_one", "vector", "unstack", "join", "turn", "channels", "turn join"]
PROGRAMS += ["join turn", "alternate", "alternate turn", "turn_first join flatten"]

SSM_ROWS = "mamba_d_ssm," * 2 + "mamba_n_groups*mamba_d_state," * 2 + "mamba_n_heads"
FALCON_FACTORS = {
    "model.embed_tokens.weight": "/embedding_multiplier",
    "lm_head.weight": "/lm_head_multiplier",
    ".self_attn.q_proj.weight": "/attention_in_multiplier",
    ".self_attn.k_proj.weight": "/attention_in_multiplier",
    ".self_attn.o_proj.weight": "/attention_out_multiplier",
    ".mamba.in_proj.weight": f"/ssm_in_multiplier /ssm_multipliers:{SSM_ROWS}",
    ".mamba.out_proj.weight": "/ssm_out_multiplier",
    ".feed_forward.gate_proj.weight": "/mlp_multipliers/0",
    ".feed_forward.down_proj.weight": "/mlp_multipliers/1",
}


def in_place(programs: dict[str, str]) -> Facts:
    return {"rules": {name: f"{name} {program}" for name, program in programs.items()}}


def tower(patches: str, own: str = "", usual: str = "") -> Facts:
    """As mlx-vlm keeps it."""
    return in_place({patches: "channels"}) | {"prefixes": {own: usual} if own else {}}


QWEN_PATCHES = "patch_embed.proj.weight"
# What following a tiny model's values cannot show.
WRITTEN: dict[str, Facts] = {
    "ernie4_5_moe": {"zeros": ["e_score_correction_bias"]},
    "falcon_h1": in_place(FALCON_FACTORS),
    "gemma3": tower("patch_embedding.weight"),
    "llava": tower("patch_embedding.weight"),
    "minimax_m3_vl": {"text_type": True},  # Its class for text reads other names.
    "mistral3": tower("patch_conv.weight", "vision_tower.vision_model.", "vision_tower."),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), tower(QWEN_PATCHES, "vision_tower.", "visual.")),
    **dict.fromkeys(
        ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        tower(QWEN_PATCHES, "vision_tower.", "model.visual."),
    ),
}
# transformers turns their stacks only if the shape shows that it must.
TURNED_BY_SHAPE = {"qwen3_vl_moe"}


def cut(name: str) -> tuple[str, str]:
    """The start of a name, and what follows its layer's number or else its module."""
    found = re.fullmatch(r"(.*?\.)\d+(\..*)", name) or re.fullmatch(r"(.*\.)(.*)", name)
    assert found, name
    return found[1], re.sub(r"(?<=\.experts\.)\d+", "#", found[2])


def in_order(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))


def program_for(sources: Arrays, targets: Arrays) -> str | None:
    for program in PROGRAMS:
        with contextlib.suppress(ValueError, IndexError, TypeError):
            arrays = sources
            for word in program.split():
                arrays = WORDS[word](arrays)
            pairs = zip(arrays, targets, strict=True)
            if all(a.shape == b.shape and np.allclose(a, b, 0, 1e-3) for a, b in pairs):
                is_convolution = program == "turn" and sources[0].shape[-1] == 1
                return "channels" if is_convolution else program
    return None


def shortened(starts: dict[str, str]) -> dict[str, str]:
    """Each pair without its common end, if that still gives every start its own."""
    prefixes = {}
    for own, usual in starts.items():
        left, right = own.split(".")[:-1], usual.split(".")[:-1]
        while len(left) > 1 and right and left[-1] == right[-1]:
            left, right = left[:-1], right[:-1]
            old, new = ("".join(f"{word}." for word in each) for each in (left, right))
            if any(new + k[len(old) :] != v for k, v in starts.items() if k.startswith(old)):
                break
            own, usual = old, new
        if own != usual:
            prefixes[own] = usual
    return prefixes


def groups_of(made: dict[str, Any], names: list[str]) -> dict[frozenset[str], set[str]]:
    """mlx-lm's tensors, by the stored ones that they were made of."""
    groups: dict[frozenset[str], set[str]] = {}
    for name, array in made.items():
        places = np.unique(array.ravel()[:: max(1, array.size // 997)] // RANGE)
        groups.setdefault(frozenset(names[int(place)] for place in places), set()).add(name)
    return groups


def add_facts(facts: Facts, subject: Subject) -> None:
    kind, tensors = subject.family.model_type, published_tensors(subject)
    tensors = {k: RANGE * n + 1 + torch.rand(v.shape) for n, (k, v) in enumerate(tensors.items())}
    # The multipliers would hide where a value came from.
    config = subject.folder / "published/config.json"
    ones = r'multipliers?": (\[.*?\]|[\d.]+)'
    config.write_text(re.sub(ones, lambda m: re.sub(r"[\d.]+", "1.0", m[0]), config.read_text()))
    model, settings = loaded_by_mlx(subject, tensors)
    made = {k: np.array(v.astype(mx.float32)) for k, v in tree_flatten(model.parameters())}
    starts = {}
    for stored, own in groups_of(made, list(tensors)).items():
        targets = in_order(set(stored))
        for sources in permutations(own) if len(own) == 2 else [tuple(in_order(own))]:
            wanted = [tensors[name].numpy() for name in targets]
            if (program := program_for([made[name] for name in sources], wanted)) is not None:
                break
        else:
            raise LookupError(f"no program makes {targets[0]}")
        start, end = cut(targets[0])
        starts[cut(sources[0])[0]] = start
        ends = " ".join(dict.fromkeys(cut(name)[1] for name in sources))
        if not end.startswith("."):
            ends = end = ".".join(targets[0].replace("language_", "").split(".")[-3:])
        if kind in TURNED_BY_SHAPE:
            program = program.replace("turn", "turn_oblong")
        if program or ends != end:
            facts["rules"][ends] = f"{end} {program}".strip()

    if "text_config" in settings:
        # The head may be tied in the tiny model, and not in others.
        if all(name.startswith("language_model.") for name in made):
            is_kept = any(name.startswith("language_model.") for name in tensors)
            starts["language_model.lm_head."] = "language_model." * is_kept + "lm_head."
        inner = settings["text_config"]["model_type"]
        if not has_class_for_text(inner):
            inner = type(getattr(model, "language_model", model)).__module__.rpartition(".")[2]
        facts["text_type"] = inner if has_class_for_text(inner) else True
    facts["prefixes"] |= shortened(starts)
    facts["one_way"] = for_mlx_lm(kind, tensors).keys() != tensors.keys()


def has_class_for_text(model_type: str) -> bool:
    families = all_families().values()
    return any(f.model_type == model_type and f.name.endswith("ForCausalLM") for f in families)


def mlx_has(model_type: str) -> bool:
    module = MODEL_REMAPPING.get(model_type, model_type)
    return "." not in module and bool(importlib.util.find_spec(f"mlx_lm.models.{module}"))


def mlx_rules_of(family: Family) -> Facts:
    """Empty if mlx-lm does not read the family as transformers has it, or no rule explains it."""
    if not mlx_has(family.model_type):
        return {}
    facts: Facts = {"prefixes": {}, "rules": {}}
    for variant in variants_of(family):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                add_facts(facts, Subject(variant, Path(scratch)))
            except (Exception, SystemExit) as error:
                print(f"{family.model_type}: {' '.join(repr(error).split())[:150]}", flush=True)
                return {}
    for key, more in WRITTEN.get(family.model_type, {}).items():
        facts[key] = facts[key] | more if isinstance(more, dict) else more
    facts["prefixes"] = dict(sorted(facts["prefixes"].items(), reverse=True))
    facts["rules"] = dict(sorted(facts["rules"].items()))
    return facts


def mlx_table(found: dict[Family, Facts]) -> dict[str, Facts]:
    table = {family.model_type: facts for family, facts in found.items() if facts}
    table["gemma3n"] = {"text_type": "gemma3n_text"}  # Its towers do not build without timm.
    for facts in list(table.values()):
        if isinstance(inner := facts.get("text_type"), str) and inner not in table:
            table[inner] = {"rules": facts.get("rules"), "one_way": True}
    for other, usual in MODEL_REMAPPING.items():
        if usual in table and not any(family.model_type == other for family in found):
            table[other] = table[usual]
    return {kind: {k: v for k, v in facts.items() if v} for kind, facts in table.items()}
