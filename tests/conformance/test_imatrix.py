"""Files of llama-imatrix: how they are read, matched with weights, and followed through steps."""

import functools
import itertools
import re
import shutil
import types

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from gguf_models import (
    CORPUS,
    FAMILIES,
    edit_tensors,
    pack_experts,
    shared_family,
    stack_experts,
    write_family,
)
from harness import graftfs, read_config, read_tensors, refusal, report, write_recipe
from llama_cpp import ValueType, gguf
from quantized import differing
from safetensors.numpy import save_file

TEXT = " ".join(CORPUS)[:1000]
TOKENS = 64
W4 = {"scheme": "w4a16", "group_size": 32}
MLX = {"scheme": "mlx-q4", "group_size": 32}
GGUF = {"scheme": "gguf-q4_0"}
slow = functools.partial(pytest.param, marks=pytest.mark.nightly)
numbers = itertools.count()


def calibrate(model, out, *flags):
    text = out.with_name("corpus.txt")
    text.write_text(TEXT)
    sizes = ["-c", TOKENS, "-b", TOKENS, "--chunks", 1, "-t", 1, "--no-ppl"]
    llama_cpp.run("llama-imatrix", "-m", model, "-f", text, "-o", out, *sizes, *flags)
    return out


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A family's folder, its GGUF and its imatrix."""

    @functools.cache
    def make(family):
        folder = shared_family(tmp_path_factory.getbasetemp(), family.removesuffix("+stacks"))
        root = tmp_path_factory.mktemp("calibrated")
        if family.endswith("+stacks"):
            folder = shutil.copytree(folder, root / "stacked")
            edit_tensors(folder, stack_experts)
        model = root / "bf16.gguf"
        graftfs("export", folder, model, "--quantize", "gguf-bf16")
        imatrix = calibrate(model, root / "imatrix.gguf", "--process-output")
        return types.SimpleNamespace(folder=folder, gguf=model, imatrix=imatrix)

    return make


@pytest.fixture
def recipe(tmp_path):
    def write(source, *steps):
        return write_recipe(tmp_path / f"{next(numbers)}.json", {"from": source, "steps": steps})

    return write


def blocks_of(path):
    """Without their shapes, since llama-quantize writes a matrix of one row as a vector."""
    return {name: (kind, data) for name, (kind, _, data) in llama_cpp.read(path)[1].items()}


def weights_of(recipe):
    """The tensors of a recipe's export."""
    out = recipe.with_suffix("")
    graftfs("export", recipe, out)
    return blocks_of(*files) if (files := list(out.glob("*.gguf"))) else read_tensors(out)


def quantize(scheme, imatrix):
    return {"quantize": scheme | {"imatrix": imatrix}}


def last_step(recipe):
    return report("plan", recipe)["views"][0]["steps"][-1]


def without_entry(recipe):
    return {each["tensor"] for each in last_step(recipe)["no_imatrix_entry"]}


def read_imatrix(path):
    """The sums and the counts of each entry."""
    arrays = {each.name: np.array(each.data) for each in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in arrays if name.endswith(".counts")]
    return {name: (arrays[f"{name}.in_sum2"], arrays[f"{name}.counts"]) for name in names}


def write_imatrix(path, entries):
    keys = {
        "general.type": (ValueType.STRING, "imatrix"),
        "imatrix.datasets": (ValueType.STRING, ["text"]),
        "imatrix.chunk_count": (ValueType.UINT32, 1),
        "imatrix.chunk_size": (ValueType.UINT32, TOKENS),
    }
    tensors = {f"{name}.in_sum2": sums for name, (sums, _) in entries.items()}
    tensors |= {f"{name}.counts": counts for name, (_, counts) in entries.items()}
    return llama_cpp.write(path, keys, tensors)


# The converter cuts these by code, so its table has only their parts.
FIRST_PARTS = {
    "experts.gate_up_proj": "experts.up_proj",
    "block_sparse_moe.experts": "feed_forward.experts",
    "block_sparse_moe.input_linear": "mlp.experts.up_proj",
    "in_proj_qkvz": "in_proj_qkv",
}


