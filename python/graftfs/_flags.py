"""Python's values as the program's flags."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# A list is one value of these steps. For any other keyword, it repeats the flag.
_TAKES_A_LIST = ("keep", "layers")
# A map gives these flags once for each of its items. For any other keyword, it is a step's keys.
_TAKES_PAIRS = ("graft", "rename")
# The keywords of `open`, for calls that hand all others to a loader.
_OF_OPEN = (
    "set", "threads", "view", "for_", "allow", "shard_size", "strict", "cache", "cache_size",
    "store", "lazy", "offline", "log_level", "strip", "keep", "rename", "graft", "layers", "lora",
    "cast", "dequantize", "quantize", "step", "base", "repack", "imatrix",
)  # fmt: skip
# These are steps only if their value is a dict or a list. Loaders have a `config` too.
_OTHER_STEPS = (
    "copy", "experts", "blend", "concat", "split", "stack", "unstack", "permute", "resize", "add",
    "scale", "zero", "config", "files", "expect",
)  # fmt: skip


def _plain(value: Any) -> Any:
    """The same value, made of the types that JSON has."""
    if isinstance(value, (str, bytes, os.PathLike)):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # An array or a scalar of numpy or torch.
        return _plain(value.tolist())
    if isinstance(value, (set, frozenset)):
        value = sorted(value)
    return [_plain(item) for item in value] if isinstance(value, Iterable) else value


def as_json(value: Any) -> str:
    # YAML has no escapes for surrogate pairs.
    return json.dumps(_plain(value), ensure_ascii=False)


def word_of(target: str | os.PathLike[str]) -> str:
    path = os.fsdecode(target)
    return f"./{path}" if path.startswith("-") else path


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that `open` takes, and the others."""
    ours = {
        key: value
        for key, value in keywords.items()
        if key in _OF_OPEN or (key in _OTHER_STEPS and isinstance(value, (Mapping, list)))
    }
    return ours, {key: value for key, value in keywords.items() if key not in ours}


def likely_meant(keyword: str) -> list[str]:
    """The keyword of `open` that this one misspells or means, if any."""
    if keyword in ("adapter", "adapter_path"):
        return ["lora"]
    return difflib.get_close_matches(keyword, _OF_OPEN, 1, 0.85)


def flags_of(keyword: str, value: Any) -> Iterator[str]:
    name, value = keyword.rstrip("_").replace("_", "-"), _plain(value)
    if value is None or value is False:
        return
    if value is True:
        yield f"--{name}"
    elif isinstance(value, list) and name not in _TAKES_A_LIST:
        for item in value:
            yield from flags_of(name, item)
    elif isinstance(value, dict) and name == "set":
        yield from (f"--set={key}={as_json(item)}" for key, item in value.items())
    elif isinstance(value, dict) and name in _TAKES_PAIRS and _has_only_pairs(value):
        yield from (f"--{name}={key}={item}" for key, item in value.items())
    elif isinstance(value, (dict, list)) or name == "repack":  # It has no flag of its own.
        yield f"--step={as_json(value if name == 'step' else {name: value})}"
    elif isinstance(value, int) and name == "umask":
        yield f"--umask={value:o}"
    elif name == "o" or value == "":
        yield from ("-o" if name == "o" else f"--{name}", value)
    else:
        yield f"--{name}={value}"


def _has_only_pairs(value: Mapping[Any, Any]) -> bool:
    return all(
        key != "from" and "=" not in str(key) and isinstance(item, str)
        for key, item in value.items()
    )
