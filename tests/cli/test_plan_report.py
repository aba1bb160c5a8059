"""`plan`: its report, and its warnings about what would load but be wrong."""

import numpy as np
import pytest
from harness import graftfs, random_bf16, read_tree, refusal, report, write_model, write_recipe

EMBEDDING = "model.embed_tokens.weight"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "vocab_size": 96,
    "tie_word_embeddings": False,
}


def layers(numbers, prefix="model.layers", leaf="mlp.up_proj.weight"):
    return {f"{prefix}.{n}.{leaf}": random_bf16(n, 8, 64) for n in numbers}


def experts(numbers, in_layers=range(4)):
    name = "model.layers.{}.mlp.experts.{}.w1.weight"
    return {name.format(n, e): random_bf16(e, 8, 64) for n in in_layers for e in numbers}


def tables(embedding=EMBEDDING, rows=96, head=True):
    tensors = {embedding: random_bf16(1, rows, 64)}
    return tensors | ({"lm_head.weight": random_bf16(2, 96, 64)} if head else {})


LLAMA = layers(range(4)) | tables()


def test_byte_totals_are_those_of_an_export(tmp_path):
    kept = {"model.norm.weight": random_bf16(3, 64), "odd.proj.weight": random_bf16(4, 8, 40)}
    model = write_model(tmp_path / "m", LLAMA | kept, config=CONFIG)
    (model / "tokenizer.json").write_text("{}")
    (model / "pytorch_model.bin").write_text("old weights")
    plan = report("plan", model, "--quantize", "mlx-q4")
    graftfs("export", model, tmp_path / "out", "--quantize", "mlx-q4")
    files = read_tree(tmp_path / "out")

    [view] = plan["views"]
    assert {file["path"]: file["size"] for file in view["files"]} == {
        name: len(data) for name, data in files.items()
    }
    assert view["hidden"] == ["pytorch_model.bin"]
    [step] = view["steps"]
    assert (step["step"], step["added"], step["removed"], step["changed"]) == ("quantize", 0, 0, 6)
    assert "odd.proj.weight" in [left["tensor"] for left in step["left_alone"]]
    # Half a byte an element, and a BF16 scale and bias for each 64.
    computed = (4 * 8 + 2 * 96) * (32 + 4)
    in_place = sum(len(tensor[2]) for tensor in kept.values()) + len("{}")
    generated = sum(map(len, files.values())) - computed - in_place
    expected = {"in_place": in_place, "computed": computed, "generated": generated, "download": 0}
    assert plan["bytes"] == view["bytes"] == expected


def test_text_folds_what_was_left_alone(tmp_path):
    odd = {f"model.layers.{n}.mlp.down_proj.weight": random_bf16(n, 8, 40) for n in range(4)}
    model = write_model(tmp_path / "m", LLAMA | odd, config=CONFIG)
    text = graftfs("plan", model, "--quantize", "mlx-q4").stdout
    assert "4 tensors left alone" in text
    assert "model.layers.[0-3].mlp.down_proj.weight" in text
    assert "\x1b" not in text


def test_every_view_is_reported(tmp_path):
    model = write_model(tmp_path / "m", LLAMA, config=CONFIG)
    views = {"one": {"from": model}, "two": {"from": "view:one"}}
    plan = report("plan", write_recipe(tmp_path / "r.json", {"views": views}))
    assert [view["name"] for view in plan["views"]] == ["one", "two"]
    assert plan["bytes"]["in_place"] == 2 * sum(map(len, read_tree(model).values()))


