"""Builds a family many times on the meta device, each time with other settings."""

import contextlib
import copy
import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from families.derive_counts import EXPERT_COUNT, LAYER_COUNT, LAYERS
from families.outline import Outline, operations
from families.sizes import Settings
from families.table import shape_of
from families.tiny import Family

Shapes = dict[str, tuple[int, ...]]

TIE_FLAG = "tie_word_embeddings"
# Settings that make no tensor, which would only cost time.
IDLE = re.compile(
    r"_eps(ilon)?$|dropout|pdrop|initializer|theta|_std$|token_id|dtype|label2id|id2label"
    r"|layerdrop|drop_path_rate|_loss_(coef|weight|reduction)|per_layer_config|rope_parameters|rope_scaling"
    r"|^(model_type|architectures|transformers_version|use_cache|tie_word_embeddings)$"
)
MIXED_SAMPLES, MOST_ORIGINS = 12, 8


@dataclass
class Sample:
    settings: Settings
    shapes: Shapes
    parent: "Sample | None" = None  # It differs from this one in `key` alone.
    key: str = ""
    is_resized: bool = False  # It differs from the first sample only in sizes.


@dataclass
class Survey:
    """The first sample is the tiny model."""

    samples: list[Sample] = field(default_factory=list)
    # By stored name: the class of the model that holds it, or "", its section and its model_type.
    owners: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)
    in_memory: set[str] = field(default_factory=set)  # What only a loaded model has.
    unshaped: set[str] = field(default_factory=set)  # Loading takes other shapes too.
    ignored: set[str] = field(default_factory=set)  # Patterns of names that go unused.
    fixed: list[str] = field(default_factory=list)  # The keys that took no other value.


def get(settings: Any, key: str) -> Any:
    for word in key.split("."):
        settings = settings.get(word) if isinstance(settings, dict) else None
    return settings


def changed(settings: Settings, changes: Settings) -> Settings:
    """A list with an entry for each layer follows the count. `...` leaves a key out."""
    settings = copy.deepcopy(settings)
    for key, value in changes.items():
        path, _, leaf = key.rpartition(".")
        if not isinstance(section := get(settings, path) if path else settings, dict):
            continue
        old = section.get(leaf)
        if LAYER_COUNT.fullmatch(leaf) and type(old) is type(value) is int and old:
            for name, each in section.items():
                if isinstance(each, list) and len(each) == old and not is_numbering(name, each):
                    section[name] = (each * value)[:value]
        section[leaf] = value
        if value is ...:
            del section[leaf]
    return settings


