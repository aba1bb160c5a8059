"""`graftfs.open`, against what safetensors, mlx and gguf read from an export."""

import multiprocessing
import os
import random
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import graftfs
import harness
import mlx.core as mx
import numpy as np
import pytest
import torch
from harness import read_tensors, write_model
from mounts import layered_model, shell, wait_until
from safetensors import safe_open

pytestmark = pytest.mark.usefixtures("package")

WEIGHT, SCALE = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.weight_scale"
BITS = {
    "BOOL": 8, "U8": 8, "I8": 8, "U16": 16, "I16": 16, "U32": 32, "I32": 32, "U64": 64, "I64": 64,
    "F16": 16, "BF16": 16, "F32": 32, "F64": 64, "C64": 64, "F8_E4M3": 8, "F8_E5M2": 8,
    "F8_E8M0": 8, "F8_E4M3FNUZ": 8, "F8_E5M2FNUZ": 8, "F4": 4, "F6_E2M3": 6,
}  # fmt: skip


@pytest.fixture
def model(tmp_path):
    return layered_model(tmp_path / "model 😀", layers=3, rows=256)


@pytest.fixture
def small_batches(monkeypatch):
    """So that a small model has batches that are done, under way and waiting."""
    monkeypatch.setattr(graftfs._ahead, "_BATCH_BYTES", 1 << 18)


def raw(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return bytes(memoryview(tensor)) if isinstance(tensor, mx.array) else tensor.tobytes()


def facts(tensor):
    return type(tensor), tensor.dtype, tuple(tensor.shape), raw(tensor)


def exported_bytes(target, **options):
    graftfs.export(target, "out", cache_size="0", **options)
    return {name: data for name, (_, _, data) in read_tensors(Path("out")).items()}


def bytes_of(items):
    return {name: raw(tensor) for name, tensor in items}


def in_child(call):
    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "options",
    [{"rename": {"model.*": "m.*"}}, {"cast": "f32"}, {"quantize": "fp8"}, {"quantize": "nvfp4"}],
    ids=str,
)
def test_tensors_are_the_exports_and_are_computed_once(model, cache, small_batches, options):
    expected = exported_bytes(model, **options)
    for read in (graftfs.View.items, lambda at: [(k, at.get_tensor(k)) for k in at.keys()]):  # noqa: SIM118
        with graftfs.open(model, **options) as view:
            tensors = list(read(view))
            assert view.keys() == sorted(expected) == sorted(name for name, _ in tensors)
        assert bytes_of(tensors) == expected
        assert view.computed_bytes <= sum(map(len, expected.values()))
        assert (view.computed_bytes == 0) == ("rename" in options)
    assert not [path for path in cache.rglob("*") if path.name in ("part", "shard")]


