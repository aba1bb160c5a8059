"""The recipes in examples/ that merge or sweep, each mounted and loaded by transformers."""

import merging
import peft
import pytest
import tiny_models
import torch
import transformers
from harness import ROOT, mounted, read_tree, report
from mounts import wait_until
from tiny_models import load, logits


@pytest.fixture
def example(mnt, monkeypatch):
    def mount(name, *flags, **variables):
        for variable, path in variables.items():
            monkeypatch.setenv(variable, str(path))
        return mounted(ROOT / "examples" / f"{name}.yaml", mnt, "--strict", *flags)

    return mount


def test_a_sweep_of_smollm_runs_from_one_models_perplexity_to_the_others(
    example, smollm_base, smollm
):
    text = (ROOT / "bench" / "perplexity.txt").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(smollm_base).encode(
        text, return_tensors="pt"
    )

    @torch.no_grad()
    def loss(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return float(model(tokens[:, :256], labels=tokens[:, :256]).loss)

    with example("slerp-sweep", FIRST=smollm_base, SECOND=smollm) as sweep:
        assert len(list(sweep.iterdir())) == 5
        first, middle, last = (loss(sweep / name) for name in ("t-0", "t-0.5", "t-1"))
    assert first == loss(smollm_base) and last == loss(smollm)
    assert first < middle < last


def test_several_adapters(example, tmp_path):
    tiny_models.make("llama", tmp_path / "base")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    for name in ("math", "code", "chat"):
        adapted = peft.get_peft_model(load("llama", tmp_path / "base"), settings)
        adapted.save_pretrained(tmp_path / "adapters" / name)

    def with_adapter(name):
        base = load("llama", tmp_path / "base")
        return peft.PeftModel.from_pretrained(base, tmp_path / "adapters" / name).merge_and_unload()

    names = ("--set", "first=math", "--set", "second=code")
    folders = {"BASE": tmp_path / "base", "ADAPTERS": tmp_path / "adapters"}
    with example("several-adapters", *names, **folders) as views:
        assert {view.name for view in views.iterdir()} == {"math", "code", "chat", "math-and-code"}
        torch.testing.assert_close(
            logits(load("llama", views / "chat")), logits(with_adapter("chat"))
        )
        one, other = (with_adapter(name).state_dict() for name in ("math", "code"))
        mean = {name: (one[name] + other[name]) / 2 for name in one}
        torch.testing.assert_close(load("llama", views / "math-and-code").state_dict(), mean)


def test_added_tokens(example, tmp_path):
    root = merging.write_family(tmp_path)
    chat = load("llama", root / "base")
    chat.resize_token_embeddings(98, mean_resizing=False)
    merging.finetune(chat, root / "chat", 9, added=["<go>", "<end>"])
    with example("added-tokens", BASE=root / "base", CHAT=root / "chat", OTHER=root / "a") as view:
        merged = load("llama", view)
        assert transformers.AutoTokenizer.from_pretrained(view).encode("<end>") == [97]
        assert logits(merged).shape[-1] == 98
        assert merged.lm_head.weight[96:].equal(load("llama", root / "chat").lm_head.weight[96:])


def test_two_model_layers(example, tmp_path):
    root = merging.write_family(tmp_path, num_hidden_layers=32, hidden_size=32)
    first, second = (load("llama", root / name) for name in "ab")
    wanted = load("llama", root / "b")
    wanted.model.embed_tokens = first.model.embed_tokens
    wanted.model.layers = first.model.layers[:24] + second.model.layers[8:]
    wanted.config.num_hidden_layers, wanted.config.use_cache = 48, False
    with example("two-model-layers", FIRST=root / "a", SECOND=root / "b") as view:
        assert logits(load("llama", view)).equal(logits(wanted))
        assert report("plan", ROOT / "examples/two-model-layers.yaml")["bytes"]["computed"] == 0


def test_training_run(example, tmp_path):
    model = tiny_models.make("llama", tmp_path / "base")
    settings = transformers.TrainingArguments(
        tmp_path / "run", max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True
    )
    batches = [{"input_ids": tiny_models.TOKENS, "labels": tiny_models.TOKENS}] * 8
    with example("training-run", "--watch", "-o", "settle=1", RUN=tmp_path / "run") as views:
        transformers.Trainer(model, settings, train_dataset=batches).train()
        last = views / "checkpoint-2"
        wait_until(last.exists)
        assert (tmp_path / "run/checkpoint-2/optimizer.pt").exists()
        assert set(read_tree(last)) == {
            "config.json",
            "generation_config.json",
            "model.safetensors",
        }
        wanted = {name: weight.bfloat16() for name, weight in model.state_dict().items()}
        torch.testing.assert_close(load("llama", last).state_dict(), wanted, rtol=0, atol=0)


def test_prune_experts(example, tmp_path):
    whole = tiny_models.make("qwen3_moe", tmp_path / "moe", num_experts=8).state_dict()
    with example("prune-experts", MODEL=tmp_path / "moe") as views:
        for count in (4, 6):
            pruned = load("qwen3_moe", views / f"experts-0-{count - 1}")
            assert pruned.config.num_experts == count and logits(pruned).isfinite().all()
            for name, weight in pruned.state_dict().items():
                assert weight.equal(whole[name][: len(weight)]), name