def is_size(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


def is_numbering(key: str, items: list[Any]) -> bool:
    numbers = all(type(each) is int for each in items) and len(set(items)) == len(items)
    return numbers or "section" in key


def sections_of(config: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and not key.startswith("_"):
            yield from sections_of(value, f"{path}{key}.")


def spy(value: Any, seen: set[Any]) -> Any:
    """A number or text that notes in `seen` what it is compared with."""
    if type(value) is list:
        return [spy(each, seen) if type(each) is str else each for each in value]
    if type(value) not in (int, str):
        return value

    def noting(name: str) -> Any:
        def method(self: Any, *other: Any) -> Any:
            given = other[0] if other else 0
            if type(given) is type(value):
                seen.add(given)
            return getattr(value, name)(*other)

        return method

    tests = ("eq", "ne", "lt", "le", "gt", "ge", *(["bool"] if type(value) is int else []))
    methods = {f"__{test}__": noting(f"__{test}__") for test in tests}
    methods |= {"__hash__": lambda _: hash(value), "__deepcopy__": lambda self, _: self}
    return type("Spy", (type(value),), methods)(value)


class Prober:
    def __init__(self, family: Family) -> None:
        self.family, self.survey = family, Survey()
        self.random = random.Random(family.name)
        tiny = family.config()
        for _, section in sections_of(tiny):
            # These check settings against each other, so that none could change alone.
            for each in type(section).__mro__:
                vars(each).get("__class_validators__", []).clear()
        self.config_class, self.base = type(tiny), tiny.to_dict()
        self.usual = self.config_class().to_dict()
        self.stored_forms: dict[Any, Shapes] = {}
        # A config works this out for each layer, and it would hold the count of layers fast.
        keys = (path + "per_layer_config" for path, _ in sections_of(tiny))
        self.base = changed(self.base, dict.fromkeys(keys, ...))

    def config(self, settings: Settings) -> Any:
        config = self.config_class.from_dict(copy.deepcopy(settings))
        for path, section in sections_of(config):
            section._path = path
        return config

    def kept(self, settings: Settings, key: str) -> Any:
        """The value that transformers has for a key, or `...` if it refuses the settings."""
        try:
            value = self.config(settings)
        except Exception:
            return ...
        for word in key.split("."):
            value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).get(word)
        return value

    def declared_default(self, key: str) -> Any:
        path, dot, leaf = key.rpartition(".")
        return getattr(type(dict(sections_of(self.config(self.base))).get(path + dot)), leaf, None)

    def reads(self, settings: Settings) -> dict[str, set[Any]]:
        """The keys that building the model reads, each with what it is compared with."""
        found: dict[str, set[Any]] = {}
        config, lookup = self.config(settings), PreTrainedConfig.__getattribute__

        def noting(section: Any, key: str) -> Any:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name in ("__getattribute__", "__getattr__"):
                frame = frame.f_back
            if key.startswith("_") or "/models/" not in frame.f_code.co_filename:
                return lookup(section, key)
            path = lookup(section, "__dict__").get("_path", "")
            seen = found.setdefault(path + type(section).attribute_map.get(key, key), set())
            return spy(lookup(section, key), seen)

        tracing = mock.patch.object(PreTrainedConfig, "__getattribute__", noting)
        with tracing, contextlib.suppress(Exception):
            self.family.outline(config)
        return found

    def note_names(self, outline: Outline, names: set[str]) -> None:
        survey, model = self.survey, outline.model
        ignored = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        twins = set(parameters) - {name for name, _ in model.named_parameters()}
        for name in names:
            target, converter = outline.target(name)
            if name in outline.memory and (
                name not in outline.saved or target not in outline.memory
            ):
                target = name
            words, owner = target.split("."), ("", "", "")
            if target in outline.memory:
                holders = (model.get_submodule(".".join(words[:n])) for n in range(1, len(words)))
                for each in (each for each in holders if isinstance(each, PreTrainedModel)):
                    section = getattr(each.config, "_path", "")
                    owner = type(each).__name__, section, each.config.model_type
            survey.owners[name] = owner
            is_shared = target in twins or target in model.all_tied_weights_keys
            if (
                target not in outline.memory
                or not outline.memory[target].is_floating_point()
                or any(re.search(each, target) for each in ignored)
                or (is_shared and (owner[0] or re.search(r"\.\d+\.", target)))
            ):
                survey.optional.add(name)
            if name not in outline.saved:
                survey.in_memory.add(name)
            if any("pad" in each for each in operations(converter)):
                survey.unshaped.add(name)

    def shapes(self, settings: Settings) -> Shapes:
        config = self.config(settings)
        model = self.family.outline(config)
        self.survey.ignored |= set(getattr(model, "_keys_to_ignore_on_load_unexpected", ()) or ())
        form = tuple((name, each.shape) for name, each in model.state_dict().items())
        if form not in self.stored_forms:
            outline = Outline(self.family, config, model)
            tensors = dict(outline.saved)
            if outline.converters:
                moved = {id(each) for each in tensors.values()}
                tensors = {k: v for k, v in outline.memory.items() if id(v) not in moved} | tensors
            self.note_names(outline, set(tensors) - set(self.survey.owners))
            self.stored_forms[form] = {name: tuple(each.shape) for name, each in tensors.items()}
        return self.stored_forms[form]

    def add(self, settings: Settings, **facts: Any) -> Sample | None:
        try:
            sample = Sample(settings, self.shapes(settings), **facts)
        except Exception:  # These settings make no model.
            return None
        self.survey.samples.append(sample)
        return sample

    def choices(self, key: str, value: Any, seen: set[Any]) -> list[list[Any]]:
        """Of each list, the first value that builds is tried. A size's first list resizes it."""
        if type(value) is bool:
            return [[not value]]
        if type(value) is int:
            sizes = [2 * value + 1, 2 * value, value // 2] if value > 0 else [2, 1, value - 1]
            tested = sorted({0, 1} & {near for each in seen for near in (each, each - 1)} - {value})
            return [sizes, [None], [[value, value]], *([each] for each in tested)]
        if type(value) is float:
            return [[1.5 * value or 0.5, value / 2], [None]]
        if type(value) is str:
            return [["other", "relu", "gelu"], *([each] for each in sorted(seen - {value}))]
        if isinstance(value, dict):
            return [[None]]
        if value is None:
            return [[48, 2, True, 0.5, [1], [1] * LAYERS, *sorted(seen), "other"], [False]]
        if value and not is_numbering(key, value) and all(type(each) is str for each in value):
            kinds = sorted({*value, *seen, *(get(self.usual, key) or ())})
            kinds += ["other"] * (len(kinds) == 1)
            return [[[kind] * len(value)] for kind in kinds] + [
                [(kinds * len(value))[: len(value)]],
                [value[1:] + value[:1]],
                [value + value[:3]],
            ]
        doubled = [2 * each if type(each) is int else each for each in value]
        return [[[*value, *(value[-1:] or [1])], value[:-1]], [value[1:]], [doubled], [None]]

    def vary(self, origin: Sample, keys: dict[str, set[Any]]) -> None:
        for key, seen in keys.items():
            value, count = get(origin.settings, key), len(self.survey.samples)
            value = list(value) if isinstance(value, tuple) else value
            for place, values in enumerate(self.choices(key, value, seen)):
                resizes = place == 0 and is_size(value)
                for other in (each for each in values if each != value):
                    settings = changed(origin.settings, {key: other})
                    # Null often stands for the default, which is not a value of its own.
                    if other is None and self.kept(settings, key) is not None:
                        continue
                    resized = resizes and origin.is_resized
                    if self.add(settings, parent=origin, key=key, is_resized=resized):
                        break
            if len(self.survey.samples) == count and origin is self.survey.samples[0]:
                self.survey.fixed += (
                    [] if isinstance(value, dict) or key.endswith("_config") else [key]
                )

    def keys_of(self, settings: Settings) -> dict[str, set[Any]]:
        """The keys that are read, without the config's methods and what it works out."""
        sections = dict(sections_of(self.config(settings)))
        keys: dict[str, set[Any]] = {}
        for key, seen in sorted(self.reads(settings).items()):
            path, dot, leaf = key.rpartition(".")
            if (section := sections.get(path + dot)) is None or IDLE.search(leaf):
                continue
            if leaf in vars(section) or not hasattr(section, leaf):
                named = re.findall(r"'(\w+)'", str(type(section).__annotations__.get(leaf)))
                keys[key] = seen | set(named if get(settings, key) is None else ())
                if isinstance(inner := get(settings, key), dict) and key + "." not in sections:
                    keys |= {f"{key}.{k}": set() for k in inner if str(k).isidentifier()}
        return keys

    def hidden_keys(self, read: dict[str, set[Any]]) -> dict[str, set[Any]]:
        """The keys that only the config reads, to work out others."""

        def values(settings: Settings) -> list[Any]:
            sections = dict(sections_of(self.config(settings)))
            pairs = (key.rpartition(".") for key in read)
            found = (vars(sections.get(a + b, Survey)).get(leaf) for a, b, leaf in pairs)
            return [each for each in found if not isinstance(each, PreTrainedConfig)]

        usual, found = values(self.base), {}
        for path, section in sections_of(self.config(self.base)):
            for leaf, value in vars(section).items():
                key = path + leaf
                if key in read or leaf.startswith("_") or IDLE.search(leaf):
                    continue
                if not isinstance(value, int | float | str | list | None):
                    continue
                with contextlib.suppress(Exception):
                    other = self.choices(key, value, set())[0][0]
                    if values(changed(self.base, {key: other})) != usual:
                        found[key] = set[Any]()
        return found

    def mix(self, origin: Sample, options: dict[str, list[Any]], is_resized: bool = False) -> None:
        """Changes many keys at once, and fewer where that makes no model."""
        changes = {key: self.random.choice(values) for key, values in options.items()}
        # The counts go last, since lists follow them.
        for _ in range(4):
            order = sorted(changes, key=lambda key: bool(LAYER_COUNT.search(key)))
            settings = changed(origin.settings, {key: changes[key] for key in order})
            if not changes or self.add(settings, is_resized=is_resized):
                return
            changes = {key: value for key, value in changes.items() if self.random.random() < 0.6}

    def run(self) -> Survey:
        first = Sample(self.base, self.shapes(self.base), is_resized=True)
        samples = self.survey.samples
        samples.append(first)
        keys = self.keys_of(self.base)
        keys |= self.hidden_keys(keys)
        self.vary(first, keys)
        singles = [each for each in samples[1:] if each.shapes != first.shapes]
        switches = {each.key for each in singles if each.shapes.keys() != first.shapes.keys()}
        # A setting that brings new tensors may bring new settings.
        known, origins = kinds(first), list[Sample]()
        for each in singles:
            if not kinds(each) <= known:
                known, origins = known | kinds(each), [*origins, each]
        for origin in origins[:MOST_ORIGINS]:
            read = self.keys_of(origin.settings).items()
            self.vary(origin, {k: v for k, v in read if k in switches or k not in keys})

        sizes, others = dict[str, list[Any]](), dict[str, list[Any]]()
        for each in samples[1:]:
            if each.parent is not None and each.shapes != each.parent.shapes:
                old, new = get(self.base, each.key), get(each.settings, each.key)
                if each.is_resized:
                    sizes[each.key] = [old, 2 * old, 2 * old, 3 * old, new]
                if each.key in switches or not each.is_resized:
                    others.setdefault(each.key, [old, old]).append(new)
        for key in switches & set(sizes):
            sizes[key] = [sizes[key][0] + more for more in (0, 0, 1, 2)]
        for _ in range(MIXED_SAMPLES):
            self.mix(first, sizes, is_resized=True)
        for origin in origins[:MOST_ORIGINS] * 4:
            self.mix(origin, {key: sizes[key] for key in sizes if key not in switches})
        for _ in range(min(MIXED_SAMPLES, 3 * len(others))):
            self.mix(first, sizes | others)
        # Published sizes show rounding and periods that small ones hide.
        widths = {key: [get(self.usual, key)] for key in sizes if key not in switches}
        self.mix(
            first, {k: v for k, v in widths.items() if type(v[0]) in (int, float)}, is_resized=True
        )
        few = {key: get(self.base, key) for key in sizes if EXPERT_COUNT.search(key)}
        self.add(changed(self.usual, few))
        self.survey.optional |= self.always_tied()
        return self.survey

    def always_tied(self) -> set[str]:
        flags = {path + TIE_FLAG: False for path, _ in sections_of(self.config(self.base))}
        try:
            outline = Outline(self.family, self.config(changed(self.base, flags)))
        except Exception:  # The flag must stay on.
            return set()
        model = outline.model
        twins = dict(model.named_parameters(remove_duplicate=False)).keys()
        tied = (twins - dict(model.named_parameters())) | set(model.all_tied_weights_keys)
        return {name for name in outline.saved if outline.target(name)[0] in tied}


def kinds(sample: Sample) -> set[str]:
    return {shape_of(name) for name in sample.shapes}


@contextlib.contextmanager
def quick_builds() -> Iterator[None]:
    with no_init_weights(), torch.no_grad():
        yield
