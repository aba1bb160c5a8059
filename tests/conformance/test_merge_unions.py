"""Merges and blends whose tokenizer or settings are not simply the base's."""

import json

import merging
import pytest
import tiny_models
import tokenizers
import torch
import transformers
from harness import graftfs, read_config, refusal
from merging import edit_json, with_graftfs, with_mergekit, write_config

LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("Ġ", "hell")]
TEXT = "well hello hell<eos><go>"
TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def byte_pairs(merges):
    words = LETTERS + [left + right for left, right in MERGES[:merges]]
    model = tokenizers.models.BPE({word: n for n, word in enumerate(words)}, MERGES[:merges])
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner


def unigrams(*more):
    pieces = [(text, -3.0) for text in ["<unk>", *"welho "]] + [(text, -4.0) for text in more]
    return tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))


def write(folder, inner, *added, rowless=0, eos="<eos>", **named):
    """A model with a row for each token but the last few, and weights that depend on its name."""
    inner.add_special_tokens(["<eos>", *added])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=eos, **named)
    fast.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(fast) - rowless, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=1, bos_token_id=None, eos_token_id=fast.eos_token_id,
    )  # fmt: skip
    torch.manual_seed(sum(folder.name.encode()))
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def merge(*names, source="union", **more):
    models = [{"model": name, "parameters": {"weight": n + 1}} for n, name in enumerate(names)]
    config = {"merge_method": "linear", "base_model": names[0], "models": models}
    return config | {"tokenizer": {"source": source} | more}


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def rows_by_token(folder):
    """Checks on the way that the ids and the rows are as many."""
    weights, ids = merging.weights_of(folder, "llama"), tokenizer_of(folder).get_vocab()
    rows = torch.cat([weights[name] for name in TABLES], dim=1)
    assert sorted(ids.values()) == list(range(len(rows)))
    return {token: rows[id] for token, id in ids.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write(root / "base", byte_pairs(1))
    write(root / "longer", byte_pairs(4), "<go>")
    write(root / "chat", byte_pairs(1), "<end>", "<go>", "<unused>", rowless=1, eos="<end>")
    write(root / "short", byte_pairs(1), "<go>", "<end>", rowless=2)
    write(root / "unigram", unigrams())
    write(root / "more-unigrams", unigrams("hell", "ll"), "<go>")
    return root


@pytest.mark.parametrize(
    "config",
    [
        merge("base", "chat", "longer"),
        merge("short", "chat"),
        merge("short", "base", source="base"),
    ],
)
def test_each_token_has_the_row_that_mergekit_gives_it(root, tmp_path, config):
    ours = rows_by_token(with_graftfs(root, config, tmp_path / "ours"))
    theirs = rows_by_token(with_mergekit(root, config, tmp_path / "theirs"))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (("base", "longer"), "TokenizersBackend"),
        (("base", "longer"), "GPT2Tokenizer"),
        (("unigram", "more-unigrams"), "TokenizersBackend"),
    ],
)
def test_a_union_cuts_text_as_the_extended_tokenizer_does(root, tmp_path, names, kind):
    out = with_graftfs(root, merge(*names), tmp_path / "ours")
    # A class of its own builds the tokenizer anew, from the vocabulary and the merges.
    edit_json(out / "tokenizer_config.json", tokenizer_class=kind, unk_token=None, bos_token=None)
    ours, base, longer = (tokenizer_of(each) for each in (out, root / names[0], root / names[1]))
    assert ours.tokenize(TEXT) == longer.tokenize(TEXT) != base.tokenize(TEXT)
    assert base.get_vocab().items() < ours.get_vocab().items()
    stated = json.loads((out / "tokenizer.json").read_text())["added_tokens"]
    assert all(ours.get_vocab()[each["content"]] == each["id"] for each in stated)
    assert ours.decode(ours.encode("<go>"), skip_special_tokens=True) == ""
    rows_by_token(out)


def test_a_union_stops_at_the_end_token_of_each_model(root, tmp_path):
    out = with_graftfs(root, merge("base", "longer", "chat"), tmp_path / "ours")
    ends = tiny_models.load("llama", out).generation_config.eos_token_id
    assert tokenizer_of(out).convert_ids_to_tokens(ends) == ["<eos>", "<end>"]


def test_a_token_that_the_slice_lacks_has_its_own_models_row(root, tmp_path):
    slices = [{"sources": [{"model": name, "layer_range": [0, 1]}]} for name in ("base", "chat")]
    config = {"merge_method": "passthrough", "slices": slices, "tokenizer_source": "union"}
    ours = rows_by_token(with_graftfs(root, config, tmp_path / "ours"))
    chat = merging.weights_of(root / "chat", "llama")
    id = tokenizer_of(root / "chat").convert_tokens_to_ids("<go>")
    assert ours["<go>"].equal(torch.cat([chat[name][id] for name in TABLES]))


def test_tokenizers_of_different_kinds_have_no_union(root):
    file = write_config(root, merge("base", "more-unigrams"))
    assert "--allow tokenizer-structure" in refusal("plan", file)


def test_a_token_that_the_settings_name_is_not_dropped(root, tmp_path):
    named = {"pad_token": "<pad>", "extra_special_tokens": ["<x>"]}
    padded = write(tmp_path / "padded", byte_pairs(1), "<pad>", "<x>", rowless=2, **named)
    out = with_graftfs(root, merge(str(padded), "base", source="base"), tmp_path / "ours")
    assert rows_by_token(out).keys() - rows_by_token(root / "base").keys() == {"<pad>"}

    endless = write(tmp_path / "endless", byte_pairs(1), "<end>", rowless=1, eos="<end>")
    assert "--allow token-rows" in refusal("plan", write_config(root, merge(str(endless), "base")))
    graftfs("plan", write_config(root, merge(str(endless), "chat")), "--strict")


def test_other_ids_of_the_config_follow_their_tokens(root, tmp_path):
    base = write(tmp_path / "base", byte_pairs(1), "<go>")
    edit_json(base / "config.json", image_token_id=tokenizer_of(base).get_vocab()["<go>"])
    out = with_graftfs(root, merge(str(base), "longer", source="longer"), tmp_path / "ours")
    assert read_config(out)["image_token_id"] == tokenizer_of(out).get_vocab()["<go>"]


def test_a_blend_that_takes_all_of_a_partner_answers_as_it_does(tmp_path):
    own, partner = tmp_path / "own", tmp_path / "partner"
    tiny_models.make("llama", own, torch.float32, tie_word_embeddings=False)
    rope = {"rope_type": "default", "rope_theta": 20.0}
    changes = {"rope_parameters": rope, "rms_norm_eps": 0.1, "tie_word_embeddings": True}
    tiny_models.make("llama", partner, torch.float32, eos_token_id=7, **changes)
    step = f"blend: {{with: {{{partner}: 1}}}}"
    assert not graftfs("export", own, tmp_path / "out", "--step", step, "--umask", "022").stderr
    ours, wanted = (tiny_models.load("llama", each) for each in (tmp_path / "out", partner))
    torch.testing.assert_close(tiny_models.logits(ours), tiny_models.logits(wanted))
    assert ours.generation_config.eos_token_id == 7
