"""Checkpoints as people really have them, all of which must work."""

import hashlib
import json
import math
import random

import pytest
from harness import (
    diagnostic_codes,
    graftfs,
    mounted,
    read_config,
    read_tree,
    refusal,
    write_model,
    write_shard,
)
from shards import (
    FIRST,
    INDEX,
    SECOND,
    entry,
    listing,
    loadable_tensors,
    named,
    raw_shard,
    read_header,
    recipe_for,
    tensors_of,
    write_index,
)

DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}
BITS = {dtype: bits for bits, dtypes in DTYPES_BY_BITS.items() for dtype in dtypes.split()}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.mark.parametrize("metadata", [{}, {"__metadata__": {}}, {"__metadata__": None}])
def test_missing_metadata_is_accepted_and_composed_shards_carry_a_format(source, mnt, metadata):
    shard = raw_shard(metadata | {"a": entry("U8", [2], 0, 2)}, b"xy")
    (source / "model.safetensors").write_bytes(shard)
    with mounted(source, mnt):
        assert read_tree(mnt) == {"model.safetensors": shard}
    with mounted(source, mnt, "--rename", "a=b"):
        assert loadable_tensors(mnt) == {"b": ("U8", [2], b"xy")}
        assert read_header(mnt / "model.safetensors")[0] == {"format": "pt"}


@pytest.mark.parametrize("excess", [1, 4, 7])
def test_a_misaligned_shard_is_read_as_stated_and_composed_aligned(source, mnt, excess):
    text = json.dumps({"a": entry("U8", [3], 0, 3), "b": entry("F32", [1], 3, 7)}).encode()
    text += b" " * ((excess - len(text)) % 8)
    (source / "model.safetensors").write_bytes(raw_shard(text, b"abcWXYZ"))
    with mounted(source, mnt, "--rename", "*=x.*"):
        assert loadable_tensors(mnt) == {"x.a": ("U8", [3], b"abc"), "x.b": ("F32", [1], b"WXYZ")}
        assert read_header(mnt / "model.safetensors")[1]["x.b"] % 8 == 0


