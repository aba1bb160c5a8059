"""mergekit configs as sources: where they may stand, what they refuse, and what they keep."""

import json

import numpy as np
import pytest
from harness import (
    graftfs,
    random_bf16,
    read_config,
    read_tensors,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 8, "hidden_size": 16}


def tensors(seed, layers=2, columns=16):
    shapes = {f"model.layers.{n}.mlp.up_proj.weight": (4, columns) for n in range(layers)}
    shapes |= {"model.embed_tokens.weight": (8, 16), "lm_head.weight": (8, 16)}
    return {name: random_bf16([seed, n], *shape) for n, (name, shape) in enumerate(shapes.items())}


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["base", "a", "b"]):
        write_model(tmp_path / name, tensors(seed), config=CONFIG)


def merge(*names, method="linear", **more):
    models = [{"model": name} for name in names]
    return {"merge_method": method, "models": models, "parameters": {"weight": 1}} | more


def passthrough(*spans):
    slices = [{"sources": [{"model": name, "layer_range": span}]} for name, span in spans]
    return {"merge_method": "passthrough", "slices": slices}


def exported(tmp_path, recipe, *flags):
    out = tmp_path / f"out-{len(list(tmp_path.glob('out-*')))}"
    graftfs("export", write_recipe(tmp_path / "recipe.json", recipe), out, *flags)
    return out


def test_a_config_is_a_source_wherever_one_goes(tmp_path):
    wanted = read_tree(exported(tmp_path, merge("a", "b")))
    write_recipe(tmp_path / "mean.yaml", merge("a", "b"))
    graft = {"graft": {"from": "./mean.yaml", "tensors": "*", "replace": True}}
    for recipe in [
        {"from": "./mean.yaml"},
        {"from": merge("a", "b")},
        merge("mean.yaml"),
        merge(merge("a", "b")),
        {"from": "a", "steps": [graft]},
    ]:
        assert read_tree(exported(tmp_path, recipe)) == wanted
    views = {"views": {"one": {"from": "a"}, "mean": {"from": merge("view:one", "b")}}}
    assert read_tree(exported(tmp_path, views, "--view", "mean")) == wanted
    assert wanted != read_tree(tmp_path / "a")


def test_step_flags_follow_a_config(tmp_path):
    out = exported(tmp_path, merge("a", "b"), "--layers", "1", "--cast", "f32")
    assert {dtype for dtype, _, _ in read_tensors(out).values()} == {"F32"}
    assert read_config(out)["num_hidden_layers"] == 1


def test_paths_start_at_the_config_or_the_working_folder(tmp_path):
    (tmp_path / "configs").mkdir()
    write_model(tmp_path / "configs" / "near+by", tensors(5), config=CONFIG)
    file = write_recipe(tmp_path / "configs" / "merge.yaml", merge("./a", "./near+by"))
    (tmp_path / "configs" / "a").mkdir()  # No model, and so not what is meant.
    [view] = report("plan", file)["views"]
    assert view["steps"][0]["notes"] == ["linear of 2 models, with the config of ./a"]
    write_model(tmp_path / "configs" / "a", tensors(6), config=CONFIG)
    assert f"./a could be {tmp_path}/configs/a or {tmp_path}/a" in refusal("plan", file)


@pytest.mark.parametrize(
    "config",
    [
        passthrough(("a", [0, 2]), ("b", [0, 2])) | {"dtype": "bfloat16"},
        merge("a", method="slerp", base_model="b", parameters={"t": [0, 1]}),
    ],
)
def test_what_needs_no_arithmetic_stays_a_copy(tmp_path, config):
    totals = report("plan", write_recipe(tmp_path / "merge.yaml", config))["bytes"]
    assert totals["computed"] == 0 and totals["in_place"] > 0


def test_a_merge_leaves_out_what_describes_the_bases_training(tmp_path):
    stale = ["README.md", "optimizer.pt", "rng_state_0.pth", "trainer_state.json"]
    for name in [*stale, "LICENSE"]:
        (tmp_path / "a" / name).write_text("{}")
    assert set(read_tree(exported(tmp_path, merge("a", "b")))) == {
        "LICENSE",
        "config.json",
        "model.safetensors",
    }
    assert set(stale) < set(read_tree(exported(tmp_path, {"from": "a", "steps": {"cast": "f16"}})))
    [note] = report("plan", "a", "--cast", "f16")["views"][0]["notes"]
    assert f": {', '.join(stale)} (as a flag" in note
    assert report("plan", "a")["views"][0]["notes"] == []


