"""The tensors that a config implies, and their shapes: what is true of all a family's samples."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from families.formulas import (
    FIRST_LAYER,
    Expression,
    conjunction,
    equals,
    factors,
    fit,
    literal,
    tests_of,
)
from families.probes import Prober, Sample, Survey, changed, get, sections_of
from families.table import Facts

NUMBER = re.compile(r"(?:(?<=\.)|(?<=\.expert_))\d+(?=\.|$)")
KEY = re.compile(r"\{([\w.]+)\}")
UNKNOWN = "?"

Numbers = tuple[int, ...]
# The values that one side of a tensor, or the length of a list, has in a sample.
Sizes = Callable[[Sample], set[int]]


def templates_of(samples: list[Sample]) -> dict[str, tuple[str, Numbers]]:
    """Each name with `#` for its places in the lists that a config sizes, and those places."""
    found: dict[str, tuple[str, Numbers]] = {n: (n, ()) for each in samples for n in each.shapes}
    done = dict.fromkeys(found, 0)
    distinct = {id(each.shapes): each.shapes for each in samples}.values()
    while cuts := {n: cut for n in found if (cut := NUMBER.search(found[n][0], done[n]))}:
        leads = {name: cut.string[: cut.start()] for name, cut in cuts.items()}
        forms = defaultdict(set)
        for shapes in distinct:
            places = defaultdict(set)
            for name in shapes.keys() & cuts.keys():
                places[leads[name]].add(cuts[name][0])
            for lead, numbers in places.items():
                forms[lead].add(frozenset(numbers))
        for name, cut in cuts.items():
            done[name] = cut.end()
            if len(forms[leads[name]]) > 1:
                template = leads[name] + "#" + cut.string[cut.end() :]
                found[name], done[name] = (template, (*found[name][1], int(cut[0]))), cut.start()
    return found


def lists_in(template: str) -> list[str]:
    return [template[: each.end()] for each in re.finditer("#", template)]


class Learner:
    def __init__(self, survey: Survey) -> None:
        self.survey, self.samples = survey, survey.samples
        self.templates = templates_of(self.samples)
        # By the id of a sample, and then by template or by list.
        self.tensors: dict[int, dict[str, dict[Numbers, Numbers]]] = {}
        self.lists: dict[int, dict[str, set[Numbers]]] = {}
        for each in self.samples:
            tensors, lists = defaultdict[str, Any](dict), defaultdict[str, Any](set)
            for name, shape in each.shapes.items():
                template, numbers = self.templates[name]
                tensors[template][numbers] = shape
                for depth, holder in enumerate(lists_in(template)):
                    lists[holder].add(numbers[: depth + 1])
            self.tensors[id(each)], self.lists[id(each)] = tensors, lists
        self.varied = sorted({each.key for each in self.samples if each.key})
        self.sides: dict[Any, str] = {}
        self.formulas: dict[str, Expression] = {}
        self.conditions: dict[Any, str] = {}

    def tests(self, keys: set[str]) -> list[Expression]:
        values = {key: [get(each.settings, key) for each in self.samples] for key in sorted(keys)}
        return [test for key in values for test in tests_of(key, values[key], values)]

    def side(self, sizes: Sizes) -> str:
        seen = [(each, found) for each in self.samples if (found := sizes(each))]
        key = tuple((id(each), *sorted(found)) for each, found in seen)
        if key not in self.sides:
            self.sides[key] = self.explain(seen) or UNKNOWN
        return self.sides[key]

    def explain(self, seen: list[tuple[Sample, set[int]]]) -> str | None:
        first, usual = seen[0]
        if first is not self.samples[0]:
            # Too few samples have it for a formula of its own.
            known = self.formulas | {each.text: each for each in factors(self.varied, [])[0]}
            texts = (t for t, f in known.items() if all({f(s.settings)} == v for s, v in seen))
            return next(texts, None) if len({min(found) for _, found in seen}) > 2 else None
        resized = [(each, found) for each, found in seen if each.is_resized]
        if any(len(found) > 1 for _, found in resized):
            return None
        keys = sorted({each.key for each, found in resized if each.key and found != usual})
        if (formula := fit(keys, [(each.settings, min(v)) for each, v in resized])) is None:
            return None
        wrong = [each for each, found in seen if found != {formula(each.settings) or min(found)}]
        guard = conjunction(
            [
                test
                for test in self.tests({each.key for each in wrong if each.key})
                if not re.search(r"\bi\b", test.text)
            ],
            [(each.settings, 0) for each, _ in resized],
            [(each.settings, 0) for each in wrong],
        )
        if guard is None:
            return None
        text = f"{formula.text} if {guard}" if guard else formula.text
        self.formulas.setdefault(text, formula)
        return text

    def shape(self, template: str) -> str:
        ranks = {len(s) for each in self.tensors.values() for s in each[template].values()}
        if len(ranks) > 1:
            return "*"

        def side(axis: int) -> str:
            return self.side(
                lambda s: {each[axis] for each in self.tensors[id(s)][template].values()}
            )

        return ", ".join(map(side, range(ranks.pop())))

    def length(self, holder: str) -> str:
        def lengths(sample: Sample) -> set[int]:
            places = defaultdict(set)
            for *outer, last in self.lists[id(sample)][holder]:
                places[tuple(outer)].add(last)
            # A list with gaps has no length, and neither has an outer one that is absent.
            found = {len(each) if max(each) < len(each) else 0 for each in places.values()}
            return found or ({0} if holder.count("#") == 1 else set())

        return self.side(lengths)

    def presence(self, template: str, sample: Sample) -> dict[int, bool]:
        """By layer."""
        layers = {numbers[:1] for numbers in self.tensors[id(sample)][template]}
        if "#" not in template:
            return {0: bool(layers)}
        return {n: (n,) in layers for (n,) in sorted(self.lists[id(sample)][lists_in(template)[0]])}

    def is_in_every_entry(self, template: str) -> bool:
        """Whether a layer that has it has it throughout its inner list."""
        if len(lists := lists_in(template)) != 2:
            return len(lists) < 2
        for key, tensors in self.tensors.items():
            layers = {layer for layer, _ in tensors[template]}
            if {n for n in self.lists[key][lists[1]] if n[0] in layers} != set(tensors[template]):
                return False
        return True

    def condition(self, template: str) -> str:
        """Where no expression explains it, tensors that come and go together share a number."""
        found = {id(each): self.presence(template, each) for each in self.samples}
        key = tuple(tuple(each.items()) for each in found.values())
        if key not in self.conditions:
            places = [(s.settings, n, v) for s in self.samples for n, v in found[id(s)].items()]
            causes = {
                each.key
                for each in self.samples
                if each.parent is not None
                and any(found[id(each.parent)].get(n, v) != v for n, v in found[id(each)].items())
            }
            tests = self.tests(causes) + FIRST_LAYER
            if "#" not in template:
                tests = [test for test in tests if not re.search(r"\bi\b", test.text)]
            true, false = ([(s, n) for s, n, v in places if v is side] for side in (True, False))
            text = conjunction(tests, true, false)
            if text is None and (opposite := conjunction(tests, false, true)):
                text = f"unless {opposite}"
            self.conditions[key] = f"?{len(self.conditions)}" if text is None else text
        return self.conditions[key]


def default_of(prober: Prober, samples: list[Sample], key: str, is_tested: bool) -> str | None:
    """What a key is where a config leaves it out. A fixed size is not given, since an old config
    may have it under a name that only transformers' code knows."""

    def omitted(sample: Sample) -> Any:
        return prober.kept(changed(sample.settings, {key: ...}), key)

    resized = [each for each in samples if each.is_resized]
    usual = omitted(samples[0])
    if usual is None or usual in ([], ()):
        return None
    # A flag that the config works out itself may follow from a setting that was never changed.
    if isinstance(usual, bool | str) and prober.declared_default(key) != usual:
        return UNKNOWN
    if not isinstance(usual, int | float | str):
        return UNKNOWN if is_tested else None
    if all(omitted(each) == usual for each in samples[-4:] + resized[-5:]):
        return literal(usual) if is_tested and usual is not False else None
    seen = [(each, omitted(each)) for each in resized]
    if any(type(value) is not int for _, value in seen):
        return UNKNOWN
    keys = sorted({each.key for each, value in seen if each.key and value != usual})
    formula = fit(keys, [(each.settings, value) for each, value in seen])
    others = (each for each in samples[-8:] if not each.is_resized)
    if formula and all(formula(each.settings) in (omitted(each), None) for each in others):
        return formula.text
    return UNKNOWN


