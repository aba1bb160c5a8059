"""Compare each kernel with its reference library and with memcpy, on the same weight.

Times are CPU time, so every rate is that of one core. Rates count bytes of BF16.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import bitsandbytes.functional as bnb
import mlx.core as mx
import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from compressed_tensors.compressors import compress_module, decompress_module
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor.entrypoints.model_free.lifecycle import (
    calibrate_weight,
    initialize_quantized_linear,
)
from models import awq_parts
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

SHAPE = (2048, 4096)  # kernel_bench expects these columns.
LORA_RANK = 16  # And this rank.
REPEATS = 3

PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
# kernel_bench times ggml too. It encodes from F32 and decodes to F32.
GGML_ENCODED = [
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *(f"Q{bits}_K" for bits in range(2, 7)),
    *("IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"),
]
GGML_WEIGHTED = [each for each in GGML_ENCODED if each not in ("Q8_0", "MXFP4", "NVFP4")]
GGML_KERNELS = [
    *(f"quantize/{each}" for each in GGML_ENCODED),
    *(f"imatrix/{each}" for each in GGML_WEIGHTED),
    *(f"decode/{each}" for each in [*GGML_ENCODED, "TQ1_0", "TQ2_0", "Q1_0"]),
]
# The least ratios to the reference, and the least rate of a search with importances.
RATIO_GOALS = {
    **{f"imatrix/{each}": 6 for each in GGML_WEIGHTED},
    **{f"quantize/{each}": 6 for each in ("Q2_K", "Q3_K", "IQ4_NL")},
    **{f"{side}/IQ4_XS": 10 for side in ("quantize", "imatrix")},
}
WEIGHTED_RATE_GOAL = 0.5
MLX_OPTIONS: dict[str, dict[str, object]] = {
    **{f"mlx-q{bits}": {"bits": bits, "group_size": 64} for bits in (2, 3, 4, 5, 6, 8)},
    **{f"mlx-{mode}": {"mode": mode} for mode in ("mxfp4", "nvfp4", "mxfp8")},
}


@dataclass(frozen=True)
class Row:
    """Rates are in GB/s."""

    name: str
    rate: float
    reference_rate: float | None
    memcpy_rate: float


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def time_llm_compressor(scheme: str, weight: torch.Tensor) -> dict[str, float]:
    """What model_free_ptq does to one weight, less its copying and its files."""
    preset = preset_name_to_scheme(PRESETS[scheme], ["Linear"])
    module = initialize_quantized_linear(weight, preset, "cpu")
    calibrating = cpu_seconds(lambda: calibrate_weight(module))
    return {
        f"quantize/{scheme}": calibrating + cpu_seconds(lambda: compress_module(module)),
        f"decode/{scheme}": cpu_seconds(lambda: decompress_module(module)),
    }


def time_mlx(scheme: str, weight: torch.Tensor) -> dict[str, float]:
    options = MLX_OPTIONS[scheme]
    with mx.stream(mx.cpu):
        array = mx.array(weight.view(torch.uint16).numpy()).view(mx.bfloat16)
        mx.eval(array)
        parts = mx.quantize(array, **options)
        return {
            f"quantize/{scheme}": cpu_seconds(lambda: mx.eval(parts)),
            f"decode/{scheme}": cpu_seconds(lambda: mx.eval(mx.dequantize(*parts, **options))),
        }


def time_gpt_oss(weight: torch.Tensor) -> dict[str, float]:
    module = initialize_quantized_linear(
        weight, preset_name_to_scheme(PRESETS["mxfp4"], ["Linear"]), "cpu"
    )
    calibrate_weight(module)
    compress_module(module)
    blocks, scales = module.weight_packed.view(1, len(weight), -1, 16), module.weight_scale[None]
    return {"decode/gpt-oss": cpu_seconds(lambda: convert_moe_packed_tensors(blocks, scales))}


def time_gptq(name: str, bits: int, weight: torch.Tensor) -> dict[str, float]:
    """auto-round's layer decodes in its forward pass, to which one token adds little."""
    rows, columns = weight.shape
    layer = QuantLinear(bits, 128, columns, rows, False, g_idx=True)
    layer.g_idx = torch.arange(columns) // 128
    if "desc-act" in name:
        layer.g_idx = layer.g_idx[torch.randperm(columns)]
    return {f"decode/{name}": cpu_seconds(lambda: layer(torch.ones(1, columns)))}


def time_awq(weight: torch.Tensor) -> dict[str, float]:
    parts = awq_parts(*weight.shape).values()
    return {"decode/awq": cpu_seconds(lambda: dequantize_gemm(*parts, 4, 128))}


def time_bitsandbytes(weight: torch.Tensor) -> dict[str, float]:
    nibbles = bnb.quantize_4bit(weight, quant_type="nf4")
    codes, scales, _ = bnb.int8_vectorwise_quant(weight.half())
    return {
        "decode/nf4": cpu_seconds(lambda: bnb.dequantize_4bit(*nibbles)),
        "decode/bitsandbytes-int8": cpu_seconds(
            lambda: bnb.int8_vectorwise_dequant(codes, scales).bfloat16()
        ),
    }


