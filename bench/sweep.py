#!/usr/bin/env python3
"""Prints the perplexity of each view of examples/slerp-sweep.yaml, all loaded from one mount."""

import argparse
import math
import os
import time
from pathlib import Path

import torch
import transformers
from divergence import HERE, model_folder, mounted

RECIPE = HERE.parent / "examples" / "slerp-sweep.yaml"


def transformers_loss(folder: Path, tokens: list[int]) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    inputs = torch.tensor([tokens])
    with torch.no_grad():
        return float(model(inputs, labels=inputs).loss)


def tokens_of(chat_model: Path) -> dict[str, list[int]]:
    """The same passage as it is, and as the answer in a chat."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_model)
    text = (HERE / "perplexity.txt").read_text()
    turns = [
        {"role": "user", "content": "Write a few paragraphs."},
        {"role": "assistant", "content": text},
    ]
    chat = tokenizer.apply_chat_template(turns, tokenize=False)
    return {"prose": tokenizer.encode(text), "chat": tokenizer.encode(chat)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--second", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--program", type=Path, default=HERE.parent / "build" / "graftfs")
    options = parser.parse_args()
    first, second = model_folder(options.first), model_folder(options.second)
    os.environ.update(FIRST=str(first.resolve()), SECOND=str(second.resolve()))
    texts = tokens_of(second)

    def row(label: str, folder: Path) -> None:
        cells = [f"{math.exp(transformers_loss(folder, tokens)):.2f}" for tokens in texts.values()]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)

    print(f"| model | {' | '.join(texts)} |\n|---|--:|--:|")
    row(options.first, first)
    start = time.perf_counter()
    with mounted(options.program, RECIPE, []) as folder:
        seconds = time.perf_counter() - start
        for view in sorted(folder.iterdir()):
            row(view.name, view)
    row(options.second, second)
    print(f"\nThe mount took {seconds:.2f} s.")


if __name__ == "__main__":
    main()
