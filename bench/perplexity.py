#!/usr/bin/env python3
"""Prints a table of each scheme's size and perplexity, with every model loaded from a mount."""

import argparse
import contextlib
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import llama_tools
import mlx.core as mx
import mlx.nn
import torch
import transformers
from mlx_lm.utils import dequantize_model, load_model
from readers import shards_of

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from harness import published_model  # noqa: E402

SERVER_SCHEMES = ["fp8", "fp8-block", "w8a16", "w4a16", "nvfp4", "mxfp4"]
MLX_SCHEMES = [f"mlx-{kind}" for kind in "q8 q6 q5 q4 q3 q2 mxfp8 nvfp4 mxfp4".split()]  # noqa: SIM905

GGUF_SCHEMES = [f"gguf-{kind}" for kind in "bf16 f16 q8_0 q6_k q5_k_m q4_k_m q4_k_s q4_0".split()]  # noqa: SIM905

Loss = Callable[[Path, list[int]], float]


@contextlib.contextmanager
def mounted(program: Path, model: Path, flags: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "mnt")
        folder.mkdir()
        cache = ["--cache", f"{scratch}/cache"]
        subprocess.run([program, "mount", model, folder, *flags, *cache], check=True)
        try:
            yield folder
        finally:
            subprocess.run([program, "unmount", folder, "--force"], check=True)


def model_folder(name: str) -> Path:
    return Path(name) if Path(name).exists() else published_model(name)


def transformers_loss(folder: Path, tokens: list[int]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    inputs = torch.tensor([tokens])
    with torch.no_grad():
        return float(model(inputs, labels=inputs).loss)


def mlx_loss(folder: Path, tokens: list[int]) -> float:
    # On a CPU, mlx multiplies quickly only in float32, so it decodes the weights first.
    model = dequantize_model(load_model(folder)[0])
    model.set_dtype(mx.float32)
    logits = model(mx.array([tokens[:-1]]))
    return float(mlx.nn.losses.cross_entropy(logits, mx.array([tokens[1:]]), reduction="mean"))


def llama_cpp_loss(folder: Path, _tokens: list[int]) -> float:
    return llama_tools.mean_loss(folder, HERE / "perplexity_long.txt")


LOADERS: dict[Loss, str] = {
    transformers_loss: "transformers",
    mlx_loss: "mlx-lm",
    llama_cpp_loss: "llama.cpp",
}


def cases() -> Iterator[tuple[str, list[str], Loss]]:
    """The label, step flags and loader of each row; an original comes before its schemes."""
    yield "original", [], transformers_loss
    for scheme in SERVER_SCHEMES:
        yield scheme, ["--quantize", scheme], transformers_loss
    for scheme in ("w8a16", "w4a16"):
        step = f"quantize: {{scheme: {scheme}, group_size: 64}}"
        yield f"{scheme}, groups of 64", ["--step", step], transformers_loss
    yield "original", [], mlx_loss
    for scheme in MLX_SCHEMES:
        yield scheme, ["--quantize", scheme], mlx_loss
    for scheme in GGUF_SCHEMES:
        yield scheme, ["--quantize", scheme], llama_cpp_loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--program", type=Path, default=HERE.parent / "build" / "graftfs")
    parser.add_argument("--loader", choices=LOADERS.values(), help="only its rows")
    options = parser.parse_args()
    model = model_folder(options.model)
    text = (HERE / "perplexity.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(model).encode(text)
    print(f"{options.model}, {len(tokens)} tokens", file=sys.stderr)

    print("| scheme | loader | bytes | perplexity | against the original |")
    print("|---|---|--:|--:|--:|")
    original = math.nan
    for label, flags, loss in cases():
        loader = LOADERS[loss]
        if options.loader not in (None, loader):
            continue
        with mounted(options.program, model, flags) as folder:
            size = sum(shard.stat().st_size for shard in shards_of(folder))
        if label == "fp8-block":
            # transformers misreads the partial blocks that most small models have.
            flags, loader = [*flags, "--dequantize"], "transformers, after `dequantize`"
        with mounted(options.program, model, flags) as folder:
            perplexity = math.exp(loss(folder, tokens))
        if label in ("original", "gguf-bf16"):
            original = perplexity
        ratio = perplexity / original
        print(f"| {label} | {loader} | {size:,} | {perplexity:,.2f} | {ratio:,.3f}× |", flush=True)


if __name__ == "__main__":
    main()
