"""The command line as people type it, and advice that they can follow."""

import json
import re
import shlex

import numpy as np
import pytest
from harness import graftfs, read_tensors, refusal, report, write_model, write_recipe

WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    tensors = {WEIGHT: np.ones((64, 96), np.float32), "b": np.ones(5000, np.float32)}
    return write_model(tmp_path / "it's a model", tensors, config={"model_type": "llama"})


def dtypes(listing):
    return {tensor["dtype"] for tensor in listing["views"][0]["tensors"]}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("help", "--help"), ("help graft", "steps graft"), ("help export", "export --help"),
     ("help cache prune", "cache prune --help"), ("umount --help", "help unmount")],
)  # fmt: skip
def test_help(typed, meant):
    assert graftfs(*typed.split()).stdout == graftfs(*meant.split()).stdout != ""


@pytest.mark.parametrize(
    ("typed", "advice"),
    [("help grafts", "did you mean 'graft'?"),
     ("plan m --quantise fp8", "did you mean '--quantize'?"),
     ("ls m --quantise=fp8", "did you mean '--quantize'?"),
     ("export --quantise fp8", "did you mean '--quantize'?"),
     ("run m --no-mount -quantize fp8 -- true", "did you mean '--quantize'?"),
     ("cache prune --cachesize 1G", "did you mean '--cache-size'?"),
     ("plan m --dequantize fp16", "--dequantize=fp16"),
     ("plan m --values", "goes with diff"),
     ("plan m --blend b", "--step 'blend: ")],
)  # fmt: skip
def test_a_near_miss(typed, advice):
    assert advice in refusal(*typed.split())


@pytest.mark.parametrize("name", ["f16", "fp16", "FP16", "float16"])
def test_every_name_of_a_dtype(model, name):
    assert dtypes(report("ls", model, "--cast", name)) == {"F16"}
    decoded = report("ls", model, WEIGHT, "--quantize", "fp8", f"--dequantize={name}")
    assert dtypes(decoded) == {"F16"}
    merge = {"merge_method": "passthrough", "models": [{"model": str(model)}], "dtype": name}
    assert dtypes(report("ls", "-", input=json.dumps(merge))) == {"F16"}


def test_shard_size_overrules_a_recipe(model, tmp_path):
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "output": {"shard_size": "1GB"}})
    for number, target in enumerate([model, recipe]):
        graftfs("export", target, tmp_path / str(number), "--shard-size", "30KB")
        assert len(list((tmp_path / str(number)).glob("*.safetensors"))) == 2
        assert read_tensors(tmp_path / str(number)) == read_tensors(model)
    assert "--shard-size: " in refusal("plan", model, "--shard-size", "big")


def test_a_recipe_on_standard_input(model):
    recipe = f'\ufefffrom: "{model.name}"\r\nsteps:\r\n  - cast: bf16\r\n'
    assert dtypes(report("ls", "-", input=recipe, cwd=model.parent)) == {"BF16"}
    graftfs("diff", "-", model, "--cast", "bf16", input=recipe, cwd=model.parent)
    assert "recipe:2: unknown key 'step'" in refusal("ls", "-", input="from: a\nstep: b")
    assert "empty" in refusal("ls", "-", input="")


@pytest.mark.parametrize("flag", ["--graft", "--dequantize"])
def test_advice_for_a_flag_works_as_it_is_printed(model, flag):
    words = [flag, f"b={model}"] if flag == "--graft" else [flag]
    advice = re.search(r"write (--step .*)\)$", refusal("plan", model, *words))[1]
    graftfs("plan", model, *shlex.split(advice))


def test_a_recipe_gets_no_advice_about_flags(model, tmp_path):
    recipe = write_recipe(
        tmp_path / "r.json", {"from": model, "steps": [{"graft": {"from": model}}]}
    )
    assert refusal("plan", recipe).endswith("`replace: true`\n")


def test_advice_that_no_flag_can_follow_says_so(model):
    (model / "config.json").write_text('{"model_type": "unheard_of"}')
    said = graftfs("plan", model, "--quantize", "fp8").stderr
    assert "`architecture: " in said and "put it in a recipe" in said
    (model / "config.json").write_text('{"num_experts": 4}')
    assert "put it in a recipe" in refusal("plan", model, "--step", "experts: {keep: 0}")


def test_the_form_of_a_step_is_not_repeated_as_a_flag(model):
    said = refusal("plan", model, "--step", "resize: {rows: 1}")
    assert "`resize: {" in said and "as a flag" not in said


@pytest.mark.parametrize(
    ("step", "name"),
    [("graft: ./base", "graft"), ("graft", "graft"), ("strip mtp.*", "strip"),
     ("rename: a=b", "rename"), ("cast: [f16]", "cast"), ("graft:\n    from: x", "graft"),
     ("permute: {tensors: b, axes: rows}", "permute")],
)  # fmt: skip
def test_a_malformed_step_shows_its_form(model, step, name):
    [example] = re.findall(r"^  - (.*)$", graftfs("help", name).stdout, re.M)
    assert example in refusal("plan", "-", input=f'from: "{model}"\nsteps:\n  - {step}\n')
