"""The tokenizer in a GGUF view must give the ids that the model's own gives."""

import json
import re
import shutil
import subprocess

import llama_cpp
import pytest
import tokenizers
import transformers
from drawn_tokenizers import ORDINARY, PRE_TOKENIZERS, llama_ids, train_pieces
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
from harness import TIMEOUT, diagnostic_codes, read_config, refusal, report, write_recipe
from tokenizers import processors

TEXT = f"<|im_start|>user\n{PROSE}<|im_end|>\n<think>I'm HelloWorld.\r\n\ta/b 100200<|fim|>"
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


def notes_on(source):
    [view] = report("plan", source, *Q8)["views"]
    assert view["warnings"] == []
    return view["steps"][0]["notes"]


def assert_refused(code, source):
    assert f"--allow {code}" in refusal("plan", source, *Q8)
    assert code in diagnostic_codes(source, *Q8, "--allow", code)


def configure(source, name="tokenizer_config.json", **settings):
    given = read_config(source, name) if (source / name).exists() else {}
    (source / name).write_text(json.dumps(given | settings))


def edit_tokenizer(source, change):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(source / "tokenizer.json"))
    return tokenizer


def assert_same_ids(source, text, expected=None):
    expected = expected or transformers.AutoTokenizer.from_pretrained(source).encode(text)
    assert llama_ids(exported(source, source.with_suffix(".gguf"), *Q8), text) == expected


@pytest.mark.parametrize("pre", [*PRE_TOKENIZERS, "seed-coder"])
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
    before = notes_on(source)
    edit_config(source, adding("<|im_sep|>", lstrip=True, rstrip=True), "tokenizer.json")
    assert len(notes_on(source)) == len(before) + 1


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file["pre_tokenizer"]["pretokenizers"][0]["pattern"].update(Regex=r"\w+|\W"),
        lambda file: file["pre_tokenizer"]["pretokenizers"].pop(),
        lambda file: file["model"].update(ignore_merges=True),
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


def test_what_llama_cpp_will_do_beside_special_tokens_is_noted(with_tokenizer):
    pieces, bytewise = with_tokenizer("Llama"), with_tokenizer("llama-bpe")
    assert notes_on(pieces) == notes_on(bytewise) == []
    configure(pieces, legacy=False)
    late = {"id": 900, "content": "<late>", "rstrip": True}
    edit_config(bytewise, lambda file: file["added_tokens"].append(late), "tokenizer.json")
    assert len(notes_on(pieces)) == len(notes_on(bytewise)) == 1


def adding(*texts, **flags):
    def change(file):
        for id, text in enumerate(texts, 790):
            file["added_tokens"].append({"id": id, "content": text, **flags})

    return change


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("qwen2", lambda file: file.update(normalizer={"type": "Lowercase"})),
        ("gpt-2", lambda file: file["pre_tokenizer"]["pretokenizers"][0].pop("add_prefix_space")),
        ("qwen2", lambda file: file["model"].update(dropout=0.1)),
        ("qwen2", lambda file: file["model"]["vocab"].pop("#")),
        ("qwen2", lambda file: file.update(post_processor={"type": "Novel"})),
        ("qwen2", adding("<tool>", rstrip=True)),
        ("qwen2", adding("tool", single_word=True)),
        ("qwen2", adding("xy", "yzz")),
        (
            "qwen2",
            lambda file: [
                adding("qxqz")(file),
                file["added_tokens"].append({"id": 795, "content": "xq", "normalized": False}),
            ],
        ),
        ("qwen2", adding("<think>")),
        ("Llama", lambda file: file.update(normalizer={"type": "NFKC"})),
        ("Llama", lambda file: file.update(pre_tokenizer={"type": "Whitespace"})),
        ("Llama", lambda file: file["model"].update(byte_fallback=False)),
        ("Llama", lambda file: file["model"]["merges"].remove(["h", "e"])),
        ("Llama", adding("graftfs", normalized=True)),
    ],
)
def test_a_structure_that_llama_cpp_lacks_is_refused(kind, change, with_tokenizer):
    source = with_tokenizer(kind)
    if kind == "Llama":
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
        (source / "tokenizer.model").unlink()
    edit_config(source, change, "tokenizer.json")
    assert_refused("tokenizer-structure", source)


UNIGRAM = {"model_type": "unigram", "byte_fallback": False}
NFKC = {"normalization_rule_name": "nmt_nfkc"}


@pytest.mark.parametrize(
    ("options", "is_right"),
    [
        (NFKC, False),
        ({"remove_extra_whitespaces": True}, False),
        ({"byte_fallback": False}, False),
        ({"model_type": "unigram"}, False),
        ({"treat_whitespace_as_suffix": True}, False),
        ({"user_defined_symbols": ["ther"]}, False),
        ({"user_defined_symbols": ["ther"], "add_dummy_prefix": False}, True),
        ({"user_defined_symbols": [","]}, True),
        (UNIGRAM | NFKC | {"remove_extra_whitespaces": True}, True),
    ],
)
def test_a_sentencepiece_model_is_reproduced_or_refused(options, is_right, with_tokenizer):
    source = with_tokenizer("Llama")
    processor = train_pieces(source, **options)
    (source / "tokenizer_config.json").write_text("{}")
    if is_right:
        assert_same_ids(source, ORDINARY[1], processor.encode(ORDINARY[1]))
    else:
        assert_refused("tokenizer-structure", source)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"user_defined_symbols": [","]}),
        ("mistral", {"user_defined_symbols": [",", "<sep>"]}),
        ("mistral", UNIGRAM | NFKC | {"remove_extra_whitespaces": True}),
    ],
)
def test_what_transformers_saves_of_it_gives_the_same_ids(family, options, with_tokenizer):
    source = with_tokenizer("Llama")
    processor = train_pieces(source, **options)
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    configure(source, "config.json", model_type=family)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
    (source / "tokenizer.model").unlink()
    assert_same_ids(source, ORDINARY[1], processor.encode(ORDINARY[1]))


