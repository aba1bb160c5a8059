"""The checkpoints that the benchmarks read: Llamas of random weights, and one sparse giant."""

import json
import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

HIDDEN, INNER, KEYS, VOCABULARY = 2048, 5632, 256, 32000
LAYERS = 22  # With these sizes, 2.2 GB.
SHARD_BYTES = 500_000_000
LORA_RANK = 16
INDEX = "model.safetensors.index.json"
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}

Shapes = dict[str, tuple[int, ...]]


def llama_shapes(layers: int) -> Shapes:
    shapes: Shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    norms = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    for layer in range(layers):
        for name, shape in (PROJECTIONS | norms).items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    return shapes | {"model.norm.weight": (HIDDEN,), "lm_head.weight": (VOCABULARY, HIDDEN)}


def in_shards(shapes: Shapes) -> Iterator[Shapes]:
    shard: Shapes = {}
    for name, shape in shapes.items():
        if 2 * sum(map(math.prod, [shape, *shard.values()])) > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = shape
    yield shard


def write_index(folder: Path, weight_map: dict[str, str]) -> None:
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def write_weights(folder: Path, shapes: Shapes, seed: int) -> None:
    """Each tensor is a stretch of one pool, since drawing 20 GB would take minutes."""
    largest = max(map(math.prod, shapes.values()))
    pool = (torch.randn(2 * largest, generator=torch.manual_seed(seed)) * 0.02).bfloat16()
    places = np.random.default_rng(seed)
    shards = list(in_shards(shapes))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {
            name: pool[places.integers(largest) :][: math.prod(shape)].reshape(shape).clone()
            for name, shape in shard.items()
        }
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    write_index(folder, weight_map)


def write_llama(folder: Path, layers: int = LAYERS, seed: int = 0) -> None:
    write_weights(folder, llama_shapes(layers), seed)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def write_donor(folder: Path) -> None:
    """A head of 1.5% of the model, as Qwen3.6's is, in a shard with a tensor that stays behind."""
    head = {f"mtp.{name}.weight": (HIDDEN, HIDDEN) for name in ("fc", "q", "k", "v")}
    write_weights(folder, {"body.weight": (INNER, HIDDEN), **head}, seed=2)


def write_adapter(folder: Path) -> None:
    torch.manual_seed(3)
    tensors = {}
    for layer in range(LAYERS):
        for name, (rows, columns) in PROJECTIONS.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(LORA_RANK, columns) * 0.02
            tensors[f"{module}.lora_B.weight"] = torch.randn(rows, LORA_RANK) * 0.02
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in PROJECTIONS]
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 32, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_giant(folder: Path) -> None:
    """200,080 tensors and 1.05 TB in 61 shards, of which only the headers take disk."""
    layers, experts, shape = 61, 1093, [1280, 2048]
    weight_map: dict[str, str] = {}
    for layer in range(layers):
        names = [
            f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj.weight"
            for expert in range(experts)
            for kind in ("down", "gate", "up")
        ]
        names.append(f"model.layers.{layer}.self_attn.o_proj.weight")
        size = 2 * math.prod(shape)
        header = {
            name: {"dtype": "BF16", "shape": shape, "data_offsets": [i * size, (i + 1) * size]}
            for i, name in enumerate(names)
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file = folder / f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        file.write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(file, 8 + len(text) + size * len(names))
        weight_map |= dict.fromkeys(names, file.name)
    write_index(folder, weight_map)
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))
