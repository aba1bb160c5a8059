"""The single files of Diffusers and kohya, against load_lora_weights and fuse_lora."""

import copy
import functools
import json
import re
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from diffusion_models import (
    ATTENTION,
    every_matrix,
    fused,
    image,
    open_clip_tensors,
    original_unet_names,
    pipeline,
    trained,
    unet,
)
from harness import ROOT, graftfs, mounted, refusal, report, write_recipe
from safetensors.torch import load_file, save_file
from torch_models import tensors_in

FILE = "pytorch_lora_weights.safetensors"
ENCODER = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
PARTS = {
    "sd": ["unet", "text_encoder"],
    "sdxl": ["unet", "text_encoder", "text_encoder_2"],
    "flux": ["transformer", "text_encoder"],
}
assert_close = functools.partial(torch.testing.assert_close, rtol=0, atol=2e-6)


class Saved:
    """A pipeline on disk, and an adapter of all its parts as Diffusers saves it."""

    def __init__(self, family, folder):
        self.pipe, self.parts, self.folder = pipeline(family), PARTS[family], folder / "pipeline"
        self.pipe.save_pretrained(self.folder)
        settings = [
            {
                "target_modules": every_matrix(getattr(self.pipe, self.parts[0])),
                "rank_pattern": {"to_k": 3},
                "alpha_pattern": {"to_v": 1, r"^proj_out": 7},
                "use_rslora": family == "flux",
            },
            {"target_modules": ENCODER, "lora_bias": family == "sd"},
            {"target_modules": ENCODER, "use_rslora": True},
        ]
        arguments = {}
        for part, own in zip(self.parts, settings, strict=False):
            factors, config = trained(getattr(self.pipe, part), r=2, lora_alpha=0.5, **own)
            arguments |= {f"{part}_lora_layers": factors, f"{part}_lora_adapter_metadata": config}
        self.pipe.save_lora_weights(folder / "adapter", **arguments)
        self.adapter = folder / "adapter" / FILE
        self.factors = load_file(self.adapter)

    @functools.cached_property
    def fused(self):
        return fused(self.pipe, self.adapter)

    def assert_merges(self, adapter, expected, out, parts=None):
        """Returns the pipeline that loads with the exported parts, which are `expected`'s."""
        loaded = {}
        for part in parts or self.parts:
            graftfs("export", self.folder / part, out / part, "--lora", adapter, "--strict")
            before, after = getattr(self.pipe, part), getattr(expected, part).state_dict()
            loaded[part] = type(before).from_pretrained(out / part)
            assert_close(loaded[part].state_dict(), after)
            assert any(
                not tensor.equal(after[name]) for name, tensor in before.state_dict().items()
            )
        return type(self.pipe)(**self.pipe.components | loaded)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: Saved(family, tmp_path_factory.mktemp(family)))


def written(path, tensors, settings=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = settings and {"lora_adapter_metadata": json.dumps(settings)}
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, path, metadata)
    return path


def without_biases(factors):
    return {name: tensor for name, tensor in factors.items() if not name.endswith(".bias")}


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["sd", "flux"])
def test_diffusers_files(saved, tmp_path, family):
    model = saved(family)
    merged = model.assert_merges(model.adapter.parent, model.fused, tmp_path)
    assert_close(image(merged), image(model.fused), atol=1e-4)


def test_the_cookbook_mounts_a_whole_pipeline(saved, mnt, monkeypatch):
    model = saved("sdxl")
    monkeypatch.setenv("PIPELINE", str(model.folder))
    monkeypatch.setenv("ADAPTER", str(model.adapter))
    recipe = ROOT / "examples" / "adapt-pipeline.yaml"
    assert graftfs("plan", recipe).stderr == ""
    with mounted(recipe, mnt, "--strict"):
        pipe = diffusers.DiffusionPipeline.from_pretrained(mnt)
        for part in model.parts:
            assert_close(getattr(pipe, part).state_dict(), getattr(model.fused, part).state_dict())
        expected = image(model.fused)
        assert_close(image(pipe), expected, atol=1e-4)
        assert not image(model.pipe).allclose(expected, atol=1e-2)


