"""The C library, as a program in C uses it."""

import re
from pathlib import Path

import harness
import tiny_models
from mounts import shell

BUILD = harness.PROGRAM.parent


def test_the_example_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_models.make("llama", tmp_path / "base")
    [source] = re.findall(
        r"```c\n(.*?)```", (harness.ROOT / "docs/reference/python.md").read_text(), re.S
    )
    Path("list.c").write_text(source)
    places = [f"-I{harness.ROOT}/api", f"-L{BUILD}", f"-Wl,-rpath,{BUILD}"]
    shell("cc", "-std=c99", "-Wall", "-Werror", "list.c", "-lgraftfs", *places)
    done = shell("./a.out")
    assert "model.layers.0.mlp.up_proj.weight F8_E4M3\n" in done.stdout and not done.stderr


def test_it_exports_its_header_and_nothing_else():
    declared = re.findall(r"(graftfs_\w+)\(", (harness.ROOT / "api/graftfs.h").read_text())
    exported = shell("nm", "-D", "--defined-only", "-j", BUILD / "libgraftfs.so").stdout.split()
    assert "graftfs_read" in exported and set(exported) == set(declared)
