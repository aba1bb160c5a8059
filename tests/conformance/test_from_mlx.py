"""What mlx_lm.convert wrote, on its way back. The sweep of families has every family."""

import functools
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_models import assert_answers_like, edit_config, edit_tensors, stack_experts, write_family
from harness import (
    diagnostic_codes,
    graftfs,
    read_config,
    read_tensors,
    refusal,
    report,
    write_recipe,
)
from mlx_lm.utils import load_model
from safetensors.torch import load_file, save_file
from tiny_models import TOKENS, distance, logits, make
from torch_models import tensors_in

NORM = "model.layers.0.input_layernorm.weight"


def as_mlx_lm_reads_gpt_oss(tensors):
    for name in [name for name in tensors if name.endswith("_proj")]:
        tensors[f"{name}.weight"] = tensors.pop(name).mT.contiguous()


AS_PUBLISHED = {"gpt-oss": as_mlx_lm_reads_gpt_oss, "qwen3.5-moe": stack_experts}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a family's original, and what mlx_lm.convert makes of it."""
    root = tmp_path_factory.mktemp("mlx")

    @functools.cache
    def original(family):
        # mlx-lm knows this family only with its tower.
        wrapper = "qwen3_5_moe" if family == "qwen3.5-moe" else None
        return write_family(root / family, family, dtype=torch.float32, wrapper=wrapper)

    @functools.cache
    def convert(family, **options):
        source, out = original(family), root / "-".join([family, "mlx", *options])
        if family in AS_PUBLISHED:
            source = shutil.copytree(source, root / f"{family}-published")
            edit_tensors(source, AS_PUBLISHED[family])
        mlx_lm.convert(str(source), str(out), quantize=bool(options), q_group_size=32, **options)
        return original(family), out

    return convert


def loaded(folder):
    (name,) = read_config(folder)["architectures"]
    model, problems = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(problems.values()), problems
    return model


def view(tmp_path, source, *steps, **keys):
    recipe = write_recipe(tmp_path / "view.json", {"from": source, "steps": steps, **keys})
    return graftfs("export", recipe, tmp_path / "out", "--umask", "022").stderr


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_a_download_becomes_gguf(converted, tmp_path, family):
    original, download = converted(family, q_bits=8)
    graftfs("export", download, tmp_path / "out.gguf", "--quantize", "gguf-bf16", "--strict")
    assert_answers_like(original, tmp_path / "out.gguf", tmp_path, 0.06)


def test_gpt_oss_keeps_its_mxfp4_experts_in_gguf(converted, tmp_path):
    _, download = converted("gpt-oss", q_mode="mxfp4")
    graftfs("export", download, tmp_path / "out.gguf", "--quantize", "gguf-bf16")
    view(tmp_path, str(download), {"dequantize": "f32"})
    assert_answers_like(tmp_path / "out", tmp_path / "out.gguf", tmp_path, 0.03)
    assert graftfs("ls", tmp_path / "out.gguf").stdout.count("MXFP4") >= 3


def test_a_decoded_model_suits_both_loaders(converted, tmp_path):
    original, download = converted("deepseek-v3", q_bits=8)
    assert "warning" not in view(tmp_path, str(download), {"dequantize": "f32"})
    assert distance(logits(loaded(tmp_path / "out")), logits(loaded(original))) < 0.05
    found, wanted = (
        load_model(each)[0](mx.array([TOKENS])) for each in (tmp_path / "out", download)
    )
    assert np.allclose(found, wanted, atol=0.01)


def test_stacks_that_are_parameters_keep_their_codes(converted, tmp_path):
    _, download = converted("qwen3.5-moe", q_bits=4)
    step = "repack: {to: gguf, exact: false}"
    graftfs("export", download, tmp_path / "out.gguf", "--step", step, "--strict")
    view(tmp_path, str(download), {"dequantize": "f32"})
    assert_answers_like(tmp_path / "out", tmp_path / "out.gguf", tmp_path, 0.06)
    (listed,) = report("ls", tmp_path / "out.gguf")["views"]
    assert {each["dtype"] for each in listed["tensors"] if "_exps" in each["name"]} == {"Q4_1"}


