"""Adapters beyond plain linear layers, as PEFT and mlx-lm save them."""

import json

import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
from harness import graftfs, read_config, refusal
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, distance, load, logits, make, publish_transposed
from torch_models import randomize


def train(model, folder, **options):
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **options))
    randomize((each for each in tuned.parameters() if each.requires_grad), 2)
    tuned.save_pretrained(folder)
    return tuned


def edit_json(path, drop=(), **values):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | values))


def assert_merges(kind, tmp_path, tuned):
    out = tmp_path / "out"
    flags = ["--lora", tmp_path / "adapter", "--umask", "022"]
    assert not graftfs("export", tmp_path / "base", out, *flags).stderr
    torch.testing.assert_close(logits(load(kind, out)), logits(tuned), rtol=0, atol=2e-4)
    return out


@pytest.mark.parametrize(
    "parameters", [["gate_up_proj", "down_proj"], ["gate_up_proj"], ["1.mlp.experts.down_proj"]]
)
@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_vl_moe"])
def test_target_parameters_on_separate_and_stacked_experts(tmp_path, kind, parameters):
    model = make(kind, tmp_path / "base")
    options = {"target_modules": ["q_proj"], "target_parameters": parameters}
    assert_merges(kind, tmp_path, train(model, tmp_path / "adapter", **options))


def test_target_parameters_on_experts_that_are_stored_the_other_way_round(tmp_path):
    model = make("qwen3_vl_moe", tmp_path / "base")
    tuned = train(
        model,
        tmp_path / "adapter",
        target_modules=[],
        target_parameters=["gate_up_proj", "down_proj"],
    )
    upright = assert_merges("qwen3_vl_moe", tmp_path, tuned)
    publish_transposed(tmp_path / "base")
    back = "permute: {tensors: '*.experts.*', axes: [0, 2, 1]}"
    graftfs("diff", upright, tmp_path / "base", "--lora", tmp_path / "adapter", "--step", back)


def test_an_adapter_of_peft_before_0_19_has_its_factors_the_other_way_round(tmp_path):
    model = make("qwen3_moe", tmp_path / "base")
    tuned = train(
        model,
        tmp_path / "adapter",
        target_modules=[],
        target_parameters=["gate_up_proj", "down_proj"],
    )
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = load_file(file)
    for a in [name for name in tensors if "lora_A" in name]:
        b = a.replace("lora_A", "lora_B")
        by_expert_a = tensors[a].unflatten(0, (4, -1))  # Experts, rank, inputs.
        by_expert_b = tensors[b].unflatten(1, (-1, 4))  # Outputs, rank, experts.
        tensors[a] = by_expert_b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[b] = by_expert_a.permute(2, 1, 0).flatten(1, 2).contiguous()
    save_file(tensors, file)
    edit_json(tmp_path / "adapter" / "adapter_config.json", peft_version="0.18.1")
    assert_merges("qwen3_moe", tmp_path, tuned)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3"])
@pytest.mark.parametrize("indices", [[9, 4, 5], {"embed_tokens": [4, 17]}])
def test_trainable_tokens_reach_a_tied_head_too(tmp_path, kind, indices):
    model = make(kind, tmp_path / "base")
    options = {"target_modules": ["o_proj"], "trainable_token_indices": indices}
    out = assert_merges(kind, tmp_path, train(model, tmp_path / "adapter", **options))
    assert read_config(out) == read_config(tmp_path / "base")


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3"])
def test_a_larger_vocabulary_brings_its_size_and_its_tokenizer(tmp_path, kind):
    model = make(kind, tmp_path / "base")
    model.resize_token_embeddings(98, mean_resizing=False)
    options = {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    tuned = train(model, tmp_path / "adapter", **options)
    (tmp_path / "base" / "tokenizer.json").write_text("old")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / "adapter" / name).write_text("new")
    out = assert_merges(kind, tmp_path, tuned)
    assert {(out / name).read_text() for name in ("tokenizer.json", "chat_template.jinja")} == {
        "new"
    }


def test_a_template_in_an_older_form_is_not_shadowed_by_the_models(tmp_path):
    model = make("llama", tmp_path / "base")
    tuned = train(
        model, tmp_path / "adapter", target_modules=["o_proj"], trainable_token_indices=[4]
    )
    (tmp_path / "base" / "chat_template.jinja").write_text("old")
    (tmp_path / "adapter" / "tokenizer_config.json").write_text('{"chat_template": "new"}')
    out = assert_merges("llama", tmp_path, tuned)
    assert read_config(out, "tokenizer_config.json") == {"chat_template": "new"}
    assert not (out / "chat_template.jinja").exists()


def test_a_vocabulary_that_grows_on_one_side_is_refused(tmp_path):
    model = make("llama", tmp_path / "base")
    model.resize_token_embeddings(98, mean_resizing=False)
    train(model, tmp_path / "adapter", target_modules=["o_proj"], modules_to_save=["embed_tokens"])
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "lm_head" not in k}, file)
    assert "none for lm_head.weight" in refusal(
        "plan", tmp_path / "base", "--lora", tmp_path / "adapter"
    )


def test_untying_an_original_t5_keeps_the_scale_of_its_output(tmp_path):
    make("t5", tmp_path / "base")
    edit_json(
        tmp_path / "base" / "config.json", drop=["scale_decoder_outputs", "tie_word_embeddings"]
    )
    options = {"target_modules": ["q"], "modules_to_save": ["lm_head"]}
    assert_merges(
        "t5", tmp_path, train(load("t5", tmp_path / "base"), tmp_path / "adapter", **options)
    )


def mlx_logits(model):
    return torch.from_numpy(np.array(model(mx.array([TOKENS]))[0]))


@pytest.mark.parametrize(
    ("kind", "method"),
    [("llama", "lora"), ("llama", "dora"), ("mixtral", "lora"), ("qwen3_moe", "lora")],
)
def test_an_adapter_of_mlx_lm(tmp_path, kind, method):
    make(kind, tmp_path / "base")
    older = {"rope_theta": 1e4, "num_experts": 4} if kind != "llama" else {}
    edit_json(tmp_path / "base" / "config.json", **older)
    model, _ = load_model(tmp_path / "base")
    before = mlx_logits(model)
    model.freeze()
    modules = [name for name, each in model.layers[0].named_modules() if name.endswith("_proj")]
    settings = {"rank": 4, "scale": 3.0, "dropout": 0.0, "keys": [*modules, "model.embed_tokens"]}
    linear_to_lora_layers(model, 2, settings, use_dora=method == "dora")
    mx.random.seed(0)
    trained = {
        k: v + 0.05 * mx.random.normal(v.shape)
        for k, v in tree_flatten(model.trainable_parameters())
    }
    model.load_weights(list(trained.items()), strict=False)
    (tmp_path / "adapter").mkdir()
    mx.save_safetensors(str(tmp_path / "adapter" / "adapters.safetensors"), trained)
    config = {"fine_tune_type": method, "num_layers": 2, "lora_parameters": settings, "iters": 9}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config))

    graftfs(
        "export", tmp_path / "base", tmp_path / "out", "--lora", tmp_path / "adapter", "--strict"
    )
    assert distance(before, mlx_logits(model)) > 0.1
    assert distance(mlx_logits(load_model(tmp_path / "out")[0]), mlx_logits(model)) < 1e-4
