"""What an adapter brings beside its factors, as transformers and sentence-transformers load it."""

import json

import peft
import pytest
import torch
import transformers
from harness import diagnostic_codes, graftfs, read_config, refusal
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_models import TEXT, distance, logits, make
from torch_models import randomize

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat"]
TASKS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
}
BATCH = {
    "input_ids": torch.tensor([[5, 6, 7, 3], [7, 6, 4, 4]]),
    "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]),
}


def save_base(folder, kind, task, **changes):
    settings = {k: v for k, v in TEXT.items() if kind != "gpt2" or k != "head_dim"}
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    torch.manual_seed(0)
    model = getattr(transformers, "AutoModel" + task).from_config(config)
    randomize(model.parameters(), 1)
    model.save_pretrained(folder)
    return folder


def word_tokenizer(**roles):
    return transformers.BertTokenizer({word: id for id, word in enumerate(WORDS)}, **roles)


def train(model, folder, **options):
    options["target_modules"] = r".*\.(q_proj|up_proj|query|value|c_attn|Wqkv)"
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, **options))
    randomize((each for each in tuned.parameters() if each.requires_grad), 2)
    tuned.save_pretrained(folder)
    return tuned.eval()


@pytest.mark.parametrize(
    ("kind", "base_task", "task", "labels"),
    [
        ("llama", "ForCausalLM", "SEQ_CLS", 1),
        ("llama", "ForCausalLM", "TOKEN_CLS", 3),
        ("llama", "", "QUESTION_ANS", 2),
        ("llama", "ForSequenceClassification", "SEQ_CLS", 3),
        ("gemma3_text", "ForCausalLM", "SEQ_CLS", 3),
        ("gpt2", "ForCausalLM", "SEQ_CLS", 2),
        ("bert", "", "SEQ_CLS", 3),
        ("bert", "ForMaskedLM", "QUESTION_ANS", 2),
        ("roberta", "ForMaskedLM", "SEQ_CLS", 4),
        ("modernbert", "ForMaskedLM", "TOKEN_CLS", 3),
    ],
)
def test_a_task_head_brings_its_class_and_labels(tmp_path, kind, base_task, task, labels):
    base = save_base(tmp_path / "base", kind, base_task)
    auto = getattr(transformers, "AutoModelFor" + TASKS[task])
    model = auto.from_pretrained(base, num_labels=labels, ignore_mismatched_sizes=True)
    if kind == "llama":
        word_tokenizer(pad_token="[MASK]").save_pretrained(tmp_path / "adapter")
        model.config.pad_token_id = 4
    if labels == 4:
        model.config.id2label = dict(enumerate("wxyz"))
        model.config.save_pretrained(tmp_path / "adapter")
    tuned = train(model, tmp_path / "adapter", task_type=task)
    out = tmp_path / "out"
    graftfs("export", base, out, "--lora", tmp_path / "adapter", "--for=transformers", "--strict")
    merged, problems = auto.from_pretrained(out, output_loading_info=True)
    assert not any(problems.values()), problems
    assert read_config(out)["architectures"] == [type(model).__name__]
    assert merged.config.id2label == model.config.id2label
    with torch.no_grad():
        torch.testing.assert_close(merged(**BATCH)[0], tuned(**BATCH)[0], rtol=0, atol=2e-4)


@pytest.mark.parametrize("fault", ["random pooler", "no head", "no class"])
def test_a_task_head_that_cannot_be_known_is_refused(tmp_path, fault):
    base = save_base(tmp_path / "base", "bert", "ForMaskedLM" if fault == "random pooler" else "")
    adapter = tmp_path / "adapter"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    train(model.bert if fault == "no head" else model, adapter, task_type="SEQ_CLS")
    if fault == "no class":
        (base / "config.json").write_text(json.dumps(read_config(base) | {"architectures": None}))
    assert "--allow task-head" in refusal("plan", base, "--lora", adapter)


