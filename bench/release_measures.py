"""A ladder of GGUFs with an imatrix, and the survey of schemes."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import llama_tools
import models
from measures import Measure, Measures
from rig import Rig, Run, timed

LADDER = ["q8_0", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k"]


def write_imatrix(rig: Rig, model: Path, folder: Path) -> None:
    rig.reset()
    rig.graftfs("export", model, "--quantize", "gguf-q8_0", rig.out)
    words = ["-m", rig.out / "model.gguf", "-f", __file__, "-c", 64, "--chunks", 1, "--no-ppl"]
    llama_tools.run("llama-imatrix", *words, "-o", folder / "imatrix.gguf")


def write_ladder(model: Path, imatrix: Path, recipe: Path) -> Path:
    view = {
        "each": {"q": LADDER},
        "from": str(model),
        "steps": [{"quantize": {"scheme": "gguf-${q}", "imatrix": str(imatrix)}}],
        "output": {"folder": ".", "stem": "model-${q}"},
    }
    recipe.write_text(json.dumps({"views": {"${q}": view}}))
    return recipe


def convert_and_quantize(model: Path, imatrix: Path, out: Path) -> None:
    whole = llama_tools.convert(model, out)
    for mix in LADDER:
        words = ["--imatrix", imatrix, whole, out / f"{mix}.gguf", mix, llama_tools.CORES]
        llama_tools.run("llama-quantize", *words)


def release_measures(measures: Measures) -> Iterator[Measure]:
    rig = measures.rig
    for label, name, weights in [
        ("small", "small-with-tokenizer", measures.small),
        ("large", "with-tokenizer", measures.model),
    ]:
        model = rig.made(name, partial(models.write_with_tokenizer, model=weights))
        imatrix = rig.made(f"{label}-imatrix", partial(write_imatrix, rig, model)) / "imatrix.gguf"
        recipe = write_ladder(model, imatrix, rig.folder / f"{label}-ladder.json")
        ours = partial(rig.export, [recipe], rig.out, [model])
        peer = measures.work(partial(convert_and_quantize, model, imatrix, rig.out), [model])
        yield Measure(
            f"export of a ladder of the {label} model", "llama.cpp: convert, quantize six times",
            8, ours, peer, 256, peer_repeats=1, is_extra=label == "large",
        )  # fmt: skip

    def survey() -> Run:
        rig.reset([model])
        return timed(lambda: rig.graftfs("schemes", model))

    one = partial(rig.export, [model, "--quantize", "gguf-q4_k_m"], rig.out, [model])
    yield Measure("`schemes`", "one export as gguf-q4_k_m", None, survey, one, most_seconds=2)
