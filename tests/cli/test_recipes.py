"""Recipes, patterns, templates and step flags."""

import json

import pytest
from harness import (
    graftfs,
    mounted,
    read_config,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)
from shards import listing, loadable_tensors, named, recipe_for, tensors_of

NAMES = ["head", "l.1.q.w", "l.10.q.w", "l.2.k.b", "lx1.w", "q_lora_a"]


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", named(*NAMES), config={"a": 1})


@pytest.mark.parametrize(
    "patterns, kept",
    [
        ("head", ["head"]),
        ("head*", ["head"]),
        ("l.1*", ["l.1.q.w", "l.10.q.w"]),
        ("*.w", ["l.1.q.w", "l.10.q.w", "lx1.w"]),
        ("{x}.w", ["lx1.w"]),
        ("{p}_lora_a", ["q_lora_a"]),
        (r"re:l\.\d\..*", ["l.1.q.w", "l.2.k.b"]),
        ("re:l|head", ["head"]),
        (["head", "*.b"], ["head", "l.2.k.b"]),
    ],
)
def test_a_pattern_matches_whole_names(source, mnt, patterns, kept):
    assert tensors_of(recipe_for(source, {"keep": patterns}), mnt) == named(*kept)
    rest = named(*set(NAMES) - set(kept))
    assert tensors_of(recipe_for(source, {"strip": {"tensors": patterns}}), mnt) == rest


@pytest.mark.parametrize(
    "mapping, result",
    [
        ({"*.*": "*/*"}, "l.10.q/w"),
        ({"l.{n}.{p}.*": "{p}.{n}.{n}.*"}, "q.10.10.w"),
        ({"l.{n}.*": "{n-1:02}.*"}, "09.q.w"),
        ({"l.{n}.*": "{n+5}.{n*2}.{n/3}.{n%4}.{n:04}"}, "15.20.3.2.0010"),
        ({r"re:l\.(\d+)\.(.*)": r"\2.\1"}, "q.w.10"),
        ({r"re:l\.(?P<n>\d+).*": "{n+1}"}, "11"),
        ({"*.w": "first", "l.*": "second"}, "first"),
    ],
)
def test_a_template_takes_what_its_pattern_kept(source, mnt, mapping, result):
    recipe = recipe_for(source, {"keep": "l.10.q.w"}, {"rename": mapping})
    assert tensors_of(recipe, mnt, "--strict") == {result: named("l.10.q.w")["l.10.q.w"]}


def test_matching_nothing_shows_the_closest_names(source):
    assert "closest are 'q_lora_a'" in refusal("plan", source, "--strip", "q_lora_b")
    assert "'haed'" in refusal("plan", recipe_for(source, {"strip": ["haed", "none"]}))


def test_an_idle_pattern_is_a_warning_that_strict_refuses(source, mnt):
    recipe = recipe_for(source, {"keep": ["head", "idle"]})
    (warning,) = report("plan", recipe)["views"][0]["warnings"]
    assert "'idle'" in warning and warning in graftfs("plan", recipe).stderr
    assert tensors_of(recipe, mnt) == named("head")
    assert "'idle'" in refusal("mount", recipe, mnt, "--strict")


def test_optional_silences_both(source, mnt):
    recipe = recipe_for(
        source,
        {"strip": "none", "optional": True},
        {"strip": {"tensors": ["head", "idle"], "optional": True}},
        {"rename": {"none": "x"}, "optional": True},
        {"copy": {"none": "x", "optional": True}},
        {"graft": {"from": source, "tensors": "none", "optional": True}},
    )
    assert tensors_of(recipe, mnt, "--strict") == named(*NAMES[1:])
    assert "'none'" in refusal("plan", recipe_for(source, {"strip": "none", "optional": False}))


def test_step_flags_apply_in_the_order_typed(source, mnt):
    flags = [
        "--keep", "l.*", "--strip", "*.b", "--rename", "l.1.*=x.*", "--strip=l.*",
        "--graft", f"head={source}", "--step", "copy: {head: y}", "--rename", "x.*=[*]",
    ]  # fmt: skip
    head, weight = named("head", "l.1.q.w").values()
    assert tensors_of(source, mnt, *flags) == {"[q.w]": weight, "head": head, "y": head}