def common_start(names: list[str]) -> str:
    """The modules that all the names lie in, down to the first list."""
    rows = (NUMBER.split(name)[0].partition("#")[0].split(".")[:-2] for name in names)
    words = []
    for column in zip(*rows, strict=False):
        if len(set(column)) > 1:
            break
        words.append(column[0] + ".")
    return "".join(words)


def settings_of(prober: Prober, survey: Survey, rules: Facts, section: str) -> Facts:
    """What the rules assume, and the other spelling and the default of each key that they use."""
    sections = dict(sections_of(prober.config(prober.base)))

    def home(key: str) -> str:
        return max((each for each in sections if key.startswith(each)), key=len)

    fixed = (equals(k, get(prober.base, k)).text for k in survey.fixed if home(k) == section)
    facts: Facts = {"assumes": text} if (text := " and ".join(fixed)) else {}
    texts = [text, *(e for v in rules.values() for e in (v if isinstance(v, list) else [v]))]
    tests = [text, *(v[1] for v in rules.values() if isinstance(v, list))]
    tests += [each.partition(" if ")[2] for text in texts for each in text.split(", ")]
    tested, waiting = set(KEY.findall(" ".join(tests))), set(KEY.findall(" ".join(texts)))
    done: set[str] = set()
    while waiting - done:
        done.add(key := min(waiting - done))
        lead = home(key)
        spellings = type(sections[lead]).attribute_map.items()
        if others := [f"{{{lead}{a}}}" for a, b in spellings if lead + b == key]:
            facts[f"~{{{key}}}"] = others
        if default := default_of(prober, survey.samples, key, key in tested):
            facts[f"={{{key}}}"] = default
            waiting |= set(KEY.findall(default))
    return facts


