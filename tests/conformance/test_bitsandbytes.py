"""NF4, FP4 and 8-bit weights, as bitsandbytes writes and reads them."""

import json

import bitsandbytes.functional as bnb
import llama_cpp
import peft
import pytest
import torch
import transformers
from downloads import DECODE, SAME, assert_comes_back, decoded, distance, loaded, logits_of, saved
from gguf_models import auto_class, write_family
from harness import graftfs, read_config, refusal
from quantized import exported, recipe
from torch_models import ANSWER, QUESTION, lesson

MODELS = transformers.AutoModelForCausalLM
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
SETTINGS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
STATE = "a.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(autouse=True)
def without_compiling():
    """The library would compile its decoder for each odd shape, which takes a minute."""
    with torch.compiler.set_stance("force_eager"):
        yield


def quantized_model(source, folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model_class = auto_class(read_config(source)["model_type"])
    model_class.from_pretrained(
        source, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder)
    return folder


def parts_of(values, name="a.weight", **options):
    codes, state = bnb.quantize_4bit(values, **options)
    return {name: codes} | {f"{name}.{k}": v for k, v in state.as_dict(packed=True).items()}


def by_bitsandbytes(parts, name="a.weight"):
    if (scales := parts.get(name.removesuffix("weight") + "SCB")) is not None:
        return bnb.int8_vectorwise_dequant(parts[name], scales)
    own = {k: v for k, v in parts.items() if k.startswith(name + ".")}
    if not own:
        return parts[name].float()
    return bnb.dequantize_4bit(parts[name], bnb.QuantState.from_dict(own, "cpu")).float()


def assert_loads_alike(folder, scratch):
    model_class = auto_class(read_config(folder)["model_type"])
    model, report = model_class.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values()), report
    ours = decoded(folder, scratch / "decoded")
    plain = model_class.from_pretrained(scratch / "decoded", dtype=torch.float32)
    # The 8-bit layers round their inputs too.
    assert distance(logits_of(model), logits_of(plain)) < 0.06
    return ours


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_family(
        tmp_path_factory.mktemp("base"),
        "qwen2",
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=128,
    )


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(NF4, marks=pytest.mark.nightly),
        NF4 | {"llm_int8_skip_modules": ["lm_head", "merger", "model.layers.1.mlp"]},
        pytest.param(
            {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"}, marks=pytest.mark.nightly
        ),
        {"load_in_8bit": True},
    ],
    ids=["nf4", "as unsloth", "fp4 in bf16", "8 bits"],
)
def test_a_model_decodes_comes_back_and_loads_after_each_step(base, tmp_path, settings):
    source = quantized_model(base, tmp_path / "source", **settings)
    parts = loaded(source)
    for name, weight in assert_loads_alike(source, tmp_path).items():
        assert torch.equal(weight.float(), by_bitsandbytes(parts, name)), name
    assert_comes_back(source, tmp_path)
    views = {
        "layers": [{"layers": "1,0,1"}],
        "partly": [{"dequantize": {"to": "bf16", "tensors": "*.0.mlp.down_proj.weight"}}],
        "changed": [
            DECODE,
            {"scale": {"tensors": "*.q_proj.weight", "value": 2}},
            {"layers": "1,0"},
            SAME,
        ],
    }
    for name, steps in views.items():
        graftfs("plan", recipe(tmp_path, source, *steps), "--strict")
        assert_loads_alike(exported(tmp_path / name, source, *steps), tmp_path)


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["gemma-3", "qwen3-moe"])
def test_towers_and_experts_load_when_partly_decoded(tmp_path, family):
    source = quantized_model(write_family(tmp_path / "base", family), tmp_path / "source", **NF4)
    assert_comes_back(source, tmp_path)
    step = {"dequantize": {"to": "bf16", "tensors": "*.0.self_attn.o*_proj.weight"}}
    assert_loads_alike(exported(tmp_path / "out", source, step), tmp_path)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((37, 51), torch.bfloat16, {"quant_type": "nf4"}),
        ((600, 449), torch.float16, {"quant_type": "nf4", "blocksize": 32}),
        (
            (48, 101),
            torch.float32,
            {"quant_type": "fp4", "blocksize": 256, "quant_storage": torch.float32},
        ),
        ((3, 64, 64), torch.bfloat16, {"quant_type": "nf4", "quant_storage": torch.float16}),
    ],
)
def test_blocks_decode_and_encode_as_the_library_has_them(
    tmp_path, shape, dtype, options, is_nested
):
    torch.manual_seed(0)
    name = "a.weight" if len(shape) == 2 else "experts.gate_up_proj"
    options = options | {"compress_statistics": is_nested}
    parts = parts_of(torch.randn(shape).to(dtype) / 9, name, **options)
    source = saved(tmp_path / "source", parts, SETTINGS)
    before = by_bitsandbytes(parts, name)
    assert torch.equal(decoded(source, tmp_path / "out")[name], before)

    steps = [DECODE, {"add": {"tensors": name, "value": 0.02}}, SAME]
    ours = loaded(exported(tmp_path / "same", source, *steps))
    theirs = parts_of(before + 0.02, name, **options)
    assert torch.equal(ours[name].view(torch.uint8), theirs[name].view(torch.uint8))
    if not is_nested:
        assert torch.equal(ours[f"{name}.absmax"], theirs[f"{name}.absmax"])
    # On a CPU, the library finds the codes of nested scales in a rounded table.
    assert distance(by_bitsandbytes(ours, name), by_bitsandbytes(theirs, name)) < 0.003
    again = loaded(exported(tmp_path / "again", source, *steps, DECODE))
    assert torch.equal(again[name], by_bitsandbytes(ours, name))


