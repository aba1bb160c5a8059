"""mlx-lm reads checkpoints as they are published, with keys that transformers 5 leaves out."""

import importlib
import json
from pathlib import Path
from typing import Any

from mlx_lm.utils import MODEL_REMAPPING
from safetensors.torch import load_file, save_file

from families.sizes import SIZES, Settings
from families.trial import Subject

USUAL_KEYS: Settings = {"head_dim": 32, "rope_theta": 1e4, "vocab_size": SIZES["vocab_size"]}
SYNONYMS = {"num_experts": "num_local_experts", "n_routed_experts": "num_local_experts"}
YARN = {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 128}
NO_AUX = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
KDA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 4, "head_dim": 32}
PUBLISHED_KEYS: dict[str, Settings] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "bailing_hybrid": {"group_norm_size": 1},
    "deepseek_v2": {"rope_scaling": YARN},
    "exaone4": {"sliding_window_pattern": "LLLG"},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "gemma3_text": {"sliding_window_pattern": 2},
    "glm_moe_dsa": NO_AUX,
    "gpt2": {"n_ctx": 128},
    "gpt_bigcode": {"n_inner": 512},
    "gpt_neox": {"rotary_emb_base": 10000, "rotary_pct": 0.25},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kimi_linear": {"linear_attn_config": KDA},
    "lfm2": {"block_dim": 128, "block_ff_dim": 256},
    "longcat_flash": {
        "attention_method": "MLA",
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "mamba2": {"intermediate_size": 256},
    "minicpm3": {"rope_scaling": {}},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 16},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "solar_open": {
        "intermediate_size": 256,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 1,
    },
}
# Their experts are published in stacks, as [experts, inputs, outputs] if True.
STACKED = {"qwen3_5_moe": False, "qwen3_vl_moe": True}


def with_older_keys(settings: Settings, config: Any, tied: bool) -> Settings:
    older = {key: getattr(config, key) for key in config.attribute_map if hasattr(config, key)}
    rope: Settings = settings.get("rope_parameters") or {}
    older |= rope.get("full_attention", rope) | {"rope_scaling": None}
    older |= {key: settings[known] for key, known in SYNONYMS.items() if known in settings}
    if "text_config" in settings:
        settings["text_config"] = with_older_keys(settings["text_config"], config.text_config, tied)
    own = PUBLISHED_KEYS.get(config.model_type, {})
    return USUAL_KEYS | older | settings | {"tie_word_embeddings": tied} | own


def as_published(subject: Subject) -> Path:
    """In F32, since MLX on the CPU runs plain experts in no other dtype."""
    kind = subject.family.model_type
    importlib.import_module(f"mlx_lm.models.{MODEL_REMAPPING.get(kind, kind).replace('-', '_')}")
    folder, config = subject.folder / "published", subject.family.config()
    tensors = load_file(subject.f32 / "model.safetensors")
    if config.model_type in STACKED:
        tensors = subject.load(subject.f32).state_dict()
        for name, tensor in tensors.items():
            if ".experts." in name and STACKED[config.model_type]:
                tensors[name] = tensor.mT.contiguous()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((subject.f32 / "config.json").read_text())
    settings = with_older_keys(settings, config, getattr(config, "tie_word_embeddings", False))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
