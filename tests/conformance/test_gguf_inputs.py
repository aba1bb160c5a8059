"""Quantized GGUF files as sources, against llama.cpp's own tools."""

import json

import llama_cpp
import numpy as np
import pytest
from gguf_models import PROSE, write_family
from harness import diagnostic_codes, graftfs, refusal, report, write_recipe
from llama_cpp import Type, ValueType, gguf
from quantized import differing

CHANGED = ["blk.0.attn_v.weight", "blk.0.ffn_up_exps.weight", "blk.1.ffn_down_exps.weight"]
DEQUANTIZE, SAME = {"dequantize": "f32"}, {"quantize": "same"}


def nightly(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.nightly)


def flags(*steps):
    return [word for step in steps for word in ("--step", json.dumps(step))]


def scale(value, tensors=CHANGED):
    return {"scale": {"tensors": tensors, "value": value}}


def export(source, out, *steps):
    graftfs("export", source, out, "--force", "--strict", *flags(*steps))
    return out


def values(tensors, name):
    """With the weight's own scale."""
    kind, shape, data = tensors[name]
    rows = np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1)
    own = tensors.get(name.replace(".weight", ".scale"))
    factors = np.frombuffer(own[2], np.float32) if own else np.ones(1, np.float32)
    return gguf.dequantize(rows, Type[kind]) * factors.reshape(-1, *[1] * (len(shape) - 1))


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def logits(model, scratch):
    return llama_cpp.last_logits(model, PROSE, scratch)[0]


def rewritten(source, out, changes):
    keys, tensors = llama_cpp.read(source)
    typed = {name: (ValueType[kinds[-1]], value) for name, (kinds, value) in keys.items()}
    _, architecture = typed.pop("general.architecture")
    rows = {
        name: (Type[kind], np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1))
        for name, (kind, shape, data) in tensors.items()
    }
    return llama_cpp.write(out, typed, rows | changes, architecture)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Every token goes to both experts, so that rounding cannot change its route."""
    folder = tmp_path_factory.mktemp("inputs")
    source = write_family(folder / "source", "qwen3-moe", num_experts=2, moe_intermediate_size=256)
    return llama_cpp.convert(source, folder / "whole.gguf", "f32", "qwen2")


@pytest.fixture(scope="module")
def made(whole):
    def made(mix):
        out = whole.with_name(f"{mix}.gguf")
        return out if out.exists() else llama_cpp.quantize(whole, out, mix)

    return made


@pytest.fixture(scope="module")
def scaled(whole):
    """CHANGED is NVFP4, with a scale for each matrix. ggml's encoder takes half of the range."""
    tensors, changes = llama_cpp.read(whole)[1], {}
    for name in CHANGED:
        weight = values(tensors, name)
        factors = np.abs(weight).max((-2, -1), keepdims=True) / (6 * 224)
        changes[name] = weight / factors
        changes[name.replace(".weight", ".scale")] = factors.flatten()
        changes[name.replace(".weight", ".input_scale")] = factors.flatten() * 3
    floats = rewritten(whole, whole.with_name("scaled-floats.gguf"), changes)
    types = [word for name in CHANGED for word in ("--tensor-type", f"{name}=nvfp4")]
    return llama_cpp.quantize(floats, whole.with_name("scaled.gguf"), "q8_0", *types)


@pytest.mark.parametrize(
    ("mix", "noise"), [("q3_k_m", 0.2), nightly("iq4_xs", 0.1), nightly("q2_k", 0.35)]
)
def test_decoded_changed_and_stored_as_before(mix, noise, made, tmp_path):
    source = made(mix)
    keys, tensors = llama_cpp.read(source)
    plain = export(source, tmp_path / "plain.gguf", DEQUANTIZE, scale(-1.5))
    plain_keys, floats = llama_cpp.read(plain)
    assert plain_keys == keys | {"general.file_type": (["UINT32"], 0)}
    for name, (kind, _, data) in floats.items():
        expected = values(tensors, name) * np.float32(-1.5 if name in CHANGED else 1)
        assert kind == "F32" and data == expected.tobytes(), name

    ours = export(source, tmp_path / "ours.gguf", DEQUANTIZE, scale(-1.5), SAME)
    theirs = llama_cpp.read(llama_cpp.quantize(plain, tmp_path / "theirs.gguf", mix))[1]
    assert llama_cpp.read(ours)[0] == keys
    assert "`dequantize`" in refusal("plan", source, *flags(scale(-1.5)))
    assert differing(llama_cpp.read(ours)[1], tensors | {n: theirs[n] for n in CHANGED}) == []
    assert error(logits(ours, tmp_path), logits(plain, tmp_path)) < noise


