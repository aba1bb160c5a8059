"""The files that go with a model: adapters in its folder, tokenizers, late configs, one file."""

import json

import numpy as np
import pytest
import sentencepiece
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    read_tensors,
    read_tree,
    refusal,
    write_model,
    write_recipe,
    write_shard,
)
from shards import listing, recipe_for

MODULES = [f"model.layers.{n}.mlp.up_proj" for n in range(2)]
CONFIG = {"model_type": "test", "num_hidden_layers": 2, "vocab_size": 4, "eos_token_id": 0}
REVERSED = ("--step", "layers: {order: [1, 0]}")
SETTINGS, ROLES, GENERATION = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)


def numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def write_base(folder, **config):
    tensors = {f"{each}.weight": numbers(n, 64, 64) for n, each in enumerate(MODULES)}
    return write_model(folder, tensors, config=CONFIG | config)


def write_adapter(folder, seed=7, **config):
    write_files(folder, {"adapter_config.json": {"r": 2, "lora_alpha": 4} | config})
    tensors = {
        f"base_model.model.{each}.lora_{side}.weight": numbers(seed + n, *shape)
        for n, each in enumerate(MODULES)
        for side, shape in [("A", (2, 64)), ("B", (64, 2))]
    }
    write_shard(folder / "adapter_model.safetensors", tensors)
    return folder


@pytest.fixture
def base(tmp_path):
    return write_base(tmp_path / "base")


@pytest.fixture
def export(tmp_path):
    def run(*words):
        out = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        graftfs("export", words[0], out, *words[1:])
        (out / "graftfs-manifest.json").unlink(missing_ok=True)
        return out

    return run


def is_refused(code, *words):
    return f"--allow {code}" in refusal("plan", *words) and code in diagnostic_codes(
        *words, "--allow", code
    )


@pytest.mark.parametrize(
    "flags", [REVERSED, ("--quantize", "fp8"), ("--quantize", "mlx-q8"), ("--strip", "*.0.*")]
)
def test_an_adapter_beside_the_weights_is_merged_once(tmp_path, base, export, flags):
    wanted = export(base, "--lora", write_adapter(tmp_path / "adapter"), *flags)
    write_adapter(base)
    for words in flags, ("--lora", base, *flags), (*flags, "--lora", base):
        assert read_tree(export(base, *words)) == read_tree(wanted)
    assert is_refused("unmerged-adapter", base, *flags, "--lora", f"{base}:0.5")


def test_a_cast_keeps_an_adapter_beside_the_weights(tmp_path, base, export):
    wanted = read_tree(export(base, "--cast", "f16"))
    adapter = read_tree(write_adapter(tmp_path / "adapter"))
    write_adapter(base)
    assert read_tree(export(base, "--cast", "f16")) == wanted | adapter
    dropped = export(base, "--step", "files: {drop: 'adapter*'}", "--cast", "f16")
    assert read_tree(dropped) == wanted


def test_an_adapter_that_cannot_be_merged_unasked_is_refused(tmp_path, base, export):
    quantized = export(base, "--quantize", "fp8")
    cure = ("--dequantize", "--lora")
    wanted = export(quantized, *cure, write_adapter(tmp_path / "adapter"), *REVERSED)
    write_adapter(quantized)
    assert is_refused("unmerged-adapter", quantized, *REVERSED)
    assert read_tree(export(quantized, *cure, quantized, *REVERSED)) == read_tree(wanted)


def test_another_adapter_may_be_meant_in_place_of_the_one_beside(base):
    last = write_adapter(write_adapter(base) / "checkpoint-9")
    assert is_refused("unmerged-adapter", base, "--lora", last)
    assert not graftfs("plan", base, "--lora", last, "--lora", base).stderr


@pytest.mark.parametrize("flags", [REVERSED, ("--quantize", "mlx-q8")])
def test_an_adapter_below_the_weights_is_refused_where_it_is_lost(base, export, flags):
    write_adapter(base / "checkpoint-5")
    graftfs("plan", base, *flags)
    tuned = write_adapter(base / "tuned")
    write_adapter(base / "reference", seed=3)
    assert is_refused("unmerged-adapter", base, *flags)
    assert f"`--lora {base / 'reference'}`" in refusal("plan", base, *flags)
    assert not (export(base, "--lora", tuned, *flags) / "tuned").exists()
    for words in (), ("--cast", "f16"), ("--quantize", "fp8"):
        assert read_tree(export(base, *words) / "tuned") == read_tree(tuned)


@pytest.mark.parametrize(
    "config",
    [
        {"lora_alpha": 0},
        {"alpha_pattern": {"up_proj": 0}},
        {"lora_alpha": 0, "alpha_pattern": {"0.mlp.up_proj": 4}},
    ],
)
def test_a_scale_of_zero_is_refused_unless_the_user_gives_it(tmp_path, base, config):
    adapter = write_adapter(tmp_path / "adapter", **config)
    assert is_refused("zero-scale", base, "--lora", adapter)
    assert not graftfs("plan", base, "--lora", f"{adapter}:0").stderr


