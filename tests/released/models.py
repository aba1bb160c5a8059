"""Source models whose bytes depend on this file alone. Add new ones, and never change one."""

import hashlib
import json
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from released.files import Tensor, gguf_bytes, torch_bytes, whole

Model = dict[str, Any]  # By file name: the tensors of a shard, a JSON value, or bytes.

FLOATS = ("BF16", "F16", "F32")
LAYER = "model.layers.0"
E2M1_TIES = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5]


def noise(seed: str, dtype: str, *shape: int) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(size), dtype).reshape(shape)


def spread(seed: str, *shape: int, top: Any = -3, octaves: int = 6) -> np.ndarray:
    """Values of either sign below 2**top, made from bits so that no math library has a say."""
    bits = noise(seed, "<u4", *shape).astype(np.int64)
    exponents = np.maximum(126 + top - (bits >> 23 & 0xFF) % octaves, 0)
    return (bits & 0x807FFFFF | exponents << 23).astype("<u4").view("<f4")


def awkward(seed: str, rows: int, columns: int) -> np.ndarray:
    """A matrix whose first rows each hold one kind of awkward value, all within F16's range."""
    values = spread(seed, rows, columns)
    bits, steps = values.view("<u4"), np.arange(16)
    kinds = [
        [0.0, -0.0],
        [0.37],
        [-2.5],
        E2M1_TIES,
        [448, 17, 19, 21, -23, 1 / 1024, 3 / 1024, 0],
        steps - 7.5,
        steps * 0.5,
        [127.5, -127.5, 0.5, 1.5, -2.5, 63.5, -64.5, 126.5],
        abs(values[8]),
        -abs(values[9]),
        (bits[10] & 0xFFFF0000 | 0x8000).view("<f4"),  # Halfway between two BF16 values.
        (bits[11] & 0xFFFFE000 | 0x1000).view("<f4"),  # Halfway between two F16 values.
        spread(seed, columns, top=-14, octaves=13),  # Subnormal in F16.
        spread(seed, columns, top=12),
        spread(seed, columns, top=8, octaves=40),
    ]
    for row, kind in enumerate(kinds):
        values[row] = np.resize(kind, columns)
    return values


def raw(dtype: str, array: np.ndarray) -> Tensor:
    return dtype, list(array.shape), array.tobytes()


def floats(dtype: str, values: np.ndarray) -> Tensor:
    if dtype == "BF16":
        return raw(dtype, (values.view("<u4") >> 16).astype("<u2"))
    return raw(dtype, values.astype({"F16": "<f2", "F32": "<f4"}[dtype]))


def model(tensors: dict[str, Tensor], **config: Any) -> Model:
    return {"model.safetensors": tensors, "config.json": {"model_type": "test", **config}}


def decoder(seed: str) -> Model:
    """Three layers, one of each float dtype, and a tied head."""
    tensors = {"model.embed_tokens.weight": floats("BF16", awkward(seed, 40, 32))}
    for number, dtype in enumerate(FLOATS):
        layer = f"model.layers.{number}"
        for name in (f"{layer}.self_attn.{p}_proj.weight" for p in "qkv"):
            make = awkward if "q_proj" in name else spread
            tensors[name] = floats(dtype, make(seed + name, 24, 32))
        tensors[f"{layer}.self_attn.q_proj.bias"] = floats(dtype, spread(seed + layer, 24))
        tensors[f"{layer}.input_layernorm.weight"] = floats(dtype, spread(layer + seed, 32))
    sizes = {"hidden_size": 32, "vocab_size": 40, "num_hidden_layers": 3}
    files = model(tensors, **sizes, tie_word_embeddings=True, torch_dtype="bfloat16")
    return files | {"tokenizer.json": {"seed": seed}}


