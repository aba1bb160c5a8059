"""The general recipes in examples/, each mounted and loaded by transformers."""

import contextlib
import re

import peft
import pytest
import torch
import transformers
from harness import ROOT, mounted, read_config, read_tensors
from safetensors.torch import save_file
from torch_models import tensors_in

TOKENS = torch.tensor([[1, 17, 42, 5, 99, 63]])
SMALL = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture
def example(mnt, monkeypatch):
    """Mounts an example, which must raise no warning, with its variables set."""

    @contextlib.contextmanager
    def mount(name, **variables):
        for variable, path in variables.items():
            monkeypatch.setenv(variable, str(path))
        with mounted(ROOT / "examples" / f"{name}.yaml", mnt, "--strict"):
            yield mnt

    return mount


def load(folder, kind=transformers.AutoModelForCausalLM):
    """A model in F32, which shares no memory with its files."""
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS, use_cache=False).logits


def saved(folder, config, seed=0, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(seed)
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_text_only(example, tmp_path, tied):
    text = SMALL | {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 128}, tie_word_embeddings=tied
    )
    kind = transformers.AutoModelForImageTextToText
    source = saved(tmp_path / "model", config, kind=kind)
    (source / "preprocessor_config.json").write_text("{}")
    with example("text-only", MODEL=source) as view:
        assert not (view / "preprocessor_config.json").exists()
        assert "vision_config" not in read_config(view)
        assert not [name for name in read_tensors(view) if "visual" in name or "language" in name]
        model = load(view)
        assert type(model).__name__ == read_config(view)["architectures"][0]
        assert_same(logits(model), logits(load(source, kind)))


def test_remove_orig_mod(example, tmp_path):
    source = saved(tmp_path / "model", transformers.LlamaConfig(**SMALL))
    tensors, expected = tensors_in(source), logits(load(source))
    compiled = {
        re.sub(r"^(model\.layers\.\d\.)?", r"\1_orig_mod.", name): tensor
        for name, tensor in tensors.items()
    }
    save_file(compiled, source / "model.safetensors", {"format": "pt"})
    with example("remove-orig-mod", MODEL=source) as view:
        assert_same(tensors_in(view), tensors)
        assert_same(logits(load(view)), expected)


def test_repeat_layers(example, smollm):
    expected = load(smollm)
    layers = expected.model.layers
    expected.model.layers = layers[:16] + layers[8:]
    expected.config.num_hidden_layers = 38
    with example("repeat-layers", MODEL=smollm) as view:
        assert read_config(view) == read_config(smollm) | {"num_hidden_layers": 38}
        assert_same(logits(load(view)), logits(expected))


def test_average(example, tmp_path):
    config = transformers.LlamaConfig(**SMALL)
    first, second = (saved(tmp_path / str(seed), config, seed) for seed in (0, 1))
    a, b = tensors_in(first), tensors_in(second)
    mean = {name: ((a[name].float() + b[name].float()) / 2).bfloat16() for name in a}
    expected = load(first)
    expected.load_state_dict(mean)
    with example("average", FIRST=first, SECOND=second) as view:
        assert_same(tensors_in(view), mean)
        assert_same(logits(load(view)), logits(expected))


def test_fuse_qkv(example, smollm):
    original = load(smollm)
    attention = original.model.layers[7].self_attn
    with example("fuse-qkv", MODEL=smollm) as view:
        fused = load(view)
        assert isinstance(fused, transformers.Phi3ForCausalLM)
        assert_same(
            fused.model.layers[7].self_attn.qkv_proj.weight,
            torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
        )
        # A larger matrix product may sum in another order.
        torch.testing.assert_close(logits(fused), logits(original), rtol=0, atol=1e-3)


def test_stack_experts(example, tmp_path):
    config = transformers.Qwen3MoeConfig(
        **SMALL, num_experts=12, num_experts_per_tok=2, moe_intermediate_size=16
    )
    source = saved(tmp_path / "model", config)
    assert "model.layers.0.mlp.experts.11.up_proj.weight" in tensors_in(source)
    original = load(source)
    with example("stack-experts", MODEL=source) as view:
        stacked = {name: tensor.float() for name, tensor in tensors_in(view).items()}
        assert_same(stacked, dict(original.state_dict()))
        assert_same(logits(load(view)), logits(original))


def test_untie_and_pad(example, smollm):
    original = load(smollm)
    with example("untie-and-pad", MODEL=smollm) as view:
        changes = {"vocab_size": 49280, "tie_word_embeddings": False}
        assert read_config(view) == read_config(smollm) | changes
        model = load(view)
        head, embedding = model.lm_head.weight, model.model.embed_tokens.weight
        assert head is not embedding
        padded = torch.nn.functional.pad(original.lm_head.weight, (0, 0, 0, 128))
        assert_same(head, padded)
        assert_same(embedding, head)
        # A wider head is summed in another order on some CPUs, so the reference gets one too.
        original.lm_head.weight = torch.nn.Parameter(padded)
        assert_same(logits(model), logits(original))


def test_fp8_lora_nvfp4(example, tmp_path):
    from llmcompressor import model_free_ptq

    def quantize(source, folder, scheme):
        ignore = ["lm_head", "model.embed_tokens"]
        model_free_ptq(source, folder, scheme, ignore=ignore, max_workers=1, device="cpu")
        return folder

    plain = saved(tmp_path / "plain", transformers.LlamaConfig(**SMALL))
    base = quantize(plain, tmp_path / "fp8", "FP8_DYNAMIC")
    stored = tensors_in(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.bfloat16)
    scales = {name: stored.get(f"{name}_scale", torch.ones(1)) for name in model.state_dict()}
    model.load_state_dict({name: stored[name].float() * scales[name].float() for name in scales})
    lora = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    expected = quantize(tmp_path / "merged", tmp_path / "nvfp4", "NVFP4A16")

    with example("fp8-lora-nvfp4", BASE=base, ADAPTER=tmp_path / "adapter") as view:
        assert read_tensors(view) == read_tensors(expected)
        found, wanted = map(transformers.AutoModelForCausalLM.from_pretrained, (view, expected))
        assert_same(logits(found), logits(wanted))
