"""Real loaders in the command of `run`, where the preload library gives them the source's pages."""

import json
import sys

from harness import graftfs

LOADER = """
import json, multiprocessing, sys
from pathlib import Path
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

torch.set_num_threads(1)
view, export = (Path(word) for word in sys.argv[1:])
tokens = torch.tensor([[504, 3575, 282, 4649, 314]])
models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (view, export)]


def work(shard):
    inherited, expected = (model(tokens).logits for model in models)
    with safe_open(view / shard, "pt") as ours, safe_open(export / shard, "pt") as theirs:
        for name in theirs.keys():
            tensor = ours.get_tensor(name)
            assert torch.equal(tensor, theirs.get_tensor(name)), name
    tensor.zero_()  # A private mapping, which must change nothing else.
    return torch.equal(inherited, expected)


with multiprocessing.get_context("fork").Pool(2) as pool:
    assert all(pool.map(work, [shard.name for shard in export.glob("*.safetensors")] * 2))
print((view / ".graftfs" / "status.json").read_text())
"""


def test_forked_workers_load_a_renamed_model_from_its_sources_pages(smollm, tmp_path):
    steps = ("--rename", "model.*=*")
    graftfs("export", smollm, tmp_path / "out", *steps)
    done = graftfs(
        "run", smollm, *steps, "--", sys.executable, "-c", LOADER, "{}", tmp_path / "out"
    )
    [view] = json.loads(done.stdout)["views"]
    assert view["shared_pages"]["mapped_bytes"] > view["bytes"] > 100 * view["bytes_served"]
    assert view["errors"] == view["shared_pages"]["refusals"] == 0
