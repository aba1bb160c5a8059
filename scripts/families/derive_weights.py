"""What each weight is to transformers, and what is tied to what."""

import copy
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from transformers.pytorch_utils import Conv1D

from families.outline import Outline, operations
from families.table import Facts, is_common, patterns_for

# What only cuts or joins the rows of matrices, or transposes them.
ROW_MOVES = [[], ["Chunk"], ["Split"], ["Concatenate"], ["Transpose"], ["Inkling2UnpadVocab"]]


def is_unlike_linear(name: str) -> bool:
    embedding = is_common(name, "embedding") and not is_common(name, "projection")
    return embedding or is_common(name, "norm", "input_embedding", "router")


def is_left_alone(name: str) -> bool:
    """Whether the common decoder's names already keep `quantize` off it."""
    return is_unlike_linear(name) or is_common(name, "output_head", "task_head")


def weights_read_at_start(model: Any) -> set[int]:
    """The linear layers whose `weight` is touched by initialization, which runs on every load.

    A packed weight has another name. Code that looks first is content without one.
    """
    found: set[int] = set()
    lookup = torch.nn.Module.__getattr__

    def without_weight(module: Any, name: str) -> Any:
        if name != "weight" or not isinstance(module, torch.nn.Linear) or id(module) in found:
            return lookup(module, name)
        raise AttributeError(name, name=name, obj=module)

    for module in model.modules():
        module._is_hf_initialized = False
    with mock.patch.object(torch.nn.Module, "__getattr__", without_weight):
        while True:
            try:
                model.initialize_weights()
                return found
            except AttributeError as error:
                if error.name != "weight" or id(error.obj) in found:
                    raise
                found.add(id(error.obj))


def image_modules(model: Any) -> set[int]:
    """Those that `generate` may run on an image before the model's own first pass."""
    ahead = getattr(model, "_supports_mm_encoder_outputs", bool)()
    if not ahead or "image" not in model.input_modalities:
        return set()
    others = [each for name, each in model.named_modules() if "audio" in name or "speech" in name]
    return set(map(id, model.modules())) - set(map(id, [*model.get_decoder().modules(), *others]))


def tie_groups(outline: Outline) -> list[list[str]]:
    """The stored names of what `tie_word_embeddings` ties, each with the usual holder first."""
    config = copy.deepcopy(outline.config)
    for part in (config, config.get_text_config(decoder=True)):
        part.tie_word_embeddings = True
    tied = outline.family.outline(config).get_expanded_tied_weights_keys(all_submodels=True)
    stored = {outline.target(name)[0]: name for name in outline.saved}
    groups: dict[str, list[str]] = {}
    for name, source in tied.items():
        while tied.get(source, source) != source:
            source = tied[source]
        if name != source and name in outline.memory:
            groups.setdefault(source, [source]).append(name)
    return [[stored.get(name, name) for name in group] for group in groups.values()]


def derive_ties(outline: Outline, marked: Callable[[Callable[[str], bool]], list[str]]) -> Facts:
    groups = tie_groups(outline)
    in_layers = [g for g in groups if any(w.isdigit() for name in g for w in name.split("."))]
    groups = [group for group in groups if group not in in_layers]
    tied = [name for group in groups for name in group if name.endswith(".weight")]
    head = outline.model.get_output_embeddings()
    heads = {name for name in outline.saved if name in tied or outline.owner(name) is head}
    heads = {name for name in heads if isinstance(outline.owner(name), torch.nn.Linear)}
    shared = {name for group in in_layers for name in group}
    forward = inspect.getsource(inspect.unwrap(type(outline.model).forward))
    return {
        "ties": groups,
        "tied_by_default": bool(groups and getattr(outline.config, "tie_word_embeddings", False)),
        "tie_scales_output": "tie_word_embeddings" in forward,
        "output_scale": "scale_decoder_outputs" if "scale_decoder_outputs" in forward else None,
        "other_head": marked(lambda name: name in heads and not is_common(name, "output_head")),
        "input_embedding": marked(
            lambda name: name in set(tied) - heads and not is_common(name, "input_embedding")
        ),
        "shared": marked(shared.__contains__),
    }


def derive_weights(outline: Outline) -> Facts:
    matrices = [n for n, t in outline.stored.items() if t.ndim == 2 and n.endswith(".weight")]
    stacks = [n for n, t in outline.stored.items() if t.ndim == 3 and "conv" not in n]
    kinds = {name: operations(outline.target(name)[1]) for name in outline.stored}
    owners = {name: outline.owner(name) for name in matrices + stacks}
    on_images = image_modules(outline.model)
    read_at_start = weights_read_at_start(outline.model)

    def marked(test: Callable[[str], bool], names: list[str] = matrices) -> list[str]:
        return patterns_for(filter(test, names), names)

    def is_linear(name: str) -> bool:
        return isinstance(owners[name], torch.nn.Linear)

    def is_expert(name: str) -> bool:
        return any("MergeModulelist" in kind or "Experts" in kind for kind in kinds[name])

    def is_transposed(name: str) -> bool:
        turned = len(outline.stored[name].shape) == 2 and kinds[name] == ["Transpose"]
        return turned or isinstance(owners[name], Conv1D)

    def is_bare(name: str) -> bool:
        other = torch.nn.Linear, torch.nn.Embedding, Conv1D, type(None)
        return not (is_left_alone(name) or is_expert(name) or isinstance(owners[name], other))

    def sees_images(name: str) -> bool:
        usual = is_left_alone(name) or is_common(name, "tower")
        head = owners[name] is outline.model.get_output_embeddings()
        return is_linear(name) and id(owners[name]) in on_images and not usual and not head

    def is_renamed(name: str) -> bool:
        return outline.target(name)[0] != name

    converted = [name for name, tensor in outline.stored.items() if tensor.ndim > 1]
    turned = [n for n, t in outline.stored.items() if t.ndim == 2 and kinds[n] == ["Transpose"]]
    return derive_ties(outline, marked) | {
        "embedding": marked(
            lambda n: isinstance(owners[n], torch.nn.Embedding) and not is_left_alone(n)
        ),
        "bare": marked(is_bare),
        "transposed": marked(is_transposed, matrices + turned)
        + marked(lambda n: getattr(owners[n], "is_transposed", False) and "bias" not in n, stacks),
        "known_linear": marked(lambda n: is_linear(n) and is_renamed(n) and is_unlike_linear(n)),
        "converted": marked(lambda n: bool(kinds[n]) and not is_expert(n) and not is_left_alone(n)),
        "permuted": marked(lambda n: kinds[n] not in ROW_MOVES and not is_expert(n), converted),
        "loses_scales": marked(
            lambda n: is_linear(n) and not is_left_alone(n) and not outline.takes_scales(n)
        ),
        "sees_images": marked(sees_images),
        "read_at_start": marked(lambda n: id(owners[n]) in read_at_start and not is_left_alone(n)),
    }