def test_every_dtype_and_odd_shape_survives_the_steps_that_move(source, tmp_path, mnt):
    tensors = {
        f"{dtype}.{len(shape)}": (dtype, shape, random.Random(dtype).randbytes(size // 8))
        for dtype, bits in BITS.items()
        for shape in ([], [12], [0, 4], [3, 1, 4])
        if (size := math.prod(shape) * bits) % 8 == 0
    }
    donor = write_model(tmp_path / "donor", tensors)
    write_model(source, tensors | named("gone", "also_gone"))
    recipe = recipe_for(
        source,
        {"strip": "gone"},
        {"keep": "*.*"},
        {"rename": {"*": "r.*"}},
        {"copy": {"r.*": "c.*"}},
        {"graft": {"from": donor}},
    )
    with mounted(recipe, mnt):
        shown = loadable_tensors(mnt)
        # The first shard is the donor's, shown whole.
        starts = read_header(mnt / "model-00002-of-00002.safetensors")[1]
    assert shown == {p + name: tensor for p in ("r.", "c.", "") for name, tensor in tensors.items()}
    assert len(starts) == 2 * len(tensors)
    assert [name for name in starts if starts[name] % math.ceil(BITS[shown[name][0]] / 8)] == []


@pytest.mark.parametrize(
    "first, second",
    [
        ("model-1-of-2.safetensors", "model-2-of-2.safetensors"),
        ("model-00001-of-000002.safetensors", "model-00002-of-000002.safetensors"),
        ("model.safetensors-00001-of-00002.safetensors", "layers 0 \u00e9.safetensors"),
        ("weights/a.safetensors", "./b.st"),
    ],
)
def test_the_index_says_which_files_hold_the_model(source, mnt, first, second):
    (source / "weights").mkdir()
    write_shard(source / first, named("a", "b"))
    write_shard(source / second, named("c"))
    write_shard(source / "leftover.safetensors", named("a", "z"))
    write_index(source, {"a": first, "b": first, "c": second})
    with mounted(source, mnt, "--strict"):
        assert read_tree(mnt) == read_tree(source)
    with mounted(source, mnt, "--strip", "b"):
        assert loadable_tensors(mnt) == named("a", "c")
        assert listing(mnt) == [FIRST, SECOND, INDEX]


@pytest.mark.parametrize("chosen", [FIRST, SECOND])
def test_a_tensor_in_two_shards_is_held_once_as_the_index_says(source, mnt, chosen):
    twins = named(FIRST, SECOND)
    write_model(source, named("a") | {"t": twins[FIRST]}, named("b") | {"t": twins[SECOND]})
    write_index(source, {"a": FIRST, "b": SECOND, "t": chosen})
    assert tensors_of(source, mnt) == named("a", "b") | {"t": twins[chosen]}
    (source / INDEX).unlink()
    message = refusal("mount", source, mnt)
    assert "'t'" in message and FIRST in message and SECOND in message


def test_a_tensor_that_the_index_omits_is_kept_with_a_warning(source, mnt):
    write_model(source, named("a", "omitted"), named("b"))
    write_index(source, {"a": FIRST, "b": SECOND})
    assert tensors_of(source, mnt) == named("a", "omitted", "b")
    warning = graftfs("plan", source).stderr
    assert "warning" in warning and "'omitted'" in warning
    assert "'omitted'" in refusal("mount", source, mnt, "--strict")


@pytest.mark.parametrize("flags", [(), ("--step", "config: {set: {a: 1}}")])
def test_model_safetensors_never_stands_beside_other_shards(source, mnt, flags):
    write_shard(source / "model.safetensors", named("a"))
    write_shard(source / "model-mtp.safetensors", named("mtp.a"))
    write_index(source, {"a": "model.safetensors", "mtp.a": "model-mtp.safetensors"})
    assert tensors_of(source, mnt, *flags) == named("a", "mtp.a")


@pytest.mark.parametrize("shards", [[named("a", "b")], [named("a"), named("b")]])
def test_a_stale_index_gives_way_to_the_shards_beside_it(source, mnt, shards):
    write_model(source, *shards)
    write_index(source, {"a": "model-00001-of-00009.safetensors"})
    assert diagnostic_codes(source) == ["stale-index"]
    with mounted(source, mnt):
        assert loadable_tensors(mnt) == named("a", "b")
        assert (mnt / INDEX).exists() == (len(shards) > 1)


@pytest.mark.parametrize("state", ["absent", "a pointer", "absent with the index"])
def test_a_donor_may_be_downloaded_in_part(source, tmp_path, mnt, state):
    write_model(source, named("a"))
    donor = write_model(tmp_path / "donor", named("a", "b"), named("mtp.a"), config={})
    (donor / FIRST).unlink()
    if state == "a pointer":
        (donor / FIRST).write_text("version https://git-lfs.github.com/spec/v1\n")
    if state == "absent with the index":
        (donor / INDEX).unlink()
    assert tensors_of(source, mnt, "--strict", "--graft", f"mtp.*={donor}") == named("a", "mtp.a")
    assert tensors_of(donor, mnt, "--keep", "mtp.*") == named("mtp.a")
    assert FIRST in refusal("mount", donor, mnt)


def test_a_missing_shard_can_be_stripped_away(source, mnt):
    write_model(source, named("a"), named("mtp.a"))
    (source / SECOND).unlink()
    assert tensors_of(source, mnt, "--strip", "mtp.*") == named("a")


@pytest.mark.parametrize("indexed", [True, False])
def test_weights_in_other_forms_are_hidden_once_tensors_change(source, mnt, indexed):
    write_model(source, named("a", "b"), named("c"), config={})
    if not indexed:
        (source / INDEX).unlink()
    for name in "consolidated.safetensors", "adapter_model.safetensors":
        write_shard(source / name, named("a", "z"))
    passed = ["1_Pooling/config.json", "README.md", "tokenizer.model", "training_args.bin"]
    hidden = [
        "pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json",
        "consolidated.00.pth", "tf_model.h5", "flax_model.msgpack", "Tiny-Q4_K_M.gguf",
        "onnx/model.onnx", "original/params.json", "adapter_model.bin",
        "consolidated.safetensors.index.json",
    ]  # fmt: skip
    for name in passed + hidden:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    with mounted(source, mnt):
        assert read_tree(mnt) == read_tree(source)
    with mounted(source, mnt, "--step", "config: {set: {a: 1}}"):
        assert listing(mnt) == listing(source)
    with mounted(source, mnt, "--strip", "b"):
        assert loadable_tensors(mnt) == named("a", "c")
        assert listing(mnt) == sorted([*passed, "config.json", FIRST, SECOND, INDEX])
        assert not (mnt / "onnx").exists()


@pytest.mark.parametrize("flags", [(), pytest.param(("-o", "allow_other"), marks=pytest.mark.root)])
def test_a_hub_cache_snapshot_shows_regular_files(source, tmp_path, mnt, flags):
    files = read_tree(write_model(source, named("a"), named("b"), config={"a": 1}))
    blobs, snapshot = tmp_path / "models--o--n/blobs", tmp_path / "models--o--n/snapshots/abc"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for name, content in files.items():
        digest = hashlib.sha256(content).hexdigest()
        (blobs / digest).write_bytes(content)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    with mounted(snapshot, mnt, "--strict", *flags):
        assert read_tree(mnt) == files
        assert not any(path.is_symlink() for path in mnt.iterdir())


@pytest.mark.parametrize("start, newline", [("", "\n"), ("\ufeff", "\r\n")])
def test_config_values_survive_an_edit(source, mnt, start, newline):
    config = {
        "z": [0.0, math.inf, -math.inf, math.nan],
        "floats": [1.0, 1e-05, 1e22, 10000000.0, -0.0, 0.1 + 0.2, 5e-324],
        "integers": [-1, 2**63, 10**30 + 1],
        "texts": ["NaN", '"Infinity\\', "\u00e9\U0001f600\x00", ""],
        "a": {"nested": {}, "none": None, "list": []},
    }
    write_model(source, named("a"))
    text = start + json.dumps(config, indent=2).replace("\n", newline)
    (source / "config.json").write_bytes(text.encode())
    with mounted(source, mnt, "--step", "config: {set: {b: 1}}"):
        assert json.dumps(read_config(mnt)) == json.dumps(config | {"b": 1})


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "consolidated"])
def test_the_stem_is_kept(source, mnt, stem):
    write_shard(source / f"{stem}.safetensors", named("a", "b", "c"))
    with mounted(source, mnt, "--strip", "c"):
        assert listing(mnt) == [f"{stem}.safetensors"]
    with mounted(recipe_for(source, {"strip": "c"}, shard_size=1), mnt):
        assert listing(mnt) == [name.replace("model", stem) for name in (FIRST, SECOND, INDEX)]


