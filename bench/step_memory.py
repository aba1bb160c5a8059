"""Peak resident memory and time of every step on one large tensor.

The sources are sparse files, and `graftfs verify` reads each view with the cache off, so nothing
large is written. A sparse file reads as zeros from the page cache: the times show the work of
each step, not that of a disk.

    python bench/step_memory.py --size 8GB
"""

import argparse
import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUDGET_BYTES = 256 * 2**20
PROGRAM = Path(os.environ.get("GRAFTFS_PROGRAM", Path(__file__).parent.parent / "build/graftfs"))
MODULE = "model.layers.0.mlp.up_proj"
WEIGHT = f"{MODULE}.weight"
LORA_RANK = 16
WIDTHS = {"BF16": 2, "F32": 4, "F8_E4M3": 1}

Tensors = dict[str, tuple[str, list[int]]]


@dataclass
class Case:
    name: str
    tensors: Tensors
    steps: list[dict[str, Any]]
    config: dict[str, Any] = field(default_factory=dict)
    adapter: Tensors = field(default_factory=dict)
    source: object = "model"


@dataclass
class Measurement:
    name: str
    peak_bytes: int
    seconds: float
    cpu_seconds: float


def write_sparse(path: Path, tensors: Tensors) -> None:
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * WIDTHS[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)


def cases(size: int) -> Iterator[Case]:
    """Each case reads or makes a BF16 tensor of at least `size` bytes."""
    side = 256 * math.ceil(math.sqrt(size / 2) / 256)
    elements = side * side

    def weight(*shape: int) -> Tensors:
        return {WEIGHT: ("BF16", list(shape))}

    def case(name: str, tensors: Tensors, arguments: Any) -> Case:
        return Case(name, tensors, [{name.split()[0]: arguments}])

    square = weight(side, side)
    halves = {f"half.{i}": ("BF16", [side, side // 2]) for i in range(2)}
    yield case("graft", square, {"from": "model", "tensors": WEIGHT, "replace": True})
    yield case("strip", square | {"other": ("BF16", [1])}, "other")
    yield case("keep", square | {"other": ("BF16", [1])}, WEIGHT)
    yield case("rename", square, {WEIGHT: "other"})
    yield case("copy", square, {WEIGHT: "other"})
    yield case("config", square, {"set": {"use_cache": True}})
    yield case("files", square, {"drop": "config.json"})
    yield case("expect", square, {"only": WEIGHT})
    yield case("layers", square, "0,0")
    yield case("concat", halves, {"tensors": list(halves), "into": WEIGHT, "axis": 1})
    yield case("split", square, {"tensors": WEIGHT, "into": list(halves), "axis": 1})
    yield case("stack", halves, {"half.{i}": WEIGHT})
    yield case("unstack", weight(256, side // 256, side), {WEIGHT: "expert.{i}"})
    yield case("resize", square, {"tensors": WEIGHT, "axis": 1, "size": side + 128})
    for name, shape, axes in [
        ("square", [side, side], [1, 0]),
        ("experts", [256, side // 16, side // 16], [0, 2, 1]),
        ("two rows", [2, elements // 2], [1, 0]),
        ("two columns", [elements // 2, 2], [1, 0]),
        ("whole rows", [256, side // 256, side], [1, 0, 2]),
    ]:
        yield case(f"permute ({name})", weight(*shape), {"tensors": WEIGHT, "axes": axes})
    yield case("add (one row)", weight(elements), {"tensors": WEIGHT, "value": 1})
    yield case("scale", square, {"tensors": WEIGHT, "value": 2})
    yield case("zero", square, WEIGHT)
    yield case("blend", square, {"with": {"model": 0.5}})
    for method in ("slerp", "ties", "dare_ties", "della"):
        parameters = {"t": 0.5} if method == "slerp" else {"weight": 1, "density": 0.5}
        merge = {"merge_method": method, "base_model": "model", "models": [{"model": "./model"}]}
        yield Case(f"merge ({method})", square, [], source=merge | {"parameters": parameters})
    yield case("cast", square, "f16")
    for scheme in ("mlx-q4", "fp8", "fp8-block", "w4a16", "nvfp4"):
        yield case(f"quantize ({scheme})", square, scheme)

    fp8 = {WEIGHT: ("F8_E4M3", [side, side]), f"{WEIGHT}_scale_inv": ("F32", [side // 128] * 2)}
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    adapter = {
        f"base_model.model.{MODULE}.lora_A.weight": ("F32", [LORA_RANK, side]),
        f"base_model.model.{MODULE}.lora_B.weight": ("F32", [side, LORA_RANK]),
    }
    chain: list[dict[str, Any]] = [
        {"dequantize": "bf16"},
        {"lora": "adapter"},
        {"quantize": "nvfp4"},
    ]
    yield Case("dequantize", fp8, chain[:1], config=blocks)
    yield Case("lora", square, chain[1:2], adapter=adapter)
    yield Case("dequantize, lora, quantize", fp8, chain, config=blocks, adapter=adapter)


def write_case(case: Case, folder: Path) -> Path:
    write_sparse(folder / "model/model.safetensors", case.tensors)
    (folder / "model/config.json").write_text(json.dumps(case.config))
    if case.adapter:
        write_sparse(folder / "adapter/adapter_model.safetensors", case.adapter)
        settings = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 2 * LORA_RANK}
        (folder / "adapter/adapter_config.json").write_text(json.dumps(settings))
    recipe = folder / "recipe.json"
    recipe.write_text(json.dumps({"from": case.source, "steps": case.steps}))
    return recipe


def measure(case: Case, program: Path) -> Measurement:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A child of this process would start with our own peak, which may be far larger.
        command = ["time", "--format=%M %U %S", f"--output={folder / 'usage'}", str(program)]
        command += ["verify", str(write_case(case, folder))]
        command += ["--cache", str(folder / "cache"), "--cache-size", "0"]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            raise RuntimeError(f"{case.name}: {done.stderr or done.stdout}")
        peak_kib, user, system = (folder / "usage").read_text().split()
    return Measurement(case.name, int(peak_kib) * 1024, seconds, float(user) + float(system))


def measure_steps(size: int, program: Path = PROGRAM, only: str = "") -> Iterator[Measurement]:
    """Measures, one at a time, each case whose name has a match for the expression `only`."""
    return (measure(case, program) for case in cases(size) if re.search(only, case.name))


def parse_size(text: str) -> int:
    return int(float(text[:-2]) * {"MB": 10**6, "GB": 10**9}[text[-2:]])


def main() -> int:
    parser = argparse.ArgumentParser(description="Peak memory and time of every step.")
    parser.add_argument("--size", type=parse_size, default="8GB", help="in MB or GB (8GB)")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--only", default="", help="an expression for the names of the cases")
    arguments = parser.parse_args()

    print(f"{'step':28}{'peak MiB':>10}{'seconds':>10}{'CPU seconds':>13}")
    status = 0
    for result in measure_steps(arguments.size, arguments.program, arguments.only):
        over = result.peak_bytes > BUDGET_BYTES
        status |= over
        figures = f"{result.peak_bytes / 2**20:10.1f}{result.seconds:10.2f}"
        verdict = "  over the budget of 256 MiB" if over else ""
        print(f"{result.name:28}{figures}{result.cpu_seconds:13.2f}{verdict}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
