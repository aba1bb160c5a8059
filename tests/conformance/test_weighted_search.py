"""Scales that an imatrix has guided, as transformers and mlx-lm load them."""

import re
import subprocess
import sys

import numpy as np
import pytest
import repacked
import torch
from harness import PROGRAM, ROOT, graftfs, read_tensors
from llama_cpp import program
from quantized import differing, exported, quantize
from safetensors.numpy import save_file
from safetensors.torch import load_file


def write_imatrix(path, weights, has_entry=lambda name: True):
    """Every projection, and so every expert, has other columns that matter."""
    random = np.random.default_rng(0)
    entries = {
        name: random.lognormal(0, 2, weight.shape[-1]).astype(np.float32)
        for name, weight in sorted(weights.items())
        if name.endswith("_proj.weight")
    }
    save_file({name: each for name, each in entries.items() if has_entry(name)}, path)
    return entries


def family(tmp_path_factory, name):
    root = tmp_path_factory.mktemp("weighted")
    source = repacked.write_family(root / "source", name, torch.bfloat16)
    weights = load_file(source / "model.safetensors")
    entries = write_imatrix(root / "imatrix.safetensors", weights)
    weights = {name: each.float().numpy() for name, each in weights.items()}
    return source, root / "imatrix.safetensors", weights, entries


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return family(tmp_path_factory, "qwen3")


def loaded_weights(folder, form):
    if not form.startswith("mlx"):
        return repacked.in_transformers(folder)[0]
    return {f"{module}.weight": each for module, each in repacked.in_mlx(folder)[0].items()}


def error(found, original, importances):
    return float(((found - original) ** 2 * importances).sum())


@pytest.mark.parametrize(
    ("scheme", "share"),
    [
        ("w4a16", 0.7),
        ("w8a16", 0.8),
        ("nvfp4", 0.7),
        ("mxfp4", 0.97),
        ("mlx-q3", 0.7),
        ("mlx-q4", 0.7),
        ("mlx-nvfp4", 0.7),
        ("mlx-mxfp4", 0.97),
    ],
)
def test_a_loader_finds_less_error_in_the_columns_that_matter(dense, tmp_path, scheme, share):
    source, imatrix, weights, entries = dense
    plain = loaded_weights(exported(tmp_path / "plain", source, quantize(scheme)), scheme)
    folder = exported(tmp_path / "searched", source, quantize(scheme, imatrix=imatrix))
    searched = loaded_weights(folder, scheme)
    for name, importances in entries.items():
        before = error(plain[name], weights[name], importances)
        assert error(searched[name], weights[name], importances) < share * before, name
    if not scheme.startswith("mlx-q"):  # Those were loaded without MLX's rounding.
        decoded = read_tensors(exported(tmp_path / "decoded", folder, {"dequantize": "bf16"}))
        for name in entries:
            values = np.frombuffer(decoded[name][2], np.uint16).astype(np.uint32) << 16
            assert np.array_equal(values.view(np.float32), searched[name].ravel()), name


def test_each_expert_of_a_stack_is_searched_by_its_own_importances(tmp_path_factory, tmp_path):
    source, imatrix, weights, entries = family(tmp_path_factory, "qwen3-moe")
    flags = ["--quantize", "mlx-q4", "--for", "mlx-lm"]
    graftfs("export", source, tmp_path / "plain", *flags)
    graftfs("export", source, tmp_path / "searched", *flags, "--imatrix", imatrix)
    assert any("switch_mlp" in name for name in read_tensors(tmp_path / "searched"))
    plain, searched = (loaded_weights(tmp_path / each, "mlx-q4") for each in ("plain", "searched"))
    experts = [re.fullmatch(r"(.*)\.experts\.(\d+)(.*)", name) for name in entries]
    assert any(experts)
    for found in filter(None, experts):
        name, stack, place = found[0], f"{found[1]}.switch_mlp{found[3]}", int(found[2])
        before = error(plain[stack][place], weights[name], entries[name])
        assert error(searched[stack][place], weights[name], entries[name]) < 0.7 * before, name


@pytest.mark.parametrize(
    ("scheme", "form"), [("w4a16", "mlx"), ("mlx-nvfp4", "compressed-tensors")]
)
def test_repack_and_same_keep_the_searched_values(dense, tmp_path, scheme, form):
    source, imatrix, _, entries = dense
    folder = exported(tmp_path / "searched", source, quantize(scheme, imatrix=imatrix))
    same = exported(tmp_path / "same", folder, {"dequantize": "bf16"}, {"quantize": "same"})
    assert not differing(read_tensors(same), read_tensors(folder))
    expected = loaded_weights(folder, scheme)
    found = loaded_weights(exported(tmp_path / "repacked", folder, {"repack": form}), form)
    for name in entries:  # transformers rounds each value to BF16.
        assert np.allclose(found[name], expected[name], rtol=2**-8, atol=0), name


def test_a_weight_without_an_entry_keeps_its_bytes_and_its_global_scale(dense, tmp_path):
    source, _, weights, _ = dense
    imatrix = tmp_path / "imatrix.safetensors"
    entries = write_imatrix(imatrix, weights, lambda name: "k_proj" not in name)
    plain = read_tensors(exported(tmp_path / "plain", source, quantize("nvfp4")))
    searched = exported(tmp_path / "searched", source, quantize("nvfp4", imatrix=imatrix))
    changed = [name for name in entries if "k_proj" not in name]
    assert set(differing(read_tensors(searched), plain)) == {
        name + part for name in changed for part in ("_packed", "_scale")
    }


@pytest.mark.nightly
def test_an_imatrix_lowers_the_divergence_of_smollm_by_three_tenths(smollm):
    program("llama-imatrix")
    rows = ["w4a16, groups of 64", "mlx-q4", "nvfp4"]
    words = ["--model", smollm, "--program", PROGRAM, "--only", f"^({'|'.join(rows)})$"]
    command = [sys.executable, ROOT / "bench" / "divergence.py", *words]
    table = subprocess.check_output(command, text=True, timeout=1200)
    print(table)
    for row in rows:
        plain, searched = re.findall(rf"^\| {row} \|.* (\S+) \| (\S+) \| \S+% \|$", table, re.M)[0]
        assert float(searched) <= 0.7 * float(plain), table
