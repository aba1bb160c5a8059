"""The command line as people type it, and advice that they can follow."""

import json
import os
import re
import shlex

import numpy as np
import pytest
from harness import graftfs, read_tensors, refusal, report, write_model, write_recipe, write_shard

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
     ("plan m --blend b", "--step 'blend: "),
     ("plan m --for ollama", "did you mean 'llama.cpp'?"),
     ("plan m --for MLX_LM", "did you mean 'mlx-lm'?"),
     ("plan m --dtype bf16", "did you mean '--cast'?"),
     ("plan m --group-size 64", "group_size: 64"),
     ("plan m --exact false", "--step 'repack: "),
     ("plan m --stem tuned", "graftfs help output"),
     ("export m -o out", "the folder after the target"),
     ("convert m out", "did you mean 'export'?"),
     ("quantize m", "--quantize SCHEME"),
     ("blend m", "--step 'blend: "),
     ("run m vllm serve", "no place for 'vllm'; put -- before"),
     ("plan m adapter", "--lora"),
     ("quantize m -o out", "--quantize SCHEME"),
     ("cache clear", "graftfs cache prune"),
     ("help mergekit", "did you mean 'merge'?")],
)  # fmt: skip
def test_a_near_miss(typed, advice):
    assert advice in refusal(*typed.split())


@pytest.mark.parametrize(
    ("scheme", "advice"),
    [("Q4_K_M", "did you mean 'gguf-q4_k_m'?"), ("q8_0", "did you mean 'gguf-q8_0'?"),
     ("FP8_DYNAMIC", "did you mean 'fp8'?"), ("fp8_block", "did you mean 'fp8-block'?"),
     ("awq", "w4a16"), ("IQ2_XS", "no IQ1 to IQ3"), ("bf16", "--cast")],
)  # fmt: skip
def test_a_scheme_by_another_tools_name(model, scheme, advice):
    said = refusal("plan", model, "--quantize", scheme)
    assert advice in said and "mlx-q3" not in said


@pytest.mark.parametrize(
    "typed",
    ["--frobnicate", "--gpu", "--seed 1", "--for tgi", "--quantize hqq", "--quantize mlx-q7",
     "--step distil"],
)  # fmt: skip
def test_nothing_is_offered_where_nothing_is_near(model, typed):
    said = refusal("plan", model, *typed.split())
    assert "unknown" in said and "did you mean" not in said and len(said) < 130


@pytest.mark.parametrize(
    ("topic", "word"),
    [("merge", "dare_ties"), ("sweep", "each"), ("gguf", "qwen3_moe"), ("output", "shard_size"),
     ("recipe", "pins"), ("quantization", "nvfp4"), ("codes", "one-rank"), ("one-rank", "--allow")],
)  # fmt: skip
def test_a_topic(topic, word):
    assert word in graftfs("help", topic).stdout
    assert topic in graftfs("help").stdout or topic == "one-rank"


def test_the_example_of_a_sweep_plans(model, tmp_path):
    example = "".join(re.findall(r"^    (.*\n)", graftfs("help", "sweep").stdout, re.M))
    model.rename(tmp_path / "base")
    write_adapter(tmp_path / "adapter")
    assert len(report("plan", "-", input=example, cwd=tmp_path)["views"]) == 2


def test_a_density_in_percent_is_pointed_out(model):
    def warnings(density):
        member = {"model": str(model), "parameters": {"weight": 1, "density": density}}
        merge = {"merge_method": "ties", "base_model": str(model), "models": [member]}
        return graftfs("plan", "-", input=json.dumps(merge)).stderr

    assert "50 counts as 1" in warnings(50) and "density" not in warnings(0.5)


def test_a_loader_needs_a_config(model):
    (model / "config.json").unlink()
    assert "--base" in refusal("plan", model, "--for", "transformers")
    assert "config.json" not in graftfs("plan", model).stderr


def test_diff_names_a_setting_of_generation(model):
    (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    step = "config: {file: generation_config.json, set: {eos_token_id: 7}}"
    [found] = report("diff", model, model, "--step", step, status=1)["views"]
    assert found["config"] == [
        {"file": "generation_config.json", "key": "eos_token_id", "a": 2, "b": 7}
    ]


def test_an_empty_path_is_refused_by_its_flag(model):
    assert "--manifest is empty" in refusal("verify", model, "--manifest", "")


def write_adapter(folder):
    folder.mkdir()
    module = "base_model.model." + WEIGHT.removesuffix("weight")
    factors = {"lora_A.weight": np.ones((2, 96), "f4"), "lora_B.weight": np.ones((64, 2), "f4")}
    write_shard(folder / "adapter_model.safetensors", {module + k: v for k, v in factors.items()})
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    return folder


def test_a_step_after_quantize_is_told_to_come_first(model, tmp_path):
    lora = ["--lora", write_adapter(tmp_path / "adapter")]
    said = refusal("plan", model, "--quantize", "fp8", *lora)
    assert "--lora: this must come before --quantize, so swap the two" in said
    graftfs("plan", model, *lora, "--quantize", "fp8")
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "steps": [{"quantize": "fp8"}]})
    assert "put it into the recipe" in refusal("plan", recipe, *lora)
    # Where a swap would not help, the step's own cause stands.
    assert "swap" not in refusal("plan", model, "--quantize", "fp8", "--strip", "absent")
    graftfs("export", recipe, tmp_path / "fp8")
    assert "`dequantize`" in refusal("plan", tmp_path / "fp8", *lora)


@pytest.mark.parametrize(
    "typed",
    ["export MODEL loop/out", "verify MODEL --manifest loop/m", "cache ls --cache loop",
     f"export MODEL {'a' * 300}", "run MODEL --no-mount --cache-size 0 -- true",
     "run MODEL --thin -- true"],
    ids=lambda typed: typed[:30],
)  # fmt: skip
def test_a_bad_path_is_named_in_plain_words(model, tmp_path, typed):
    (tmp_path / "loop").symlink_to("loop")
    words = [model if word == "MODEL" else word for word in typed.split()]
    said = refusal(*words, cwd=tmp_path, env=os.environ | {"TMPDIR": "loop"})
    assert re.search("(loop|aaa).*: (Too many levels|File name too long)", said)
    assert "filesystem error" not in said and "[" not in said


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
