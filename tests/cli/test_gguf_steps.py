"""What goes with the tensors of a GGUF file through the steps, and what is said of the result."""

import json

import llama_cpp
import numpy as np
import pytest
from harness import diagnostic_codes, graftfs, refusal, report
from llama_cpp import Type, ValueType, values_of

TYPES = {bool: ValueType.BOOL, int: ValueType.UINT32, str: ValueType.STRING}
SIZES = {
    "embedding_length": 64,
    "feed_forward_length": 128,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
}
ATTENTION = {"attn_norm": (64,), "ffn_norm": (64,), "attn_q": (64, 64), "attn_output": (64, 64)}
ATTENTION |= {"attn_k": (32, 64), "attn_v": (32, 64)}
DENSE = {"ffn_gate": (128, 64), "ffn_up": (128, 64), "ffn_down": (64, 128)}
EXPERTS = {f"{kind}_exps": (4, *shape) for kind, shape in DENSE.items()} | {"ffn_gate_inp": (4, 64)}
UP, HADAMARD = "blk.0.ffn_up", "prism.hadamard."


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def write(tmp_path):
    """Writes a whole model. Keys that start with a dot are the architecture's."""

    def write(architecture="llama", blocks=2, keys=None, more=None, kinds=DENSE):
        own = {f".{key}": value for key, value in SIZES.items()} | {".block_count": blocks}
        typed = {
            (architecture + key if key[0] == "." else key): (
                TYPES[type(value[0] if isinstance(value, list) else value)],
                value,
            )
            for key, value in (own | {"tokenizer.ggml.tokens": ["a", "b"]} | (keys or {})).items()
        }
        shapes = {"token_embd": (2, 64), "output": (2, 64), "output_norm": (64,)}
        for block in range(blocks):
            shapes |= {f"blk.{block}.{kind}": shape for kind, shape in (ATTENTION | kinds).items()}
        tensors = {f"{name}.weight": ones(*shape) for name, shape in shapes.items()} | (more or {})
        path = tmp_path / f"{len(list(tmp_path.glob('*.gguf')))}.gguf"
        return llama_cpp.write(path, typed, tensors, architecture)

    return write


def flags(*steps):
    return [word for step in steps for word in ("--step", json.dumps(step, default=str))]


def result(source, *steps):
    """The values of the keys, and the tensors."""
    (out := source.with_name("out")).mkdir(exist_ok=True)
    graftfs("export", source, out / "out.gguf", "--force", *flags(*steps))
    keys, tensors = llama_cpp.read(out / "out.gguf")
    return values_of(keys), tensors


def graft(donor, tensors, **more):
    return {"graft": {"from": donor, "tensors": tensors, "replace": True, **more}}


def test_scales_go_with_their_weight(write):
    def scales(source, *steps):
        return {
            name: np.frombuffer(data, np.float32).item()
            for name, (_, _, data) in result(source, *steps)[1].items()
            if name.endswith("scale")
        }

    def at(*modules):
        return {f"{m}.{k}": v for m in modules for k, v in [("scale", 2), ("input_scale", 3)]}

    plain, weight = write(), f"{UP}.weight"
    scaled = write(more={name: ones(1) * value for name, value in at(UP).items()})
    other = write(more={f"{UP}.scale": ones(1) * 5})
    gate = "blk.0.ffn_gate"
    assert scales(scaled, {"strip": weight}) == scales(scaled, graft(plain, weight)) == {}
    assert scales(scaled, {"keep": weight}) == scales(plain, graft(scaled, weight)) == at(UP)
    assert scales(scaled, graft(other, weight)) == {f"{UP}.scale": 5}
    assert scales(plain, graft(scaled, weight, rename={weight: f"{gate}.weight"})) == at(gate)
    assert scales(scaled, {"rename": {weight: f"{gate}.weight", f"{gate}.weight": weight}}) == at(
        gate
    )
    assert scales(scaled, {"copy": {weight: "spare.weight"}}) == at(UP, "spare")
    assert scales(scaled, {"layers": "1,0,0"}) == at("blk.1.ffn_up", "blk.2.ffn_up")
    assert diagnostic_codes(scaled, *flags({"strip": "*.scale"})) == ["missing-weights"]
    assert diagnostic_codes(scaled, *flags({"strip": "*.scale"}, graft(plain, weight))) == []


