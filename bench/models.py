"""The checkpoints that the benchmarks read: Llamas of random weights, and sparse giants."""

import json
import math
import os
import shutil
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

LORA_RANK = 16
INDEX = "model.safetensors.index.json"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Size:
    """By default, 2.2 GB."""

    hidden: int = 2048
    inner: int = 5632
    keys: int = 256
    vocabulary: int = 32000
    layers: int = 22
    shard_bytes: int = 500_000_000
    experts: int = 1093  # In each layer of the giant.

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        hidden, inner, keys = self.hidden, self.inner, self.keys
        return {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }

    @property
    def small(self) -> "Size":
        """For the slowest peers. By default, 0.21 GB."""
        return replace(self, layers=2, vocabulary=min(self.vocabulary, 4096))


TINY = Size(hidden=256, inner=512, keys=64, vocabulary=512, shard_bytes=8_000_000, experts=6)


def llama_shapes(size: Size) -> Shapes:
    vector, table = (size.hidden,), (size.vocabulary, size.hidden)
    shapes: Shapes = {"model.embed_tokens.weight": table}
    norms = {"input_layernorm": vector, "post_attention_layernorm": vector}
    for layer in range(size.layers):
        for name, shape in (size.projections | norms).items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    return shapes | {"model.norm.weight": vector, "lm_head.weight": table}


def in_shards(shapes: Shapes, shard_bytes: int) -> Iterator[Shapes]:
    shard: Shapes = {}
    for name, shape in shapes.items():
        if 2 * sum(map(math.prod, [shape, *shard.values()])) > shard_bytes:
            yield shard
            shard = {}
        shard[name] = shape
    yield shard


def write_index(folder: Path, weight_map: dict[str, str]) -> None:
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))


def write_weights(folder: Path, size: Size, shapes: Shapes, seed: int) -> None:
    """Each tensor is a stretch of one pool, since drawing 20 GB would take minutes."""
    largest = max(map(math.prod, shapes.values()))
    pool = (torch.randn(2 * largest, generator=torch.manual_seed(seed)) * 0.02).bfloat16()
    places = np.random.default_rng(seed)
    shards = list(in_shards(shapes, size.shard_bytes))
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


def write_llama(folder: Path, size: Size, seed: int = 0) -> None:
    write_weights(folder, size, llama_shapes(size), seed)
    write_llama_config(folder, size)


def write_llama_config(folder: Path, size: Size, **changes: object) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": size.hidden,
        "intermediate_size": size.inner,
        "num_attention_heads": size.hidden // 64,
        "num_key_value_heads": size.keys // 64,
        "num_hidden_layers": size.layers,
        "vocab_size": size.vocabulary,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))


