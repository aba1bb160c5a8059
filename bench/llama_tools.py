"""llama.cpp's programs and converter, as scripts/setup installs them."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
DEPS = Path(os.environ.get("GRAFTFS_DEPS", ROOT / ".deps"))
PROGRAMS = DEPS / "llama.cpp" / "bin"
CORES = len(os.sched_getaffinity(0))

PIN = re.findall(r"==(\S+)", (ROOT / "tests" / "converter.txt").read_text())[0]
CONVERTER = DEPS / f"converter-{PIN}"
sys.path[1:1] = [str(CONVERTER), str(CONVERTER / "gguf-py")]


def run(program: str, *words: object) -> str:
    command = [str(word) for word in (PROGRAMS / program, *words)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, timeout=900).decode(
        errors="replace"
    )


def load(folder: Path) -> None:
    """Loads the model and computes one token, which reads every weight."""
    run("llama-simple", "-m", folder / "model.gguf", "-n", 1, "a")


def mean_loss(folder: Path, text: Path) -> float:
    """llama-perplexity scores the second half of each window."""
    log = run("llama-perplexity", "-m", folder / "model.gguf", "-f", text, "-c", 128, "-t", CORES)
    return math.log(float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0]))


def convert(model: Path, out: Path) -> Path:
    """Returns the model as a GGUF of BF16, in the new folder `out`."""
    import convert_hf_to_gguf

    out.mkdir()
    whole = out / "whole"
    with mock.patch.object(
        sys, "argv", ["", str(model), "--outtype", "bf16", "--outfile", str(whole)]
    ):
        convert_hf_to_gguf.main()
    return whole


def convert_quantize_and_load(model: Path, out: Path) -> None:
    run("llama-quantize", convert(model, out), out / "model.gguf", "q4_k_m", CORES)
    load(out)
