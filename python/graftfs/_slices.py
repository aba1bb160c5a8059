"""A part of a tensor, for which only the rows that it touches are read."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ._command import Error
from ._frameworks import FORMATS, Wrap, is_packed, shown_shape
from ._library import Handle, Stored

# Finding and copying a run of fewer bytes costs more than reading past it.
_SHORTEST_RUN = 64


class Slice:
    """A tensor that has not been read. Index it as you would the tensor."""

    def __init__(
        self, tensor: Stored, handle: Callable[[], Handle], whole: Callable[[], Any], wrap: Wrap
    ) -> None:
        self._tensor, self._handle, self._whole, self._wrap = tensor, handle, whole, wrap

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """As safetensors or GGUF names it, such as "BF16"."""
        return self._tensor.dtype

    def __getitem__(self, index: Any) -> Any:
        tensor, handle = self._tensor, self._handle()
        keys = index if isinstance(index, tuple) else (index,)
        if not all(map(_is_basic, keys)):
            return self._whole()[index]
        picks, result = _resolve(keys, tensor)
        shape = shown_shape(tensor)
        if is_packed(tensor):
            if picks[-1] != range(tensor.shape[-1]):
                raise Error(f"{tensor.name} is {tensor.dtype}, so a slice must have whole rows")
            picks[-1] = range(shape[-1])
            result[max(n for n, side in enumerate(result) if side == tensor.shape[-1])] = shape[-1]
        if picks == [range(side) for side in shape]:
            whole = self._whole()
            return whole if tuple(result) == shape else whole.reshape(result)
        if 0 in result:
            return self._wrap(tensor, memoryview(bytearray()), result)
        return self._wrap(tensor, _read(handle, tensor, shape, picks), result)


def _is_basic(key: Any) -> bool:
    """Lists, masks and tensors are left to the framework."""
    if key is None or key is ... or isinstance(key, slice):
        return True
    return isinstance(key, numbers.Integral) and not isinstance(key, bool)


def _resolve(keys: Sequence[Any], tensor: Stored) -> tuple[list[range], list[int]]:
    """The positions that are picked along each axis, and the shape of the result."""
    spare = len(tensor.shape) - sum(key is not None and key is not ... for key in keys)
    if spare < 0 or keys.count(...) > 1:
        raise IndexError(f"too many indices for {tensor.name}, of shape {list(tensor.shape)}")
    at = keys.index(...) if ... in keys else len(keys)
    picks: list[range] = []
    result = []
    for key in [*keys[:at], *[slice(None)] * spare, *keys[at + 1 :]]:
        if key is None:
            result.append(1)
            continue
        axis = range(tensor.shape[len(picks)])
        if isinstance(key, slice):
            picks.append(axis[key])
            result.append(len(picks[-1]))
        elif -len(axis) <= operator.index(key) < len(axis):
            picks.append(range(axis[key], axis[key] + 1))
        else:
            raise IndexError(f"{key} is outside {tensor.name}, of shape {list(tensor.shape)}")
    return picks, result


def _strides(shape: Sequence[int], width: int = 1) -> list[int]:
    return [width * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _offsets(picks: Sequence[range], strides: Sequence[int]) -> list[int]:
    offsets = [0]
    for pick, stride in zip(picks, strides):
        offsets = [offset + at * stride for offset in offsets for at in pick]
    return offsets


def _read(handle: Handle, tensor: Stored, shape: Sequence[int], picks: list[range]) -> memoryview:
    width = tensor.size // math.prod(shape)
    strides = _strides(shape, width)
    # A run covers what is picked along the axis `cut`, with all of each later axis.
    cut = max(axis for axis, side in enumerate(shape) if picks[axis] != range(side))
    if cut > 0 and cut == len(shape) - 1:
        cut = max((axis for axis in range(cut) if picks[axis] != range(shape[axis])), default=0)
    while cut > 0 and strides[cut - 1] < _SHORTEST_RUN:
        cut -= 1
    pick = picks[cut]
    if pick.step != 1 and strides[cut] >= _SHORTEST_RUN:
        offsets = _offsets(picks[: cut + 1], strides)
        span, size, pick = len(pick), strides[cut], range(len(pick))
    else:
        first = min(pick[0], pick[-1])
        offsets = _offsets([*picks[:cut], range(first, first + 1)], strides)
        span = abs(pick[-1] - pick[0]) + 1
        size, pick = span * strides[cut], range(pick.start - first, pick.stop - first, pick.step)
    data = handle.read_runs(tensor, offsets, size)
    before = math.prod(map(len, picks[:cut]))
    left = [range(before), pick, *picks[cut + 1 :]]
    return _gather(data, width, [before, span, *shape[cut + 1 :]], left)


def _gather(data: memoryview, width: int, shape: list[int], picks: list[range]) -> memoryview:
    """The picked elements. They are copied unless they are all, so that `data` can be freed."""
    if picks == [range(side) for side in shape]:
        return data
    counts = [len(pick) for pick in picks]
    result = memoryview(bytearray(width * math.prod(counts)))
    source, target = data.cast(FORMATS[width]), result.cast(FORMATS[width])
    # One assignment copies along a whole axis, and Python loops over the others.
    is_run = picks[-1].step == 1 and counts[-1] * width >= _SHORTEST_RUN
    axis = len(counts) - 1 if is_run else counts.index(max(counts))
    from_strides, to_strides = _strides(shape), _strides(counts)
    from_step, to_step, count = (
        picks[axis].step * from_strides[axis],
        to_strides[axis],
        counts[axis],
    )
    starts = [pick[:1] if n == axis else pick for n, pick in enumerate(picks)]
    places = [range(len(pick)) for pick in starts]
    for start, place in zip(_offsets(starts, from_strides), _offsets(places, to_strides)):
        target[place::to_step][:count] = source[start::from_step][:count]
    return result
