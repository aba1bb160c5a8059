"""What a blend or a merge cannot add up, and the settings that both compare."""

import json

import numpy as np
import pytest
from harness import (
    diagnostic_codes,
    graftfs,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    write_model,
    write_recipe,
)

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["blend", "merge"])
def mean(request, tmp_path):
    """The target that averages the models a and b."""
    if request.param == "blend":
        return ["./a", "--step", "blend: {with: {./b: 0.5}}"]
    models = [{"model": name, "parameters": {"weight": 1}} for name in "ab"]
    return [write_recipe(tmp_path / "merge.yaml", {"merge_method": "linear", "models": models})]


def warnings_of(*target):
    return [code for code in diagnostic_codes(*target) if code != "step-note"]


def write_adapter(folder, seed, rank=2, alpha=2):
    shapes = {"A": (rank, 8), "B": (8, rank)}
    factors = {f"{UP}.lora_{key}.weight": random_bf16(seed, *shapes[key]) for key in shapes}
    write_model(folder, factors)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": alpha}))


def test_adapters_are_not_added_factor_by_factor(tmp_path, mean):
    write_adapter(tmp_path / "a", 1)
    write_adapter(tmp_path / "b", 2)
    assert "--allow adapter-factors" in refusal("plan", *mean)
    assert "adapter-factors" in diagnostic_codes(*mean, "--allow", "adapter-factors")
    write_adapter(tmp_path / "b", 2, rank=4)
    assert "`lora` step" in refusal("plan", *mean)


def test_all_of_one_adapter_is_that_adapter(tmp_path):
    write_adapter(tmp_path / "a", 1)
    write_adapter(tmp_path / "b", 2, alpha=16)
    graftfs("export", "./a", "out", "--step", "blend: {with: {./b: 1}}")
    assert read_tensors(tmp_path / "out") == read_tensors(tmp_path / "b")
    assert read_config(tmp_path / "out", "adapter_config.json")["lora_alpha"] == 16


PACKED = {
    "gptq": {"qweight": np.int32, "qzeros": np.int32, "scales": np.float16},
    "awq": {"qweight": np.int32, "qzeros": np.int32, "scales": np.float16},
    "bitsandbytes": {"weight": np.uint8, "weight.absmax": np.float32},
    "hqq": {"W_q": np.uint8, "scale": np.float16},
    "aqlm": {"codes": np.int16, "codebooks": np.float16},
}


@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("method", PACKED)
def test_packed_weights_are_refused(tmp_path, mean, method, is_declared):
    config = {"quantization_config": {"quant_method": method, "bits": 4}} if is_declared else {}
    for seed, name in enumerate("ab", 1):
        parts = {f"{UP}.{key}": np.full((4, 8), seed, kind) for key, kind in PACKED[method].items()}
        write_model(tmp_path / name, parts, config=config)
    assert "quantized" in refusal("plan", *mean)


def test_whole_numbers_must_agree_unless_they_are_buffers_or_counters(tmp_path, mean):
    def write(name, seed, table):
        loose = {"position_ids": np.arange(4) + seed, "num_batches_tracked": np.array(seed)}
        write_model(tmp_path / name, loose | {"w": random_bf16(seed, 4), "table": np.array(table)})

    write("a", 1, [1, 2, 3])
    write("b", 2, [1, 2, 3])
    assert set(warnings_of(*mean)) <= {"left-alone"}
    write("b", 2, [1, 2, 4])
    assert "--allow broken-result" in refusal("plan", *mean)


def rope(theta=1e4, kind="default", **more):
    return {"rope_parameters": {"rope_theta": theta, "rope_type": kind} | more}


OLD_GEMMA = {
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"factor": 8, "rope_type": "linear"},
}


def new_gemma(local):
    full, sliding = (
        each["rope_parameters"] for each in (rope(1e6, "linear", factor=8), rope(local))
    )
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


DIFFERENT = [
    ({"rms_norm_eps": 1e-5}, {"rms_norm_eps": 1e-6}),
    ({"text_config": {"rope_theta": 1e4}}, {"text_config": rope(5e5)}),
    ({}, rope(1e6)),
    ({"rope_scaling": None}, {"rope_scaling": {"type": "yarn", "factor": 4}}),
    ({"rope_scaling": {"low_freq_factor": 1}}, rope(low_freq_factor=2)),
    ({"rotary_pct": 0.25}, rope(partial_rotary_factor=0.5)),
    (OLD_GEMMA, new_gemma(2e4)),
    ({"sliding_window": 4096}, {"sliding_window": None}),
    ({"hidden_act": "silu"}, {"hidden_activation": "relu"}),
    ({"vision_config": {"layer_norm_eps": 1e-5}}, {"vision_config": {"layer_norm_eps": 1e-6}}),
    ({"a_new_multiplier": 1}, {"a_new_multiplier": 12}),
]
ALIKE = [
    ({"rope_theta": 500000, "rope_scaling": None}, rope(5e5)),
    ({}, rope() | {"rms_norm_eps": 1e-6}),
    (OLD_GEMMA, new_gemma(1e4)),
    ({"head_dim": None, "hidden_act": "swish"}, {"head_dim": 8, "hidden_act": "silu"}),
    tuple({"use_sliding_window": False, "sliding_window": size} for size in (4096, None)),
    tuple(
        {"use_cache": n == 1, "attention_dropout": n / 8, "max_position_embeddings": n}
        | {"pad_token_id": n, "transformers_version": f"5.{n}", "initializer_range": n}
        for n in (1, 2)
    ),
]


@pytest.mark.parametrize("settings", DIFFERENT + ALIKE)
def test_settings_that_change_answers_are_compared_in_any_spelling(tmp_path, mean, settings):
    for name, config in zip("ab", settings, strict=True):
        write_model(
            tmp_path / name, {"w": random_bf16(0, 4)}, config={"model_type": "llama"} | config
        )
    assert ("configs-differ" in diagnostic_codes(*mean)) == (settings in DIFFERENT)


def test_rows_of_other_tokens_are_not_added(tmp_path, mean):
    for name, words in (("a", "wxyz"), ("b", "zyxw")):
        table = {"model.embed_tokens.weight": random_bf16(0, 4, 8)}
        write_model(tmp_path / name, table, config={"vocab_size": 4})
        (tmp_path / name / "vocab.txt").write_text("\n".join(words))
    assert "--allow token-rows" in refusal("plan", *mean)
