"""`output: {folder}`, in the commands that need no mount."""

import hashlib
import json

import pytest
from harness import (
    graftfs,
    random_bf16,
    read_config,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)

WEIGHTS = {f"layers.{n}.weight": random_bf16(n, 8, 64) for n in range(3)}
FILES = ["LICENSE", "m-bf16.safetensors", "m-f16.safetensors", "m-f32.safetensors"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = write_model(tmp_path / "model", WEIGHTS)
    (folder / "LICENSE").write_text("terms")
    return folder


def ladder(model, types=("bf16", "f16", "f32"), **output):
    view = {"each": {"t": types}, "from": model, "steps": [{"cast": "${t}"}]}
    view["output"] = {"folder": ".", "stem": "m-${t}", "index": "never"} | output
    return write_recipe(model.parent / "ladder.json", {"views": {"${t}": view}})


def pair(model, first, second):
    views = {"one": {"from": model} | first, "two": {"from": model} | second}
    for view in views.values():
        view["output"] = {"folder": "."} | view.get("output", {})
    return write_recipe(model.parent / "pair.json", {"views": views})


@pytest.mark.parametrize(("given", "prefix"), [(".", ""), ("./a//b/", "a/b/")])
def test_each_command_has_each_file_once(model, tmp_path, given, prefix):
    recipe, out = ladder(model, folder=given), tmp_path / "out"
    paths = [prefix + name for name in FILES]
    assert [file["path"] for file in report("export", recipe, out, "--manifest")["files"]] == paths
    files = read_tree(out)
    manifest = json.loads(files.pop("graftfs-manifest.json"), object_pairs_hook=list)
    assert [path for path, _ in dict(manifest)["files"]] == sorted(files) == paths
    for name in ("bf16", "f16", "f32"):
        graftfs("export", recipe, tmp_path / name, "--view", name)
        alone = read_tree(tmp_path / name)
        assert alone == {
            file: files[prefix + file] for file in ("LICENSE", f"m-{name}.safetensors")
        }
        pins = read_config(out, "graftfs-manifest.json")["views"][name]["files"]
        assert {file: pin["sha256"] for file, pin in pins.items()} == {
            file: hashlib.sha256(content).hexdigest() for file, content in alone.items()
        }
    assert report("verify", recipe)["files"] == len(paths)
    assert [file["path"] for file in report("warm", recipe)["files"]] == paths[2:]
    assert [len(view["tensors"]) for view in report("ls", recipe)["views"]] == [3, 3, 3]
    listed = graftfs("run", recipe, "--no-mount", "--", "ls", "{}/" + prefix).stdout
    assert sorted(listed.split()) == FILES


def test_equal_files_of_two_sources_do_not_clash(model, tmp_path):
    other = write_model(tmp_path / "other", WEIGHTS)
    recipe = pair(model, {}, {"from": other, "output": {"stem": "other"}})
    (other / "LICENSE").write_text("terms")
    graftfs("export", recipe, "out", "--symlinks")
    assert (tmp_path / "out" / "model.safetensors").resolve() == model / "model.safetensors"
    (other / "LICENSE").write_text("TERMS")
    message = refusal("plan", recipe)
    assert all(word in message for word in ("'LICENSE'", "'one'", "'two'", "`files`"))


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"steps": [{"cast": "f32"}]}, "two files would be called"),
        ({"output": {"stem": "other"}}, "beside one config"),
        ({"output": {"shard_size": "1KiB"}}, "beside one config"),
        ({"output": {"folder": "LICENSE"}}, "both a file and a folder"),
    ],
)
def test_a_clash_names_both_views_and_a_cure(model, second, cause):
    (model / "config.json").write_text("{}")
    message = refusal("plan", pair(model, {}, second))
    assert all(word in message for word in (cause, "'one'", "'two'", "`folder`"))
    second["output"] = second.get("output", {}) | {"folder": "two"}
    graftfs("plan", pair(model, {}, second))


@pytest.mark.parametrize(
    "folder",
    ["", "..", "a/../../b", "/tmp", "~/a", "a" * 256, "a\0b", ".graftfs", "a/.graftfs/b"]
    + [".graftfs-export", "graftfs-manifest.json", "a/graftfs.json"],
)
def test_a_folder_cannot_escape_or_be_reserved(model, tmp_path, folder):
    assert "folder '" in refusal("export", ladder(model, folder=folder), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_force_replaces_only_the_models_that_it_writes_again(model, tmp_path):
    out = tmp_path / "out"
    graftfs("export", ladder(model, ["bf16", "f16"]), out)
    graftfs("export", ladder(model), out, "--force")
    assert sorted(read_tree(out)) == FILES
    for stranger in ("a.gguf", "z.safetensors", "notes.txt"):
        (out / stranger).write_text("precious")
        assert stranger in refusal("export", ladder(model), out, "--force")
        (out / stranger).unlink()
    assert "m-f16" in refusal("export", ladder(model, ["bf16", "f32"]), out, "--force")
    assert "another model" in refusal("export", ladder(model, ["bf16"]), out, "--force")
    assert sorted(read_tree(out)) == FILES
    graftfs("export", ladder(model, ["bf16"]), tmp_path / "one")
    (tmp_path / "one" / "imatrix.gguf").write_text("precious")
    assert "imatrix" in refusal("export", ladder(model, ["bf16"]), tmp_path / "one", "--force")


@pytest.mark.parametrize("card", [False, True])
def test_a_thin_folder_holds_one_view(model, tmp_path, card):
    recipe = ladder(model, folder="a", card=card)
    assert "--view" in refusal("export", recipe, "thin", "--thin")
    graftfs("export", recipe, "thin", "--thin", "--view", "f16")
    graftfs("export", recipe, "direct", "--view", "f16")
    (tmp_path / "thin" / "README.md").unlink(missing_ok=True)
    graftfs("export", "./thin", "full")
    assert read_tree(tmp_path / "full") == read_tree(tmp_path / "direct")
