"""GPTQ, AWQ and AutoRound, as auto-round writes and reads them."""

import copy
import gc
import json
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from auto_round import AutoRound
from auto_round.export.export_to_awq.utils import WQLinear_GEMM
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from downloads import DECODE, SAME, assert_comes_back, decoded, distance, loaded, logits_of, saved
from gguf_models import edit_config, write_family
from harness import graftfs, read_config, refusal
from quantized import exported, recipe
from transformers.quantizers.quantizers_utils import should_convert_module

MODELS = transformers.AutoModelForCausalLM
MIXED = {
    "model.layers.1.mlp.down_proj": {"bits": 8},
    "model.layers.0.mlp.down_proj": {"bits": 16},
    "o_proj": {"bits": 2},
}
RUNS = {
    "gptq": ("auto_gptq", {"sym": True, "layer_config": MIXED}),
    "auto-round": ("auto_round", {"sym": True, "layer_config": MIXED}),
    "awq": (
        "auto_awq",
        {"sym": False, "layer_config": {"model.layers.0.mlp.down_proj": {"bits": 16}}},
    ),
    "auto-round as awq": ("auto_round", {"sym": False}),
    "auto-round in 3 bits": ("auto_round", {"sym": False, "bits": 3}),
}
EACH_RUN = [pytest.param(run, marks=[pytest.mark.nightly] * (" " in run)) for run in RUNS]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Each folder is a whole run of auto-round, on a family with biases."""
    root = tmp_path_factory.mktemp("auto-round")
    base = write_family(
        root / "base",
        "qwen2",
        dtype=torch.float16,
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=128,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)

    class Folders(dict):
        def __missing__(self, name):
            kind, options = RUNS[name]
            options = copy.deepcopy({"bits": 4, "group_size": 32} | options)
            gc.freeze()  # It collects garbage after each layer, which would take most of its time.
            try:
                model = MODELS.from_pretrained(base)
                run = AutoRound(
                    model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options
                )
                run.quantize_and_save(str(root / name), format=kind)
            finally:
                gc.unfreeze()
            return self.setdefault(name, next((root / name).rglob("config.json")).parent)

    return Folders(base=base)


def with_awq_layers(folder):
    """No loader runs AWQ on a CPU, so this puts auto-round's layers where transformers would."""
    config = transformers.AutoConfig.from_pretrained(folder)
    settings = config.__dict__.pop("quantization_config")
    model = MODELS.from_config(config, dtype=torch.float16)
    plain = settings.get("modules_to_not_convert", ["lm_head"])
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and should_convert_module(name, plain):
            sides = layer.in_features, layer.out_features
            packed = WQLinear_GEMM(4, settings["group_size"], *sides, layer.bias is not None, "cpu")
            model.set_submodule(name, packed)
    model.load_state_dict(loaded(folder))
    return model