def test_a_scale_of_zero_in_an_adapter_of_mlx_lm(tmp_path, base):
    config = {"lora_parameters": {"rank": 2, "scale": 0}}
    adapter = write_files(tmp_path / "adapter", {"adapter_config.json": config})
    factors = {f"{MODULES[0]}.lora_a": numbers(0, 64, 2), f"{MODULES[0]}.lora_b": numbers(1, 2, 64)}
    write_shard(adapter / "adapters.safetensors", factors)
    assert is_refused("zero-scale", base, "--lora", adapter)


@pytest.mark.parametrize("scheme", ["fp8", "mlx-q4", "gguf-q8_0"])
def test_an_adapter_is_not_quantized(tmp_path, scheme):
    adapter = write_adapter(tmp_path / "adapter")
    renamed = tmp_path / "style.safetensors"
    renamed.write_bytes((adapter / "adapter_model.safetensors").read_bytes())
    for source in adapter, renamed:
        assert "--allow adapter-factors" in refusal("plan", source, "--quantize", scheme)


def vocabulary(*tokens):
    return {"model": {"vocab": {text: id for id, text in enumerate(tokens)}}}


OWN = {
    "tokenizer.json": vocabulary("end", "a", "b"),
    "tokenizer.model": "pieces",
    "added_tokens.json": {"b": 2},
    "chat_template.jinja": "own",
    "tokenization_own.py": "code",
    SETTINGS: {"eos_token": "end"},
    ROLES: {"eos_token": "end"},
    GENERATION: {"eos_token_id": 0},
}
GROWN = {"tokenizer.json": vocabulary("end", "a", "b", "stop"), SETTINGS: {"eos_token": "stop"}}
# What the model has instead of OWN, what is given, and what else changes. None is a dropped file.
TOKENIZERS = {
    "whole": (
        {},
        GROWN,
        dict.fromkeys(["tokenizer.model", "added_tokens.json", ROLES])
        | {GENERATION: {"eos_token_id": [3, 0]}},
    ),
    "other ids": (
        {},
        {"tokenizer.json": vocabulary("a", "end", "b"), SETTINGS: {"eos_token": "end"}},
        dict.fromkeys(["tokenizer.model", "added_tokens.json", ROLES])
        | {GENERATION: {"eos_token_id": 1}},
    ),
    "settings alone": (
        {},
        {SETTINGS: {"eos_token": {"content": "a"}}},
        {ROLES: None, GENERATION: {"eos_token_id": [1, 0]}},
    ),
    "roles alone": (
        {},
        {ROLES: {"eos_token": "a"}},
        {SETTINGS: {"eos_token": "a"}, GENERATION: {"eos_token_id": [1, 0]}},
    ),
    "template alone": (
        {"chat_template.json": "{}"},
        {"chat_template.jinja": "new"},
        {"chat_template.json": None},
    ),
    "template in the settings": (
        {},
        {SETTINGS: {"eos_token": "end", "chat_template": "new"}},
        {"chat_template.jinja": None},
    ),
    "no template": (
        {"chat_template.jinja": None, SETTINGS: {"chat_template": "own"}, GENERATION: None},
        {SETTINGS: {"eos_token": "a"}},
        {
            SETTINGS: {"eos_token": "a", "chat_template": "own"},
            ROLES: None,
            "config.json": CONFIG | {"eos_token_id": [1, 0]},
        },
    ),
}


def present(files):
    return {name: content for name, content in files.items() if content is not None}


def other_files(folder):
    texts = {k: v.decode() for k, v in read_tree(folder).items() if "safetensors" not in k}
    return {k: json.loads(v) if k.endswith(".json") else v for k, v in texts.items()}


@pytest.mark.parametrize("step", ["lora", "files"])
@pytest.mark.parametrize("case", TOKENIZERS)
def test_a_tokenizer_is_replaced_as_a_set(tmp_path, base, export, case, step):
    own, given, changes = TOKENIZERS[case]
    write_files(base, present(OWN | own))
    adapter = write_files(write_adapter(tmp_path / "adapter"), given)
    out = export(recipe_for(base, {step: {"from": adapter}}))
    assert other_files(out) == present(other_files(base) | given | changes)