def test_buffers_and_mtp_heads_need_not_be_in_every_model(tmp_path):
    own = {"mtp.fc.weight": random_bf16(7, 4, 4), "counts": np.arange(3)}
    write_model(tmp_path / "base", tensors(0) | own, config=CONFIG)
    other = {"model.rotary_emb.inv_freq": np.ones(2, np.float32), "counts": np.arange(3)}
    write_model(tmp_path / "a", tensors(1) | other, config=CONFIG)
    found = read_tensors(exported(tmp_path, merge("a", base_model="base")))
    wanted = read_tensors(tmp_path / "base")
    assert found.keys() == wanted.keys() and all(found[name] == wanted[name] for name in own)
    [step] = report("plan", tmp_path / "recipe.json")["views"][0]["steps"]
    assert {each["tensor"] for each in step["left_alone"]} == {*own, *other}


def test_a_backbones_names_find_those_of_the_whole_model(tmp_path):
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors(2).items()}
    write_model(tmp_path / "bare", bare, config=CONFIG)
    assert read_tree(exported(tmp_path, merge("a", "bare"))) == read_tree(
        exported(tmp_path, merge("a", "b"))
    )


def without(name):
    return {key: tensor for key, tensor in tensors(3).items() if key != name}


UP = "model.layers.0.mlp.up_proj.weight"
MISFITS = {
    "deeper": (tensors(3, 3), {"num_hidden_layers": 3}, ["model.layers.2.mlp", "`slices`"]),
    "shallower": (tensors(3, 1), {"num_hidden_layers": 1}, ["model.layers.1.mlp", "`slices`"]),
    "wider": (tensors(3, columns=32), {}, [UP, "[4, 16] in a and [4, 32] in odd"]),
    "lacking": (without("lm_head.weight"), {}, ["no tensor 'lm_head.weight'", "view:NAME"]),
    "biased": (tensors(3) | {UP[:-6] + "bias": random_bf16(0, 4)}, {}, ["up_proj.bias", "`strip`"]),
    "foreign": (tensors(3), {"model_type": "gemma"}, ['"gemma"', "override_architecture"]),
    "packed": (tensors(3), {"quantization_config": {"quant_method": "awq"}}, ["`dequantize`"]),
}


@pytest.mark.parametrize("case", MISFITS)
def test_models_that_do_not_fit_are_refused_with_the_way_out(tmp_path, case):
    odd, changes, parts = MISFITS[case]
    write_model(tmp_path / "odd", odd, config=CONFIG | changes)
    message = refusal("plan", write_recipe(tmp_path / "merge.yaml", merge("a", "odd")))
    assert all(part in message for part in ["merge.yaml:1", *parts]), message


def test_a_tensor_of_one_layer_is_not_dropped_unseen(tmp_path):
    for name, layers in (("few", [0]), ("more", [0, 1])):
        extra = {f"model.layers.{n}.gate": random_bf16(n, 4) for n in layers}
        write_model(tmp_path / name, tensors(3) | extra, config=CONFIG)
    message = refusal("plan", write_recipe(tmp_path / "merge.yaml", merge("few", "more")))
    assert "more has the tensor 'model.layers.1.gate', which that layer of few lacks" in message


def test_another_rope_theta_is_pointed_out_under_either_name(tmp_path):
    write_model(tmp_path / "a", tensors(1), config=CONFIG | {"rope_theta": 1e6})
    write_model(
        tmp_path / "b", tensors(2), config=CONFIG | {"rope_parameters": {"rope_theta": 1e4}}
    )
    done = graftfs("plan", write_recipe(tmp_path / "merge.yaml", merge("a", "b")), "--strict")
    assert "b has another rope_parameters.rope_theta than a" in done.stderr


def test_a_config_that_is_named_twice_is_merged_once(tmp_path):
    for n in range(2, 12):
        earlier = [f"m{k}.yaml" if k > 1 else "ab"[k] for k in (n - 1, n - 2)]
        write_recipe(tmp_path / f"m{n}.yaml", merge(*earlier))
    assert len(report("plan", "m11.yaml")["views"][0]["steps"]) == 10


def test_the_files_step_takes_a_yaml_file_as_a_file(tmp_path):
    (tmp_path / "extra.yaml").write_text("any: text")
    out = exported(tmp_path, {"from": "a", "steps": {"files": {"from": "./extra.yaml"}}})
    assert (out / "extra.yaml").read_text() == "any: text"


