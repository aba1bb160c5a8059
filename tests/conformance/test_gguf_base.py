"""A GGUF with a base is safetensors again, with the weights and answers of the original."""

import functools
import itertools
import re
import shutil

import llama_cpp
import mlx_lm
import numpy as np
import pytest
import torch
from gguf_models import (
    CHAT,
    EACH_FAMILY,
    FAMILIES,
    by_converter,
    edit_config,
    edit_tensors,
    exported,
    pack_experts,
    reference_logits,
    shared_family,
    stack_experts,
    weights_in,
    write_tokenizer,
)
from harness import diagnostic_codes, graftfs, read_config, refusal, report, write_recipe

IDS = list(range(5, 25))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.partial(shared_family, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def converted(made, tmp_path_factory):
    @functools.cache
    def convert(family, scheme="gguf-bf16"):
        out = tmp_path_factory.mktemp("gguf") / "model.gguf"
        return exported(made(family), out, "--quantize", scheme)

    return convert


@pytest.fixture
def place(tmp_path):
    numbers = itertools.count()
    return lambda ending="": tmp_path / f"{next(numbers)}{ending}"


def without_weights(folder, out):
    return shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors"))


def assert_near(view, original, tolerance):
    """An F32 norm that had 1 added keeps the digits of all but the smallest values."""
    ours, theirs = weights_in(view), weights_in(original)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        error = (ours[name].float() - tensor.float()).norm()
        assert error <= tolerance * tensor.float().norm(), name


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_there_and_back_gives_the_original(family, made, converted, place):
    original = made(family)
    view = exported(converted(family), place(), "--base", original)
    assert_near(view, original, 1e-5)
    assert read_config(view) == read_config(original)

    view = exported(converted(family), place(), "--base", without_weights(original, place()))
    np.testing.assert_allclose(
        reference_logits(view, IDS), reference_logits(original, IDS), atol=1e-3
    )


QUICK = {"llama-2": ["--fuse-qkv"], "qwen3.5-moe": ["--fuse-gate-up-exps"], "deepseek-v3": []}


@pytest.mark.parametrize(
    "family",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.nightly) for each in FAMILIES],
)
def test_what_llama_cpp_converted_fused_quantized_and_split(family, made, place):
    original, flags = made(family), QUICK.get(family, [])
    whole = by_converter(original, place(".gguf"), family, "q8_0", *flags, fuse=True)
    parts = place()
    parts.mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 20, whole, parts / "m")
    assert_near(exported(parts, place(), "--base", original, "--dequantize"), original, 0.01)


def test_a_vector_of_llama_quantize_is_a_matrix_again(made, converted, place):
    original = made("qwen3.5-moe")
    theirs = llama_cpp.quantize(converted("qwen3.5-moe"), place(".gguf"), "q8_0")
    assert_near(exported(theirs, place(), "--base", original), original, 0.01)


@pytest.mark.parametrize("family", ["llama-3", "qwen3.5-moe"])
def test_blocks_are_remembered_in_the_order_of_transformers(family, made, converted, place):
    """BF16 would round what Q8_0 decodes to, and Q8_0 would then get other codes."""
    source = converted(family, "gguf-q8_0")
    flags = ["--base", made(family), "--dequantize=f32", "--quantize", "gguf-q8_0"]
    _, ours = llama_cpp.read(exported(source, place(".gguf"), *flags))
    _, theirs = llama_cpp.read(source)
    blocks = {name: each for name, each in theirs.items() if each[0] == "Q8_0"}
    assert [name for name in blocks if ours[name] != blocks[name]] == []


def test_scales_beside_blocks_are_applied(made, converted, place):
    keys, tensors = llama_cpp.read(converted("mixtral", "gguf-q8_0"))
    keys = {
        name: (llama_cpp.ValueType[kinds[-1]], value)
        for name, (kinds, value) in keys.items()
        if name != "general.architecture"
    }
    tensors = {
        name: (llama_cpp.Type[kind], np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1))
        for name, (kind, shape, data) in tensors.items()
    }
    tensors["blk.0.attn_q.scale"] = np.array([2], np.float32)
    tensors["blk.0.ffn_up_exps.scale"] = np.arange(1, 9, dtype=np.float32)
    source = llama_cpp.write(place(".gguf"), keys, tensors)

    def scale(tensors):
        tensors["model.layers.0.self_attn.q_proj.weight"] *= 2
        for n in range(8):
            tensors[f"model.layers.0.block_sparse_moe.experts.{n}.w3.weight"] *= n + 1

    scaled = shutil.copytree(made("mixtral"), place())
    edit_tensors(scaled, scale)
    assert_near(exported(source, place(), "--base", made("mixtral")), scaled, 0.01)


