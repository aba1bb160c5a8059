"""The recipes whose keys and bytes are pinned. Add new ones, and never change one."""

from typing import Any

from released.models import LAYER, adapters, stored_formats

Recipe = dict[str, Any]

FLOATS = ("bf16", "f16", "f32")
GROUPED = ("w8a16", "w4a16", "mlx-q2", "mlx-q3", "mlx-q4", "mlx-q5", "mlx-q6", "mlx-q8")
FIXED = ("fp8", "fp8-block", "nvfp4", "mxfp4", "mlx-mxfp4", "mlx-nvfp4", "mlx-mxfp8")
SEARCHED = (*GROUPED, "nvfp4", "mxfp4", "mlx-mxfp4", "mlx-nvfp4")
WEIGHTED_MIXES = ("q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0",
                  "iq4_nl", "iq4_xs", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")  # fmt: skip
MIXES = ("bf16", "f16", "q8_0", *WEIGHTED_MIXES)
QKV = ["*.q_proj.weight", "*.k_proj.weight", "*.v_proj.weight"]


def pinned(name: str) -> dict[str, str]:
    return {"path": f"./sources/{name}", "pins": f"./sources/{name}.sha256"}


def view(source: str, *steps: dict[str, Any], **output: Any) -> Recipe:
    return {"from": pinned(source), "steps": list(steps), "output": output}


def dequantized(source: str, *steps: dict[str, Any]) -> Recipe:
    return {"views": {to: view(source, *steps, {"dequantize": to}) for to in FLOATS}}


def weighted(source: str, scheme: str) -> Recipe:
    return view(source, {"quantize": {"scheme": scheme, "imatrix": pinned(f"{source}-imatrix")}})


def lora(name: str, **options: Any) -> dict[str, Any]:
    return {"lora": {"from": pinned(name), **options}}


def one_step(name: str, arguments: Any) -> Recipe:
    return view("model", {name: arguments})


def merge(method: str, *names: str, base: str | None = "model", **parameters: Any) -> Recipe:
    models = [
        {"model": pinned(name), "parameters": {"weight": 0.3 + n}} for n, name in enumerate(names)
    ]
    config = {"merge_method": method, "models": models, "parameters": parameters}
    config["base_model"] = base and pinned(base)
    return {"views": {to: {"from": config | {"dtype": to}, "steps": []} for to in FLOATS}}


def merged(method: str, *steps: dict[str, Any], **config: Any) -> Recipe:
    return {"from": {"merge_method": method, **config}, "steps": list(steps)}


def merged_experts(method: str, *steps: dict[str, Any], **config: Any) -> Recipe:
    models = [{"model": pinned("moe-other"), "parameters": {"weight": 0.7}}]
    common = {"base_model": pinned("moe"), "parameters": {"t": 0.3, "density": 0.6}}
    return merged(method, *steps, models=models, tokenizer_source="base", **common, **config)


def layers_of(name: str, *layer_range: int, **parameters: Any) -> dict[str, Any]:
    return {"model": pinned(name), "layer_range": list(layer_range), "parameters": parameters}


def checkpoint(pointer: str, *steps: dict[str, Any]) -> Recipe:
    source = pinned("ckpt") | {"path": f"./sources/ckpt/last.ckpt{pointer}"}
    return {"from": source, "steps": list(steps)}


SPARSE = ("task_arithmetic", "ties", "dare_linear", "dare_ties", "breadcrumbs", "breadcrumbs_ties",
          "della", "della_linear")  # fmt: skip
STACK = {"stack": {"model.layers.0.{i}.weight": "stacked"}}
NUMBER = {
    "rename": {f"{LAYER}.self_attn.{p}_proj.*": f"{LAYER}.{i}.*" for i, p in enumerate("qkv")}
}
STACKED: list[Any] = [NUMBER, {"keep": f"re:{LAYER}.\\d.weight"}, STACK]
BLEND = {"blend": {"with": {"view:other": 0.3, "view:half": -0.7}}}
HALVES = {"split": {"tensors": "*.v_proj.weight", "into": ["*.a.weight", "*.b.weight"]}}
HALVED: list[Any] = [
    {"dequantize": "f32"},
    {"scale": {"tensors": "*", "value": 0.45}},
    {"quantize": "same"},
]

CASES: dict[str, Recipe] = {
    "unchanged": view("model"),
    "strip": one_step("strip", "model.layers.1.*"),
    "keep": one_step("keep", "*_proj.weight"),
    "rename": one_step("rename", {"model.*": "transformer.*"}),
    "copy": one_step("copy", {"model.embed_tokens.weight": "lm_head.weight"}),
    "graft": one_step(
        "graft", {"from": pinned("other"), "tensors": f"{LAYER}.*", "rename": {"model.*": "mtp.*"}}
    ),
    "layers": one_step("layers", "2,0-1,0"),
    "experts": view("experts", {"config": {"set": {"num_experts": 2}}}, {"experts": {"keep": [1]}}),
    "concat": one_step("concat", {"tensors": QKV, "into": "*.qkv_proj.weight"}),
    "concat-columns": one_step("concat", {"tensors": QKV, "into": "*.qkv_proj.weight", "axis": 1}),
    "split": view("model", HALVES),
    "split-columns": one_step("split", {**HALVES["split"], "axis": 1, "sizes": [5, 27]}),
    "split-quantized": view("model", {"quantize": "nvfp4"}, HALVES),
    "stack": view("model", *STACKED),
    "unstack": view("experts", {"unstack": {"*.experts.{p}": "*.experts.{i}.{p}.weight"}}),
    "resize": one_step("resize", {"tensors": "model.embed_tokens.weight", "size": 48}),
    "resize-columns": one_step("resize", {"tensors": QKV, "axis": 1, "size": 20}),
    "permute": one_step("permute", {"tensors": QKV, "axes": [1, 0]}),
    "permute-stacked": view("experts", {"permute": {"tensors": "*", "axes": [0, 2, 1]}}),
    "permute-long-runs": view(
        "large",
        {"split": {"tensors": "*.weight", "into": ["*.0", "*.1"]}},
        {"stack": {"*.{i}": "*"}},
        {"permute": {"tensors": "*", "axes": [1, 0, 2]}},
    ),
    "add": one_step("add", {"tensors": "*", "value": 0.1}),
    "add-ties": one_step("add", {"tensors": "*", "value": 1}),
    "scale": one_step("scale", {"tensors": "*", "value": -0.3}),
    "zero": one_step("zero", "*.k_proj.weight"),
    "blend": {
        "views": {
            "other": view("other"),
            "half": view("other", {"cast": "f16"}),
            "blend": view("model", BLEND),
        }
    },
    "config": one_step("config", {"set": {"rope.factor": 4.0}, "drop": ["torch_dtype"]}),
    "files": one_step("files", {"from": pinned("other"), "keep": "tokenizer*"}),
    "expect": one_step("expect", {"count": {"*.q_proj.weight": 3}}),
    "shards": view("model", shard_size="12KiB", stem="part", metadata={"note": "pinned"}),
    "npy": view("dtypes", container="npy"),
    # The halves only move computed bytes, which takes a job of its own.
    "gather": view("model", {"cast": "f16"}, HALVES),
    **{f"cast-{to}": view("dtypes", {"cast": to}) for to in FLOATS},
    **{name: view("model", lora(name)) for name in adapters() if name != "large-dora"},
    "lora-twice": view("model", lora("lora", scale=0.3), lora("dora")),
    **{f"quantize-{name}": view("matrices", {"quantize": name}) for name in GROUPED + FIXED},
    **{
        f"quantize-{name}-by-{size}": view(
            "matrices", {"quantize": {"scheme": name, "group_size": size}}
        )
        for name in GROUPED
        for size in ((32, 128) if name.startswith("mlx") else (32, 64))
    },
    **{
        f"quantize-experts-{name}": view("experts", {"quantize": name})
        for name in ("nvfp4", "mlx-mxfp4")
    },
    **{
        f"dequantize-{name}": dequantized("matrices", {"strip": "extreme.*"}, {"quantize": name})
        for name in GROUPED + FIXED
    },
    **{f"dequantize-{name}": dequantized(name) for name in stored_formats()},
    **{f"same-{name}": view(name, *HALVED) for name in (*stored_formats(), "q8")},
    "same-slightly": view("awq", HALVED[0], {"scale": {"tensors": "*", "value": 1.01}}, HALVED[2]),
    **{f"repack-awq-{to}": view("awq", {"repack": to}) for to in ("compressed-tensors", "mlx")},
    "repack-modelopt": view("modelopt-nvfp4", {"repack": "compressed-tensors"}),
    **{
        f"repack-{name}-gguf": view(
            "llama",
            {"cast": "f16"},
            {"quantize": {"scheme": name, "group_size": 32}},
            {"repack": "gguf"},
        )
        for name in ("w4a16", "w8a16")
    },
    "gguf-dequantize": view("q8", {"dequantize": "bf16"}),
    "gguf-requantize": view("q8", {"quantize": "gguf-q4_k_m"}),
    "chain": view(
        "model", {"quantize": "fp8"}, {"dequantize": "bf16"}, lora("lora"), {"quantize": "nvfp4"}
    ),
    **{
        f"merge-{name}": merge(name, "other", "third", density=0.6, rescale=True) for name in SPARSE
    },
    **{f"merge-{name}": merge(name, "other", t=0.3) for name in ("slerp", "nearswap")},
    **{
        f"merge-{name}": merge(name, "other", "third")
        for name in ("nuslerp", "multislerp", "model_stock")
    },
    **{f"merge-{name}": merge(name, "other", "third", base=None) for name in ("linear", "karcher")},
    "merge-nuslerp-by-rows": merge("nuslerp", "other", "third", nuslerp_flatten=False),
    "merge-passthrough": merge("passthrough", "other", base=None, scale=0.7),
    **{f"gguf-{mix}": view("llama", {"quantize": f"gguf-{mix}"}) for mix in MIXES},
    **{f"imatrix-{name}": weighted("matrices", name) for name in SEARCHED},
    **{f"imatrix-{mix}": weighted("llama", f"gguf-{mix}") for mix in WEIGHTED_MIXES},
    **{f"mmproj-{to}": view("seeing", {"quantize": f"mmproj-{to}"}) for to in MIXES[:3]},
    "gguf-parts": view("llama", {"quantize": "gguf-q8_0"}, shard_size="12KiB"),
    **{f"gguf-{name}": view(name, {"quantize": "gguf-bf16"}) for name in ("qwen3_5", "gpt_oss")},
    "merge-slices": merged(
        "linear",
        slices=[
            {"sources": [layers_of("model", 0, 2, weight=[0, 1]), layers_of("other", 0, 2)]},
            {"sources": [layers_of("third", 1, 3)]},
        ],
        parameters={"weight": 0.4},
    ),
    "merge-filters": merged(
        "slerp",
        base_model=pinned("model"),
        models=[{"model": pinned("other")}],
        parameters={"t": [{"filter": "q_proj", "value": [0, 0.5, 1]}, {"value": 0.2}]},
        out_dtype="float16",
    ),
    "merge-with-adapter": merged(
        "task_arithmetic",
        base_model=pinned("model"),
        models=[{"model": {"model": pinned("other"), "lora": pinned("lora")}}],
        parameters={"weight": 0.5},
    ),
    **{f"merge-experts-{name}": merged_experts(name) for name in ("slerp", "ties", "della")},
    "merge-seed": merged_experts("dare_ties", seed=7),
    "merge-chat-template": merged_experts("slerp", chat_template="chatml"),
    **{
        f"merge-to-{name}": merged_experts("ties", {"quantize": name})
        for name in ("fp8", "mlx-q4", "gguf-q4_k_m")
    },
    "gguf-experts": view("moe", {"quantize": "gguf-q8_0"}),
    "gguf-container": view("moe", container="gguf"),
    "gguf-unchanged": view("q8"),
    "gguf-joined": view("split"),
    "gguf-strip": view("q8", {"strip": "blk.2.*"}),
    "gguf-layers": view("q8", {"layers": "2,0-1,0"}),
    "gguf-graft": view("q8", {"graft": {"from": pinned("f16"), "tensors": "blk.3.*"}}),
    "gguf-keys": view("q8", metadata={"general.name": "pinned", "llama.context_length": 64}),
    "gguf-scale": view("q8", {"scale": {"tensors": "blk.0.attn_norm.*", "value": 0.3}}),
    "gguf-of-floats": view("f16", {"quantize": "gguf-q4_k_m"}),
    **{f"torch-{name}": view(name) for name in ("bin", "bin-shards", "bin-pages")},
    "torch-fp8": view("bin-shards", {"quantize": "fp8"}),
    "torch-lora": view("bin", lora("bin-lora")),
    "torch-state-dict": checkpoint("#/state_dict"),
    "torch-strided": checkpoint("#/ema/shadow"),
    "large-nvfp4": view("large", {"quantize": "nvfp4"}),
    "large-dora": view("large", lora("large-dora")),
    # Its chunks are limited by what they read, and the others' by what they write.
    "large-mlx-q2": view("large", {"cast": "f32"}, {"quantize": "mlx-q2"}),
}

# The cases in the cache of each release, from pinned sources.
FINISHED = {
    "a192ccf": ("chain", "rename", "dora-conv1d"),
    "877492f": (
        *("merge-filters", "merge-experts-ties", "merge-seed", "merge-to-gguf-q4_k_m"),
        *("gguf-q4_k_m", "gguf-container", "gguf-joined", "gguf-scale"),
        *("torch-bin-shards", "torch-fp8", "torch-strided"),
    ),
}
# The first release's cache also has these: from the disk without pins, and half done.
FIRST = "a192ccf"
UNPINNED = ("chain", "rename")
PARTIAL = ("large-nvfp4", "large-dora", "large-mlx-q2")
ON_DISK = ("model", "lora")
WITH_MANIFEST = "chain"


def without_pins(value: Any) -> Any:
    if isinstance(value, dict):
        return value["path"] if "pins" in value else {k: without_pins(v) for k, v in value.items()}
    return [without_pins(item) for item in value] if isinstance(value, list) else value


# A thin folder whose record has every kind of resolved word.
THIN = """
views:
  mix: {from: merge.json}
  small:
    from: view:mix
    architecture: {like: llama}
    steps:
      - config: {set: {revision: 1.10, seed: {$ref: "sources/third/tokenizer.json#/seed"}}}
      - quantize: fp8
"""
THIN_MERGE = {
    "merge_method": "linear",
    "models": [
        {"model": "sources/model+sources/lora", "parameters": {"weight": "${w}"}},
        {"model": pinned("other"), "parameters": {"weight": 1}},
    ],
}
