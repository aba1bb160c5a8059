"""The codes in `plan --json`, and what the options make of them."""

import pytest
from harness import (
    diagnostic_codes,
    graftfs,
    random_bf16,
    read_config,
    read_tensors,
    refusal,
    report,
    write_model,
    write_recipe,
)

MLP = "model.layers.0.mlp"


def moe(folder, router="gate", **config):
    tensors = {f"{MLP}.experts.{i}.up_proj.weight": random_bf16(i, 32, 32) for i in range(4)}
    tensors[f"{MLP}.{router}.weight"] = random_bf16(9, 4, 32)
    return write_model(folder / "source", tensors, config={"model_type": "qwen3_moe"} | config)


def test_each_note_and_warning_has_an_entry(tmp_path):
    source = moe(tmp_path, num_experts=5)
    (source / "README.md").write_text("A model card")
    (view,) = report("plan", source, "--quantize", "nvfp4")["views"]
    entries = {each.pop("code"): each for each in view["diagnostics"]}
    messages = {code: each.pop("message") for code, each in entries.items()}
    assert entries == {
        "expert-count": {"severity": "warning", "fails_strict": True, "loaders": []},
        "loader-misreads": {
            "severity": "warning",
            "fails_strict": False,
            "loaders": ["transformers"],
        },
        "stale-files": {"severity": "note", "fails_strict": False, "loaders": []},
    }
    assert list(messages.values()) == view["warnings"] + view["notes"]
    assert messages["expert-count"] in refusal("plan", source, "--strict")
    assert messages["loader-misreads"] in refusal(
        "plan", source, "--quantize", "nvfp4", "--for", "transformers"
    )
    assert "loader-misreads" not in diagnostic_codes(source, "--quantize", "nvfp4", "--for", "vllm")


@pytest.mark.parametrize("nested", [False, True])
def test_experts_are_checked_under_the_key_that_is_pruned(tmp_path, nested):
    count = {"moe_num_experts": 4}
    source = moe(tmp_path, **({"ffn_config": count} if nested else count))
    assert diagnostic_codes(source, "--step", "experts: {keep: [0, 3]}") == []
    assert diagnostic_codes(source, "--strip", "*.experts.3.*") == ["expert-count", "router-size"]


def test_a_recipes_router_is_checked_and_pruned(tmp_path):
    def recipe(step):
        view = {"from": source, "architecture": {"router": "*.chooser.weight"}, "steps": [step]}
        return write_recipe(tmp_path / "r.json", view)

    source = moe(tmp_path, "chooser", num_experts=4)
    assert "router-size" in diagnostic_codes(recipe({"strip": "*.experts.3.*"}))
    graftfs("export", recipe({"experts": {"keep": [3, 1]}}), tmp_path / "out", "--strict")
    rows = read_tensors(source)[f"{MLP}.chooser.weight"][2]
    assert read_tensors(tmp_path / "out")[f"{MLP}.chooser.weight"][2] == rows[192:] + rows[64:128]
    assert read_config(tmp_path / "out")["num_experts"] == 2


def test_a_blend_matches_names_and_compares_configs_as_a_merge_does(tmp_path):
    def model(name, prefix, theta):
        config = {"model_type": "llama", "rope_theta": theta}
        tensors = {f"{prefix}norm.weight": random_bf16(theta, 8)}
        return write_model(tmp_path / name, tensors, config=config)

    own, backbone = model("own", "model.", 1), model("backbone", "", 2)
    step = ("--step", f"blend: {{with: {{{backbone}: 1}}}}")
    half = ("--step", f"blend: {{with: {{{backbone}: 0.5}}}}")
    assert diagnostic_codes(own, *half) == ["configs-differ"]
    graftfs("export", own, tmp_path / "out", *step, "--strict")
    assert read_tensors(tmp_path / "out") == {"model.norm.weight": random_bf16(2, 8)}


STACKS = {
    "gpt_oss": {f"{MLP}.experts.down_proj": (4, 8, 8), f"{MLP}.router.weight": (4, 8)},
    "dbrx": {f"{MLP}.experts.mlp.w1": (32, 8), f"{MLP}.router.layer.weight": (4, 8)},
}


@pytest.mark.parametrize("family", STACKS)
@pytest.mark.parametrize(("count", "codes"), [(4, []), (2, ["expert-count"])])
def test_experts_in_one_tensor_are_counted(tmp_path, family, count, codes):
    tensors = {name: random_bf16(0, *shape) for name, shape in STACKS[family].items()}
    config = {"model_type": family, "ffn_config": {"moe_num_experts": count}}
    assert diagnostic_codes(write_model(tmp_path / "m", tensors, config=config)) == codes


def test_pruning_that_would_break_the_model_is_refused(tmp_path):
    def said(name, keep, **keys):
        source = moe(tmp_path / name, num_experts=4, **keys)
        return refusal("plan", source, "--step", f"experts: {{keep: {keep}}}")

    assert f"{MLP}.chooser.weight may be one" in said("a", [0, 1], router="chooser")
    assert "keep at least two" in said("b", [0], model_type="jamba")
    assert "ffn_config.moe_top_k = 2" in said("c", [0], ffn_config={"moe_top_k": 2})


@pytest.mark.parametrize(
    ("pattern", "codes"),
    [("*.chooser.*", []), ("*.new.*", []), ("*.typo.*", ["unmatched-pattern"])],
)
def test_a_pattern_of_architecture_must_match_at_some_step(tmp_path, pattern, codes):
    view = {
        "from": moe(tmp_path, "chooser"),
        "architecture": {"router": pattern, "output_head": "unstored"},
        "steps": [{"rename": {"*.chooser.*": "*.new.*"}}],
    }
    assert diagnostic_codes(write_recipe(tmp_path / "recipe.json", view)) == codes


@pytest.mark.parametrize(
    ("order", "codes"), [("0,2", []), ("2,0", ["broken-result"]), ("2", ["broken-result"])]
)
def test_ernies_last_layer_of_experts_follows_or_is_reported(tmp_path, order, codes):
    tensors = {f"model.layers.{i}.mlp.w": random_bf16(i, 8, 8) for i in range(3)}
    config = {"num_hidden_layers": 3, "moe_layer_end_index": [1, 1]}
    source = write_model(tmp_path / "m", tensors, config=config)
    assert diagnostic_codes(source, "--layers", order, "--allow", "broken-result") == codes


def test_a_blend_names_what_is_wrong_with_its_partner(tmp_path):
    source, other = moe(tmp_path / "a", moe_k=1), moe(tmp_path / "b", moe_k=2)
    step = "blend: {with: {%s: 0.5}}"
    assert "another moe_k" in graftfs("plan", source, "--step", step % other).stderr
    graftfs("export", source, tmp_path / "c", "--quantize", "fp8")
    assert "blend with view:NAME" in refusal("plan", source, "--step", step % (tmp_path / "c"))
