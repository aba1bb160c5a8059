"""`schemes` foretells what an export has, and the views of a ladder are made in one pass."""

import re
import subprocess

import gguf
import numpy as np
import pytest
import torch
from gguf_models import shared_family, weights_in
from harness import (
    PROGRAM,
    graftfs,
    random_bf16,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shared_family(tmp_path_factory.getbasetemp(), "qwen3")


def by_scheme(*words):
    return {each["scheme"]: each for each in report("schemes", *words)["schemes"]}


def row_error(pairs):
    """The root mean square over all values of their row's relative error."""
    sums = sum(
        a.shape[-1] * (((a - b) ** 2).sum(-1) / (a**2).sum(-1)).sum() for a, b in pairs
    )  # fmt: skip
    return float(sums / sum(a.size for a, _ in pairs)) ** 0.5


def matrices_in(folder):
    tensors = sorted(gguf.GGUFReader(folder / "model.gguf").tensors, key=lambda each: each.name)
    return [gguf.dequantize(each.data, each.tensor_type) for each in tensors if len(each.shape) > 1]


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_sizes_are_those_of_the_exports(family, tmp_path_factory, tmp_path):
    source = shared_family(tmp_path_factory.getbasetemp(), family)
    found = by_scheme(source)
    assert len(found) >= 33
    views = {name: {"from": source, "steps": [{"quantize": name}]} for name in found}
    graftfs("export", write_recipe(tmp_path / "all.json", {"views": views}), tmp_path / "out")
    for name, figures in found.items():
        files = (tmp_path / "out" / name).iterdir()
        weights = [each for each in files if each.suffix in (".gguf", ".safetensors")]
        assert figures["bytes"] == sum(each.stat().st_size for each in weights), name


def test_errors_are_those_of_the_whole_exports(model, tmp_path):
    found = by_scheme(model)
    for scheme in ("gguf-bf16", "gguf-q4_k_m", "gguf-q2_k"):
        graftfs("export", model, "--quantize", scheme, tmp_path / scheme)
        pairs = zip(*(matrices_in(tmp_path / each) for each in ("gguf-bf16", scheme)), strict=True)
        assert found[scheme]["error"] == pytest.approx(row_error(list(pairs)), rel=0.05)
    original = load_file(model / "model.safetensors")
    for scheme in ("nvfp4", "fp8-block", "mlx-q3"):
        graftfs("export", model, "--quantize", scheme, "--dequantize=f32", tmp_path / scheme)
        decoded = weights_in(tmp_path / scheme)
        pairs = [
            (each.float().numpy(), decoded[name].float().numpy())
            for name, each in original.items()
            if each.ndim > 1
        ]
        assert found[scheme]["error"] == pytest.approx(row_error(pairs), rel=0.05)
    values = sum(each.numel() for each in original.values())
    assert found["nvfp4"]["bits_per_weight"] == pytest.approx(8 * found["nvfp4"]["bytes"] / values)


def test_only_those_that_fit_are_shown_with_the_best_first(model):
    every = by_scheme(model, "--for", "llama.cpp")
    assert all(name.startswith("gguf-") for name in every)
    limit = every["gguf-q4_k_m"]["bytes"]
    fitting = by_scheme(model, "--for", "llama.cpp", "--fit", limit)
    assert set(fitting) == {name for name, each in every.items() if each["bytes"] <= limit}
    errors = [each["error"] for each in fitting.values()]
    assert errors == sorted(errors) and "gguf-q8_0" not in fitting
    said = graftfs("schemes", model, "--for", "llama.cpp", "--fit", "1kB", status=1).stdout
    assert "The smallest is gguf-q2_k" in said


def test_it_follows_the_steps_but_a_last_quantize(model, tmp_path):
    steps = [
        {"layers": "0"},
        {"cast": "f16"},
        {"scale": {"tensors": "*_proj.weight", "value": 1.1}},
    ]
    views = {
        "plain": {"from": model, "steps": steps},
        "small": {"from": model, "steps": [*steps, {"quantize": "mlx-q2"}]},
    }
    recipe = write_recipe(tmp_path / "two.json", {"views": views})
    assert "--view" in refusal("schemes", recipe)
    plain = by_scheme(recipe, "--view", "plain")
    assert plain == by_scheme(recipe, "--view", "small")
    assert plain["fp8"]["bytes"] < by_scheme(model)["fp8"]["bytes"]
    assert plain["gguf-f16"]["error"] == 0 < plain["gguf-bf16"]["error"]


def test_an_imatrix_counts_where_a_scheme_takes_it(model, tmp_path):
    torch.manual_seed(0)
    importances = {
        name: torch.rand(each.shape[1]) ** 8
        for name, each in load_file(model / "model.safetensors").items()
        if "proj" in name
    }
    save_file(importances, tmp_path / "imatrix.safetensors")
    plain = by_scheme(model)
    weighted = by_scheme(model, "--imatrix", tmp_path / "imatrix.safetensors")
    assert weighted["fp8"] == plain["fp8"]
    for scheme in ("w4a16", "nvfp4", "mlx-q4", "gguf-q4_k_s"):
        assert weighted[scheme]["imatrix"] and not plain[scheme]["imatrix"]
        assert weighted[scheme]["error"] < 0.95 * plain[scheme]["error"], scheme


def test_a_scheme_that_refuses_the_model_says_why(tmp_path):
    source = write_model(tmp_path / "bare", {"model.layers.0.a.weight": random_bf16(0, 64, 128)})
    said = report("schemes", source)
    assert "fp8" in [each["scheme"] for each in said["schemes"]]
    reasons = {each["scheme"]: each["message"] for each in said["refused"]}
    assert reasons["gguf-q8_0"].startswith("GGUF needs the model's config.json")


def test_nan_in_the_sample_is_an_error(tmp_path):
    weights = {"model.layers.0.a.weight": np.full((64, 128), np.nan, np.float32)}
    said = refusal("schemes", write_model(tmp_path / "model", weights))
    assert "model.layers.0.a.weight" in said and "NaN" in said


@pytest.mark.parametrize("command", ["export", "warm"])
def test_a_ladder_passes_over_its_source_once(command, tmp_path):
    size, count = 2 * 1024 * 2048, 12
    weights = {f"model.layers.{n:02}.a.weight": random_bf16(n, 1024, 2048) for n in range(count)}
    source = write_model(tmp_path / "model", weights)
    steps = [{"quantize": "fp8"}, {"quantize": "w4a16"}, {"cast": "f16"}, {"quantize": "fp8"}]
    views = {str(n): {"from": source, "steps": [step]} for n, step in enumerate(steps)}
    views["3"]["output"] = {"shard_size": "10MB"}
    recipe = write_recipe(tmp_path / "ladder.json", {"views": views})
    out = [tmp_path / "out"] if command == "export" else []
    trace = ["strace", "-f", "-s0", "-P", source / "model.safetensors", "-e", "pread64"]
    words = [*trace, "-o", tmp_path / "reads", PROGRAM, command, recipe, *out, "--threads=1"]
    subprocess.run(words, check=True, timeout=120)
    reads = re.findall(r"pread64\(.*, (\d+), (\d+)\)", (tmp_path / "reads").read_text())
    offsets = [int(offset) for length, offset in reads if int(length) >= 65536]
    assert sum(int(length) for length, _ in reads) < 3.1 * count * size  # FP8 is computed once.
    assert len(offsets) > count
    assert (np.maximum.accumulate(offsets) - offsets).max() < 4 * size

    if command == "warm":
        graftfs("export", recipe, tmp_path / "out")
    for name in views:
        graftfs("export", recipe, "--view", name, "--cache-size=0", tmp_path / name)
        assert read_tree(tmp_path / name) == read_tree(tmp_path / "out" / name)