@pytest.mark.nightly
@pytest.mark.parametrize("family", PARTS)
def test_files_converted_to_kohyas_names(saved, tmp_path, family):
    """The converter drops the settings, and so does a file without metadata."""
    model = saved(family)
    factors = without_biases(model.factors)
    expected = fused(model.pipe, written(tmp_path / "plain.safetensors", factors))
    kohya = written(tmp_path / "kohya.safetensors", convert_state_dict_to_kohya(factors))
    merged = model.assert_merges(kohya, expected, tmp_path)
    assert_close(image(merged), image(expected), atol=1e-4)


def as_kohya(factors, rename):
    """The names that kohya's scripts write, with one alpha for all, in half precision."""
    renamed = {
        "unet." + rename(name[5:]) if name.startswith("unet.") else name: tensor
        for name, tensor in factors.items()
    }
    kohya = convert_state_dict_to_kohya(renamed)
    return kohya | {name: torch.tensor(0.75).half() for name in kohya if name.endswith(".alpha")}


def test_kohyas_sdxl_has_the_original_names(saved, tmp_path):
    model = saved("sdxl")
    kohya = as_kohya(model.factors, original_unet_names(model.pipe.unet))
    path = written(tmp_path / "kohya.safetensors", kohya)
    model.assert_merges(path, fused(model.pipe, path), tmp_path)


@pytest.mark.nightly
def test_older_spellings_of_diffusers(saved, tmp_path):
    model = saved("sd")
    denoiser, _ = trained(model.pipe.unet, r=2, target_modules=ATTENTION)
    encoder, _ = trained(model.pipe.text_encoder, r=2, target_modules=ENCODER[:4])
    older = {
        f"{part}.{name}": tensor
        for part, factors in zip(model.parts, [denoiser, encoder], strict=True)
        for name, tensor in convert_state_dict_to_diffusers(factors).items()
    }
    oldest = {}
    for name, tensor in older.items():
        name = re.sub(r"(to_\w+)(\.0)?\.lora\.", r"processor.\1_lora.", name)
        oldest[re.sub(r"(\w+)_proj\.lora_linear_layer", r"to_\1_lora", name)] = tensor
    for number, factors in enumerate([older, oldest]):
        path = written(tmp_path / f"{number}.safetensors", factors)
        model.assert_merges(path, fused(model.pipe, path), tmp_path / str(number))


def original_unet(model):
    """Diffusers' converter vouches for the names."""
    rename, own = original_unet_names(model), model.state_dict()
    tensors = {"model.diffusion_model." + rename(name): tensor for name, tensor in own.items()}
    back = single_file_utils.convert_ldm_unet_checkpoint(dict(tensors), model.config)
    assert back.keys() == own.keys()
    assert all(back[name].equal(tensor) for name, tensor in own.items())
    return tensors


@pytest.mark.nightly
@pytest.mark.parametrize("attends", [[True, True, True, False], [False, True, True]])
def test_the_levels_of_the_real_unets_under_both_namings(tmp_path, attends):
    model = unet(attends, layers=2, cross_attention_dim=8)
    model.save_pretrained(tmp_path / "unet")
    source = written(tmp_path / "base.safetensors", original_unet(model))
    factors, _ = trained(model, r=2, target_modules=every_matrix(model))
    adapter = written(tmp_path / "style.safetensors", factors)
    model.load_lora_adapter(dict(factors), prefix=None)
    model.fuse_lora()
    model.unload_lora()
    graftfs("export", source, tmp_path / "one", "--lora", adapter)
    assert_close(tensors_in(tmp_path / "one"), original_unet(model))
    kohya = as_kohya({"unet." + n: t for n, t in factors.items()}, original_unet_names(model))
    adapter = written(tmp_path / "kohya.safetensors", kohya)
    graftfs("export", tmp_path / "unet", tmp_path / "two", "--lora", f"{adapter}:{2 / 0.75}")
    assert_close(tensors_in(tmp_path / "two"), dict(model.state_dict()))


def one_file(pipe):
    """The pipeline as ComfyUI loads it, without its VAE."""
    tensors = original_unet(pipe.unet)
    is_xl = "text_encoder_2" in pipe.components
    root = "conditioner.embedders.0" if is_xl else "cond_stage_model"
    for name, tensor in pipe.text_encoder.state_dict().items():
        tensors[f"{root}.transformer.text_model.{name.removeprefix('text_model.')}"] = tensor
    if is_xl:
        second = open_clip_tensors(pipe.text_encoder_2.state_dict())
        tensors |= {"conditioner.embedders.1.model." + name: t for name, t in second.items()}
    return tensors