def matrices() -> Model:
    """What to quantize: fused partners, a partial block, and rows of every magnitude."""
    tensors = {}
    for number, dtype in enumerate(FLOATS):
        layer = f"model.layers.{number}"
        tensors[f"{layer}.mlp.down_proj.weight"] = floats(dtype, awkward(layer, 136, 256))
        for top, name in enumerate(f"{layer}.self_attn.{p}_proj.weight" for p in "qkv"):
            tensors[name] = floats(dtype, spread(name, 16, 128, top=-top))
    tops = np.arange(-124, 120, 4)[:, None]
    for dtype in ("BF16", "F32"):
        values = spread(dtype, len(tops), 128, top=tops)
        tensors[f"extreme.{dtype}.weight"] = floats(dtype, values)
    return model(tensors)


def experts() -> Model:
    names = {"gate_up_proj": (2, 64, 128), "down_proj": (2, 128, 32)}
    tensors = {
        f"{LAYER}.mlp.experts.{name}": floats("BF16", spread(name, *shape))
        for name, shape in names.items()
    }
    return model(tensors, hidden_size=128)


def dtypes() -> Model:
    """Every code of the narrow floats that each cast can take, and ties of the wide ones."""
    halves, octets = np.arange(1 << 16).astype("<u2"), np.arange(256).astype("u1")
    wide = awkward("dtypes", 16, 256)
    # Just past a tie, so rounding once and rounding twice differ.
    doubles = wide.astype("<f8").view("<u8") + noise("doubles", "u1", 16, 256) % 2
    tensors = [
        raw("BF16", halves[halves & 0x7FFF < 0x4780]),
        raw("F16", halves[halves & 0x7FFF < 0x7C00]),
        floats("F32", np.vstack([wide, spread("subnormal", 256, top=-122)])),
        raw("F64", doubles),
        raw("F8_E4M3", octets[octets & 0x7F != 0x7F]),
        raw("F8_E5M2", octets[octets & 0x7F < 0x7C]),
        raw("F8_E4M3FNUZ", octets[octets != 0x80]),
        raw("F8_E5M2FNUZ", octets[octets != 0x80]),
        raw("I32", noise("integers", "<i4", 5)),
    ]
    return model({tensor[0]: tensor for tensor in tensors}, torch_dtype="float32")


def large() -> Model:
    """Several chunks. Its values repeat, out of step with rows and chunks, to compress well."""
    values = np.resize(spread("large", 67 * 64), (1300, 2048))
    return model({f"{LAYER}.mlp.up_proj.weight": floats("BF16", values)})


def adapter(tensors: dict[str, Tensor], **options: Any) -> Model:
    return {
        "adapter_model.safetensors": {f"base_model.model.{n}": t for n, t in tensors.items()},
        "adapter_config.json": {"peft_type": "LORA", "r": 5, "lora_alpha": 7, **options},
    }


def pair(module: str, outputs: int, inputs: int, dtype: str = "F32") -> dict[str, Tensor]:
    names = "lora_embedding_{}" if "embed" in module else "lora_{}.weight"
    return {
        f"{module}.{names.format('A')}": floats(dtype, spread(module + "A", 5, inputs, top=0)),
        f"{module}.{names.format('B')}": floats(dtype, spread(module + "B", outputs, 5, top=0)),
    }


def vector(name: str, length: int) -> dict[str, Tensor]:
    return {name: floats("F32", spread(name, length, top=2))}


