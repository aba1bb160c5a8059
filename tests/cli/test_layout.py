"""How tensors are shared out among files, and the keys of `output`."""

import json
import shutil

import numpy as np
import pytest
from harness import (
    bf16,
    graftfs,
    mounted,
    random_bf16,
    read_tree,
    refusal,
    write_model,
    write_recipe,
    write_shard,
)
from shards import FIRST, INDEX, SECOND, listing, loadable_tensors, named, read_header, recipe_for


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "source", named("z", "a", "m"), named("y", "b"))


def headers(folder):
    return [read_header(shard) for shard in sorted(folder.glob("*.safetensors"))]


def test_untouched_shards_are_shown_whole_under_a_new_index(source, tmp_path, mnt, cache):
    donor = write_model(tmp_path / "donor", named("d"))
    with mounted(source, mnt, "--strip", "a", "--graft", f"*={donor}"):
        assert loadable_tensors(mnt) == named("z", "m", "y", "b", "d")
        files = read_tree(mnt)
    index = json.loads(files.pop(INDEX))
    assert index["metadata"]["total_size"] == 5 * 16
    assert sorted(files) == [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert files[index["weight_map"]["y"]] == (source / SECOND).read_bytes()
    assert files[index["weight_map"]["d"]] == (donor / "model.safetensors").read_bytes()
    assert not any(named("a")["a"][2] in content for content in files.values())
    assert not any(named("z")["z"][2] in content for content in read_tree(cache).values())


def test_steps_that_cancel_out_show_the_source(source, mnt):
    with mounted(source, mnt, "--rename", "a=x", "--rename", "x=a"):
        assert read_tree(mnt) == read_tree(source)


def test_copies_keep_source_order_apart_from_computed_tensors(source, mnt):
    steps = {"rename": {"*": "x.*"}}, {"cast": {"to": "f32", "tensors": ["x.a", "x.y"]}}
    with mounted(recipe_for(source, *steps), mnt):
        assert [list(starts) for _, starts in headers(mnt)] == [
            ["x.z", "x.m", "x.b"],
            ["x.a", "x.y"],
        ]


def test_a_jobs_outputs_stay_together_and_a_cheap_job_comes_first(tmp_path, mnt):
    rows = {"c": 8, "b": 2, "a": 8}
    weights = {f"{name}.weight": random_bf16(0, count, 64) for name, count in rows.items()}
    source = write_model(tmp_path / "source", weights, config={})
    with mounted(source, mnt, "--quantize", "mlx-q4"):
        ((metadata, starts),) = headers(mnt)
    assert metadata == {"format": "mlx"}
    assert "".join(name[0] for name in starts) == "bbbaaaccc"


def test_a_large_run_keeps_its_offset_in_a_block(tmp_path, mnt):
    tensors = named("small") | {"large": random_bf16(0, 300, 300), "next": random_bf16(1, 8)}
    source = write_model(tmp_path / "source", tensors)
    with mounted(source, mnt, "--strip", "small"):
        assert loadable_tensors(mnt) == {name: tensors[name] for name in ("large", "next")}
        assert headers(mnt)[0][1]["large"] % 4096 == headers(source)[0][1]["large"] % 4096


def test_what_would_break_alignment_goes_last_widest_first(tmp_path, mnt):
    kinds = {
        "u8": ("u1", 3),
        "f16": ("f2", 1),
        "even": ("u1", 8),
        "f32": ("f4", 1),
        "i64": ("i8", 1),
    }
    tensors = {name: np.ones(count, dtype) for name, (dtype, count) in kinds.items()}
    with mounted(write_model(tmp_path / "source", tensors | named("x")), mnt, "--strip", "x"):
        assert list(headers(mnt)[0][1]) == ["even", "i64", "f32", "f16", "u8"]


@pytest.mark.parametrize("size, limit", [("100kB", 100_000), ("100KiB", 102_400), (81_000, 81_000)])
@pytest.mark.parametrize("steps", [[], [{"scale": {"tensors": "*", "value": 1}}]])
def test_shard_size_bounds_whole_files(tmp_path, mnt, size, limit, steps):
    tensors = {f"t{n}": random_bf16(n, 10_000) for n in range(12)} | {"t5": random_bf16(5, 60_000)}
    source = write_model(tmp_path / "source", tensors)
    with mounted(recipe_for(source, *steps, shard_size=size), mnt):
        assert loadable_tensors(mnt) == tensors
        shards = list(mnt.glob("*.safetensors"))
        assert [list(read_header(s)[1]) for s in shards if s.stat().st_size > limit] == [["t5"]]
        assert len(shards) <= 5


def test_index_and_stem(source, mnt):
    with mounted(recipe_for(source, {"keep": "a"}), mnt):
        assert listing(mnt) == ["model.safetensors"]
    with mounted(recipe_for(source, {"keep": "a"}, index="always", stem="w"), mnt):
        assert listing(mnt) == ["w.safetensors", "w.safetensors.index.json"]
        index = json.loads((mnt / "w.safetensors.index.json").read_text())
        assert index["weight_map"] == {"a": "w.safetensors"}
    with mounted(recipe_for(source, stem="w"), mnt):
        assert listing(mnt) == [name.replace("model", "w") for name in (FIRST, SECOND, INDEX)]
        assert loadable_tensors(mnt) == loadable_tensors(source)


def test_metadata_is_the_sources_unless_output_says_otherwise(tmp_path, mnt):
    source = write_shard(tmp_path / "m.safetensors", named("a", "b"), {"format": "np", "k": "v"})
    with mounted(source, mnt, "--strip", "a"):
        assert headers(mnt)[0][0] == {"format": "np", "k": "v"}
    with mounted(recipe_for(source, metadata={"format": "pt", "n": 1}), mnt):
        assert headers(mnt)[0][0] == {"format": "pt", "n": "1"}
        assert loadable_tensors(mnt) == named("a", "b")


def test_npy_shows_each_tensor_as_numpy_reads_it(tmp_path, mnt):
    values = np.array([[1.5, -2], [0, 448]], np.float32)
    plain = {"i": np.arange(3), "scalar": np.array(2, "f2"), "empty": np.zeros((0, 4), "f4")}
    narrow = {"bf16": bf16(values), "../fp8": ("F8_E4M3", [2, 2], bytes([0x3C, 0xC0, 0, 0x7E]))}
    source = write_model(tmp_path / "source", plain | narrow, config={})
    expected = plain | {"bf16": values, "..%2Ffp8": values}
    with mounted(recipe_for(source, container="npy"), mnt):
        assert listing(mnt) == sorted(["config.json", *(f"{name}.npy" for name in expected)])
        for name, array in expected.items():
            np.testing.assert_array_equal(np.load(mnt / f"{name}.npy"), array, strict=True)


def test_npy_refuses_a_dtype_that_numpy_lacks(tmp_path):
    source = write_model(tmp_path / "source", {"t": ("F4", [2], b"x")})
    assert "'t'" in refusal("plan", recipe_for(source, container="npy"))


def test_the_bytes_depend_on_neither_paths_nor_threads(source, tmp_path, mnt):
    write_model(tmp_path / "donor", named("d", "e"))
    moved = [
        shutil.copytree(tmp_path / a, tmp_path / b) for a, b in [("source", "a"), ("donor", "z")]
    ]

    def recipe(target, donor):
        steps = [{"graft": {"from": donor}}, {"rename": {"*": "x*"}}, {"zero": "xe"}]
        return write_recipe(tmp_path / "r.yaml", {"from": target, "steps": steps})

    graftfs("export", recipe(*moved), tmp_path / "out", "--threads", "1", "--cache-size", "0")
    with mounted(recipe("./source", "./donor"), mnt, "--threads", "4"):
        assert read_tree(mnt) == read_tree(tmp_path / "out")
