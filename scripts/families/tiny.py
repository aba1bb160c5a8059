"""Shrinks the default config of a family until its model builds in a moment."""

import copy
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from families.sizes import EXCEPTIONS, SIZES, Settings

warnings.filterwarnings("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()

# In the order that decides which class speaks for a model_type.
KINDS = {
    "image-text": "IMAGE_TEXT_TO_TEXT",
    "speech": "SPEECH_SEQ_2_SEQ",
    "encoder-decoder": "SEQ_TO_SEQ_CAUSAL_LM",
    "masked": "MASKED_LM",
    "causal": "CAUSAL_LM",
}
MAX_PARAMETERS = 40_000_000


@dataclass(frozen=True)
class Family:
    """A model class, with the model_type of its own config."""

    name: str
    model_type: str
    kind: str

    @property
    def model_class(self) -> Any:
        return getattr(transformers, self.name)

    def settings(self) -> Settings:
        return shrunk(self.model_class.config_class, EXCEPTIONS.get(self.model_type, {}), SIZES)

    def config(self) -> Any:
        config = self.model_class.config_class(**self.settings())
        config.architectures = [self.name]
        return config

    def outline(self, config: Any) -> Any:
        """The model without its values."""
        with torch.device("meta"):
            return self.model_class._from_config(config)

    def random_model(self, config: Any) -> Any:
        size = sum(each.numel() for each in self.outline(copy.deepcopy(config)).parameters())
        if size > MAX_PARAMETERS:
            raise ValueError(f"the tiny model has {size} parameters")
        torch.manual_seed(0)
        model = self.model_class._from_config(config, dtype=torch.float32)
        # Some start at zero, which would hide a layer, and equal rows would hide a reordering.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                matrix = sum(side > 1 for side in parameter.shape) > 1
                noise = 0.05 * torch.randn_like(parameter)
                parameter.data = noise if matrix else parameter.data + noise
        return model


@cache
def all_families() -> dict[str, Family]:
    families: dict[str, Family] = {}
    for kind, mapping in KINDS.items():
        for names in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").values():
            for name in [names] if isinstance(names, str) else names:
                config_class = getattr(getattr(transformers, name, None), "config_class", None)
                if name not in families and config_class and config_class.model_type:
                    families[name] = Family(name, config_class.model_type, kind)
    return families


def shrunk(config_class: Any, exceptions: Settings, sizes: dict[str, int]) -> Settings:
    """The arguments that make a config small. Its class works out what follows from them."""
    default = config_class()
    values = default.to_dict()
    settings: Settings = {k: sizes[k] for k in values if k in sizes and type(values[k]) is int}
    tokens = (key for key in values if key.endswith(("token_id", "token_ids", "_index")))
    for place, key in enumerate(tokens):
        if type(values[key]) is int and values[key] >= 16:
            settings[key] = sizes["vocab_size"] - 1 - place
        elif isinstance(values[key], list):
            settings[key] = [min(token, sizes["vocab_size"] - 1) for token in values[key]]
    if "qk_rope_head_dim" in settings:
        # Latent attention has as many keys as queries, and works out its own head size.
        settings.pop("head_dim", None)
        if "num_key_value_heads" in settings:
            settings["num_key_value_heads"] = sizes["num_attention_heads"]
    settings |= copy.deepcopy(exceptions)
    for key in default.sub_configs:
        if (part := getattr(default, key, None)) is not None:
            own = EXCEPTIONS.get(part.model_type, {}) | exceptions.get(key, {})
            settings[key] = shrunk(type(part), own, sizes) | {"model_type": part.model_type}
    return settings
