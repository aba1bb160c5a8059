"""What is indexed by layer or by expert: it is what changes when the config's count does."""

import re
from collections.abc import Iterator
from typing import Any

from families.outline import Outline
from families.table import Facts, is_common, patterns_for, shape_of

LAYERS, MORE_LAYERS, MANY_LAYERS = 4, 6, 48
EXPERTS, MORE_EXPERTS = 6, 10
LAYER_COUNT = re.compile(r"(\w*layers|n_layer|depth|num_blocks)")
EXPERT_COUNT = re.compile(r"num_experts|num_local_experts|n_routed_experts|moe_num_experts")
# The stacks that graftfs finds by their names alone.
USUAL_STACKS = re.compile(
    r"(text_config\.)?num_hidden_layers (?!.*(vis|vit|image|audio|speech|encoder)).*\.layers"
    r"|vision_config\.(num_hidden_layers|depth) .*(vision|visual).*"
    r"|audio_config\.num_hidden_layers .*audio.*"
)
ONLY_STACK = re.compile(r"num_hidden_layers \S*\b(layers?|h|blocks)")


def counts_in(settings: Facts, key: re.Pattern[str], value: int) -> Iterator[list[str]]:
    for name, each in settings.items():
        if isinstance(each, dict):
            yield from ([name, *path] for path in counts_in(each, key, value))
        elif key.fullmatch(name) and each == value:
            yield [name]


def with_count(outline: Outline, paths: list[list[str]], count: int) -> Outline:
    settings = outline.family.settings()
    for *parents, key in paths:
        section = settings
        for parent in parents:
            section = section[parent]
        for name, value in section.items():
            if isinstance(value, list) and len(value) == section[key] and "section" not in name:
                section[name] = (value * count)[:count]
        if "attention_types" in section:
            section["attention_types"][0][1] = count // 2
        section[key] = count
    return Outline(outline.family, type(outline.config)(**settings))


def layers_of(names: Any) -> dict[str, dict[int, set[str]]]:
    """By prefix and number, what follows the first number in each name."""
    stacks: dict[str, dict[int, set[str]]] = {}
    for name in names:
        if cut := re.fullmatch(r"(.*?)\.(\d+)(\..*|)", name):
            stacks.setdefault(cut[1], {}).setdefault(int(cut[2]), set()).add(cut[3])
    return stacks


def changed_axes(outline: Outline, larger: Outline) -> Iterator[tuple[str, int, int, int]]:
    """Each name, with the axis that grows, from the end if it is the last, and its two lengths."""
    for name, tensor in outline.stored.items():
        other = larger.stored.get(name, tensor)
        for axis, (old, new) in enumerate(zip(tensor.shape, other.shape, strict=True)):
            if old != new:
                yield name, -1 if 0 < axis == tensor.ndim - 1 else axis, old, new


def decoder_rank(outline: Outline, prefixes: list[str]) -> tuple[bool, bool, bool, int]:
    """The decoder's stack is the one that ranks first."""
    names = [n for n in outline.stored if n.startswith(tuple(p + "." for p in prefixes))]
    words = outline.target(names[0])[0]
    beside = re.search(
        r"vis(ion|ual)|image|audio|speech_|qformer|perceiver|t2u|talker|vq|patcher", words
    )
    return bool(beside), "decoder" not in words, "language_model" not in words, -len(names)


def depth_dependence(outline: Outline, larger: Outline, prefixes: list[str]) -> str | None:
    """The name of a number that a layer works out from its place, or from the count."""
    stack = next(prefix for prefix in prefixes if prefix in layers_of(outline.memory))

    def numbers(source: Outline, place: int) -> dict[tuple[str, str], float]:
        modules = source.model.get_submodule(f"{stack}.{place}").named_modules()
        found = ((path, k, v) for path, module in modules for k, v in vars(module).items())
        kept = (each for each in found if not re.search("drop|std|Drop|^p$", each[0] + each[1]))
        return {
            (path, key): value
            for path, key, value in kept
            if key not in vars(source.config)
            and (type(value) is float or (type(value) is int and key.endswith("add_idx")))
        }

    layers = [numbers(outline, place) for place in range(LAYERS)]
    deeper = numbers(larger, 1)
    for key, value in layers[1].items():
        if len({layer.get(key) for layer in layers}) == LAYERS or deeper.get(key, value) != value:
            return key[1]
    return None