@pytest.mark.nightly
def test_the_mxfp4_experts_of_gpt_oss(made, place):
    packed = shutil.copytree(made("gpt-oss"), place())
    pack_experts(packed)
    source, plain = exported(packed, place(".gguf")), exported(packed, place(), "--dequantize")
    for base in (packed, without_weights(packed, place())):
        view = exported(source, place(), "--base", base)
        assert_near(view, plain, 0)
        assert read_config(view) == read_config(plain)


def test_experts_are_stacked_if_the_base_has_them_so(made, converted, place):
    base = shutil.copytree(made("qwen3-moe"), place())
    edit_tensors(base, stack_experts)
    view = exported(converted("qwen3-moe", "gguf-q8_0"), place(), "--base", base)
    assert_near(view, base, 0.01)


def test_only_what_the_gguf_lacks_comes_from_the_base(made, converted, place):
    original = made("qwen3.5")
    base = shutil.copytree(original, place())
    edit_tensors(base, lambda tensors: tensors.update({k: v + 1 for k, v in tensors.items()}))
    source = exported(converted("qwen3.5"), place(".gguf"), "--strip", "blk.4.*")
    view, changed = weights_in(exported(source, place(), "--base", base)), weights_in(base)
    taken = {name for name in changed if torch.equal(view[name], changed[name])}
    assert taken == {name for name in changed if name.startswith(("mtp.", "model.visual."))}

    # As `git clone` leaves it without LFS.
    (base / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    view = exported(source, place(), "--base", base)
    assert read_config(view)["text_config"]["mtp_num_hidden_layers"] == 0
    assert diagnostic_codes(source, "--base", base).count("missing-weights") == 1


def test_a_tied_model_follows_the_ggufs_head(made, converted, place):
    original, source = made("qwen3"), converted("qwen3")
    steps = [
        {"copy": {"token_embd.weight": "output.weight"}},
        {"scale": {"tensors": "output.weight", "value": 2}},
    ]
    untied = exported(
        write_recipe(place(".json"), {"from": source, "steps": steps}), place(".gguf")
    )
    view = exported(untied, place(), "--base", original)
    expected = 2 * reference_logits(original, IDS)
    np.testing.assert_allclose(reference_logits(view, IDS), expected, atol=1e-3)
    assert "lm_head" in refusal("ls", source, "--base", without_weights(view, place()))


def test_rows_that_the_converter_cut_off_come_back(made, place):
    original = made("llama-3")
    recipe = {"from": original, "steps": [{"config": {"set": {"vocab_size": 768}}}]}
    short = place(".gguf")
    graftfs("export", write_recipe(place(".json"), recipe), short, "--allow", "weight-shape")
    assert_near(exported(short, place(), "--base", original), original, 0)
    flags = ["--base", without_weights(original, place())]
    quantized = exported(short, place(".gguf"), "--quantize", "gguf-q8_0")
    table = weights_in(exported(quantized, place(), *flags))["model.embed_tokens.weight"]
    assert table.shape[0] == 800 and table[767].any() and not table[768:].any()


@pytest.mark.nightly
def test_a_model_of_mlx_may_be_on_either_side(made, converted, place):
    original, of_mlx = made("qwen3.5"), place()
    mlx_lm.convert(str(original), str(of_mlx), quantize=True, q_bits=8)
    assert_near(exported(of_mlx, place(), "--base", original), original, 0.03)
    view = exported(converted("qwen3.5"), place(), "--base", of_mlx)
    np.testing.assert_allclose(
        reference_logits(view, IDS), reference_logits(original, IDS), atol=1e-3
    )


def set_rope(**settings):
    return lambda config: config.get("text_config", config)["rope_parameters"].update(settings)


def set_text(**settings):
    return lambda config: config.get("text_config", config).update(settings)


@pytest.mark.parametrize(
    ("family", "change", "said"),
    [
        ("mistral", set_text(model_type="qwen2"), "architecture"),
        ("llama-3", set_text(model_type="granite"), "granite"),
        ("llama-3", set_text(num_hidden_layers=8), "9 layers"),
        ("llama-3", set_text(num_attention_heads=8, head_dim=32), "head_count"),
        ("llama-3", set_text(rms_norm_eps=1e-3), "epsilon"),
        ("llama-3", set_rope(rope_theta=1e4), "freq_base"),
        ("llama-3", set_rope(factor=32.0), "rope_freqs"),
        ("llama-2", set_text(attention_bias=False), "attn_k.bias"),
        ("mistral", set_rope(rope_type="linear", factor=2.0), "scaling"),
        ("qwen2", set_rope(rope_type="default"), "scaling"),
        ("qwen3-moe", set_text(num_experts_per_tok=3), "expert_used_count"),
        ("gemma-3", set_text(layer_types=["full_attention", "sliding_attention"] * 3), "full"),
    ],
)
def test_a_base_that_the_keys_contradict_is_refused(family, change, said, made, converted, place):
    base = without_weights(made(family), place())
    edit_config(base, change)
    assert said in refusal("ls", converted(family), "--base", base)


def test_the_tokenizers_are_compared(made, converted, place):
    source, base = converted("qwen3"), without_weights(made("qwen3"), place())
    (base / "chat_template.jinja").write_text("other")
    assert "tokenizers-differ" in diagnostic_codes(source, "--base", base)
    (base / "chat_template.jinja").unlink()
    assert (exported(source, place(), "--base", base) / "chat_template.jinja").read_text() == CHAT
    (base / "tokenizer.json").unlink()
    write_tokenizer(base, "Llama")
    assert "another vocabulary" in refusal("ls", source, "--base", base)


def test_refusals_say_what_would_work(made, converted, place):
    source, base = converted("qwen3"), without_weights(made("qwen3"), place())
    assert "--base" in refusal("ls", source, "--quantize", "fp8")
    view = exported(source, place(), "--base", base, "--quantize", "fp8")
    assert "quantization_config" in read_config(view)
    assert "no weights" in refusal("ls", view, "--base", base)
    assert "GGUF" in refusal("ls", view, "--base", source)

    keys = {"prism.hadamard.weight_names": ["blk.0.attn_q.weight"]}
    rotated = place(".gguf")
    graftfs(
        "export",
        write_recipe(place(".json"), {"from": source, "output": {"metadata": keys}}),
        rotated,
    )
    assert "Hadamard" in refusal("ls", rotated, "--base", base)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_diff_compares_a_gguf_with_safetensors_by_the_same_names(made, converted, family):
    [found] = report("diff", made(family), converted(family), "--values", status=1)["views"]
    assert found["across_formats"] and found["added"] == found["config"] == found["files"] == []
    left_out = [each["name"] for each in found["removed"]]
    assert all(re.search("vis|projector|connector|mtp", name) for name in left_out), left_out
    assert found["unchanged"] > 0 and found["values"]["max_error"] < 1e-5


def test_diff_finds_what_a_gguf_changed(made, tmp_path):
    source, name = made("llama-3"), "model.layers.1.self_attn.q_proj.weight"
    steps = [{"scale": {"tensors": name, "value": 2}}, {"quantize": "gguf-q8_0"}]
    recipe = {"from": source, "steps": steps, "output": {"metadata": {"llama.rope.freq_base": 5.0}}}
    recipe = write_recipe(tmp_path / "recipe.json", recipe)
    [found] = report("diff", recipe, source, "--sort", "change", status=1)["views"]
    first, second = found["changed"][:2]
    assert (first["name"], first["a"]["dtype"]) == (name, "Q8_0")
    assert first["values"]["relative_rms"] == pytest.approx(0.5, abs=0.01)
    assert second["values"]["relative_rms"] < 0.01
    assert [(each["key"], each["a"]) for each in found["config"]] == [("llama.rope.freq_base", 5)]


def test_a_warning_of_a_chat_template_goes_once_its_advice_is_followed(made, converted, tmp_path):
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "chat_template.jinja").write_text("{{ mended }}")
    take = {"files": {"from": "./new"}}
    recipe = {"from": converted("llama-3"), "steps": [take]}
    assert "no-effect" in diagnostic_codes(write_recipe(tmp_path / "r.json", recipe))
    keys = {"tokenizer.chat_template": {"$text": "./new/chat_template.jinja"}}
    recipe["output"] = {"metadata": keys}
    assert "no-effect" not in diagnostic_codes(write_recipe(tmp_path / "r.json", recipe))

    mended = exported(tmp_path / "r.json", tmp_path / "mended") / "model.gguf"
    recipe = {"from": {"path": mended, "base": made("llama-3")}}
    assert "tokenizers-differ" in diagnostic_codes(write_recipe(tmp_path / "r.json", recipe))
    recipe["steps"] = [take]
    assert "tokenizers-differ" not in diagnostic_codes(write_recipe(tmp_path / "r.json", recipe))


def test_a_warning_of_a_quantized_base_goes_once_the_view_is_quantized(made, tmp_path):
    flags = ["--base", exported(made("llama-3"), tmp_path / "fp8", "--quantize", "fp8")]
    assert "configs-differ" in diagnostic_codes(made("llama-3"), *flags)
    assert "configs-differ" not in diagnostic_codes(made("llama-3"), *flags, "--quantize", "fp8")
