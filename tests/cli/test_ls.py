"""`ls`, and how tables look on a terminal."""

import fcntl
import itertools
import os
import pty
import re
import struct
import subprocess
import termios

import numpy as np
from harness import PROGRAM, TIMEOUT, graftfs, read_tensors, refusal, report, write_model

SMALL = np.zeros((2, 3), np.float32)


def rows(*args):
    """The first word of each row, between the headings and the total."""
    return [line.split()[0] for line in graftfs("ls", *args).stdout.splitlines()[1:-1]]


def unfold(row):
    """Every name that a folded row stands for."""

    def numbers(text):
        runs = [[int(n) for n in run.split("-")] for run in text.split(",") if run != "..."]
        if "..." in text:
            step = runs[1][0] - runs[0][0]
            shifts = range(0, runs[-1][0] - runs[0][0] + 1, step)
            runs = [[n + shift for n in runs[0]] for shift in shifts]
        return [str(n) for run in runs for n in range(run[0], run[-1] + 1)]

    pieces = re.split(r"\[(.*?)\]", row)
    choices = [numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    return ["".join(choice) for choice in itertools.product(*choices)]


def on_terminal(*args, **variables):
    """What a command prints on a terminal of 80 columns."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | variables
    subprocess.run([PROGRAM, *args], stdout=theirs, env=environment, timeout=TIMEOUT, check=True)
    os.write(theirs, b"\0")
    output = b""
    while not output.endswith(b"\0"):
        output += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    return output[:-1].decode()


def test_folds_layers_experts_and_sparse_sets(tmp_path):
    names = [f"layers.{n}.mlp.up_proj.weight" for n in range(64)]
    names += [f"layers.{n}.experts.{e}.w1.weight" for n in range(3, 64) for e in range(12)]
    names += [f"layers.{n}.{'full' if n % 4 == 3 else 'linear'}.weight" for n in range(64)]
    names += ["ln_1.weight", "ln_2.weight"] + [f"unet_{n}_down" for n in (0, 1, 2, 7)]
    model = write_model(tmp_path / "m", dict.fromkeys(names, SMALL))
    assert rows(model) == [
        "layers.[0-2,4-6,...,60-62].linear.weight",
        "layers.[0-63].mlp.up_proj.weight",
        "layers.[3-63].experts.[0-11].w1.weight",
        "layers.[3,7,...,63].full.weight",
        "ln_1.weight",
        "ln_2.weight",
        "unet_[0-2,7]_down",
    ]
    assert sorted(rows(model, "--all")) == sorted(names)


def test_folded_rows_stand_for_exactly_the_tensors(tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        f"a.{i}.b.{j}.c_{k}": np.zeros(1 if random.random() < 0.9 else 2, np.uint8)
        for i, j, k in itertools.product(range(12), range(11), range(4))
        if random.random() < 0.9
    }
    folded = [unfold(row) for row in rows(write_model(tmp_path / "m", tensors))]
    assert sorted(itertools.chain(*folded)) == sorted(tensors)
    assert all(len({tensors[name].shape for name in names}) == 1 for names in folded)
    assert len(folded) < len(tensors) / 2


def test_json_agrees_with_an_export(tmp_path):
    tensors = {f"layers.{n}.proj.weight": np.ones((4, 64), np.float16) for n in range(11)}
    model = write_model(tmp_path / "m", tensors | {"norm.weight": np.ones(64, np.float32)})
    graftfs("export", model, tmp_path / "out", "--quantize", "mlx-q4")
    [view] = report("ls", model, "--quantize", "mlx-q4")["views"]
    listed = {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in view["tensors"]}
    stored = read_tensors(tmp_path / "out")
    assert listed == {name: (t[0], t[1], len(t[2])) for name, t in stored.items()}
    assert view["bytes"] == sum(len(t[2]) for t in stored.values())
    for tensor in view["tensors"]:
        assert tensor["name"].encode() in (tmp_path / "out" / tensor["file"]).read_bytes()
        assert ("mlx-q4" in tensor["origin"]) == tensor["name"].startswith("layers.")


def test_pattern_chooses_tensors(tmp_path):
    model = write_model(tmp_path / "m", dict.fromkeys(["mtp.fc.weight", "norm.weight"], SMALL))
    assert rows(model, "mtp.*") == ["mtp.fc.weight"]
    assert "mtp.fc.weight" in refusal("ls", model, "mtp.fc.wieght")


def test_names_cannot_speak_to_the_terminal(tmp_path):
    name = "evil\x1b[2J\n\t\x9b.weight"
    model = write_model(tmp_path / "m", {name: SMALL})
    text = graftfs("ls", model).stdout
    assert len(text.splitlines()) == 3
    assert not set(text) & set("\x1b\t\x9b")
    assert report("ls", model)["views"][0]["tensors"][0]["name"] == name


def test_terminal_gets_colour_and_lines_that_fit(tmp_path):
    long = "model.language_model.layers.{}.linear_attention.input_projection_{}.weight"
    names = [long.format(n, part) for n in range(12) for part in "ab"] + [
        "词表.weight",
        "abcd.bias",
    ]
    model = write_model(tmp_path / "m", dict.fromkeys(names, SMALL))
    plain = on_terminal("ls", model, NO_COLOR="1")
    coloured = on_terminal("ls", model)
    assert "\x1b" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured) == plain
    table = plain.split("\r\n\r\n")[0].replace("词表", "wide").splitlines()
    assert max(map(len, table)) <= 80
    assert len({line.index("F32") for line in table if "F32" in line}) == 1
    assert "model.language_model.layers.[0-11]." in table
