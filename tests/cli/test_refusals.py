"""Bad input is refused before mounting, with status 2, the file and the cause."""

import os

import pytest
from harness import is_mounted, random_bf16, refusal, write_model, write_recipe
from shards import FIRST, INDEX, SECOND, entry, named, raw_shard, write_index

FOUR = entry("U8", [4], 0, 4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"

BAD_SHARDS = {
    "lfs pointer": (LFS_POINTER, "Git LFS", "git lfs pull"),
    "html": (b"\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML", "hf download"),
    "pytorch": (b"PK\x03\x04\x00\x00\x08\x08" + bytes(60), "should end in .pt"),
    "gguf": (b"GGUF\x03\x00\x00\x00" + bytes(60), "GGUF"),
    "empty": (b"", "truncated"),
    "zeros": (bytes(100), "invalid JSON"),
    "cut in the header": (raw_shard({"t": FOUR})[:-5], "truncated", "5 bytes"),
    "cut in the data": (raw_shard({"t": FOUR}, b"x"), "truncated", "3 bytes", "'t'"),
    "trailing": (raw_shard({"t": FOUR}, bytes(11)), "7 trailing bytes"),
    "gap": (raw_shard({"t": entry("U8", [4], 2, 6)}, bytes(6)), "gap of 2 bytes", "'t'"),
    "overlap": (raw_shard({"t": FOUR, "u": entry("U8", [4], 3, 7)}, bytes(7)), "overlaps", "'u'"),
    "overflow": (raw_shard({"t": entry("U8", [2**32, 2**32], 0, 0)}), "overflows", "'t'"),
    "wrong size": (raw_shard({"t": entry("F32", [4], 0, 4)}, bytes(4)), "16 bytes", "'t'"),
    "backwards": (raw_shard({"t": entry("U8", [4], 4, 0)}, bytes(4)), "offsets", "'t'"),
    "half a byte": (raw_shard({"t": entry("F4", [3], 0, 2)}, bytes(2)), "whole number", "'t'"),
    "negative": (raw_shard({"t": entry("U8", [-4], 0, 4)}, bytes(4)), "shape", "'t'"),
    "fraction": (raw_shard({"t": entry("U8", [4], 0, 4.0)}, bytes(4)), "data_offsets", "'t'"),
    "dtype": (raw_shard({"t": entry("F7", [4], 0, 4)}, bytes(4)), "'F7'", "'t'"),
    "no offsets": (raw_shard({"t": {"dtype": "U8", "shape": []}}), "data_offsets", "'t'"),
    "twice": (raw_shard({"t": FOUR, "u": FOUR}, bytes(4)).replace(b'"u"', b'"t"'), "twice"),
    "metadata": (raw_shard({"__metadata__": {"a": 1}}), "__metadata__"),
    "a list": (raw_shard([]), "not an object"),
    "not utf-8": (raw_shard(b'{"\xff": 1}'), "invalid JSON"),
}

BAD_RECIPES = {
    "star": ("- strip: *.bias", ":3:", "quote"),
    "star in a list": ("- strip: [a, *.bias]", ":3:", "quote"),
    "lone star": ("- keep: *", ":3:", "quote"),
    "star as a key": ("- rename:\n    *.a: x", ":4:", "quote"),
    "brace first": ("- strip: {p}_lora_a", ":3:", "quote"),
    "brace as a key": ("- rename:\n    {p}.a: x", ":4:", "quote"),
    "brace as a value": ("- rename:\n    a: {p}.x", ":4:", "quote"),
    "brace in braces": ("- rename: {layers.{n}.a: x}", ":3:", "quote"),
    "brace in a list": ("- strip: [layers.{n}.a]", ":3:", "quote"),
    "no-break space": ("- graft:\n    from:\u00a0./source\n    tensors: a", ":5:", "no-break"),
    "brace alone": ("- strip: {p}", ":3:", "quote"),
    "backslash": ('- strip: "re:\\d"', ":3:", "single quotes"),
    "tab": ("\t- strip: a", ":3:", "tabs"),
    "unknown step": ("- strp: a", ":3:", "'strip'"),
    "unknown key": ("- graft:\n    form: ./source", ":4:", "'from'"),
    "unknown top key": ("outptu: {}", ":3:", "'output'"),
    "unknown output key": ("output: {shardsize: 1}", ":3:", "'shard_size'"),
    "two steps in one": ("- strip: a\n  keep: b", ":4:", "'keep'"),
    "key twice": ("from: ./source", ":3:", "twice"),
    "no value": ("- strip:", ":3:", "missing"),
    "no patterns": ("- strip: []", ":3:", "empty"),
    "expression": ("- strip: 're:('", ":3:", "re:("),
    "open brace": ("- strip: 'a{'", ":3:", "never closed"),
    "unknown capture": ("- rename: {a: '{x}'}", ":3:", "{x}"),
    "spare star": ("- rename: {a: '*'}", ":3:", "*"),
    "not a number": ("- rename: {'{x}': '{x+1}'}", ":3:", "number"),
    "reserved name": ("- rename: {a: __metadata__}", ":3:", "__metadata__"),
    "size": ("output: {shard_size: big}", ":3:", "'big'"),
    "container": ("output: {container: onnx}", ":3:", "safetensors, npy, gguf"),
    "stem": ("output: {stem: ../x}", ":3:", "'../x'"),
    "config file": ("- config: {file: ../x.json}", ":3:", "'../x.json'"),
    "variable": ("- graft: {from: '${GRAFTFS_UNSET}/x'}", ":3:", "GRAFTFS_UNSET"),
    "no such view": ("- graft: {from: 'view:x'}", ":3:", "no view 'x'"),
    "second document": ("---\nfrom: x", ":4:", "one YAML document"),
}


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", named("a"), named("b"))


@pytest.fixture
def refused(mnt):
    def check(target, *parts, flags=()):
        message = refusal("mount", target, mnt, *flags)
        assert not is_mounted(mnt)
        assert len(message.splitlines()) <= 2
        assert [part for part in parts if part not in message] == [], message

    return check


@pytest.mark.parametrize("case", BAD_SHARDS)
def test_a_bad_shard(source, refused, case):
    content, *parts = BAD_SHARDS[case]
    (source / SECOND).write_bytes(content)
    refused(source, SECOND, *parts)
    refused(source / SECOND, SECOND, *parts)


def test_a_needed_shard_that_is_not_there(source, refused):
    (source / SECOND).unlink()
    refused(source, SECOND, "missing", "'b'")
    (source / SECOND).symlink_to("../blobs/gone")
    refused(source, SECOND, "broken symlink", "'b'")
    (source / SECOND).unlink()
    os.mkfifo(source / SECOND)
    refused(source, SECOND, "'b'")


def test_an_indexed_tensor_that_no_header_has(source, refused):
    write_index(source, {"a": FIRST, "b": SECOND, "ghost": FIRST})
    refused(source, FIRST, "'ghost'")


@pytest.mark.parametrize("place", ["../source/{name}", "{source}/{name}", "x/../../source/{name}"])
def test_an_index_entry_that_leaves_the_folder(source, refused, place):
    place = place.format(source=source, name=SECOND)
    write_index(source, {"a": FIRST, "b": place})
    refused(source, INDEX, place)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("{", "invalid JSON"),
        ("{}", "weight_map"),
        ('{"weight_map": {"a": 1}}', "weight_map"),
        ('{"weight_map": {"a": "x"}, "weight_map": {}}', "twice"),
        ('{"weight_map": {"a": "x", "a": "y"}}', "twice"),
    ],
)
def test_a_bad_index(source, refused, text, cause):
    (source / INDEX).write_text(text)
    refused(source, INDEX, cause)