def localized(value: Any, section: str) -> Any:
    """With each key as the section has it. `^` starts one from the top of the config."""
    if isinstance(value, dict):
        return {localized(k, section): localized(v, section) for k, v in value.items()}
    if isinstance(value, list):
        return [localized(each, section) for each in value]
    return KEY.sub(
        lambda key: key[1].removeprefix(section) if key[1].startswith(section) else "^" + key[1],
        value,
    )


def derive_inventory(prober: Prober, survey: Survey) -> dict[tuple[str, str, str, str], Facts]:
    """The parts of a model, each by its class, section, model_type and prefix."""
    learner = Learner(survey)
    names = defaultdict(list)
    for name, (template, _) in learner.templates.items():
        names[template].append(name)
    parts: dict[tuple[str, str, str], Facts] = defaultdict(dict)
    groups: dict[str, int] = {}
    for template, members in names.items():
        rules = parts[survey.owners[members[0]]]
        for holder in lists_in(template):
            if (length := learner.length(holder)) != UNKNOWN:
                rules[f"{holder}."] = length
        shape = "*" if survey.unshaped & set(members) else learner.shape(template)
        if survey.optional & set(members) or not learner.is_in_every_entry(template):
            condition = UNKNOWN
        elif members[0] in survey.in_memory:
            condition = f"?m{groups.setdefault(learner.condition(template), len(groups))}"
        else:
            condition = learner.condition(template)
        rules[template] = [shape, condition] if condition else shape
    found = {}
    for (model_class, section, model_type), rules in parts.items():
        prefix = common_start([name for name in rules if name[-1] != "."]) if model_class else ""
        part = {name.removeprefix(prefix): rules[name] for name in sorted(rules)}
        part |= settings_of(prober, survey, rules, section)
        found[model_class, section, model_type, prefix] = localized(part, section)
    return found