def awq_parts(rows: int, columns: int) -> dict[str, torch.Tensor]:
    groups = columns // 128
    return {
        "qweight": torch.randint(-(2**31), 2**31, (columns, rows // 8), dtype=torch.int32),
        "qzeros": torch.randint(-(2**31), 2**31, (groups, rows // 8), dtype=torch.int32),
        "scales": (torch.rand(groups, rows) / 100).half(),
    }


def modelopt_parts(rows: int, columns: int) -> dict[str, torch.Tensor]:
    return {
        "weight": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
        "weight_scale": (torch.rand(rows, columns // 16) * 448).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(3e-5),
        "input_scale": torch.tensor(0.01),
    }


# A weight's parts, the config, and how many layers take the room of one in BF16.
QUANTIZED = {
    "AWQ": (
        awq_parts,
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "version": "gemm",
        },
        3.85,
    ),
    "ModelOpt's NVFP4": (
        modelopt_parts,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        3.55,
    ),
}


def write_quantized(folder: Path, size: Size, method: str) -> None:
    """Random codes, in so many layers that it is as large as the BF16 model."""
    parts_of, settings, factor = QUANTIZED[method]
    size = replace(size, layers=round(size.layers * factor))
    torch.manual_seed(0)
    shards = list(in_shards(llama_shapes(size), int(size.shard_bytes * factor)))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors: dict[str, torch.Tensor] = {}
        for name, shape in shard.items():
            if name.endswith("_proj.weight"):
                module = name.removesuffix("weight")
                tensors |= {module + part: each for part, each in parts_of(*shape).items()}
            else:
                tensors[name] = (torch.randn(shape) * 0.02).half()
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    write_index(folder, weight_map)
    write_llama_config(folder, size, dtype="float16", quantization_config=settings)


def write_as_bin(folder: Path, model: Path) -> None:
    """The same shards, as transformers once saved them."""
    shutil.copy(model / "config.json", folder)
    for shard in model.glob("*.safetensors"):
        torch.save(load_file(shard), folder / f"pytorch_{shard.stem}.bin")
    weight_map = json.loads((model / INDEX).read_text())["weight_map"]
    renamed = {name: f"pytorch_{Path(file).stem}.bin" for name, file in weight_map.items()}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": renamed}))


def write_with_tokenizer(folder: Path, model: Path) -> None:
    """The same weights, with a small tokenizer that GGUF pads to the vocabulary."""
    for file in model.iterdir():
        os.link(file, folder / file.name)
    with open(folder / "tokenizer.model", "wb") as out:
        text = Path(__file__).with_name("perplexity.txt")
        sentencepiece.SentencePieceTrainer.train(
            input=text,
            model_writer=out,
            vocab_size=500,
            model_type="bpe",
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )


def write_finetune(folder: Path, base: Path, seed: int) -> None:
    """Each weight moves by about a tenth, so that many changes are equal in BF16, as real ones."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    torch.manual_seed(seed)
    for shard in base.glob("*.safetensors"):
        moved = {k: v + 0.002 * torch.randn_like(v) for k, v in load_file(shard).items()}
        save_file(moved, folder / shard.name, {"format": "pt"})


def write_donor(folder: Path, size: Size) -> None:
    """A head of 1.5% of the model, as Qwen3.6's is, in a shard with a tensor that stays behind."""
    head = {f"mtp.{name}.weight": (size.hidden, size.hidden) for name in ("fc", "q", "k", "v")}
    write_weights(folder, size, {"body.weight": (size.inner, size.hidden), **head}, seed=2)


def write_adapter(folder: Path, size: Size) -> None:
    torch.manual_seed(3)
    tensors = {}
    for layer in range(size.layers):
        for name, (rows, columns) in size.projections.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(LORA_RANK, columns) * 0.02
            tensors[f"{module}.lora_B.weight"] = torch.randn(rows, LORA_RANK) * 0.02
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = [name.partition(".")[2] for name in size.projections]
    config = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 32, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_experts(folder: Path, layers: int, experts: int, shape: list[int], shards: int) -> None:
    """Three tensors for each expert and one more for each layer. Only the headers take disk."""
    weight_map: dict[str, str] = {}
    size, per_shard = 2 * math.prod(shape), layers // shards
    modules = [f"mlp.experts.{n}.{kind}" for n in range(experts) for kind in ("down", "gate", "up")]
    for shard in range(shards):
        names = [
            f"model.layers.{layer}.{module}_proj.weight"
            for layer in range(shard * per_shard, (shard + 1) * per_shard)
            for module in [*modules, "self_attn.o"]
        ]
        header = {
            name: {"dtype": "BF16", "shape": shape, "data_offsets": [i * size, (i + 1) * size]}
            for i, name in enumerate(names)
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file = folder / f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        file.write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(file, 8 + len(text) + size * len(names))
        weight_map |= dict.fromkeys(names, file.name)
    write_index(folder, weight_map)
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": layers}))


def write_giant(folder: Path, size: Size, layers: int = 61) -> None:
    """With 61 layers, 200,080 tensors and 1.05 TB."""
    write_experts(folder, layers, size.experts, [1280, 2048], shards=layers)


def write_deep(folder: Path, size: Size) -> None:
    """100,400 tensors in 200 layers, so small that a view packs most of them into one shard."""
    write_experts(folder, 200, min(size.experts, 167), [16, 128], shards=10)


def write_matrix(folder: Path, size: Size) -> None:
    shape = (2 * size.hidden, 7 * size.hidden)
    write_weights(folder, size, {"model.layers.0.mlp.down_proj.weight": shape}, seed=4)