def implied_lists(outline: Outline) -> Facts:
    """One period of each list that a config fills in where the file has none."""
    config_class = type(outline.config.get_text_config(decoder=True))
    try:
        settings = config_class(num_hidden_layers=MANY_LAYERS).to_dict()
    except Exception:  # Its default lists have a fixed length.
        return {}
    implied = {}
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == MANY_LAYERS:
            periods = (n for n in range(1, 13) if value[n:] == value[:-n])
            if (period := next(periods, 1)) > 1:
                implied[key] = value[:period]
    return implied


def first_layer_only(outline: Outline, prefix: str) -> list[str]:
    first, *others = (names for _, names in sorted(layers_of(outline.stored)[prefix].items()))
    extra = first.difference(*others)
    lists = outline.config.get_text_config(decoder=True).to_dict().values()
    explained = any(isinstance(v, list) and len(v) == LAYERS and v.count(v[0]) == 1 for v in lists)
    return [] if explained or first - extra not in others else [f"{prefix}.0{e}" for e in extra]


def derive_layers(outline: Outline) -> Facts:
    before = layers_of([*outline.stored, *outline.memory])
    stacks: dict[str, list[str]] = {}
    grown: dict[str, Outline] = {}
    for path in counts_in(outline.family.settings(), LAYER_COUNT, LAYERS):
        try:
            larger = with_count(outline, [path], MORE_LAYERS)
        except Exception:  # Other settings tie this count down.
            continue
        after = layers_of([*larger.stored, *larger.memory])
        prefixes = [p for p in before if len(after.get(p, ())) > len(before[p])]
        prefixes.sort(key=lambda prefix: len(before[prefix]) != LAYERS)
        if (
            prefixes
            and prefixes[0] in layers_of(outline.stored)
            and len(before[prefixes[0]]) == LAYERS
        ):
            stacks[".".join(path)], grown[".".join(path)] = prefixes, larger
    if not stacks:
        lengths = set(map(len, layers_of(outline.saved).values()))
        return {"counts_otherwise": bool(lengths) and LAYERS not in lengths}
    stacks = dict(sorted(stacks.items(), key=lambda stack: decoder_rank(outline, stack[1])))
    count = next(iter(stacks))

    saved = layers_of(outline.saved)
    found = [f"{key} {each}" for key in stacks for each in stacks[key] if each in saved]
    usual = all(map(USUAL_STACKS.fullmatch, found)) and len(found) == len(stacks)
    usual |= bool(ONLY_STACK.fullmatch(" ".join(found)))
    outside: dict[str, list[str]] = {}
    for name, axis, old, new in changed_axes(outline, grown[count]):
        if name.startswith(tuple(each + "." for each in stacks[count])):
            continue
        marks = {0: "by_layer", -1: "by_layer_columns"} if old * MORE_LAYERS == new * LAYERS else {}
        outside.setdefault(marks.get(axis, "by_layer_otherwise"), []).append(name)
    firsts = [n for each in stacks.values() for n in first_layer_only(outline, each[0])]
    return {mark: patterns_for(names, outline.stored) for mark, names in outside.items()} | {
        "stacks": {} if usual else stacks,
        "first_layer_only": patterns_for(firsts, outline.stored),
        "implied_lists": implied_lists(outline),
        "depends_on_depth": depth_dependence(outline, grown[count], stacks[count]),
    }


def derive_experts(outline: Outline) -> Facts:
    paths = list(counts_in(outline.family.settings(), EXPERT_COUNT, EXPERTS))
    marks: dict[str, list[str]] = {}
    if paths:
        for name, axis, old, new in changed_axes(outline, with_count(outline, paths, MORE_EXPERTS)):
            if new - old > MORE_EXPERTS - EXPERTS:
                marks.setdefault("expert_blocks", []).append(name)
            elif axis != 0:
                marks.setdefault("by_expert_columns", []).append(name)
            elif old != EXPERTS:
                marks.setdefault("by_expert_and_more", []).append(name)
            elif not is_common(shape_of(name).replace("*", "0"), "by_expert"):
                marks.setdefault("by_expert", []).append(name)
    return {mark: patterns_for(names, outline.stored) for mark, names in marks.items()}
