"""Which stored tensor is which in memory, as rules that are learned from the pairs of names."""

import itertools
import re
from typing import Any

from families.outline import Outline, operations
from families.table import Facts

Words = tuple[str, ...]
NUMBERS = "ijklmn"


def with_fields(*names: str) -> list[Words]:
    """The numbers that all the names share become {i}, {j} and so on."""
    split = [name.split(".") for name in names]
    places = [[at for at, word in enumerate(words) if word.isdigit()] for words in split]
    for field, row in zip(NUMBERS, zip(*places, strict=False), strict=False):
        if len({words[at] for words, at in zip(split, row, strict=True)}) > 1:
            break
        for words, at in zip(split, row, strict=True):
            words[at] = "{" + field + "}"
    return [tuple(words) for words in split]


def renamed(rules: dict[Words, Words], name: Words) -> Words:
    """By the rule for the longest start of the name."""
    for length in range(len(name), -1, -1):
        if name[:length] in rules:
            return rules[name[:length]] + name[length:]
    return name


def shared_ending(old: Words, new: Words) -> int:
    pairs = zip(reversed(old), reversed(new), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def learn_rules(pairs: dict[Words, Words]) -> dict[Words, Words]:
    """Each rule is the shortest that spoils no name which was right before it."""
    rules: dict[Words, Words] = {}
    for old, new in sorted(pairs.items(), key=lambda p: (len(p[0]) - shared_ending(*p), p)):
        if renamed(rules, old) == new:
            continue
        right = [name for name in pairs if renamed(rules, name) == pairs[name]] + [old]
        for kept in range(min(shared_ending(old, new), len(old) - 1), -1, -1):
            tried = rules | {old[: len(old) - kept]: new[: len(new) - kept]}
            if all(renamed(tried, name) == pairs[name] for name in right):
                rules = tried
                break
    return rules


def targets_of(target: str, converter: Any) -> list[str]:
    """All the tensors in memory that a converter fills, given the first."""
    first, *others = converter.target_patterns
    start, _, end = target.rpartition(first)
    return [target, *(start + other + end for other in others)]


def derive_names(outline: Outline) -> Facts:
    pairs = {with_fields(name)[0]: with_fields(name)[0] for name in outline.memory}
    moves: dict[str, tuple[int, Any]] = {}
    parts: dict[str, dict[int, str]] = {}
    for name, tensor in outline.stored.items():
        target, converter = outline.target(name)
        if target not in outline.memory:
            continue
        sources = converter.source_patterns if converter else []
        place = next((i for i, each in enumerate(sources) if re.search(each, name)), 0)
        if "MergeModulelist" in operations(converter):
            holder, _, part, _ = name.rsplit(".", 3)
            stack = target.rpartition(".")[2]
            place = next(i for i, each in enumerate(sources) if f".{part}." in each)
            parts.setdefault(stack, {})[place] = part
            name = f"{holder}.{stack}"
        elif converter and tensor.ndim > 1 and name != target and ".experts." not in name:
            old, *new = map(".".join, with_fields(name, *targets_of(target, converter)))
            moves[old] = place, new if len(new) > 1 else new[0]
            continue
        elif converter:
            continue
        stored, in_memory = with_fields(name, target)
        pairs[stored] = in_memory

    renames = {old: new for old, (_, new) in sorted(moves.items(), key=lambda move: move[1][0])}
    rules = learn_rules(pairs)
    for start in sorted(rules, key=lambda words: (-len(words), words)):
        rest = () if start in pairs else ("*",)
        renames[".".join(start + rest)] = ".".join(rules[start] + rest)
    expert_parts = {stack: [names[i] for i in sorted(names)] for stack, names in parts.items()}
    by_name = [
        each
        for each in outline.converters
        if each.source_patterns[0].endswith(".weight") and "MergeModulelist" not in operations(each)
    ]
    usual = {"gate_up_proj": ["gate_proj", "up_proj"]}
    return {
        "prefix": outline.model.base_model_prefix,
        "renames": renames,
        "expert_parts": {k: v for k, v in expert_parts.items() if v != usual.get(k, [k])},
        "converts_into": {each.target_patterns[0]: len(each.target_patterns) for each in by_name},
        "stacks_experts": bool(parts),
        "reads_only_stacks": not parts
        and any(".experts." in name and each.ndim == 3 for name, each in outline.memory.items()),
    }
