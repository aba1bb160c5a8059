"""`base`, and training checkpoints without one, against what `save_pretrained` writes."""

import copy
import itertools
import json
import os
import re
import shlex
import shutil

import harness
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    read_tensors,
    read_tree,
    refusal,
    write_model,
    write_recipe,
)
from hub_server import Hub
from tokenizers import Tokenizer, models
from torch_models import randomize, raw
from trainers import written_by
from trainers.models import KINDS, build, publish

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TOKENS = torch.tensor([[5, 9, 70, 31, 8]])
numbers = itertools.count()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return written_by("dcp", tmp_path_factory)


@pytest.fixture
def export(tmp_path):
    def run(*arguments):
        folder = tmp_path / f"out{next(numbers)}"
        graftfs("export", *arguments, folder)
        return folder

    return run


def weights_of(runs, kind):
    return torch.load(runs / kind / "whole.pt")


def saved(folder, tensors, prefix=""):
    """As Lightning saves it."""
    folder.mkdir(exist_ok=True)
    state = {prefix + name: tensor for name, tensor in tensors.items()}
    torch.save({"state_dict": state, "epoch": 3}, folder / "last.ckpt")
    return folder / "last.ckpt"


def saved_by_dcp(folder, tensors, config=None):
    dcp.save({"model": tensors}, checkpoint_id=folder, no_dist=True)
    if config:
        (folder / "huggingface").mkdir()
        shutil.copy(config / "config.json", folder / "huggingface")
    return folder


def assert_answers_as(folder, model):
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values())
    torch.testing.assert_close(loaded(TOKENS).logits, model.eval()(TOKENS).logits)


def with_tokenizer(folder, size, template=None):
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(size)}, "w0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_view_is_what_save_pretrained_writes(runs, kind, export):
    base, expected = runs / kind / "base", read_tensors(runs / kind / "expected")
    for source in ("dcp", "pieces", "whole.pt"):
        view = export(runs / kind / source, "--base", base, "--strict")
        assert read_tensors(view) == expected
        assert read_config(view) == read_config(base)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoints_own_config_gives_the_stored_names(runs, kind, export, tmp_path):
    weights = weights_of(runs, kind)
    wrapped = {f"net._orig_mod.{name}": tensor for name, tensor in weights.items()}
    source = saved_by_dcp(tmp_path / "actor", wrapped, runs / kind / "base")
    expected = publish(kind, tmp_path / "expected", weights, torch.float32)
    assert read_tensors(export(source, "--strict")) == read_tensors(expected)


@pytest.mark.parametrize(
    "name",
    [
        "MixtralForCausalLM",  # Its experts have other names on disk.
        "OlmoHybridForCausalLM",  # It joins q, k and v in that order.
        "NomicBertForMaskedLM",  # It cuts a tensor, and ties a bias.
        "Ovis2_5ForConditionalGeneration",  # It transposes a table.
    ],
)
def test_what_loading_converts_is_converted_back(name, export, tmp_path, monkeypatch):
    # The import sets these, and they must not reach the worker's later tests.
    for variable in ("HF_HUB_OFFLINE", "MLX_DISABLE_COMPILE"):
        monkeypatch.setenv(variable, "1")
    monkeypatch.syspath_prepend(harness.ROOT / "scripts")
    from families.tiny import Family

    family = Family(name, getattr(transformers, name).config_class.model_type, "")
    model = family.random_model(family.config())
    source = saved(tmp_path, model.state_dict(), "model.")
    model.bfloat16().save_pretrained(tmp_path / "expected")
    expected = read_tensors(tmp_path / "expected")
    blank = {name: (*each[:2], bytes(len(each[2]))) for name, each in expected.items()}
    base = write_model(tmp_path / "base", blank, config=read_config(tmp_path / "expected"))
    assert read_tensors(export(source, "--base", base)) == expected


