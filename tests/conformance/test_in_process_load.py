"""`graftfs.load`, against `from_pretrained` of an export."""

import json
import os
import re
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import graftfs
import harness
import peft
import pytest
import tiny_models
import torch
import transformers
from mounts import as_user, shared_host, shell
from tiny_models import logits
from transformers import AutoModelForCausalLM

pytestmark = pytest.mark.usefixtures("package")


@pytest.fixture
def llama(tmp_path):
    return tiny_models.make("llama", tmp_path / "base")


def adapt(model, folder, **keywords):
    torch.manual_seed(0)
    tuned = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **keywords))
    tuned.save_pretrained(folder)
    return tuned


def same_as_the_export(recipe, auto=AutoModelForCausalLM, **keywords):
    graftfs.export(recipe, "out", cache_size="0")
    expected, their_info = auto.from_pretrained("out", output_loading_info=True, **keywords)
    with mock.patch("tempfile.tempdir", os.getcwd()):
        model, info = graftfs.load(auto, recipe, output_loading_info=True, **keywords)
    assert not list(Path().glob("graftfs-*"))
    assert type(model).__name__ == type(expected).__name__ and info == their_info
    assert not info["missing_keys"]
    assert model.config.to_diff_dict() == expected.config.to_diff_dict()
    assert model.generation_config == expected.generation_config
    for found, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        assert (found.dtype, found.shape, found.device) == (
            wanted.dtype,
            wanted.shape,
            wanted.device,
        )
    assert torch.equal(logits(model), logits(expected))
    assert "graftfs-" not in str([model.name_or_path, model.config.to_dict()])
    return model


@pytest.mark.parametrize(
    ("kind", "steps", "keywords"),
    [
        ("llama", [{"quantize": "fp8"}], {"dtype": "auto"}),
        ("llama", [{"quantize": "w4a16"}], {"device_map": "cpu"}),
        ("llama", [{"layers": "1,0"}], {"dtype": torch.bfloat16, "use_safetensors": True}),
        ("gemma2", [{"cast": "bf16"}], {"attn_implementation": "eager"}),
        ("mixtral", [{"experts": {"keep": [2, 0]}}, {"cast": "f16"}], {"dtype": "float32"}),
        ("qwen3_vl_moe", [{"cast": "bf16"}], {}),
        ("t5", [{"cast": "bf16"}], {}),
    ],
)
def test_families(tmp_path, kind, steps, keywords):
    tiny_models.make(kind, tmp_path / "base")
    auto = getattr(transformers, "AutoModelFor" + tiny_models.FAMILIES[kind][0])
    recipe = {"from": "./base", "steps": steps, "output": {"shard_size": "200KB"}}
    model = same_as_the_export(recipe, auto, **keywords)
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == (kind in ("gemma2", "t5"))


def test_the_dtype_of_the_weights_and_the_generation_config(llama):
    llama.generation_config.repetition_penalty = 1.25
    llama.save_pretrained("half")
    tensors = {name: tensor.numpy() for name, tensor in llama.half().state_dict().items()}
    # The first file decides, and it does not hold the first name.
    head = {"lm_head.weight": tensors.pop("lm_head.weight").astype("float32")}
    config = harness.read_config(Path("half"))
    del config["dtype"]
    os.remove("half/model.safetensors")
    harness.write_model(Path("half"), tensors, head, config=config)
    model = same_as_the_export("./half", transformers.LlamaForCausalLM)
    assert model.dtype == torch.float16 and model.generation_config.repetition_penalty == 1.25
    assert model.name_or_path == model.config.name_or_path == model.model.name_or_path == "./half"