def test_only_changed_tensors_are_stored(made, cache):
    source, steps = made("q3_k_m"), flags({"dequantize": "bf16"}, scale(2), SAME)
    graftfs("warm", source, *steps)
    tensors = llama_cpp.read(source)[1]
    changed = sum(len(tensors[name][2]) for name in CHANGED)
    stored = sum(path.stat().st_blocks * 512 for path in cache.rglob("*") if path.is_file())
    assert changed <= stored < changed + 64 * 1024 < source.stat().st_size / 2


@pytest.mark.parametrize(("dtype", "file_type"), [("bf16", 32), nightly("f16", 1)])
def test_a_decoded_file_answers_as_before(dtype, file_type, scaled, tmp_path):
    plain = export(scaled, tmp_path / "plain.gguf", {"dequantize": dtype})
    keys, tensors = llama_cpp.read(plain)
    assert keys["general.file_type"][1] == file_type
    assert not [name for name in tensors if name.endswith("scale")]
    assert {kind for kind, _, _ in tensors.values()} == {"F32", dtype.upper()}
    assert error(logits(plain, tmp_path), logits(scaled, tmp_path)) < 0.05
    (view,) = report("diff", scaled, plain, "--values", status=1)["views"]
    assert view["values"]["relative_rms"] < 0.01


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scaled", "q4_k_m"),
        nightly("q8_0", "q4_k_m"),
        nightly("q3_k_m", "q4_k_s"),
        nightly("iq4_xs", "q8_0"),
        nightly("q2_k", "bf16"),
    ],
)
def test_another_mix_is_that_of_llama_quantize(old, new, made, scaled, tmp_path):
    source, step = scaled if old == "scaled" else made(old), {"quantize": f"gguf-{new}"}
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", new, "--allow-requantize")
    keys, tensors = llama_cpp.read(theirs)
    for steps in ([step], [{"dequantize": "bf16"}, step]):
        own_keys, own = llama_cpp.read(export(source, tmp_path / "ours.gguf", *steps))
        assert own_keys == keys and differing(own, tensors) == []
    assert error(logits(tmp_path / "ours.gguf", tmp_path), logits(source, tmp_path)) < 0.4


def test_a_tensor_of_the_wanted_type_stays_a_copy(made):
    assert report("warm", made("q8_0"), "--dequantize", "--quantize", "gguf-q8_0")["files"] == []


@pytest.mark.nightly
def test_mxfp4_is_converted_only_once_it_is_decoded(whole, tmp_path):
    source = llama_cpp.quantize(whole, tmp_path / "source.gguf", "mxfp4_moe")
    theirs = llama_cpp.quantize(source, tmp_path / "theirs.gguf", "q4_0", "--allow-requantize")
    step = {"quantize": "gguf-q4_0"}
    graftfs("diff", theirs, export(source, tmp_path / "ours.gguf", DEQUANTIZE, step))
    assert llama_cpp.read(export(source, tmp_path / "ours.gguf", step))[1][CHANGED[1]][0] == "MXFP4"


def test_scales_are_folded_in_and_come_back(scaled, tmp_path):
    out, (keys, tensors) = tmp_path / "out.gguf", llama_cpp.read(scaled)
    floats = llama_cpp.read(export(scaled, out, DEQUANTIZE))[1]
    assert all(floats[name][2] == values(tensors, name).tobytes() for name in CHANGED)
    assert llama_cpp.read(export(scaled, out, DEQUANTIZE, SAME)) == (keys, tensors)
    swap = {"layers": "1,0"}
    moved = llama_cpp.read(export(scaled, out, swap))
    assert llama_cpp.read(export(scaled, out, DEQUANTIZE, swap, SAME)) == moved
    # Decoding does not hide that a weight has lost its scale.
    stripped = flags({"strip": "*_exps.scale"}, DEQUANTIZE, SAME)
    assert diagnostic_codes(scaled, *stripped) == ["missing-weights"]


@pytest.mark.parametrize(
    ("factor", "noise"), [(8, 1e-6), nightly(2**-12, 1e-6), nightly(1.3, 0.06)]
)
def test_a_changed_weight_gets_a_scale_that_holds_it(factor, noise, scaled, tmp_path):
    before = llama_cpp.read(scaled)[1]
    ours = export(scaled, tmp_path / "ours.gguf", DEQUANTIZE, scale(factor), SAME)
    after = llama_cpp.read(ours)[1]
    assert {name: each[:2] for name, each in after.items()} == {
        name: each[:2] for name, each in before.items()
    }
    assert not [name for name in differing(after, before) if name.endswith("input_scale")]
    assert all(error(values(after, n), factor * values(before, n)) < noise for n in CHANGED)
    if factor == 1.3:
        plain = export(scaled, tmp_path / "plain.gguf", DEQUANTIZE, scale(factor))
        assert error(logits(ours, tmp_path), logits(plain, tmp_path)) < 0.1