def adapters() -> dict[str, Model]:
    linear, transposed, biases, row_norms, column_norms = (dict[str, Tensor]() for _ in range(5))
    for number in range(3):
        for letter, dtype in zip("qkv", FLOATS, strict=True):
            module = f"model.layers.{number}.self_attn.{letter}_proj"
            linear |= pair(module, 24, 32, dtype)
            transposed |= pair(module, 32, 24, dtype)
            row_norms |= vector(f"{module}.lora_magnitude_vector", 24)
            column_norms |= vector(f"{module}.lora_magnitude_vector", 32)
        module = f"model.layers.{number}.self_attn.q_proj"
        biases |= pair(module, 24, 32) | vector(f"{module}.lora_B.bias", 24)
    embedding = pair("model.embed_tokens", 32, 40)
    embedding_norms = vector("model.embed_tokens.lora_magnitude_vector", 32)
    up = f"{LAYER}.mlp.up_proj"
    up_tensors = {
        f"{up}.lora_A.weight": floats("F32", np.resize(spread("A", 67), (5, 1300))),
        f"{up}.lora_B.weight": floats("F32", np.resize(spread("B", 64 * 5), (2048, 5))),
        f"{up}.lora_magnitude_vector": floats("F32", np.resize(spread("m", 64), 2048)),
    }
    return {
        "lora": adapter(linear),
        "lora-rslora": adapter(linear, use_rslora=True),
        "lora-patterns": adapter(linear, r=9, rank_pattern={".*": 5}, alpha_pattern={"k_proj": 3}),
        "lora-conv1d": adapter(transposed, fan_in_fan_out=True),
        "lora-embedding": adapter(embedding),
        "lora-bias": adapter(biases, lora_bias=True),
        "lora-saved": adapter(linear | vector(f"{LAYER}.input_layernorm.weight", 32)),
        "dora": adapter(linear | row_norms, use_dora=True),
        "dora-conv1d": adapter(transposed | column_norms, use_dora=True, fan_in_fan_out=True),
        "dora-embedding": adapter(embedding | embedding_norms, use_dora=True),
        "large-dora": adapter(up_tensors, use_dora=True, fan_in_fan_out=True),
    }


def stored_formats() -> dict[str, Model]:
    """The quantized formats that graftfs reads and does not write."""

    def codes(dtype: str, *shape: int) -> Tensor:
        array = noise(dtype, "<i4" if dtype == "I32" else "u1", *shape)
        return raw(dtype, np.where(array & 0x7F == 0x7F, 0, array) if "F8" in dtype else array)

    def scales(dtype: str, *shape: int) -> Tensor:
        if dtype in FLOATS:
            return floats(dtype, abs(spread("scales", *shape, top=0, octaves=16)))
        low, count = (0, 127) if dtype == "F8_E4M3" else (104, 28)
        return raw(dtype, noise("scales", "u1", *shape) % count + low)

    def stored(config: dict[str, Any], **parts: Tensor) -> Model:
        tensors = {f"{LAYER}.mlp.up_proj.{suffix}": part for suffix, part in parts.items()}
        return model(tensors, quantization_config=config)

    def compressed(kind: str, bits: int, strategy: str, **more: Any) -> dict[str, Any]:
        weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **more}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": "compressed-tensors", "config_groups": groups}

    fp8, blocks = codes("F8_E4M3", 136, 160), {"weight_block_size": [128, 128]}
    deepseek = {"quant_method": "fp8", **blocks}
    one_scale = {"weight": fp8, "weight_scale": scales("F32", 1)}
    gpt_oss = {
        f"{LAYER}.mlp.experts.down_proj_blocks": codes("U8", 2, 72, 3, 16),
        f"{LAYER}.mlp.experts.down_proj_scales": scales("U8", 2, 72, 3),
    }
    state = (
        b'{"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [40, 96], '
        b'"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 1.0}'
    )
    return {
        "block-fp8": stored(deepseek, weight=fp8, weight_scale_inv=scales("F32", 2, 2)),
        "block-fp8-e8m0": stored(deepseek, weight=fp8, scale=scales("F8_E8M0", 2, 2)),
        "tensor-fp8": stored({"quant_method": "fp8"}, **one_scale),
        "deepseek-fp4": stored(
            deepseek, weight=codes("I8", 40, 64), scale=scales("F8_E8M0", 40, 4)
        ),
        "gpt-oss": model(gpt_oss, quantization_config={"quant_method": "mxfp4"}),
        "modelopt-fp8": stored({"quant_method": "modelopt", "quant_algo": "FP8"}, **one_scale),
        "modelopt-nvfp4": stored(
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            weight=codes("U8", 40, 64),
            weight_scale=scales("F8_E4M3", 40, 8),
            weight_scale_2=scales("F32", 1),
        ),
        "compressed-tensor-fp8": stored(compressed("float", 8, "tensor"), **one_scale),
        "compressed-mxfp8": stored(
            compressed("float", 8, "group", group_size=32),
            weight=fp8,
            weight_scale=scales("U8", 136, 5),
        ),
        "compressed-int8": stored(
            compressed("int", 8, "channel"),
            weight=codes("I8", 40, 64),
            weight_scale=scales("BF16", 40, 1),
        ),
        "compressed-int8-zero-points": stored(
            compressed("int", 8, "channel", symmetric=False),
            weight=codes("I8", 40, 64),
            weight_scale=scales("F16", 40, 1),
            weight_zero_point=codes("I8", 40, 1),
        ),
        **{
            f"compressed-int{bits}-packed-zero-points": stored(
                compressed("int", bits, "group", group_size=32, symmetric=False),
                weight_packed=codes("I32", 40, 4 * bits),
                weight_scale=scales("BF16", 40, 4),
                weight_zero_point=codes("I32", math.ceil(40 * bits / 32), 4),
                weight_shape=raw("I64", np.array([40, 128], "<i8")),
            )
            for bits in (3, 4, 8)
        },
        **{
            f"gptq-int{bits}": stored(
                {
                    "quant_method": "gptq",
                    "bits": bits,
                    "group_size": 32,
                    "sym": False,
                    "desc_act": True,
                },
                qweight=codes("I32", 4 * bits, 64),
                qzeros=codes("I32", 4, 2 * bits),
                scales=scales("F16", 4, 64),
                g_idx=raw("I32", np.arange(128, dtype="<i4") % 4),
            )
            for bits in (3, 4)
        },
        "awq": stored(
            {
                "quant_method": "awq",
                "bits": 4,
                "group_size": 64,
                "zero_point": True,
                "version": "gemm",
            },
            qweight=codes("I32", 128, 8),
            qzeros=codes("I32", 2, 8),
            scales=scales("F16", 2, 64),
        ),
        "bitsandbytes-nested": stored(
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            **{
                "weight": codes("U8", 40 * 48, 1),
                "weight.absmax": codes("U8", 60),
                "weight.quant_map": floats("F32", np.arange(-8, 8, dtype="<f4") / 8),
                "weight.nested_absmax": scales("F32", 1),
                "weight.nested_quant_map": floats("F32", np.arange(-128, 128, dtype="<f4") / 128),
                "weight.quant_state.bitsandbytes__nf4": raw("U8", np.frombuffer(state, "u1")),
            },
        ),
        "bitsandbytes-int8": stored(
            {"quant_method": "bitsandbytes", "load_in_8bit": True},
            weight=codes("I8", 40, 64),
            SCB=scales("F32", 40),
        ),
    }


