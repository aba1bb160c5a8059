"""A family's tiny model as it would be published, and as mlx_lm.convert would write it."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_model, quantize_model, save_config, save_model
from safetensors.torch import load_file, save_file

from families.published import as_published
from families.sizes import Settings, alternating
from families.tiny import Family
from families.trial import Subject

Tensors = dict[str, Any]

# By model_type: settings that mlx-lm insists on, or without which it would change less.
SETTINGS: dict[str, Settings] = {
    "falcon_h1": {
        "embedding_multiplier": 5.6,
        "lm_head_multiplier": 0.4,
        "attention_in_multiplier": 1.2,
        "attention_out_multiplier": 0.9,
        "mlp_multipliers": [0.8, 0.6],
        "ssm_in_multiplier": 1.3,
        "ssm_out_multiplier": 0.2,
        "ssm_multipliers": [0.35, 0.25, 0.7, 0.5, 1.5],
    },
    "gpt_neox": {"intermediate_size": 512},
    "kimi_k25": {"tie_word_embeddings": False},
    "kimi_linear": {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
    "mimo_v2_flash": alternating("layer_types", "full_attention", "sliding_attention"),
    "minimax_m2": {"rotary_dim": 16},
    "olmo_hybrid": {"linear_num_key_heads": 4},
    "recurrent_gemma": {"num_key_value_heads": 1},
}
# Further models of a family, which have other tensors.
VARIANTS: dict[str, list[Settings]] = {
    "granitemoehybrid": [{"num_local_experts": 0, "intermediate_size": 128}]
}
# Where published checkpoints have other names than save_pretrained gives them.
PUBLISHED_NAMES = {
    "kimi_k25": {r"model\.blocks": "model.layers", r"^model\.mm_": "mm_"},
    "kimi_linear": {r"block_sparse_moe\.(\w+_proj)": r"mlp.\1"},
    "olmo_hybrid": {
        r"\.attention_layer_norm": ".input_layernorm",
        "feedforward_layer_norm": "post_attention_layernorm",
    },
}
# Keys of published configs that only mlx-lm reads.
MLX_KEYS: dict[str, Settings] = {
    "gemma4_unified": {"hidden_size_per_layer_input": 0},
    "kimi_linear": {"first_k_dense_replace": 1},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 0, 1],
        "moe_layer_freq": [0, 1, 1, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": 8,
        "n_shared_experts": None,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "layernorm_epsilon": 1e-5,
        "swa_rope_theta": 1e4,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        "swa_head_dim": 32,
        "swa_v_head_dim": 32,
    },
}


@dataclass(frozen=True)
class Variant(Family):
    more: Settings = field(default_factory=dict, compare=False)

    def settings(self) -> Settings:
        return super().settings() | SETTINGS.get(self.model_type, {}) | self.more


def variants_of(family: Family) -> list[Family]:
    kinds = [{}, *VARIANTS.get(family.model_type, [])]
    return [Variant(family.name, family.model_type, family.kind, more) for more in kinds]


def published_tensors(subject: Subject) -> Tensors:
    tensors = load_file(as_published(subject) / "model.safetensors")
    for old, new in PUBLISHED_NAMES.get(subject.family.model_type, {}).items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def for_mlx_lm(model_type: str, tensors: Tensors) -> Tensors:
    """mlx-lm reads a few families only in the form of one release."""
    if model_type == "gpt2":
        return {name.removeprefix("transformer."): each for name, each in tensors.items()}
    if model_type == "gpt_oss":
        return dict(
            (f"{name}.weight", each.mT.contiguous()) if name.endswith("_proj") else (name, each)
            for name, each in tensors.items()
        )
    if model_type == "muse_glimmer":
        return {name: each for name, each in tensors.items() if ".vision_" not in name}
    return tensors


def loaded_by_mlx(subject: Subject, tensors: Tensors) -> tuple[Any, Settings]:
    """mlx-lm's model and config. `published_tensors` must have been called."""
    folder, kind = subject.folder / "for-mlx", subject.family.model_type
    folder.mkdir(exist_ok=True)
    save_file(for_mlx_lm(kind, tensors), folder / "model.safetensors")
    config = json.loads((subject.folder / "published/config.json").read_text())
    config.get("text_config", config).update(MLX_KEYS.get(kind, {}))
    (folder / "config.json").write_text(json.dumps(config))
    model, config = load_model(folder)
    return model, config


def as_downloaded(subject: Subject, bits: int | None) -> Path:
    """What mlx_lm.convert does, less the tokenizer that a tiny model lacks."""
    model, config = loaded_by_mlx(subject, published_tensors(subject))
    if bits is not None:
        model, config = quantize_model(model, config, 32, bits)
    # transformers trips over some of the keys that were added for mlx-lm.
    own = json.loads((subject.f32 / "config.json").read_text())
    own, text = (each.get("text_config", each) for each in (own, config))
    for key in text.keys() - own.keys() - {"quantization", "quantization_config", "norm_topk_prob"}:
        del text[key]
    if "layer_types" in own:
        text["layer_types"] = own["layer_types"]
    folder = subject.folder / "mlx"
    save_model(folder, model)
    has_tower = "vision_tower" in getattr(model, "model", {})
    save_config(config, folder / "config.json", keep_vision_config=has_tower)
    return folder