@pytest.mark.parametrize("name", ["tf_model.h5", "flax_model.msgpack", "model.onnx"])
def test_only_weights_in_another_form(tmp_path, refused, name):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / name).write_bytes(bytes(64))
    refused(tmp_path / "old", name, "a PyTorch file is needed")
    refused(tmp_path / "old" / name, name, "a PyTorch file is needed")


@pytest.mark.parametrize(
    "config", [{"hidden_size": 48}, {"text_config": {"hidden_size": 48}}, None]
)
def test_a_donor_of_another_hidden_size(tmp_path, refused, config):
    target = write_model(tmp_path / "target", named("a"), config={"hidden_size": 32})
    tensors = named("mtp.a") | {"model.embed_tokens.weight": random_bf16(0, 2, 48)}
    donor = write_model(tmp_path / "donor", tensors, config=config)
    refused(target, "donor", " 32", " 48", flags=("--graft", f"mtp.*={donor}"))


def test_a_source_or_cache_under_the_mount_point(source, tmp_path, mnt, refused):
    refused(source, str(mnt / "cache"), flags=("--cache", mnt / "cache"))
    inside = write_model(mnt / "inside", named("a"))
    (tmp_path / "link").symlink_to(inside)
    for target in inside, tmp_path / "link":
        refused(target, str(inside))


