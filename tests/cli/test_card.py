"""`output: {card: true}`, as huggingface_hub and a Markdown parser read it."""

import json
import re
import shutil

import pytest
import yaml
from harness import (
    diagnostic_codes,
    graftfs,
    random_bf16,
    read_tree,
    refusal,
    write_model,
    write_recipe,
)
from hub_server import Hub
from huggingface_hub import ModelCard, ModelCardData
from markdown_it import MarkdownIt
from mounts import exported

COMMIT = "0123456789abcdef" * 2 + "01234567"
TOKEN = "hf_" + "Secret" * 6
FP8 = [{"quantize": "fp8"}]


def source(folder, seed=0, **data):
    weights = {"model.layers.0.mlp.up_proj.weight": random_bf16(seed, 8, 64)}
    write_model(folder, weights, config={"model_type": "llama"})
    if data:
        ModelCard(f"---\n{ModelCardData(**data).to_yaml()}\n---\nThe old text.").save(
            folder / "README.md"
        )
    return folder


def in_hub_cache(root, repository, **options):
    name = "models--" + repository.replace("/", "--")
    return source(root / name / "snapshots" / COMMIT, **options)


@pytest.fixture
def release(tmp_path):
    def files(given, steps=(), **output):
        view = {"from": given, "steps": steps, "output": {"card": True} | output}
        return exported(write_recipe(tmp_path / "recipe.json", view))

    return files


def card_in(files):
    return ModelCard(files["README.md"].decode())


def parsed(card):
    return MarkdownIt("commonmark").enable("table").parse(card.text)


def rows(card):
    found = []
    for token in parsed(card):
        if token.type == "tr_open":
            found.append([])
        elif token.type == "inline" and token.level > 1:
            found[-1].append("".join(child.content for child in token.children))
    return found


def recipe_in(card):
    (fence,) = (token for token in parsed(card) if token.type == "fence")
    return yaml.safe_load(fence.content)


def test_a_model_of_the_hub_is_the_base(release, tmp_path, monkeypatch):
    terms = {"license": "other", "license_name": "own-1.0", "license_link": "https://a.org/terms"}
    folder = in_hub_cache(tmp_path, "org/Tiny-1B", base_model="org/Older", **terms)
    files = release(folder, FP8)
    card = card_in(files)
    assert card.data.to_dict() == terms | {
        "base_model": "org/Tiny-1B",
        "base_model_relation": "quantized",
        "tags": ["graftfs"],
    }
    assert card.text.startswith("\n# Tiny-1B\n") and "The old text" not in card.text
    listed = {row[0]: (row[1], int(row[3])) for row in rows(card)[3:]}
    assert listed == {
        name: ("fp8" if name.endswith(".safetensors") else "", len(content))
        for name, content in files.items()
        if name != "README.md"
    }
    hub = Hub()
    try:
        commit = hub.publish("org/Tiny-1B", read_tree(folder))
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        view = {"from": "org/Tiny-1B", "steps": FP8, "output": {"card": True}}
        graftfs("export", write_recipe(tmp_path / "hub.json", view), tmp_path / "out")
    finally:
        hub.close()
    assert (tmp_path / "out" / "README.md").read_text().replace(commit, COMMIT) == files[
        "README.md"
    ].decode()


@pytest.mark.parametrize(
    ("data", "base", "relation"),
    [
        ({}, None, None),
        ({"base_model": "org/Older"}, "org/Older", "finetune"),
        ({"base_model": "org/Older", "base_model_relation": "quantized"}, "org/Older", "quantized"),
        ({"base_model": ["org/A", "org/B"]}, ["org/A", "org/B"], "merge"),
        ({"base_model": ["/home/ann/older", "./older", "runs/a", "a/checkpoint-5"]}, None, None),
    ],
)
def test_a_local_model_has_only_the_base_that_its_card_states(
    release, tmp_path, data, base, relation
):
    source(tmp_path / "org" / "Tuned", **data)
    found = card_in(release("org/Tuned", FP8)).data
    assert (found.base_model, found.get("base_model_relation")) == (base, relation)
    assert found.license is None


def test_a_merge_names_all_its_models_and_licences(release, tmp_path):
    models = [
        in_hub_cache(tmp_path, "org/A", license="mit"),
        in_hub_cache(tmp_path, "org/B", seed=1, license="Our Terms"),
        source(tmp_path / "silent", 2),
    ]
    for model in models[:2]:
        (model / "LICENSE.txt").write_text(f"The terms of {model.parents[1].name}")
        (model / "NOTICE").write_text("A notice")
    files = release(models[0], [{"blend": {"with": {str(m): 0.25 for m in models[1:]}}}])
    card = card_in(files)
    assert (card.data.base_model, card.data.base_model_relation) == (["org/A", "org/B"], "merge")
    assert (card.data.license, card.data.license_name) == (["mit", "other"], "our-terms")
    assert rows(card)[1:4] == [
        ["org/A", "mit, see LICENSE.txt, see NOTICE"],
        ["org/B", "Our Terms, see LICENSE-2.txt, see NOTICE"],
        ["./silent", "not stated"],
    ]
    assert files["LICENSE-2.txt"] == (models[1] / "LICENSE.txt").read_bytes()


