"""An adapter merged into a GGUF gives what converting the merged model gives."""

import functools
import itertools
import json
import shutil

import llama_cpp
import mlx.core as mx
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_models import EACH_FAMILY, FAMILIES, auto_class, edit_config, exported, shared_family
from harness import diagnostic_codes, graftfs, read_config, refusal, write_recipe
from quantized import differing

BF16, Q8_0 = ["--quantize", "gguf-bf16"], ["--quantize", "gguf-q8_0"]
SAME = ["--quantize", "same"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = {"target_modules": [*ATTENTION, "gate_proj", "up_proj", "down_proj"]}
STACKS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
RECURRENT = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj", "q_proj"]
TEXT = {"target_modules": r".*(language|text)_model.*_proj"}
ADAPTERS = {
    "llama-2": LINEAR | {"lora_bias": True},
    "llama-3": {"target_modules": [*ATTENTION, "embed_tokens"]},
    "mistral": LINEAR | {"use_dora": True},
    "mixtral": STACKS | {"target_modules": ATTENTION},
    "qwen2": LINEAR | {"trainable_token_indices": [3, 701]},
    "qwen3": LINEAR | {"modules_to_save": ["lm_head"]},
    "qwen3-moe": STACKS | {"target_modules": ATTENTION},
    "qwen3.5": {"target_modules": RECURRENT, "modules_to_save": ["input_layernorm"]},
    "qwen3.5-moe": STACKS | {"target_modules": [*RECURRENT, "shared_expert_gate"]},
    "gemma-3": LINEAR | {"modules_to_save": ["q_norm", "input_layernorm"]},
    "phi-3": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "deepseek-v3": STACKS | {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]},
    "gpt-oss": STACKS | {"target_modules": ATTENTION},
    "smolvlm": TEXT,
    "qwen3-vl": LINEAR,
    "qwen3-vl-moe": STACKS | {"target_modules": ATTENTION},
    "qwen2-moe": STACKS | {"target_modules": [*ATTENTION, "shared_expert_gate"]},
    "qwen3-next": STACKS | {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]},
    "gemma-2": LINEAR | {"modules_to_save": ["input_layernorm"]},
    "gemma-4": LINEAR,
    "gemma-4-moe": LINEAR | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    "gemma-4-e": {"target_modules": r".*language_model.*(_proj|_projection|input_gate)"},
    "glm-4": {"target_modules": [*ATTENTION, "gate_up_proj"]},
    "glm-4-moe": STACKS | {"target_modules": ATTENTION},
    "mistral-3": TEXT,
    "ministral-3": TEXT,
    "smollm-3": LINEAR,
    "granite": LINEAR,
    "granite-moe": {
        "target_modules": ATTENTION,
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    },
    "olmo-2": LINEAR,
    "olmo-3": LINEAR,
    "lfm-2": {"target_modules": ["in_proj", "out_proj", "q_proj", "w1", "w2", "w3"]},
    "minimax-m2": STACKS | {"target_modules": ATTENTION},
    "seed-oss": LINEAR,
    "ernie-4.5": LINEAR,
    "ernie-4.5-moe": STACKS | {"target_modules": ATTENTION},
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.partial(shared_family, tmp_path_factory.getbasetemp())


@pytest.fixture
def place(tmp_path):
    numbers = itertools.count()
    return lambda ending="": tmp_path / f"{next(numbers)}{ending}"


def train(base, out, settings, prepare=lambda model: None):
    model = auto_class(read_config(base)["model_type"]).from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    prepare(model)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings))
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.requires_grad:
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(out)
    return model


def values(path):
    reader = llama_cpp.gguf.GGUFReader(path)
    decode = llama_cpp.gguf.dequantize
    return {each.name: decode(each.data, each.tensor_type) for each in reader.tensors}