def test_an_adapter_stays_one_file_with_its_config(source, mnt):
    write_shard(source / "adapter_model.safetensors", named("a", "b", "c"))
    (source / "adapter_config.json").write_text("{}")
    steps = {"strip": "c"}, {"cast": {"to": "f32", "tensors": "a"}}
    with mounted(recipe_for(source, *steps, shard_size=1), mnt):
        assert listing(mnt) == ["adapter_config.json", "adapter_model.safetensors"]
        assert {name: t[0] for name, t in loadable_tensors(mnt).items()} == {
            "a": "F32",
            "b": "BF16",
        }


def test_a_single_file_brings_no_siblings(source, mnt):
    write_model(source, named("a"), named("b"), config={})
    with mounted(source / SECOND, mnt):
        assert read_tree(mnt) == {SECOND: (source / SECOND).read_bytes()}


def test_shadow_files_of_macos_are_not_shards(source, mnt):
    write_model(source, named("a", "b"))
    (source / "._model.safetensors").write_bytes(b"\x00\x05\x16\x07" * 8)
    assert tensors_of(source, mnt, "--strip", "b") == named("a")


def test_any_text_can_name_a_tensor(source, mnt):
    tensors = named("a b", 'quote"\\', "line\nbreak", "\u00e9\U0001f600", "../up", "nul\x00", "{*}")
    write_model(source, tensors, named("z"))
    shown = tensors_of(recipe_for(source, {"rename": {"*": "x*"}}, shard_size=200), mnt)
    assert shown == {"x" + name: tensor for name, tensor in (tensors | named("z")).items()}
