"""The compressed-tensors schemes, against llm-compressor and in transformers."""

from unittest import mock

import pytest
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from harness import (
    mounted,
    published_model,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    write_model,
)
from llmcompressor import model_free_ptq
from quantized import (
    PRESETS,
    differing,
    exported,
    quantize,
    recipe,
    reference_inputs,
    shown,
    weights,
)
from safetensors.torch import save_file


def save_contiguous(tensors, path, **options):
    """The reference computes partial blocks, but then fails to save the slices."""
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, **options)


def settings_of(folder):
    """As compressed-tensors reads them, since its versions spell out different defaults."""
    config = QuantizationConfig.model_validate(read_config(folder)["quantization_config"])
    # An observer matters only in calibration, and llm-compressor 0.15 no longer records it.
    unused = {"__all__": {"weights": {"observer"}}}
    return config.model_dump(exclude={"ignore": True, "config_groups": unused})


def compressed_by_reference(source, folder, scheme):
    """Groups of 128 divide only some weights of the published model."""
    ignore = ["lm_head", "model.embed_tokens"]
    if scheme.startswith("w"):
        ignore += ["re:.*self_attn", "re:.*mlp.(gate|up)_proj"]
    with mock.patch(
        "compressed_tensors.entrypoints.convert.convert_file.save_file", save_contiguous
    ):
        model_free_ptq(str(source), str(folder), PRESETS[scheme], ignore=ignore, device="cpu")
    return folder


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits(folder, tokens):
    with torch.no_grad():
        return loaded(folder)(torch.tensor([tokens])).logits[0].float()


@pytest.mark.parametrize("scheme", PRESETS)
def test_a_view_of_a_published_model_equals_the_reference_and_loads(smollm, tmp_path, mnt, scheme):
    reference = compressed_by_reference(smollm, tmp_path / "reference", scheme)
    with mounted(smollm, mnt, "--quantize", scheme):
        assert not differing(read_tensors(mnt), read_tensors(reference))
        assert settings_of(mnt) == settings_of(reference)
        if scheme == "fp8-block":
            # transformers cannot run partial blocks; the next test runs whole ones.
            assert loaded(mnt).model.layers[0].mlp.up_proj.weight.dtype == torch.float8_e4m3fn
            return
        tokenizer = transformers.AutoTokenizer.from_pretrained(mnt)
        answer = logits(mnt, tokenizer.encode("The capital of France is"))[-1].topk(3).indices
        assert " Paris" in [tokenizer.decode(token) for token in answer]


def tiny_model(folder, kind, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=256,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        **settings,
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "steps",
    [
        *([quantize(scheme)] for scheme in PRESETS),
        [quantize("w4a16", group_size=32)],
        [quantize("w8a16", tensors="*.down_proj.weight"), quantize("nvfp4")],
        [quantize("fp8", tensors="model.layers.0.*"), quantize("w4a16"), {"layers": "1,0,1"}],
        [quantize("w4a16"), quantize("w8a16", tensors="lm_head.weight")],
    ],
    ids=lambda steps: "+".join(step.get("quantize", {}).get("scheme", "layers") for step in steps),
)
def test_transformers_reads_the_weights_that_dequantize_gives(tmp_path, mnt, steps):
    source = tiny_model(tmp_path / "source", "llama")
    decoded = exported(tmp_path / "decoded", source, *steps, {"dequantize": "bf16"})
    with mounted(recipe(tmp_path, source, *steps), mnt, "--strict"):
        model = loaded(mnt)
        model(torch.tensor([[1, 2]]))  # The first pass decompresses.
        actual = model.state_dict()
        for name, expected in loaded(decoded).state_dict().items():
            assert torch.equal(actual[name], expected), name


def test_transformers_reads_a_plain_layer_grafted_on_a_quantized_body(tmp_path, mnt):
    source = tiny_model(tmp_path / "source", "llama", tie_word_embeddings=True)
    body = exported(tmp_path / "body", source, quantize("w4a16"))
    step = {"graft": {"from": source, "tensors": "model.layers.1.*", "replace": True}}
    decoded = exported(tmp_path / "decoded", body, step, {"dequantize": "bf16"})
    with mounted(recipe(tmp_path, body, step), mnt, "--strict"):
        assert torch.equal(logits(mnt, [1, 2, 3]), logits(decoded, [1, 2, 3]))


def test_transformers_reads_experts_in_mixed_precision(tmp_path, mnt):
    settings = {"moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 2}
    source = tiny_model(tmp_path / "source", "qwen3_moe", **settings)
    steps = quantize("w8a16", tensors="*.self_attn.*"), quantize("w4a16")
    decoded = exported(tmp_path / "decoded", source, *steps, {"dequantize": "bf16"})
    with mounted(recipe(tmp_path, source, *steps), mnt, "--strict"):
        assert torch.equal(logits(mnt, [1, 2, 3]), logits(decoded, [1, 2, 3]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("scheme", PRESETS)
def test_scheme_equals_the_reference(smollm, tmp_path, mnt, scheme, dtype):
    source = reference_inputs(tmp_path / "source", smollm, dtype)
    reference = compressed_by_reference(source, tmp_path / "reference", scheme)
    assert not differing(shown(mnt, source, quantize(scheme))[0], read_tensors(reference))


@pytest.mark.parametrize("scheme", [name for name in PRESETS if name != "nvfp4"])
def test_stacked_experts_equal_the_reference(tmp_path, mnt, scheme):
    tensors = weights("model.norm", shape=(128,)) | {
        "model.layers.0.mlp.experts.gate_up_proj": random_bf16(1, 3, 512, 128),
        "model.layers.0.mlp.experts.down_proj": random_bf16(2, 3, 128, 256),
    }
    source = write_model(tmp_path / "source", tensors, config={})
    reference = compressed_by_reference(source, tmp_path / "reference", scheme)
    assert not differing(shown(mnt, source, quantize(scheme))[0], read_tensors(reference))


def test_the_transposed_weights_of_gpt2_are_refused():
    message = refusal("plan", published_model("distilbert/distilgpt2"), "--quantize", "fp8")
    assert "c_attn.weight [768, 2304] is stored transposed" in message