@pytest.mark.parametrize("family", [pytest.param("sd", marks=pytest.mark.nightly), "sdxl"])
def test_one_file_with_original_names_takes_every_part(saved, tmp_path, family):
    model = saved(family)
    source = written(tmp_path / "base.safetensors", one_file(model.pipe))
    done = graftfs("export", source, tmp_path / "out", "--lora", model.adapter)
    assert "warning" not in done.stderr
    assert [path.name for path in (tmp_path / "out").glob("*.safetensors*")] == [source.name]
    assert_close(tensors_in(tmp_path / "out"), one_file(model.fused))


def test_kohyas_flux_has_the_original_names(tmp_path):
    """Diffusers' converter insists on the real numbers of rows, so the inputs are few."""
    rows = dict.fromkeys(["img_in", "txt_in", "final_layer.linear"], 4)
    rows |= {f"{x}_in.{y}_layer": 4 for x in ("time", "vector", "guidance") for y in ("in", "out")}
    rows |= {"final_layer.adaLN_modulation.1": 8, "single_blocks.0.linear1": 7 * 3072}
    rows |= {"single_blocks.0.linear2": 4, "single_blocks.0.modulation.lin": 12}
    for leaf in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2", "mod.lin"):
        rows |= {f"double_blocks.0.{side}_{leaf}": 12 for side in ("img", "txt")}
    torch.manual_seed(0)
    kohya, changes = {}, {}
    for path, count in rows.items():
        name, a, b = "lora_unet_" + path.replace(".", "_"), torch.rand(2, 4), torch.rand(count, 2)
        # Diffusers ignores the alphas of the final layer.
        alpha = torch.tensor(2.0 if "final" in path else 0.5)
        kohya |= {
            f"{name}.lora_down.weight": a,
            f"{name}.lora_up.weight": b,
            f"{name}.alpha": alpha,
        }
        changes[path + ".weight"] = b @ a * alpha / 2
    theirs = diffusers.FluxPipeline.lora_state_dict(dict(kohya))
    theirs = {"transformer." + name.removeprefix("transformer."): t for name, t in theirs.items()}
    their_changes = {
        name.removeprefix("transformer.").replace(".lora_A", ""): theirs[name.replace("_A", "_B")]
        @ a
        for name, a in theirs.items()
        if ".lora_A" in name
    }
    files = [written(tmp_path / f"{n}.safetensors", t) for n, t in enumerate([kohya, theirs])]
    models = {
        tmp_path / "flux.safetensors": changes,
        tmp_path / "transformer" / "diffusion_pytorch_model.safetensors": their_changes,
    }
    for path, expected in models.items():
        written(path, {name: torch.zeros_like(tensor) for name, tensor in expected.items()})
    (tmp_path / "transformer/config.json").write_text('{"_class_name": "FluxTransformer2DModel"}')
    for source, expected in zip(["flux.safetensors", "transformer"], models.values(), strict=True):
        for adapter in files:
            out = tmp_path / f"{source}-{adapter.stem}"
            graftfs("export", tmp_path / source, out, "--lora", adapter)
            assert_close(tensors_in(out), expected)


def test_other_parts_are_named_and_never_mistaken(saved, tmp_path):
    model = saved("sdxl")
    for part in model.parts:
        (view,) = report("plan", model.folder / part, "--lora", model.adapter)["views"]
        assert [each["code"] for each in view["diagnostics"]] == ["unmerged-weights"] * 2
        assert f"of {part} " not in str(view["diagnostics"])

    def step(part):
        return "--step", json.dumps({"lora": {"from": str(model.adapter), "part": part}})

    assert "show that it is text_encoder" in refusal(
        "plan", model.folder / "text_encoder", *step("text_encoder_2")
    )
    second = {name: each for name, each in model.factors.items() if "encoder_2" in name}
    path = written(tmp_path / "second.safetensors", second)
    assert "only for text_encoder_2" in refusal(
        "plan", model.folder / "text_encoder", "--lora", path
    )

    moved = shutil.copytree(model.folder / "text_encoder_2", tmp_path / "clip")
    for adapter in (path, model.adapter):
        assert "`part`" in refusal("plan", moved, "--lora", adapter)
    graftfs("export", moved, tmp_path / "out", *step("text_encoder_2"))
    expected = model.fused.text_encoder_2
    assert_close(
        type(expected).from_pretrained(tmp_path / "out").state_dict(), expected.state_dict()
    )