def test_nothing_of_the_computer_is_published(release, tmp_path, monkeypatch):
    home = tmp_path / "home" / "ann"
    model = source(home / "private-value", license="mit", license_link="https://u:pw@a.org/l?k=pw")
    (home / "private-notes").mkdir()
    (home / "private-notes" / "values.json").write_text('{"a": 1}')
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MODEL", str(model))
    settings = {
        "a": {"$ref": "home/ann/private-notes/values.json#/a"},
        "b": {"$ref": "~/private-notes/values.json#/a"},
        "c": f"trained in {home}/private-notes/run with {TOKEN}",
        "d": "https://u:pw@a.org/x?signature=pw",
        "e": "/home/ann",
        "f": "file:///home/ann/private-notes/x",
    }
    for given in ("${MODEL}", source(tmp_path / "Users" / "ann")):
        text = release(given, [{"config": {"set": settings}}])["README.md"].decode()
        for secret in (str(tmp_path), "ann", "private", "pw", "Secret"):
            assert secret not in text


def test_only_what_loaders_read_is_published(release, tmp_path):
    model = source(tmp_path / "run", language=["en", "no"], pipeline_tag="text-generation")
    cached = in_hub_cache(tmp_path, "org/Base")
    config = {"model_type": "llama", "_name_or_path": str(cached)}
    config["text_config"] = {"_name_or_path": "/home/ann/private/older"}
    needed = ["tokenizer.json", "generation_config.json", "modeling_own.py", "speakers.pt"]
    needed += ["1_Pooling/config.json", "additional_chat_templates/tools.jinja"]
    private = [".env", "train.py", "train.log", "training_args.bin", "trainer_state.json"]
    private += ["ds_config.json", "wandb/debug.log", "checkpoint-5/config.json", ".git/config"]
    for name in needed + private:
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(json.dumps({"word": TOKEN if name in private else ""}))
    (model / "config.json").write_text(json.dumps(config))
    for steps in ([], FP8):
        files = release(model, steps)
        assert files.keys() == {"README.md", "config.json", "model.safetensors", *needed}
        assert not [name for name, data in files.items() if re.search(b"Secret|/ann|/tmp", data)]
    assert json.loads(files["config.json"])["_name_or_path"] == "org/Base"
    assert diagnostic_codes(tmp_path / "recipe.json").count("unpublished-files") == 1
    data = card_in(files).data
    assert (data.language, data.pipeline_tag) == (["en", "no"], "text-generation")
    assert "train.py" in release(model, [{"files": {"from": model, "keep": "train.py"}}])


def test_the_recipe_keeps_both_places_of_a_model_with_an_adapter(release, tmp_path):
    adapter = write_model(
        tmp_path / "private" / "style",
        {
            f"base_model.model.model.layers.0.mlp.up_proj.lora_{factor}.weight": random_bf16(
                0, *shape
            )
            for factor, shape in (("A", (2, 64)), ("B", (8, 2)))
        },
    )
    (adapter / "model.safetensors").rename(adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    models = [{"model": f"{source(tmp_path / 'private' / 'base')}+{adapter}"}]
    card = card_in(release({"merge_method": "passthrough", "models": models}))
    assert recipe_in(card)["from"]["models"] == [{"model": "./base+./style"}]


def test_names_stay_text(release, tmp_path):
    nasty = 'a|b `c` ```\n---\n<img src=x> [d](e) "f": #g \\ \x1b\u2028\u202e'
    keys = ("license", "license_name", "license_link", "base_model", "model_name")
    model = source(tmp_path / nasty, **dict.fromkeys(keys, nasty.replace("\n---\n", "\n")))
    (model / nasty).write_text("")
    steps = [{"config": {"set": {"note": nasty, "on": "no", "number": "1.10"}}}]
    steps.append({"files": {"keep": "re:(?s).*"}})
    card = card_in(release(model, steps))
    assert card.data.to_dict().keys() == {"license", "license_name", "tags"}
    assert (card.data.license, card.data.license_name) == ("other", "a-b-c-img-src-x-d-e-f-g")
    assert all(letter == "\n" or letter.isprintable() for letter in card.content)
    inline = {child.type for token in parsed(card) for child in token.children or []}
    assert inline == {"text", "code_inline"}
    assert [int(row[3]) for row in rows(card)[3:]].count(0) == 1
    assert recipe_in(card)["steps"] == steps


def test_the_recipe_makes_the_same_files_in_another_place(release, tmp_path):
    files = release(source(tmp_path / "deep" / "Tuned", license="mit"), FP8, shard_size="1GB")
    shutil.copytree(tmp_path / "deep" / "Tuned", tmp_path / "other" / "Tuned")
    recipe = tmp_path / "other" / "again.json"
    recipe.write_text(json.dumps(recipe_in(card_in(files))))
    assert exported(recipe) == files


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf---\r\nlicense: MIT\r\n---\r\n",
        b"\n---  \nlicense:\n- mit\n---",
        b"---\rlicense: mit\r---\rCaf\xe9",
        b"---\ntags: [a, {\nlicense: mit\ntitle: a: b\n---\n",
        b"---\nlicense: gpl\nlicense: mit\n---\nlicense: gpl\n---\n",
    ],
)
def test_a_licence_is_found_in_an_untidy_card(release, tmp_path, text):
    (source(tmp_path / "model") / "README.md").write_bytes(text)
    assert card_in(release("./model")).data.license == "mit"


@pytest.mark.parametrize(
    "text", [b"---\nlicense: mit\n", b"---\nlicense: [mit\n---\n", "---\n".encode("utf-16")]
)
def test_a_card_that_cannot_be_read_is_reported(release, tmp_path, text):
    (source(tmp_path / "model") / "README.md").write_bytes(text)
    assert card_in(release("./model")).data.license is None
    assert "README.md" in refusal("plan", tmp_path / "recipe.json", "--strict")
