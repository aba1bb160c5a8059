"""Vision towers as mmproj files: against llama.cpp's converter, and run by llama.cpp."""

import copy
import functools
import json
import shutil
import subprocess
import sys

import llama_cpp
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_models import (
    EXPERTS,
    GEMMA_3,
    QWEN_3_5,
    SIZES,
    VOCABULARY,
    edit_config,
    edit_tensors,
    exported,
    write_tokenizer,
)
from harness import (
    ROOT,
    TIMEOUT,
    diagnostic_codes,
    graftfs,
    read_config,
    refusal,
    report,
    write_recipe,
)
from PIL import Image
from quantized import differing
from safetensors.torch import load_file, save_file

TYPES = ["f16", "bf16", "q8_0"]
PROCESSOR = "preprocessor_config.json"
SIDE, IMAGE_TOKEN = 32, VOCABULARY - 1
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.5]}
TEXT = SIZES | {"hidden_size": 128, "intermediate_size": 64}
# Rows of 80 fit no block of Q8_0, like the 4304 of the published towers.
TOWER = {"hidden_size": 64, "intermediate_size": 80, "patch_size": 4}
QWEN = TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 64, "out_hidden_size": 128}
SIGLIP = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]},
}
QWEN_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 32, "norm_topk_prob": True}
DEEP = QWEN | {"deepstack_visual_indexes": [0, 1]}
TILES = {"size": {"longest_edge": SIDE}, "max_image_size": {"longest_edge": SIDE}}
PATCHES = {"patch_size": 4, "size": {"shortest_edge": 16, "longest_edge": 4096}}
SQUARE = {"size": {"height": SIDE, "width": SIDE}, "image_seq_length": 16}

# By model_type: the tokenizer, the text's and the tower's settings, and the image processor.
FAMILIES = {
    "qwen3_5": ("qwen35", QWEN_3_5, QWEN, "Qwen2VL", PATCHES),
    "qwen3_5_moe": ("qwen35", QWEN_3_5 | QWEN_EXPERTS, QWEN, "Qwen2VL", PATCHES),
    "qwen3_vl": ("qwen2", QWEN3_VL, DEEP, "Qwen2VL", PATCHES),
    "qwen3_vl_moe": ("qwen2", QWEN3_VL | QWEN_EXPERTS, DEEP, "Qwen2VL", PATCHES),
    "gemma3": ("Gemma", GEMMA_3 | {"sliding_window": 256}, SIGLIP, "Gemma3", SQUARE),
    "idefics3": ("smollm", {"model_type": "llama"}, SIGLIP, "Idefics3", TILES),
    "smolvlm": ("smollm", {"model_type": "llama"}, SIGLIP, "SmolVLM", TILES),
}


def processor_class(family):
    return getattr(transformers, f"{FAMILIES[family][3]}ImageProcessorPil")


def rename(old, new):
    def change(tensors):
        names = [name for name in tensors if name.startswith(old)]
        assert names
        tensors |= {new + name.removeprefix(old): tensors.pop(name) for name in names}

    return change


