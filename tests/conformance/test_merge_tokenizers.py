"""Merges of models whose vocabularies differ, and their chat templates."""

import json
import shutil

import merging
import pytest
import tiny_models
import torch
import transformers
from harness import graftfs, read_config, refusal
from merging import WORDS, assert_close, edit_json, with_graftfs, with_mergekit, write_config

TURNS = [
    {"role": "system", "content": "w3"},
    {"role": "user", "content": "w4"},
    {"role": "assistant", "content": "w5"},
    {"role": "user", "content": "w6"},
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Beside the usual family: finetunes with added tokens, and one with its tokens reversed."""
    root = merging.write_family(tmp_path_factory.mktemp("family"))
    for seed, (name, added) in enumerate(
        {"chat": ["<go>", "<end>"], "tool": ["<t>", "<go>"]}.items()
    ):
        model = tiny_models.load("llama", root / "base")
        model.resize_token_embeddings(98, mean_resizing=False)
        model.config.eos_token_id = model.generation_config.eos_token_id = 97
        text = "{{ 'the template of " + name + "' }}"
        merging.finetune(model, root / name, 10 + seed, added=added, template=text, eos=added[1])
    shutil.copytree(root / "chat", root / "chat-again")
    merging.finetune(
        tiny_models.load("llama", root / "base"), root / "turned", 20, words=WORDS[::-1]
    )
    return root


def linear(names, **more):
    models = [{"model": name, "parameters": {"weight": n + 1}} for n, name in enumerate(names)]
    return {"merge_method": "linear", "models": models, "parameters": {"weight": 1}} | more


CHOSEN = {
    "<go>": {"source": "tool", "force": True},
    "<end>": {"source": {"kind": "model_token", "model": "a", "token": "</s>"}},
    "w9": {"source": {"kind": "model_token", "model": "tool", "token_id": 5}, "force": True},
    "w10": {"source": {"kind": "zero"}, "force": True},
}
CASES = {
    "the base's": linear(["chat", "tool"], base_model="base", tokenizer_source="base"),
    "a finetune's": linear(["chat", "tool", "a"], base_model="base", tokenizer_source="chat"),
    "that of a model outside": linear(["a", "tool"], base_model="a", tokenizer={"source": "chat"}),
    "in another order": linear(["turned", "a"], base_model="a", tokenizer_source="turned"),
    "a base with more tokens": linear(["a", "tool"], base_model="chat", tokenizer_source="base"),
    "chosen rows": linear(
        ["chat", "tool", "a"], base_model="a", tokenizer={"source": "chat", "tokens": CHOSEN}
    ),
    "padded": linear(
        ["chat", "a"], base_model="a", tokenizer={"source": "chat", "pad_to_multiple_of": 16}
    ),
    "a union of equals": linear(["a", "b"], base_model="a", tokenizer_source="union"),
    "a union by default": linear(["a", "chat"], base_model="a", tokenizer={}),
    "a new token": linear(
        ["a", "chat"],
        base_model="a",
        tokenizer={"source": "a", "tokens": {"<end>": {"source": "chat"}}},
    ),
    "ties": linear(["chat", "tool"], base_model="base", tokenizer_source="tool")
    | {"merge_method": "ties", "parameters": {"density": 0.5}},
}


@pytest.mark.parametrize("case", CASES)
def test_rows_are_mapped_by_token_as_in_mergekit(root, tmp_path, case):
    assert_close(*merging.both(root, CASES[case], tmp_path), steps=4)
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(tmp_path / name) for name in ("ours", "theirs")
    )
    assert ours.get_vocab() == theirs.get_vocab() and ours.eos_token == theirs.eos_token
    assert ours.chat_template == theirs.chat_template


def test_generation_stops_at_the_chosen_tokenizers_end(root, tmp_path):
    ours = with_graftfs(root, CASES["a finetune's"], tmp_path / "ours")
    model = tiny_models.load("llama", ours)
    end = transformers.AutoTokenizer.from_pretrained(ours).eos_token_id
    assert model.generation_config.eos_token_id == model.config.eos_token_id == end == 97


def test_the_chosen_tokenizers_ids_come_even_if_the_base_names_none(root, tmp_path):
    bare = shutil.copytree(root / "base", tmp_path / "bare")
    config = {key: value for key, value in read_config(bare).items() if "token_id" not in key}
    (bare / "config.json").write_text(json.dumps(config))
    merge = linear(["chat"], base_model=str(bare), tokenizer_source="chat")
    assert read_config(with_graftfs(root, merge, tmp_path / "ours"))["eos_token_id"] == 97


def test_the_tokenizer_may_be_that_of_another_merge(root, tmp_path):
    inner = write_config(tmp_path, CASES["a finetune's"], "inner.yml")
    ours = with_graftfs(root, linear(["a", "b"], tokenizer_source=str(inner)), tmp_path / "ours")
    assert transformers.AutoTokenizer.from_pretrained(ours).eos_token == "<end>"
    assert tiny_models.load("llama", ours).lm_head.out_features == 98


def test_a_model_merged_with_itself_in_another_order_answers_as_before(root, tmp_path):
    model = tiny_models.load("llama", root / "a")
    wanted = tiny_models.logits(model)
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data = table.weight.data.flip(0)
    model.save_pretrained(root / "a-turned")
    merging.save_tokenizer(root / "a-turned", WORDS[::-1])
    ours = with_graftfs(root, linear(["a", "a-turned"], tokenizer_source="base"), tmp_path / "ours")
    torch.testing.assert_close(tiny_models.logits(tiny_models.load("llama", ours)), wanted)


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        (linear(["a", "chat"]), ["lm_head.weight", "[96, 128]", "[98, 128]", "tokenizer_source"]),
        (linear(["a", "turned"]), ["lm_head.weight", "other tokens at 96 ids", "tokenizer_source"]),
        (
            linear(["a"], tokenizer={"source": "base", "tokens": {"<new>": {"source": "a"}}}),
            ["a has no row", "<new>"],
        ),
        (linear(["a"], chat_template="chatlm"), ["did you mean 'chatml'"]),
    ],
)
def test_vocabularies_that_do_not_fit_are_refused(root, config, parts):
    message = refusal("plan", write_config(root, config))
    assert all(part in message for part in parts), message


def test_a_few_other_tokens_are_only_pointed_out(root):
    done = graftfs("plan", write_config(root, linear(["chat", "tool"])), "--strict")
    assert "other tokens at 2 ids, such as 96" in done.stderr


def prompts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [
        tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks)
        for turns, asks in [(TURNS, True), (TURNS[1:3], False), (TURNS[1:2], True)]
    ]


@pytest.mark.parametrize(
    "choice",
    ["auto", "alpaca", "chatml", "mistral", "llama3", "exaone", "{{ messages[0].content }}"],
)
def test_a_chat_template_gives_mergekits_prompts(root, tmp_path, choice):
    config = linear(["tool", "chat", "chat-again"], base_model="tool", chat_template=choice)
    edit_json(root / "tool" / "tokenizer_config.json", chat_template="{{ 'an old form' }}")
    ours = with_graftfs(root, config, tmp_path / "ours")
    found, wanted = prompts(ours), prompts(with_mergekit(root, config, tmp_path / "theirs"))
    if choice in ("llama3", "exaone", "alpaca"):
        # mergekit's add or lose line breaks between turns, unlike the formats that they stand for.
        found, wanted = (["".join(text.split()) for text in each] for each in (found, wanted))
    assert found == wanted
    template = read_config(ours, "tokenizer_config.json")["chat_template"]
    assert template == (ours / "chat_template.jinja").read_text()
