"""The steps that move tensors and edit files: graft, rename, copy, config and files."""

import json

import pytest
from harness import mounted, read_config, read_tree, refusal, write_model, write_recipe
from shards import listing, loadable_tensors, named, recipe_for, tensors_of

A, B = named("a", "b").values()
CONFIG = {"z": 1, "text_config": {"y": 2, "x": 3}, "overrides": {"l.0": {"bits": 4}}, "w": None}


@pytest.fixture
def source(tmp_path):
    folder = write_model(tmp_path / "source", named("a", "b"), config=CONFIG)
    for name in "README.md", "tokenizer.json":
        (folder / name).write_text('"source"')
    return folder


def config_after(mnt, source, *steps):
    with mounted(recipe_for(source, *steps), mnt):
        return read_config(mnt)


def test_graft_matches_before_it_renames(source, tmp_path, mnt):
    donor = write_model(tmp_path / "donor", {"old.a": B, "new.b": A}, config={"donor": True})
    graft = {"from": donor, "tensors": "old.*", "rename": {"old.*": "new.*"}}
    with mounted(recipe_for(source, {"graft": graft}), mnt):
        assert loadable_tensors(mnt) == {"a": A, "b": B, "new.a": B}
        assert (mnt / "config.json").read_bytes() == (source / "config.json").read_bytes()


def test_graft_replaces_only_when_told(source, tmp_path, mnt):
    graft = {"from": write_model(tmp_path / "donor", {"a": B, "c": A})}
    message = refusal("plan", recipe_for(source, {"graft": graft}))
    assert "'a'" in message and "replace: true" in message
    recipe = recipe_for(source, {"graft": graft | {"replace": True}})
    assert tensors_of(recipe, mnt) == {"a": B, "b": B, "c": A}


@pytest.mark.parametrize(
    "own, given, result",
    [
        ({}, {"k": 1, "other": 2}, {"k": 1}),
        ({}, {"text_config": {"k": 1}}, {"k": 1}),
        ({"text_config": {}}, {"k": 1}, {"text_config": {}, "k": 1}),
        ({"text_config": {}}, {"text_config": {"k": 1}}, {"text_config": {"k": 1}, "k": 1}),
        ({"k": 0}, {"k": 1}, {"k": 0}),
        ({"text_config": {"k": 0}}, {"k": 1}, {"text_config": {"k": 0}}),
        ({"a": 1}, {}, {"a": 1}),
    ],
)
def test_graft_fills_the_keys_that_the_target_lacks(tmp_path, mnt, own, given, result):
    target = write_model(tmp_path / "target", named("a"), config=own)
    donor = write_model(tmp_path / "donor", named("b"), config=given)
    assert config_after(mnt, target, {"graft": {"from": donor, "config": ["k"]}}) == result


def test_renames_happen_at_once(source, mnt):
    assert tensors_of(recipe_for(source, {"rename": {"a": "b", "b": "a"}}), mnt) == {"a": B, "b": A}


@pytest.mark.parametrize(
    "step", [{"rename": {"a": "b"}}, {"rename": {"*": "b"}}, {"copy": {"a": "b"}}]
)
def test_two_tensors_cannot_end_with_one_name(source, step):
    assert "two tensors would be called 'b'" in refusal("plan", recipe_for(source, step))


def test_copy_unties_only_for_the_embedding_and_the_head(tmp_path, mnt):
    tied = {"tie_word_embeddings": True}
    embedding = "model.embed_tokens.weight"
    source = write_model(tmp_path / "tied", {embedding: A}, config=tied | {"text_config": tied})
    assert config_after(mnt, source, {"copy": {embedding: "other"}}) == read_config(source)
    with mounted(recipe_for(source, {"copy": {embedding: "lm_head.weight"}}), mnt):
        assert loadable_tensors(mnt) == {embedding: A, "lm_head.weight": A}
        untied = {"tie_word_embeddings": False}
        assert read_config(mnt) == untied | {"text_config": untied}


