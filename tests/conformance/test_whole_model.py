"""A view is compared with what its config implies, and transformers says who is right."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    refusal,
    report,
    write_model,
    write_recipe,
)
from safetensors.torch import load_file, save_file
from tiny_models import load, logits, make

UP = "model.layers.1.mlp.up_proj.weight"
FOR = "--for", "transformers"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Copies the family's tiny model, which is made once."""
    home = tmp_path_factory.mktemp("whole")

    def copy(kind, folder, edit=None, **settings):
        if not (home / kind).exists():
            make(kind, home / kind)
        shutil.copytree(home / kind, folder)
        if edit:
            tensors = edit(load_file(folder / "model.safetensors"))
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = {k: v for k, v in (read_config(folder) | settings).items() if v is not ...}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


def renamed(old, new):
    return lambda tensors: {re.sub(old, new, name): each for name, each in tensors.items()}


def without(pattern):
    return lambda tensors: {k: v for k, v in tensors.items() if not re.search(pattern, k)}


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name]).contiguous()}


def added(name, *shape, dtype=torch.float32):
    return lambda tensors: tensors | {name: torch.ones(shape, dtype=dtype)}


FAULTS = {
    "one weight": ("llama", without(UP), {}, "missing-weights"),
    "a norm in every layer": ("gemma2", without("pre_feedforward"), {}, "missing-weights"),
    "one expert's weight": ("mixtral", without(r"1\..*experts\.2\.w3"), {}, "missing-weights"),
    "a tower": ("gemma3", without("vision_tower"), {}, "missing-weights"),
    "a mixer that no list names": ("jamba", without(r"1\.mamba\.A_log"), {}, "missing-weights"),
    "biases": ("llama", None, {"attention_bias": True}, "missing-weights"),
    "the tie flag": ("llama", without("lm_head"), {"tie_word_embeddings": ...}, "missing-weights"),
    "a dense layer": ("qwen3_moe", None, {"mlp_only_layers": [1]}, "missing-weights"),
    "an older class": (
        "llama", without(UP), {"architectures": ["LLaMAForCausalLM"]}, "missing-weights",
    ),
    "flat": ("llama", changed(UP, torch.flatten), {}, "weight-shape"),
    "empty": ("llama", changed(UP, lambda each: each.new_empty(0)), {}, "weight-shape"),
    "a rank's part": ("llama", changed(UP, lambda each: each[:64]), {}, "weight-shape"),
    "the heads": ("llama", None, {"num_key_value_heads": 1, "head_dim": ...}, "weight-shape"),
    "the experts' width": ("qwen3_moe", None, {"moe_intermediate_size": 32}, "weight-shape"),
    "another family's norms": (
        "llama", added("model.layers.0.self_attn.q_norm.weight", 32), {}, "unused-weights",
    ),
    "a bias that is off": (
        "llama", added("model.layers.0.self_attn.q_proj.bias", 128), {}, "unused-weights",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_what_transformers_trips_over_is_reported(tmp_path, saved, name):
    kind, edit, settings, code = FAULTS[name]
    source = saved(kind, tmp_path / "m", edit, **settings)
    with pytest.raises((AssertionError, RuntimeError)):
        load(kind, source)
    assert code in diagnostic_codes(source)


SOUND = {
    "names in memory": ("gemma3", renamed(r"^language_model\.model", "model.language_model"), {}),
    "a tower's older prefix": ("gemma3", renamed("^vision_tower", "vision_tower.vision_model"), {}),
    "a backbone's names": ("gemma2", renamed(r"^model\.", ""), {}),
    "only the head of a tie": ("gemma2", renamed("model.embed_tokens", "lm_head"), {}),
    "a config from before head_dim": ("llama", None, {"head_dim": ..., "mlp_bias": ...}),
    "a config without kinds": ("gemma2", None, {"layer_types": ...}),
    "a buffer": ("llama", added("model.layers.0.self_attn.rotary_emb.inv_freq", 16), {}),
}


@pytest.mark.parametrize("name", SOUND)
def test_what_transformers_loads_passes(tmp_path, saved, name):
    kind, edit, settings = SOUND[name]
    source = saved(kind, tmp_path / "m", edit, **settings)
    load(kind, source)
    assert diagnostic_codes(source, *FOR, "--strict") == []


@pytest.mark.parametrize(
    ("kind", "task", "settings", "stored"),
    [
        ("t5", "Seq2SeqLM", {"feed_forward_proj": "gated-gelu"}, {"is_gated_act": ...}),
        (
            "deberta",
            "MaskedLM",
            {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
            {"pos_att_type": "c2p|p2c"},
        ),
    ],
)
def test_a_setting_in_its_older_form_raises_no_alarm(tmp_path, kind, task, settings, stored):
    sizes = dict(vocab_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    auto = getattr(transformers, f"AutoModelFor{task}")
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    source = tmp_path / "m"
    auto.from_config(config).save_pretrained(source)
    config = {k: v for k, v in (read_config(source) | stored).items() if v is not ...}
    (source / "config.json").write_text(json.dumps(config))
    assert not any(auto.from_pretrained(source, output_loading_info=True)[1].values())
    assert diagnostic_codes(source, *FOR) == []


def test_a_model_of_sentence_transformers_needs_no_head(tmp_path, saved):
    source = saved("llama", tmp_path / "m", without("lm_head"), tie_word_embeddings=...)
    assert diagnostic_codes(source) == ["missing-weights"]
    (source / "modules.json").write_text("[]")
    assert diagnostic_codes(source) == []


def test_the_names_of_mlx_pass_for_mlx_lm_alone(tmp_path, saved):
    source = saved("llama", tmp_path / "m", renamed("^", "language_model."))
    save_file(
        load_file(source / "model.safetensors"), source / "model.safetensors", {"format": "mlx"}
    )
    assert diagnostic_codes(source) == []
    assert "from MLX's form" in refusal("plan", source, *FOR)


def test_tokens_that_steps_leave_without_a_row_are_reported(tmp_path, saved):
    source, other = saved("llama", tmp_path / "m"), tmp_path / "other"
    other.mkdir()
    words = {"type": "WordLevel", "unk_token": "0", "vocab": {str(n): n for n in range(100)}}
    (other / "tokenizer.json").write_text(json.dumps({"model": words}))
    bring = "--step", f"files: {{from: {other}}}"
    grow = "--step", "resize: {tensors: [model.embed_tokens.weight, lm_head.weight], size: 100}"
    assert diagnostic_codes(source, *bring) == ["token-count"]
    assert diagnostic_codes(source, *bring, *grow) == []


def test_a_period_that_the_order_breaks_is_written_as_a_list(tmp_path, saved):
    source = saved("gemma3", tmp_path / "m")
    config = read_config(source)
    del config["text_config"]["layer_types"]
    config["text_config"] |= {"sliding_window_pattern": 2, "_sliding_window_pattern": 2}
    (source / "config.json").write_text(json.dumps(config))
    kinds = load("gemma3", source).config.text_config.layer_types
    graftfs("export", source, tmp_path / "out", "--layers", "1,0", *FOR)
    assert load("gemma3", tmp_path / "out").config.text_config.layer_types == kinds[::-1] != kinds
    assert "loader-misreads" in refusal("plan", source, "--layers", "1,0", "--for", "mlx-lm")


def test_experts_may_be_saved_as_they_lie_in_memory(tmp_path):
    make("mixtral", tmp_path / "listed").save_pretrained(tmp_path / "m", save_original_format=False)
    assert diagnostic_codes(tmp_path / "m", *FOR) == []
    assert "missing-weights" in diagnostic_codes(tmp_path / "m", "--strip", "*.1.*.down_proj")


def test_another_head_needs_only_the_backbone_and_its_own_weight(tmp_path, saved):
    source = saved("llama", tmp_path / "m")
    for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        auto.from_pretrained(source).save_pretrained(tmp_path / "other")
        assert diagnostic_codes(tmp_path / "other", *FOR) == []
        assert diagnostic_codes(tmp_path / "other", "--strip", "*norm.*") == ["missing-weights"]
    assert diagnostic_codes(tmp_path / "other", "--strip", "score.*") == ["missing-weights"]


def test_a_wrapper_takes_the_inventory_of_the_model_inside_it(tmp_path):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlavaConfig(
        text_config=sizes | dict(model_type="qwen3", vocab_size=64, num_key_value_heads=1),
        vision_config=sizes | dict(model_type="siglip_vision_model", image_size=16, patch_size=8),
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "m")
    assert diagnostic_codes(tmp_path / "m", *FOR) == []
    assert diagnostic_codes(tmp_path / "m", "--strip", "*.q_norm.*") == ["missing-weights"]


@pytest.mark.parametrize(
    "edit",
    [
        renamed("^", "_orig_mod."),
        renamed("^", "module.net."),
        renamed(r"(layers\.\d+)", r"\1._checkpoint_wrapped_module"),
        renamed(r"_proj\.", "_proj.base_layer."),
        renamed("up_proj", "w3"),
    ],
)
def test_the_advised_rename_mends_the_model(tmp_path, saved, edit):
    wanted = logits(load("llama", saved("llama", tmp_path / "sound")))
    source = saved("llama", tmp_path / "m", edit)
    step = re.search("--step '(.*?)'", refusal("plan", source, *FOR))[1]
    graftfs("export", source, tmp_path / "out", "--step", step, *FOR)
    assert torch.equal(logits(load("llama", tmp_path / "out")), wanted)


def test_what_trainers_leave_is_found_in_a_family_without_an_inventory(tmp_path, saved):
    unknown = {"model_type": "new", "architectures": ["NewForCausalLM"]}
    assert diagnostic_codes(saved("llama", tmp_path / "a", **unknown)) == []
    wrapped = saved("llama", tmp_path / "b", renamed("^", "_orig_mod."), **unknown)
    assert diagnostic_codes(wrapped) == ["missing-weights"]
    flat = saved("llama", tmp_path / "c", changed(UP, torch.flatten))
    assert diagnostic_codes(flat / "model.safetensors") == ["weight-shape"]


def test_an_empty_weight_is_found_where_the_config_implies_no_shape(tmp_path):
    config = transformers.InternVLConfig().to_dict()
    config["architectures"] = ["InternVLForConditionalGeneration"]
    name = "vision_tower.embeddings.patch_embeddings.projection.weight"
    model = write_model(tmp_path / "model", {name: np.zeros(0, np.float32)}, config=config)
    assert "weight-shape" in diagnostic_codes(model)


def test_a_packed_weight_counts_by_its_codes_and_not_by_its_scales(tmp_path, saved):
    def packed(*leaves):
        parts = {UP[:-6] + leaf: torch.ones(4, 4, dtype=torch.int32) for leaf in leaves}
        return lambda tensors: without(UP)(tensors) | parts

    gptq = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    whole = saved("llama", tmp_path / "a", packed("qweight", "qzeros", "scales"), **gptq)
    assert "missing-weights" not in diagnostic_codes(whole, *FOR)
    hollow = saved("llama", tmp_path / "b", packed("qzeros", "scales"), **gptq)
    assert "missing-weights" in diagnostic_codes(hollow)


@pytest.mark.parametrize(
    ("flags", "severity", "strict", "for_loader"),
    [
        (["--strip", UP], "warning", 0, 2),
        (["--keep", "model.layers.*"], "note", 0, 2),
        (["--step", "config: {set: {intermediate_size: 64}}"], "warning", 2, 2),
        (["--strip", UP, "--allow", "missing-weights"], "warning", 0, 0),
    ],
)
def test_what_each_option_makes_of_a_finding(tmp_path, saved, flags, severity, strict, for_loader):
    source = saved("llama", tmp_path / "m")
    (view,) = report("plan", source, *flags)["views"]
    assert [each["severity"] for each in view["diagnostics"]] == [severity]
    graftfs("plan", source, *flags, "--strict", status=strict)
    graftfs("plan", source, *flags, *FOR, status=for_loader)


def test_a_loader_that_reads_only_text_needs_no_tower(tmp_path, saved):
    source = saved("gemma3", tmp_path / "m", without("vision_tower|projector"))
    assert diagnostic_codes(source, "--for", "mlx-lm") == []
    assert "--allow missing-weights" in refusal("plan", source, *FOR)


def test_an_order_that_the_config_cannot_describe_is_refused_unless_allowed(tmp_path, saved):
    source, order = saved("ernie4_5_moe", tmp_path / "m"), {"layers": [1, 0, 2]}
    recipe = {"from": source, "steps": [order]}
    assert "--allow broken-result" in refusal("plan", write_recipe(tmp_path / "a.json", recipe))
    allowed = write_recipe(tmp_path / "b.json", recipe | {"allow": ["broken-result"]})
    assert set(diagnostic_codes(allowed, "--strict")) == {"broken-result"}
    graftfs("export", allowed, tmp_path / "out")
    with pytest.raises(AssertionError):
        load("ernie4_5_moe", tmp_path / "out")


def test_a_source_that_was_broken_already_is_only_warned_of(tmp_path, saved):
    source = saved("llama", tmp_path / "m", without("model.norm"))
    assert diagnostic_codes(source, "--layers", "1,0,1") == ["missing-weights"]


def test_an_unknown_code_is_refused(tmp_path, saved):
    source = saved("llama", tmp_path / "m")
    assert "help codes" in refusal("plan", source, "--allow", "everything")
    recipe = write_recipe(tmp_path / "recipe.json", {"from": source, "allow": ["everything"]})
    assert "help codes" in refusal("plan", recipe)