@pytest.mark.parametrize(
    ("kind", "factors"),
    [
        (Type.F8_E4M3, [0.001, 0.002]),
        nightly(Type.F8_E4M3, None),
        nightly(Type.F16, [0.001, 0.002]),
        nightly(Type.Q8_0, [0.001, 0.002]),
    ],
)
def test_other_types_with_and_without_scales(kind, factors, made, tmp_path):
    name, random = CHANGED[1], np.random.default_rng(0)
    if kind == Type.F8_E4M3:
        rows = random.integers(104, size=(2, 256, 256), dtype=np.uint8) | np.uint8([0, 128] * 128)
    else:
        rows = gguf.quantize(random.normal(size=(2, 256, 256)).astype(np.float32), kind)
    changes = {name: (kind, rows.view(np.uint8))}
    if factors:
        changes[name.replace(".weight", ".scale")] = np.float32(factors)
    source, out = rewritten(made("q8_0"), tmp_path / "source.gguf", changes), tmp_path / "out.gguf"
    expected = values(llama_cpp.read(source)[1], name)
    floats = llama_cpp.read(export(source, out, DEQUANTIZE))[1]
    assert np.array_equal(values(floats, name), expected) and name[:-6] + "scale" not in floats
    for last in (SAME, {"quantize": "gguf-q8_0"}):
        after = llama_cpp.read(export(source, out, DEQUANTIZE, scale(4, name), last))[1]
        assert after[name][0] == (kind.name if last == SAME else "Q8_0")
        assert error(values(after, name), 4 * expected) < (1e-3 if last == SAME else 0.01)


@pytest.mark.parametrize("kind", [Type.Q2_0, nightly(Type.TQ1_0)])
def test_a_type_without_an_encoder_can_be_skipped(kind, made, tmp_path):
    name = CHANGED[0]
    rows = gguf.quantize(np.random.default_rng(0).normal(size=(128, 256)).astype(np.float32), kind)
    source = rewritten(made("q8_0"), tmp_path / "source.gguf", {name: (kind, rows)})
    message = refusal("plan", source, *flags(DEQUANTIZE, scale(2), SAME))
    assert name in message and kind.name in message and "skip" in message
    skip = {"quantize": {"scheme": "same", "skip": name}}
    after = llama_cpp.read(export(source, tmp_path / "out.gguf", DEQUANTIZE, scale(2), skip))[1]
    assert after[name][2] == (2 * gguf.dequantize(rows, kind)).tobytes()


def test_rotated_weights_stay_listed(made, tmp_path):
    listed = {"prism.hadamard.version": 1, "prism.hadamard.weight_names": CHANGED}
    recipe = {"from": str(made("q8_0")), "output": {"metadata": listed}}
    source = export(write_recipe(tmp_path / "recipe.yaml", recipe), tmp_path / "source.gguf")
    for steps in ([DEQUANTIZE], [DEQUANTIZE, scale(2), SAME]):
        keys = llama_cpp.read(export(source, tmp_path / "out.gguf", *steps))[0]
        assert sorted(keys["prism.hadamard.weight_names"][1]) == CHANGED


def test_a_type_with_a_grid_is_only_moved(made, tmp_path):
    name = "blk.1.attn_k.weight"
    rows = np.random.default_rng(0).integers(64, size=(128, 110), dtype=np.uint8)
    source = rewritten(made("q8_0"), tmp_path / "source.gguf", {name: (Type.IQ3_S, rows)})
    for step in (DEQUANTIZE, {"quantize": "gguf-q4_0"}):
        message = refusal("plan", source, *flags(step))
        assert name in message and "IQ3_S" in message
    some = {"dequantize": {"tensors": CHANGED}}
    after = llama_cpp.read(export(source, tmp_path / "out.gguf", some, scale(2), SAME))[1]
    assert after[name] == ("IQ3_S", [128, 256], rows.tobytes())


@pytest.mark.parametrize("where", ["block", nightly("tensor")])
def test_a_scale_that_is_nan_is_refused(where, made, tmp_path):
    name = CHANGED[0]
    rows = gguf.quantize(np.ones((128, 256), np.float32), Type.Q8_0)
    changes = {name: (Type.Q8_0, rows)}
    if where == "block":
        rows[77, 34:36] = np.float16([np.nan]).view(np.uint8)
    else:
        changes[name.replace(".weight", ".scale")] = np.float32([np.nan])
    source = rewritten(made("q8_0"), tmp_path / "source.gguf", changes)
    assert name in refusal("export", source, tmp_path / "out.gguf", "--dequantize")