def assert_merged_like(ours, theirs, source, tolerance):
    """Untouched tensors keep their values, and others are near in proportion to their change."""
    ours, theirs, source = values(ours), values(theirs), values(source)
    source.setdefault("output.weight", source["token_embd.weight"])
    # transformers saves no MTP head.
    assert theirs.keys() <= ours.keys() <= source.keys()
    changes = {name: np.linalg.norm(each - source[name]) for name, each in theirs.items()}
    assert any(changes.values())
    for name, change in changes.items():
        assert np.linalg.norm(ours[name] - theirs[name]) <= tolerance * change, name


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_it_equals_the_conversion_of_what_peft_merges(family, made, place):
    base, adapter, merged = made(family), place(), place()
    model = train(base, adapter, ADAPTERS[family])
    if family == "llama-3":
        # PEFT would merge into the head too, which the adapter leaves alone as it runs.
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight.clone())
    model = model.merge_and_unload()
    shutil.copytree(base, merged, ignore=shutil.ignore_patterns("*.safetensors"))
    model.config.tie_word_embeddings &= family not in ("llama-3", "qwen3")
    model.to(torch.bfloat16).save_pretrained(merged)

    source = exported(base, place(".gguf"), *BF16)
    ours = exported(source, place(".gguf"), "--lora", adapter)
    assert_merged_like(ours, exported(merged, place(".gguf"), *BF16), source, 0.03)


@pytest.mark.parametrize(
    "family", ["qwen3", pytest.param("qwen3.5-moe", marks=pytest.mark.nightly)]
)
def test_quantized_weights_keep_their_types_and_the_others_their_bytes(family, made, place):
    base, adapter, pre = made(family), place(), FAMILIES[family][1]
    train(base, adapter, ADAPTERS[family])
    flags = ["--fuse-qkv", "--fuse-gate-up-exps"]
    source = llama_cpp.convert(base, place(".gguf"), "q8_0", pre, *flags, fuse=True)
    assert "`dequantize` before" in refusal("ls", source, "--lora", adapter)

    ours = exported(source, place(".gguf"), "--dequantize", "--lora", adapter, *SAME)
    merged = exported(base, place(), "--lora", adapter)
    theirs = llama_cpp.convert(merged, place(".gguf"), "q8_0", pre, *flags, fuse=True)
    assert_merged_like(ours, theirs, source, 0.1)
    (keys, ours), (old_keys, source), (_, theirs) = map(llama_cpp.read, (ours, source, theirs))
    assert keys == old_keys
    assert {name: each[0] for name, each in ours.items()} == {
        name: each[0] for name, each in theirs.items()
    }
    assert differing(ours, source) == differing(theirs, source)


def test_gemma_4s_factor_for_each_expert_stays_apart_from_its_weights(made, place):
    """Its name is that of a scale, which `dequantize` would multiply in."""
    source = exported(made("gemma-4-moe"), place(".gguf"), *Q8_0)
    before, after = values(source), values(exported(source, place(".gguf"), "--dequantize=f32"))
    for name in ("blk.0.ffn_down_exps.scale", "blk.0.ffn_down_exps.weight"):
        np.testing.assert_array_equal(after[name], before[name])


