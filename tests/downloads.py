"""Helpers for tests of checkpoints that GPTQ, AWQ, AutoRound or bitsandbytes wrote."""

import json
import shutil

import safetensors.torch
import torch
from harness import graftfs, read_config, read_tensors
from quantized import exported, recipe

DECODE = {"dequantize": "f32"}
SAME = {"quantize": "same"}
IDS = torch.arange(5, 25)[None]


def loaded(folder):
    files = folder.glob("*.safetensors")
    return {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}


def saved(folder, tensors, settings):
    folder.mkdir()
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


def decoded(source, folder):
    shutil.rmtree(folder, ignore_errors=True)
    return loaded(exported(folder, source, DECODE))


def logits_of(model):
    with torch.no_grad():
        return model(IDS).logits.float()


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_comes_back(source, scratch):
    """`dequantize` leaves nothing of the method behind, and `same` brings all of it back."""
    graftfs("plan", recipe(scratch, source, DECODE), "--strict")
    plain = exported(scratch / "plain", source, DECODE)
    assert "quantization_config" not in read_config(plain)
    assert not list(plain.glob("quant*.json"))
    back = exported(scratch / "back", source, DECODE, SAME)
    assert read_tensors(back) == read_tensors(source)
    for file in source.glob("*config.json"):
        assert read_config(back, file.name) == read_config(source, file.name)