@pytest.mark.parametrize(("kind", "width"), [(Type.Q2_0, 18), (Type.F8_E4M3, 64)])
def test_the_newest_types_are_moved(kind, width, write):
    codes = np.random.default_rng(0).integers(64, size=(128, width), dtype=np.uint8)
    source = write(more={f"{UP}.weight": (kind, codes)})
    moved = result(source, {"layers": "1,0"})[1]["blk.1.ffn_up.weight"]
    assert moved == (kind.name, [128, 64], codes.tobytes())
    graftfs("verify", source)


def test_a_fused_weight_counts_among_the_values_of_a_mix(write):
    def finer(kind):
        tensors = {f"blk.{block}.{kind}.weight": ones(4, 256) for block in range(8)}
        [view] = report("ls", write("qwen35", 8, more=tensors), "--quantize", "gguf-q4_k_m")[
            "views"
        ]
        return [each["dtype"] for each in view["tensors"] if each["name"] in tensors]

    assert finer("attn_qkv_gate") == finer("attn_qkv") and "Q6_K" in finer("attn_qkv")


def test_a_new_block_brings_its_entry_in_each_list(write):
    key, kinds = ".attention.recurrent_layers", [True, True, True, False]
    head = {"blk.4.nextn.eh_proj.weight": ones(64, 128)}
    bare = write("qwen35", 4, {key: kinds, ".feed_forward_length": [1, 2, 3, 4]})
    # Older converters write no list.
    for listed in ({key: [*kinds, False]}, {}):
        donor = write("qwen35", 5, {".nextn_predict_layers": 1} | listed, head)
        keys, _ = result(bare, graft(donor, "blk.4.*"))
        assert keys[f"qwen35{key}"] == [*kinds, False] and keys["qwen35.nextn_predict_layers"] == 1
        assert keys["qwen35.feed_forward_length"] == [1, 2, 3, 4, 128]
    keys, _ = result(bare, {"copy": {"blk.1.*": "blk.4.*"}})
    assert keys[f"qwen35{key}"] == [*kinds, True]
    keys, _ = result(bare, {"strip": "blk.0.*"}, {"rename": {"blk.3.*": "blk.0.*"}})
    assert keys["qwen35.feed_forward_length"] == [4, 2, 3]
    listing = write(keys={".attention.rope_pattern": [True, False]})
    assert "broken-result" in refusal("plan", listing, *flags(graft(write(blocks=3), "blk.2.*")))


WINDOW, PATTERN = {".attention.sliding_window": 8}, ".attention.sliding_window_pattern"


@pytest.mark.parametrize(
    ("architecture", "keys", "order"),
    [
        ("qwen35", {}, "0-3,3"),
        ("qwen35", {}, "0-2"),
        ("gemma3", WINDOW, "5,0-4"),
        ("gemma2", {}, "1-5"),
        ("smollm3", {}, "0,3"),
        ("deepseek2", {".leading_dense_block_count": 1}, "1,0"),
        ("ernie4_5-moe", {".interleave_moe_layer_step": 2}, "1-5"),
        ("gemma4", {".attention.shared_kv_layers": 2}, "0-4"),
    ],
)
def test_an_order_that_the_keys_cannot_describe_is_refused(architecture, keys, order, write):
    source = write(architecture, 6, keys)
    if architecture == "gemma2":  # llama.cpp loads it only with a tied head.
        untied, source = source, source.with_name("tied.gguf")
        graftfs("export", untied, source, "--strip", "output.weight", "--allow", "missing-weights")
    assert "broken-result" in refusal("plan", source, "--layers", order)
    assert "broken-result" not in diagnostic_codes(source, "--layers", "0-5")


