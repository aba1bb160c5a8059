"""The real Hub, against what huggingface_hub downloads from it."""

import pytest
from harness import SMOLLM_BASE, graftfs, mounted, read_tensors, read_tree

LAYER = "model.layers.29."


def disk_used(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))


@pytest.fixture
def empty_hub_cache(smollm_base, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))


def test_layer_grafted_from_the_hub(smollm_base, empty_hub_cache, mnt, cache, monkeypatch):
    original = read_tensors(smollm_base)
    grafted = sum(len(data) for name, (_, _, data) in original.items() if name.startswith(LAYER))
    donor = (smollm_base / "model.safetensors").stat().st_size
    flags = "--strip", f"{LAYER}*", "--graft", f"{LAYER}*=hf://{SMOLLM_BASE}@{smollm_base.name}"
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        with mounted(smollm_base, mnt, *flags):
            assert read_tensors(mnt) == original
        assert grafted < disk_used(cache) < grafted + donor // 100


def test_small_files_of_a_bare_name(smollm_base, empty_hub_cache, tmp_path):
    step = "files: {keep: ['*.json', '*.txt']}"
    graftfs("export", SMOLLM_BASE, tmp_path / "out", "--keep", "model.norm.weight", "--step", step)
    exported = read_tree(tmp_path / "out")
    for name in ("config.json", "tokenizer.json", "merges.txt"):
        assert exported[name] == (smollm_base / name).read_bytes()


def test_hub_cache_of_the_real_library_serves_offline(smollm_base, mnt, cache, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with mounted(SMOLLM_BASE, mnt):
        assert read_tree(mnt) == read_tree(smollm_base)
    assert disk_used(cache) < 100_000