def test_another_family_may_strip_as_phi_3_does(with_tokenizer):
    assert_same_ids(with_tokenizer("Phi"), "<|im_start|>\n  user<|im_end|>\n")


@pytest.mark.parametrize(
    "processor",
    [
        processors.ByteLevel(),
        processors.TemplateProcessing("$A end", special_tokens=[("end", 700)]),
        processors.Sequence(
            [
                processors.ByteLevel(),
                processors.TemplateProcessing("start $A", special_tokens=[("start", 701)]),
            ]
        ),
        processors.RobertaProcessing(("<|endoftext|>", 700), ("<|im_start|>", 701)),
    ],
)
def test_the_post_processor_overrules_stale_flags(processor, with_tokenizer):
    source = with_tokenizer("qwen2")
    edit_tokenizer(source, lambda tokenizer: setattr(tokenizer, "post_processor", processor))
    configure(source, add_bos_token=isinstance(processor, processors.ByteLevel), add_eos_token=True)
    assert_same_ids(source, PROSE)
    assert 702 in end_ids(source.with_suffix(".gguf"))


def test_a_template_cannot_name_another_end_than_the_one_that_is_added(with_tokenizer):
    source = with_tokenizer("qwen2")
    processor = processors.TemplateProcessing("$A end", special_tokens=[("end", 700)])
    edit_tokenizer(source, lambda tokenizer: setattr(tokenizer, "post_processor", processor))
    (source / "chat_template.jinja").write_text("{{ eos_token }}")
    assert_refused("tokenizer-structure", source)


def end_ids(model):
    """The tokens at which llama.cpp says that it stops."""
    command = [llama_cpp.program("llama-tokenize"), "-m", model, "-p", "a"]
    log = subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=True).stderr
    return {int(id) for id in re.findall(rb"EOG token += (\d+)", log)}


@pytest.mark.parametrize(
    ("generation", "config", "ends"),
    [
        ([703, 702, 704], {"eos_token_id": 5}, {703, 704}),
        (703, {}, {703}),
        (None, {"eos_token_id": [703, 704, 9000]}, {703, 704}),
        (None, {"text_config": {"eos_token_id": 704}}, {704}),
    ],
)
def test_llama_cpp_stops_at_every_end_token(generation, config, ends, with_tokenizer):
    source = with_tokenizer("qwen2")
    configure(source, "config.json", **config)
    configure(source, "generation_config.json", eos_token_id=generation)
    # It knows <|endoftext|> by its text, and <|im_end|> is the tokenizer's own.
    assert end_ids(exported(source, source.with_suffix(".gguf"), *Q8)) == ends | {700, 702}


def test_a_model_without_an_end_token_does_not_stop_at_a_comma(with_tokenizer):
    source = with_tokenizer("qwen2")
    configure(source, eos_token=None)
    assert end_ids(exported(source, source.with_suffix(".gguf"), *Q8)) == {700, 702}


def test_end_tokens_that_llama_cpp_knows_need_no_key(with_tokenizer):
    known = """</s> <eos> [EOS] <|end_of_text|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <EOT>
        _<EOT> [EOT] <|return|> <|call|> <|calls|> <|flush|> <end_of_utterance>
        <｜end▁of▁sentence｜>""".split()  # noqa: SIM905
    source = with_tokenizer("qwen2")
    tokenizer = edit_tokenizer(source, lambda each: each.add_special_tokens([*known, "<|end|>"]))
    ends = [703, 704, *map(tokenizer.token_to_id, known)]
    configure(source, "generation_config.json", eos_token_id=ends)
    assert end_ids(exported(source, source.with_suffix(".gguf"), *Q8)) == {700, 702, *ends}
    for more in ([*ends, 701, 5], [tokenizer.token_to_id("<|end|>")]):
        configure(source, "generation_config.json", eos_token_id=more)
        assert_refused("end-token", source)
    configure(source, "generation_config.json", eos_token_id=702, stop_strings=["User:"])
    assert_refused("end-token", source)


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}])
def test_special_tokens_map_counts_as_in_transformers(config, with_tokenizer):
    source = with_tokenizer("qwen2")
    configure(source, **config)
    configure(source, "special_tokens_map.json", eos_token={"content": "<|fim|>"})
    expected = transformers.AutoTokenizer.from_pretrained(source).eos_token_id
    assert keys_of(source, *Q8)["tokenizer.ggml.eos_token_id"] == expected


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
    assert transformers.AutoTokenizer.from_pretrained(source).chat_template["tool-use"] == "tools"
    assert templates()["chat_templates"] == ["tool_use"] and templates()["chat_template"] == CHAT

    shutil.rmtree(source / "additional_chat_templates")
    (source / "chat_template.jinja").unlink()
    assert templates() == {
        "chat_template": "own",
        "chat_template.rag": "documents",
        "chat_templates": ["rag"],
    }

    edit_config(source, lambda config: config.pop("chat_template"), "tokenizer_config.json")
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