def test_gemmas_windows_follow_as_a_period_or_a_list(write):
    source, order = write("gemma3", 6, WINDOW), {"layers": "0,1,5,3,4,5"}
    assert result(source, order)[0][f"gemma3{PATTERN}"] == 3
    # Ollama reads no period, and llama.cpp b9222 no list.
    listed = write("gemma3", 6, WINDOW | {PATTERN: [True] * 5 + [False]})
    for model, steps, loaders in [(listed, [], 0), (source, [order], 1), (listed, [order], 2)]:
        assert diagnostic_codes(model, *flags(*steps)).count("loader-misreads") == loaders
    assert result(listed, {"layers": "5,0,1"})[0][f"gemma3{PATTERN}"] == [False, True, True]


def test_keys_that_name_tensors_follow_them(write):
    def rotated(size, *names):
        keys = {"version": 1, "block_size": size, "weight_names": [f"{n}.weight" for n in names]}
        return {HADAMARD + key: value for key, value in keys.items()}

    def keys_after(source, *steps, lead=HADAMARD):
        return {key: value for key, value in result(source, *steps)[0].items() if lead in key}

    extra = {"general.tensor_extra.name": [f"{UP}.weight"], "general.tensor_extra.prec_a4": [False]}
    plain, source = write(), write(keys=rotated(64, UP) | extra)
    later = "blk.1.ffn_up"
    assert keys_after(source, {"layers": "1,0,0"}) == rotated(64, later, "blk.2.ffn_up")
    assert keys_after(source, {"layers": "1,0"}, lead="_extra.") == extra | {
        "general.tensor_extra.name": [f"{later}.weight"]
    }
    assert keys_after(plain, graft(source, "blk.0.*")) == rotated(64, UP)
    assert keys_after(source, graft(plain, "blk.0.*")) == keys_after(source, {"layers": "1"}) == {}
    assert keys_after(source, graft(write(keys=rotated(64, later)), "blk.1.*")) == rotated(
        64, UP, later
    )
    for step in (graft(write(keys=rotated(32, later)), "blk.1.*"), {"copy": {f"{UP}.*": "x.*"}}):
        assert "rotated-weights" in refusal("plan", source, *flags(step))


@pytest.mark.parametrize("architecture", ["llama", "unheard-of"])
def test_missing_weights_and_wrong_shapes_are_reported(architecture, write):
    bias = {"blk.0.attn_q.bias": ones(64)}
    source = write(architecture, keys={".expert_count": 4}, more=bias, kinds=EXPERTS)
    assert diagnostic_codes(source, "--for", "llama.cpp") == []
    patterns = ["blk.*", "token_embd.*", "*_exps.*", "blk.*.ffn_*", "output.weight", "*.bias"]
    for pattern in patterns + ["*.attn_v.*", "output_norm.*"] * (architecture == "llama"):
        assert "missing-weights" in diagnostic_codes(source, "--strip", pattern), pattern
    assert "missing-weights" in refusal("plan", source, "--strip", "blk.*", "--for", "llama.cpp")
    assert diagnostic_codes(source, *flags({"strip": "output.*"}, graft(source, "output.*"))) == []

    faults = [{"keys": {".embedding_length": 32}}, {"more": {"blk.1.ffn_down.weight": ones(8192)}}]
    if architecture == "llama":
        faults += [
            {"keys": {".attention.head_count_kv": 4}},
            {"keys": {".feed_forward_length": [128, 64]}},
        ]
    for fault in faults:
        assert diagnostic_codes(write(architecture, **fault)) == ["weight-shape"], fault


def test_files_that_are_meant_to_be_partial_get_no_warning(tmp_path):
    keys = {f"llama.{key}": (ValueType.UINT32, 2) for key in ("block_count", "embedding_length")}
    factor = {"blk.0.attn_q.weight.lora_a": ones(2, 2)}
    for name, more, tensors in [
        ("vocabulary", {}, {}),
        (
            "adapter",
            {
                "general.type": (ValueType.STRING, "adapter"),
                "llama.block_count": (ValueType.UINT32, 1),
            },
            factor,
        ),
    ]:
        assert (
            diagnostic_codes(llama_cpp.write(tmp_path / f"{name}.gguf", keys | more, tensors)) == []
        )
