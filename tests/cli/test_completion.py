"""What the shell offers is what the program takes."""

import re
import subprocess

from harness import PROGRAM, ROOT, graftfs


def completions(*words):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _graftfs "$1"; echo "${COMPREPLY[@]}" """
    command = ["bash", "-c", script, ROOT / "packaging" / "graftfs.bash", PROGRAM, *words]
    return subprocess.check_output(command, text=True).split()


def test_every_scheme_is_offered():
    rows = re.findall(r"^  .*  (\S.*)", graftfs("help", "quantization").stdout, re.M)
    assert set(completions("plan", "m", "--quantize", "")) == {*", ".join(rows).split(", "), "same"}


def test_the_values_of_other_flags_come_from_the_help():
    assert completions("plan", "m", "--for", "")[::4] == ["transformers", "llama.cpp"]
    assert completions("plan", "m", "--cast", "f") == ["f16", "f32"]
    assert completions("plan", "m", "--cast", "=") == completions("plan", "m", "--cast", "")
    assert completions("plan", "m", "--cast", "=", "b") == ["bf16"]
    assert completions("diff", "--sort", "") == ["name", "change"]
    assert completions("plan", "m", "--view", "") == []


def test_the_man_page_has_every_scheme_and_loader(tmp_path):
    script, page = ROOT / "packaging" / "man_page.cmake", tmp_path / "graftfs.1"
    subprocess.check_call(["cmake", f"-Dprogram={PROGRAM}", f"-Dpage={page}", "-P", script])
    words = {word.strip(",.") for word in page.read_text().replace("\\-", "-").split()}
    assert words >= {*completions("plan", "--quantize", ""), *completions("plan", "--for", "")}
    assert {"gguf-q6_k", "mlx-lm"} <= words


def test_commands_and_flags_come_from_the_help():
    assert completions("ex") == ["export"]
    assert completions("un") == ["unmount"]
    assert completions("export", "--man") == ["--manifest"]
    assert completions("help", "de") == ["dequantize"]
    assert completions("help", "sw") == ["sweep"]