WRONG = {
    "mtp declared": (LLAMA, CONFIG | {"mtp_num_hidden_layers": 1}, "no MTP tensors"),
    "mtp in text_config": (
        LLAMA,
        {"text_config": CONFIG | {"num_nextn_predict_layers": 1}},
        "num_nextn_predict_layers = 1",
    ),
    "too few layers": (layers(range(3)) | tables(), CONFIG, "= 4, but model.layers ends after 3"),
    "too many layers": (layers(range(5)) | tables(), CONFIG, "ends after 5 layers"),
    "only the tower has that many": (
        layers(range(3)) | layers(range(4), "model.visual.blocks") | tables(),
        CONFIG,
        "ends after 3 layers",
    ),
    "gpt-2 count": (layers(range(3), "transformer.h"), {"n_layer": 4}, "n_layer = 4"),
    "decoder count": (
        layers(range(4), "model.encoder.layers") | layers(range(4), "model.decoder.layers"),
        {"is_encoder_decoder": True, "encoder_layers": 4, "decoder_layers": 2},
        "decoder_layers = 2",
    ),
    "layer gap": (layers([0, 3]) | tables(), CONFIG, "layer 1-2 is missing"),
    "first layer": (layers([1, 2, 3]) | tables(), CONFIG, "layer 0 is missing"),
    "gap without a config": (layers([0, 4_000_000_000]), None, "layer 1-3999999999 is missing"),
    "expert gap": (
        LLAMA | experts([0, 1, 3]),
        CONFIG,
        "model.layers.[0-3].mlp.experts has a gap: expert 2",
    ),
    "expert count": (LLAMA | experts(range(3)), CONFIG | {"num_experts": 4}, "after 3 experts"),
    "vocabulary": (layers(range(4)) | tables(rows=100), CONFIG, f"{EMBEDDING} has 100 rows"),
    "untied without a head": (layers(range(4)) | tables(head=False), CONFIG, "no lm_head.weight"),
}


@pytest.mark.parametrize("case", WRONG)
def test_warns(tmp_path, case):
    tensors, config, words = WRONG[case]
    model = write_model(tmp_path / "m", tensors, config=config)
    [warning] = report("plan", model)["views"][0]["warnings"]
    assert words in warning
    assert words in refusal("export", model, tmp_path / "out", "--strict")
    assert not (tmp_path / "out").exists()


SOUND = {
    "llama": (LLAMA | experts(range(4)), CONFIG | {"num_experts": 4}),
    "vision and language": (
        layers(range(4), "model.language_model.layers")
        | layers(range(7), "model.visual.blocks")
        | layers([0], "mtp.layers")
        | tables("model.language_model.embed_tokens.weight"),
        {"vocab_size": 7, "text_config": CONFIG | {"mtp_num_hidden_layers": 1}},
    ),
    "mtp past the count": (layers(range(5)) | tables(), CONFIG | {"num_nextn_predict_layers": 1}),
    "only the mtp head": (layers([0], "mtp.layers"), CONFIG | {"mtp_num_hidden_layers": 1}),
    "gpt-2": (
        layers(range(2), "h") | tables("wte.weight", head=False),
        {"n_layer": 2, "vocab_size": 96},
    ),
    "encoder and decoder": (
        layers(range(4), "encoder.block") | layers(range(2), "decoder.block"),
        {"is_encoder_decoder": True, "num_layers": 4, "num_decoder_layers": 2},
    ),
    "backbone": (layers(range(4)) | tables(head=False), CONFIG | {"architectures": ["LlamaModel"]}),
    "head by another name": (
        layers(range(4)) | tables(head=False) | {"proj_out.weight": random_bf16(5, 96, 64)},
        CONFIG,
    ),
    "padded vocabulary": (
        layers(range(4)) | tables(rows=104),
        CONFIG | {"pad_vocab_size_multiple": 8},
    ),
    "adapter": (layers([1, 7], "base_model.model.model.layers", "mlp.lora_A.weight"), CONFIG),
    "convolutions": (layers([0, 2, 3], "codec.encoder.layers", "conv.weight"), None),
    "later layers without a config": (layers([30, 31]), None),
    "odd values": (LLAMA, {"num_hidden_layers": "4", "vocab_size": None, "text_config": [1]}),
}


@pytest.mark.parametrize("case", SOUND)
def test_keeps_quiet(tmp_path, case):
    tensors, config = SOUND[case]
    model = write_model(tmp_path / "m", tensors, config=config)
    assert report("plan", model, "--strict")["views"][0]["warnings"] == []


def test_a_stored_tied_head_is_a_note_until_it_must_differ(tmp_path):
    model = write_model(tmp_path / "m", LLAMA, config=CONFIG | {"tie_word_embeddings": True})
    [note] = report("plan", model, "--strict")["views"][0]["notes"]
    assert "lm_head.weight" in note

    donor = write_model(tmp_path / "donor", {"lm_head.weight": np.ones((96, 64), np.float32)})
    flags = "--strip", "lm_head.*", "--graft", f"lm_head.*={donor}"
    assert "is not a copy of" in refusal("plan", model, *flags, "--strict")
