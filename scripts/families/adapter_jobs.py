"""Adapters that PEFT saves, and how it judges their merge."""

import contextlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch

from families.running import distance, logits
from families.trial import EXACT, NotApplicable, Subject, Trial, require_near


def all_linear(model: Any) -> dict[str, Any]:
    return {"target_modules": "all-linear"}


def on_embedding(model: Any) -> dict[str, Any]:
    """Every module that shares the head's weight, so that the view must untie them."""
    head = model.get_output_embeddings()
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module.weight is getattr(head, "weight", None)
    ]
    if not names:
        raise NotApplicable("the head is not tied")
    return {"target_modules": names}


def tied_names(model: Any) -> set[str]:
    parameters = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for _, parameter in parameters)
    return {name for name, parameter in parameters if uses[id(parameter)] > 1}


def train(model: Any, tied: set[str]) -> None:
    """Moves the adapter's values, but for a tied layer that is never called and so never learns."""
    layers = {name: each for name, each in model.named_modules() if name + ".weight" in tied}
    idle = set(layers)
    for name, layer in layers.items():
        layer.register_forward_pre_hook(lambda *_, name=name: idle.discard(name))
    with contextlib.suppress(AttributeError):
        logits(model)
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name.partition(".lora_")[0] not in idle:
            parameter.data += 0.03 * torch.randn_like(parameter)


def adapter_trial(subject: Subject, options: Callable[[Any], dict[str, Any]]) -> Trial:
    """Each weight must be that of PEFT's merge, which gets only the tied ones wrong.

    The logits must be those with the adapter attached. Some models go round a linear layer to its
    weight, or fail with it wrapped, so for `all-linear` those of the merge will do as well.
    """
    model = subject.load(subject.f32)
    before, tied = logits(model), tied_names(model)
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **options(model)))
    train(model, tied)
    tuned.save_pretrained(subject.folder / "adapter")
    answers = []
    with contextlib.suppress(AttributeError):
        answers.append(logits(model))
    merged = tuned.merge_and_unload()
    if options is all_linear:
        answers.append(logits(merged))
    if not (answers := [each for each in answers if distance(each, before) > 10 * EXACT]):
        raise NotApplicable("the adapter changes nothing")

    def check(folder: Path) -> None:
        view = subject.load(folder)
        weights = view.state_dict()
        for name, weight in merged.named_parameters():
            if name not in tied and not torch.allclose(weights[name], weight, atol=1e-5):
                raise ValueError(f"{name} has other values")
        found = logits(view)
        wanted = min(answers, key=lambda answer: distance(found, answer))
        require_near(found, wanted, EXACT, "the logits")

    return Trial(subject.f32, ["--lora", str(subject.folder / "adapter")], check)
