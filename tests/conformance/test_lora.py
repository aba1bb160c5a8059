"""The lora step against PEFT, on tiny random models."""

import copy
import json

import pytest
import torch
import transformers
from harness import mounted, read_config, write_recipe
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from torch_models import assert_same_merge, randomize, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROJECTIONS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
TOKENS = torch.tensor([[3, 14, 15, 92, 65, 35]])


def save_base(folder, config, dtype):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model.parameters(), seed=1)
    model.to(dtype).save_pretrained(folder)
    return folder


def llama(folder, dtype=torch.bfloat16, tied=False):
    config = transformers.LlamaConfig(
        vocab_size=101, hidden_size=48, intermediate_size=84, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, attention_bias=True,
        tie_word_embeddings=tied,
    )  # fmt: skip
    return save_base(folder, config, dtype)


def gpt2(folder, dtype=torch.bfloat16):
    config = transformers.GPT2Config(
        vocab_size=101, n_embd=48, n_layer=2, n_head=4, n_positions=16, tie_word_embeddings=False,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return save_base(folder, config, dtype)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def train(model, folder, seed=2, save=None, **options):
    """Saves an adapter whose every trainable tensor has moved."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": PROJECTIONS} | options
    torch.manual_seed(seed)
    adapted = get_peft_model(model, LoraConfig(**options))
    randomize((each for each in adapted.parameters() if each.requires_grad), seed)
    adapted.save_pretrained(folder, **(save or {}))
    return folder


def peft_merge(model, *adapters):
    for adapter in adapters:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model.state_dict()


VARIANTS = {
    "standard": (llama, {}),
    "rslora": (llama, {"use_rslora": True, "r": 6}),
    "patterns": (
        llama,
        {
            "rank_pattern": {"1.self_attn.q_proj": 2, "q_proj": 7, "_proj": 9, r"0\.mlp\..*": 3},
            "alpha_pattern": {"^model.layers.1.mlp.(up|down)_proj": 1.5, "up_proj": 20},
        },
    ),
    "dora": (llama, {"use_dora": True}),
    "embedding": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora embedding": (llama, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "modules_to_save": (llama, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved embeddings": (
        llama,
        {"modules_to_save": ["embed_tokens"], "save": {"save_embedding_layers": True}},
    ),
    "all biases": (llama, {"bias": "all"}),
    "biases of targets": (llama, {"bias": "lora_only"}),
    "lora_bias": (llama, {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
    "fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    # The head is Linear and comes last, so PEFT saves fan_in_fan_out as false.
    "square Conv1D and a head": (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
}
CASES = [(name, torch.bfloat16) for name in VARIANTS] + [
    (name, dtype)
    for name in ["standard", "dora", "embedding", "dora fan_in_fan_out"]
    for dtype in [torch.float16, torch.float32]
]


@pytest.mark.parametrize(("variant", "dtype"), CASES, ids=str)
def test_view_equals_merge_and_unload(tmp_path, mnt, variant, dtype):
    make_base, options = VARIANTS[variant]
    base = make_base(tmp_path / "base", dtype)
    adapter = train(load(base), tmp_path / "adapter", **copy.deepcopy(options))
    with mounted(base, mnt, "--lora", adapter):
        assert_same_merge(tensors_in(mnt), peft_merge(load(base), adapter))
        assert (mnt / "config.json").read_bytes() == (base / "config.json").read_bytes()


def test_adapters_merge_in_turn(tmp_path, mnt):
    base = llama(tmp_path / "base")
    first = train(load(base), tmp_path / "first", seed=3)
    second = train(load(base), tmp_path / "second", seed=4, use_dora=True, r=2)
    with mounted(base, mnt, "--lora", first, "--lora", second):
        assert_same_merge(tensors_in(mnt), peft_merge(load(base), first, second))


def test_scale_multiplies_alpha(tmp_path, mnt):
    base = llama(tmp_path / "base")
    adapter = train(load(base), tmp_path / "adapter", lora_alpha=6)
    stronger = train(load(base), tmp_path / "stronger", lora_alpha=-9)
    with mounted(base, mnt, "--step", json.dumps({"lora": {"from": str(adapter), "scale": -1.5}})):
        assert_same_merge(tensors_in(mnt), peft_merge(load(base), stronger))


@pytest.mark.parametrize("prefix", ["base_model.model.", ""])
def test_keys_of_a_raw_state_dict_give_the_same_merge(tmp_path, mnt, prefix):
    base = llama(tmp_path / "base")
    targets = ["q_proj", "embed_tokens"]
    adapter = train(
        load(base), tmp_path / "adapter", target_modules=targets, use_dora=True,
        modules_to_save=["lm_head"],
    )  # fmt: skip
    expected = peft_merge(load(base), adapter)
    state = PeftModel.from_pretrained(load(base), adapter).state_dict()
    raw = {
        prefix + name.removeprefix("base_model.model."): tensor.clone()
        for name, tensor in state.items()
        if ".default" in name
    }
    save_file(raw, adapter / "adapter_model.safetensors")
    with mounted(base, mnt, "--lora", adapter):
        assert_same_merge(tensors_in(mnt), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_tied_model_behaves_as_with_the_adapter_attached(tmp_path, mnt, options):
    # merge_and_unload is no oracle here: it adds a delta to the storage that both share.
    base = llama(tmp_path / "base", torch.float32, tied=True)
    model = load(base)
    # Where PEFT saves the shared weight, the saved one must count for both of its uses.
    randomize([model.lm_head.weight], seed=5)
    adapter = train(model, tmp_path / "adapter", **copy.deepcopy(options))
    expected = PeftModel.from_pretrained(load(base), adapter)(TOKENS).logits
    with mounted(base, mnt, "--lora", adapter):
        assert read_config(mnt)["tie_word_embeddings"] is False
        torch.testing.assert_close(load(mnt)(TOKENS).logits, expected, rtol=1e-4, atol=1e-5)


def test_tie_stays_if_the_adapter_leaves_both_alone(tmp_path, mnt):
    base = llama(tmp_path / "base", tied=True)
    adapter = train(load(base), tmp_path / "adapter")
    expected = peft_merge(load(base), adapter)
    del expected["lm_head.weight"]
    with mounted(base, mnt, "--lora", adapter):
        assert read_config(mnt)["tie_word_embeddings"] is True
        assert_same_merge(tensors_in(mnt), expected)


def test_classifier_head_is_added(tmp_path, mnt):
    base = llama(tmp_path / "base", tied=True)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained
    adapter = train(classifier(base), tmp_path / "adapter", task_type="SEQ_CLS")
    with mounted(base, mnt, "--lora", adapter):
        assert_same_merge(tensors_in(mnt), peft_merge(classifier(base), adapter))


def test_peft_loads_an_adapter_view(tmp_path, mnt):
    base = llama(tmp_path / "base")
    adapter = train(load(base), tmp_path / "adapter", target_modules=["q_proj", "up_proj"])
    attention_only = [{"strip": "*.up_proj.*"}]
    attention_only += [
        {"config": {"file": "adapter_config.json", "set": {"target_modules": ["q_proj"]}}}
    ]
    views = {
        "adapter": {"from": adapter, "steps": attention_only, "output": {"shard_size": "1KiB"}},
        "merged": {"from": base, "steps": [{"lora": "view:adapter"}]},
    }
    expected = peft_merge(load(base), adapter)
    expected |= {name: each for name, each in tensors_in(base).items() if "up_proj" in name}
    with mounted(write_recipe(tmp_path / "recipe.json", {"views": views}), mnt):
        assert_same_merge(peft_merge(load(base), mnt / "adapter"), expected)
        assert_same_merge(tensors_in(mnt / "merged"), expected)
