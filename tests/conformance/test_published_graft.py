"""The main job, on a published model."""

import torch
from harness import graftfs, mounted, read_tensors
from transformers import AutoModelForCausalLM


def logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return model(torch.arange(100, 116)[None]).logits


def test_a_layer_stripped_and_grafted_back_gives_the_same_logits(smollm, mnt, tmp_path):
    layer, donor = "model.layers.7.*", tmp_path / "donor"
    graftfs("export", smollm, donor, "--keep", layer, "--rename", f"{layer}=donated.*")
    assert len(read_tensors(donor)) == 9
    steps = ("--strip", layer, "--graft", f"donated.*={donor}", "--rename", f"donated.*={layer}")
    with mounted(smollm, mnt, *steps):
        assert torch.equal(logits(mnt), logits(smollm))
