"""Edited GGUF files are copies, whose pages a preloading reader shares with their sources."""

import json
import sys

import llama_cpp
import numpy as np
import pytest
from harness import graftfs, write_recipe
from llama_cpp import ValueType

pytestmark = pytest.mark.concurrent

# Maps the file as llama.cpp does.
READER = """
import mmap, sys
with open(sys.argv[1], "rb") as file:
    mapping = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
assert mapping[:] == open(sys.argv[2], "rb").read()
print(open(sys.argv[3]).read())
"""


def write_uneven(path, seed=0, name="tiny", **options):
    """No layer is a whole number of pages, as with Qwen3's norms of 512 bytes."""
    random = np.random.default_rng(seed)
    shapes = {
        "attn_norm": (256,),
        "attn_q": (384, 256),
        "attn_q_norm": (128,),
        "ffn_up": (257, 256),
        "ffn_down": (512, 256),
    }
    tensors = {
        f"blk.{block}.{part}.weight": random.standard_normal(shape, np.float32)
        for block in range(6)
        for part, shape in shapes.items()
    }
    keys = {"llama.block_count": (ValueType.UINT32, 6), "general.name": (ValueType.STRING, name)}
    return llama_cpp.write(path, keys, tensors, **options)


def shared_share(tmp_path, *target):
    graftfs("export", *target, out := tmp_path / "out.gguf")
    reader = [sys.executable, "-Sc", READER, "{}/model.gguf", out, "{}/.graftfs/status.json"]
    [view] = json.loads(graftfs("run", *target, "--", *reader).stdout)["views"]
    assert view["bytes_computed"] == view["errors"] == 0
    return view["shared_pages"]["mapped_bytes"] / out.stat().st_size


@pytest.mark.parametrize(
    "flags",
    [
        ["--layers", "0-1,3-5"],
        ["--layers", "5,0-3,2-4"],
        ["--strip", "blk.2.attn_q_norm.weight"],
        ["--rename", "*.ffn_up.*=*.ffn_gate.*"],
    ],
    ids=["dropped", "repeated", "stripped", "renamed"],
)
def test_an_edit_keeps_its_pages_shared(flags, tmp_path):
    assert shared_share(tmp_path, write_uneven(tmp_path / "source.gguf"), *flags) > 0.95


def test_a_longer_header_keeps_them_too(tmp_path):
    recipe = {
        "from": write_uneven(tmp_path / "source.gguf"),
        "output": {"metadata": {"tokenizer.chat_template": "x" * 777}},
    }
    assert shared_share(tmp_path, write_recipe(tmp_path / "recipe.json", recipe)) > 0.99


def test_a_graft_shares_at_least_the_pages_of_the_larger_source(tmp_path):
    donor = write_uneven(tmp_path / "donor.gguf", 1, "a longer name, which moves the data by 32")
    source = write_uneven(tmp_path / "source.gguf")
    assert shared_share(tmp_path, source, "--strip", "blk.5.*", "--graft", f"blk.5.*={donor}") > 0.8


def test_joined_parts_share_at_least_the_pages_of_the_largest(tmp_path):
    (tmp_path / "parts").mkdir()
    write_uneven(tmp_path / "parts" / "tiny.gguf", split_max_tensors=20)
    assert shared_share(tmp_path, tmp_path / "parts") > 0.64
