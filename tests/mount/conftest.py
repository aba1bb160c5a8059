import pytest
from harness import write_recipe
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
