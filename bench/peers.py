"""What people do without graftfs. The libraries are imported once, outside the timed part."""

import os
import shutil
from pathlib import Path
from typing import Any

import mlx.core as mx
import peft
import torch
import transformers
from compressed_tensors.entrypoints.convert import (
    AutoAWQConverter,
    ModelOptNvfp4Converter,
    convert_checkpoint,
)
from llmcompressor import model_free_ptq
from mergekit.config import MergeConfiguration
from mergekit.merge import MergeOptions, run_merge
from readers import shards_of
from safetensors.torch import save_file


def convert_with_mlx(model: Path, out: Path) -> None:
    out.mkdir()
    for shard in shards_of(model):
        arrays: dict[str, mx.array] = {}
        for name, array in mx.load(str(shard)).items():
            parts = mx.quantize(array, group_size=64, bits=4) if array.ndim == 2 else [array]
            names = [name.removesuffix("weight") + last for last in ("weight", "scales", "biases")]
            arrays |= dict(zip(names, parts, strict=False))
        mx.save_safetensors(str(out / shard.name), arrays)


def convert_with_torch(model: Path, out: Path) -> None:
    out.mkdir()
    for shard in shards_of(model):
        save_file(torch.load(shard), out / f"{shard.stem}.safetensors", {"format": "pt"})


def compress(model: Path, out: Path, preset: str) -> None:
    model_free_ptq(str(model), str(out), preset, ignore=["lm_head", "model.embed_tokens"])


def repack(model: Path, out: Path, method: str) -> None:
    """Like an export, it ends when the files are on the disk."""
    converter = (
        AutoAWQConverter()
        if method == "AWQ"
        else ModelOptNvfp4Converter(ignore=["lm_head"], targets=["re:.*_proj$"])
    )
    convert_checkpoint(model, out, converter)
    os.sync()


def merge_with_peft(model: Path, out: Path, adapter: Path) -> None:
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)


def merge_with_mergekit(out: Path, config: dict[str, Any]) -> None:
    options = MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False)
    run_merge(MergeConfiguration.model_validate(config | {"dtype": "bfloat16"}), str(out), options)


def copy_and_sync(model: Path, out: Path) -> None:
    shutil.copytree(model, out)
    os.sync()
