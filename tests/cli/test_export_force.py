"""What `export --force` replaces, what it refuses, and what a kill leaves."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAM, graftfs, read_tensors, read_tree, refusal, write_model, write_recipe
from mounts import as_user, bindfs, disk, shared_host, shell
from released.models import write_models


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = {"model.layers.0.mlp.up_proj.weight": np.full((64, 64), np.nan, np.float32)}
    return write_model(tmp_path / "model", tensors, config={"model_type": "llama"})


def folder_with(names, folder="out"):
    for name in names.split():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(
            '{"weight_map": {"a": "layers-0.safetensors", "b": "mtp.safetensors"}}'
        )
    return Path(folder)


def spared(*words, **options):
    """The message of an export that must change nothing."""
    before = read_tree(Path("."))
    message = refusal("export", *words, "--force", "--cache-size", "0", **options)
    assert read_tree(Path(".")) == before
    return message


def test_it_replaces_all_or_nothing(model):
    out = write_model(Path("out"), {"a": np.ones(1)}, {"b": np.ones(1)})
    (out / "link").symlink_to(model)
    out.chmod(0o2750)
    source = read_tree(model)
    assert "--force" in refusal("export", model, out)
    assert "NaN" in spared(model, out, "--quantize", "fp8")
    graftfs("export", model, out, "--force", "--cache-size", "0")
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]
    assert read_tensors(out) == read_tensors(model) and read_tree(model) == source
    assert out.stat().st_mode & 0o7777 == 0o2750 and sorted(os.listdir()) == ["model", "out"]


@pytest.mark.parametrize(
    "names",
    [
        "config.json",
        "model.gguf Modelfile README.md graftfs-manifest.json",
        "a-00001-of-00002.gguf a-00002-of-00002.gguf",
        "model.safetensors-00001-of-00002.safetensors model.safetensors-00002-of-00002.safetensors",
        "part-00001-of-00002.safetensors part-00002-of-00002.safetensors config.json vocab.txt",
        "layers-0.safetensors mtp.safetensors model.safetensors.index.json",
        "model.safetensors pytorch_model.bin tf_model.h5 onnx/model.onnx"
        " original/consolidated.00.pth",
        "model.safetensors config.json 1_Pooling/config.json 2_Dense/model.safetensors"
        " assets/logo.png",
        "model.safetensors config.json training_args.bin modeling_own.py .cache/download/a.lock",
        "adapter_model.safetensors adapter_config.json",
    ],
)
def test_one_model_is_replaced(model, names):
    graftfs("export", model, folder_with(names), "--force")
    assert read_tree(Path("out")) == read_tree(model)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("one/model.safetensors", "another model"),
        ("model.safetensors config.json org/two/pytorch_model.bin", "another model"),
        ("model.safetensors config.json final/adapter_model.safetensors", "another model"),
        ("original/model.safetensors", "another model"),
        ("model.safetensors config.json original/model.safetensors", "another model"),
        ("model.v1.safetensors model.v2.safetensors", "another model"),
        ("model.pt train.py", "a PyTorch file"),
        ("model.safetensors train.py", "part of no model"),
        ("model.safetensors config.json data/train.jsonl", "part of no model"),
        ("mtp.safetensors model.safetensors model.safetensors.index.json", "another model"),
        ("a.gguf b.gguf", "another model"),
        ("model.safetensors model.gguf", "another model"),
        ("model.safetensors style-lora.safetensors", "another model"),
        ("model.safetensors .git/HEAD", "a repository"),
        ("model.safetensors code/.git", "a repository"),
        ("model.safetensors optimizer.pt", "training run"),
        ("model.safetensors trainer_state.json", "training run"),
        ("model.safetensors rng_state_3.pth", "training run"),
        ("model.safetensors checkpoint-5/config.json", "training run"),
        ("model.safetensors dcp/__0_0.distcp", "training run"),
        ("last.ckpt", "a PyTorch file"),
        ("thesis.tex", "part of no model"),
        ("config.json src/main.py", "part of no model"),
        ("model.gguf holiday.jpg", "part of no model"),
    ],
)
def test_anything_else_is_refused(model, names, cause):
    assert cause in spared(model, folder_with(names))


def test_an_export_that_passes_on_training_state_replaces_only_the_same_state(model):
    (model / "optimizer.pt").write_text("step 1")
    for _ in range(2):
        graftfs("export", model, "out", "--force")
    (model / "optimizer.pt").write_text("step 2")
    assert "training run" in spared(model, "out")


def test_several_views_replace_an_export_of_the_same_views(model):
    def recipe(*names):
        return write_recipe(Path("r.json"), {"views": {name: {"from": model} for name in names}})

    for _ in range(2):
        graftfs("export", recipe("checkpoint-1", "a/b"), "out", "--force", "--manifest")
    assert "a/b/model.safetensors" in spared(recipe("checkpoint-1"), "out")
    spared(model, "out")


def test_inputs_and_the_working_folder_are_spared(model, tmp_path):
    work = write_model(tmp_path / "work", {"a": np.ones(1)})
    for place in (model, tmp_path, "."):
        spared(model, place, cwd=work)


@pytest.mark.parametrize(
    "other",
    [
        {"from": "./out"},
        {"from": "./model", "steps": [{"graft": {"from": "out/model.safetensors"}}]},
        {"from": "./merge.json"},
        {"from": "./linked"},
        {"from": "./absent", "steps": [{"lora": "out"}]},
    ],
)
def test_the_inputs_of_the_other_views_are_spared(model, other):
    write_model(Path("out"), {"a": np.ones(1)})
    Path("linked").mkdir()
    Path("linked/model.safetensors").symlink_to("../out/model.safetensors")
    write_recipe(Path("merge.json"), {"merge_method": "passthrough", "models": [{"model": "out"}]})
    recipe = write_recipe(Path("r.json"), {"views": {"a": {"from": model}, "b": other}})
    assert "export folder" in spared(recipe, "out", "--view", "a")


def test_a_word_of_another_view_is_no_input(model):
    views = {"a": {"from": model}, "b": {"from": model, "steps": [{"cast": "f16"}]}}
    folder_with("model.safetensors", "f16")
    graftfs("export", write_recipe(Path("r.json"), {"views": views}), "f16", "--view=a", "--force")


def test_the_hubs_cache_is_spared(model, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    repository = Path("hf/hub/models--org--m")
    snapshot = shutil.copytree(model, repository / "snapshots" / ("a" * 40))
    folder_with("refs/main", repository)
    (repository / "refs/main").write_text("a" * 40)
    for source, place in itertools.product(["org/m", model], [snapshot, repository, "hf"]):
        spared(source, place)


def test_no_part_of_a_split_gguf_is_replaced(tmp_path):
    write_models(tmp_path, "split", "q8")
    first, second = sorted(Path("split").iterdir())
    for source in (first, "q8"):
        assert "split GGUF" in spared(source, second)
    assert "input" in spared(first, "split")


def test_a_link_to_a_gguf_is_replaced_and_not_followed(tmp_path):
    write_models(tmp_path, "q8", "f16")
    before = read_tree(Path("q8"))
    for source in ("q8", "f16"):
        graftfs("export", "q8", "linked.gguf", "--symlinks", "--force")
        graftfs("export", source, "linked.gguf", "--force")
        assert not Path("linked.gguf").is_symlink() and read_tree(Path("q8")) == before


def test_a_name_that_ends_in_gguf_gives_that(tmp_path):
    write_models(tmp_path, "moe")
    graftfs("export", "moe", "plain.GGUF")
    graftfs("export", "moe", "asked.gguf", "--quantize", "gguf-bf16")
    assert Path("plain.GGUF").read_bytes() == Path("asked.gguf").read_bytes()
    assert "such as gguf-bf16" in refusal("export", "moe", "other.gguf", "--quantize", "fp8")
    recipe = write_recipe(Path("r.json"), {"from": "moe", "output": {"container": "npy"}})
    assert "the recipe asks for npy" in refusal("export", recipe, "other.gguf")


@pytest.mark.root
@pytest.mark.parametrize("kind", ["folder", "file", "tmpfs"])
def test_a_mount_of_any_kind_is_spared(model, tmp_path, kind):
    place = folder_with("model.safetensors notes").absolute() / (
        "notes" if kind == "file" else "a b"
    )
    other = folder_with("notes", "other")
    words = {
        "folder": ["--bind", other],
        "file": ["--bind", other / "notes"],
        "tmpfs": ["-t", "tmpfs", "tmpfs"],
    }
    if kind != "file":
        place.mkdir()
    shell("mount", *words[kind], place)
    try:
        assert "a mount in it" in spared(model, "out")
    finally:
        shell("umount", place)


@pytest.mark.root
def test_an_input_is_known_under_a_second_path(model, tmp_path):
    with disk(tmp_path / "volume", "--bind", model) as volume:
        assert "overlaps the input" in spared(model, volume)
        assert "overlaps the input" in spared(volume, model)


@pytest.mark.root
def test_old_files_that_cannot_be_removed_are_named():
    with shared_host() as (folder, enter):
        source = write_model(folder / "model", {"a": np.ones(1)})
        out = folder_with("model.safetensors config.json assets/root/x", folder / "out")
        for path in (folder, out, out / "assets"):
            os.chown(path, 65534, 65534)
        export = [
            *enter,
            *as_user(65534),
            "graftfs",
            "export",
            source,
            out,
            "--force",
            "--cache-size=0",
        ]
        assert "could not be removed" in shell(*export).stderr
        assert read_tree(out) == read_tree(source) and shell(*export).stderr == ""


@pytest.mark.root
@pytest.mark.parametrize("place", ["folder", "mount point", "no exchange"])
def test_a_kill_at_any_step_leaves_the_old_export_or_the_new(model, tmp_path, place):
    def shown():
        return {name: data for name, data in read_tree(out).items() if not name.startswith(".")}

    folder_with("1_Pooling/config.json", model)
    first = folder_with("model-00001-of-00002.safetensors config.json assets/old", "first")
    old, new, seen = read_tree(first), read_tree(model), set()
    with contextlib.ExitStack() as mounts:
        out = tmp_path / "volume" / "out"
        out.parent.mkdir()
        if place == "mount point":
            mounts.enter_context(disk(out, "-t", "tmpfs", "tmpfs"))
        if place == "no exchange":
            mounts.enter_context(bindfs(tmp_path / "beneath", out.parent))
        for call in ("rename", "renameat2", "link", "symlink", "unlink", "unlinkat", "rmdir"):
            for number in itertools.count(1):
                graftfs("export", model, out, "--force")
                assert read_tree(out) == new and not any(p.is_symlink() for p in out.rglob("*"))
                shell("find", out, "-mindepth", 1, "-delete")
                shutil.copytree(first, out, dirs_exist_ok=True)
                kill = ["-e", f"trace=?{call}", "-e", f"inject=?{call}:signal=KILL:when={number}"]
                words = [PROGRAM, "export", model, out, "--force"]
                environment = os.environ | {"LSAN_OPTIONS": "detect_leaks=0"}
                done = shell("strace", *kill, *words, status=None, env=environment)
                assert shown() in (old, new), (call, number)
                if done.returncode == 0:
                    break
                seen.add(shown() == new)
    assert seen == {False, True}