def convertible(model_type: str, shapes: dict[str, tuple[int, ...]], **config: Any) -> Model:
    tensors = {name: floats("BF16", spread(name, *shape)) for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"] = floats("BF16", awkward(model_type, 16, 256))
    tensors["model.norm.weight"] = floats("BF16", spread(model_type, 256))
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 32,
        "vocab_size": 16,
        "num_attention_heads": 2,
    }
    tokenizer = {
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    }
    return model(tensors, model_type=model_type, **sizes, **config) | {"tokenizer.json": tokenizer}


def gguf_models() -> dict[str, Model]:
    llama = {
        "lm_head.weight": (16, 256),
        f"{LAYER}.self_attn.q_proj.weight": (16, 256),
        f"{LAYER}.self_attn.v_proj.weight": (16, 256),
        f"{LAYER}.mlp.up_proj.weight": (8, 288),
        f"{LAYER}.mlp.down_proj.weight": (8, 512),
    }
    hybrid = {
        f"{LAYER}.linear_attn.A_log": (4,),
        f"{LAYER}.linear_attn.out_proj.weight": (4, 32),
        "model.layers.1.input_layernorm.weight": (256,),
    }
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
    heads |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "full_attention_interval": 2}
    packed = {
        f"{LAYER}.mlp.experts.down_proj_blocks": raw("U8", noise("blocks", "u1", 2, 4, 1, 16)),
        f"{LAYER}.mlp.experts.down_proj_scales": raw("U8", noise("scales", "u1", 2, 4, 1) >> 1),
    }
    experts = {
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "quantization_config": {"quant_method": "mxfp4"},
    }
    tied = {"num_hidden_layers": 2, "tie_word_embeddings": True}
    gpt_oss = convertible("gpt_oss", {"model.layers.1.self_attn.sinks": (2,)}, **tied, **experts)
    gpt_oss["model.safetensors"] |= packed
    return {
        "llama": convertible("llama", llama, num_hidden_layers=1, head_dim=8),
        "qwen3_5": convertible("qwen3_5_text", hybrid, **tied, **heads),
        "gpt_oss": gpt_oss,
    }