@pytest.mark.parametrize("source", ["dcp", "expected"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_experts_are_stacked_as_the_base_has_them(runs, source, axes, export, tmp_path):
    stacked = {
        name: (each.permute(axes) if each.ndim == 3 else each).bfloat16().contiguous()
        for name, each in weights_of(runs, "moe").items()
    }
    blank = raw({name: torch.zeros_like(each) for name, each in stacked.items()})
    base = write_model(tmp_path / "base", blank, config=read_config(runs / "moe/base"))
    assert read_tensors(export(runs / "moe" / source, "--base", base)) == raw(stacked)


def test_wrappers_are_found_at_any_depth(runs, export, tmp_path):
    inner = r"\1_fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."
    weights = {re.sub(r"(\.\d+\.)", inner, k): v for k, v in weights_of(runs, "vision").items()}
    weights["model.language_model.rotary_emb.inv_freq"] = torch.ones(3)
    weights["lm_head._extra_state"] = torch.ones(3, dtype=torch.uint8)
    source = saved(tmp_path, weights, "_forward_module.policy.module.model.")
    view = export(source, "--base", runs / "vision/base")
    assert read_tensors(view) == read_tensors(runs / "vision/expected")


def test_dtype_overrules_the_base_and_keeps_copies(runs, export, tmp_path):
    source = {"path": runs / "moe/dcp", "base": runs / "moe/base", "dtype": "f32"}
    expected = publish("moe", tmp_path / "expected", weights_of(runs, "moe"), torch.float32)
    recipe = write_recipe(tmp_path / "r.json", {"from": source})
    for target in ([recipe], [source["path"], "--cast", "f32", "--base", source["base"]]):
        view = export(*target)
        assert read_tensors(view) == read_tensors(expected)
        assert read_config(view) == read_config(expected)
    assert "cast" not in graftfs("ls", recipe).stdout
    assert "cast" in graftfs("ls", source["path"], "--base", source["base"]).stdout


def test_it_stands_wherever_a_source_may(runs, export, tmp_path):
    base, expected = runs / "moe/base", read_tensors(runs / "moe/expected")
    donor = {"path": "view:raw", "base": {"path": base}}
    graft = {"from": donor, "tensors": "*.experts.*", "replace": True}
    views = {"raw": {"from": runs / "moe/dcp"}, "new": {"from": base, "steps": [{"graft": graft}]}}
    view = export(write_recipe(tmp_path / "r.json", {"views": views}), "--view", "new")
    experts = {name: each for name, each in expected.items() if ".experts." in name}
    assert read_tensors(view) == read_tensors(base) | experts
    graftfs("diff", runs / "moe/expected", runs / "moe/dcp", "--base", base)


def test_a_thin_folder_and_python_keep_the_base(runs, export, package, monkeypatch):
    monkeypatch.chdir(runs / "moe")
    thin = export("./dcp", "--base", "./base", "--thin")
    monkeypatch.chdir(thin)
    assert read_tensors(export(thin)) == read_tensors(runs / "moe/expected")
    monkeypatch.syspath_prepend(harness.ROOT / "python")
    import graftfs as library

    expected = transformers.Qwen3MoeForCausalLM.from_pretrained(runs / "moe/expected")
    model = library.load(type(expected), runs / "moe/dcp", base=runs / "moe/base")
    assert raw(model.state_dict()) == raw(expected.state_dict())


def test_no_weights_of_a_base_on_the_hub_are_downloaded(export, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    model = build("dense", vocab_size=80_000)
    source = saved(tmp_path, model.state_dict())
    model.bfloat16().save_pretrained(tmp_path / "base")
    hub, sent = Hub(), []
    try:
        hub.publish("org/base", read_tree(tmp_path / "base"))
        hub.fault = lambda request, reply: sent.append(len(reply.body))
        monkeypatch.setenv("HF_ENDPOINT", hub.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        view = export(source, "--base", "hf://org/base")
    finally:
        hub.close()
    assert read_tensors(view) == read_tensors(tmp_path / "base")
    assert 0 < sum(sent) < (tmp_path / "base/model.safetensors").stat().st_size / 10


def test_only_a_whole_part_comes_from_the_base(runs, export, tmp_path):
    base, weights = runs / "vision/base", weights_of(runs, "vision")
    text = {k: v for k, v in weights.items() if "language_model" in k or "lm_head" in k}
    trained = read_tensors(runs / "vision/expected")
    expected = read_tensors(base) | {k: v for k, v in trained.items() if "language_model" in k}
    for tensors in (text, {k.replace("language_model.", ""): v for k, v in text.items()}):
        assert read_tensors(export(saved(tmp_path, tensors), "--base", base)) == expected
    assert "from the base" in graftfs("plan", tmp_path / "last.ckpt", "--base", base).stdout
    most = {k: v for k, v in weights.items() if "projector" not in k}
    assert "multi_modal_projector" in refusal("ls", saved(tmp_path, most), "--base", base)

    head = raw({"mtp.fc.weight": torch.ones(3, 2).bfloat16()})
    tensors = read_tensors(runs / "dense/base") | head
    base = write_model(tmp_path / "base", tensors, config=read_config(runs / "dense/base"))
    view = export(runs / "dense/dcp", "--base", base)
    assert read_tensors(view) == read_tensors(runs / "dense/expected") | head


def test_a_weight_that_does_not_fit_is_named(runs, export, tmp_path):
    base, weights = runs / "moe/base", weights_of(runs, "moe")
    norm, stack = "model.norm.weight", "model.layers.1.mlp.experts.down_proj"

    def refused(tensors):
        return refusal("ls", saved(tmp_path, tensors), "--base", base)

    assert norm in refused({k: v for k, v in weights.items() if k != norm})
    assert norm in refused(weights | {norm: weights[norm][:-1]})
    assert norm in refused(weights | {norm: weights[norm].to(torch.int8)})
    assert norm in refused(weights | {f"module.{norm}": weights[norm] + 1})
    assert stack in refused(weights | {stack: weights[stack][:2]})
    twice = {f"{role}.{k}": v for k, v in weights.items() for role in ("student", "teacher")}
    assert re.search(r"student\.\*.*teacher\.\*", refused(twice))
    assert "v_head.weight" in refused(weights | {"v_head.weight": torch.ones(1, 24)})
    view = export(tmp_path / "last.ckpt", "--base", base, "--allow", "lost-module")
    assert read_tensors(view) == read_tensors(runs / "moe/expected")


def test_a_missing_last_rank_is_found(runs, tmp_path):
    pieces = shutil.copytree(runs / "dense/pieces", tmp_path / "pieces")
    max(pieces.iterdir()).unlink()
    assert diagnostic_codes(pieces) == ["missing-weights"]
    assert "last rank" in refusal("ls", pieces, "--base", runs / "dense/base")
    shutil.copy(runs / "dense/base/config.json", pieces)
    assert "last rank" in refusal("ls", pieces)


def test_a_tie_may_be_saved_under_either_name(runs, export, tmp_path):
    weights = weights_of(runs, "tied")
    del weights["model.embed_tokens.weight"]
    view = export(saved(tmp_path, weights), "--base", runs / "tied/base")
    assert read_tensors(view) == read_tensors(runs / "tied/expected")


def test_a_head_that_was_trained_apart_is_kept(runs, export, tmp_path):
    model = build("tied", tie_word_embeddings=False)
    source = saved_by_dcp(tmp_path / "run", model.state_dict(), runs / "tied/base")
    for flags in ([], ["--base", runs / "tied/base", "--cast", "f32"]):
        assert_answers_as(export(source, *flags), model)
        assert "untied-head" in diagnostic_codes(source, *flags)


def test_large_ties_are_sampled_to_their_end(export, tmp_path):
    model = build("tied", vocab_size=20_000)
    model.save_pretrained(tmp_path / "base")
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    assert diagnostic_codes(saved(tmp_path, weights), "--base", tmp_path / "base") == []
    weights["lm_head.weight"][-1] += 1
    assert read_tensors(export(saved(tmp_path, weights), "--base", tmp_path / "base")) == raw(
        weights
    )


def test_a_difference_that_samples_miss_fails_the_read(export, tmp_path):
    model = build("tied", vocab_size=20_000)
    base = tmp_path / "base"
    model.save_pretrained(base)
    weights = {name: each.clone() for name, each in model.state_dict().items()}
    run = saved_by_dcp(tmp_path / "equal", weights, base)
    assert read_tensors(export(run, "--base", base)) == read_tensors(base)
    weights["lm_head.weight"][300] += 1
    run = saved_by_dcp(tmp_path / "apart", weights, base)
    assert "differs from" in refusal("export", run, tmp_path / "never", "--base", base)
    config = next(run.rglob("config.json"))
    config.write_text(json.dumps(read_config(base) | {"tie_word_embeddings": False}))
    assert read_tensors(export(run, "--base", base)) == raw(weights)


def test_a_grown_vocabulary_needs_its_tokenizer(runs, export, tmp_path):
    base = with_tokenizer(shutil.copytree(runs / "dense/base", tmp_path / "base"), 101)
    model = build("dense", vocab_size=104)
    source = saved(tmp_path / "run", model.state_dict()).parent
    assert "token-rows" in refusal("ls", source, "--base", base)
    view = export(with_tokenizer(source, 104), "--base", base, "--cast", "f32", "--strict")
    assert_answers_as(view, model)
    assert transformers.AutoTokenizer.from_pretrained(view).convert_tokens_to_ids("w103") == 103


def test_other_saved_files_are_reported_with_a_way_to_take_them(runs, export, tmp_path):
    base = with_tokenizer(shutil.copytree(runs / "dense/base", tmp_path / "base"), 101, "old")
    source = saved_by_dcp(tmp_path / "actor", weights_of(runs, "dense"), base)
    own = with_tokenizer(source / "huggingface", 101, "old")
    assert diagnostic_codes(source, "--base", base) == []
    config = read_config(own)
    config["rope_parameters"]["rope_theta"] = 5e5
    (own / "config.json").write_text(json.dumps(config))
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(own)
    with_tokenizer(own, 101, "new")
    message = refusal("ls", source, "--base", base)
    assert "ignored-setting" in message
    steps = shlex.split(re.search(r"--step '.*'", message)[0])
    assert diagnostic_codes(source, "--base", base, *steps) == []
    view = export(source, "--base", base, *steps)
    assert read_config(view) == config
    assert read_config(view, "generation_config.json")["eos_token_id"] == [2, 7]
    assert transformers.AutoTokenizer.from_pretrained(view).chat_template == "new"

    (own / "config.json").write_text(json.dumps(read_config(base) | {"model_type": "granite"}))
    assert "model_type = granite, not llama" in refusal("ls", source, "--base", base)

    plain = with_tokenizer(shutil.copytree(base, tmp_path / "plain"), 101, "new")
    assert diagnostic_codes(plain, "--base", base) == ["tokenizers-differ"]
    view = export(plain, "--base", base)
    assert transformers.AutoTokenizer.from_pretrained(view).chat_template == "old"


def test_quantized_models_are_decoded_and_remember_their_form(runs, export):
    base, source = runs / "dense/base", runs / "dense/dcp"
    quantized = export(base, "--quantize", "fp8")
    view = export(source, "--base", quantized)
    assert read_tensors(view) == read_tensors(runs / "dense/expected")
    assert read_config(view) == read_config(base)
    decoded = read_tensors(export(quantized, "--dequantize"))
    assert read_tensors(export(quantized, "--base", base)) == decoded
    again = export(quantized, "--base", base, "--quantize", "same")
    assert (read_tensors(again), read_config(again)) == (
        read_tensors(quantized),
        read_config(quantized),
    )


def test_a_misplaced_base_is_refused(runs, tmp_path):
    base = runs / "dense/base"
    recipe = write_recipe(tmp_path / "r.json", {"from": {"path": base, "dtype": "f32"}})
    assert "`base`" in refusal("ls", recipe)
    assert "base: SOURCE" in refusal("ls", recipe, "--base", base)
    write_recipe(recipe, {"from": {"path": {"path": base, "base": base}, "base": base}})
    assert "two bases" in refusal("ls", recipe)
    assert "twice" in refusal("ls", base, "--base", base, "--base", base)


STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "dense": {"target_modules": ["q_proj", "down_proj", "embed_tokens"]},
    "tied": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    "moe": {"target_modules": [], "target_parameters": STACKS},
}


def adapted(kind, base, **changes):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(r=2, lora_alpha=6, **copy.deepcopy(ADAPTERS[kind] | changes))
    model = peft.get_peft_model(model, config)
    randomize([each for each in model.parameters() if each.requires_grad], 3)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_lora_is_merged_however_it_was_saved(runs, kind, export, tmp_path):
    base = runs / kind / "base"
    flags = "--base", base, "--cast", "f32"
    model = adapted(kind, base)
    model.save_pretrained(tmp_path / "adapter")
    assert_answers_as(export(tmp_path / "adapter", *flags), model)

    trained = {name: each.data for name, each in model.named_parameters() if each.requires_grad}
    for tensors in (peft.get_peft_model_state_dict(model), trained):
        alone = saved_by_dcp(tmp_path / f"alone{next(numbers)}", tensors, base)
        assert "lora_alpha" in refusal("ls", alone, *flags)
        config = {"r": 2, "lora_alpha": 6, "target_parameters": STACKS}
        (alone / "adapter_config.json").write_text(json.dumps(config))
        assert "unmerged-adapter" in refusal("ls", alone)
        if kind == "tied" and tensors is trained:  # These have the tied weight only once.
            assert "ensure_weight_tying" in refusal("ls", alone, *flags)
            config["ensure_weight_tying"] = False
            (alone / "adapter_config.json").write_text(json.dumps(config))
        assert_answers_as(export(alone, *flags), model)

    # The frozen weights are the checkpoint's, and not the base's.
    model = adapted(kind, runs / kind / "expected")
    whole = saved_by_dcp(tmp_path / "whole", model.state_dict(), base)
    assert "lora_alpha" in refusal("ls", whole)
    (whole / "lora_adapter").mkdir()
    shutil.copy(tmp_path / "adapter/adapter_config.json", whole / "lora_adapter")
    assert_answers_as(export(whole), model)
    assert_answers_as(export(whole, *flags), model)
    shutil.rmtree(whole / "huggingface")
    assert "unmerged-adapter" in refusal("ls", whole)


def test_a_save_and_the_adapter_beside_it_are_merged_once(runs, export, tmp_path):
    base = runs / "dense/base"
    flags = "--base", base, "--cast", "f32"
    model = adapted("dense", runs / "dense/expected", target_modules=["k_proj"], use_rslora=True)
    model.save_pretrained(tmp_path / "trainer")
    saved_by_dcp(tmp_path / "trainer/pytorch_model_fsdp_0", model.state_dict())
    assert_answers_as(export(tmp_path / "trainer", *flags), model)

    verl = saved_by_dcp(tmp_path / "verl", model.state_dict(), base)
    model.save_pretrained(verl / "lora_adapter")
    (verl / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6}')
    for more in ([], flags):
        assert_answers_as(export(verl, *more, "--lora", verl / "lora_adapter"), model)
    (verl / "lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 7}')
    assert "differ in `r` or `lora_alpha`" in refusal("ls", verl)
    (verl / "lora_train_meta.json").write_text('{"r": "2", "lora_alpha": 6}')
    assert "lora_train_meta.json: `r` must be" in refusal("ls", verl)


def test_a_held_lora_brings_its_classifier(runs, export, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["k_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(
        auto.from_pretrained(runs / "dense/expected", dtype=torch.float32, num_labels=3), config
    )
    source = saved_by_dcp(tmp_path / "run", model.state_dict() | {"step": torch.tensor(3.0)})
    config.save_pretrained(source)
    loaded = auto.from_pretrained(export(source, "--base", runs / "dense/base", "--cast", "f32"))
    torch.testing.assert_close(loaded(TOKENS).logits, model.eval()(input_ids=TOKENS).logits)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_never_passes_as_the_untrained_model(runs, export, tmp_path):
    base = runs / "dense/base"
    model = adapted("dense", base, target_modules=["k_proj"])
    source = saved(tmp_path / "run", model.state_dict(), "model.")
    (tmp_path / "run/lora_train_meta.json").write_text('{"r": 2, "lora_alpha": 6}')
    assert_answers_as(export(source, "--base", base, "--cast", "f32"), model)

    # verl's merger leaves the frozen weights and the adapter apart.
    merged = shutil.copytree(base, tmp_path / "merged")
    model.save_pretrained(merged / "lora_adapter")
    assert "unmerged-adapter" in refusal("ls", merged, "--base", base)
    view = export(merged, "--base", base, "--cast", "f32", "--lora", merged / "lora_adapter")
    assert_answers_as(view, model)

    model.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"]))
    assert "'other'" in refusal("ls", saved(source.parent, model.state_dict()), "--base", base)
    other = peft.get_peft_model(
        build("dense"), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    )
    source = saved_by_dcp(tmp_path / "ia3", other.state_dict(), base)
    assert "unmerged-adapter" in refusal("ls", source)
    assert "ia3_l" in refusal("ls", source, "--base", base, "--allow", "lost-module")
