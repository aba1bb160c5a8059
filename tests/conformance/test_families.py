"""A sample of the sweep of families, and the views of them that the sweep does not make."""

import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
import torch
from harness import PROGRAM, ROOT, graftfs, read_tensors, report, write_recipe
from mlx_lm.utils import load_model
from quantized import quantize
from tiny_models import TOKENS, distance, load, logits, make, publish_transposed
from torch_models import tensors_in

# Outside a checkout there is no commit, and the seed is empty.
COMMIT = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True)
# One for each kind of fact in the table, and then a sample of the rest that each commit draws anew.
SAMPLES = {
    "names and ties": ["gemma3", "whisper", "bert", "t5", "mamba", "nomic_bert"],
    "experts": ["qwen3_next", "deepseek_v3", "gemma4_text", "nemotron_h", "llama4", "granitemoe"],
    "seeded": ["--sample", "6", "--seed", COMMIT.stdout.strip()],
}


@pytest.mark.parametrize("families", SAMPLES.values(), ids=SAMPLES)
def test_the_sweep_finds_what_the_manual_says(families):
    command = [sys.executable, ROOT / "scripts" / "sweep-families", "--program", PROGRAM, *families]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"swept {6 if '--sample' in families else len(families)} families" in done.stdout


def view(tmp_path, *steps, **keys):
    recipe = write_recipe(tmp_path / "recipe.json", {"from": "base", "steps": steps, **keys})
    return graftfs("export", recipe, tmp_path / "out", "--strict", "--umask", "022").stderr


WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}
FIRST_EXPERTS = "*.0.mlp.experts.*"
VIEWS = {
    "renamed, skipped": ("gemma3", [quantize("fp8", skip="*.down_proj.weight")]),
    "renamed, mixed": (
        "gemma3",
        [quantize("fp8", tensors="*.down_proj.weight"), quantize("w8a16")],
    ),
    "renamed, the tower too": (
        "gemma3",
        [quantize("fp8"), quantize("fp8", tensors="*.fc1.weight")],
    ),
    "an encoder-decoder": ("t5", [quantize("w8a16", group_size=64)]),
    "an encoder-decoder, mixed": (
        "t5",
        [quantize("fp8", tensors="*.wo.weight"), quantize("w8a16", group_size=64)],
    ),
    "transposed experts": ("llama4_text", [quantize("fp8")]),
    "fp8 without the experts": ("qwen3_moe", [quantize("fp8", skip="*.experts.*")]),
    "packed without the experts": ("qwen3_moe", [quantize("w8a16", skip="*.experts.*")]),
    "experts in their own scheme": (
        "qwen3_moe",
        [quantize("fp8", tensors="*.experts.*"), quantize("w8a16")],
    ),
    "experts in two schemes": (
        "qwen3_moe",
        [quantize("fp8", tensors=FIRST_EXPERTS), quantize("w8a16")],
    ),
    "experts in blocks": ("qwen3_moe", [quantize("fp8-block")]),
    "experts in nvfp4": ("qwen3_moe", [quantize("nvfp4")]),
    "experts in mxfp4": ("qwen3_moe", [quantize("mxfp4")]),
}
# How transformers fails on some of them. It must take every tensor of the others.
ERRORS = {
    "an encoder-decoder, mixed": (AttributeError, "has no attribute 'weight'"),
    "packed without the experts": (RuntimeError, "automatic conversion"),
    "experts in two schemes": (AttributeError, "has no attribute `mlp`"),
    "experts in blocks": (RuntimeError, "automatic conversion"),
}


@pytest.mark.parametrize("name", VIEWS)
def test_transformers_is_named_exactly_when_it_misreads_a_view(tmp_path, name):
    kind, steps = VIEWS[name]
    wanted = logits(
        make(kind, tmp_path / "base", torch.bfloat16, **(WIDE if kind == "qwen3_moe" else {}))
    )
    view(tmp_path, *steps)
    (planned,) = report("plan", tmp_path / "recipe.json")["views"]
    warned = any("transformers" in each["loaders"] for each in planned["diagnostics"])
    if name in ERRORS:
        error, words = ERRORS[name]
        with pytest.raises(error, match=words):
            logits(load(kind, tmp_path / "out"))
        assert warned
    else:
        assert warned != (distance(logits(load(kind, tmp_path / "out")), wanted) < 0.6)


