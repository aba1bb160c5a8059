import os

import pytest
from harness import read_tree, write_recipe
from hub_server import Hub
from mounts import Q4, Q4_IN_SHARDS, exported, layered_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """32 MiB in four shards. Tests that change a source make their own."""
    return layered_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def quantized(model):
    """The files of the model's mlx-q4 view."""
    return exported(model, *Q4)


@pytest.fixture(scope="session")
def sharded(model, tmp_path_factory):
    """A recipe that quantizes the model into four shards, and the files that it gives."""
    path = tmp_path_factory.mktemp("recipe") / "recipe.json"
    recipe = write_recipe(path, {"from": model} | Q4_IN_SHARDS)
    return recipe, exported(recipe)


@pytest.fixture
def source(tmp_path):
    """A small model for a test to change."""
    return layered_model(tmp_path / "source", layers=2, rows=64)


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """A server of ours that has the model as org/model."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    server = Hub()
    server.commit = server.publish("org/model", read_tree(model))
    monkeypatch.setenv("HF_ENDPOINT", server.api.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("no_proxy", "*")
    yield server
    server.close()