def test_generation_stops_at_the_adapters_end_token(tmp_path):
    base, adapter, out = (tmp_path / name for name in ("base", "adapter", "out"))
    train(make("llama", base), adapter)
    word_tokenizer(eos_token="[CLS]").save_pretrained(base)
    (base / "special_tokens_map.json").write_text('{"eos_token": "[CLS]"}')
    word_tokenizer(eos_token="sat").save_pretrained(adapter)
    graftfs("export", base, out, "--lora", adapter)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "sat"
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    said = model.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[7], 1e4]])
    assert said.tolist() == [[5, 7]]


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("flags", [("--cast", "f16"), ("--quantize", "w8a16")])
def test_a_model_with_an_adapter_beside_it_answers_as_before(tmp_path, flags, form):
    base, load = tmp_path / "base", transformers.AutoModelForCausalLM.from_pretrained
    model = make("llama", base)
    plain = logits(model)
    if form == "pytorch_model.bin":
        (base / "model.safetensors").unlink()
        torch.save(model.state_dict(), base / form)
    train(model, base, lora_alpha=64)
    graftfs("export", base, tmp_path / "out", *flags)
    wanted = logits(load(base))
    found = logits(load(tmp_path / "out", dtype=torch.float32))
    assert distance(found, wanted) < 0.1 < 0.3 < distance(plain, wanted)


def encoder(folder, *more, **options):
    return SentenceTransformer(modules=[modules.Transformer(str(folder)), *more], **options)


def embedding(folder):
    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode_query("a cat sat", convert_to_tensor=True).float()


@pytest.fixture(scope="module")
def sentence_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentences")
    word_tokenizer().save_pretrained(save_base(folder / "plain", "bert", ""))
    more = modules.Pooling(128, "mean"), modules.Dense(128, 16), modules.Dense(16, 8)
    encoder(folder / "plain", *more).save_pretrained(str(folder / "base"), create_model_card=False)
    return folder / "base"


def test_an_adapter_brings_its_pooling_prompts_and_dense_layers(tmp_path, sentence_model):
    more = modules.Pooling(128, "cls"), modules.Dense(128, 16)
    tuned = encoder(sentence_model, *more, prompts={"query": "sat "})
    tuned.add_adapter(peft.LoraConfig(r=4, task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    tuned.save_pretrained(str(tmp_path / "adapter"), create_model_card=False)
    graftfs("export", sentence_model, tmp_path / "out", "--lora", tmp_path / "adapter")
    torch.testing.assert_close(
        embedding(tmp_path / "out"), embedding(tmp_path / "adapter"), rtol=0, atol=1e-4
    )
    assert not (tmp_path / "out" / "3_Dense").exists()


def test_a_blend_takes_the_modules_of_its_only_source_or_says_so(tmp_path, sentence_model):
    other = tmp_path / "other"
    more = modules.Pooling(128, "cls"), modules.Dense(128, 16)
    encoder(sentence_model, *more).save_pretrained(str(other), create_model_card=False)
    step = f"blend: {{with: {{{other}: %s}}}}"
    graftfs("export", sentence_model, tmp_path / "out", "--step", step % 1)
    torch.testing.assert_close(embedding(tmp_path / "out"), embedding(other), rtol=0, atol=1e-5)
    assert diagnostic_codes(sentence_model, "--step", step % 1) == []
    assert "configs-differ" in diagnostic_codes(sentence_model, "--step", step % 0.5)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "nvfp4"])
def test_a_quantized_sentence_model_encodes(tmp_path, sentence_model, scheme):
    graftfs("export", sentence_model, tmp_path / "out", "--quantize", scheme, "--for=transformers")
    assert torch.cosine_similarity(embedding(tmp_path / "out"), embedding(sentence_model), 0) > 0.98


def test_a_sentence_model_keeps_plain_what_transformers_cuts(tmp_path):
    plain, base = save_base(tmp_path / "plain", "nomic_bert", ""), tmp_path / "base"
    word_tokenizer().save_pretrained(plain)
    encoder(plain, modules.Pooling(128)).save_pretrained(str(base), create_model_card=False)
    graftfs("export", base, tmp_path / "out", "--quantize", "fp8", "--for=transformers")
    assert torch.cosine_similarity(embedding(tmp_path / "out"), embedding(base), 0) > 0.98
    named = "quantize: {scheme: fp8, tensors: '*.Wqkv.weight'}"
    assert "loader-misreads" in diagnostic_codes(base, "--step", named)


def test_a_sentence_model_with_two_schemes_is_reported(sentence_model):
    first = "quantize: {scheme: w8a16, tensors: '*.0.*'}"
    assert "loader-misreads" in diagnostic_codes(sentence_model, "--step", first, "--quantize=fp8")
