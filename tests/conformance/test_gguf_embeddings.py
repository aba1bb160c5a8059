"""Models of sentence-transformers as GGUF: llama.cpp gives their vectors, or they are refused."""

import functools
import json
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
from gguf_models import edit_config, edit_tensors, exported, write_family
from harness import diagnostic_codes, refusal
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

F16 = ["--quantize", "gguf-f16"]
TEXT = "the quick brown fox jumps over the lazy dog, and then the dog sleeps"
POOLING = "1_Pooling/config.json"
PROMPTS = "config_sentence_transformers.json"
INPUT = "sentence_bert_config.json"


def bare(inputs, outputs):
    return Dense(inputs, outputs, bias=False, activation_function=None)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("sentence")
        if family == "gemma-3":
            whole = write_family(folder / "whole", family, use_bidirectional_attention=True)
            edit_config(whole, lambda config: config.update(config.pop("text_config")))
            edit_tensors(whole, keep_language_model)
            dense = [bare(256, 512), bare(512, 256)]
        else:
            whole, dense = write_family(folder / "whole", family, tie_word_embeddings=False), []
        modules = [Transformer(str(whole)), Pooling(256, "mean"), *dense, Normalize()]
        SentenceTransformer(modules=modules).save(str(folder / "model"), create_model_card=False)
        # As older versions saved it, which puts no chat template around a text.
        (folder / "model" / INPUT).write_text("{}")
        return folder / "model"

    return make


def keep_language_model(tensors):
    for name in list(tensors):
        tensor = tensors.pop(name)
        if "language_model" in name:
            tensors[name.rpartition("model.")[2]] = tensor


def changed(source, folder, changes):
    shutil.copytree(source, folder)
    for name, settings in changes.items():
        if name == POOLING:
            (folder / name).write_text(json.dumps({"word_embedding_dimension": 256}))
        edit_config(folder, lambda config, new=settings: config.update(new), name)
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {POOLING: {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}}),
        ("qwen3", {POOLING: {"pooling_mode_lasttoken": False}, PROMPTS: {"prompts": {"q": "Q:"}}}),
        ("qwen3", {POOLING: {"pooling_mode": ["cls"]}, "config.json": {"is_causal": False}}),
        ("mistral", {POOLING: {"pooling_mode": "lasttoken", "pooling_mode_cls_token": True}}),
        ("gemma-3", {}),
    ],
)
def test_llama_cpp_gives_the_same_vector(family, changes, made, tmp_path):
    source = changed(made(family), tmp_path / "source", changes)
    model = exported(source, tmp_path / "ours.gguf", *F16, "--for", "llama.cpp")
    expected = SentenceTransformer(str(source), model_kwargs={"dtype": torch.float32}).encode(TEXT)
    vector = llama_cpp.embedding(model, TEXT, tmp_path)
    assert np.linalg.norm(vector / np.linalg.norm(vector) - expected) < 0.01


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {POOLING: {"pooling_mode": "max"}}),
        ("qwen3", {POOLING: {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}}),
        ("qwen3", {POOLING: {"include_prompt": False}, PROMPTS: {"prompts": {"q": "Q:"}}}),
        ("qwen3", {PROMPTS: {"prompts": {"q": "Q:"}, "default_prompt_name": "q"}}),
        ("qwen3", {PROMPTS: {"truncate_dim": 64}}),
        ("qwen3", {INPUT: {"do_lower_case": True}}),
        ("qwen3", {INPUT: {"modality_config": {"message": {"method": "forward"}}}}),
        ("gemma-3", {"2_Dense/config.json": {"activation_function": "torch.nn.Tanh"}}),
        ("gemma-3", {"3_Dense/config.json": {"bias": True}}),
        ("gemma-3", {"config.json": {"use_bidirectional_attention": False}}),
    ],
)
def test_what_gguf_cannot_hold_is_refused(family, changes, made, tmp_path):
    source = changed(made(family), tmp_path / "source", changes)
    assert "lost-module" in refusal("plan", source, *F16)
    assert "lost-module" in diagnostic_codes(source, *F16, "--allow", "lost-module")


def test_a_module_of_another_kind_is_refused(made, tmp_path):
    source = shutil.copytree(made("qwen3"), tmp_path / "source")
    edit_config(source, lambda modules: modules[-1].update(type="own.Normalize"), "modules.json")
    assert "lost-module" in refusal("plan", source, *F16)


@pytest.mark.parametrize("family", ["qwen3", "gemma-3"])
def test_with_a_base_it_gives_the_same_vectors_again(family, made, tmp_path):
    source = exported(made(family), tmp_path / "model.gguf", *F16)
    weights = shutil.ignore_patterns("*.safetensors")
    base = shutil.copytree(made(family), tmp_path / "base", ignore=weights)
    view = exported(source, tmp_path / "view", "--base", base)
    ours, theirs = (SentenceTransformer(str(each)).encode(TEXT) for each in (view, made(family)))
    assert np.linalg.norm(ours - theirs) < 0.02
