"""Finds the expression over a config that explains what was seen in its samples.

overlay/model/layout/expression.h has the language. Here each key stands in braces.
"""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from families.probes import get
from families.sizes import Settings

MOST_KEYS, MOST_COMBINATIONS, LARGEST_FACTOR = 6, 300_000, 64


@dataclass(frozen=True)
class Expression:
    text: str
    function: Callable[[Settings, int], Any]

    def __call__(self, settings: Settings, layer: int = 0) -> Any:
        """None if it is unknown, as arithmetic on null is."""
        with contextlib.suppress(TypeError, IndexError, KeyError, ZeroDivisionError):
            return self.function(settings, layer)
        return None


def number(settings: Settings, key: str) -> Any:
    return value if type(value := get(settings, key)) in (int, float) else None


def literal(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "'")


def factors(keys: list[str], floats: list[str]) -> tuple[list[Expression], list[Expression]]:
    """The keys themselves, and what is rounded down from them."""

    def plain(a: str) -> Expression:
        return Expression(f"{{{a}}}", lambda s, _: number(s, a) + 0)

    def quotient(a: str, b: str | int) -> Expression:
        if isinstance(b, int):
            return Expression(f"({{{a}}}/{b})", lambda s, _: number(s, a) // b)
        return Expression(f"({{{a}}}/{{{b}}})", lambda s, _: int(number(s, a) // number(s, b)))

    def share(a: str, b: str) -> Expression:
        return Expression(f"({{{a}}}*{{{b}}}/1)", lambda s, _: int(number(s, a) * number(s, b)))

    whole = [key for key in keys if key not in floats]
    divisors: list[str | int] = [*keys, 2, 4]
    rounded = [quotient(a, b) for a in whole for b in divisors if a != b]
    return [plain(a) for a in whole], rounded + [share(a, b) for a in whole for b in floats]


def sum_of(terms: list[tuple[int, tuple[Expression, ...]]]) -> Expression:
    words = (
        "*".join([str(c)] * (c != 1 or not product) + [each.text for each in product])
        for c, product in terms
    )
    return Expression(
        "+".join(words).replace("+-", "-"),
        lambda s, i: sum(c * math.prod(each(s, i) for each in product) for c, product in terms),
    )


def whole_solutions(columns: Any, wanted: Any, count: int) -> Iterator[list[tuple[int, int]]]:
    """Each set of so many columns that gives `wanted` exactly, with small whole factors."""
    if not 0 < math.comb(len(columns), count) <= MOST_COMBINATIONS:
        return
    picks = np.array(list(itertools.combinations(range(len(columns)), count)))
    scaled = columns / wanted
    products, sums = scaled @ scaled.T, scaled.sum(axis=1)
    matrices = products[picks[:, :, None], picks[:, None, :]] * (1 + 1e-13 * np.eye(count))
    found = np.linalg.solve(matrices + 1e-30 * np.eye(count), sums[picks][..., None])[..., 0]
    whole = found.round()
    near = (abs(found - whole) < 1e-3) & (whole != 0) & (abs(whole) <= LARGEST_FACTOR)
    for place in np.flatnonzero(near.all(axis=1)):
        if (whole[place] @ columns[picks[place]] == wanted).all():
            yield list(zip(map(int, whole[place]), picks[place], strict=True))


def fit(keys: list[str], seen: list[tuple[Settings, int]]) -> Expression | None:
    """The simplest sum of products that uses all the keys and gives every value."""
    if not 0 < len(keys) <= MOST_KEYS or not all(value > 0 for _, value in seen):
        return None
    floats = [key for key in keys if type(get(seen[0][0], key)) is float]
    plain, rounded = factors(keys, floats)
    values = {each: [each(settings) for settings, _ in seen] for each in plain + rounded}
    plain, rounded = ([e for e in some if None not in values[e]] for some in (plain, rounded))
    simple = [p for n in range(4) for p in itertools.combinations_with_replacement(plain, n)]
    more = [(r, *p) for p in simple if len(p) < 3 for r in rounded]
    more += [(r, r) for r in rounded]
    wanted = np.array([value for _, value in seen], float)
    for products, most in ((simple, 4), (simple + more, 3)):
        rows = ([values[each] for each in product] or [[1] * len(seen)] for product in products)
        columns = np.array([np.prod(np.array(each, float), axis=0) for each in rows])
        for count in range(1, min(most, len(set(wanted)) - 1) + 1):
            for picked in whole_solutions(columns, wanted, count):
                terms = sorted(((c, products[at]) for c, at in picked), key=lambda t: t[0] < 0)
                found = sum_of(terms)
                if all(f"{{{key}}}" in found.text for key in keys):
                    return found
    return None


def equals(key: str, value: Any) -> Expression:
    text = literal(value)
    return Expression(f"{{{key}}} == {text}", lambda s, _: literal(get(s, key)) == text)


def negated(test: Expression) -> Expression:
    return Expression(
        f"not {test.text}", lambda s, i: None if (found := test(s, i)) is None else not found
    )


def tests_of(key: str, values: list[Any], others: Iterable[str]) -> list[Expression]:
    """What a config may ask of a key that had these values, the likelier first."""
    name = f"{{{key}}}"

    def size(settings: Settings) -> Any:
        return number(settings, key)

    def entry_in(kinds: list[Any]) -> Expression:
        text = f"{name}[i] in {literal(kinds)}"
        return Expression(text, lambda s, i: [*get(s, key)][i] in kinds)

    def same_as(other: str) -> Expression:
        return Expression(f"{name} == {{{other}}}", lambda s, _: get(s, key) == get(s, other))

    both = [Expression(name, lambda s, _: bool(get(s, key)))]
    lists = [each for each in values if isinstance(each, list | tuple)]
    if any(type(each) is int for each in values):
        both += [
            Expression(f"i < {name}", lambda s, i: i < size(s)),
            Expression(f"(i+1)%{name}", lambda s, i: bool((i + 1) % size(s))),
            Expression(f"i%{name}", lambda s, i: bool(i % size(s))),
            Expression(f"1 < {name}", lambda s, _: size(s) > 1),
            Expression(f"i+1 == {name}", lambda s, i: i + 1 == size(s) + 0),
            *(same_as(other) for other in others if other > key),
        ]
    if lists:
        both += [Expression(f"i in {name}", lambda s, i: i in (get(s, key) or ()))]
    kinds = sorted({k for each in lists for k in each if type(k) is str})
    sets = (list(each) for n in (1, 2, 3) for each in itertools.combinations(kinds, n))
    exact = {literal(each): each for each in values if not isinstance(each, dict)}
    only = [entry_in(each) for each in sets] + [equals(key, each) for each in exact.values()]
    only += [negated(equals(key, False))]
    tests = [each for test in both for each in (test, negated(test))] + only
    return [test for test in tests if " " not in test.text.partition("'")[2]]


FIRST_LAYER = [Expression("not i", lambda _, i: i == 0), Expression("i", lambda _, i: i > 0)]

Place = tuple[Settings, int]


def conjunction(tests: list[Expression], true: list[Place], false: list[Place]) -> str | None:
    """The fewest tests that all hold at the true places, and never all at a false one."""
    held = [test for test in tests if all(test(*place) for place in true)]
    failed = [{n for n, place in enumerate(false) if test(*place) is False} for test in held]
    kept = list(range(len(held)))

    def suffice(some: list[int]) -> bool:
        return len(set[int]().union(*(failed[each] for each in some))) == len(false)

    if not suffice(kept):
        return None
    for last in reversed(range(len(held))):
        if suffice(fewer := [each for each in kept if each != last]):
            kept = fewer
    return " and ".join(held[each].text for each in kept)
