"""A tokenizer that is drawn at random is refused, or gives the same ids in llama.cpp."""

import os
import random
import shutil

import pytest
from drawn_tokenizers import KINDS, MARKED, ORDINARY, llama_ids
from gguf_models import write_family
from harness import graftfs, report

SEEDS = range(int(os.environ.get("GRAFTFS_TOKENIZER_SEEDS", "8")))
REFUSALS = ["--allow tokenizer-structure", "--allow unknown-pre-tokenizer", "converts only those"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return write_family(folder, "llama-2", hidden_size=32, intermediate_size=32)


def verdict(kind, seed, weights, folder):
    shutil.copytree(weights, folder, ignore=shutil.ignore_patterns("tok*", "chat*"))
    encode = kind(random.Random(f"{kind.__name__} {seed}"), folder)
    model = folder.with_suffix(".gguf")
    done = graftfs("export", folder, model, status=None)
    if done.returncode != 0:
        assert done.returncode == 2 and any(each in done.stderr for each in REFUSALS), done.stderr
        return "refused"
    # With a prefix, llama.cpp also puts a space after each marker, which `plan` notes.
    prefixes = report("ls", model)["views"][0]["metadata"]["tokenizer.ggml.add_space_prefix"]
    for text in ORDINARY if prefixes else [*ORDINARY, MARKED]:
        if (ids := encode(text)) is not None and llama_ids(model, text) != ids:
            return "wrong"
    return "same"


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_refused_or_gives_the_same_ids(kind, weights, tmp_path):
    verdicts = [verdict(kind, seed, weights, tmp_path / str(seed)) for seed in SEEDS]
    print(kind.__name__, {each: verdicts.count(each) for each in set(verdicts)})
    assert [seed for seed in SEEDS if verdicts[seed] == "wrong"] == []
    assert verdicts.count("same") >= len(SEEDS) / 4