def test_a_cache_inside_a_source(source, refused):
    refused(source, "never written", flags=("--cache", source / "cache"))
    assert not (source / "cache").exists()


def test_views_in_a_circle(source, tmp_path, refused):
    views = {
        "a": {"from": "view:b"},
        "b": {"from": source, "steps": [{"graft": {"from": "view:a"}}]},
    }
    refused(write_recipe(tmp_path / "r.yaml", {"views": views}), "r.yaml", "a -> b -> a")


@pytest.mark.parametrize("name", ["../up", "/top", "a//b", "", ".graftfs"])
def test_a_view_name_that_is_no_folder(source, tmp_path, refused, name):
    refused(write_recipe(tmp_path / "r.yaml", {"views": {name: {"from": source}}}), f"'{name}'")


def test_a_view_that_takes_the_name_of_a_file(source, tmp_path, refused):
    views = {".": {"from": source}, INDEX: {"from": source}}
    refused(write_recipe(tmp_path / "r.yaml", {"views": views}), INDEX)


@pytest.mark.parametrize("case", BAD_RECIPES)
def test_a_bad_recipe(source, tmp_path, refused, case):
    text, line, cause = BAD_RECIPES[case]
    (tmp_path / "r.yaml").write_text(f"from: ./source\nsteps:\n{text}\n\n# The end.\n")
    refused(tmp_path / "r.yaml", "r.yaml" + line, cause)


@pytest.mark.parametrize(
    "content, cause",
    [(b'{"a": 1,}', "line 1"), (b"[]", "object"), ("{}".encode("utf-16"), "UTF-8")],
)
def test_a_bad_config(source, refused, content, cause):
    (source / "config.json").write_bytes(content)
    refused(source, "config.json", cause, flags=("--step", "config: {set: {a: 1}}"))


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--rename", "a"], "PATTERN=TEMPLATE"),
        (["--graft", "a"], "PATTERN=SOURCE"),
        (["--step", "strip: *.a"], "quote"),
        (["--step", ""], "--step"),
        (["--strip"], "--strip"),
        (["--stirp", "a"], "--stirp"),
        (["--threads", "0"], "--threads"),
        (["--cache-size", "much"], "'much'"),
        (["--view", "x"], "'x'"),
        (["-o", "alow_other"], "'allow_other'"),
    ],
)
def test_bad_flags(source, refused, flags, cause):
    refused(source, cause, flags=flags)


def test_a_name_cannot_steer_the_terminal(tmp_path):
    source = write_model(tmp_path / "source", named("\x1b[2Ja\nb"))
    assert "'\\x1b[2Ja\\x0ab'" in refusal("plan", source, "--strip", "nothing")