def test_weights_that_are_offloaded_to_disk(llama, tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    recipe = {"from": "./base", "steps": [{"cast": "bf16"}]}
    same_as_the_export(recipe, device_map=places, offload_folder=tmp_path / "offload")


REMOTE_CODE = """
from transformers import LlamaForCausalLM

class Doubled(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = 2 * output.logits
        return output
"""


def test_remote_code(llama, tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    llama.config.auto_map = {"AutoModelForCausalLM": "doubled.Doubled"}
    llama.save_pretrained("custom")
    Path("custom/doubled.py").write_text(REMOTE_CODE)
    model = same_as_the_export("./custom", trust_remote_code=True)
    assert torch.equal(logits(model), 2 * logits(llama))


def test_an_adapter_alone_or_beside_the_weights(llama):
    tuned = adapt(llama, "adapter", target_modules=["q_proj"])
    assert torch.equal(logits(same_as_the_export("./adapter")), logits(tuned))
    tuned.save_pretrained("base")
    with pytest.raises(graftfs.Error, match="merge it"):
        graftfs.load(AutoModelForCausalLM, "./base")


def test_steps_as_keywords_and_an_open_view(llama):
    expected = logits(adapt(llama, "adapter", target_modules=["q_proj"]))
    model = graftfs.load(AutoModelForCausalLM, "./base", lora="./adapter", cache_size="0")
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)
    assert model.name_or_path == ""
    with graftfs.open("./base", lora="./adapter") as view:
        for _ in range(2):
            assert torch.equal(logits(graftfs.load(AutoModelForCausalLM, view)), logits(model))
        with pytest.raises(graftfs.Error, match="give quantize to graftfs.open"):
            graftfs.load(AutoModelForCausalLM, view, quantize="fp8")
    with pytest.raises(graftfs.Error, match="revision"):
        graftfs.load(AutoModelForCausalLM, "./base", revision="v2")


def test_no_step_is_ignored(llama):
    model = graftfs.load(AutoModelForCausalLM, "./base", config={"set": {"rms_norm_eps": 0.5}})
    assert model.config.rms_norm_eps == 0.5
    assert (
        graftfs.load(AutoModelForCausalLM, "./base", config=model.config).config.rms_norm_eps == 0.5
    )
    with pytest.raises(graftfs.Error, match="did you mean 'quantize'"):
        graftfs.load(AutoModelForCausalLM, "./base", quantise="fp8")
    names = re.findall(r"^([a-z]+)  ", harness.graftfs("steps").stdout, re.M)
    assert "experts" in names
    assert not graftfs._flags.split_keywords(dict.fromkeys(names, {}))[1]


def test_what_is_saved_in_the_folder_is_neither_ignored_nor_lost(llama, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", os.getcwd())
    with graftfs.open("./base") as view:
        folder, llama.config.rms_norm_eps = view.folder, 0.5
        llama.save_pretrained(folder)
        with pytest.raises(graftfs.Error, match="config.json has been edited"):
            graftfs.load(AutoModelForCausalLM, view)
    assert AutoModelForCausalLM.from_pretrained(folder).config.rms_norm_eps == 0.5
    assert (graftfs.open("./base").folder / "config.json").exists()


def test_a_config_that_names_its_weights(llama):
    config = harness.read_config(Path("base")) | {"transformers_weights": "own.safetensors"}
    Path("base/config.json").write_text(json.dumps(config))
    with pytest.raises(graftfs.Error, match="own.safetensors"):
        graftfs.load(AutoModelForCausalLM, "./base")
    os.rename("base/model.safetensors", "base/own.safetensors")
    assert torch.equal(logits(graftfs.load(AutoModelForCausalLM, "./base")), logits(llama))


def test_local_files_only_and_no_home(llama, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "GRAFTFS_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    model = graftfs.load(AutoModelForCausalLM, "./base", local_files_only=True)
    assert torch.equal(logits(model), logits(llama))
    with pytest.raises(graftfs.Error, match="(?i)offline"):
        graftfs.load(AutoModelForCausalLM, "some/model", local_files_only=True)


def test_no_flag_of_a_view_falls_through_to_transformers():
    flags = set(re.findall(r"^  --([a-z-]+)", harness.graftfs("warm", "--help").stdout, re.M))
    keywords = {"for_" if flag == "for" else flag.replace("-", "_"): 1 for flag in flags}
    assert set(graftfs._flags.split_keywords(keywords)[1]) <= {"json", "part", "copies"}


def test_a_source_that_changes_during_the_load(llama):
    class Disturbed(transformers.LlamaForCausalLM):
        def eval(self):
            with open("base/model.safetensors", "r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(b"else")
            return super().eval()

    with pytest.raises(graftfs.Error, match="changed"):
        graftfs.load(Disturbed, "./base")


ANSWER = """if True:
    import graftfs, os, sys, torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    assert os.getuid() != 0 and not os.path.exists("/dev/fuse")
    with graftfs.open(sys.argv[1], lora=sys.argv[2], quantize="fp8") as view:
        tokenizer = AutoTokenizer.from_pretrained(view.folder)
        model = graftfs.load(AutoModelForCausalLM, view, dtype="auto")
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    prompt = tokenizer("London is in England, and Paris is in", return_tensors="pt")
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=1, do_sample=False)[0, -1:]))"""


@pytest.mark.root
def test_a_plain_user_with_no_fuse_and_no_room_for_a_copy(smollm):
    names = [f"model.layers.{n}.self_attn.q_proj" for n in range(30)]
    adapter = {
        f"base_model.model.{name}.lora_{side}.weight": harness.random_bf16([n, len(shape)], *shape)
        for n, name in enumerate(names)
        for side, shape in (("A", (4, 576)), ("B", (576, 4)))
    }
    with shared_host() as (folder, enter):
        (folder / "adapter").mkdir()
        harness.write_shard(folder / "adapter" / "adapter_model.safetensors", adapter)
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["q_proj"]}
        (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config))
        # These may lie where only root can look.
        for name, place in {
            "python": sys.base_prefix,
            "libraries": sysconfig.get_path("purelib"),
            "package": harness.ROOT / "python",
            "build": harness.PROGRAM.parent,
            "hub": smollm.parent.parent,
        }.items():
            shell(*enter, "mount", "--mkdir", "--bind", "--read-only", place, folder / name)
        shell(*enter, "mount", "--mkdir", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder / "home")
        shell(*enter, "sh", "-c", "mount -t tmpfs tmpfs /dev && mknod -m 666 /dev/null c 1 3")
        shell(*enter, "mknod", "-m", "666", "/dev/urandom", "c", 1, 9)
        places = [f"{name}={folder}/home" for name in ("HOME", "TMPDIR", "HF_HOME")]
        places += [
            f"GRAFTFS_CACHE={folder}/home/cache",
            f"GRAFTFS_PROGRAM={folder}/build/graftfs",
            f"PYTHONPATH={folder}/package:{folder}/libraries",
            f"LD_LIBRARY_PATH={folder}/python/lib",
        ]
        python = folder / "python" / "bin" / f"python{sysconfig.get_python_version()}"
        model = folder / "hub" / "snapshots" / smollm.name
        done = shell(
            *enter, *places, *as_user(65534), python, "-c", ANSWER, model, folder / "adapter"
        )
    assert done.stdout == " France\n"
