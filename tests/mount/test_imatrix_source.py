"""An imatrix is a source like any other."""

import hashlib
import json
import os

import numpy as np
import pytest
from harness import (
    diagnostic_codes,
    graftfs,
    mounted,
    read_tensors,
    read_tree,
    refusal,
    write_recipe,
)
from mounts import exported, wait_until
from safetensors.numpy import save, save_file

Q4 = ("--quantize", "mlx-q4")


def vectors_for(source, seed=0):
    random = np.random.default_rng(seed)
    return {
        name: random.random(shape[1], np.float32) ** 4
        for name, (_, shape, _) in sorted(read_tensors(source).items())
        if len(shape) == 2
    }


@pytest.fixture
def imatrix(source, tmp_path):
    save_file(vectors_for(source), tmp_path / "imatrix.safetensors")
    return tmp_path / "imatrix.safetensors"


def with_imatrix(path, source, imatrix, scheme="mlx-q4", **keys):
    step = {"scheme": scheme, "imatrix": imatrix} | keys
    return write_recipe(path, {"from": source, "steps": [{"quantize": step}]})


def test_from_the_hub_a_folder_or_with_pins(source, imatrix, hub, tmp_path):
    expected = exported(source, *Q4, "--imatrix", imatrix)
    assert expected != exported(source, *Q4)
    files = {"a.imatrix": imatrix.read_bytes(), "model.gguf": b"x"}
    hub.publish("org/ladder", files)
    for location in ("hf://org/ladder/a.imatrix", "org/ladder"):
        assert exported(source, *Q4, "--imatrix", location) == expected
    hub.publish("org/two", files | {"b.imatrix": b"x"})
    assert "name the file" in refusal("plan", source, *Q4, "--imatrix", "org/two")

    pins = tmp_path / "pins.json"
    pins.write_text(json.dumps({imatrix.name: hashlib.sha256(imatrix.read_bytes()).hexdigest()}))
    recipe = with_imatrix(tmp_path / "r.json", source, {"path": imatrix, "pins": pins})
    assert exported(recipe) == expected
    save_file(vectors_for(source, 1), imatrix)
    assert imatrix.name in refusal("export", recipe, tmp_path / "out")


def test_a_mount_follows_a_changed_file(source, imatrix, mnt):
    flags = (*Q4, "--imatrix", imatrix)
    with mounted(source, mnt, *flags):
        first = read_tensors(mnt)
        imatrix.with_name("new").write_bytes(save(vectors_for(source, 1)))
        os.replace(imatrix.with_name("new"), imatrix)
        graftfs("reload", mnt)
        assert read_tensors(mnt) != first
        with imatrix.open("r+b") as file:
            file.write(save(vectors_for(source)))

        def is_healed():
            try:
                return read_tensors(mnt) == first
            except OSError:
                return False

        wait_until(is_healed, 20)


def test_a_manifest_and_a_thin_folder_record_it(source, imatrix, tmp_path):
    flags = (*Q4, "--imatrix", imatrix)
    graftfs("export", source, tmp_path / "whole", *flags, "--manifest")
    manifest = json.loads((tmp_path / "whole" / "graftfs-manifest.json").read_text())
    digest = hashlib.sha256(imatrix.read_bytes()).hexdigest()
    assert manifest["sources"][str(imatrix)]["sha256"] == digest

    graftfs(
        "export", source, tmp_path / "thin", *Q4, "--imatrix", imatrix.name, "--thin", cwd=tmp_path
    )
    imatrix.touch()
    graftfs("export", tmp_path / "thin", tmp_path / "filled")
    assert read_tensors(tmp_path / "filled") == read_tensors(tmp_path / "whole")
    save_file(vectors_for(source, 1), imatrix)
    assert imatrix.name in refusal("export", tmp_path / "thin", tmp_path / "other")


@pytest.mark.parametrize("value", [-1, np.nan, np.inf])
def test_a_bad_value_fails_when_it_is_read(value, source, imatrix, tmp_path):
    vectors = vectors_for(source)
    name = next(name for name in vectors if "proj" in name)
    vectors[name][3] = value
    save_file(vectors, imatrix)
    graftfs("plan", source, *Q4, "--imatrix", imatrix)
    done = graftfs("export", source, tmp_path / "out", *Q4, "--imatrix", imatrix, status=None)
    assert done.returncode != 0 and f"{imatrix.name}:{name}" in done.stderr
    assert not (tmp_path / "out").exists() or read_tree(tmp_path / "out") == {}


def test_a_file_that_names_few_weights_or_none(source, imatrix):
    flags = (source, "--layers", "0,0,0,0,0,0,0,0,1", *Q4, "--imatrix", imatrix)
    assert "no-effect" not in diagnostic_codes(*flags)
    vectors = vectors_for(source)
    save_file({name: each for name, each in vectors.items() if ".1." in name}, imatrix)
    assert "no-effect" in diagnostic_codes(*flags)
    save_file({"other.weight": np.ones(4, np.float32)}, imatrix)
    assert "no entry is named" in refusal("plan", *flags)


def test_keys_that_a_scheme_does_not_take(source, imatrix, tmp_path):
    recipe = tmp_path / "r.json"
    for scheme, advice in (("fp8", "w4a16"), ("mlx-mxfp8", "mlx-q4"), ("same", "name a scheme")):
        assert advice in refusal("plan", with_imatrix(recipe, source, imatrix, scheme))
    assert "GGUF" in refusal("plan", with_imatrix(recipe, source, imatrix, types={"*": "q8_0"}))
    assert "is a model" in refusal("plan", with_imatrix(recipe, source, {"mean": [source] * 2}))
