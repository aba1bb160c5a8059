"""The folder of `run`, and how its command is told of it."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import needs
import pytest
from harness import PROGRAM, graftfs, write_recipe
from mounts import children_of, has_ended, layered_model, wait_until


@pytest.fixture(params=[(), ("--no-mount",)], ids=["mount", "real files"])
def way(request):
    if not request.param:
        needs.require(needs.MOUNT)
    return request.param


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path)
    layered_model(tmp_path / "base", layers=1, rows=4)
    return tmp_path / "tmp"


def folder_of(*words, **options):
    return Path(graftfs("run", *words, "--", "echo", "{}", **options).stdout.rstrip("\n"))


@contextlib.contextmanager
def running(*words):
    command = [PROGRAM, "run", *words, "--", "sh", "-c", "echo {}; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        yield run, Path(run.stdout.readline().rstrip("\n"))


def test_a_view_keeps_its_folder_however_it_is_named(way, tmp_path, temporary):
    first = folder_of("./base", "--cast", "f16", *way)
    assert "base" in first.name
    layered_model(tmp_path / "base", layers=1, rows=4, seed=1)
    recipe = write_recipe(tmp_path / "r.json", {"from": "./base", "steps": [{"cast": "f16"}]})
    for words in (["base/", "--cast=f16", "--threads", "1"], [recipe]):
        assert folder_of(*words, *way) == first
    assert folder_of(tmp_path / "base", "--cast", "f16", *way, cwd="/") == first
    others = {folder_of("./base", *steps, *way) for steps in ([], ["--cast", "f32"])}
    assert len(others | {first}) == 3 and list(temporary.iterdir()) == []


def test_only_a_run_that_finds_it_taken_gets_another(way):
    with running("./base", *way) as (_, first):
        second = folder_of("./base", *way)
        assert second != first and "base" in second.name and (first / "config.json").exists()
    assert folder_of("./base", *way) == first


def test_the_folder_of_a_run_that_was_killed_with_all_its_helpers_is_taken_again(way):
    with running("./base", *way) as (run, folder):
        helpers = children_of(run.pid)
        os.kill(run.pid, signal.SIGSTOP)
        for pid in [*helpers, run.pid]:
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, helpers)))
    assert folder.name in os.listdir(folder.parent)
    assert folder_of("./base", *way) == folder and os.listdir(folder.parent) == []


@pytest.mark.root
@pytest.mark.parametrize("kind", ["folder", "link", "lock", "link for a lock"])
def test_what_another_user_has_put_there_is_left_alone(way, tmp_path, kind):
    folder = folder_of("./base", *way)
    lock = folder.with_name(f".{folder.name}.lock")
    victim = tmp_path / "victim"
    victim.write_text("kept")
    theirs = lock if "lock" in kind else folder
    if "link" in kind:
        theirs.symlink_to(victim if "lock" in kind else tmp_path / "base")
    else:
        theirs.mkdir() if kind == "folder" else theirs.touch()
    os.chown(theirs, 4321, 4321, follow_symlinks=False)
    assert folder_of("./base", *way) != folder
    assert os.listdir(folder.parent) == [theirs.name] and victim.read_text() == "kept"
    assert (tmp_path / "base" / "config.json").exists()


def test_files_that_are_found_under_its_name_are_kept(way, temporary):
    folder = folder_of("./base", *way)
    folder.mkdir()
    (folder / "mine").write_text("kept")
    done = graftfs("run", "./base", *way, "--", "echo", "{}")
    [kept] = folder.parent.iterdir()
    assert done.stdout.strip() == str(folder) and str(kept) in done.stderr
    assert (kept / "mine").read_text() == "kept"


def test_a_sources_name_stays_text_in_a_shell(tmp_path):
    (tmp_path / "base").rename(tmp_path / "模型 $(touch made);'")
    script = "cat {}/config.json; echo; echo {}"
    done = graftfs("run", "./模型 $(touch made);'", "--no-mount", "--", "sh", "-c", script)
    assert "llama" in done.stdout and "模型" in done.stdout and not (tmp_path / "made").exists()


WORDS = {
    "{}": "F",
    "--model={}/a:{}": "--model=F/a:F",
    "{{}}": "{}",
    "find {} -exec ls {{}} +": "find F -exec ls {} +",
    '{"rope": {}}': '{"rope": {}}',
    ' [{}, {"a": {"b": {}}}] ': ' [{}, {"a": {"b": {}}}] ',
    '{"path": "{}/x", "q\\"": {}, "{{}}": 1}': '{"path": "F/x", "q\\"": {}, "{}": 1}',
    '--hf-overrides={"a": {}, "b": "{}"}': '--hf-overrides={"a": {}, "b": "F"}',
    '-O{"a":{}}': '-O{"a":{}}',
    """serve {} --x '{"a": {}}' [{}]""": """serve F --x '{"a": {}}' [F]""",
    "[{}]": "[{}]",
    "{a: {}}": "{a: F}",
    "": "",
}


def test_placeholders():
    done = graftfs("run", "./base", "--no-mount", "--", "printf", "%s\\n", *WORDS)
    lines = done.stdout.splitlines()
    assert [line.replace(lines[0], "F") for line in lines] == list(WORDS.values())
    assert done.stderr == ""


def test_the_folder_is_escaped_in_json(tmp_path, monkeypatch):
    (tmp_path / 'a "b\\').mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / 'a "b\\'))
    words = ["--no-mount", "--cache-size", "0", "--", "printf", "%s\\n", "{}", '["{}"]']
    plain, listed = graftfs("run", "./base", *words).stdout.splitlines()
    assert json.loads(listed) == [plain] and '"' in plain


def test_a_command_without_a_placeholder_is_warned_and_has_the_variable(way, monkeypatch):
    monkeypatch.setenv("GRAFTFS_FOLDER", "that of an outer run")
    done = graftfs("run", "./base", *way, "--", "printenv", "GRAFTFS_FOLDER")
    assert "no {}, " in done.stderr and "GRAFTFS_FOLDER" in done.stderr
    assert Path(done.stdout[:-1]) == folder_of("./base", *way)
