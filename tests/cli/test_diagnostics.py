"""The codes in `plan --json`, and what the options make of them."""

import re

import pytest
from harness import (
    ROOT,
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


def test_the_manual_explains_every_code():
    codes = re.findall(
        r'"([a-z-]+)",\s+Severity::(\w+)', (ROOT / "overlay/diagnostic.h").read_text()
    )
    sections = (ROOT / "docs/diagnostics.md").read_text().split("\n## ")
    headings = {
        "Note": ["Notes"],
        "Advice": ["Advice", "Always refused"],
        "Warning": ["A broken view"],
        "Error": ["Always refused"],
    }
    assert len(codes) > 30
    for code, severity in codes:
        homes = [section.split("\n")[0] for section in sections if f"`{code}`" in section]
        assert len(homes) == 1 and homes[0] in headings[severity], code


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
    assert diagnostic_codes(own, *step) == ["configs-differ"]
    graftfs("export", own, tmp_path / "out", *step, "--strict")
    assert read_tensors(tmp_path / "out") == {"model.norm.weight": random_bf16(2, 8)}
