"""The tokenizer in a GGUF view must give the ids that the model's own gives."""

import json
import shutil

import llama_cpp
import pytest
import tokenizers
import transformers
from gguf_models import (
    CHAT,
    CORPUS,
    MARKS,
    PROSE,
    edit_config,
    exported,
    write_family,
    write_tokenizer,
)
from harness import graftfs, read_config, refusal, report, write_recipe

TEXT = f"<|im_start|>user\n{PROSE}<|im_end|>\n<think>I'm HelloWorld.\r\n\ta/b 100200<|fim|>"
PRE_TOKENIZERS = [
    "gpt-2",
    "smollm",
    "llama-bpe",
    "dbrx",
    "qwen2",
    "qwen35",
    "gpt-4o",
    "tekken",
    "deepseek-v3",
]
Q8 = ["--quantize", "gguf-q8_0"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("tiny"), "mistral")


@pytest.fixture
def with_tokenizer(weights, tmp_path):
    def make(kind):
        folder = shutil.copytree(
            weights, tmp_path / kind, ignore=shutil.ignore_patterns("tok*", "chat*")
        )
        write_tokenizer(folder, kind)
        return folder

    return make


def keys_of(*target):
    return report("ls", *target)["views"][0]["metadata"]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_pre_follows_from_the_structure(pre, with_tokenizer, tmp_path):
    source = with_tokenizer(pre)
    model = exported(source, tmp_path / "model.gguf", *Q8)
    assert keys_of(model)["tokenizer.ggml.pre"] == pre
    # llama.cpp's own patterns for these two do not take marks for letters.
    text = TEXT if pre in ("gpt-4o", "tekken") else TEXT + MARKS
    assert (
        llama_cpp.token_ids(model, text)
        == tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids
    )


@pytest.mark.parametrize("kind", ["Llama", "Gemma"])
def test_sentencepiece_as_transformers_5_saves_it(kind, with_tokenizer, tmp_path):
    source = with_tokenizer(kind)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    (source / "tokenizer.model").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text = TEXT + "\n" + "\n".join(CORPUS)
    assert llama_cpp.token_ids(
        exported(source, tmp_path / "model.gguf", *Q8), text
    ) == tokenizer.encode(text)


def test_phi_3_drops_spaces_after_special_tokens_only_if_its_tokenizer_does(tmp_path):
    source = write_family(tmp_path / "phi", "phi-3")
    text = "<|im_start|>\n  user<|im_end|>\n"
    ids = llama_cpp.token_ids(exported(source, tmp_path / "spm.gguf", *Q8), text)
    assert ids == transformers.AutoTokenizer.from_pretrained(source).encode(text)
    # As Phi-4 has it.
    (source / "tokenizer.model").unlink()
    write_tokenizer(source, "dbrx")
    ids = llama_cpp.token_ids(exported(source, tmp_path / "bpe.gguf", *Q8), text)
    assert ids == tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(text).ids


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+|\W"),
        lambda file: file["pre_tokenizer"]["pretokenizers"][1].update(add_prefix_space=True),
        lambda file: file["model"].update(ignore_merges=True),
        lambda file: file.update(normalizer={"type": "Lowercase"}),
    ],
)
def test_a_stranger_is_refused_unless_the_recipe_names_it(change, with_tokenizer, tmp_path):
    source = with_tokenizer("qwen2")
    edit_config(source, change, "tokenizer.json")
    assert "pre: NAME" in refusal("plan", source, *Q8)
    assert (
        keys_of(source, "--step", "quantize: {scheme: gguf-q8_0, pre: olmo}")["tokenizer.ggml.pre"]
        == "olmo"
    )
    recipe = {
        "from": source,
        "output": {"container": "gguf", "metadata": {"tokenizer.ggml.pre": "mpt"}},
    }
    assert keys_of(write_recipe(tmp_path / "recipe.json", recipe))["tokenizer.ggml.pre"] == "mpt"


def rename_token(folder, old, new):
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace(f'"{old}"', f'"{new}"'))


def test_tokenizer_json_overrules_the_older_files(with_tokenizer, tmp_path):
    source = with_tokenizer("Llama")
    stale = read_config(source, "tokenizer_config.json")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    (source / "tokenizer_config.json").write_text(json.dumps(stale))
    rename_token(source, "</s>", "<|end_turn|>")
    rename_token(source, "<|endoftext|>", "<|tool|>")
    own = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    text = "a<|tool|><|end_turn|>"
    ids = llama_cpp.token_ids(exported(source, tmp_path / "renamed.gguf", *Q8), text)
    assert ids == own.encode(text).ids and ids[-2:] == [700, 2]

    def extend(file):
        file["model"]["vocab"] |= {each["content"]: each["id"] for each in file["added_tokens"]}
        file["model"]["vocab"]["77"] = 703
        file["model"]["merges"].append(["7", "7"])

    edit_config(source, extend, "tokenizer.json")
    assert llama_cpp.token_ids(exported(source, tmp_path / "extended.gguf", *Q8), "77")[-1] == 703


