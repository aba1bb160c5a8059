"""Models that transformers and PEFT once saved as .bin give the answers that they gave then."""

import json

import peft
import pytest
import tiny_models
import torch
from harness import graftfs, mounted, read_tree, report
from hub_server import Hub
from huggingface_hub import save_torch_state_dict
from mounts import disk_bytes
from safetensors.torch import load_file


def as_bin(kind, tmp_path, **changes):
    """In shards with an index. Tied weights stand twice, in one storage, as torch.save has them."""
    model = tiny_models.make(kind, tmp_path / "safe", **changes)
    folder = tmp_path / "bin"
    model.config.save_pretrained(folder)
    save_torch_state_dict(
        model.state_dict(), folder, safe_serialization=False, max_shard_size="200KB"
    )
    assert len(json.loads((folder / "pytorch_model.bin.index.json").read_text())["weight_map"]) > 9
    return model, folder


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_moe", "t5", "gemma3"])
def test_sharded_bin_loads_from_a_mount(kind, tmp_path, mnt, cache):
    model, folder = as_bin(kind, tmp_path)
    with mounted(folder, mnt, "--strict"):
        assert not list(mnt.glob("*.bin*"))
        assert torch.equal(
            tiny_models.logits(tiny_models.load(kind, mnt)), tiny_models.logits(model)
        )
    assert disk_bytes(cache) == 0


def test_tied_weights_and_an_adapter_give_what_safetensors_gives(tmp_path):
    model, folder = as_bin("llama", tmp_path, tie_word_embeddings=True)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "adapter")
    tuned.save_pretrained(tmp_path / "old", safe_serialization=False)
    found = []
    for source, adapter in [(tmp_path / "safe", "adapter"), (folder, "old")]:
        out = tmp_path / f"out-{adapter}"
        graftfs("export", source, out, "--lora", tmp_path / adapter, "--quantize", "fp8")
        found.append(tiny_models.logits(tiny_models.load("llama", out)))
    assert torch.equal(*found)
    assert tiny_models.distance(found[1], tiny_models.logits(tuned)) < 0.15


def test_from_the_hub_only_the_chosen_mapping_is_downloaded(tmp_path, monkeypatch, cache):
    weights = {f"w{n}": torch.randn(300, 100) for n in range(20)}
    ema = {name: tensor / 2 for name, tensor in weights.items()}
    content = {"optimizer": [torch.randn(5_000_000)], "state_dict": weights, "ema": ema}
    (tmp_path / "repo").mkdir()
    torch.save(content, tmp_path / "repo" / "last.ckpt")
    hub = Hub()
    try:
        hub.publish("org/run", read_tree(tmp_path / "repo"))
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("no_proxy", "*")
        for source, expected in {"org/run": weights, "hf://org/run/last.ckpt#/ema": ema}.items():
            report("export", source, tmp_path / "out", "--force")
            found = load_file(tmp_path / "out" / "model.safetensors")
            assert found.keys() == expected.keys()
            assert all(torch.equal(found[name], expected[name]) for name in found)
    finally:
        hub.close()
    assert 4_800_000 < disk_bytes(cache) < 6_000_000


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_steps_keep_a_head_tied_that_is_stored_twice(kind, tmp_path):
    as_bin(kind, tmp_path, tie_word_embeddings=True)
    safe, old = tmp_path / "safe", tmp_path / "bin"
    tables = '"re:.*(embed_tokens|shared|lm_head).weight"'
    steps = ["cast: fp16", f"resize: {{tensors: {tables}, size: 128}}", "quantize: fp8"]
    steps += [f"blend: {{with: {{{other}: 0.5}}}}" for other in (safe, old)]
    for step in steps:
        found = []
        for source in (safe, old):
            graftfs("export", source, tmp_path / "out", "--force", "--strict", "--step", step)
            model = tiny_models.load(kind, tmp_path / "out")
            assert model.lm_head.weight is model.get_input_embeddings().weight, step
            found.append(tiny_models.logits(model))
        assert torch.equal(*found), step


def test_a_blend_with_an_untied_model_unties_a_head_that_is_stored_twice(tmp_path):
    tied, folder = as_bin("llama", tmp_path, tie_word_embeddings=True)
    untied = tiny_models.make("llama", tmp_path / "untied", tie_word_embeddings=False)
    step = f"blend: {{with: {{{tmp_path / 'untied'}: 0.5}}}}"
    graftfs("export", folder, tmp_path / "out", "--step", step)
    model = tiny_models.load("llama", tmp_path / "out")
    assert not model.config.tie_word_embeddings
    assert torch.equal(model.lm_head.weight, (tied.lm_head.weight + untied.lm_head.weight) / 2)