def test_an_adapter_for_latent_attention_fits_a_download(converted, tmp_path):
    original, download = converted("deepseek-v3", q_bits=8)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(loaded(original), settings)
    tuned.save_pretrained(tmp_path / "adapter")
    steps = {"dequantize": "f32"}, {"lora": str(tmp_path / "adapter")}
    view(tmp_path, str(download), *steps)
    wanted = logits(tuned)
    error = distance(logits(loaded(tmp_path / "out")), wanted)
    assert error < distance(logits(loaded(original)), wanted) / 3
    same = write_recipe(
        tmp_path / "same.json", {"from": download, "steps": [*steps, {"quantize": "same"}]}
    )
    assert "name a scheme, such as mlx-q8" in refusal("plan", same)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("llama", {"rope_type": "llama3", "original_max_position_embeddings": 16, **LLAMA3}),
        ("qwen3_moe", {"rope_type": "default"}),
    ],
)
def test_mlx_lm_gets_the_settings_that_transformers_5_saved(tmp_path, kind, rope):
    wanted = logits(make(kind, tmp_path / "base", rope_parameters=rope | {"rope_theta": 50.0}))
    view(
        tmp_path,
        str(tmp_path / "base"),
        {"quantize": {"scheme": "w8a16", "group_size": 32}},
        {"repack": "mlx"},
    )
    found = load_model(tmp_path / "out")[0](mx.array([TOKENS]))[0]
    assert distance(torch.tensor(np.array(found)), wanted) < 0.03


def test_a_default_group_size_may_be_null(tmp_path):
    source = make("llama", tmp_path / "base")
    view(tmp_path, str(tmp_path / "base"), {"quantize": "mlx-q8"})
    download = (tmp_path / "out").rename(tmp_path / "download")
    override = {"model.layers.0.mlp.up_proj": {"group_size": None, "bits": 8, "mode": "affine"}}
    edit_config(download, lambda config: config["quantization"].update(override))
    view(tmp_path, str(download), {"dequantize": "f32"})
    assert distance(logits(loaded(tmp_path / "out")), logits(source)) < 0.03


def test_a_model_that_lost_its_tower_takes_only_text(converted, tmp_path):
    original, download = converted("qwen3.5")
    assert "mlx-left-out" in diagnostic_codes(download, "--for", "vllm")
    view(tmp_path, str(download), **{"for": "transformers"})
    config = read_config(tmp_path / "out")
    assert (config["model_type"], config["mtp_num_hidden_layers"]) == ("qwen3_5_text", 0)
    assert distance(logits(loaded(tmp_path / "out")), logits(loaded(original))) < 1e-4


def test_another_scheme_starts_from_the_usual_form(converted, tmp_path):
    original, download = converted("qwen3.5", q_bits=8)
    view(tmp_path, str(download), {"dequantize": "bf16"}, {"quantize": "w8a16"})
    assert distance(logits(loaded(tmp_path / "out")), logits(loaded(original))) < 0.1


def test_a_base_supplies_the_tower_and_the_mtp_head(converted, tmp_path):
    original, download = converted("qwen3.5")
    assert "warning" not in view(tmp_path, {"path": str(download), "base": str(original)})
    found, wanted = tensors_in(tmp_path / "out"), tensors_in(original)
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)


def test_a_tower_as_mlx_vlm_keeps_it_is_turned_back(converted, tmp_path):
    original, download = converted("qwen3.5")
    source = shutil.copytree(download, tmp_path / "vlm")
    (source / "model.safetensors.index.json").unlink()
    tensors, wanted = load_file(source / "model.safetensors"), tensors_in(original)
    for name, tensor in wanted.items():
        if name.startswith("model.visual."):
            turned = tensor.movedim(1, -1).contiguous() if tensor.ndim == 5 else tensor
            tensors[name.replace("model.visual", "vision_tower")] = turned
    save_file(tensors, source / "model.safetensors", {"format": "mlx"})
    edit_config(
        source, lambda own: own.update(vision_config=read_config(original)["vision_config"])
    )
    assert "warning" not in view(tmp_path, str(source), **{"for": "transformers"})
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), loaded(original).state_dict())

    odd = "rename: {vision_tower.merger.*: vision_tower.joiner.*}"
    assert "from MLX's form" in refusal("plan", source, "--step", odd, "--for", "transformers")
    graftfs("plan", source, "--step", "strip: vision_tower.*", "--for", "transformers")


