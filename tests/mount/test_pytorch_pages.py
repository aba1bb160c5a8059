"""Zip headers lie between a PyTorch file's tensors, and a view's shards are cut to share them."""

import json
import sys

import pytest
import torch
from harness import graftfs, report
from huggingface_hub import save_torch_state_dict

LOAD = """
import glob, json, sys, torch
from safetensors.torch import load_file
found, expected = dict(), dict()
for shard in glob.glob(sys.argv[1] + "/*.safetensors"): found |= load_file(shard)
for shard in glob.glob(sys.argv[2] + "/*.bin"): expected |= torch.load(shard)
assert found.keys() == expected.keys()
assert all(torch.equal(found[name], expected[name]) for name in found)
print(open(sys.argv[1] + "/.graftfs/status.json").read())
"""


@pytest.fixture(scope="module")
def weights():
    torch.manual_seed(0)
    large = {f"w{n}": torch.rand(512, 1024) for n in range(70)}
    return large | {"odd": torch.rand(100_001), "norm": torch.rand(5), "tied": large["w0"]}


def test_shards_share_the_sources_pages(weights, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    save_torch_state_dict(weights, model, safe_serialization=False, max_shard_size="50MB")
    done = graftfs("run", model, "--", sys.executable, "-c", LOAD, "{}", model)
    [view] = json.loads(done.stdout)["views"]
    # safetensors maps each file twice.
    assert view["shared_pages"]["mapped_bytes"] > 2 * 0.98 * 70 * weights["w0"].nbytes


def test_one_file_stays_one_file(weights, tmp_path):
    torch.save(weights, tmp_path / "model.pt")
    files = report("export", tmp_path / "model.pt", tmp_path / "out")["files"]
    assert [file["path"] for file in files] == ["model.safetensors"]