def seeing() -> Model:
    """The tower of an Idefics3, with one block."""
    block = "vision_model.encoder.layers.0"
    shapes = {f"{block}.self_attn.{p}_proj": (32, 32) for p in ("q", "k", "v", "out")}
    shapes |= {f"{block}.mlp.fc1": (48, 32), f"{block}.mlp.fc2": (32, 48)}
    shapes |= {f"{block}.layer_norm1": (32,), f"{block}.layer_norm2": (32,)}
    shapes |= {"vision_model.post_layernorm": (32,)}
    shapes |= {"vision_model.embeddings.patch_embedding": (32, 3, 2, 2)}
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    named["vision_model.embeddings.position_embedding.weight"] = 4, 32
    named["connector.modality_projection.proj.weight"] = 8, 128
    tensors = {f"model.{n}": floats("BF16", spread(n, *shape)) for n, shape in named.items()}
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    tower |= {"image_size": 4, "patch_size": 2}
    files = model(
        tensors, model_type="idefics3", vision_config=tower, text_config={"hidden_size": 8}
    )
    return files | {"preprocessor_config.json": {"max_image_size": {"longest_edge": 4}}}


def imatrix(source: Model) -> Model:
    return {
        "imatrix.safetensors": {
            name: floats("F32", np.abs(spread(name, shape[-1], octaves=12)))
            for name, (_, shape, _) in source["model.safetensors"].items()
        }
    }


def mixture(seed: str, words: str) -> Model:
    """A whole model with three experts, and a token for each letter of `words`."""
    shapes: dict[str, tuple[int, ...]] = {"lm_head": (16, 256), "model.embed_tokens": (16, 256)}
    parts: dict[str, tuple[int, ...]] = {"mlp.gate": (3, 256), "self_attn.o_proj": (256, 64)}
    parts |= {f"self_attn.{p}_proj": (64, 256) for p in "qkv"}
    parts |= {f"self_attn.{p}_norm": (32,) for p in "qk"}
    parts |= {f"{p}_layernorm": (256,) for p in ("input", "post_attention")}
    for expert in (f"mlp.experts.{number}" for number in range(3)):
        parts |= {f"{expert}.{p}_proj": (64, 256) for p in ("gate", "up")}
        parts[f"{expert}.down_proj"] = (256, 64)
    shapes |= {f"{LAYER}.{name}": shape for name, shape in parts.items()}
    config = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 2, "head_dim": 32}
    files = convertible("qwen3_moe", {}, **config, moe_intermediate_size=64, norm_topk_prob=True)
    for name, shape in shapes.items():
        # They repeat, to compress well.
        values = np.resize(spread(seed + name, 67), shape)
        files["model.safetensors"][f"{name}.weight"] = floats("BF16", values)
    vocabulary = files["tokenizer.json"]["model"]["vocab"]
    vocabulary |= {word: 3 + number for number, word in enumerate(words)}
    return files


def gguf_files() -> dict[str, Model]:
    def tensors(seed: str, blocks: int, quantized: bool) -> dict[str, Tensor]:
        made = {"token_embd.weight": floats("F16", spread(seed, 16, 256))}
        for block in (f"blk.{number}" for number in range(blocks)):
            made[f"{block}.attn_norm.weight"] = floats("F32", spread(seed + block, 256))
            codes = noise(seed + block, "u1", 8 * 8 * 34) & 0x3F
            packed: Tensor = "Q8_0", [8, 256], codes.tobytes()
            plain = floats("F16", spread(block + seed, 8, 256))
            made[f"{block}.ffn_down.weight"] = packed if quantized else plain
        return made

    def keys(blocks: int) -> dict[str, Any]:
        sizes = {"block_count": blocks, "embedding_length": 256, "attention.head_count": 2}
        return {"general.architecture": "llama"} | {f"llama.{k}": v for k, v in sizes.items()}

    items = list(tensors("split", 3, True).items())
    split = {
        f"part-0000{number + 1}-of-00002.gguf": gguf_bytes(
            (keys(3) if number == 0 else {})
            | {"split.no": number, "split.count": 2, "split.tensors.count": len(items)},
            dict(part),
        )
        for number, part in enumerate([items[:3], items[3:]])
    }
    return {
        "q8": {"q8.gguf": gguf_bytes(keys(3), tensors("q8", 3, True))},
        "f16": {"f16.gguf": gguf_bytes(keys(4), tensors("f16", 4, False))},
        "split": split,
    }