def by_auto_round(folder):
    if "awq" in json.dumps(read_config(folder)["quantization_config"]):
        return with_awq_layers(folder)
    settings = transformers.AutoRoundConfig(backend="torch")
    model, report = MODELS.from_pretrained(
        folder,
        quantization_config=settings,
        dtype=torch.float16,
        device_map="cpu",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert all(name.endswith(".g_idx") for name in report["unexpected_keys"])
    return model


def weight_of(layer, columns):
    """What the library's layer multiplies by."""
    layer.bias = None
    with torch.no_grad():
        return layer(torch.eye(columns, dtype=torch.float16)[None])[0].T.float()


def assert_read_alike(folder, scratch):
    ours = decoded(folder, scratch / "decoded")
    layers = {k: v for k, v in by_auto_round(folder).named_modules() if hasattr(v, "qweight")}
    assert {f"{name}.qweight" for name in layers} == {
        name for name in loaded(folder) if name.endswith(".qweight")
    }
    for name, layer in layers.items():
        weight = ours[f"{name}.weight"]
        assert torch.equal(weight, weight_of(layer, weight.shape[1])), name
    return ours


@pytest.mark.parametrize("run", EACH_RUN)
def test_a_model_decodes_as_auto_round_reads_it_and_comes_back(written, tmp_path, run):
    assert_read_alike(written[run], tmp_path)
    plain = MODELS.from_pretrained(tmp_path / "decoded", dtype=torch.float32)
    assert distance(logits_of(plain), logits_of(by_auto_round(written[run]))) < 0.01
    assert_comes_back(written[run], tmp_path)
    differences = graftfs("diff", written[run], written["base"], "--values", status=1).stdout
    assert "shape" not in differences


@pytest.mark.parametrize("run", EACH_RUN)
def test_changed_weights_are_encoded_for_auto_round(written, tmp_path, run):
    change = {"scale": {"tensors": "*_proj.weight", "value": -1.5}}
    ours = assert_read_alike(
        exported(tmp_path / "same", written[run], DECODE, change, SAME), tmp_path
    )
    for name, weight in decoded(written[run], tmp_path / "before").items():
        if name.endswith("down_proj.weight"):
            assert distance(ours[name], -1.5 * weight) < (0.25 if "3 bits" in run else 0.12)


@pytest.mark.parametrize("run", EACH_RUN)
def test_a_slight_change_leaves_the_weights_on_their_grid(written, tmp_path, run):
    change = {"scale": {"tensors": "*_proj.weight", "value": 1.00001}}
    ours = assert_read_alike(
        exported(tmp_path / "same", written[run], DECODE, change, SAME), tmp_path
    )
    for name, weight in decoded(written[run], tmp_path / "before").items():
        if name.endswith("_proj.weight"):
            assert distance(ours[name], weight) < 0.01, name


@pytest.mark.parametrize("run", ["gptq", "auto-round", "awq"])
@pytest.mark.parametrize(
    "steps",
    [
        [{"layers": "1,0,1"}],
        pytest.param([DECODE, {"layers": "1,1,0"}, SAME], marks=pytest.mark.nightly),
        [
            {
                "dequantize": {
                    "to": "f16",
                    "tensors": ["*.1.self_attn.o_proj.weight", "*.down_proj.weight"],
                }
            }
        ],
    ],
    ids=["layers", "layers between", "partly decoded"],
)
def test_the_config_follows_the_modules(written, tmp_path, run, steps):
    graftfs("plan", recipe(tmp_path, written[run], *steps), "--strict")
    out = exported(tmp_path / "out", written[run], *steps)
    assert_read_alike(out, tmp_path)
    assert read_config(out, "quantization_config.json") == read_config(out)["quantization_config"]


def test_a_rule_that_only_python_reads_is_replaced(written, tmp_path):
    source = shutil.copytree(written["gptq"], tmp_path / "source")
    rules = {
        r"-:^(?!.*\.1\.).*down_proj": {},
        r"+:^(?!.*\.0\.).*down_proj": {"bits": 8},
        "+:.*o_proj": {"bits": 2},
    }
    edit_config(source, lambda config: config["quantization_config"].update(dynamic=rules))
    assert_read_alike(source, tmp_path)
    assert_read_alike(exported(tmp_path / "out", source, {"layers": "1,0"}), tmp_path)


def test_the_blocks_follow_a_rename(written, tmp_path):
    out = exported(
        tmp_path / "out", written["auto-round"], {"rename": {"model.layers.*": "model.blocks.*"}}
    )
    settings = read_config(out)["quantization_config"]
    assert settings["block_name_to_quantize"] == "model.blocks"
    assert settings["extra_config"]["model.blocks.1.mlp.down_proj"]["bits"] == 8
    assert settings["extra_config"]["model.blocks.0.mlp.down_proj"]["bits"] == 16


@pytest.mark.nightly
def test_gptq_becomes_the_gguf_that_llama_cpps_converter_makes(written, tmp_path):
    """The converter reads one width, and multiplies in F32."""
    source = exported(
        tmp_path / "source",
        written["gptq"],
        {"dequantize": {"to": "f16", "tensors": ["*.o_proj.weight", "*.down_proj.weight"]}},
    )
    theirs = llama_cpp.read(llama_cpp.convert(source, tmp_path / "theirs.gguf", "f16", "qwen2"))[1]
    graftfs("export", written["gptq"], tmp_path / "ours.gguf", "--quantize", "gguf-f16")
    ours = llama_cpp.read(tmp_path / "ours.gguf")[1]
    assert ours.keys() == theirs.keys()
    for name, (_, _, content) in theirs.items():
        assert np.array_equal(
            np.frombuffer(ours[name][2], np.uint8), np.frombuffer(content, np.uint8)
        ), name


def packed_layer(bits, group_size, module=qlinear_torch_zp, rows=96, columns=256, zero=None):
    """The library packs random codes. Returns its layer."""
    torch.manual_seed(bits)
    width = columns if group_size == -1 else group_size
    scales = (torch.rand(rows, columns // width) / 50 + 0.01).half().float()
    zeros = (
        torch.randint(1, 2**bits, scales.shape) if zero is None else torch.full(scales.shape, zero)
    )
    linear = torch.nn.Linear(columns, rows, bias=False)
    codes = torch.randint(0, 2**bits, (rows, columns)) - zeros.repeat_interleave(width, 1)
    linear.weight.data = codes * scales.repeat_interleave(width, 1)
    if module is None:
        return WQLinear_GEMM.from_linear(
            linear,
            bits,
            width,
            scales=scales.T.contiguous(),
            zeros=zeros.T.contiguous(),
            device="cpu",
        )
    layer = module.QuantLinear(bits, group_size, columns, rows, False, g_idx=True)
    layer.device = "cpu"
    layer.pack(linear, scales, zeros, device="cpu")
    return layer


def parts_of(layer):
    return {f"a.{name}": tensor for name, tensor in layer.state_dict().items()}


def gptq(**settings):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False} | settings


def assert_decodes(folder, layer, settings, parts=None):
    source = saved(folder / "source", parts or parts_of(layer), settings)
    assert torch.equal(decoded(source, folder / "out")["a.weight"], weight_of(layer, 256))
    return source


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    "order",
    [
        "absent",
        "said",
        *(pytest.param(order, marks=pytest.mark.nightly) for order in ["row", "unsaid"]),
    ],
)
def test_each_width_convention_and_order(tmp_path, bits, label, order):
    group_size = -1 if order == "row" else 32
    layer = packed_layer(
        bits, group_size, qlinear_torch if label == "gptq_v2" else qlinear_torch_zp
    )
    if order.endswith("said"):
        layer.g_idx = layer.g_idx[torch.randperm(256)]
    parts = {k: v for k, v in parts_of(layer).items() if order != "absent" or k != "a.g_idx"}
    settings = gptq(
        bits=bits, group_size=group_size, checkpoint_format=label, desc_act=order == "said"
    )
    source = assert_decodes(tmp_path, layer, settings, parts)

    before = weight_of(layer, 256)
    change = {"scale": {"tensors": "a.weight", "value": 2}}
    encoded = loaded(exported(tmp_path / "same", source, DECODE, change, SAME))
    assert encoded.keys() == parts.keys()
    layer.load_state_dict({name[2:]: tensor for name, tensor in encoded.items()}, strict=False)
    assert distance(weight_of(layer, 256), 2 * before) < 1.5 / 2**bits


@pytest.mark.parametrize("bits", [3, 4])
@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("module", [qlinear_torch, qlinear_torch_zp], ids=["z", "z - 1"])
def test_symmetric_zeros_are_right_under_either_label(tmp_path, bits, label, module):
    layer = packed_layer(bits, 32, module, zero=2 ** (bits - 1))
    assert_decodes(tmp_path, layer, gptq(bits=bits, sym=True, format=label))


def test_zeros_that_contradict_sym_are_honoured(tmp_path):
    assert_decodes(tmp_path, packed_layer(4, 32), gptq(sym=True))


@pytest.mark.parametrize(
    ("bits", "version", "subtracted"),
    [
        (4, "7.7.0", [0x11111111]),
        (3, "5.8.0", [0x24924924, 0x92492492, 0x49249249]),
        (4, "7.8.0", None),
        (3, "7.0.0", None),
    ],
)
def test_the_zeros_of_each_release_of_gptqmodel(tmp_path, bits, version, subtracted):
    """Early ones subtract from whole words, and later ones from each code."""
    layer = packed_layer(bits, 32, qlinear_torch, zero=0)
    if subtracted:
        words = torch.tensor(subtracted).repeat(layer.qzeros.shape[1] // len(subtracted))
        stored = (layer.qzeros - words).int()
    else:
        stored = torch.full_like(layer.qzeros, -1)
    settings = gptq(bits=bits, meta={"quantizer": [f"gptqmodel:{version}"]})
    assert_decodes(tmp_path, layer, settings, parts_of(layer) | {"a.qzeros": stored})


@pytest.mark.parametrize("rows", [96, pytest.param(70000, marks=pytest.mark.nightly)])
def test_awq_decodes_as_compressed_tensors_converts_it(tmp_path, rows):
    """The long weight has several bands."""
    parts = parts_of(packed_layer(4, 32, None, rows=rows))
    source = saved(tmp_path / "awq", parts, {"quant_method": "awq", "bits": 4, "group_size": 32})
    theirs = AutoAWQConverter(group_size=32).process(dict(parts))
    codes = unpack_from_int32(theirs["a.weight_packed"], 4, (rows, 256))
    zeros = unpack_from_int32(theirs["a.weight_zero_point"], 4, (rows, 8), packed_dim=0)
    expected = (codes - zeros.repeat_interleave(32, 1)) * theirs[
        "a.weight_scale"
    ].repeat_interleave(32, 1)
    assert torch.equal(decoded(source, tmp_path / "out")["a.weight"], expected.float())


@pytest.mark.parametrize(
    ("module", "file", "settings"),
    [
        (qlinear_torch_zp, "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        (
            None,
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"},
        ),
    ],
    ids=["gptq", "awq"],
)
def test_settings_may_be_in_a_file_of_their_own(tmp_path, module, file, settings):
    source = saved(tmp_path / "source", parts_of(packed_layer(4, 32, module)), None)
    (source / "config.json").write_text("{}")
    (source / file).write_text(json.dumps(settings))
    assert torch.equal(
        decoded(source, tmp_path / "out")["a.weight"], weight_of(packed_layer(4, 32), 256)
    )
    edit_config(source, lambda config: config.update(dtype="float32"))
    assert_comes_back(source, tmp_path)


def test_compressed_tensors_in_activation_order(tmp_path):
    """Its library no longer reads this, so the same codes go through GPTQ's."""
    layer = packed_layer(4, 32, zero=8)
    layer.g_idx = layer.g_idx[torch.randperm(256)]
    expected = weight_of(layer, 256)
    codes = (expected / layer.scales.T[:, layer.g_idx]).round().to(torch.int8)
    parts = {
        "a.weight_packed": pack_to_int32(codes, 4),
        "a.weight_scale": layer.scales.T,
        "a.weight_g_idx": layer.g_idx,
    }
    weights = {
        "num_bits": 4,
        "type": "int",
        "strategy": "group",
        "group_size": 32,
        "actorder": "group",
    }
    groups = {"group": {"targets": ["Linear"], "weights": weights}}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }
    assert_decodes(tmp_path, layer, settings, parts)


def with_group(index, group):
    return index.index_fill(0, torch.tensor([70]), group)


@pytest.mark.parametrize(
    ("part", "damage", "word"),
    [
        ("g_idx", lambda index: with_group(index, 8), "out of range"),
        ("g_idx", lambda index: with_group(index, -1), "out of range"),
        ("g_idx", lambda index: index[:-1], "g_idx"),
        ("g_idx", None, "desc_act"),
        ("qzeros", lambda zeros: zeros[:-1], "qzeros"),
        ("qzeros", lambda zeros: zeros[:, :6], "bits"),
        ("qzeros", None, "qzeros"),
        ("scales", lambda scales: scales[:, :-1], "outputs"),
        ("scales", lambda scales: scales.flatten(), "scales"),
        ("qweight", lambda codes: codes[:, :-8], "qweight"),
        ("qweight", lambda codes: codes.short(), "I16"),
    ],
)
def test_damage_is_refused_with_the_tensors_name(tmp_path, part, damage, word):
    parts = parts_of(packed_layer(4, 32))
    tensor = parts.pop(f"a.{part}")
    if damage:
        parts[f"a.{part}"] = damage(tensor)
    source = saved(tmp_path / "source", parts, gptq(desc_act=True))
    error = refusal("export", source, tmp_path / "out", "--dequantize")
    assert word in error and ("a.weight" in error or "a.g_idx" in error)


def test_awq_with_scaled_activations_is_not_decoded(tmp_path):
    parts = parts_of(packed_layer(4, 32, None)) | {"act.scales": torch.ones(256)}
    source = saved(tmp_path / "source", parts, {"quant_method": "awq", "bits": 4})
    assert "act.scales" in refusal("plan", source, "--dequantize")


@pytest.mark.parametrize("is_marked", [False, True])
def test_comfyuis_nvfp4_is_not_taken_for_modelopts(tmp_path, is_marked):
    parts = {
        "a.weight": torch.ones(128, 32, dtype=torch.uint8),
        "a.weight_scale": torch.ones(128, 4).to(torch.float8_e4m3fn),
        "a.weight_scale_2": torch.tensor(1.0),
    }
    if is_marked:
        parts["a.comfy_quant"] = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    source = saved(tmp_path / "source", parts, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    done = graftfs("plan", source, "--dequantize", status=None)
    assert (done.returncode != 0) == ("ComfyUI" in done.stderr) == is_marked
