"""The Python package, as a notebook uses it."""

import contextlib
import gc
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import graftfs
import harness
import needs
import numpy as np
import peft
import pytest
import tiny_models
import torch
from hub_server import Hub
from mounts import children_of, differing, exported, has_ended, layered_model, shell, wait_until

pytestmark = pytest.mark.usefixtures("package")


@pytest.fixture
def model(tmp_path):
    return layered_model(tmp_path / "model 😀", layers=2, rows=64)


@pytest.mark.parametrize("no_mount", [False, True])
def test_transformers_loads_a_recipe_and_the_model_outlives_the_block(tmp_path, no_mount):
    base = tiny_models.make("llama", tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(base, config)
    tuned.save_pretrained(tmp_path / "adapter")
    others = set(children_of(os.getpid()))
    recipe = {"from": "./base", "steps": [{"lora": "./adapter"}]}
    with graftfs.mount(recipe, no_mount=no_mount) as folder:
        assert harness.is_mounted(folder) != no_mount
        [server] = set(children_of(os.getpid())) - others
        loaded = tiny_models.load("llama", folder)
    assert not folder.exists() and not harness.is_mounted(folder)
    torch.testing.assert_close(
        tiny_models.logits(loaded), tiny_models.logits(tuned), atol=1e-4, rtol=0
    )
    del loaded
    wait_until(lambda: gc.collect() >= 0 and has_ended(server))


def test_a_file_that_is_open_is_still_computed_after_the_block(model, tmp_path):
    graftfs.export(model, "out", cast="f32")
    with graftfs.mount(model, cast="f32") as folder:
        file = open(folder / "model.safetensors", "rb")  # noqa: SIM115
    with file:
        assert file.read() == (tmp_path / "out" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("no_mount", [False, True])
def test_a_mount_needs_no_block(tmp_path, no_mount):
    base = tiny_models.make("llama", tmp_path / "base")
    mount = graftfs.mount("./base", no_mount=no_mount)
    assert (mount / "config.json").exists() and os.listdir(mount) == os.listdir(mount.folder)
    assert isinstance(mount, str)  # transformers' `pipeline` takes nothing else for a path.
    loaded = tiny_models.load("llama", mount)
    mount.close()
    mount.close()
    assert not mount.folder.exists()
    assert torch.equal(tiny_models.logits(loaded), tiny_models.logits(base))
    with pytest.raises(graftfs.Error, match="closed"), mount:
        pytest.fail("it was entered")


def test_a_mount_that_is_never_closed_lasts_until_python_ends(model):
    script = """if True:
        import gc, graftfs, os, sys, time
        folder = graftfs.mount(sys.argv[1]).folder
        gc.collect()
        time.sleep(0.3)
        print(os.path.ismount(folder), folder)"""
    needs.require(needs.MOUNT)
    is_there, folder = shell(sys.executable, "-c", script, model).stdout.strip().split(" ", 1)
    assert is_there == "True"
    wait_until(lambda: not os.path.lexists(folder))


def test_a_notebook_sees_the_progress_of_a_command(model, monkeypatch, capsys, caplog):
    graftfs.export(model, "quiet", cast="f32")
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    graftfs.export(model, "out", cast="f32")
    *bars, last, _ = capsys.readouterr().err.split("\r")
    assert re.match(r"exporting \[.*% of .* left", bars[0]) and last.isspace()
    assert caplog.records == []


def test_open_shows_the_progress_of_a_download(model, tmp_path, monkeypatch, capsys):
    hub, shown = Hub(), []
    hub.publish("org/model", harness.read_tree(layered_model(tmp_path / "large", layers=2)))

    large = itertools.count()

    def hold_back_the_rest(request, reply):
        if len(reply.body) > 1 << 20 and next(large) > 0:
            wait_until(lambda: shown.append(capsys.readouterr().err) or "% of" in "".join(shown), 8)

    hub.fault = hold_back_the_rest
    for name, value in {"ENDPOINT": hub.api.url, "HOME": tmp_path / "hf", "TOKEN": ""}.items():
        monkeypatch.setenv(f"HF_{name}", str(value))
    monkeypatch.setenv("GRAFTFS_PROGRESS", "1")
    with contextlib.closing(hub), graftfs.open("hf://org/model", "np"):
        assert "downloading [" in "".join(shown)


def test_the_mount_is_gone_after_an_exception(model):
    with pytest.raises(ZeroDivisionError), graftfs.mount(model) as folder:
        assert harness.is_mounted(folder)
        raise ZeroDivisionError
    assert not folder.exists() and not harness.is_mounted(folder)


SCRIPT = """if True:
    import graftfs, sys, time
    with graftfs.mount(sys.argv[1]) as folder:
        try:
            print(folder, flush=True)
            time.sleep(99)
        except KeyboardInterrupt:
            time.sleep(0.2)
            print((folder / "config.json").exists(), flush=True)
            raise"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_mount_is_gone_after_ctrl_c_or_a_kill(model, number):
    command = [sys.executable, "-S", "-c", SCRIPT, model]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as python:
        folder = python.stdout.readline().strip()
        assert harness.is_mounted(folder)
        os.killpg(python.pid, number)
        assert python.stdout.read() == ("True\n" if number == signal.SIGINT else "")
    if number == signal.SIGKILL:
        wait_until(lambda: not os.path.lexists(folder))
    assert not os.path.lexists(folder) and not harness.is_mounted(folder)


def test_each_function_returns_its_commands_json(model, tmp_path):
    steps = {"strip": ["*.0.norm.*", "*.1.norm.*"], "rename": {"model.*": "*"}, "cast": "f16"}
    flags = [
        "--strip",
        "*.0.norm.*",
        "--strip",
        "*.1.norm.*",
        "--rename",
        "model.*=*",
        "--cast=f16",
    ]
    for name in ("plan", "ls", "verify"):
        assert getattr(graftfs, name)(model, **steps) == harness.report(name, model, *flags)
    assert len(graftfs.ls(model, "*.0.*", step={"layers": "1"})["views"][0]["tensors"]) == 2
    assert graftfs.warm(model, **steps)["files"] != []
    assert graftfs.export(model, "-out", umask=0o027, **steps)["folder"] == str(tmp_path / "-out")
    assert (tmp_path / "-out" / "config.json").stat().st_mode & 0o777 == 0o640
    assert graftfs.diff("-out", model, **steps)["same"]
    assert not graftfs.diff({"from": model}, {"from": "./-out"})["same"]


KEYWORDS = [
    ({"dequantize": "f16"}, ["--dequantize=f16"]),
    ({"layers": [1, 0, 1]}, ["--layers", "1,0,1"]),
    ({"layers": range(1, 2)}, ["--layers", "1"]),
    ({"layers": {"drop": np.int64(0)}}, ["--layers", "1"]),
    ({"keep": ["*.0.*", "*.norm.*"]}, ["--step", "keep: ['*.0.*', '*.norm.*']"]),
    (
        {"cast": {"to": "f32", "tensors": {"*.0.*"}}},
        ["--step", "cast: {to: f32, tensors: '*.0.*'}"],
    ),
    ({"rename": {"*.norm.weight": "-o=*"}}, ["--step", "rename: {'*.norm.weight': '-o=*'}"]),
    ({"blend": {"with": {Path("other"): 1e-05}}}, ["--step", "blend: {with: {other: 0.00001}}"]),
    (
        {"graft": {"from": Path("other"), "replace": True}},
        ["--step", "graft: {from: other, replace: true}"],
    ),
]


@pytest.mark.parametrize(("keywords", "flags"), KEYWORDS)
def test_keywords_keep_their_meaning(model, tmp_path, keywords, flags):
    layered_model(tmp_path / "other", layers=2, rows=64, seed=5)
    first = {"quantize": "fp8"} if "dequantize" in keywords else {}
    graftfs.export(model, "out", **first, **keywords)
    expected = exported(model, *(["--quantize", "fp8"] if first else []), *flags)
    assert differing(tmp_path / "out", expected) == []


def test_the_values_of_set_keep_their_types(model, tmp_path):
    given = {"a": "1.10", "b": "007", "c": None, "d": True, "e": 1e-5, "f": "[x", "g": {"h": ""}}
    given |= {"i": "null", "j": "a=b,c", "k": [1, "2"]}
    step = {"config": {"set": {"all": {name: f"${{{name}}}" for name in [*given, "l", "m"]}}}}
    recipe = {"from": model, "steps": [step]}
    graftfs.export(recipe, "out", set=given | {"l": range(2), "m": Path("1")})
    assert harness.read_config(tmp_path / "out")["all"] == given | {"l": [0, 1], "m": "1"}


FORKS = """if True:
    import graftfs, os, sys
    with graftfs.mount(sys.argv[1], no_mount=sys.argv[2] == "True") as folder:
        if os.fork() == 0:
            sys.exit()
        os.wait()
        os.system("sleep 0.3")
        print((folder / "config.json").exists())"""


@pytest.mark.parametrize("no_mount", [False, True])
def test_a_forked_childs_exit_leaves_the_mount(model, no_mount):
    assert shell(sys.executable, "-S", "-c", FORKS, model, no_mount).stdout == "True\n"


def test_a_source_that_changes_under_the_block_raises(model):
    shard = min(model.glob("*.safetensors"))
    for no_mount in (False, True):
        block = graftfs.mount(model, symlinks=True, no_mount=no_mount)
        with pytest.raises(graftfs.Error, match="may be wrong"), block as folder:
            shard.write_bytes((folder / shard.name).read_bytes())


def test_a_refusal_raises_and_a_warning_is_logged(model, caplog):
    with pytest.raises(graftfs.Error, match="did you mean 'strip'"):
        graftfs.plan({"from": model, "steps": [{"stirp": "a"}]})
    with pytest.raises(graftfs.Error, match="No such file"), graftfs.mount("./absent"):
        pytest.fail("it mounted")
    assert caplog.records == []
    (model / "config.json").chmod(0o600)
    graftfs.export(model, "out", manifest=True)
    [record] = caplog.records
    assert record.levelname == "WARNING" and "has mode 600" in record.getMessage()


def test_the_program_is_found_where_pip_target_puts_it(model, tmp_path):
    shutil.copytree(harness.ROOT / "python" / "graftfs", tmp_path / "target" / "graftfs")
    (tmp_path / "target" / "bin").mkdir()
    (tmp_path / "target" / "bin" / "graftfs").symlink_to(harness.PROGRAM)
    code = "import graftfs, sys; print(len(graftfs.ls(sys.argv[1])['views']))"
    environment = {"PYTHONPATH": str(tmp_path / "target"), "GRAFTFS_CACHE": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-Sc", code, model], env=environment) == b"1\n"
