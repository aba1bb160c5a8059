"""Bytes as the tensors of torch, numpy or mlx."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from ._command import Error
from ._library import Stored

# The three frameworks agree on these names, where they have the dtype.
_NAMES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16",
    "U32": "uint32", "I32": "int32", "U64": "uint64", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_SUB_BYTE = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
# memoryview's code for an element of each width.
FORMATS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}

Wrap = Callable[[Stored, memoryview, Sequence[int]], Any]


def is_packed(tensor: Stored) -> bool:
    """Whether it has blocks or sub-byte elements, so that its last axis is shown in bytes."""
    return tensor.dtype not in _NAMES


def shown_shape(tensor: Stored) -> tuple[int, ...]:
    if not is_packed(tensor):
        return tensor.shape
    if tensor.dtype in _SUB_BYTE:
        row, rest = divmod(tensor.shape[-1] * _SUB_BYTE[tensor.dtype], 8)
    else:
        row, rest = divmod(tensor.size, math.prod(tensor.shape[:-1]) or 1)
    if rest:
        raise Error(f"the rows of {tensor.name}, which is {tensor.dtype}, are not whole bytes")
    return (*tensor.shape[:-1], row)


def _name_of(tensor: Stored) -> str:
    return _NAMES.get(tensor.dtype, "none" if tensor.dtype in _SUB_BYTE else "uint8")


def _lacks(framework: str, tensor: Stored, advice: str = "") -> Error:
    return Error(f"{tensor.name} is {tensor.dtype}, and {framework} has no such dtype{advice}")


def torch_dtype(tensor: Stored) -> Any:
    import torch

    dtype = getattr(torch, "float4_e2m1fn_x2" if tensor.dtype == "F4" else _name_of(tensor), None)
    if dtype is None:
        raise _lacks("torch", tensor)
    return dtype


def _torch() -> Wrap:
    import torch

    def wrap(tensor: Stored, data: memoryview, shape: Sequence[int]) -> Any:
        if not data:
            return torch.empty(shape, dtype=torch_dtype(tensor), device="cpu")
        return torch.frombuffer(data, dtype=torch_dtype(tensor)).view(shape).detach()

    return wrap


def _numpy() -> Wrap:
    import numpy

    # It teaches numpy the names of BF16 and FP8.
    with contextlib.suppress(ImportError):
        import ml_dtypes  # noqa: F401

    def wrap(tensor: Stored, data: memoryview, shape: Sequence[int]) -> Any:
        try:
            dtype = numpy.dtype(_name_of(tensor))
        except TypeError:
            advice = "" if is_packed(tensor) else "; install ml_dtypes, or cast or dequantize it"
            raise _lacks("numpy", tensor, advice) from None
        return numpy.frombuffer(data, dtype).reshape(shape)

    return wrap


def _mlx() -> Wrap:
    import mlx.core as mx

    # mx.load also gives these two kinds of FP8 as bytes.
    own_names = {"BOOL": "bool_", "F8_E4M3": "uint8", "F8_E8M0": "uint8"}

    def wrap(tensor: Stored, data: memoryview, shape: Sequence[int]) -> Any:
        dtype = getattr(mx, own_names.get(tensor.dtype) or _name_of(tensor), None)
        if dtype is None:
            raise _lacks("mlx", tensor)
        if not data:
            return mx.zeros(shape, dtype)
        # mlx cannot adopt memory, so this copies.
        bits = mx.array(data.cast(FORMATS[dtype.size], list(shape) or [1]))
        return bits.view(dtype).reshape(shape)

    return wrap


WRAPPERS = {"pt": _torch, "np": _numpy, "mlx": _mlx}
_SPELLINGS = {"torch": "pt", "pytorch": "pt", "numpy": "np"}


def framework_named(name: str) -> str:
    if (framework := _SPELLINGS.get(name, name)) not in WRAPPERS:
        raise Error(f'the framework must be "pt", "np" or "mlx", not {name!r}')
    return framework