def test_8_bits_encode_as_the_library_has_them(tmp_path):
    torch.manual_seed(0)
    codes, scales, _ = bnb.int8_vectorwise_quant(torch.randn(37, 101).half())
    parts = {"a.weight": codes, "a.SCB": scales, "a.weight_format": torch.tensor(0).byte()}
    settings = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    source = saved(tmp_path / "source", parts, settings)
    ours = loaded(
        exported(
            tmp_path / "same", source, DECODE, {"add": {"tensors": "a.weight", "value": 0.3}}, SAME
        )
    )
    codes, scales, _ = bnb.int8_vectorwise_quant((by_bitsandbytes(parts) + 0.3).half())
    assert torch.equal(ours["a.weight"], codes) and torch.equal(ours["a.SCB"], scales)

    tiled = saved(tmp_path / "tiled", parts | {"a.weight_format": torch.tensor(2).byte()}, settings)
    assert "a.weight_format" in refusal("export", tiled, tmp_path / "out", "--dequantize")


@pytest.mark.parametrize(
    "lie",
    [
        {"shape": [64, 63]},
        {"shape": [-64, -64]},
        {"shape": [2**30] * 4},
        {"shape": None},
        {"blocksize": 128},
        {"blocksize": 0},
        {"quant_type": "fp4"},
        {"dtype": "int8"},
        {"nested_blocksize": 32},
        {"nested_offset": float("nan")},
        b"{",
        b" " * 5000,
    ],
    ids=lambda lie: str(lie)[:30],
)
def test_a_lying_quant_state_is_refused_with_the_tensors_name(tmp_path, lie):
    parts = parts_of(torch.ones(64, 64), quant_type="nf4", compress_statistics=True)
    if isinstance(lie, dict):
        lie = json.dumps(json.loads(bytes(parts[STATE].tolist())) | lie).encode()
    parts[STATE] = torch.tensor(list(lie), dtype=torch.uint8)
    source = saved(tmp_path / "source", parts, SETTINGS)
    assert "a.weight: " in refusal("plan", source, "--dequantize")
    assert "dequantize" not in refusal("plan", source, "--cast", "f16")


def test_a_qlora_merged_into_its_base_answers_in_llama_cpp(smollm, tmp_path):
    base = quantized_model(smollm, tmp_path / "nf4", **NF4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    tokenizer.save_pretrained(base)
    ids, labels = lesson(tokenizer)
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=8,
        lora_alpha=32,
        target_modules=["q_proj", "v_proj", "down_proj"],
        layers_to_transform=[27, 28, 29],
    )
    frozen = MODELS.from_pretrained(base, device_map="cpu")
    frozen = peft.prepare_model_for_kbit_training(frozen, use_gradient_checkpointing=False)
    # The frozen layers always give the same, so they run once.
    with torch.no_grad():
        hidden = frozen.train()(ids, output_hidden_states=True).hidden_states[27]
    for layer in frozen.model.layers[:27]:
        layer.forward = lambda *_, **__: hidden
    model = peft.get_peft_model(frozen, config)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 6e-3)
    for _ in range(10):
        optimizer.zero_grad()
        model(ids, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path / "adapter")

    assert "dequantize" in refusal("plan", base, "--lora", tmp_path / "adapter")
    merged = tmp_path / "model.gguf"
    graftfs(
        "export",
        base,
        merged,
        "--dequantize",
        "--lora",
        tmp_path / "adapter",
        "--quantize",
        "gguf-q8_0",
        "--strict",
    )
    port = llama_cpp.free_port()
    server = [llama_cpp.program("llama-server"), "-m", merged, "--port", port, "-c", 512, "-t", 1]
    with llama_cpp.serving(server, port, "/health", tmp_path / "log"):
        reply = llama_cpp.request(
            port, "/v1/chat/completions", {"messages": QUESTION, "temperature": 0, "max_tokens": 20}
        )
    assert reply["choices"][0]["message"]["content"] == ANSWER