def test_override_architecture_is_a_way_out(tmp_path):
    write_model(tmp_path / "odd", tensors(2), config=CONFIG | {"model_type": "mistral"})
    odd = {"model": "odd", "override_architecture": "LlamaForCausalLM"}
    assert read_tensors(exported(tmp_path, merge("a", odd))) == read_tensors(
        exported(tmp_path, merge("a", "b"))
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (merge("a", method="tise"), "did you mean 'ties'"),
        (merge("a", method="sce"), "does not have the merge_method 'sce'"),
        (merge("a", method="ties"), "ties needs a `base_model`"),
        (merge("a", "b", method="slerp", base_model="base"), "exactly 1 model beside the base"),
        (merge("a", method="model_stock", base_model="base"), "at least 2 models"),
        (merge("a", method="slerp", base_model="b"), "slerp needs `t`"),
        (merge("a", "b", parameters={"weight": 0}), "add up to zero"),
        (merge("a", parameters={"weight": "half"}), "expected a finite number"),
        (merge("a", parameters={"weight": [{"value": 1}, 2]}), "write this as `value: ...`"),
        (merge("a", dtype="int8"), "not one of bfloat16, float16 and float32"),
        (merge("a", steps=[]), "`steps` belongs in a recipe"),
        (merge("merge.yaml"), "merges itself"),
        (merge(), "either `models` or `slices`"),
        ({"models": [{"model": "a"}]}, "it needs a `merge_method`"),
        (merge("a") | {"models": ["a"]}, "write this as `- model: a`"),
        (passthrough(("a", [1, 3])), "a has 2 layers, and so no model.layers.2"),
        (passthrough(("a", [2, 1])), "layer_range is [first, last + 1]"),
        (passthrough(("a", [1, 1])), "none of these slices has a layer"),
        (
            merge("a", method="della", base_model="b", parameters={"weight": 1, "density": 0.9}),
            "make epsilon smaller",
        ),
        (
            {"merge_method": "linear", "modules": dict.fromkeys(["default", "eyes"], merge("a"))},
            "has no module 'eyes'",
        ),
    ],
)
def test_a_faulty_config_is_refused_with_its_cause(tmp_path, config, message):
    assert message in refusal("plan", write_recipe(tmp_path / "merge.yaml", config))


def test_what_mergekit_ignores_is_pointed_out(tmp_path):
    weights = [{"filter": "self_atn", "value": 2}, {"value": 1}]
    config = merge("a", "b", dtpye="float32", parameters={"weight": weights, "normalise": False})
    [view] = report("plan", write_recipe(tmp_path / "merge.yaml", config), "--strict")["views"]
    idle = [each["message"] for each in view["diagnostics"] if each["code"] == "no-effect"]
    for text, part in zip(idle, ["'dtype'?", "'normalize'?", "'self_atn'"], strict=True):
        assert part in text


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "della", "nearswap"])
def test_a_value_that_is_not_finite_is_an_error(tmp_path, method):
    for name, value in (("good", 1), ("bad", np.nan)):
        write_model(tmp_path / name, {"w": np.array([[0.5, value, 2]], np.float32)})
    parameters = {"weight": 1, "density": 0.5, "t": 0.5}
    config = merge("bad", method=method, base_model="good", parameters=parameters)
    message = refusal("export", write_recipe(tmp_path / "merge.yaml", config), tmp_path / "out")
    assert "NaN, infinity or overflow" in message and "bad/model.safetensors:w" in message


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_threshold_keeps_the_first_of_equal_values_across_parts(tmp_path, dtype):
    count = 5_000_003
    change = np.random.default_rng(0).integers(-3, 4, count).astype(dtype) / 8
    write_model(tmp_path / "zero", {"w": np.zeros(count, dtype)})
    write_model(tmp_path / "moved", {"w": change})
    rising, falling = (np.argsort(sign * np.abs(change), kind="stable") for sign in (1, -1))
    kept, outliers = int(0.55 * count), int(0.02 * count)
    for method, places in {
        "ties": falling[:kept],
        "breadcrumbs": rising[count - outliers - kept : count - outliers],
    }.items():
        parameters = {"weight": 1, "density": 0.55, "gamma": 0.02}
        config = merge("moved", method=method, base_model="zero", parameters=parameters)
        wanted = np.zeros(count, dtype)
        wanted[places] = change[places]
        found = read_tensors(exported(tmp_path, config))["w"][2]
        assert np.array_equal(np.frombuffer(found, dtype), wanted)


@pytest.mark.parametrize("method", ["dare_ties", "della", "slerp"])
def test_bytes_depend_on_neither_threads_nor_where_passes_are_cut(tmp_path, method):
    for seed, name in enumerate(["one", "two"]):
        write_model(tmp_path / name, {"w": random_bf16(seed, 2500, 1001)})
    parameters = {"weight": 1, "density": 0.5, "t": 0.3}
    config = merge("two", method=method, base_model="one", parameters=parameters)
    whole = read_tensors(exported(tmp_path, config, "--threads", 1))["w"][2]
    split = "split: {tensors: w, into: [x, y], sizes: [333, 2167]}"
    parts = read_tensors(exported(tmp_path, config, "--threads", 5, "--step", split))
    assert parts["x"][2] + parts["y"][2] == whole
    assert report("verify", tmp_path / "recipe.json")["faults"] == []


def test_the_manifest_holds_the_config_and_the_settings(tmp_path):
    config = merge("a", "b", parameters={"weight": "${w}"})
    out = exported(tmp_path, config, "--manifest", "--set", "w=0.5")
    manifest = json.loads((out / "graftfs-manifest.json").read_text())
    assert manifest["merge_configs"] == {"recipe.json": config} and manifest["set"] == {"w": 0.5}
