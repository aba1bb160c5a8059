"""graft-mtp.yaml, extract-mtp.yaml and qwen3.5-to-mlx.yaml, on a tiny Qwen3.5."""

import json
import re

import mlx.core as mx
import mlx_lm
import pytest
import tokenizers
import torch
import transformers
from harness import ROOT, graftfs, mounted, read_config, read_tensors, refusal, write_model
from safetensors import safe_open
from shards import INDEX
from torch_models import (
    flip_last_bit,
    other_files,
    pins_of,
    random_tensors,
    randomize,
    raw,
    write_sharded,
)

GRAFT, EXTRACT, TO_MLX = (
    ROOT / "examples" / f"{name}.yaml" for name in ["graft-mtp", "extract-mtp", "qwen3.5-to-mlx"]
)
MTP_KEYS = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
TEXT = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "dtype": "bfloat16",
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1], "mrope_interleaved": True,
    },
}  # fmt: skip
VISION = {
    "depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": 64, "num_position_embeddings": 16,
}  # fmt: skip


def tiny_qwen(seed):
    """The tensors of the model, those of its MTP head, and its config without MTP keys."""
    torch.manual_seed(seed)
    config = transformers.Qwen3_5Config(text_config=TEXT, vision_config=VISION)
    config.architectures = ["Qwen3_5ForConditionalGeneration"]
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    randomize(model.parameters(), seed)
    body = model.to(torch.bfloat16).state_dict()
    attention_layer = model.model.language_model.layers[3].state_dict()
    shapes = {f"mtp.layers.0.{name}": each.shape for name, each in attention_layer.items()}
    shapes["mtp.fc.weight"] = (64, 128)
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        shapes[f"mtp.{norm}.weight"] = (64,)
    return body, random_tensors(shapes, seed), json.loads(config.to_json_string())


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A whole model, whose MTP head shares two of its three shards."""
    body, mtp, config = tiny_qwen(seed=0)
    config["text_config"] |= MTP_KEYS
    items, head = list(raw(body).items()), list(raw(mtp).items())
    shards = items[::3], items[1::3] + head[:9], items[2::3] + head[9:]
    folder = write_model(tmp_path / "base", *map(dict, shards), config=config)
    words = tokenizers.models.WordLevel({"a": 0, "end": 1}, unk_token="a")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="end"
    )
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text("base")
    pin(folder, monkeypatch)
    monkeypatch.setenv("BASE", str(folder))
    return folder


def pin(folder, monkeypatch):
    pins = folder.parent / "pins.json"
    pins.write_text(json.dumps(pins_of(folder.glob("*.safetensors"))))
    monkeypatch.setenv("MODEL", str(folder))
    monkeypatch.setenv("PINS", str(pins))


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    body, _, config = tiny_qwen(seed=1)
    folder = write_sharded(tmp_path / "finetune", body, config)
    (folder / "chat_template.jinja").write_text("finetune")
    monkeypatch.setenv("FINETUNE", str(folder))
    return folder


def mtp_of(folder):
    return {name: each for name, each in read_tensors(folder).items() if name.startswith("mtp.")}


def test_graft_gives_the_head_and_its_config_keys(base, finetune, mnt):
    with mounted(GRAFT, mnt, "--strict"):
        assert len(mtp_of(base)) == 15
        assert read_tensors(mnt / "bf16") == read_tensors(finetune) | mtp_of(base)
        expected = read_config(finetune) | MTP_KEYS
        expected["text_config"] |= MTP_KEYS
        assert read_config(mnt / "bf16") == expected
        assert other_files(mnt / "bf16") == other_files(finetune)


def test_graft_in_nvfp4_quantizes_only_mlp_and_full_attention(base, finetune, mnt):
    with mounted(GRAFT, mnt):
        plain, packed = read_tensors(mnt / "bf16"), read_tensors(mnt / "nvfp4")
        settings = read_config(mnt / "nvfp4")["quantization_config"]
    assert settings["format"] == "nvfp4-pack-quantized"
    chosen = r"model\.language_model\.layers\.\d\.(mlp|self_attn)\.\w+_proj\.weight"
    for name, tensor in plain.items():
        if re.fullmatch(chosen, name):
            rows, columns = tensor[1]
            assert packed.pop(name + "_packed")[:2] == ("U8", [rows, columns // 2])
            del packed[name + "_scale"], packed[name + "_global_scale"]
            continue
        assert packed.pop(name) == tensor
        if len(tensor[1]) == 2 and "embed" not in name:
            module = name.removesuffix(".weight")
            assert any(
                re.match(rule[3:], module) if rule.startswith("re:") else rule == module
                for rule in settings["ignore"]
            ), module
    assert not packed


def test_graft_refusals(base, finetune, tmp_path, mnt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("FINETUNE", str(base))
        assert "mtp.fc.weight" in refusal("mount", GRAFT, mnt)
    with monkeypatch.context() as patch:
        patch.setenv("BASE", str(finetune))
        assert "graft" in refusal("mount", GRAFT, mnt)

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "precious").touch()
    assert "empty" in refusal("export", GRAFT, tmp_path / "out")
    for model in [base, finetune]:
        (model / INDEX).unlink()
        assert f"{model}" in (message := refusal("mount", GRAFT, mnt)) and INDEX in message


def test_extract_needs_only_the_shards_that_hold_the_head(base, mnt):
    expected = mtp_of(base)
    (base / "model-00001-of-00003.safetensors").unlink()
    with mounted(EXTRACT, mnt):
        assert sorted(path.name for path in mnt.iterdir()) == ["model.safetensors", INDEX]
        assert read_tensors(mnt) == expected
        assert safe_open(mnt / "model.safetensors", "np").metadata() == {"format": "np"}
        assert read_config(mnt, INDEX) == {
            "metadata": {"total_size": sum(len(data) for _, _, data in expected.values())},
            "weight_map": dict.fromkeys(expected, "model.safetensors"),
        }

    (base / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003.safetensors" in refusal("mount", EXTRACT, mnt)


def test_mlx_view_equals_the_conversion_by_mlx_lm(base, tmp_path, mnt):
    converted = tmp_path / "converted"
    mlx_lm.convert(str(base), str(converted), quantize=True, q_group_size=64, q_bits=4)
    # mlx-lm drops the vision tower, which the view keeps.
    expected = read_tensors(converted)
    body, _, _ = tiny_qwen(seed=0)
    patches = "model.visual.patch_embed.proj.weight"
    body[patches] = body[patches].movedim(1, -1)
    for name, tensor in raw(body).items():
        if name.startswith("model.visual."):
            expected[name.replace("model.visual", "vision_tower")] = tensor

    tokens = mx.array([[3, 14, 15, 92, 65, 35]])
    with mounted(TO_MLX, mnt):
        view = mnt / "q4"
        assert read_tensors(view) == expected
        logits = mlx_lm.load(str(view))[0](tokens)
        assert mx.array_equal(logits, mlx_lm.load(str(converted))[0](tokens))

        settings = {"group_size": 64, "bits": 4, "mode": "affine"}
        added = {"quantization": settings, "quantization_config": settings}
        assert read_config(view) == read_config(base) | added
        assert other_files(view) == {"config.json", "tokenizer.json", "tokenizer_config.json"}
        assert read_config(view, INDEX)["weight_map"].keys() == expected.keys()
        for shard in view.glob("*.safetensors"):
            assert safe_open(shard, "np").metadata() == {"format": "mlx"}
        assert read_tensors(mnt / "mtp") == mtp_of(base)


def test_mlx_export_records_its_hashes(base, tmp_path):
    out = tmp_path / "out"
    graftfs("export", TO_MLX, out, "--view", "q4", "--manifest")
    files = (path for path in out.iterdir() if path.name != "graftfs-manifest.json")
    assert read_config(out, "graftfs-manifest.json")["files"] == pins_of(files)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("model.language_model.layers.0.mlp.gate.weight", (64, 64)),
        ("model.language_model.layers.0.mlp.up_proj.weight", (128, 96)),
        ("model.language_model.layers.0.linear_attn.conv1d.weight", (128, 4, 1)),
    ],
    ids=["unknown", "not a whole number of groups", "already converted"],
)
def test_mlx_refuses_a_tensor(tmp_path, mnt, monkeypatch, name, shape):
    body, mtp, config = tiny_qwen(seed=0)
    tensors = body | mtp | random_tensors({name: shape}, seed=1)
    pin(write_sharded(tmp_path / "odd", tensors, config), monkeypatch)
    assert name.removeprefix("model.language_model") in refusal("mount", TO_MLX, mnt)


def test_mlx_refuses_a_changed_shard(base, tmp_path):
    flip_last_bit(base / "model-00002-of-00003.safetensors")
    assert "model-00002-of-00003.safetensors" in refusal("export", TO_MLX, tmp_path / "out")
    assert not (tmp_path / "out").exists()
