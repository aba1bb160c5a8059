"""What mlx-lm makes of each stored weight, found by following its values through `sanitize`."""

import re
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import load_model

from families.published import as_published
from families.table import Facts, is_common, patterns_for
from families.tiny import Family
from families.trial import Subject

PER_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)\.weight")
EIGHT_BITS = {"group_size": 64, "bits": 8}


def in_layer(name: str) -> str:
    return re.split(r"\.\d+\.", name)[-1]


def fingerprint(array: Any) -> tuple[float, ...]:
    """Two corners of the first matrix."""
    matrix = array.reshape(-1, *array.shape[-2:])[0]
    return matrix[0, 1].item(), matrix[-1, -2].item()


def keeps_scales(model: Any, weights: dict[str, Any], names: list[str]) -> bool:
    """Whether those weights, once quantized, still load under their stored names."""
    weights, model = dict(weights), type(model)(model.args)  # `sanitize` may change the model.
    for name in names:
        parts = mx.quantize(weights[name], group_size=32)
        for part, array in zip(("weight", "scales", "biases"), parts, strict=True):
            weights[name.removesuffix("weight") + part] = array
    try:
        weights = model.sanitize(weights) if hasattr(model, "sanitize") else weights
    except Exception:
        return False
    modules = dict(model.named_modules())
    scaled = {name.removesuffix(".scales") for name in weights if name.endswith(".scales")}
    packed = {k.removesuffix(".weight") for k, v in weights.items() if v.dtype == mx.uint32}
    return scaled == packed and all(hasattr(modules.get(each), "to_quantized") for each in scaled)


def facts_from(model: Any, weights: dict[str, Any]) -> Facts:
    stacks = {
        fingerprint(module.weight): name
        for name, module in model.named_modules()
        if hasattr(module, "to_quantized") and module.weight.ndim == 3
    }
    matrices = [n for n, w in weights.items() if w.ndim == 2 and n.endswith(".weight")]
    experts = [name for name in matrices if PER_EXPERT.fullmatch(name)]
    renames = {}
    for name in experts:
        if stack := stacks.get(fingerprint(weights[name])):
            usual = in_layer(PER_EXPERT.sub(r"\1.switch_mlp.\3", name))
            renames[f"*.{usual}.weight"] = f"*.{in_layer(stack)}.weight"

    by_shape: dict[str, list[str]] = {}
    for name in matrices:
        if name not in experts and weights[name].shape[-1] % 32 == 0:
            by_shape.setdefault(re.sub(r"\d+", "0", name), []).append(name)
    plain = [
        n for each in by_shape.values() if not keeps_scales(model, weights, each) for n in each
    ]
    plain = [name for name in plain if not is_common(name, "tower", "norm")]
    choose = getattr(model, "quant_predicate", None) or (lambda name, module: True)
    modules = (
        (name, each) for name, each in model.named_modules() if hasattr(each, "to_quantized")
    )
    precise = {in_layer(n) + ".weight" for n, each in modules if choose(n, each) == EIGHT_BITS}
    return {
        "mlx_plain": patterns_for(plain, matrices),
        "mlx_renames": {old: new for old, new in sorted(renames.items()) if old != new},
        "mlx_needs_stacks": bool(experts) and not keeps_scales(model, weights, experts),
        "mlx_eight_bits": patterns_for((n for n in matrices if in_layer(n) in precise), matrices),
    }


def derive_mlx(family: Family) -> Facts:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            folder = as_published(Subject(family, Path(scratch)))
            model, _ = load_model(folder)
        except (
            Exception,
            SystemExit,
        ):  # mlx-lm lacks the family, or does not read it as transformers saves it.
            return {}
        return facts_from(model, mx.load(str(folder / "model.safetensors")))
