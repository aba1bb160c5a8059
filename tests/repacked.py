"""Quantized models that the real libraries write, and what each real loader makes of a model."""

import gc
import json
import shutil
from unittest import mock

import gguf_models
import llama_cpp
import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from auto_round import AutoRound
from compressed_tensors.quantization import disable_quantization, preset_name_to_scheme
from harness import graftfs, read_config, report, write_recipe
from llmcompressor import model_free_ptq
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file

# Every expert is chosen, since a loader's rounding would otherwise choose others.
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
CHANGES = {
    "qwen3-moe": EXPERTS,
    "qwen3.5-moe": EXPERTS,
    "mixtral": {"num_experts_per_tok": 8},
    "deepseek-v3": {"n_group": 1, "num_experts_per_tok": 6},
}
TOKENS = [5, 90, 301, 17, 44, 610]
UNQUANTIZED = [
    "lm_head",
    "re:.*(embed_tokens|norm|conv1d|\\.gate|expert_gate|router)$",
    "re:.*(mtp|visual|vision|projector).*",
]


def write_family(folder, family, dtype):
    """With rows that groups divide."""
    return gguf_models.write_family(folder, family, dtype=dtype, **CHANGES.get(family, {}))


def by_auto_round(model, out, kind, **options):
    run = AutoRound(
        transformers.AutoModelForCausalLM.from_pretrained(model),
        transformers.AutoTokenizer.from_pretrained(model),
        iters=0,
        disable_opt_rtn=True,
        device_map="cpu",
        **options,
    )
    gc.freeze()  # It collects garbage after each layer, which would take most of its time.
    try:
        run.quantize_and_save(str(out), format=kind)
    finally:
        gc.unfreeze()
    return next(out.rglob("config.json")).parent


def by_compressed_tensors(model, out, scheme, **weights):
    """`weights` changes the settings of a preset."""
    scheme = preset_name_to_scheme(scheme, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=weights)

    def save_contiguous(tensors, *args, **options):
        save_file({name: each.contiguous() for name, each in tensors.items()}, *args, **options)

    with mock.patch(
        "compressed_tensors.entrypoints.convert.convert_file.save_file", save_contiguous
    ):
        model_free_ptq(str(model), str(out), scheme, ignore=UNQUANTIZED, device="cpu")
    return out


def by_mlx(model, out, bits=4, mode="affine"):
    mlx_lm.convert(
        str(model),
        str(out),
        quantize=True,
        q_bits=bits,
        q_group_size=32 if mode != "nvfp4" else 16,
        q_mode=mode,
    )
    for file in model.glob("token*"):
        shutil.copy(file, out)
    return out


def by_llama_cpp(model, out, mix):
    """Returns a recipe that gives the file its base."""
    whole = gguf_models.exported(model, out.with_suffix(".f16.gguf"), "--quantize", "gguf-f16")
    file = llama_cpp.quantize(whole, out.with_suffix(".gguf"), mix)
    return write_recipe(out.with_suffix(".json"), {"from": {"path": file, "base": model}})


def as_modelopt(model, out, algorithm):
    """ModelOpt is not among the oracles, so this stores compressed-tensors' codes as it would."""
    if is_fp8 := algorithm == "FP8":
        by_compressed_tensors(model, out, "FP8_DYNAMIC", strategy="tensor")
    else:
        by_compressed_tensors(model, out, "NVFP4A16")
    tensors = {}
    for name, tensor in load_file(out / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        if part == "weight_global_scale":
            tensors[f"{module}.weight_scale_2"] = (1 / tensor).reshape(())
        elif part == "weight_scale":
            tensors[name] = tensor.float().reshape(()) if is_fp8 else tensor
            tensors[f"{module}.input_scale"] = torch.tensor(0.03 if is_fp8 else 0.007)
            if module.endswith(("k_proj", "v_proj")):
                tensors[f"{module}.{module[-6]}_scale"] = torch.tensor(0.0625)
        else:
            tensors[name.removesuffix("_packed")] = tensor
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "model.safetensors.index.json").unlink()
    gguf_models.edit_config(out, lambda config: config.pop("quantization_config"))
    settings = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["lm_head"],
    }
    (out / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return out


def with_steps(source, *steps):
    """A recipe of these steps on a folder, or on what another recipe starts from."""
    start = json.loads(source.read_text()) if source.suffix == ".json" else {"from": source}
    return write_recipe(source.with_suffix(".steps.json"), start | {"steps": steps})


def exported(source, out, *steps):
    graftfs("export", with_steps(source, *steps), out, "--strict")
    return out


def notes(source, *steps):
    (view,) = report("plan", with_steps(source, *steps))["views"]
    return "\n".join(note for step in view["steps"] for note in step["notes"])


def in_transformers(folder):
    """The weights by name, and the logits."""
    model_class = gguf_models.auto_class(read_config(folder)["model_type"])
    model, info = model_class.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    # transformers has no use for the scales of a KV cache.
    info["unexpected_keys"] = [
        key for key in info["unexpected_keys"] if not key.endswith(("k_scale", "v_scale"))
    ]
    assert not any(info.values()), info
    with torch.no_grad():
        model(input_ids=torch.tensor([TOKENS]))  # This decodes the weights.
        model.apply(disable_quantization)  # It would round the inputs too.
        logits = model(input_ids=torch.tensor([TOKENS])).logits[0].float().numpy()
    return {name: each.float().numpy() for name, each in model.state_dict().items()}, logits


def in_mlx(folder):
    model, _ = load_model(folder)
    weights = {}
    for name, module in model.named_modules():
        if "scales" in module:
            # In F32, since MLX would round the product and then the sum.
            parts = [module.scales, module.get("biases")]
            parts = (
                [each.astype(mx.float32) for each in parts] if module.mode == "affine" else parts
            )
            weights[name] = mx.dequantize(
                module.weight, *parts, module.group_size, module.bits, module.mode
            )
        elif "weight" in module and module.weight.ndim > 1:
            weights[name] = module.weight
    if "quantization_config" not in read_config(folder):
        model.set_dtype(mx.float32)  # On a CPU it has plain experts only in F32.
    logits = model(mx.array([TOKENS]))[0].astype(mx.float32)
    return {name: np.array(each.astype(mx.float32)) for name, each in weights.items()}, np.array(
        logits
    )


def in_llama_cpp(file):
    tensors = {each.name: each for each in llama_cpp.gguf.GGUFReader(file).tensors}
    weights = {}
    for name, each in tensors.items():
        weights[name] = llama_cpp.gguf.dequantize(each.data, each.tensor_type)
        if name.endswith(".weight") and (scale := tensors.get(name[:-6] + "scale")):
            weights[name] = weights[name] * scale.data.reshape(-1, *[1] * (weights[name].ndim - 1))
    return weights, llama_cpp.last_logits(file, "The cat sat on", file.parent)[0]
