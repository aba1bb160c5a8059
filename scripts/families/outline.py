"""A model on the meta device, under the names that it has in memory and in files."""

import copy
from functools import cached_property
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from families.tiny import Family


class Outline:
    def __init__(self, family: Family, config: Any, model: Any = None) -> None:
        self.family, self.config = family, config
        self.model = family.outline(copy.deepcopy(config)) if model is None else model
        self.memory: dict[str, Any] = dict(self.model.state_dict())
        transforms = get_model_conversion_mapping(self.model, add_legacy=False)
        self.renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]

    @cached_property
    def saved(self) -> dict[str, Any]:
        """As save_pretrained writes a new model, tied tensors included."""
        return loading.revert_weight_conversion(self.model, self.memory)

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The same, and with the prefixes that published checkpoints have."""
        saved = self.saved
        self.model._weight_conversions = get_model_conversion_mapping(self.model, add_legacy=False)
        published = loading.revert_weight_conversion(self.model, self.memory)
        return saved | {k: v for k, v in published.items() if self.target(k)[0] in self.memory}

    def target(self, name: str) -> tuple[str, Any]:
        """The first tensor in memory that a stored one goes into, and its converter, if any."""
        target, pattern = loading.rename_source_key(
            name, self.renamings, self.converters, self.model.base_model_prefix, self.memory
        )
        if target not in self.memory and name in self.saved:
            # A few classes reach it only in two rounds, but a mere renaming keeps the object.
            target = next((k for k, v in self.memory.items() if v is self.saved[name]), target)
        return target, next((c for c in self.converters if pattern in c.source_patterns), None)

    def takes_scales(self, name: str) -> bool:
        """Whether the scale of a stored weight is renamed along with it."""
        renamed = (
            loading.apply_renamings(each, self.renamings) for each in (name, name + "_scale")
        )
        return next(renamed) + "_scale" == next(renamed)

    def owner(self, name: str) -> Any:
        """The module that holds a stored tensor."""
        target = self.target(name)[0]
        return (
            self.model.get_submodule(target.rpartition(".")[0]) if target in self.memory else None
        )


def operations(converter: Any) -> list[str]:
    return [type(each).__name__ for each in converter.operations] if converter else []
