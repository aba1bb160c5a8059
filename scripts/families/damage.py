"""Damages a sound model as trainers do. graftfs must say so."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from families.trial import Subject

Tensors = dict[str, torch.Tensor]


def one_matrix(tensors: Tensors, chooser: random.Random) -> str:
    return chooser.choice(sorted(name for name, each in tensors.items() if each.ndim > 1))


def wrapped(tensors: Tensors, chooser: random.Random) -> Tensors:
    wrapper = chooser.choice(["_orig_mod", "module", "net", "base_model.model"])
    return {f"{wrapper}.{name}": each for name, each in tensors.items()}


def missing(tensors: Tensors, chooser: random.Random) -> Tensors:
    lost = chooser.choice(sorted(tensors))
    return {name: each for name, each in tensors.items() if name != lost}


def flat(tensors: Tensors, chooser: random.Random) -> Tensors:
    name = one_matrix(tensors, chooser)
    return tensors | {name: tensors[name].flatten()}


def empty(tensors: Tensors, chooser: random.Random) -> Tensors:
    return tensors | {one_matrix(tensors, chooser): torch.empty(0)}


def one_rank(tensors: Tensors, chooser: random.Random) -> Tensors:
    """Tensor parallelism cuts the matrices of the layers in two, and need not cut the others."""
    cut = (name for name, each in tensors.items() if each.ndim > 1 and ".0." in name)
    return tensors | {name: tensors[name].chunk(2, -1)[0].contiguous() for name in cut}


DAMAGE: dict[str, Callable[[Tensors, random.Random], Tensors]] = {
    "wrapped": wrapped,
    "missing": missing,
    "flat": flat,
    "empty": empty,
    "one rank": one_rank,
}


def damaged(subject: Subject, kind: str) -> Path:
    """Which tensor is hit depends only on the family and the kind of damage."""
    folder = subject.folder / "damaged"
    folder.mkdir(exist_ok=True)
    shutil.copy(subject.bf16 / "config.json", folder)
    tensors = load_file(subject.bf16 / "model.safetensors")
    tensors = DAMAGE[kind](tensors, random.Random(subject.family.name + kind))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