@pytest.mark.parametrize("plain", [False, True])
def test_variants_and_shards_keep_the_names_that_diffusers_loads(saved, tmp_path, plain):
    model, source = saved("sdxl"), tmp_path / "part"
    half = copy.deepcopy(model.pipe.unet).half()
    half.save_pretrained(source, variant="fp16", max_shard_size="8KB")
    assert list(source.glob("*.index.fp16.json"))
    if plain:
        model.pipe.unet.save_pretrained(source)
    graftfs("export", source, tmp_path / "out", "--lora", model.adapter, "--strict")
    merged = type(half).from_pretrained(tmp_path / "out", variant=None if plain else "fp16")
    expected = model.fused.unet.state_dict()
    assert_close(merged.float().state_dict(), expected, atol=2e-6 if plain else 2e-3)


A, B = torch.arange(8.0).reshape(2, 4), torch.arange(8.0).reshape(4, 2) - 3


def pair(module, down="lora_down.weight", up="lora_up.weight"):
    return {f"{module}.{down}": A, f"{module}.{up}": B}


@pytest.fixture
def small(tmp_path):
    """A denoiser of zeros."""
    shapes = dict.fromkeys(["attn.to_q", "attn.to_out.0", "a.b_c", "a_b.c"], (4, 4))
    tensors = {name + ".weight": torch.zeros(shape) for name, shape in shapes.items()}
    tensors |= {"conv.weight": torch.zeros(4, 4, 1, 1), "conv.bias": torch.zeros(4)}
    return written(tmp_path / "unet" / "diffusion_pytorch_model.safetensors", tensors).parent


@pytest.mark.parametrize(
    ("factors", "module", "scale"),
    [
        (pair("diffusion_model.attn.to_q"), "attn.to_q", 1),
        (pair("attn.processor.to_out_lora", "down.weight", "up.weight"), "attn.to_out.0", 1),
        (pair("unet.attn.to_q", "lora.down.weight", "lora.up.weight"), "attn.to_q", 1),
        (pair("a.b_c", "lora_A.default.weight", "lora_B.default.weight"), "a.b_c", 1),
        (pair("unet.a_b.c") | {"unet.a_b.c.alpha": torch.tensor([3.0]).bfloat16()}, "a_b.c", 1.5),
        (pair("lora_unet_conv") | {"lora_unet_conv.alpha": torch.tensor(5)}, "conv", 2.5),
    ],
)
def test_spellings(small, tmp_path, factors, module, scale):
    adapter = written(tmp_path / "style.safetensors", factors)
    graftfs("export", small, tmp_path / "out", "--lora", f"{adapter}:2")
    merged = tensors_in(tmp_path / "out")
    assert merged.pop(module + ".weight").reshape(4, 4).equal(2 * scale * B @ A)
    assert not any(tensor.any() for tensor in merged.values())


CONV = pair("lora_unet_conv")


@pytest.mark.parametrize(
    ("factors", "settings", "words"),
    [
        ({"lora_unet_conv.hada_w1_a": A}, None, "'lora_unet_conv.hada_w1_a' belongs to LoHa"),
        ({"lycoris_conv.lokr_w1": A}, None, "LoKr"),
        (CONV | {"lora_unet_conv.lora_mid.weight": A}, None, "Tucker"),
        (CONV | {"lora_unet_conv.dora_scale": A}, None, "DoRA"),
        (CONV | {"lora_unet_conv.diff_b": A}, None, "difference"),
        (CONV | {"unet.norm.weight": A}, None, "'unet.norm.weight' is no part of a plain LoRA"),
        (CONV | {"lora_unet_x.alpha": A}, None, "'lora_unet_x.alpha' but no factors"),
        (CONV | {"lora_unet_conv.alpha": A}, None, "must be one number"),
        (CONV | {"lora_unet_conv.alpha": torch.tensor(torch.nan)}, None, "not a finite number"),
        (CONV | {"lora_unet_conv.alpha": torch.tensor(0)}, None, "is 0 for 1 module"),
        (CONV | pair("unet.conv"), None, "both change 'conv.weight'"),
        ({"lora_unet_conv.lora_up.weight": B}, None, "no lora_A"),
        (pair("lora_unet_a_b_c"), None, "could be for 'a.b_c' or for 'a_b.c'"),
        (pair("lora_unet_joint_blocks_0"), None, "only in SD, SDXL and FLUX.1"),
        (pair("base_model.model.conv"), None, "has no adapter_config.json"),
        ({"conv.weight": A}, None, "is no adapter"),
        (pair("unet.conv"), {"unet.r": 4}, "rank_pattern in lora_adapter_metadata give it 4"),
        (pair("unet.conv"), {"unet.r": 2, "unet.use_qalora": True}, "'use_qalora'"),
        (CONV | {"lora_unet_conv.alpha": torch.tensor(2)}, {"unet.r": 2}, "makes it 8"),
        (CONV, {"unet.r": 2, "unet.alpha_pattern": {"conv": 1}}, "alpha_pattern cannot match"),
    ],
)
def test_what_is_not_plain_lora_is_refused(small, tmp_path, factors, settings, words):
    adapter = written(tmp_path / "style.safetensors", factors, settings)
    assert words in refusal("plan", small, "--lora", adapter)


