"""A mount in which several views have one folder."""

import pytest
from harness import graftfs, mount_status, mounted, random_bf16, report, write_model, write_recipe
from mounts import QUICK, crash, differing, exported, shows, wait_until


def weights(folder, seed=0):
    tensors = {f"layers.{n}.weight": random_bf16(seed + n, 8, 64) for n in range(2)}
    write_model(folder, tensors)
    (folder / "LICENSE").write_text("terms")
    return folder


def view(source, stem, cast="f32", **output):
    output = {"folder": ".", "stem": stem, "shard_size": "2KiB", "card": True} | output
    return {"from": source, "steps": [{"cast": cast}], "output": output}


@pytest.fixture
def views(tmp_path):
    return {name: view(weights(tmp_path / name, seed), name) for seed, name in enumerate("ab")}


def generations(mnt):
    return {each["name"]: each["generation"] for each in mount_status(mnt)["views"]}


def test_shards_of_two_views_can_be_read_in_turns(views, tmp_path, mnt):
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    expected = exported(recipe)
    with mounted(recipe, mnt):
        shards = sorted(mnt.glob("*.safetensors"), key=lambda path: path.name[1:])
        assert [path.name[0] for path in shards] == list("abab")
        assert all(path.read_bytes() == expected[path.name] for path in shards)
        assert [each["folder"] for each in mount_status(mnt)["views"]] == ["", ""]
        for name in views:
            assert f"View {name}" in (mnt / ".graftfs/views" / name / "plan.txt").read_text()
        for replace_server in (crash, lambda folder: graftfs("restart", folder)):
            replace_server(mnt)
            assert differing(mnt, expected) == []


def test_a_reload_changes_the_views_of_a_folder_together(views, tmp_path, mnt):
    views["apart"] = view(tmp_path / "a", "a", folder="apart")
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    before = exported(recipe)
    with mounted(recipe, mnt, *QUICK):
        first = generations(mnt)
        with open(mnt / "a-00001-of-00002.safetensors", "rb"):
            views["b"] = view(tmp_path / "b", "b", "f16")
            views["apart"]["output"]["folder"] = "moved"
            write_recipe(recipe, {"views": views})
            assert report("reload", mnt)["pending"] == [""]
            assert (mnt / "moved").exists() and not (mnt / "apart").exists()
            assert all(generations(mnt)[name] == first[name] for name in "ab")
            assert (mnt / "README.md").read_bytes() == before["README.md"]
        wait_until(lambda: not mount_status(mnt)["reload"]["pending"])
        assert differing(mnt, exported(recipe)) == []

        write_recipe(recipe, {"views": views | {"c": view(tmp_path / "a", "b", "f16")}})
        assert "'b' and 'c'" in graftfs("reload", mnt, status=2).stderr


def test_a_folder_heals_with_a_card_of_all_its_views(views, tmp_path, mnt):
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    with mounted(recipe, mnt, *QUICK):
        first = generations(mnt)
        write_model(tmp_path / "b", {"larger.weight": random_bf16(9, 64, 64)})
        wait_until(lambda: generations(mnt)["b"] != first["b"])
        expected = exported(recipe)
        wait_until(lambda: shows(mnt, expected))


def test_a_refused_save_is_left_out_of_the_folder_and_its_card(tmp_path, mnt):
    def save(name, tensor):
        write_model(tmp_path / "run" / name, {tensor: random_bf16(0, 8, 64)}, config={"a": 1})

    save("good-1", "weight")
    save("refused-2", "other")
    swept = view("./run/${n}", "${n}") | {"each": {"n": {"folders": "./run/*"}}}
    swept["steps"] = [{"keep": "weight"}, {"files": {"drop": "config.json"}}]
    recipe = write_recipe(tmp_path / "recipe.json", {"views": {"${n}": swept}})
    with mounted(recipe, mnt, "--watch", *QUICK):
        save("good-3", "weight")
        wait_until((mnt / "good-3.safetensors").exists)
        crash(mnt)
        card = (mnt / "README.md").read_text()
        assert "good-1.safetensors" in card and "good-3.safetensors" in card
        assert "refused-2" not in card
        assert [each["view"] for each in mount_status(mnt)["reload"]["left_out"]] == ["refused-2"]
