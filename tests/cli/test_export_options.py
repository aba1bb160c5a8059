"""Who can read an export."""

import numpy as np
import pytest
from harness import graftfs, refusal, write_model


@pytest.fixture
def model(tmp_path):
    tensors = {"model.layers.0.mlp.up_proj.weight": np.full((64, 64), np.nan, np.float32)}
    return write_model(tmp_path / "model", tensors, config={"model_type": "llama"})


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.iterdir()}


def test_files_that_differ_in_their_readers_are_reported(model, tmp_path):
    assert graftfs("export", model, tmp_path / "same", umask=0o022).stderr == ""
    (model / "model.safetensors").chmod(0o600)
    said = graftfs("export", model, tmp_path / "out", "--strict", umask=0o022).stderr
    assert "model.safetensors has mode 600" in said and "--umask 022" in said
    assert modes(tmp_path / "out") == {0o600, 0o644}


@pytest.mark.parametrize(("mask", "own"), [("022", 0o077), ("0027", 0o022), ("77", 0o022)])
def test_umask_gives_all_one_mode(model, tmp_path, mask, own):
    (model / "model.safetensors").chmod(0o600)
    out = tmp_path / "new" / "out"
    assert graftfs("export", model, out, "--manifest", "--umask", mask, umask=own).stderr == ""
    assert modes(out) == {0o666 & ~int(mask, 8)} and modes(out.parent) == {0o777 & ~int(mask, 8)}


def test_a_mode_is_no_umask(model, tmp_path):
    assert "--umask: expected" in refusal("export", model, tmp_path / "out", "--umask", "644")