def test_qwen2s_slow_files_give_the_same_keys(with_tokenizer):
    source = with_tokenizer("qwen2")
    expected, whole = keys_of(source, *Q8), read_config(source, "tokenizer.json")
    (source / "tokenizer.json").unlink()
    (source / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    lines = ["#version: 0.2", *map(" ".join, whole["model"]["merges"]), ""]
    (source / "merges.txt").write_text("\n".join(lines), newline="\r\n")
    added = {"added_tokens_decoder": {each["id"]: each for each in whole["added_tokens"]}}
    edit_config(source, lambda config: config.update(added), "tokenizer_config.json")
    assert "pre: NAME" in refusal("plan", source, *Q8)
    edit_config(
        source,
        lambda config: config.update(tokenizer_class="Qwen2Tokenizer"),
        "tokenizer_config.json",
    )
    assert keys_of(source, *Q8) == expected


def test_what_llama_cpp_will_do_otherwise_is_said(with_tokenizer):
    def said(source):
        [view] = report("plan", source, *Q8)["views"]
        return "\n".join(view["steps"][0]["notes"] + view["warnings"])

    pieces, bytewise = with_tokenizer("Llama"), with_tokenizer("llama-bpe")
    assert said(pieces) == said(bytewise) == ""
    edit_config(pieces, lambda config: config.update(legacy=False), "tokenizer_config.json")
    assert "a space after each special token" in said(pieces)
    late = {"id": 900, "content": "<late>", "rstrip": True}
    edit_config(bytewise, lambda file: file["added_tokens"].append(late), "tokenizer.json")
    edit_config(
        bytewise, lambda config: config.update(add_bos_token=False), "tokenizer_config.json"
    )
    for words in ("such as '<late>'", "keeps the spaces", "add_bos_token is false"):
        assert words in said(bytewise)


def test_merges_may_be_texts_or_pairs(with_tokenizer):
    source = with_tokenizer("qwen2")
    before = keys_of(source, *Q8)
    edit_config(
        source,
        lambda file: file["model"].update(
            merges=[" ".join(pair) for pair in file["model"]["merges"]]
        ),
        "tokenizer.json",
    )
    assert keys_of(source, *Q8) == before


def test_chat_templates_come_from_each_place_that_holds_them(with_tokenizer):
    def templates():
        return {
            key.removeprefix("tokenizer."): value
            for key, value in keys_of(source, *Q8).items()
            if "chat_template" in key
        }

    source = with_tokenizer("qwen2")
    (source / "chat_template.jinja").write_text(CHAT, "utf-8-sig", newline="\r\n")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool-use.jinja").write_text("tools")
    assert templates() == {
        "chat_template": CHAT,
        "chat_template.tool_use": "tools",
        "chat_templates": ["tool_use"],
    }

    named = [{"name": "default", "template": "own"}, {"name": "rag", "template": "documents"}]
    edit_config(source, lambda config: config.update(chat_template=named), "tokenizer_config.json")
    assert templates() == {
        "chat_template": "own",
        "chat_template.rag": "documents",
        "chat_templates": ["rag"],
    }
    assert "the other one in chat_template.jinja" in graftfs("plan", source, *Q8).stderr

    edit_config(source, lambda config: config.pop("chat_template"), "tokenizer_config.json")
    shutil.rmtree(source / "additional_chat_templates")
    (source / "chat_template.jinja").unlink()
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "processor's"}))
    assert templates() == {"chat_template": "processor's"}


@pytest.mark.parametrize(
    ("kind", "file", "content", "cause"),
    [
        (
            "qwen2",
            "tokenizer.json",
            b'{"model": {"vocab": {"a": 0',
            "tokenizer.json: invalid JSON",
        ),
        ("qwen2", "tokenizer.json", b'{"model": {"type": "WordPiece"}}', "neither byte-level BPE"),
        (
            "qwen2",
            "tokenizer.json",
            b'{"model": {"merges": [[1, 2]]}}',
            "not as transformers writes it",
        ),
        ("qwen2", "tokenizer.json", b'{"model": {"vocab": {"a": null}}}', "not a whole number"),
        ("qwen2", "tokenizer.json", b"[" * 1000, "nested over 100 deep"),
        ("qwen2", "tokenizer_config.json", b"[]", "not as transformers writes it"),
        ("qwen2", "chat_template.jinja", "é".encode("utf-16"), "chat_template.jinja: not UTF-8"),
        (
            "Llama",
            "tokenizer.model",
            b"\x0a\x05other",
            "tokenizer.model: not a SentencePiece model",
        ),
        (
            "Llama",
            "tokenizer.model",
            b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer",
        ),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(kind, file, content, cause, with_tokenizer):
    source = with_tokenizer(kind)
    (source / file).write_bytes(content)
    assert cause in refusal("plan", source, *Q8)