@pytest.mark.parametrize("is_same", [True, False])
def test_a_sentencepiece_model_replaces_only_other_tokens(tmp_path, base, export, is_same):
    given = write_files(tmp_path / "given", {"text": "a cab bad dab"})
    sentencepiece.SentencePieceTrainer.train(
        input=given / "text", model_prefix=given / "tokenizer", vocab_size=8, minloglevel=2
    )
    tokens = [line.split()[0] for line in (given / "tokenizer.vocab").read_text().splitlines()]
    write_files(base, {"tokenizer.json": vocabulary(*tokens[:: 1 if is_same else -1], "added")})
    out = export(recipe_for(base, {"files": {"from": given, "keep": "tokenizer.model"}}))
    assert (out / "tokenizer.json").exists() == is_same


def test_a_tokenizer_that_was_only_saved_again_stays(tmp_path, base, export):
    again = {
        "tokenizer.json": vocabulary("end", "a", "b") | {"version": 2},
        SETTINGS: {"eos_token": "end", "pad_token": "end", "chat_template": "own"},
    }
    adapter = write_files(write_adapter(tmp_path / "adapter"), again)
    assert other_files(export(write_files(base, OWN), "--lora", adapter)) == other_files(base)


@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("token-rows", GROWN | {"tokenizer.json": vocabulary("end", "a", "b", "c", "stop")}),
        ("end-token", {"tokenizer.model": "more", SETTINGS: {"eos_token": "stop"}}),
        ("lost-module", {"modules.json": [{"path": "2_Dense", "type": "models.Dense"}]}),
    ],
)
def test_files_of_an_adapter_that_cannot_work(tmp_path, base, code, files):
    adapter = write_files(write_adapter(tmp_path / "adapter"), files)
    assert is_refused(code, write_files(base, OWN), "--lora", adapter)


@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        ({"files": {"from": "./base"}}, "float16"),
        ({"config": {"set": {"$ref": "base/config.json"}}}, "float16"),
        ({"config": {"set": {"$ref": "base/config.json"}, "default": {"dtype": "x"}}}, "float32"),
    ],
)
def test_a_cast_reaches_a_later_config(tmp_path, export, step, dtype):
    file = write_base(tmp_path / "base", dtype="float32") / "model.safetensors"
    recipe = write_files(
        tmp_path, {"r.json": {"from": str(file), "steps": [{"cast": "f16"}, step]}}
    )
    assert read_config(export(recipe / "r.json"))["dtype"] == dtype


def test_dequantize_reaches_a_later_config(tmp_path, export):
    quantized = export(write_base(tmp_path / "base", dtype="float32"), "--quantize", "fp8")
    out = export(recipe_for(quantized, {"dequantize": "f16"}, {"files": {"from": quantized}}))
    assert read_config(out) == CONFIG | {"dtype": "float16"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"config.json": {"architecture": "resnet18"}}, 1),
        ({"config.json": {"model_type": "timm_wrapper", "pretrained_cfg": {}}}, 1),
        ({"open_clip_config.json": {}}, 1),
        ({"config.yaml": "depth: 2"}, 1),
        ({"config.json": {"model_type": "test"}}, 2),
        ({"config.json": {"_class_name": "UNet2DModel"}}, 2),
    ],
)
def test_a_model_of_another_library_stays_one_file(tmp_path, export, files, count):
    tensors = {"fc.weight": numbers(0, 2, 2), "bn.count": np.array([7])}
    out = export(write_files(write_model(tmp_path / "m", tensors), files), "--cast", "f16")
    assert len(list(out.glob("*.safetensors"))) == count
    assert {k: v[0] for k, v in read_tensors(out).items()} == {
        "fc.weight": "F16",
        "bn.count": "I64",
    }


@pytest.mark.parametrize("steps", [[], [{"cast": {"to": "f16", "tensors": "a"}}]])
def test_index_never_gives_one_file(tmp_path, export, steps):
    model = write_model(tmp_path / "m", {"a": numbers(0, 64)}, {"b": numbers(1, 64)})
    wanted = read_tensors(export(recipe_for(model, *steps)))
    out = export(recipe_for(model, *steps, index="never", shard_size="100"))
    assert listing(out) == ["model.safetensors"] and read_tensors(out) == wanted


USES = {
    "graft": lambda other: {
        "from": "a",
        "steps": [{"strip": "*.1.*"}, {"graft": {"from": other, "tensors": "*.1.*"}}],
    },
    "merge": lambda other: {
        "merge_method": "linear",
        "models": [{"model": other}, {"model": "a"}],
        "parameters": {"weight": 1},
    },
}


@pytest.mark.parametrize("use", USES)
def test_a_partner_has_its_adapter_merged(tmp_path, use):
    write_base(tmp_path / "a")
    tuned = write_adapter(write_base(tmp_path / "tuned"))
    graftfs("export", tuned, tmp_path / "merged", "--lora", tuned)
    for other in "tuned", "merged":
        recipe = write_recipe(tmp_path / "recipe.json", USES[use](other))
        graftfs("export", recipe, tmp_path / f"with-{other}")
    assert read_tensors(tmp_path / "with-tuned") == read_tensors(tmp_path / "with-merged")
