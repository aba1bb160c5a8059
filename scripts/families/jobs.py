"""What the sweep asks of graftfs, and how transformers judges each result."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.quantization import disable_quantization
from llmcompressor import model_free_ptq
from loguru import logger
from safetensors.torch import load_file

from families.adapter_jobs import adapter_trial, all_linear, on_embedding
from families.layer_jobs import layers_trial, order_trial
from families.running import can_generate, load, logits
from families.trial import EXACT, NotApplicable, Subject, Trial, require_mostly_near, require_near

logger.disable("llmcompressor")
logger.disable("compressed_tensors")

KEPT_EXPERTS = [0, 2, 3, 5]


def experts_trial(subject: Subject) -> Trial:
    """The reference is the view's own model, filled from the original as it lies in memory."""
    original = subject.load(subject.f32)
    if not any("expert" in key and 6 in each.shape for key, each in original.state_dict().items()):
        names = (name for name, _ in original.named_modules())
        if not any(name.endswith(("experts.5", "expert_5", "ffn.experts")) for name in names):
            raise NotApplicable("it has no experts")

    def kept(whole: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        for axis, (old, new) in enumerate(zip(whole.shape, shape, strict=True)):
            if old != new:
                block = (old - new) // 2
                places = [e * block + i for e in KEPT_EXPERTS for i in range(block)]
                whole = whole.index_select(axis, torch.tensor([*places, *range(6 * block, old)]))
        return whole

    def check(folder: Path) -> None:
        view, wanted = subject.load(folder), original.state_dict()
        if sum(map(torch.numel, view.parameters())) == sum(map(torch.numel, original.parameters())):
            raise ValueError("no expert is gone")
        for name, found in view.state_dict().items():
            for new, old in enumerate(KEPT_EXPERTS):
                if f"expert_{new}." in name:
                    name = name.replace(f"expert_{new}.", f"expert_{old}.")
                    break
            if not torch.equal(found, kept(wanted[name], found.shape)):
                raise ValueError(f"{name} has other values")
        if not logits(view).isfinite().all():
            raise ValueError("the logits are not finite")

    return Trial(subject.f32, ["--step", f"experts: {{keep: {KEPT_EXPERTS}}}"], check)


def cast_trial(subject: Subject) -> Trial:
    original = load(subject.family, subject.f32, dtype=torch.bfloat16)
    for parameter in filter(torch.is_floating_point, original.state_dict().values()):
        # transformers keeps a few modules in F32, which `cast` rounds as well.
        parameter.copy_(parameter.bfloat16())
    wanted = logits(original)

    def check(folder: Path) -> None:
        model = subject.load(folder)
        if model.dtype != original.dtype:
            raise ValueError(f"it loads as {model.dtype}")
        require_near(logits(model), wanted, EXACT, "the logits")

    return Trial(subject.f32, ["--cast", "bf16"], check)


def quantize_trial(subject: Subject, scheme: str, preset: str, limit: float) -> Trial:
    """Each weight must decode to within `limit`. A router magnifies any error, so the logits are
    compared with those of the original once it has the decoded weights."""
    plain = subject.load(subject.bf16)
    logits(plain)
    generates = plain.config.is_encoder_decoder and can_generate(plain)

    def check(folder: Path) -> None:
        model, original = subject.load(folder), subject.load(subject.bf16)
        if generates and not can_generate(model):
            raise ValueError("it does not generate")
        if not logits(model).isfinite().all():  # The first pass also decompresses.
            raise ValueError("the logits are not finite")
        weights = model.state_dict()
        for name, weight in original.state_dict().items():
            if name in weights and weight.ndim > 1 and weight.float().std() > 0:
                require_near(weights[name].float(), weight.float(), limit, f"the values of {name}")
        original.load_state_dict(weights, strict=False, assign=True)
        model.apply(disable_quantization)  # Of the activations.
        require_mostly_near(logits(model), logits(original), 2 * limit)

    def reference(view: Path, folder: Path) -> None:
        config = subject.family.model_class.config_class.from_pretrained(view)
        tensors = load_file(subject.bf16 / "model.safetensors").items()
        others = (name for name, each in tensors if each.ndim != 2 and "experts" not in name)
        ignore = [name.removesuffix(".weight") for name in others if name.endswith(".weight")]
        ignore += config.quantization_config["ignore"]
        model_free_ptq(str(subject.bf16), str(folder), preset, ignore=ignore, device="cpu")

    return Trial(subject.bf16, ["--quantize", scheme], check, reference)


TRANSFORMERS_JOBS: dict[str, Callable[[Subject], Trial]] = {
    "lora": partial(adapter_trial, options=all_linear),
    "untie": partial(adapter_trial, options=on_embedding),
    "layers": layers_trial,
    "repeat": partial(order_trial, order=[0, 1, 2, 1, 2, 3]),
    "reorder": partial(order_trial, order=[0, 2, 1, 3]),
    "experts": experts_trial,
    "cast": cast_trial,
    "fp8": partial(quantize_trial, scheme="fp8", preset="FP8_DYNAMIC", limit=0.05),
    "w4a16": partial(quantize_trial, scheme="w4a16", preset="W4A16", limit=0.17),
    "nvfp4": partial(quantize_trial, scheme="nvfp4", preset="NVFP4A16", limit=0.17),
}