def torch_shards(*shards: dict[str, Tensor]) -> Model:
    names = [f"pytorch_model-0000{n + 1}-of-0000{len(shards)}.bin" for n in range(len(shards))]
    homes = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    files: Model = dict(zip(names, map(torch_bytes, shards), strict=True))
    return files | {"pytorch_model.bin.index.json": {"weight_map": homes}}


def torch_files() -> dict[str, Model]:
    files, lora = decoder("model"), adapters()["lora"]
    tensors = files.pop("model.safetensors")
    items = list(tensors.items())
    storage = {"s": floats("F16", spread("strided", 24, 32))}
    views = {
        "transposed": ("s", 0, [32, 24], [1, 32]),
        "columns": ("s", 3, [24, 8], [32, 1]),
        "rows": ("s", 64, [4, 32], [32, 1]),
        "repeated": ("s", 0, [3, 32], [0, 1]),
    }
    trained = {"epoch": 3, "state_dict": whole(tensors), "ema": {"shadow": views}}
    return {
        "bin": files | {"pytorch_model.bin": torch_bytes(tensors)},
        "bin-shards": files | torch_shards(dict(items[:7]), dict(items[7:])),
        "ckpt": {"last.ckpt": torch_bytes(tensors | storage, trained)},
        "bin-lora": {
            "adapter_model.bin": torch_bytes(lora["adapter_model.safetensors"]),
            "adapter_config.json": lora["adapter_config.json"],
        },
    }


def paged_torch_shards() -> Model:
    """Large enough for a view to have a shard for each offset within a page."""

    def shard(number: int) -> dict[str, Tensor]:
        names = (f"model.layers.{number}.{part}.weight" for part in "abc")
        return {n: ("BF16", [2816, 4096], noise(n, "u1", 8192).tobytes() * 2816) for n in names}

    return torch_shards(shard(0), shard(1))


def all_models() -> dict[str, Model]:
    return {
        "model": decoder("model"),
        "other": decoder("other"),
        "third": decoder("third"),
        "matrices": matrices(),
        "experts": experts(),
        "dtypes": dtypes(),
        "large": large(),
        **adapters(),
        **stored_formats(),
        **gguf_models(),
        "moe": mixture("moe", "cd"),
        "moe-other": mixture("other", "dec"),
        "seeing": seeing(),
        "matrices-imatrix": imatrix(matrices()),
        "llama-imatrix": imatrix(gguf_models()["llama"]),
        **gguf_files(),
        **torch_files(),
    }


def shard_bytes(tensors: dict[str, Tensor]) -> bytes:
    """Not the harness's writer, since a change to that would change every key."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        places = [offset, offset := offset + len(data)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": places}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *(t[2] for t in tensors.values())])


def write_models(folder: Path, *names: str) -> None:
    """Writes these models, or else all, each with its pins in NAME.sha256 beside it."""
    models = all_models() | ({} if names else {"bin-pages": paged_torch_shards()})
    for name in names or models:
        (folder / name).mkdir(parents=True)
        pins = ""
        for file, data in models[name].items():
            if not isinstance(data, bytes):
                data = json.dumps(data).encode() if file.endswith(".json") else shard_bytes(data)
            (folder / name / file).write_bytes(data)
            pins += f"{hashlib.sha256(data).hexdigest()}  {file}\n"
        (folder / f"{name}.sha256").write_text(pins)
