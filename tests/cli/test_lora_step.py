"""The lora step on hand-built adapters: large weights, renames, chains and refusals."""

import json
import re

import numpy as np
import pytest
from harness import (
    diagnostic_codes,
    graftfs,
    mounted,
    read_config,
    read_tensors,
    refusal,
    report,
    write_model,
    write_shard,
)

PREFIX = "base_model.model."


def small_integers(seed, *shape):
    """Their products and sums are exact, so the order of a sum cannot matter."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    write_shard(folder / "adapter_model.safetensors", {PREFIX + k: v for k, v in tensors.items()})
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def pair(module, outputs=6, inputs=8, rank=2):
    return {
        f"{module}.lora_A.weight": small_integers(1, rank, inputs),
        f"{module}.lora_B.weight": small_integers(2, outputs, rank),
    }


def delta(tensors, module):
    return 2 * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def f32_tensors(folder):
    return {
        name: np.frombuffer(data, np.float32).reshape(shape)
        for name, (_, shape, data) in read_tensors(folder).items()
    }


@pytest.fixture
def base(tmp_path):
    tensors = {"block.proj.weight": small_integers(0, 6, 8), "block.ids": np.arange(4)}
    return write_model(tmp_path / "base", tensors, config={"hidden_size": 8})


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("outputs", "inputs", "rank"), [(301, 2101, 40), (9001, 5, 40)])
def test_weights_of_many_bands_and_passes(tmp_path, mnt, outputs, inputs, rank, transposed, dora):
    weight = small_integers(0, outputs, inputs)
    tensors = pair("proj", outputs, inputs, rank)
    expected = weight + delta(tensors, "proj")
    if dora:
        magnitude = tensors["proj.lora_magnitude_vector"] = small_integers(3, outputs)
        norms = np.linalg.norm(expected.astype(np.float64), axis=1).astype(np.float32)
        expected *= (magnitude / norms)[:, None]
    base = write_model(tmp_path / "base", {"proj.weight": weight.T if transposed else weight})
    adapter = write_adapter(
        tmp_path / "adapter", tensors, r=rank, lora_alpha=2 * rank, use_dora=dora,
        fan_in_fan_out=transposed,
    )  # fmt: skip
    with mounted(base, mnt, "--lora", adapter):
        merged = f32_tensors(mnt)["proj.weight"]
    np.testing.assert_array_equal(merged, expected.T if transposed else expected)


def test_rename_maps_modules_and_patterns_see_the_adapters_names(tmp_path, mnt):
    weights = {"h.0.wq.weight": small_integers(0, 6, 8), "h.0.ln.weight": small_integers(1, 8)}
    base = write_model(tmp_path / "base", weights)
    tensors = pair("layers.0.q_proj") | {"layers.0.norm.weight": np.ones(8, np.float16)}
    adapter = write_adapter(tmp_path / "adapter", tensors, alpha_pattern={"q_proj": 8})
    rename = {"layers.{n}.q_proj": "h.{n}.wq", "layers.{n}.norm": "h.{n}.ln"}
    with mounted(
        base, mnt, "--step", json.dumps({"lora": {"from": str(adapter), "rename": rename}})
    ):
        merged = f32_tensors(mnt)
    expected = weights["h.0.wq.weight"] + 2 * delta(tensors, "layers.0.q_proj")
    np.testing.assert_array_equal(merged["h.0.wq.weight"], expected)
    np.testing.assert_array_equal(merged["h.0.ln.weight"], np.ones(8))


def test_a_tie_that_the_config_leaves_to_its_default_is_undone(tmp_path, mnt):
    embedding = small_integers(0, 6, 8)
    config = {"architectures": ["GPT2LMHeadModel"]}
    base = write_model(tmp_path / "base", {"transformer.wte.weight": embedding}, config=config)
    tensors = pair("lm_head")
    with mounted(base, mnt, "--lora", write_adapter(tmp_path / "adapter", tensors)):
        merged = f32_tensors(mnt)
        assert read_config(mnt) == config | {"tie_word_embeddings": False}
    np.testing.assert_array_equal(merged["transformer.wte.weight"], embedding)
    np.testing.assert_array_equal(merged["lm_head.weight"], embedding + delta(tensors, "lm_head"))


def test_dequantize_merge_quantize_equals_the_steps_apart(tmp_path, mnt):
    name = "model.layers.0.mlp.up_proj"
    weights = {name + ".weight": small_integers(0, 700, 256)}
    plain = write_model(tmp_path / "plain", weights, config={"hidden_size": 256})
    adapter = write_adapter(tmp_path / "adapter", pair(name, 700, 256))
    graftfs("export", plain, tmp_path / "0", "--quantize", "fp8-block")
    steps = [["--dequantize"], ["--lora", adapter], ["--quantize", "nvfp4"]]
    for number, step in enumerate(steps):
        graftfs("export", tmp_path / str(number), tmp_path / str(number + 1), *step)
    with mounted(tmp_path / "0", mnt, *sum(steps, [])):
        assert read_tensors(mnt) == read_tensors(tmp_path / "3")

    message = refusal("export", tmp_path / "0", tmp_path / "out", "--lora", adapter)
    assert name in message and "dequantize" in message


PAIR = pair("block.proj")
A, B = PAIR
REFUSALS = {
    "no such weight": (pair("block.prog"), {}, ["block.prog.lora_A", "'block.proj.weight'"]),
    "stray tensor": (PAIR | {"block.proj.lora_E": small_integers(0, 2)}, {}, ["lora_E", "unused"]),
    "stray module": (PAIR | {"score.weight": small_integers(0, 2)}, {}, ["score.weight"]),
    "half a pair": ({A: PAIR[A]}, {}, [A, "no lora_B"]),
    "twins": (PAIR | {"block.proj.lora_A.default.weight": PAIR[A]}, {}, [A, "two names"]),
    "wrong shape": (pair("block.proj", 6, 9), {}, [A, "[6, 8]", "[6, 9]"]),
    "swapped sides": (pair("block.proj", 8, 6), {}, ["[6, 8]", "[8, 6]"]),
    "ranks differ": (PAIR | {B: small_integers(0, 6, 3)}, {}, ["[2, 8]", "[6, 3]"]),
    "rank of config": (PAIR, {"r": 4}, [A, "rank 2"]),
    "integer factor": (PAIR | {A: PAIR[A].astype(np.int32)}, {}, [A, "I32"]),
    "saved shape": (PAIR | {"block.proj.weight": small_integers(0, 7, 8)}, {}, ["[7, 8]"]),
    "saved dtype": (PAIR | {"block.ids": small_integers(0, 4)}, {}, ["block.ids", "I64"]),
    "no magnitude": (PAIR, {"use_dora": True}, ["block.proj.lora_magnitude_vector"]),
    "idle magnitude": (
        PAIR | {"block.proj.lora_magnitude_vector": small_integers(0, 6)},
        {},
        ["use_dora"],
    ),
    "no bias to merge into": (
        PAIR | {"block.proj.lora_B.bias": small_integers(0, 6)},
        {"lora_bias": True},
        ["'block.proj.bias'"],
    ),
    "other method": (PAIR, {"peft_type": "LOHA"}, ["LOHA"]),
    "changed base": (PAIR, {"init_lora_weights": "pissa_niter_4"}, ["pissa_niter_4"]),
    "unlisted tokens": (
        PAIR | {"block.proj.token_adapter.trainable_tokens_delta": small_integers(0, 2, 8)},
        {},
        ["trainable_token_indices"],
    ),
    "token past a gap": (
        PAIR | {"block.proj.token_adapter.trainable_tokens_delta": small_integers(0, 2, 8)},
        {"trainable_token_indices": [1, 7]},
        ["token 7", "resize"],
    ),
    "replication": (PAIR, {"layer_replication": [[0, 1]]}, ["layer_replication"]),
    "future option": (PAIR, {"use_something_new": True}, ["use_something_new"]),
    "alpha as text": (PAIR, {"lora_alpha": "16"}, ["lora_alpha"]),
    "huge alpha": (PAIR, {"lora_alpha": 1e300}, ["F32"]),
    "bad expression": (PAIR, {"rank_pattern": {"(?<=q)_proj": 2}}, ["rank_pattern"]),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(tmp_path, base, mnt, case):
    tensors, config, words = REFUSALS[case]
    adapter = write_adapter(tmp_path / "adapter", tensors, **config)
    message = refusal("mount", base, mnt, "--lora", adapter)
    assert all(word in message for word in words), message


def test_an_adapter_needs_its_config(tmp_path, base, mnt):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    (adapter / "adapter_config.json").unlink()
    assert "adapter_config.json" in refusal("mount", base, mnt, "--lora", adapter)


def test_options_that_are_switched_off_are_accepted(tmp_path, base):
    adapter = write_adapter(
        tmp_path / "adapter", PAIR, new_flag=False, new_config=None, new_list=[]
    )
    graftfs("export", base, tmp_path / "out", "--lora", adapter, "--strict")
    assert read_tensors(tmp_path / "out") != read_tensors(base)


@pytest.mark.parametrize("dora", [False, True])
def test_a_nan_in_the_adapter_fails_the_export(tmp_path, base, dora):
    tensors = pair("block.proj", 8, 6)
    tensors[A][1, 3] = np.nan
    if dora:
        tensors["block.proj.lora_magnitude_vector"] = np.ones(8, np.float32)
    adapter = write_adapter(tmp_path / "adapter", tensors, use_dora=dora, fan_in_fan_out=True)
    assert "block.proj.weight" in refusal("export", base, tmp_path / "out", "--lora", adapter)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("suffix", "scale"), [(":0.5", 0.5), (":-2", -2), ("", 1)])
def test_the_flag_takes_a_scale(base, tmp_path, suffix, scale):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    graftfs("export", base, tmp_path / "out", "--lora", f"{adapter}{suffix}")
    weight = np.frombuffer(read_tensors(tmp_path / "out")["block.proj.weight"][2], np.float32)
    wanted = small_integers(0, 6, 8) + scale * delta(PAIR, "block.proj")
    np.testing.assert_array_equal(weight, wanted.ravel())


def test_a_path_that_ends_like_a_scale_is_a_path(base, tmp_path):
    plain, odd = (write_adapter(tmp_path / name, PAIR) for name in ("run", "run:2"))
    graftfs("diff", base, "--lora", plain, base, "--lora", odd)


def test_keys_that_only_record_the_training_are_passed_over(base, tmp_path):
    records = {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True, "lora_dtype": "x"}
    plain = write_adapter(tmp_path / "plain", PAIR)
    noted = write_adapter(tmp_path / "noted", PAIR, **records)
    graftfs("diff", base, "--lora", plain, base, "--lora", noted)


def test_a_template_that_an_earlier_step_chose_stays(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", PAIR)
    (adapter / "chat_template.jinja").write_text("{{ new }}")
    (base / "tokenizer_config.json").write_text("{}")
    edit = "config: {file: tokenizer_config.json, set: {chat_template: mine}}"
    assert diagnostic_codes(base, "--step", edit, "--lora", adapter) == ["tokenizers-differ"]
    (view,) = report("plan", base, "--step", edit, "--lora", adapter)["views"]
    advice = re.search("--step '(.*)'", view["warnings"][0])[1]
    assert diagnostic_codes(base, "--step", edit, "--lora", adapter, "--step", advice) == []
