"""The oracles for GGUF: llama.cpp's programs, its converter, and its Python reader and writer."""

import contextlib
import json
import logging
import re
import socket
import subprocess
import sys
import time
import urllib.request
from unittest import mock

import needs
import numpy as np
from harness import ROOT, TIMEOUT

PIN = re.search(r"==(\S+)", (ROOT / "tests" / "converter.txt").read_text())[1]
CONVERTER = needs.DEPS / f"converter-{PIN}"
sys.path[1:1] = [str(CONVERTER), str(CONVERTER / "gguf-py")]

import gguf  # noqa: E402

Type = gguf.GGMLQuantizationType
ValueType = gguf.GGUFValueType


def program(name):
    needs.require(needs.LLAMA_CPP)
    return needs.DEPS / ("ollama" if name == "ollama" else "llama.cpp") / "bin" / name


def run(name, *args, **options):
    command = [program(name), *map(str, args)]
    done = subprocess.run(command, capture_output=True, timeout=TIMEOUT, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def convert(folder, out, outtype="bf16", pre=None, *flags, fuse=False):
    """The converter knows a BPE tokenizer by its hash, so it must be told of one made here.

    The programs cannot load the weights that it would fuse in Qwen3.5.
    """
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.qwen import Qwen3_5TextModel, Qwen3NextModel

    words = ["convert", str(folder), "--outtype", outtype, "--outfile", str(out), *flags]
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(sys, "argv", words))
        patches.enter_context(mock.patch.object(logging, "basicConfig"))
        # --no-mtp sets this on the class, from which Qwen3.5's would inherit it in later tests.
        patches.enter_context(mock.patch.object(Qwen3NextModel, "no_mtp", False))
        if not fuse:
            patches.enter_context(mock.patch.object(Qwen3_5TextModel, "_SHARED_INPUT_MERGES", ()))
        if pre:
            patches.enter_context(
                mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: pre)
            )
        if pre == "Phi":
            # Through transformers 5's config, it would lose LongRoPE. This makes it read the file.
            patches.enter_context(mock.patch("conversion.base.AutoConfig", None))
        convert_hf_to_gguf.main()
    return out


def quantize(source, out, mix, *flags):
    run("llama-quantize", *flags, source, out, mix.removeprefix("gguf-"), 1)
    return out


def imatrix(model, out, *flags):
    """What llama-imatrix makes of a few sentences."""
    text = ROOT / "bench" / "perplexity.txt"
    sizes = ["-c", 64, "-b", 64, "--chunks", 2, "-t", 1, "--no-ppl"]
    run("llama-imatrix", "-m", model, "-f", text, "-o", out, *sizes, *flags)
    return out


def chosen_types(source, mix, *flags):
    """The type that llama-quantize would give each tensor."""
    command = [program("llama-quantize"), "--dry-run", *flags, source, mix.removeprefix("gguf-")]
    log = subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=True).stderr.decode(
        errors="replace"
    )
    lines = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* type = +(\w+),[^(\n]*(?:\((\w+)\))?", log, re.M)
    return {name: (new or old).upper() for name, old, new in lines}


def token_ids(model, text):
    flags = ["--ids", "--log-disable", "--no-escape", "--stdin"]
    return json.loads(run("llama-tokenize", "-m", model, *flags, input=text.encode()))


def last_logits(model, text, scratch):
    """With the ids of the prompt, in which llama-debug reads no special tokens."""
    flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1, "--no-warmup"]
    out = ["--save-logits", "--logits-output-dir", scratch]
    run("llama-debug", "-m", model, "-p", text, *flags, *out)
    stem = scratch / f"llamacpp-{model.stem}"
    return np.fromfile(f"{stem}.bin", np.float32), np.fromfile(
        f"{stem}-tokens.bin", np.int32
    ).tolist()


def embedding(model, text, scratch):
    """What llama-embedding prints, which it may lose as it exits on a busy machine."""
    flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", 256, "-t", 1, "--no-warmup"]
    out = ["--embedding", "--save-logits", "--logits-output-dir", scratch]
    run("llama-debug", "-m", model, "-p", text, *flags, *out)
    return np.fromfile(scratch / f"llamacpp-{model.stem}-embeddings.bin", np.float32)


def read(path):
    """The keys as (types, value), and the tensors as (type, shape, bytes)."""
    reader = gguf.GGUFReader(path)
    keys = {
        name: ([kind.name for kind in field.types], field.contents())
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.") and name != "graftfs.padding"
    }
    tensors = {
        each.name: (each.tensor_type.name, each.shape.tolist()[::-1], each.data.tobytes())
        for each in reader.tensors
    }
    return keys, tensors


def values_of(keys):
    return {name: value for name, (_, value) in keys.items()}


def write(path, keys, tensors, architecture="llama", **options):
    """Keys are (ValueType, value). Tensors are arrays, or (Type, rows of bytes)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, (kind, value) in keys.items():
        if name == "general.alignment":
            writer.add_custom_alignment(value)
        elif isinstance(value, list):
            writer.add_key_value(name, value, ValueType.ARRAY, kind)
        else:
            writer.add_key_value(name, value, kind)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def request(port, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"}
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(call, timeout=TIMEOUT) as reply:
        return json.load(reply)


@contextlib.contextmanager
def serving(command, port, ready, log, **options):
    """Runs a server for the length of a `with` block, which starts once `ready` answers.

    Yields its pid.
    """
    with open(log, "w") as file:
        server = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        deadline = time.monotonic() + TIMEOUT
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            with contextlib.suppress(OSError):
                request(port, ready)
                break
            time.sleep(0.1)
        yield server.pid
    finally:
        server.terminate()
        server.wait(TIMEOUT)