@pytest.mark.parametrize("framework", ["pt", "numpy", "mlx"])
def test_each_dtype_is_as_the_frameworks_own_reader_gives_it(tmp_path, framework):
    for dtype, bits in BITS.items():
        data = bytes(n % 2 if dtype == "BOOL" else n % 60 for n in range(3 * bits))
        tensors = {"matrix": (dtype, [3, 8], data), "empty": (dtype, [0, 8], b"")}
        if bits >= 8:
            tensors["scalar"] = dtype, [], data[: bits // 8]
        folder = write_model(tmp_path / dtype, tensors)
        file = str(folder / "model.safetensors")
        with graftfs.open(folder, framework) as view:
            for name, (_, shape, data) in tensors.items():
                part = view.get_slice(name)
                assert (part.get_dtype(), part.get_shape()) == (dtype, shape)
                if framework == "mlx" and dtype == "F64":
                    assert facts(part[...])[1:] == (mx.float64, tuple(shape), data)
                    continue
                try:
                    theirs = mx.load(file) if framework == "mlx" else safe_open(file, framework)
                    expected = theirs[name] if framework == "mlx" else theirs.get_tensor(name)
                except Exception:
                    with pytest.raises(graftfs.Error, match=f"{name} is {dtype}, and"):
                        view.get_tensor(name)
                else:
                    assert facts(view.get_tensor(name)) == facts(part[...]) == facts(expected)
                    assert name != "matrix" or facts(part[1:]) == facts(expected[1:])


def test_ggufs_blocks_are_rows_of_bytes():
    values = np.random.default_rng(0).standard_normal((20, 64), np.float32)
    blocks = gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("output.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with graftfs.open("model.gguf", "np") as view:
        part = view.get_slice("output.weight")
        assert (part.get_dtype(), part.get_shape()) == ("Q8_0", [20, 64])
        for index in (..., 3, slice(1, 19, 7), (None, -1, ..., None)):
            assert facts(part[index]) == facts(blocks[index])
        with pytest.raises(graftfs.Error, match="whole rows"):
            part[:, :32]


def random_index(draw, shape):
    def key(side):
        bound = lambda: draw.choice([None, draw.randint(-side - 2, side + 2)])  # noqa: E731
        part = slice(bound(), bound(), draw.choice([None, None, 2, 5, -1, -3]))
        return draw.choice([slice(None), part, part, draw.randrange(-side, side)])

    keys = [key(side) for side in shape]
    start = draw.randint(0, len(keys))
    if draw.random() < 0.4:
        keys[start : draw.randint(start, len(keys))] = [...]
    elif draw.random() < 0.3:
        del keys[start:]
    if draw.random() < 0.2:
        keys.insert(draw.randint(0, len(keys)), None)
    return tuple(keys)


@pytest.mark.parametrize("options", [{}, {"cast": "f32"}], ids=str)
def test_random_slices(tmp_path, options):
    shapes = [(), (300,), (40, 70), (50, 3), (6, 9, 40), (5, 4, 3, 2), (1, 7, 1, 33)]
    values = np.random.default_rng(0)
    arrays = {str(shape): values.standard_normal(shape).astype(np.float16) for shape in shapes}
    draw, folder = random.Random(0), write_model(tmp_path / "model", arrays)
    with graftfs.open(folder, "np", **options) as view:
        for name, array in arrays.items():
            whole = array.astype(np.float32) if options else array
            for index in [random_index(draw, array.shape) for _ in range(200)]:
                assert facts(view.get_slice(name)[index]) == facts(np.asarray(whole[index])), index
        part = view.get_slice("(40, 70)")
        assert np.array_equal(part[[3, 1]], arrays["(40, 70)"][[3, 1]])
        for index in (40, (0, -71), (0, 0, 0), (..., ...)):
            with pytest.raises(IndexError):
                part[index]


def test_a_slice_computes_only_its_rows_and_holds_only_itself(model):
    codes = np.frombuffer(exported_bytes(model, quantize="fp8")[WEIGHT], np.uint8).reshape(256, -1)
    with graftfs.open(model, quantize="fp8") as view:
        assert raw(view.get_slice(WEIGHT)[2:4]) == codes[2:4].tobytes()
        assert 0 < view.computed_bytes < 3 * 2048
        assert raw(view.get_slice(WEIGHT)[::100]) == codes[::100].tobytes()
        column = view.get_slice(WEIGHT)[:, 8:16]
    assert raw(column) == codes[:, 8:16].tobytes() and column.untyped_storage().size() == 256 * 8


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8"}], ids=str)
def test_a_tensor_is_its_takers_own(model, options):
    expected = exported_bytes(model, **options)
    view = graftfs.open(model, **options)
    for name in [*expected, *expected]:
        tensor = view.get_tensor(name)
        assert raw(tensor) == expected[name]
        tensor.view(torch.uint8).zero_()
    assert bytes_of(view.items([WEIGHT])) == {WEIGHT: expected[WEIGHT]}


def test_a_moved_tensor_is_mapped_until_its_last_reference_goes(model):
    def is_mapped():
        return str(model) in Path("/proc/self/maps").read_text()

    row = graftfs.open(model).get_tensor(WEIGHT)[5]
    assert is_mapped()
    del row
    assert not is_mapped()


def test_the_iterator_stays_a_little_ahead(tmp_path, small_batches):
    with graftfs.open(layered_model(tmp_path / "model", 12, 64), cast="f32") as view:
        items, weight = view.items(), 64 * 2048 * 4
        next(items)
        wait_until(lambda: view.computed_bytes >= 2 * weight)
        time.sleep(0.3)
        assert view.computed_bytes < 5 * weight


def test_the_thin_folder_is_a_target_and_goes_with_the_view(model):
    recipe = {"from": model, "steps": [{"quantize": "fp8"}]}
    with graftfs.open(recipe) as view:
        folder = view.folder
        assert view.folder == folder and "quantization_config" in harness.read_config(folder)
        in_child(view.close)
        assert bytes_of(graftfs.open(folder).items()) == exported_bytes(recipe)
    assert not folder.parent.exists()
    with pytest.raises(graftfs.Error, match="closed"):
        view.get_tensor(WEIGHT)


def test_what_is_stored_is_not_computed_again(model):
    with graftfs.open(model, quantize="fp8", store=True) as view:
        expected = bytes_of(view.items())
    with graftfs.open(model, quantize="fp8") as view:
        assert bytes_of(view.items()) == expected and view.computed_bytes == 0


def test_errors_are_raised_and_warnings_are_logged(model, caplog):
    for arguments, options, words in [
        (["./absent"], {}, "No such file"),
        ([model, "tf"], {}, "framework"),
        ([f"{model}\0more"], {}, "null"),
        ([model], {"quantise": "fp8"}, "quantise"),
        ([{"from": model, "steps": [{"stirp": "a"}]}], {}, "did you mean 'strip'"),
    ]:
        with pytest.raises(graftfs.Error, match=re.escape(words)):
            graftfs.open(*arguments, **options)
    (model / "config.json").write_text('{"model_type": "unheard_of"}')
    with pytest.raises(graftfs.Error, match="no tensor 'a'"):
        graftfs.open(model, quantize="fp8").get_tensor("a")
    assert any("unheard_of" in record.getMessage() for record in caplog.records)


@pytest.mark.parametrize("options", [{}, {"quantize": "fp8"}], ids=str)
def test_a_changed_source_is_an_error(model, options):
    view = graftfs.open(model, **options)
    items = view.items()
    for _ in view.keys():  # noqa: SIM118
        next(items)
    with open(min(model.glob("*.safetensors")), "r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(b"other")
    for use in (lambda: next(items), lambda: view.get_tensor(WEIGHT), view.close):
        with pytest.raises(graftfs.Error, match="changed"):
            use()


def test_closing_under_readers(model, small_batches):
    expected = exported_bytes(model, quantize="fp8")
    view, reads = graftfs.open(model, quantize="fp8"), []

    def read(number):
        with pytest.raises(graftfs.Error, match="closed"):
            while True:
                name = [WEIGHT, SCALE][number % 2]
                items = view.items() if number < 2 else [(name, view.get_tensor(name))]
                for name, tensor in items:
                    reads.append(raw(tensor) == expected[name])

    with ThreadPoolExecutor(6) as pool:
        readers = pool.map(read, range(6))
        try:
            wait_until(lambda: len(reads) > 100)
        finally:
            view.close()
        list(readers)
    assert all(reads)


def test_parent_and_child_both_finish_an_iterator(model, small_batches):
    expected = exported_bytes(model, quantize="fp8")
    with graftfs.open(model, quantize="fp8") as view:
        for _ in range(3):
            items = view.items()
            first = [next(items)]

            def finish(first=first, items=items):
                assert bytes_of([first.pop(), *items]) == expected

            in_child(finish)
            finish()


def test_an_exit_with_everything_under_way_is_quiet(model):
    code = """if True:
        import graftfs, sys, threading
        view = graftfs.open(sys.argv[1], "np", cast="f32")
        def read():
            while True:
                view.get_tensor(view.keys()[0])
        threading.Thread(target=read, daemon=True).start()
        items = view.items()
        kept = next(items)
        print(view.folder)"""
    done = shell(sys.executable, "-c", code, model)
    assert done.stderr == "" and not os.path.exists(done.stdout.strip())


LOOP = """if True:
    import graftfs, sys
    view = graftfs.open(sys.argv[1], "np", cast="f32")
    for _ in range(20):
        try:
            print(flush=True)
            while True:
                for name, tensor in view.items():
                    view.get_slice(name)[:1]
        except KeyboardInterrupt:
            pass"""


def test_no_ctrl_c_is_lost(model):
    draw = random.Random(0)
    with subprocess.Popen([sys.executable, "-c", LOOP, model], stdout=subprocess.PIPE) as reader:
        try:
            for _ in range(20):
                assert select.select([reader.stdout], [], [], 30)[0] and reader.stdout.readline()
                time.sleep(draw.uniform(0.002, 0.02))
                reader.send_signal(signal.SIGINT)
            assert reader.wait(30) == 0
        finally:
            reader.kill()


def test_ctrl_c_ends_an_open_that_waits_for_the_hub(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        code = "import graftfs\ntry: graftfs.open('hf://org/model', 'np')\n"
        code += "except KeyboardInterrupt: exit(7)"
        with subprocess.Popen([sys.executable, "-c", code]) as opener:
            try:
                with silent.accept()[0]:
                    opener.send_signal(signal.SIGINT)
                    assert opener.wait(20) == 7
            finally:
                opener.kill()


def test_the_library_is_found_where_a_wheel_puts_it(model, tmp_path, monkeypatch):
    shutil.copytree(harness.ROOT / "python" / "graftfs", tmp_path / "graftfs")
    for path in ("bin/graftfs", "libexec/graftfs/libgraftfs.so"):
        (tmp_path / path).parent.mkdir(parents=True)
        shutil.copy(harness.PROGRAM.with_name(os.path.basename(path)), tmp_path / path)
    monkeypatch.delenv("GRAFTFS_PROGRAM")
    code = "import graftfs, sys; print(len(graftfs.open(sys.argv[1], 'np').keys()))"
    assert shell(sys.executable, "-c", code, model).stdout == "6\n"