def write_seeing(folder, family, text=(), tower=(), processor=(), **settings):
    tokenizer, own_text, own_tower, _, own_processor = copy.deepcopy(FAMILIES[family])
    if family == "gemma3":
        settings = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16} | settings
    else:
        settings["image_token_id"] = IMAGE_TOKEN
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TEXT | own_text | dict(text),
        vision_config=own_tower | dict(tower),
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for tensor in model.parameters():
        tensor.data += (0.05 if tensor.ndim > 1 else 0.3) * torch.randn_like(tensor)
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder, tokenizer)
    if tokenizer == "smollm":
        # llama.cpp puts these around the tiles.
        own = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        own.add_tokens(["<fake_token_around_image>", "<global-img>", "\n\n"], special_tokens=True)
        own.save_pretrained(folder)
    if family == "gemma3":
        # As it is published. The converter cannot read the names of transformers 5.
        edit_tensors(folder, rename("vision_tower.", "vision_tower.vision_model."))
    processor_class(family)(**COLOURS | own_processor | dict(processor)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda family: write_seeing(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def copied(made, tmp_path):
    return lambda family: shutil.copytree(made(family), tmp_path / "copy")


def projector(source, folder, kind="f16", *flags):
    out = folder / f"{source.stem}-{kind}-{len(list(folder.iterdir()))}.gguf"
    return exported(source, out, *flags, "--quantize", f"mmproj-{kind}", "--for", "llama.cpp")


def contents(path):
    """Without the keys that only describe the model to people."""
    keys, tensors = llama_cpp.read(path)
    general = ("architecture", "type", "file_type", "quantization_version")
    read = [name for name in keys if name.removeprefix("general.") in (name, *general)]
    return {name: keys[name] for name in read} | tensors


def converted(source, folder, kind="f16"):
    return llama_cpp.convert(source, folder / f"theirs-{kind}.gguf", kind, None, "--mmproj")


def assert_close(ours, theirs, tolerance):
    error = np.linalg.norm(np.ravel(ours) - theirs.numpy().ravel()) / theirs.norm().item()
    assert error < tolerance, error


def assert_sees_like(source, mmproj, scratch, tolerance=0.005):
    """The picture has the tower's own size, since llama.cpp resizes in its own ways."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8))
    text = exported(source, scratch / "model.gguf", "--quantize", "gguf-f16", "--force")
    libraries = llama_cpp.program("llama-mtmd-cli").parent.parent / "lib"
    words = [ROOT / "tests" / "mtmd.py", libraries, text, mmproj, SIDE, SIDE, "See <__media__> a"]
    done = subprocess.run(
        [sys.executable, "-S", *map(str, words)],
        input=picture.tobytes(),
        capture_output=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    seen = json.loads(done.stdout)

    family = read_config(source)["model_type"]
    # llama.cpp shows SmolVLM the only tile, and then the whole picture.
    pictures = [[picture] * len(seen["features"])]
    inputs = dict(processor_class(family).from_pretrained(source)(pictures, return_tensors="pt"))
    inputs.pop("num_crops", None)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    ids = torch.tensor([[IMAGE_TOKEN if each is None else each for each in seen["ids"]]])
    kinds = {"gemm": "token_type_ids", "qwen": "mm_token_type_ids"}.get(family[:4])
    with torch.no_grad():
        output = model.model.get_image_features(**inputs, return_dict=True)
        features = torch.cat(list(output.pooler_output))
        deeper = [torch.cat(list(each)) for each in output.get("deepstack_features", [])]
        features = torch.cat([features, *(each.reshape(features.shape) for each in deeper)], -1)
        inputs |= {kinds: (ids == IMAGE_TOKEN).int()} if kinds else {}
        logits = model(input_ids=ids, **inputs).logits[0, -1]
    assert_close(seen["features"], features, tolerance)
    assert_close(seen["logits"], logits, 0.01 + tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_type_is_what_the_converter_writes(family, made, tmp_path):
    for kind in TYPES:
        theirs = converted(made(family), tmp_path, kind)
        assert differing(contents(projector(made(family), tmp_path, kind)), contents(theirs)) == []
    assert diagnostic_codes(theirs, "--for", "llama.cpp") == []


@pytest.mark.parametrize(
    ("family", "kind"),
    [*((each, "f16") for each in FAMILIES), ("qwen3_vl", "bf16"), ("gemma3", "q8_0")],
)
def test_llama_cpp_sees_what_transformers_does(family, kind, made, tmp_path):
    mmproj = projector(made(family), tmp_path, kind)
    assert_sees_like(made(family), mmproj, tmp_path, 0.005 if kind == "f16" else 0.03)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        # Qwen's tower has an epsilon of its own, and mergers follow the order of their list.
        (
            "qwen3_vl",
            {
                "text": {"rms_norm_eps": 0.1},
                "tower": {"deepstack_visual_indexes": [2, 0], "hidden_act": "silu"},
                "processor": {"do_normalize": False},
            },
        ),
        # llama.cpp would swap square layers, and the config says how many patches are pooled.
        (
            "gemma3",
            {
                "mm_tokens_per_image": 4,
                "tower": {"intermediate_size": 64, "hidden_act": "quick_gelu"},
                "processor": {"rescale_factor": 0.01, "image_mean": 0.3},
            },
        ),
    ],
)
def test_llama_cpp_sees_rightly_where_its_converter_errs(family, changes, tmp_path):
    source = write_seeing(tmp_path / "source", family, **changes)
    assert_sees_like(source, projector(source, tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("qwen3_5", "model.visual.", "model.language_model.visual."),
        ("qwen3_vl", "model.", ""),
        ("gemma3", "vision_tower.vision_model.", "vision_tower."),
        ("gemma3", "vision_tower.", "model.vision_tower."),
        ("gemma3", "multi_modal_projector.", "model.multi_modal_projector."),
        ("smolvlm", "model.", ""),
    ],
)
def test_each_name_of_a_tower_gives_the_same_file(family, old, new, made, copied, tmp_path):
    edit_tensors(source := copied(family), rename(old, new))
    assert contents(projector(source, tmp_path)) == contents(projector(made(family), tmp_path))


def test_a_tower_in_the_form_of_mlx_is_turned_back(made, tmp_path):
    source = shutil.copytree(made("qwen3_vl"), tmp_path / "mlx")
    tensors = load_file(made("qwen3_vl") / "model.safetensors")
    rename("model.visual.", "vision_tower.")(tensors)
    rename("model.language_model.", "language_model.model.")(tensors)
    rename("lm_head.", "language_model.lm_head.")(tensors)
    patches = "vision_tower.patch_embed.proj.weight"
    tensors[patches] = tensors[patches].movedim(1, -1).contiguous()
    save_file(tensors, source / "model.safetensors", {"format": "mlx"})
    assert contents(projector(source, tmp_path)) == contents(projector(made("qwen3_vl"), tmp_path))


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "idefics3"])
def test_defaults_are_those_of_transformers(family, copied, tmp_path):
    source = copied(family)
    usual = {"hidden_act", "layer_norm_eps", "spatial_merge_size", "temporal_patch_size"}

    def leave_out(config):
        config.pop("scale_factor", None)
        config["vision_config"] = {
            key: value for key, value in config["vision_config"].items() if key not in usual
        }

    edit_config(source, leave_out)
    edit_config(source, lambda config: [config.pop(key) for key in COLOURS], PROCESSOR)
    sparse = contents(projector(source, tmp_path))
    transformers.AutoConfig.from_pretrained(source).save_pretrained(source)
    processor_class(family).from_pretrained(source).save_pretrained(source)
    assert differing(sparse, contents(converted(source, tmp_path))) == []


def test_the_processor_of_transformers_5_overrules_the_older_file(copied, tmp_path):
    source = copied("gemma3")
    nested = read_config(source, PROCESSOR) | {"image_mean": [0.125, 0.25, 0.75]}
    (source / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    mean = list(processor_class("gemma3").from_pretrained(source).image_mean)
    assert contents(projector(source, tmp_path))["clip.vision.image_mean"][1] == mean


def test_a_missing_processor_can_be_taken_from_the_base(made, copied, tmp_path):
    (source := copied("gemma3")).joinpath(PROCESSOR).unlink()
    advice = 'files: {from: BASE, keep: ["*processor_config.json"]}'
    assert advice in refusal("plan", source, "--quantize", "mmproj-f16")
    steps = [{"files": {"from": made("gemma3"), "keep": ["*processor_config.json"]}}]
    recipe = {"from": source, "steps": [*steps, {"quantize": "mmproj-f16"}]}
    mended = exported(write_recipe(tmp_path / "recipe.json", recipe), tmp_path / "mended.gguf")
    assert contents(mended) == contents(projector(made("gemma3"), tmp_path))


def test_an_adapter_reaches_the_tower(made, tmp_path):
    source = made("qwen3_vl")
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["qkv", "q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(source, tmp_path / "merged")
    tuned.merge_and_unload().bfloat16().save_pretrained(merged)
    assert_sees_like(
        merged, projector(source, tmp_path, "f16", "--lora", tmp_path / "adapter"), tmp_path
    )


def test_a_quantized_tower_is_decoded(made, tmp_path):
    step = {"scheme": "w4a16", "group_size": 32, "tensors": ["*.attn.qkv.weight"]}
    recipe = {"from": made("qwen3_5"), "steps": [{"quantize": step}]}
    graftfs("export", write_recipe(tmp_path / "recipe.json", recipe), tmp_path / "packed")
    assert_sees_like(tmp_path / "packed", projector(tmp_path / "packed", tmp_path), tmp_path)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_projector_is_a_source(family, made, tmp_path):
    whole = converted(made(family), tmp_path, "bf16")
    small = projector(whole, tmp_path, "q8_0")
    assert differing(contents(small), contents(converted(made(family), tmp_path, "q8_0"))) == []
    assert diagnostic_codes(small, "--for", "llama.cpp") == []
    graftfs("verify", small, "--strict")
    graftfs("diff", small, small)
    assert "BF16 -> Q8_0" in graftfs("diff", whole, small, status=1).stdout
    [view] = report("ls", small)["views"]
    assert {each["name"] for each in view["tensors"]} == set(llama_cpp.read(small)[1])
    assert "mmproj-q8_0" in refusal("plan", small, "--quantize", "gguf-q4_0")

    cut = ["--strip", "v.blk.1.ln1.bias"]
    assert diagnostic_codes(small, *cut) == ["missing-weights"]
    assert "v.blk.1.ln1.bias" in refusal("plan", small, *cut, "--quantize", "mmproj-f16")


def test_a_projector_of_an_older_converter_raises_no_alarm(made, tmp_path):
    swap = {"*.ffn_up.*": "*.ffn_down.*", "*.ffn_down.*": "*.ffn_up.*"}
    recipe = {"from": projector(made("idefics3"), tmp_path), "steps": [{"rename": swap}]}
    older = exported(write_recipe(tmp_path / "recipe.json", recipe), tmp_path / "older.gguf")
    assert_sees_like(made("idefics3"), projector(older, tmp_path), tmp_path)


def test_a_projector_is_one_file_with_its_own_name_and_keys(made, tmp_path):
    output = {"shard_size": "10KB", "metadata": {"clip.vision.image_mean": [0, 0, 1]}}
    recipe = {"from": made("gemma3"), "steps": [{"quantize": "mmproj-f16"}], "output": output}
    graftfs("export", write_recipe(tmp_path / "recipe.json", recipe), out := tmp_path / "out")
    assert [path.name for path in out.glob("[!.]*")] == ["mmproj.gguf"]
    mean = contents(out / "mmproj.gguf")["clip.vision.image_mean"]
    assert mean == (["ARRAY", "FLOAT32"], [0, 0, 1])

    exported(made("gemma3"), out / "tiny.gguf", "--quantize", "gguf-f16")
    [view] = report("plan", out)["views"]
    assert [file["path"] for file in view["files"]] == ["model.gguf"]
    assert "its mmproj file" in refusal("plan", out, "--quantize", "mmproj-f16")


@pytest.mark.parametrize(
    ("family", "file", "change", "cause"),
    [
        ("qwen3_5", "vision_config", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen3_5", "vision_config", {"rope_parameters": {"rope_theta": 100}}, "rope_theta"),
        ("qwen3_5", "vision_config", {"depth": 4}, "lacks blocks.3."),
        ("qwen3_5", "vision_config", {"depth": 2}, "no place for model.visual.blocks.2."),
        ("qwen3_5", "vision_config", {"depth": 10**9}, "at most 512 blocks"),
        ("qwen3_5", "vision_config", {"num_heads": 0}, "num_heads"),
        ("qwen3_5", "text_config", {"hidden_size": 256}, "mm.2.weight is [128, 256]"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0, 3]}, "deepstack"),
        ("qwen3_vl", "vision_config", {"deepstack_visual_indexes": [0]}, "merger_list.1."),
        ("gemma3", "vision_config", {"image_size": 64}, "v.position_embd.weight is [64, 64]"),
        ("gemma3", None, {"mm_tokens_per_image": 9}, "whole number"),
        ("gemma3", None, {"model_type": "llava"}, "it knows gemma3, idefics3"),
        ("gemma3", PROCESSOR, {"do_pan_and_scan": True}, "do_pan_and_scan"),
        ("gemma3", PROCESSOR, {"image_std": [1, 0, 1]}, "image_std"),
        ("smolvlm", PROCESSOR, {"do_image_splitting": False}, "do_image_splitting"),
        ("smolvlm", PROCESSOR, {"max_image_size": {"longest_edge": 16}}, "max_image_size"),
    ],
)
def test_settings_that_llama_cpp_cannot_follow_are_refused(family, file, change, cause, copied):
    source = copied(family)
    name = PROCESSOR if file == PROCESSOR else "config.json"
    edit_config(source, lambda config: config.get(file, config).update(change), name)
    assert cause in refusal("plan", source, "--quantize", "mmproj-f16")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"strip": "model.visual.*"}, "no vision tower"),
        ({"strip": "*.merger.norm.bias"}, "lacks merger.norm.bias"),
        ({"rename": {"*.pos_embed.*": "*.places.*"}}, "no place for model.visual.places.weight"),
        ({"copy": {"model.visual.pos_embed.*": "visual.pos_embed.*"}}, "a second time"),
    ],
)
def test_a_tower_that_is_not_whole_is_refused(step, cause, made, tmp_path):
    recipe = {"from": made("qwen3_5"), "steps": [step, {"quantize": "mmproj-f16"}]}
    assert cause in refusal("plan", write_recipe(tmp_path / "recipe.json", recipe))
