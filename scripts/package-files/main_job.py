"""Merges an adapter and quantizes, with the graftfs that pip installed beside this Python.

Usage: main_job.py mounted|passthrough|without-fuse. It prints the SHA-256 of each file.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

import graftfs
from graftfs import _library

sys.path.append(str(Path(__file__).parent.parent / "demo-files"))
import make_models  # noqa: E402

PROGRAM = Path(sys.prefix, "bin/graftfs")
JOB = ["./base", "--lora", "./adapter", "--quantize", "fp8"]
RECIPE = {"from": "./base", "steps": [{"lora": "./adapter"}, {"quantize": "fp8"}]}


def run(*words: str) -> str:
    return subprocess.run([PROGRAM, *words], check=True, stdout=subprocess.PIPE, text=True).stdout


def sums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def make_adapter(folder: Path, rank: int = 8) -> None:
    module, width = "base_model.model.model.layers.0.self_attn.q_proj", make_models.HIDDEN
    shapes = {f"{module}.lora_A.weight": [rank, width], f"{module}.lora_B.weight": [width, rank]}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 16, "target_modules": ["q_proj"]}
    make_models.write_model(folder, shapes, config)
    for path in list(folder.iterdir()):
        path.rename(folder / f"adapter_{path.name}")


def check_passthrough(expected: dict[str, str]) -> None:
    run("warm", *JOB)
    os.mkdir("mnt")
    run("mount", *JOB, "mnt")
    try:
        assert sums(Path("mnt")) == expected
        status = json.loads(run("status", "mnt", "--json"))
    finally:
        run("unmount", "mnt")
    assert status["passthrough"]["enabled"] and status["views"][0]["passthrough_opens"], status


def check_preload_library() -> None:
    read = "cat {}/*.safetensors >/dev/null; $0 status {} --json"
    renamed = ["./finetune", "--rename", "_orig_mod.*=*"]
    status = json.loads(run("run", *renamed, "--", "sh", "-ec", read, str(PROGRAM)))
    assert Path(status["shared_pages"]["library"]).is_relative_to(sys.prefix), status
    assert status["views"][0]["shared_pages"]["read_bytes"], status


def check_library() -> None:
    """Reads in this process. No framework is installed, so it takes the bare bytes."""
    assert Path(sys.prefix, "include/graftfs.h").is_file()
    handle = _library.Handle([*JOB, "--cache-size=0"], None)
    tensors = [tensor for tensor in handle.tensors() if tensor.is_computed]
    graftfs.export(RECIPE, "out")
    stored = b"".join(path.read_bytes() for path in Path("out").glob("*.safetensors"))
    assert tensors and all(bytes(data) in stored for data in handle.read(tensors))


def main(mode: str) -> None:
    has_fuse = {"mounted": True, "passthrough": True, "without-fuse": False}[mode]
    assert os.path.exists("/dev/fuse") == (os.getuid() == 0) == has_fuse
    assert PROGRAM.read_bytes().startswith(b"\x7fELF"), "the program is behind a launcher"
    assert (resources.files("graftfs") / "py.typed").is_file()
    make_models.main(Path())
    make_adapter(Path("adapter"))

    listing = run("run", *JOB, "--cache", "cache-of-run", "--", "sh", "-ec", "cd {}; sha256sum *")
    expected = {line[66:]: line[:64] for line in listing.splitlines()}
    with graftfs.mount(RECIPE) as folder:
        assert os.path.ismount(folder) == has_fuse
        assert sums(folder) == expected
        assert "quantization_config" in json.loads((folder / "config.json").read_text())
    with graftfs.mount("./base", quantize="fp8") as folder:
        assert sums(folder) != expected, "the adapter changed nothing"
    check_library()
    if has_fuse:
        check_preload_library()
    if mode == "passthrough":
        check_passthrough(expected)
    print(listing, end="")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        main(sys.argv[1])