def test_a_quantized_connector_takes_an_image_in_generate(tmp_path):
    def first_scores(model):
        inputs = {
            "input_ids": torch.tensor([[90, *TOKENS]]),
            "pixel_values": torch.ones(1, 1, 3, 28, 28),
        }
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(**inputs, **options).logits[0]

    wanted = first_scores(make("idefics3", tmp_path / "base"))
    assert not view(tmp_path, quantize("fp8"))
    assert any("connector" in name and "scale" in name for name in read_tensors(tmp_path / "out"))
    assert distance(first_scores(load("idefics3", tmp_path / "out")), wanted) < 0.2


def test_a_view_for_transformers_keeps_the_stacks_that_it_needs(tmp_path):
    wanted = logits(make("qwen3_vl_moe", tmp_path / "base", torch.bfloat16))
    view(tmp_path, quantize("fp8"), **{"for": "transformers"})
    assert distance(logits(load("qwen3_vl_moe", tmp_path / "out")), wanted) < 0.2


@pytest.mark.parametrize("scheme", ["fp8", "mlx-q4"])
def test_transposed_experts_come_out_as_upright_ones_do(tmp_path, scheme):
    make("qwen3_vl_moe", tmp_path / "base", torch.bfloat16)
    loader = "--for", "vllm" if scheme == "fp8" else "mlx-lm"
    graftfs("export", tmp_path / "base", tmp_path / "upright", "--quantize", scheme, *loader)
    publish_transposed(tmp_path / "base")
    graftfs("export", tmp_path / "base", tmp_path / "turned", "--quantize", scheme, *loader)
    assert read_tensors(tmp_path / "turned") == read_tensors(tmp_path / "upright")


def test_gpt_oss_experts_that_are_asked_for_are_taken_apart_with_their_biases(tmp_path):
    experts = make("gpt_oss", tmp_path / "base").model.layers[1].mlp.experts
    view(
        tmp_path,
        quantize("w8a16", tensors="*.experts.*_proj", group_size=64),
        {"dequantize": "f32"},
    )
    found = tensors_in(tmp_path / "out")
    for part, start in (("gate_proj", 0), ("up_proj", 1)):
        name = f"model.layers.1.mlp.experts.2.{part}"
        assert distance(found[f"{name}.weight"], experts.gate_up_proj.data[2, :, start::2].T) < 0.02
        assert torch.equal(found[f"{name}.bias"], experts.gate_up_proj_bias[2, start::2])


def test_gpt_oss_in_bf16_becomes_a_model_for_mlx_lm(tmp_path):
    """mlx-lm cannot read the source, so transformers is the reference."""
    rope = {"rope_type": "default", "rope_theta": 150000.0}
    wanted = logits(make("gpt_oss", tmp_path / "base", rope_parameters=rope, sliding_window=128))
    assert not view(tmp_path, quantize("mlx-q8"))
    found = load_model(tmp_path / "out")[0](mx.array([TOKENS]))[0]
    assert distance(torch.from_numpy(np.array(found)), wanted) < 0.05


@pytest.mark.parametrize(
    ("kind", "order"),
    [
        ("ernie4_5_moe", [0, 1, 2, 3, 1, 2]),
        ("ernie4_5_moe", [1, 3]),
        ("ernie4_5_moe", [0, 0, 2]),
        ("jamba", [2, 3, 4, 5]),
        ("jamba", [1, 2, 3]),
    ],
)
def test_the_kinds_of_layers_follow_their_order(tmp_path, kind, order):
    model = make(kind, tmp_path / "base", use_cache=False)
    assert not view(tmp_path, {"layers": order})
    found = load(kind, tmp_path / "out")
    model.model.layers = torch.nn.ModuleList(model.model.layers[i] for i in order)
    model.config.__dict__.update(found.config.__dict__)
    assert torch.equal(logits(found), logits(model))