def test_config_edits_in_order_and_keeps_the_order_of_keys(source, mnt):
    edit = {
        "drop": ["text_config.x", "brief", "absent", "z.absent"],
        "default": {"z": 7, "new.deep": 7, "w": 7, "v": 7},
        "set": {"z": [5], "new.deep": 6, "brief": 1, "overrides.l.0.bits": 8},
    }
    expected = {
        "z": [5],
        "text_config": {"y": 2},
        "overrides": {"l.0": {"bits": 8}},
        "w": None,
        "new": {"deep": 6},
        "v": 7,
    }
    assert json.dumps(config_after(mnt, source, {"config": edit})) == json.dumps(expected)
    dropped = config_after(mnt, source, {"config": {"drop": "overrides.l.0.bits"}})
    assert dropped["overrides"] == {"l.0": {}}
    assert "'z.a'" in refusal("plan", recipe_for(source, {"config": {"set": {"z.a": 1}}}))


def test_config_root_keeps_only_the_quantization_keys_of_the_rest(source, mnt):
    declared = {"quantization_config": {"quant_method": "other"}}
    steps = {"config": {"set": declared}}, {"config": {"set": {"x": 4}, "root": "text_config"}}
    assert config_after(mnt, source, *steps) == {"y": 2, "x": 4} | declared
    assert "'z'" in refusal("plan", recipe_for(source, {"config": {"root": "z"}}))


def test_config_values_from_other_files(source, tmp_path, mnt, monkeypatch):
    monkeypatch.setenv("PART", "b")
    (tmp_path / "facts.json").write_text('{"a/b": [1, {"c": 2.0}], "none": null}')
    values = {
        "pointer": {"$ref": "facts.json#/a~1b/1/c"},
        "nested": [{"in": {"$ref": "facts.json#/a~1b/0", "default": 9}}],
        "null": {"$ref": "facts.json#/none", "default": 9},
        "default": {"$ref": "facts.json#/a~1b/5", "default": 9},
        "from": {"$ref": "config.json#/text_config", "from": "./source"},
        "whole": {"$ref": "source/tokenizer.json"},
        "path": {"$path": "./a/../${PART}/"},
    }
    assert config_after(mnt, source, {"config": {"set": values}}) == CONFIG | {
        "pointer": 2.0,
        "nested": [{"in": 1}],
        "null": None,
        "default": 9,
        "from": CONFIG["text_config"],
        "whole": "source",
        "path": str(tmp_path / "b"),
    }


@pytest.mark.parametrize(
    "value, cause",
    [
        ({"$ref": "source/config.json#/absent"}, "#/absent"),
        ({"$ref": "source/config.json#z"}, "FILE#/json/pointer"),
        ({"$ref": "absent.json#/z"}, "absent.json"),
        ({"$ref": "absent.json#/z", "from": "./source"}, "absent.json"),
        ({"$ref": "source/config.json#/z", "defualt": 1}, "'default'"),
    ],
)
def test_a_bad_reference(source, value, cause):
    assert cause in refusal("plan", recipe_for(source, {"config": {"set": {"k": value}}}))


@pytest.mark.parametrize(
    "choice, kept",
    [
        ({"keep": "*.json"}, ["config.json", "tokenizer.json"]),
        ({"drop": ["README.md", "config.json"]}, ["tokenizer.json"]),
        ({"keep": "*.json", "drop": "tok*"}, ["config.json"]),
    ],
)
def test_files_chooses_among_the_other_files(source, mnt, choice, kept):
    with mounted(recipe_for(source, {"files": choice}), mnt):
        assert listing(mnt) == sorted([*kept, "model.safetensors"])


def test_files_come_from_a_source_without_weights(source, tmp_path, mnt):
    (tmp_path / "extra/sub").mkdir(parents=True)
    for name in "tokenizer.json", "sub/tokenizer.txt", "README.md":
        (tmp_path / "extra" / name).write_text("extra")
    with mounted(recipe_for(source, {"files": {"from": "./extra", "keep": "*tokenizer*"}}), mnt):
        brought = dict.fromkeys(["tokenizer.json", "sub/tokenizer.txt"], b"extra")
        assert read_tree(mnt) == read_tree(source) | brought


def test_files_never_brings_weights(source, tmp_path, mnt):
    other = write_model(tmp_path / "other", named("x"), named("y"))
    with mounted(recipe_for(source, {"files": {"from": other}}, {"files": {"from": source}}), mnt):
        assert read_tree(mnt) == read_tree(source)


def test_a_view_without_weights_can_show_an_adapters_config(source, tmp_path, mnt):
    (source / "adapter_config.json").write_text("{}")
    steps = [{"files": {"from": source, "keep": "adapter_config.json"}}]
    with mounted(write_recipe(tmp_path / "r.yaml", {"steps": steps}), mnt):
        assert read_tree(mnt) == {"adapter_config.json": b"{}"}
