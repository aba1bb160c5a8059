"""Who can read an export."""

import numpy as np
import pytest
from harness import graftfs, refusal, write_model, write_recipe


@pytest.fixture
def model(tmp_path):
    tensors = {"model.layers.0.mlp.up_proj.weight": np.full((64, 64), np.nan, np.float32)}
    return write_model(tmp_path / "model", tensors, config={"model_type": "llama"})


def modes(folder):
    return {path.stat().st_mode & 0o777 for path in folder.iterdir()}


def test_a_trainers_private_shards_stay_private_without_a_warning(model, tmp_path):
    (model / "model.safetensors").chmod(0o600)
    out = tmp_path / "out"
    assert (
        graftfs("export", model, out, "--rename", "*=a.*", "--manifest", umask=0o022).stderr == ""
    )
    assert {path.name: path.stat().st_mode & 0o777 for path in out.iterdir()} == {
        "config.json": 0o644, "model.safetensors": 0o600, "graftfs-manifest.json": 0o600,
    }  # fmt: skip


def test_private_files_that_no_loader_reads_get_no_warning(model, tmp_path):
    for name in (".cache/huggingface/trees/commit.json", "trainer_state.json"):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).touch(0o600)
    assert graftfs("export", model, tmp_path / "out", umask=0o022).stderr == ""
    assert (tmp_path / "out" / "trainer_state.json").stat().st_mode & 0o777 == 0o600


def test_a_private_file_is_reported_where_others_would_expect_to_load_the_model(model, tmp_path):
    (model / "config.json").chmod(0o600)
    said = graftfs("export", model, tmp_path / "out", "--strict", umask=0o022).stderr
    assert "config.json has mode 600" in said and "--umask 022" in said
    (model / "config.json").chmod(0o644)
    (model / "model.safetensors").chmod(0o600)
    (tmp_path / "team").mkdir()
    (tmp_path / "team").chmod(0o2775)
    said = graftfs("export", model, tmp_path / "team" / "out", umask=0o022).stderr
    assert "model.safetensors has mode 600" in said


def test_a_manifest_is_as_private_as_the_recipe_and_the_umask(model, tmp_path):
    graftfs("export", model, tmp_path / "masked", "--manifest", umask=0o077)
    assert modes(tmp_path / "masked") == {0o600}
    recipe = write_recipe(tmp_path / "recipe.json", {"from": model})
    recipe.chmod(0o600)
    graftfs("export", recipe, tmp_path / "out", "--manifest", umask=0o022)
    assert (tmp_path / "out" / "graftfs-manifest.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("mask", "own"), [("022", 0o077), ("0027", 0o022), ("77", 0o022)])
def test_umask_gives_all_one_mode(model, tmp_path, mask, own):
    (model / "model.safetensors").chmod(0o600)
    out = tmp_path / "new" / "out"
    assert graftfs("export", model, out, "--manifest", "--umask", mask, umask=own).stderr == ""
    assert modes(out) == {0o666 & ~int(mask, 8)} and modes(out.parent) == {0o777 & ~int(mask, 8)}


def test_a_mode_is_no_umask(model, tmp_path):
    assert "--umask: expected" in refusal("export", model, tmp_path / "out", "--umask", "644")
