"""GGUF views that a shard size splits, against llama-gguf-split."""

import llama_cpp
import numpy as np
import pytest
from harness import graftfs, read_tree, refusal, report, write_recipe
from llama_cpp import ValueType, values_of

STEM = "Tuned-1.5B-q4_k_m"
KEYS = {
    "llama.block_count": (ValueType.UINT32, 6),
    "tokenizer.ggml.tokens": (ValueType.STRING, [f"token {n}" for n in range(300)]),
}
Q8_0 = ("--quantize", "gguf-q8_0")


def write_source(path, keys=KEYS, **options):
    random = np.random.default_rng(0)
    tensors = {"token_embd.weight": random.standard_normal((300, 512), np.float32)}
    for block in range(6):
        tensors[f"blk.{block}.attn_norm.weight"] = random.standard_normal(7, np.float32)
        tensors[f"blk.{block}.attn_q.weight"] = random.standard_normal((66, 512), np.float32)
    path.parent.mkdir(exist_ok=True)
    return llama_cpp.write(path, keys, tensors, **options)


@pytest.fixture
def source(tmp_path):
    return write_source(tmp_path / "source.gguf")


def exported_files(target, out, *flags):
    graftfs("export", target, out, *flags)
    return sorted(out.iterdir())


def read_whole(path):
    keys, tensors = llama_cpp.read(path)
    return {name: each for name, each in keys.items() if not name.startswith("split.")}, tensors


@pytest.mark.parametrize(
    ("flags", "limit"), [((), 700_000), ((), 279_000), ((), 1), (Q8_0, 170_000), (Q8_0, 40_000)]
)
def test_parts_are_named_keyed_and_joined_as_by_llama_gguf_split(flags, limit, source, tmp_path):
    graftfs("export", source, tmp_path / "whole.gguf", *flags)
    steps = [{"quantize": flags[1]}] if flags else []
    recipe = {"from": source, "steps": steps, "output": {"stem": STEM, "shard_size": limit}}
    parts = exported_files(write_recipe(tmp_path / "recipe.json", recipe), tmp_path / "parts")
    count = len(parts)
    assert [part.name for part in parts] == [
        f"{STEM}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)
    ]
    whole_keys, whole_tensors = llama_cpp.read(tmp_path / "whole.gguf")
    for number, part in enumerate(parts):
        keys, tensors = llama_cpp.read(part)
        assert keys == (whole_keys if number == 0 else {}) | {
            "split.no": (["UINT16"], number),
            "split.count": (["UINT16"], count),
            "split.tensors.count": (["INT32"], len(whole_tensors)),
        }
        assert part.stat().st_size <= limit or len(tensors) == (number > 0)
    # No two neighbours would have fitted in one.
    sizes = [part.stat().st_size for part in parts]
    assert all(one + next > limit - 9000 for one, next in zip(sizes, sizes[1:]))

    llama_cpp.run("llama-gguf-split", "--merge", parts[0], tmp_path / "theirs.gguf")
    graftfs("export", parts[-1], tmp_path / "ours.gguf")
    for joined in ("theirs.gguf", "ours.gguf"):
        assert read_whole(tmp_path / joined) == (whole_keys, whole_tensors)


def test_a_view_that_fits_is_one_plain_file(source, tmp_path):
    size = source.stat().st_size
    graftfs("export", source, tmp_path / "fits", "--shard-size", size)
    assert read_tree(tmp_path / "fits") == {"model.gguf": source.read_bytes()}
    assert len(exported_files(source, tmp_path / "over", "--shard-size", size - 1000)) == 2
    recipe = {"from": source, "output": {"shard_size": "1KB", "index": "never"}}
    assert len(exported_files(write_recipe(tmp_path / "one.json", recipe), tmp_path / "one")) == 1


def test_one_file_cannot_take_several_parts(source, tmp_path):
    out = tmp_path / "out.gguf"
    assert "export to a folder" in refusal("export", source, out, "--shard-size", "300KB")
    graftfs("export", source, out, "--shard-size", "3MB")
    assert out.read_bytes() == source.read_bytes()


def test_unchanged_parts_stay_as_they_are_if_they_fit(tmp_path):
    write_source(tmp_path / "parts" / "tiny.gguf", split_max_tensors=5, small_first_shard=True)
    stored = sorted((tmp_path / "parts").iterdir())
    largest = max(part.stat().st_size for part in stored)

    def served(*flags):
        [view] = report("plan", stored[1], *flags)["views"]
        return [file["served"] for file in view["files"]]

    shown = exported_files(stored[1], tmp_path / "same", "--shard-size", largest)
    assert [part.read_bytes() for part in shown] == [part.read_bytes() for part in stored]
    assert served("--shard-size", largest) == ["whole"] * len(stored)
    assert "whole" not in served("--shard-size", largest - 1)
    assert "whole" not in served("--shard-size", largest, "--strip", "blk.5.attn_norm.*")
    assert len(served("--shard-size", "1GB")) == 1


def test_each_part_keeps_the_alignment(tmp_path):
    keys = KEYS | {"general.alignment": (ValueType.UINT32, 8192)}
    source = write_source(tmp_path / "source.gguf", keys)
    parts = exported_files(source, tmp_path / "parts", "--shard-size", 700_000)
    tensors = {}
    for part in parts:
        own_keys, own = llama_cpp.read(part)
        assert values_of(own_keys)["general.alignment"] == 8192
        assert part.stat().st_size <= 700_000
        tensors |= own
    assert len(parts) > 1 and tensors == llama_cpp.read(source)[1]


def test_parts_are_cached_and_verified_and_replace_an_older_split(source, tmp_path):
    flags = [*Q8_0, "--shard-size", "100KB"]
    graftfs("export", source, tmp_path / "cold", *flags, "--manifest")
    graftfs("verify", tmp_path / "cold")
    graftfs("warm", source, *flags)
    graftfs("verify", source, *flags)
    exported_files(source, tmp_path / "warm", *Q8_0, "--shard-size", "50KB")
    graftfs("export", source, tmp_path / "warm", *flags, "--force")
    cold = read_tree(tmp_path / "cold")
    del cold["graftfs-manifest.json"]
    assert read_tree(tmp_path / "warm") == cold