def vectors_by_stored_name(made):
    """What the imatrix says of each stored weight, by the converter's own table of names."""
    config = read_config(made.folder)
    config = config.get("text_config", config)
    architecture = llama_cpp.read(made.gguf)[0]["general.architecture"][1]
    (kind,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table = gguf.get_tensor_name_map(kind, config["num_hidden_layers"])
    entries, vectors = read_imatrix(made.imatrix), {}
    for name in read_tensors(made.folder):
        expert = re.search(r"(?<=experts)\.(\d+)", name)
        module = re.sub(r"(?<=experts)\.\d+|\.weight$|(language|text)_model\.", "", name)
        parts = [module.replace(whole, part) for whole, part in FIRST_PARTS.items()]
        candidates = [table.get_name(each) for each in (module, *parts)]
        found = next((each for each in candidates if f"{each}.weight" in entries), None)
        if found is None:
            continue
        sums, counts = entries[f"{found}.weight"]
        counts = counts.reshape(-1, 1)
        means = np.where(counts > 0, sums.reshape(len(counts), -1) / np.maximum(counts, 1), 1)
        if found.endswith("ssm_out") and architecture.startswith("qwen35"):
            heads = (-1, config["linear_num_key_heads"], config["linear_value_head_dim"])
            means = means.reshape(heads).swapaxes(0, 1).reshape(1, -1)
        vectors[name] = means[int(expert[1])] if expert else means.squeeze()
    return vectors


def test_entries_are_the_inputs_that_transformers_gives_the_weights(calibrated):
    """This checks the test's own table, and its order of columns, for the next test."""
    made = calibrated("qwen3.5-moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(made.folder, dtype=torch.float32)
    seen = {}

    def note(name, _module, inputs):
        seen[f"{name}.weight"] = inputs[0].flatten(0, -2).square().mean(0).numpy()

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers.0." in name:
            module.register_forward_pre_hook(functools.partial(note, name))
    with torch.no_grad():
        model(torch.tensor([llama_cpp.token_ids(made.gguf, TEXT)[:TOKENS]]))
    vectors = vectors_by_stored_name(made)
    assert "model.layers.0.linear_attn.out_proj.weight" in seen
    for name, expected in seen.items():
        assert np.linalg.norm(vectors[name] - expected) < 0.05 * np.linalg.norm(expected), name


USUAL = ["qwen3.5-moe", "qwen3.5-moe+stacks", "deepseek-v3", "gpt-oss", "phi-3"]
EACH_FAMILY = USUAL + [slow(name) for name in FAMILIES if name not in USUAL]


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_weight_gets_its_entry(family, calibrated, recipe, tmp_path):
    made = calibrated(family)
    named = tmp_path / "named.safetensors"
    save_file(vectors_by_stored_name(made), named)
    for scheme in (W4, MLX):
        weighted = recipe(made.folder, quantize(scheme, made.imatrix))
        expected = weights_of(recipe(made.folder, quantize(scheme, named)))
        assert differing(weights_of(weighted), expected) == []
        in_layers = [name for name in without_entry(weighted) if ".layers.0." in name]
        assert [n for n in in_layers if not re.search("mtp|kv_b_proj|vision", n)] == []

    theirs = llama_cpp.quantize(made.gguf, tmp_path / "q.gguf", "q4_0", "--imatrix", made.imatrix)
    expected = blocks_of(theirs)
    assert differing(weights_of(recipe(made.folder, quantize(GGUF, made.imatrix))), expected) == []
    for source in (made.folder, made.gguf):
        ours = weights_of(recipe(source, quantize(GGUF, named)))
        # These two have other inputs than the stored weight that they are cut from.
        assert [n for n in differing(ours, expected) if not re.search("attn_[kv]_b", n)] == []


def test_the_older_form_and_the_recorded_keys(calibrated, tmp_path):
    made = calibrated("deepseek-v3")
    older = calibrate(made.gguf, tmp_path / "named-as.gguf", "--output-format", "dat")
    assert not older.read_bytes().startswith(b"GGUF")
    for imatrix in (older, made.imatrix):
        theirs = llama_cpp.quantize(made.gguf, tmp_path / "q.gguf", "q4_0", "--imatrix", imatrix)
        out = tmp_path / f"from-{imatrix.name}"
        graftfs("export", made.folder, out, "--quantize", "gguf-q4_0", "--imatrix", imatrix)
        (keys, tensors), (their_keys, expected) = llama_cpp.read(out), llama_cpp.read(theirs)
        assert differing(tensors, expected) == []
        their_keys["quantize.imatrix.file"] = (["STRING"], imatrix.name)
        their_keys["quantize.imatrix.dataset"] = (["STRING"], "corpus.txt")
        assert [name for name in differing(keys, their_keys) if "imatrix" in name] == []
        assert str(imatrix.parent).encode() not in out.read_bytes()


def test_counts_are_rounded_and_an_unseen_expert_gets_ones(calibrated, recipe, tmp_path):
    made = calibrated("gpt-oss")
    entries = read_imatrix(made.imatrix)
    counts = entries["blk.0.ffn_gate_exps.weight"][1]
    counts.flat[:3] = 0, 0, 3
    del entries["blk.1.attn_k.weight"]
    imatrix = write_imatrix(tmp_path / "edited.gguf", entries)
    theirs = llama_cpp.quantize(made.gguf, tmp_path / "q.gguf", "q4_0", "--imatrix", imatrix)
    # Later builds of llama-quantize round the counts.
    counts.flat[:3] = 0, 0.4, 2.5
    ours = weights_of(recipe(made.folder, quantize(GGUF, write_imatrix(imatrix, entries))))
    assert differing(ours, blocks_of(theirs)) == []


@pytest.mark.parametrize("entry", ["output.weight", "token_embd.weight"])
def test_a_tied_head_takes_either_entry(entry, calibrated, recipe, tmp_path):
    made = calibrated("qwen3")
    entries = read_imatrix(made.imatrix)
    entries[entry] = entries["blk.1.attn_q.weight"]
    imatrix = write_imatrix(tmp_path / "head.gguf", entries)
    for source, scheme in ((made.folder, MLX), (made.folder, GGUF), (made.gguf, GGUF)):
        assert len(without_entry(recipe(source, quantize(scheme, made.imatrix)))) == 1
        assert without_entry(recipe(source, quantize(scheme, imatrix))) == set()


def edited_entries(entries, order, experts=None):
    result = {name: entry for name, entry in entries.items() if not name.startswith("blk.")}
    for (new, old), (name, entry) in itertools.product(enumerate(order), entries.items()):
        if name.startswith(f"blk.{old}."):
            picked = [each[experts] for each in entry] if experts and "_exps" in name else entry
            result[name.replace(f"blk.{old}.", f"blk.{new}.")] = picked
    return result


@pytest.mark.parametrize(
    ("family", "order", "experts"),
    [
        ("qwen3.5-moe+stacks", [2, 0, 0, 3], [3, 0, 2]),
        ("deepseek-v3", [0, 2, 1, 2], [2, 0, 5, 3]),
        ("gpt-oss", [0, 1, 0, 1], [3, 1]),
        slow("qwen3.5-moe", [2, 0, 0, 3], [3, 2]),
        slow("mixtral", [1], [7, 0, 3]),
    ],
)
def test_entries_follow_layers_and_experts(family, order, experts, calibrated, recipe, tmp_path):
    made = calibrated(family)
    steps = [{"layers": {"order": order}}, {"experts": {"keep": experts}}]
    graftfs("export", recipe(made.folder, *steps), tmp_path / "edited")
    entries = edited_entries(read_imatrix(made.imatrix), order, experts)
    edited = write_imatrix(tmp_path / "edited.gguf", entries)
    for scheme in (W4, MLX, GGUF):
        expected = weights_of(recipe(tmp_path / "edited", quantize(scheme, edited)))
        followed = recipe(made.folder, *steps, quantize(scheme, made.imatrix))
        assert differing(weights_of(followed), expected) == []
    assert "as it was loaded" in " ".join(last_step(followed)["notes"])
    standing = recipe(made.folder, *steps, {"cast": "bf16"}, quantize(GGUF, edited))
    assert differing(weights_of(standing), expected) == []
    assert "as `experts` left it" in " ".join(last_step(standing)["notes"])


def test_entries_follow_through_views_and_a_conversion(calibrated, recipe, tmp_path):
    made = calibrated("qwen3.5-moe")
    last = quantize(GGUF, made.imatrix)
    views = {
        "swapped": {"from": made.folder, "steps": [{"layers": "1,2,0,3"}]},
        "gguf": {"from": "view:swapped", "steps": [{"quantize": "gguf-bf16"}]},
        "last": {"from": "view:gguf", "steps": [{"layers": "1,2,0,3"}, last]},
    }
    path = write_recipe(tmp_path / "views.json", {"views": views})
    graftfs("export", path, tmp_path / "last.gguf", "--view", "last")
    expected = weights_of(recipe(made.folder, {"layers": "2,0,1,3"}, last))
    assert differing(blocks_of(tmp_path / "last.gguf"), expected) == []


QKV = "model.layers.{n}.self_attn.qkv_proj.weight"
PARTS = ["part.{n}.q", "part.{n}.k", "part.{n}.v"]
FIRST, SECOND = (f"model.layers.{n}.self_attn.o_proj.weight" for n in (0, 1))
ROUND_TRIPS = {
    "rows": [
        {"split": {"tensors": QKV, "into": PARTS, "sizes": [256, 128, 128]}},
        {"concat": {"tensors": PARTS, "into": QKV}},
    ],
    "stacks": [
        {"stack": {"model.layers.{i}.mlp.down_proj.weight": "all"}},
        {"unstack": {"all": "model.layers.{i}.mlp.down_proj.weight"}},
    ],
    "names": [
        {"copy": {FIRST: "kept"}},
        {"strip": FIRST},
        {"rename": {"model.*": "other.*"}},
        {"rename": {"other.*": "model.*", "kept": FIRST}},
    ],
    "values": [
        {"cast": "f32"},
        {"scale": {"tensors": "*proj.weight", "value": 1}},
        {"cast": "bf16"},
    ],
}


@pytest.mark.parametrize("steps", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_entries_survive_steps_that_keep_the_columns(steps, calibrated, recipe):
    made = calibrated("phi-3")
    # After `layers`, the file no longer fits the model by name.
    first, last = {"layers": "1,0,1"}, quantize(W4, made.imatrix)
    expected = weights_of(recipe(made.folder, first, last))
    assert differing(weights_of(recipe(made.folder, first, *steps, last)), expected) == []


def test_entries_survive_changed_values_and_other_forms(calibrated, recipe, tmp_path):
    import peft

    made = calibrated("qwen3.5-moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(made.folder)
    config = peft.LoraConfig(r=2, target_modules=["out_proj", "q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    steps = [
        {"lora": tmp_path / "adapter"},
        {"blend": {"with": {str(made.folder): 0.5}}},
        {"quantize": {"scheme": "mlx-q8", "group_size": 32}},
        {"dequantize": "bf16"},
    ]
    graftfs("export", recipe(made.folder, *steps), tmp_path / "changed", "--for", "transformers")
    last = quantize(GGUF, made.imatrix)
    expected = weights_of(recipe(tmp_path / "changed", last))
    assert differing(weights_of(recipe(made.folder, *steps, last)), expected) == []


def test_new_weights_and_moved_columns_have_no_entry(calibrated, recipe, tmp_path):
    made = calibrated("phi-3")
    donor = write_family(tmp_path / "donor", "phi-3", seed=1)
    down = "model.layers.0.mlp.down_proj.weight"
    steps = [
        {"graft": {"from": donor, "tensors": FIRST, "replace": True}},
        {"permute": {"tensors": SECOND, "axes": [1, 0]}},
        {"split": {"tensors": down, "into": ["left", "right"], "axis": 1}},
        {"concat": {"tensors": ["right", "left"], "into": down, "axis": 1}},
    ]
    weighted = recipe(made.folder, *steps, quantize(W4, made.imatrix))
    assert without_entry(weighted) == {FIRST, SECOND, down}
    plain = weights_of(recipe(made.folder, *steps, {"quantize": W4}))
    changed = {name.rpartition(".")[0] for name in differing(weights_of(weighted), plain)}
    linear = {name.removesuffix("_scale") for name in plain if name.endswith("_scale")}
    assert {f"{module}.weight" for module in changed} == linear - {FIRST, SECOND, down}


def test_a_merge_and_a_base_are_models_of_their_own(calibrated, recipe):
    made = calibrated("phi-3")
    last = quantize(W4, made.imatrix)
    expected = weights_of(recipe(made.folder, last))
    for source in ({"mean": [made.folder] * 2}, {"path": made.gguf, "base": made.folder}):
        assert differing(weights_of(recipe(source, last)), expected) == []


def test_sources_in_other_forms(calibrated, recipe, tmp_path):
    """MLX has its own names for experts, and MXFP4 its own orientation."""
    for family, scheme in (("qwen3.5-moe", "mlx-q8"), ("gpt-oss", None)):
        made, source, plain = calibrated(family), tmp_path / family, tmp_path / f"plain-{family}"
        if scheme:
            step = {"quantize": {"scheme": scheme, "group_size": 32}}
            graftfs("export", recipe(made.folder, step), source, "--for", "mlx-lm")
        else:
            pack_experts(shutil.copytree(made.folder, source))
        steps, last = [{"experts": {"keep": [3, 1]}}], quantize(GGUF, made.imatrix)
        graftfs("export", source, plain, "--dequantize", "--for", "transformers")
        expected = weights_of(recipe(plain, *steps, last))
        ours = weights_of(recipe(source, *steps, {"dequantize": "bf16"}, last))
        assert differing(ours, expected) == []


@pytest.mark.usefixtures("package")
def test_python_takes_the_flag(calibrated, recipe):
    import graftfs as package

    made = calibrated("phi-3")
    expected = weights_of(recipe(made.folder, quantize({"scheme": "mlx-q4"}, made.imatrix)))
    with package.open(made.folder, "np", quantize="mlx-q4", imatrix=made.imatrix) as view:
        assert view.get_tensor(FIRST).tobytes() == expected[FIRST][2]


def test_plan_names_the_weights_without_an_entry(calibrated):
    made = calibrated("qwen3.5-moe")
    flags = ["--quantize", "gguf-q4_0", "--imatrix", made.imatrix]
    listed = graftfs("plan", made.folder, *flags).stdout.partition("without an entry")[2]
    assert "blk.4.nextn.eh_proj.weight" in listed and "blk.3." not in listed


def test_a_file_for_another_model_is_refused(calibrated, recipe, tmp_path):
    dense, sparse, latent = map(calibrated, ("qwen3", "gpt-oss", "deepseek-v3"))
    entries = read_imatrix(sparse.imatrix)

    def edited(*edits):
        return write_imatrix(tmp_path / f"{next(numbers)}.gguf", edited_entries(entries, *edits))

    attention = {n: each for n, each in read_imatrix(dense.imatrix).items() if "attn" in n}
    for made, imatrix, cause in [
        (sparse, edited([0]), "made for 1 layer, and the model has 2"),
        (sparse, edited([0, 1, 1]), "made for 3 layers, and the model has 2"),
        (sparse, edited([0, 1], [0, 1, 2]), "made for 3 experts, and the model has 4"),
        (dense, calibrated("phi-3").imatrix, "has 256 values, and"),
        (dense, write_imatrix(tmp_path / "moe.gguf", entries | attention), "no weight for"),
        (latent, dense.imatrix, "for another model"),
        (dense, dense.gguf, "not an imatrix"),
        (dense, dense.folder, "not an imatrix"),
        (dense, dense.folder / "model.safetensors", "as in a model"),
        (dense, dense.folder / "config.json", "not an imatrix"),
    ]:
        for scheme in (W4, GGUF):
            message = refusal("plan", recipe(made.folder, quantize(scheme, imatrix)))
            assert cause in message and imatrix.name in message, message