def test_a_base_takes_such_an_adapter(small, tmp_path):
    adapter = written(tmp_path / "style.safetensors", pair("lora_unet_attn_to_q"))
    graftfs("export", adapter, tmp_path / "out", "--base", small)
    assert tensors_in(tmp_path / "out")["attn.to_q.weight"].equal(B @ A)


def test_a_pickled_file(small, tmp_path):
    (tmp_path / "style").mkdir()
    torch.save(pair("unet.attn.to_q"), tmp_path / "style" / "pytorch_lora_weights.bin")
    graftfs("export", small, tmp_path / "out", "--lora", tmp_path / "style")
    assert tensors_in(tmp_path / "out")["attn.to_q.weight"].equal(B @ A)


def test_a_language_model_takes_no_factors_without_their_config(tmp_path):
    model = written(tmp_path / "model" / "model.safetensors", {"h.weight": B @ A}).parent
    (model / "config.json").write_text('{"model_type": "llama"}')
    adapter = written(tmp_path / "style.safetensors", pair("h", "lora_A.weight", "lora_B.weight"))
    assert "adapter_config.json" in refusal("plan", model, "--lora", adapter)


def test_a_second_transformer_takes_the_factors_of_the_first_when_told(small, tmp_path):
    second = small.rename(tmp_path / "transformer_2")
    adapter = written(tmp_path / "style.safetensors", pair("transformer.attn.to_q"))
    assert "`part: transformer`" in refusal("plan", second, "--lora", adapter)
    step = json.dumps({"lora": {"from": str(adapter), "part": "transformer"}})
    graftfs("export", second, tmp_path / "out", "--step", step)
    assert tensors_in(tmp_path / "out")["attn.to_q.weight"].equal(B @ A)


def test_the_cookbook_takes_an_adapter_of_the_unet_alone(saved, tmp_path, monkeypatch):
    model = saved("sdxl")
    alone = {name: each for name, each in model.factors.items() if name.startswith("unet.")}
    monkeypatch.setenv("PIPELINE", str(model.folder))
    monkeypatch.setenv("ADAPTER", str(written(tmp_path / "style.safetensors", alone)))
    graftfs("export", ROOT / "examples" / "adapt-pipeline.yaml", tmp_path / "out", "--strict")
    for part in model.parts[1:]:
        assert_close(tensors_in(tmp_path / "out" / part), tensors_in(model.folder / part), atol=0)


def test_the_advice_works(small, tmp_path):
    folder = tmp_path / "styles"
    adapter = written(folder / "one.safetensors", pair("lora_unet_a_b_c") | {"clip_l": A})
    written(folder / "two.safetensors", CONV)
    assert "name that file itself" in refusal("plan", small, "--lora", folder)
    lora = {"from": "view:adapter", "rename": {"lora_unet_a_b_c": "a_b.c"}}
    views = {
        "adapter": {"from": adapter, "steps": [{"strip": "clip_l"}]},
        "merged": {"from": small, "steps": [{"lora": lora}]},
    }
    recipe = write_recipe(tmp_path / "recipe.yaml", {"views": views})
    graftfs("export", recipe, tmp_path / "out", "--view", "merged")
    assert tensors_in(tmp_path / "out")["a_b.c.weight"].equal(B @ A)