def time_lora(weight: torch.Tensor) -> dict[str, float]:
    rows, columns = weight.shape
    b, a = torch.randn(rows, LORA_RANK) * 0.02, torch.randn(LORA_RANK, columns) * 0.02
    return {"merge/lora": cpu_seconds(lambda: (weight.float() + 2 * (b @ a)).bfloat16())}


# Each runs once, and gives its seconds under the names that kernel_bench uses.
REFERENCES: dict[str, Callable[[torch.Tensor], dict[str, float]]] = {
    **{scheme: partial(time_llm_compressor, scheme) for scheme in PRESETS},
    **{scheme: partial(time_mlx, scheme) for scheme in MLX_OPTIONS},
    "gpt-oss": time_gpt_oss,
    **{
        name: partial(time_gptq, name, bits)
        for name, bits in {"gptq-int4": 4, "gptq-int3": 3, "gptq-desc-act": 4}.items()
    },
    "awq": time_awq,
    "bitsandbytes": time_bitsandbytes,
    "lora": time_lora,
}


def reference_rates(weight: torch.Tensor, only: str) -> dict[str, float]:
    """The best of each reference's runs, which leaves out its warming up."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    rates = {}
    try:
        for key, reference in REFERENCES.items():
            if re.search(only, key):
                runs = [reference(weight) for _ in range(REPEATS)]
                for name in runs[0]:
                    rates[name] = weight.nbytes / min(run[name] for run in runs) / 1e9
    finally:
        torch.set_num_threads(threads)
    return rates


def graftfs_rates(program: Path, weight: torch.Tensor, names: list[str]) -> dict[str, float]:
    """The median of each kernel's runs."""
    with tempfile.NamedTemporaryFile() as file:
        weight.view(torch.uint16).numpy().tofile(file.name)
        flags = [
            f"--benchmark_filter=^({'|'.join(names)})$",
            f"--benchmark_repetitions={REPEATS}",
            "--benchmark_min_time=0.1",
            "--benchmark_format=json",
        ]
        runs = json.loads(subprocess.check_output([program, *flags, file.name]))["benchmarks"]
    return {
        name: statistics.median(run["bytes_per_second"] for run in runs if run["name"] == name)
        / 1e9
        for name in names
    }


def measure(program: Path, only: str = "") -> list[Row]:
    """Run `program`, which is kernel_bench, and the references whose key matches `only`."""
    generator = torch.Generator().manual_seed(1)
    weight = (torch.randn(SHAPE, generator=generator) * 0.02).bfloat16()
    references = reference_rates(weight, only)
    kernels = [name for name in GGML_KERNELS if re.search(only, name.partition("/")[2])]
    both = [side + name for name in kernels for side in ("", "ggml-")]
    # No library searches the other schemes' scales in this way, so they have no reference.
    listed = subprocess.check_output([program.resolve(), "--benchmark_list_tests"], text=True)
    searches = [
        name
        for name in re.findall(r"^imatrix/.*", listed, re.MULTILINE)
        if name not in GGML_KERNELS and re.search(only, name.partition("/")[2])
    ]
    ours = graftfs_rates(program.resolve(), weight, ["memcpy", *references, *both, *searches])
    references |= {name: ours[f"ggml-{name}"] for name in kernels}
    return [
        Row(name, ours[name], references.get(name), ours["memcpy"])
        for name in [*references, *searches]
    ]


def misses(rows: list[Row]) -> Iterator[str]:
    for row in rows:
        goal = RATIO_GOALS.get(row.name)
        if goal and row.reference_rate and row.rate < goal * row.reference_rate:
            yield f"{row.name}: {row.rate / row.reference_rate:.1f}×, for a goal of {goal}×"
        if row.name.startswith("imatrix/") and row.rate < WEIGHTED_RATE_GOAL:
            yield f"{row.name}: {row.rate:.2f} GB/s, for a goal of {WEIGHTED_RATE_GOAL} GB/s"


def table(rows: list[Row]) -> str:
    lines = ["| kernel | GB/s | reference, GB/s | ratio | of `memcpy` |", "|---|--:|--:|--:|--:|"]
    for row in sorted(rows, key=lambda row: row.name.partition("/")[0], reverse=True):
        against = " | "
        if row.reference_rate:
            against = f"{row.reference_rate:.3f} | {row.rate / row.reference_rate:.1f}×"
        lines.append(
            f"| {row.name} | {row.rate:.2f} | {against} | {row.rate / row.memcpy_rate:.2f}× |"
        )
    lines += [f"| `memcpy` | {row.memcpy_rate:.2f} | | | |" for row in rows[:1]]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="kernel_bench, from -DGRAFTFS_BENCHMARKS=ON")
    parser.add_argument("--only", default="", metavar="REGEX", help="time only these schemes")
    arguments = parser.parse_args()
    rows = measure(arguments.program, arguments.only)
    print(table(rows), *(f"Missed: {miss}" for miss in misses(rows)), sep="\n")


if __name__ == "__main__":
    main()
