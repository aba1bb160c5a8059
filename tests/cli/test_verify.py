"""`verify`, and the manifests that it and `export` write."""

import hashlib
import json
import os

import numpy as np
import pytest
from harness import (
    bf16,
    graftfs,
    random_bf16,
    read_tensors,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)

QUANTIZE = "--quantize", "mlx-q4"
MANIFEST = "graftfs-manifest.json"


@pytest.fixture
def model(tmp_path):
    weights = {f"layers.{n}.proj.weight": random_bf16(n, 256, 128) for n in range(3)}
    folder = write_model(tmp_path / "m", weights, {"norm.weight": random_bf16(9, 128)}, config={})
    (folder / "tokenizer.json").write_text("{}")
    return folder


def pins_of(files):
    return {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for name, data in files.items()
    }


def flip_last_byte(path):
    """Changes a file in place, as rot would: its size and modification time stay."""
    before = path.stat()
    path.chmod(0o600)
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def faults(*args):
    result = report("verify", *args, status=1)
    assert not result["ok"]
    return result["faults"]


def test_a_sound_view_has_no_faults(model):
    files = read_tree(model)
    assert report("verify", model) == {
        "ok": True,
        "files": len(files),
        "tensors": 4,
        "bytes": sum(map(len, files.values())),
        "faults": [],
    }


@pytest.mark.concurrent
def test_lists_every_tensor_that_is_not_finite(tmp_path):
    late = np.zeros((3000, 1000), np.float32)
    late[2999, 7] = np.inf
    first = {"a": bf16([1, np.nan, np.nan]), "bits": np.full(4, -1, np.int16), "b": late}
    second = {"c": np.array(-np.inf), "d": ("F8_E4M3", [2], b"\x00\x7f")}
    model = write_model(tmp_path / "m", first, second)
    found = faults(model, "--manifest", tmp_path / "manifest.json")
    assert [(f["kind"], f["tensor"], f["message"].split(" at ")[1]) for f in found] == [
        ("value", "a", "[1]"),
        ("value", "b", "[2999, 7]"),
        ("value", "c", "[]"),
        ("value", "d", "[1]"),
    ]
    assert found[3]["file"] == "model-00002-of-00002.safetensors"
    assert not (tmp_path / "manifest.json").exists()
    assert "4 faults" in graftfs("verify", model, status=1).stdout


def test_goes_on_after_a_weight_that_cannot_be_computed(tmp_path):
    weights = {f"layers.{n}.proj.weight": np.ones((8, 64), np.float32) for n in range(5)}
    weights["layers.1.proj.weight"][3, 3] = weights["layers.3.proj.weight"][0, 0] = np.nan
    found = faults(write_model(tmp_path / "m", weights, config={}), *QUANTIZE)
    assert [fault["tensor"].split(".")[1] for fault in found] == ["1", "3"]
    assert all("NaN" in fault["message"] for fault in found)


def test_finds_and_drops_a_rotten_cache_file(model, cache):
    graftfs("warm", model, *QUANTIZE)
    graftfs("verify", model, *QUANTIZE)
    files = [path for path in cache.rglob("*") if path.is_file()]
    flip_last_byte(max(files, key=lambda path: path.stat().st_size))
    assert [fault["kind"] for fault in faults(model, *QUANTIZE)] == ["cache"]
    graftfs("verify", model, *QUANTIZE)


def test_manifest_records_sources_files_and_origins(model, tmp_path):
    graftfs("export", model, tmp_path / "out", *QUANTIZE, "--manifest")
    graftfs("verify", model, *QUANTIZE, "--manifest", tmp_path / "v.json", "--threads", 3)
    files = read_tree(tmp_path / "out")
    text = files.pop(MANIFEST)
    assert text == (tmp_path / "v.json").read_bytes()

    manifest = json.loads(text)
    assert manifest["format"] == 1
    assert manifest["version"] in graftfs("--version").stdout
    assert manifest["recipe"] == {"from": str(model), "steps": [{"quantize": "mlx-q4"}]}
    assert manifest["files"] == manifest["views"]["."]["files"] == pins_of(files)
    sources = {str(model / name): data for name, data in read_tree(model).items()}
    assert manifest["sources"] == pins_of(sources)
    origins = {tensor["name"]: tensor["origin"] for tensor in manifest["views"]["."]["tensors"]}
    assert set(origins) == set(read_tensors(tmp_path / "out"))
    assert "00001-of-00002.safetensors:layers.2.proj.weight" in origins["layers.2.proj.scales"]


def test_manifest_pins_the_export(model, tmp_path):
    out = tmp_path / "out"
    graftfs("export", model, out, *QUANTIZE, "--manifest")
    source = {"path": "out", "pins": f"out/{MANIFEST}#/files"}
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    graftfs("verify", recipe)

    shards = sorted(out.glob("*.safetensors"))
    assert len(shards) == 2
    for shard in shards:
        flip_last_byte(shard)
    found = faults(recipe, "--manifest", tmp_path / "v.json")
    assert {fault["kind"] for fault in found} == {"pin"}
    assert all(shard.name in str(found) for shard in shards)
    assert not (tmp_path / "v.json").exists()


def test_a_missing_pin_file_is_a_refusal_and_no_fault(model, tmp_path):
    recipe = write_recipe(tmp_path / "r.json", {"from": {"path": model, "pins": "absent.json"}})
    assert "absent.json" in refusal("verify", recipe)


def test_manifest_pins_one_view_of_several(model, tmp_path):
    views = {"a": {"from": model}, "b": {"from": model, "steps": [{"strip": "norm.*"}]}}
    recipe = write_recipe(tmp_path / "r.json", {"views": views})
    graftfs("export", recipe, tmp_path / "out", "--manifest")
    files = read_tree(tmp_path / "out")
    assert json.loads(files.pop(MANIFEST))["files"] == pins_of(files)
    source = {"path": "out/b", "pins": f"out/{MANIFEST}#/views/b/files"}
    graftfs("verify", write_recipe(tmp_path / "pinned.json", {"from": source}))


def test_an_export_of_an_export_gets_a_new_manifest(model, tmp_path):
    graftfs("export", model, tmp_path / "one", "--manifest")
    before = read_tree(tmp_path / "one")
    graftfs("export", tmp_path / "one", tmp_path / "two", "--manifest", "--symlinks")
    files = read_tree(tmp_path / "two")
    assert json.loads(files.pop(MANIFEST))["files"] == pins_of(files)
    assert read_tree(tmp_path / "one") == before


def test_manifest_never_changes_an_input(model, tmp_path):
    blob = (model / "tokenizer.json").rename(tmp_path / "blob")
    (model / "tokenizer.json").symlink_to(blob)
    recipe = write_recipe(tmp_path / "r.json", {"from": model})
    before = read_tree(model), recipe.read_bytes()
    for path in recipe, blob, model / "config.json", model / "tokenizer.json", model / "new.json":
        assert "input" in refusal("verify", recipe, "--manifest", path)
    assert (read_tree(model), recipe.read_bytes()) == before
    assert "regular file" in refusal("verify", recipe, "--manifest", tmp_path)
    assert "absent" in refusal("verify", recipe, "--manifest", tmp_path / "absent" / "m.json")
