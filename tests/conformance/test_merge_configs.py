"""Configs of the kinds that people publish, on small models: mergekit's result, or a refusal."""

import merging
import peft
import pytest
import tiny_models
import torch
from harness import graftfs, mounted, read_config, read_tensors, refusal, report
from merging import assert_close, weights_of, with_graftfs, with_mergekit, write_config
from torch_models import tensors_in

ZIGZAG = """[{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]},
    {filter: mlp, value: [1, 0.5, 0.7, 0.3, 0]}, {value: 0.5}]"""

# Each has the structure of one of mergekit's examples, or of a config on a public model card.
DETERMINISTIC = {
    "example: linear": """
merge_method: linear
dtype: float16
models:
- {model: a, parameters: {weight: 1.0}}
- {model: b, parameters: {weight: 0.3}}
- {model: c, parameters: {weight: 0.5}}""",
    "example: gradient slerp": f"""
merge_method: slerp
base_model: a
dtype: float16
slices:
- sources: [{{model: a, layer_range: [0, 6]}}, {{model: b, layer_range: [0, 6]}}]
parameters:
  t: {ZIGZAG}""",
    "example: layers of two models": """
merge_method: passthrough
dtype: float16
slices:
- sources: [{model: a, layer_range: [0, 4]}]
- sources: [{model: b, layer_range: [3, 6]}]""",
    "example: ties": """
merge_method: ties
base_model: base
dtype: float16
parameters: {normalize: true, int8_mask: true}
models:
- {model: a, parameters: {density: [1, 0.7, 0.1], weight: 1.0}}
- {model: b, parameters: {density: 0.5, weight: [0, 0.3, 0.7, 1]}}
- {model: c, parameters: {density: 0.33, weight: [{filter: mlp, value: 0.5}, {value: 0}]}}""",
    "example: ties, not normalized": """
merge_method: ties
base_model: base
dtype: float16
parameters: {normalize: false, int8_mask: true}
models:
- {model: a, parameters: {density: 0.5, weight: 0.5}}
- {model: b, parameters: {density: 0.5, weight: 0.5}}""",
    "card: slerp with block lists": """
merge_method: slerp
base_model: a
dtype: bfloat16
slices:
- sources:
  - model: a
    layer_range:
    - 0
    - 6
  - model: base
    layer_range:
    - 0
    - 6
parameters:
  t:
  - filter: self_attn
    value:
    - 0
    - 0.25
    - 1
  - value: 0.5""",
    "card: one layer pruned": """
merge_method: passthrough
dtype: bfloat16
slices:
- sources: [{model: a, layer_range: [0, 2]}]
- sources: [{model: a, layer_range: [3, 6]}]""",
    "card: ties with the base among the models": """
merge_method: ties
base_model: base
tokenizer_source: "base"
dtype: float16
parameters: {normalize: true, int8_mask: true}
models: [{model: a, parameters: {weight: 1}}, {model: base, parameters: {weight: 1}}]""",
    "card: nothing but the base": """
merge_method: dare_ties
base_model: a
tokenizer_source: a
dtype: float16
parameters: {weight: 1, density: 1, normalize: true, int8_mask: true}
models: [{model: a, parameters: {weight: 1, density: 1}}]""",
    "card: slerp with keys that do nothing": """
merge_method: slerp
base_model: a
dtype: bfloat16
out_dtype: bfloat16
models: [{model: b, weight: 0.6}]
parameters: {normalize: true, rescale: true, t: 0.6}""",
    "card: ties of four": """
merge_method: ties
base_model: base
dtype: bfloat16
parameters: {normalize: true, int8_mask: true}
models:
- model: base  # It needs no parameters.
- {model: a, parameters: &half {density: 0.5, weight: 0.5}}
- {model: b, parameters: *half}
- {model: c, parameters: *half}
- {model: d, parameters: *half}""",
    "card: della that keeps all": """
merge_method: della
base_model: base
dtype: bfloat16
tokenizer_source: base
parameters: {density: 1, weight: 1, lambda: 0.9, normalize: true, int8_mask: true}
models:
- {model: a, parameters: {density: 1, weight: 1, lambda: 0.9}}
- {model: b, parameters: {density: 1, weight: 1, lambda: 0.9}}""",
    "card: nuslerp without a dtype": """
merge_method: nuslerp
tokenizer_source: a
models: [{model: a, parameters: {weight: 1.0}}, {model: b, parameters: {weight: 1.618}}]""",
    "card: nuslerp in F32": """
merge_method: nuslerp
dtype: float32
out_dtype: bfloat16
tokenizer: {source: b}
models:
- {model: a, parameters: {weight: [0.1, 0.3, 0.1]}}
- {model: b, parameters: {weight: [0.9, 0.7, 0.9]}}""",
}
RANDOM = {
    "card: dare_ties of three": """
merge_method: dare_ties
base_model: base
dtype: bfloat16
parameters: {int8_mask: true}
models:
- model: base
- {model: a, parameters: {density: 0.53, weight: 0.4}}
- {model: b, parameters: {density: 0.53, weight: 0.3}}
- {model: c, parameters: {density: 0.53, weight: 0.3}}""",
    "card: della_linear in a module": """
merge_method: della_linear
base_model: base
dtype: bfloat16
modules:
  default:
    slices:
    - sources:
      - layer_range: [0, 6]
        model: ./a
        parameters: {density: 0.5, epsilon: 0.4, weight: [0.9, 0.2, 0.95, 0.4]}
      - layer_range: [0, 6]
        model: b
        parameters: {density: 0.5, epsilon: 0.4, weight: [0.1, 0.9, 0.3]}
      - {layer_range: [0, 6], model: base}""",
}
REFUSED = {
    "example: arcee_fusion": (
        "{merge_method: arcee_fusion, base_model: a, models: [{model: a}, {model: b}]}",
        "does not have the merge_method 'arcee_fusion'",
    ),
    "card: a key twice": (
        """{merge_method: ties, base_model: a, models: [{model: a}, {model: b}],
        parameters: {weight: 0.6, weight: 0.4}}""",
        "the key 'weight' appears twice",
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    return merging.write_family(folder, dtype=torch.bfloat16, num_hidden_layers=6)


@pytest.mark.parametrize("case", DETERMINISTIC)
def test_a_mounted_config_gives_mergekits_model(root, tmp_path, mnt, case):
    theirs = with_mergekit(root, DETERMINISTIC[case], tmp_path / "theirs")
    wanted = tiny_models.load("llama", theirs)
    with mounted(write_config(root, DETERMINISTIC[case]), mnt, "--strict"):
        model = tiny_models.load("llama", mnt)
        assert_close(model.state_dict(), wanted.state_dict(), steps=2)
        assert tiny_models.distance(tiny_models.logits(model), tiny_models.logits(wanted)) < 0.03
        for key in ("num_hidden_layers", "dtype", "vocab_size", "tie_word_embeddings"):
            assert read_config(mnt)[key] == read_config(theirs)[key]


@pytest.mark.parametrize("case", RANDOM)
def test_a_random_config_moves_each_matrix_as_far_as_in_mergekit(root, tmp_path, case):
    base = weights_of(root / "base", "llama")
    ours, theirs = merging.both(root, RANDOM[case], tmp_path)
    for name in (name for name, weight in base.items() if weight.ndim == 2):
        found, wanted = (float((w[name] - base[name]).float().norm()) for w in (ours, theirs))
        assert found == pytest.approx(wanted, rel=0.06), name


def test_slices_of_no_layers_give_the_embedding_and_the_head(root, tmp_path):
    def sources(span, *names):
        return {"sources": [{"model": name, "layer_range": list(span)} for name in names]}

    slices = [
        sources((0, 0), "c"),
        sources((0, 2), "a", "b"),
        sources((1, 1), "a"),
        sources((2, 2), "d"),
    ]
    config = {"merge_method": "linear", "slices": slices, "parameters": {"weight": 1}}
    ours, theirs = merging.both(root, config, tmp_path)
    assert_close(ours, theirs, steps=2)
    assert ours["lm_head.weight"].equal(weights_of(root / "d", "llama")["lm_head.weight"])


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_built_is_refused_by_name(root, case):
    config, message = REFUSED[case]
    assert message in refusal("plan", write_config(root, config))


def test_parameters_take_the_nearest_level(root, tmp_path):
    config = """
merge_method: task_arithmetic
base_model: base
parameters: {weight: 0.1, lambda: [{filter: "*", value: [1, 0.5]}], normalize: [0.0, 1.0, 1.0]}
modules:
  default:
    parameters: {weight: [{filter: norm, value: 0.2}, {filter: mlp, value: []}]}
    slices:
    - parameters: {weight: [{filter: q_proj, value: 3e-1}]}
      sources:
      - {model: a, layer_range: [1, 4], parameters: {weight: [{filter: layers.2., value: 0.4}]}}
      - {model: b, layer_range: [3, 6]}
      - {model: base, layer_range: [0, 3]}
    - base_model: c
      sources: [{model: c, layer_range: [5, 6]}, {model: d, layer_range: [0, 1]}]"""
    assert_close(*merging.both(root, config, tmp_path), steps=0)


def test_a_model_with_an_adapter(root, tmp_path):
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_models.load("llama", root / "base"), settings)
    adapted.save_pretrained(root / "adapter")
    config = """
merge_method: task_arithmetic
base_model: base
models:
- {model: base+adapter, parameters: {weight: 0.5}}
- {model: {model: {path: a}, lora: adapter}, parameters: {weight: 0.25}}"""
    ours, theirs = merging.both(root, config, tmp_path)
    assert_close(ours, theirs, steps=1)


def test_slices_of_models_of_two_depths_keep_each_layers_kind(tmp_path):
    for name, depth in (("short", 3), ("long", 6)):
        tiny_models.make("gemma2", tmp_path / name, num_hidden_layers=depth, sliding_window=4)
    spans = [("short", [0, 3]), ("long", [3, 6])]
    slices = [{"sources": [{"model": name, "layer_range": span}]} for name, span in spans]
    ours = with_graftfs(tmp_path, {"merge_method": "passthrough", "slices": slices}, tmp_path / "o")
    short, long = (tiny_models.load("gemma2", tmp_path / name) for name in ("short", "long"))
    kinds = short.config.layer_types + long.config.layer_types[3:]
    assert read_config(ours)["layer_types"] == kinds
    wanted = tiny_models.make(
        "gemma2",
        tmp_path / "wanted",
        num_hidden_layers=6,
        sliding_window=4,
        layer_types=kinds,
    )
    sources = [*short.model.layers, *long.model.layers[3:], short.model.embed_tokens]
    targets = [*wanted.model.layers, wanted.model.embed_tokens, wanted.model.norm]
    for target, source in zip(targets, [*sources, long.model.norm], strict=True):
        target.load_state_dict(source.state_dict())
    assert torch.equal(
        tiny_models.logits(tiny_models.load("gemma2", ours)), tiny_models.logits(wanted)
    )


def test_modules_of_a_multimodal_model(tmp_path):
    eyes = tiny_models.FAMILIES["gemma3"][1]["vision_config"]
    eyes = eyes | {"vision_use_head": False, "num_hidden_layers": 2}
    root = merging.write_family(tmp_path, "gemma3", vision_config=eyes)
    config = """
merge_method: linear
parameters: {weight: 1}
modules:
  text_decoder:
    parameters: {weight: [{filter: mlp, value: 3}]}
    slices:
    - sources: [{model: a, layer_range: [0, 2], parameters: {weight: [1, 2]}},
                {model: b, layer_range: [0, 2]}]
  vision_tower:
    slices:
    - sources: [{model: c, layer_range: [1, 2]}]
    - sources: [{model: d, layer_range: [0, 2]}]
  multi_modal_projector:
    models: [{model: base}, {model: d}]"""
    assert_close(*merging.both(root, config, tmp_path, "gemma3"), steps=4)
    spans = [{"sources": [{"model": name, "layer_range": [0, 1]}]} for name in "ab"]
    sliced = with_graftfs(root, {"merge_method": "passthrough", "slices": spans}, tmp_path / "top")
    found, first = tensors_in(sliced), tensors_in(root / "a")
    assert all(found[n].equal(first[n]) for n in first if not n.startswith("language_model"))
    without = config.partition("  multi_modal")[0]
    assert "add `multi_modal_projector`" in refusal("plan", write_config(root, without))


TIES = {
    "all tied": ("a", "0.5", True),
    "a weight for a head that no model stores": (
        "a",
        "[{filter: lm_h, value: 2}, {value: 1}]",
        True,
    ),
    "one is untied": ("untied", "0.5", False),
}


@pytest.mark.parametrize("case", TIES)
def test_a_head_stays_tied_unless_a_model_has_its_own(tmp_path, case):
    other, weight, stays = TIES[case]
    root = merging.write_family(tmp_path, tie_word_embeddings=True)
    tiny_models.make("llama", root / "untied")
    config = f"""
merge_method: linear
base_model: base
models: [{{model: base, parameters: {{weight: 1}}}}, {{model: {other}}}]
parameters: {{weight: {weight}}}"""
    ours = with_graftfs(root, config, tmp_path / "ours")
    assert read_config(ours)["tie_word_embeddings"] == stays
    assert ("lm_head.weight" not in tensors_in(ours)) == stays
    theirs = tensors_in(with_mergekit(root, config, tmp_path / "theirs"))
    assert_close(tensors_in(ours), theirs, steps=4)
    model = tiny_models.load("llama", ours)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == stays


def test_a_random_merge_of_tied_models_stays_tied(tmp_path):
    root = merging.write_family(tmp_path, tie_word_embeddings=True)
    config = """{merge_method: dare_ties, base_model: base, models: [{model: a}],
        parameters: {weight: 1, density: 0.5}}"""
    model = tiny_models.load("llama", with_graftfs(root, config, tmp_path / "ours"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_merge_is_quantized_without_a_copy_between(root, tmp_path, mnt, cache, scheme):
    config = write_config(root, DETERMINISTIC["card: ties of four"])
    graftfs("export", config, tmp_path / "merged")
    graftfs("export", tmp_path / "merged", tmp_path / "in-turn", "--quantize", scheme)
    with mounted(config, mnt, "--quantize", scheme):
        found = read_tensors(mnt)
        answer = tiny_models.logits(tiny_models.load("llama", mnt))
        size = sum(shard.stat().st_size for shard in mnt.glob("*.safetensors"))
    assert found == read_tensors(tmp_path / "in-turn")
    assert sum(entry["bytes"] for entry in report("cache", "ls")["entries"]) < 1.2 * size
    wanted = tiny_models.logits(tiny_models.load("llama", tmp_path / "merged"))
    assert tiny_models.distance(answer, wanted) < 0.6
