"""Input past a limit of docs/reference/limits.md is refused, by a process with little memory."""

import json
import resource
import struct

import needs
import pytest
from harness import graftfs, refusal, write_model
from mounts import MIB
from shards import INDEX, entry, named, raw_shard

MEMORY_CAP = 512 << 20


def cap_memory():
    # A sanitizer reserves terabytes of address space.
    if not needs.SANITIZED:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))


def refusal_under_cap(*args):
    return refusal("plan", *args, "--threads", "1", preexec_fn=cap_memory)


def numbered(form, count):
    return ",".join(form.replace("#", str(number)) for number in range(count))


def doubling(form, count):
    """Lines in each of which @ is the number of the line before."""
    return "".join(form.replace("#", str(n + 1)).replace("@", str(n)) for n in range(count))


# The file, its content, and what the refusal says. A number is the size of a sparse file.
SHARD, CONFIG = "model.safetensors", "config.json"
MODEL_FILES = {
    "header size": (SHARD, lambda: struct.pack("<Q", 100_000_001), "100000000"),
    "header nesting": (SHARD, lambda: raw_shard(b'{"t":{"x":' + b"[" * MIB), "100 deep"),
    "name": (SHARD, lambda: raw_shard({"n" * 4097: entry("U8", [0], 0, 0)}), "4096"),
    "axes": (SHARD, lambda: raw_shard({"t": entry("U8", [0] * 33, 0, 0)}), "32"),
    "tensor size": (SHARD, lambda: raw_shard({"t": entry("U8", [2**50 + 1], 0, 0)}), "1 PiB"),
    "metadata": (
        SHARD,
        lambda: raw_shard(('{"__metadata__":{' + numbered('"#":""', 100_001) + "}}").encode()),
        "100000",
    ),
    "index size": (INDEX, lambda: 512 * MIB + 1, "limit"),
    "shards": (INDEX, lambda: '{"weight_map":{' + numbered('"#":"#"', 20_001) + "}}", "20,000"),
    "config size": (CONFIG, lambda: 64 * MIB + 1, "limit"),
    "config nesting": (CONFIG, lambda: '{"a":' * MIB, "100 deep"),
}

RECIPES = {
    "size": (lambda: "#" * (4 * MIB + 1), "limit"),
    "nested lists": (lambda: "[" * 150_000, "100 deep"),
    "brackets": (lambda: "[" * (4 * MIB), "values"),
    "nested maps": (lambda: "steps: " + "{a: " * 150_000, "100 deep"),
    "nested blocks": (lambda: "- " * MIB, "100 deep"),
    "one long line": (lambda: "[" + "0," * (2 * MIB - 1) + "]", "values"),
    "aliases": (lambda: "a0: &a0 x\n" + doubling("a#: &a# [*a@, *a@]\n", 60), "64 MiB"),
    "views": (lambda: "views: {" + numbered("v#: {}", 1001) + "}", "1000 views"),
    "chain of views": (
        lambda: "views:\n" + doubling(" v@: {from: 'view:v#'}\n", 64) + " v64: {}",
        "64 deep",
    ),
    "steps": (lambda: "steps: [" + numbered("dequantize", 1001) + "]", "1000 steps"),
    "patterns": (lambda: "steps: [strip: [" + numbered("p#", 10_001) + "]]", "10,000"),
    "pattern": (lambda: "steps: [strip: " + "p" * 16_385 + "]", "16384"),
    "expression": (lambda: "steps: [strip: 're:(a{1000}){1000}']", "repetition"),
    "growing name": (
        lambda: "from: ./source\nsteps: [" + numbered("rename: {'{x}': '{x}{x}'}", 40) + "]",
        "4096",
    ),
    "config key": (lambda: "steps: [config: {set: {" + "a." * 100 + "a: 1}}]", "100 deep"),
}


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", named("a"))


@pytest.mark.parametrize("case", MODEL_FILES)
def test_a_model_past_a_limit(source, case):
    name, make, limit = MODEL_FILES[case]
    content = make()
    with open(source / name, "wb") as file:
        if isinstance(content, int):
            file.truncate(content)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
    message = refusal_under_cap(source, "--step", "config: {set: {a: 1}}")
    assert name in message and limit in message


@pytest.mark.parametrize("case", RECIPES)
def test_a_recipe_past_a_limit(source, tmp_path, case):
    make, limit = RECIPES[case]
    (tmp_path / "r.yaml").write_text(make())
    message = refusal_under_cap(tmp_path / "r.yaml")
    assert "r.yaml" in message and limit in message


def test_a_recipe_without_an_end(tmp_path):
    (tmp_path / "r.yaml").symlink_to("/dev/zero")
    assert "limit" in refusal_under_cap(tmp_path / "r.yaml")


def test_folders_nested_too_deep(source):
    (source / "/".join("d" * 32)).mkdir(parents=True)
    assert "32 deep" in refusal_under_cap(source)


def test_a_huge_tensor_is_planned_in_little_memory(source):
    size = 98 * 10**9
    header = raw_shard({"t": entry("BF16", [size // 8192 + 1, 4096], 0, (size // 8192 + 1) * 8192)})
    with open(source / SHARD, "wb") as file:
        file.write(header)
        file.truncate(len(header) + (size // 8192 + 1) * 8192)
    done = graftfs("plan", source, "--cast", "f32", "--json", preexec_fn=cap_memory)
    assert json.loads(done.stdout)["bytes"]["computed"] > 2 * size