def test_views_for_mlx_keep_its_form(converted, tmp_path):
    _, download = converted("qwen3.5", q_bits=8)
    decoded = {"from": str(download), "steps": ["dequantize"]}
    back = {"from": "view:decoded", "steps": [{"quantize": "same"}]}
    kept = decoded | {"for": "mlx-lm"}
    views = {"decoded": decoded, "back": back, "kept": kept}
    recipe = write_recipe(tmp_path / "views.json", {"views": views})
    graftfs("export", recipe, tmp_path / "out")
    assert read_tensors(tmp_path / "out/back") == read_tensors(download)
    assert f"language_model.{NORM}" in read_tensors(tmp_path / "out/kept")
    assert NORM in read_tensors(tmp_path / "out/decoded")
    said = {each["name"]: each["diagnostics"] for each in report("plan", recipe)["views"]}
    assert ["mlx-lm"] in [each["loaders"] for each in said["decoded"]]


def test_what_has_no_way_back_is_refused_or_stays(converted):
    _, download = converted("deepseek-v3", q_bits=8)
    for step in ("config: {set: {model_type: new}}", "strip: '*.1.*.embed_q.weight'"):
        flags = "--step", step, "--dequantize"
        assert "MLX's form" in refusal("plan", download, *flags, "--for", "transformers")
        assert "loader-misreads" in diagnostic_codes(download, *flags)


def test_a_peft_adapter_fits_a_download_unless_it_replaces_norms(converted, tmp_path):
    original, download = converted("qwen3.5")
    options = {"r": 2, "target_modules": ["q_proj", "out_proj"], "init_lora_weights": False}
    tuned = peft.get_peft_model(loaded(original), peft.LoraConfig(**options))
    tuned.save_pretrained(tmp_path / "lora")
    view(tmp_path, str(download), {"lora": "./lora"}, **{"for": "transformers"})
    assert distance(logits(loaded(tmp_path / "out")), logits(tuned)) < 1e-3

    settings = peft.LoraConfig(**options, modules_to_save=["q_norm"])
    peft.get_peft_model(tuned.unload(), settings).save_pretrained(tmp_path / "norms")
    assert "MLX's form" in refusal("plan", download, "--lora", tmp_path / "norms")
    graftfs("plan", download, "--base", original, "--lora", tmp_path / "norms")


def test_the_two_forms_are_not_mixed(converted, tmp_path):
    original, download = map(str, converted("qwen3.5"))
    models = [{"model": each, "parameters": {"weight": 0.5}} for each in (original, download)]
    graft = {"from": original, "tensors": "model.*.q_norm.weight", "replace": True}
    graft["rename"] = {"model.language_model.*": "language_model.model.*"}
    for recipe in (
        {"from": original, "steps": [{"blend": {"with": {download: 0.5}}}]},
        {"from": download, "steps": [{"blend": {"with": {original: 0.5}}}]},
        {"from": {"merge_method": "linear", "models": models}},
        {"from": download, "steps": [{"graft": graft}]},
    ):
        assert "MLX" in refusal("plan", write_recipe(tmp_path / "mixed.json", recipe))
    shift = {"add": {"tensors": "*.q_norm.weight", "value": 1}}
    view(tmp_path, download, {"graft": graft}, shift)
    assert read_tensors(tmp_path / "out") == read_tensors(converted("qwen3.5")[1])


def test_a_view_that_went_through_mlx_comes_back(tmp_path):
    wanted = logits(make("qwen3_moe", tmp_path / "base"))
    assert not view(tmp_path, "./base", {"quantize": "mlx-q8"}, {"dequantize": "f32"}).count("warn")
    assert distance(logits(loaded(tmp_path / "out")), wanted) < 0.05
