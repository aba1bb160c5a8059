"""Loads a folder with transformers, and asks the model one question."""

import inspect
from pathlib import Path
from typing import Any

import torch

from families.tiny import Family

TOKENS = list(range(20, 36))


def load(family: Family, folder: Path, **options: Any) -> Any:
    """Raises unless every weight of the model came from the folder, and every tensor was used."""
    model, report = family.model_class.from_pretrained(folder, output_loading_info=True, **options)
    for problem, names in report.items():
        if names:
            raise ValueError(f"{problem}: {sorted(map(str, names))[0]} and {len(names) - 1} more")
    return model


def inputs_of(model: Any) -> dict[str, Any]:
    config, tokens = model.config, torch.tensor([TOKENS])
    takes = inspect.signature(model.forward).parameters

    def ramp(*shape: int) -> torch.Tensor:
        return torch.arange(torch.Size(shape).numel()).sin().reshape(shape).to(model.dtype)

    inputs: dict[str, Any] = {"input_ids": tokens}
    if "input_ids" not in takes and "input_features" in takes:
        bins = getattr(config, "num_mel_bins", None)
        inputs = {"input_features": ramp(1, bins, 32) if bins else ramp(1, 32, width_of(config))}
    elif "input_ids" not in takes and "input_values" in takes:
        inputs = {"input_values": ramp(1, 4000)}
    elif "pixel_values" in takes and model.main_input_name == "pixel_values":
        side = config.vision_config.image_size
        inputs["pixel_values"] = ramp(1, 3, side, side)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    if "use_cache" in takes:
        inputs["use_cache"] = False
    return inputs


def width_of(config: Any) -> int:
    keys = "input_feat_per_channel", "feature_projection_input_dim"
    return next((getattr(config, key) for key in keys if hasattr(config, key)), 16)


def logits(model: Any) -> torch.Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(**inputs_of(model)).logits.float().clamp(-1e4, 1e4)


def can_generate(model: Any) -> bool:
    """An encoder-decoder calls its encoder itself there, outside the model's own pass."""
    inputs = {key: value for key, value in inputs_of(model).items() if "decoder" not in key}
    inputs.pop("use_cache", None)
    try:
        model.generate(**inputs, max_new_tokens=1, decoder_start_token_id=TOKENS[0])
    except Exception:
        return False
    return True


def distance(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """Relative to how far the wanted logits lie from their mean. NaN counts as infinite."""
    error = (found - wanted).norm() / (wanted - wanted.mean()).norm()
    return float(error.nan_to_num(nan=float("inf")))