def write_factors(folder, shapes, config, file):
    folder.mkdir()
    mx.random.seed(0)
    tensors = {name: 0.1 * mx.random.normal(shape) for name, shape in shapes.items()}
    mx.save_safetensors(str(folder / file), tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_other_names_for_experts(made, place):
    """Those of mlx-lm and transformers 4, whose merges other tests compare with the libraries."""
    lead = "model.layers.1.block_sparse_moe"
    of_mlx = write_factors(
        place(),
        {
            f"{lead}.switch_mlp.up_proj.lora_a": (8, 4, 256),
            f"{lead}.switch_mlp.up_proj.lora_b": (8, 64, 4),
            "model.layers.1.self_attn.k_proj.lora_a": (256, 4),
            "model.layers.1.self_attn.k_proj.lora_b": (4, 128),
        },
        {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": {"rank": 4, "scale": 2.0}},
        "adapters.safetensors",
    )
    apart = write_factors(
        place(),
        {
            f"base_model.model.{lead}.experts.5.w2.lora_A.weight": (4, 64),
            f"base_model.model.{lead}.experts.5.w2.lora_B.weight": (256, 4),
        },
        {"peft_type": "LORA", "r": 4, "lora_alpha": 8},
        "adapter_model.safetensors",
    )
    base, flags = made("mixtral"), ["--lora", of_mlx, "--lora", apart]
    source = exported(base, place(".gguf"), *BF16)
    theirs = exported(base, place(".gguf"), *flags, *BF16)
    assert_merged_like(exported(source, place(".gguf"), *flags), theirs, source, 0)


def test_an_adapter_of_a_wrapper_loses_only_its_tower(made, place):
    def adapter_for(*modules):
        shapes = {
            f"base_model.model.{module}.self_attn.q_proj.lora_{factor}.weight": shape
            for module in modules
            for factor, shape in (("A", (4, 256)), ("B", (256, 4)))
        }
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
        return write_factors(place(), shapes, config, "adapter_model.safetensors")

    source, tower = exported(made("llama-2"), place(".gguf")), "model.vision_tower.layers.0"
    expected = exported(source, place(".gguf"), "--lora", adapter_for("model.layers.1"))
    for layer in ("model.language_model.layers.1", "language_model.model.layers.1"):
        flags = ["--lora", adapter_for(layer, tower)]
        assert diagnostic_codes(source, *flags) == ["unmerged-weights"]
        graftfs("diff", exported(source, place(".gguf"), *flags), expected)
    assert "only a vision" in refusal("ls", source, "--lora", adapter_for(tower))


def assert_same_as_from_safetensors(base, adapter, place):
    source = exported(base, place(".gguf"), *BF16)
    ours = llama_cpp.read(exported(source, place(".gguf"), "--lora", adapter))
    theirs = llama_cpp.read(exported(base, place(".gguf"), "--lora", adapter, *BF16))
    assert differing(ours[1], theirs[1]) == []
    return llama_cpp.values_of(ours[0]), llama_cpp.values_of(theirs[0])


def test_the_adapters_tokens_and_template_are_followed(made, place):
    base, adapter = made("mistral"), place()
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens([f"<new{n}>" for n in range(100)])
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})
    tokenizer.chat_template = "new"
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}
    train(base, adapter, settings, lambda model: model.resize_token_embeddings(832, None, False))
    source = exported(base, place(".gguf"), *BF16)
    assert "no tokenizer" in refusal("ls", source, "--lora", adapter)
    tokenizer.save_pretrained(adapter)
    ours, theirs = assert_same_as_from_safetensors(base, adapter, place)
    assert differing(ours, theirs) == []
    assert ours["tokenizer.ggml.eos_token_id"] == tokenizer.eos_token_id > 800


def test_a_tokenizer_that_is_saved_again_changes_only_what_differs(made, place):
    base, adapter = made("qwen3"), place()
    train(base, adapter, {"target_modules": ["q_proj"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained(adapter)
    assert differing(*assert_same_as_from_safetensors(base, adapter, place)) == []

    tokenizer.eos_token, tokenizer.chat_template = "<|fim|>", "new"
    tokenizer.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": [7]}')
    keys, _ = assert_same_as_from_safetensors(base, adapter, place)
    assert keys["tokenizer.chat_template"] == "new"
    ends = [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eom")]
    assert ends == [tokenizer.eos_token_id, 7]


def test_a_tied_model_that_was_saved_with_its_head(made, place):
    base, adapter = made("qwen3"), place()
    train(base, adapter, {"target_modules": ["q_proj"], "trainable_token_indices": [3]})
    steps = [{"copy": {"token_embd.weight": "output.weight"}}]
    recipe = {"from": exported(base, place(".gguf"), *Q8_0), "steps": steps}
    source = exported(write_recipe(place(".json"), recipe), place(".gguf"))
    ours = values(exported(source, place(".gguf"), "--dequantize", "--lora", adapter, *SAME))
    assert np.array_equal(ours["output.weight"], ours["token_embd.weight"])
    assert not np.array_equal(ours["output.weight"], values(source)["output.weight"])


@pytest.mark.nightly
def test_a_scale_that_was_folded_into_a_norm_needs_the_base(made, place):
    base, adapter = shutil.copytree(made("gemma-3"), place()), place()
    edit_config(base, lambda config: config["text_config"].update(query_pre_attn_scalar=48))
    train(base, adapter, ADAPTERS["gemma-3"])
    source = exported(base, place(".gguf"), *BF16)
    assert "--base" in refusal("ls", source, "--lora", adapter)
    ours = exported(source, place(".gguf"), "--base", base, "--lora", adapter, *BF16)
    graftfs("diff", ours, exported(base, place(".gguf"), "--lora", adapter, *BF16))