def test_paths_start_at_the_recipe_and_expand(source, tmp_path, mnt, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MODEL", "source")
    (tmp_path / "recipes").mkdir()
    paths = ["../source", "~/source/", "../${MODEL}"]
    views = {str(number): {"from": path} for number, path in enumerate(paths)}
    write_recipe(tmp_path / "recipes/r.yml", {"views": views})
    monkeypatch.chdir(tmp_path)
    with mounted("recipes/r.yml", mnt):
        assert [read_tree(mnt / name) for name in views] == [read_tree(source)] * 3


def test_views_nest_and_build_on_each_other(source, tmp_path, mnt):
    (tmp_path / "r.yaml").write_text("""
views:
  a/b: {from: "view:a", steps: [rename: {head: tail}]}
  a: {from: "view:.", steps: [keep: head]}
  .: {from: ./source}
  notes:
    steps:
      - config: {file: sub/notes.json, set: {n: 1}}
""")
    with mounted(tmp_path / "r.yaml", mnt):
        assert loadable_tensors(mnt) == named(*NAMES)
        assert loadable_tensors(mnt / "a") == named("head")
        assert loadable_tensors(mnt / "a/b") == {"tail": named("head")["head"]}
        assert read_config(mnt / "notes", "sub/notes.json") == {"n": 1}
        assert listing(mnt / "notes") == ["sub/notes.json"]
        nested = read_tree(mnt / "a/b")
    with mounted(tmp_path / "r.yaml", mnt, "--view", "a/b"):
        assert read_tree(mnt) == nested
    assert "'notes'" in refusal("plan", tmp_path / "r.yaml", "--view", "ntoes")


def test_one_view_needs_only_its_own_sources(source, tmp_path, mnt):
    views = {"good": {"from": source}, "bad": {"from": "./gone"}}
    recipe = write_recipe(tmp_path / "r.yaml", {"views": views})
    assert tensors_of(recipe, mnt, "--view", "good") == named(*NAMES)
    assert "gone" in refusal("plan", recipe)


def test_a_view_without_a_source_can_gather_tensors(source, tmp_path, mnt):
    steps = [{"graft": {"from": source, "tensors": "head"}}]
    with mounted(write_recipe(tmp_path / "r.yaml", {"steps": steps}), mnt):
        assert listing(mnt) == ["model.safetensors"]
        assert loadable_tensors(mnt) == named("head")


def test_a_quoted_scalar_stays_a_string(tmp_path, mnt):
    (tmp_path / "r.yaml").write_text("""
steps:
  - config:
      set:
        quoted: ["1", '1.0', "true", "null", ""]
        plain: [1, -2, 1.0, 1e-5, 0x1F, 0o17, true, False, null, ~, .inf, 1.2.3, 4bit, no]
""")
    plain = [1, -2, 1.0, 1e-5, 31, 15, True, False, None, None, float("inf"), "1.2.3", "4bit", "no"]
    with mounted(tmp_path / "r.yaml", mnt):
        expected = {"quoted": ["1", "1.0", "true", "null", ""], "plain": plain}
        assert json.dumps(read_config(mnt)) == json.dumps(expected)


SAVED = """# Caf\u00e9
from: ./source
steps:
  - keep: &kept ["head"]
  - keep: *kept
  - config:
      set: {note: "caf\u00e9\u00a0\U0001f600"}
"""
NOTE = {"note": "caf\u00e9\u00a0\U0001f600"}
AS_DICT = {"from": "./source", "steps": [{"keep": "head"}, {"config": {"set": NOTE}}]}
SAVED_FORMS = {
    "plain.yaml": SAVED.encode(),
    "notepad.YAML": SAVED.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage.yaml": SAVED.replace("\n", "\r").encode(),
    "powershell.yaml": SAVED.replace("\n", "\r\n").encode("utf-16"),
    "marked.yml": f"%YAML 1.2\n---\n{SAVED}...\n".encode(),
    "python.json": json.dumps(AS_DICT).encode(),
    "compact.json": json.dumps(AS_DICT, separators=(",", ":"), ensure_ascii=False).encode(),
    "tabs.json": json.dumps(AS_DICT, indent="\t").replace("/", "\\/").encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_recipe_as_people_save_it(source, tmp_path, mnt, name):
    (tmp_path / name).write_bytes(SAVED_FORMS[name])
    with mounted(tmp_path / name, mnt):
        assert loadable_tensors(mnt) == named("head")
        assert read_config(mnt) == {"a": 1} | NOTE
