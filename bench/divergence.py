#!/usr/bin/env python3
"""Prints each scheme's size and KL divergence from the original, without and with an imatrix.

Every model is loaded from a mount. The imatrix is made from calibration.txt, and the models are
compared on divergence.txt. Exits with 1 if `graftfs schemes` orders two schemes otherwise that
differ by a bit per weight.
"""

import argparse
import contextlib
import functools
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import llama_tools
import mlx.core as mx
import mlx.nn
import numpy as np
import torch
import transformers
from mlx_lm.utils import dequantize_model, load_model
from readers import shards_of

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from harness import published_model  # noqa: E402

TEXT = HERE / "divergence.txt"
# Every loader scores the tokens that llama-perplexity does: the second half of each window.
WINDOW = 128
SCORED = slice(WINDOW // 2, WINDOW - 1)
# Their usual groups of 128 fit few weights of a small model.
ALSO_IN_GROUPS_OF_64 = ("w8a16", "w4a16")

Logits = Callable[[Path, list[list[int]]], torch.Tensor]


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


@torch.no_grad()
def transformers_logits(folder: Path, windows: list[list[int]]) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    # The first pass decodes the weights. Sums in BF16 would blur the finer schemes.
    model(torch.tensor([windows[0][:1]]))
    torch.nn.Module.float(model)  # transformers' own method refuses a quantized model.
    return model(torch.tensor(windows), use_cache=False).logits[:, SCORED]


def numpy_linear(layer: mlx.nn.Module, inputs: mx.array) -> mx.array:
    outputs = mx.array(np.tensordot(np.asarray(inputs), np.asarray(layer["weight"]), (-1, 1)))
    return outputs + layer["bias"] if "bias" in layer else outputs


@mock.patch.object(mlx.nn.Linear, "__call__", numpy_linear)
@mock.patch.object(mlx.nn.Embedding, "as_linear", numpy_linear)
def mlx_logits(folder: Path, windows: list[list[int]]) -> torch.Tensor:
    # On a CPU, mlx's products take minutes. So it decodes the weights, and numpy multiplies.
    model = dequantize_model(load_model(folder)[0])
    model.set_dtype(mx.float32)
    return torch.from_numpy(np.array(model(mx.array(windows))[:, SCORED]))


def llama_perplexity(folder: Path, *words: object) -> str:
    sizes = ["-c", WINDOW, "-t", llama_tools.CORES]
    return llama_tools.run("llama-perplexity", "-m", folder / "model.gguf", *sizes, *words)


class Comparison:
    """Compares views with the original as the same loader runs it."""

    def __init__(self, program: Path, model: Path, scratch: Path) -> None:
        self.program, self.model, self.scratch = program, model, scratch
        tokens = transformers.AutoTokenizer.from_pretrained(model).encode(TEXT.read_text())
        starts = range(0, len(tokens) - WINDOW + 1, WINDOW)
        self.windows = [tokens[start : start + WINDOW] for start in starts]
        self.originals: dict[Logits, torch.Tensor] = {}
        self.imatrix = scratch / "imatrix.gguf"
        with self.view("--quantize", "gguf-bf16") as folder:
            words = ["-f", HERE / "calibration.txt", "-c", 256, "-t", llama_tools.CORES, "--no-ppl"]
            llama_tools.run(
                "llama-imatrix", "-m", folder / "model.gguf", *words, "-o", self.imatrix
            )

    def view(self, *flags: str) -> contextlib.AbstractContextManager[Path]:
        return mounted(self.program, self.model, list(flags))

    def survey(self, *flags: object) -> list[dict[str, Any]]:
        command = [self.program, "schemes", self.model, "--json", *flags]
        return list(json.loads(subprocess.check_output(list(map(str, command))))["schemes"])

    @functools.cached_property
    def llama_cpp_original(self) -> Path:
        with self.view("--quantize", "gguf-bf16") as folder:
            llama_perplexity(folder, "-f", TEXT, "--save-all-logits", self.scratch / "logits")
        return self.scratch / "logits"

    def in_llama_cpp(self, folder: Path) -> float:
        base = self.llama_cpp_original
        log = llama_perplexity(folder, "--kl-divergence", "--kl-divergence-base", base)
        # The saved logits are rounded, which can take the mean just below 0.
        return max(0.0, float(re.findall(r"Mean +KLD: +(\S+)", log)[0]))

    def by_logits(self, logits: Logits, folder: Path) -> float:
        if logits not in self.originals:
            self.originals[logits] = logits(self.model, self.windows).log_softmax(-1)
        original = self.originals[logits]
        found = logits(folder, self.windows).log_softmax(-1)
        return float((original.exp() * (original - found)).sum(-1).mean())

    def measure(self, arguments: dict[str, Any]) -> tuple[str, int, float]:
        """The loader, the bytes and the divergence, for these arguments of `quantize`."""
        flags = ["--step", json.dumps({"quantize": arguments})]
        with self.view(*flags) as folder:
            size = sum(shard.stat().st_size for shard in shards_of(folder))
            if arguments["scheme"].startswith("gguf-"):
                return "llama.cpp", size, self.in_llama_cpp(folder)
            if arguments["scheme"].startswith("mlx-"):
                return "mlx-lm", size, self.by_logits(mlx_logits, folder)
            if arguments["scheme"] != "fp8-block":
                return "transformers", size, self.by_logits(transformers_logits, folder)
        # transformers misreads the partial blocks that most small models have.
        with self.view(*flags, "--dequantize") as folder:
            divergence = self.by_logits(transformers_logits, folder)
        return "transformers, after `dequantize`", size, divergence


def cases(schemes: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The label of each row, and its arguments of `quantize`."""
    for scheme in schemes:
        yield scheme, {"scheme": scheme}
        if scheme in ALSO_IN_GROUPS_OF_64:
            yield f"{scheme}, groups of 64", {"scheme": scheme, "group_size": 64}


def report_order(survey: list[dict[str, Any]], measured: dict[str, float]) -> bool:
    """Prints the pairs that the survey's errors order otherwise, and returns whether none is."""
    rows = sorted(
        (row for row in survey if row["scheme"] in measured), key=lambda row: row["error"]
    )
    pairs = [
        (better["scheme"], worse["scheme"])
        for better, worse in itertools.combinations(rows, 2)
        if abs(better["bits_per_weight"] - worse["bits_per_weight"]) >= 1
    ]
    wrong = [(better, worse) for better, worse in pairs if measured[better] > measured[worse]]
    print(f"\n`graftfs schemes` agrees on {len(pairs) - len(wrong)} of {len(pairs)} pairs.")
    for better, worse in wrong:
        print(f"- It prefers {better} ({measured[better]:.5f}) to {worse} ({measured[worse]:.5f}).")
    return not wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--program", type=Path, default=HERE.parent / "build" / "graftfs")
    parser.add_argument("--only", metavar="REGEX", default="", help="the rows that it is found in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(options.program, model_folder(options.model), Path(scratch))
        survey = comparison.survey()
        with_imatrix = comparison.survey("--imatrix", comparison.imatrix)
        weighted = {row["scheme"] for row in with_imatrix if row["imatrix"]}

        print("| scheme | loader | bytes | KL divergence | with an imatrix | change |")
        print("|---|---|--:|--:|--:|--:|")
        measured = {}
        for label, arguments in cases([row["scheme"] for row in survey]):
            if not re.search(options.only, label):
                continue
            loader, size, plain = comparison.measure(arguments)
            measured[label] = plain
            cells = [label, loader, f"{size:,}", f"{plain:.4f}", "", ""]
            if arguments["scheme"] in weighted:
                *_, found = comparison.measure(arguments | {"imatrix": str(comparison.imatrix)})
                cells[-2:] = f"{found:.4f}", f"{found / plain - 1:+.0%}" if plain >= 5e-5 else ""
            print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if report_order(survey, measured) else 1


if __name__ == "__main__":
    sys.exit(main())
