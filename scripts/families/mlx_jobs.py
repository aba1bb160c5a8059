"""The jobs that mlx-lm judges, and the way back from what it writes."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

from families.mlx_download import as_downloaded, variants_of
from families.published import as_published
from families.running import TOKENS, load, logits
from families.tiny import all_families
from families.trial import EXACT, Subject, Trial, require_mostly_near, require_near


def as_torch(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32)))


def mlx_logits(model: Any) -> torch.Tensor:
    return as_torch(model(mx.array([TOKENS[:6]])))


def decoded_parameters(model: Any) -> dict[str, Any]:
    parameters = dict(tree_flatten(model.parameters()))
    for name, module in model.named_modules():
        if isinstance(module, nn.Module) and "scales" in module and hasattr(module, "bits"):
            codes = module.weight, module.scales, module.get("biases")
            settings = {key: getattr(module, key) for key in ("group_size", "bits", "mode")}
            parameters[f"{name}.weight"] = mx.dequantize(*codes, **settings)
    return parameters


def mlx_trial(subject: Subject, scheme: str, mode: str, limit: float) -> Trial:
    source = as_published(subject)
    mlx_logits(load_model(source)[0])

    def check(folder: Path) -> None:
        model, _ = load_model(folder)
        found = decoded_parameters(model)
        original, _ = load_model(source)
        for name, weight in tree_flatten(original.parameters()):
            if weight.size > 1 and as_torch(weight).std() > 0:
                values = as_torch(found[name]), as_torch(weight)
                require_near(*values, limit, f"the values of {name}")
        original.load_weights([(k, found[k]) for k, _ in tree_flatten(original.parameters())])
        require_mostly_near(mlx_logits(model), mlx_logits(original), limit)

    def reference(view: Path, folder: Path) -> None:
        """What mlx_lm.convert does, less the tokenizer that a tiny model lacks."""
        model, config = quantize_model(*load_model(source), None, None, mode=mode)
        save_model(folder, model)
        save_config(config, folder / "config.json")

    return Trial(source, ["--quantize", scheme], check, reference)


def load_as_declared(folder: Path) -> Any:
    """A model that has lost its towers is of another class."""
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return load(all_families()[name], folder)


def require_same_model(view: Any, original: Any, limit: float) -> None:
    """A router magnifies any error, so the original gets the view's weights before it answers."""
    getters = "get_decoder", "get_output_embeddings"
    for getter in getters if type(view) is not type(original) else [None]:
        own, wanted = (getattr(each, getter)() if getter else each for each in (view, original))
        if getter == "get_decoder":
            own, wanted = (getattr(each, "model", each) for each in (own, wanted))
        found = own.state_dict()
        for name, weight in wanted.state_dict().items():
            if not (found[name] - weight).norm() <= limit * weight.float().norm():
                raise ValueError(f"{name} has other values")
        wanted.load_state_dict(found)
    require_near(logits(view), logits(original), EXACT, "the logits")


def from_mlx_trial(subject: Subject) -> Trial:
    subject = Subject(variants_of(subject.family)[0], subject.folder / "from-mlx")
    source, original = as_downloaded(subject, bits=8), subject.load(subject.f32)
    logits(original)

    def check(folder: Path) -> None:
        require_same_model(load_as_declared(folder), original, 0.01)

    return Trial(source, ["--step", "dequantize: f32"], check)


MLX_JOBS: dict[str, Callable[[Subject], Trial]] = {
    "mlx-q4": partial(mlx_trial, scheme="mlx-q4", mode="affine", limit=0.17),
    "mlx-mxfp4": partial(mlx_trial, scheme="mlx-mxfp4", mode="mxfp4", limit=0.17),
    "mlx-nvfp4": partial(mlx_trial, scheme="mlx-nvfp4", mode="nvfp4", limit=0.17),
    "mlx-mxfp8": partial(mlx_trial, scheme="mlx-mxfp8", mode="mxfp8", limit=0.1),
}
