"""The sweep's jobs that drop, repeat and reorder layers."""

import contextlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from families.running import can_generate, logits
from families.trial import EXACT, Subject, Trial, require_near

DROPPED_LAYER = 2


def layer_lists(model: Any) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(each, torch.nn.ModuleList)}


def pass_through(module: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    given = args[0] if args else kwargs["hidden_states"]
    return (given, *output[1:]) if isinstance(output, tuple | list) else given


def layers_trial(subject: Subject) -> Trial:
    """The reference is the original, with one layer of each shortened list switched off."""

    def check(folder: Path) -> None:
        view, original = subject.load(folder), subject.load(subject.f32)
        lengths = {name: len(layers) for name, layers in layer_lists(view).items()}
        lists = layer_lists(original).items()
        shortened = [each for name, each in lists if (len(each), lengths.get(name)) == (4, 3)]
        if not shortened:
            raise ValueError("no list of layers became shorter")
        found = logits(view)
        if not can_generate(view) and can_generate(original):
            raise ValueError("it does not generate")
        for layers in shortened:
            layers[DROPPED_LAYER].register_forward_hook(pass_through, with_kwargs=True)
        try:
            require_near(found, logits(original), EXACT, "the logits")
        except Exception:
            # A layer that returns more than its hidden states cannot be passed through.
            for layers in shortened:
                del layers[DROPPED_LAYER]
            for module in original.modules():
                for key in ("n_layers", "num_hidden_layers"):
                    if vars(module).get(key) == 4:
                        setattr(module, key, 3)
            require_near(found, logits(original), EXACT, "the logits")

    logits(subject.load(subject.f32))
    return Trial(subject.f32, ["--step", 'layers: "0,1,3"'], check)


@dataclass
class Call:
    """The states that went into a layer, by place or keyword, and the first that came out."""

    given: dict[int | str, torch.Tensor]
    output: torch.Tensor | None = None


Calls = dict[str, list[Call | None]]  # By list of layers.


def recorded_calls(model: Any, replayed: Calls | None = None) -> Calls:
    """Returns each layer's first call in a pass. A replayed layer gets that call's states, and
    the masks and positions that its own model makes."""
    lists = layer_lists(model)
    names = replayed or [name for name, each in lists.items() if len(each) == 4]
    calls: Calls = {name: [None] * len(lists[name]) for name in names}

    def before(name: str, place: int, _: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if calls[name][place]:
            return None
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        if replayed and (call := replayed[name][place]):
            given |= {key: each.clone() for key, each in call.given.items()}
        tensors = ((key, each) for key, each in given.items() if torch.is_tensor(each))
        states = {k: v.clone() for k, v in tensors if k in (0, "hidden_states") or v.ndim == 3}
        calls[name][place] = Call(states)
        return tuple(given[at] for at in range(len(args))), {key: given[key] for key in kwargs}

    def after(name: str, place: int, _: Any, args: tuple, output: Any) -> None:
        output = output[0] if isinstance(output, tuple | list) else output
        call = calls[name][place]
        if call and call.given and call.output is None and torch.is_tensor(output):
            call.output = output.clone()

    with contextlib.ExitStack() as hooks:
        for name in calls:
            for place, layer in enumerate(lists[name]):
                start, end = partial(before, name, place), partial(after, name, place)
                hooks.enter_context(layer.register_forward_pre_hook(start, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(end))
        logits(model)
    return calls


def is_in_order(layers: Any, original: Any, order: list[int]) -> bool:
    def is_copy(layer: Any, source: Any) -> bool:
        own, wanted = layer.state_dict(), source.state_dict()
        shared = own.keys() & wanted.keys()
        return bool(shared) and all(torch.equal(own[name], wanted[name]) for name in shared)

    sources = [original[source] for source in order]
    return len(layers) == len(order) and all(map(is_copy, layers, sources))


def order_trial(subject: Subject, order: list[int]) -> Trial:
    """Each layer of the view must hold and compute what its source does in the original."""
    original = subject.load(subject.f32)
    calls = recorded_calls(original)

    def check(folder: Path) -> None:
        view = subject.load(folder)
        if not logits(view).isfinite().all():
            raise ValueError("the logits are not finite")
        lists = layer_lists(view)
        moved = [
            name for name in calls if is_in_order(lists[name], layer_lists(original)[name], order)
        ]
        if not moved:
            raise ValueError("no list of layers has the new order")
        wanted = {name: [calls[name][source] for source in order] for name in moved}
        for name, found in recorded_calls(view, wanted).items():
            for place, (call, source) in enumerate(zip(found, wanted[name], strict=True)):
                if call and source and call.output is not None and source.output is not None:
                    require_near(call.output, source.output, EXACT, f"layer {place}'s results")

    return Trial(subject.f32, ["--step", f"layers: {order}"], check)
