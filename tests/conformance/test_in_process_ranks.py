"""Four ranks over gloo on loopback, which read one view together."""

import hashlib
import multiprocessing
import os
import shutil
from datetime import timedelta

import graftfs
import pytest
import torch
import torch.distributed as dist
from harness import read_tensors
from mounts import layered_model

pytestmark = pytest.mark.usefixtures("package")
RANKS = range(4)


@pytest.fixture
def model(tmp_path):
    return layered_model(tmp_path / "model", layers=8, rows=128)


@pytest.fixture
def expected(model, tmp_path):
    graftfs.export(model, "out", quantize="fp8", cache_size="0")
    tensors = read_tensors(tmp_path / "out")
    return {name: hashlib.sha256(data).digest() for name, (_, _, data) in tensors.items()}


def digests(items):
    return {name: hashlib.sha256(at.view(torch.uint8).numpy()).digest() for name, at in items}


def on_each_rank(call):
    """Each rank's result or error. The group must still work afterwards."""

    def run(rank, results):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = dist.FileStore("store", len(RANKS))
        limit = timedelta(seconds=30)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=4, timeout=limit)
        try:
            result = call(rank, dist.group.WORLD)
        except graftfs.Error as error:
            result = error
        count = torch.ones(1)
        dist.all_reduce(count)
        assert count == len(RANKS)
        results.put((rank, result))

    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=run, args=(rank, results)) for rank in RANKS]
    for rank in ranks:
        rank.start()
    try:
        found = dict(results.get(timeout=45) for _ in RANKS)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return [found[rank] for rank in RANKS]


def test_each_rank_computes_its_share(model, expected):
    def read(rank, group):
        pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
        results = []
        for each in (group, group, pairs[rank // 2]):
            with graftfs.open(model, quantize="fp8") as view:
                assert digests(view.items(group=each)) == expected
            results.append(view.computed_bytes)
        return results

    with graftfs.open(model, quantize="fp8") as alone:
        list(alone.items())
    whole = alone.computed_bytes
    assert whole > 0 and on_each_rank(read) == [[whole / 4, whole / 4, whole / 2]] * 4


def test_the_others_go_on_when_ranks_stop_early(model, expected):
    def read(rank, group):
        with graftfs.open(model, quantize="fp8") as view:
            first = digests(
                item for _, item in zip(range([99, 12, 99, 1][rank]), view.items(group=group))
            )
            return first, digests(view.items(group=group))

    for (first, second), count in zip(on_each_rank(read), [24, 12, 24, 1]):
        assert len(first) == count and first.items() <= expected.items() and second == expected


def test_the_others_go_on_when_a_rank_never_comes(model, expected, monkeypatch):
    monkeypatch.setattr(graftfs._ranks, "_PATIENCE", 0.3)

    def read(rank, group):
        return rank == 2 or digests(graftfs.open(model, quantize="fp8").items(group=group))

    assert on_each_rank(read) == [expected, expected, True, expected]


@pytest.mark.parametrize("are_equal", [True, False])
def test_copies_are_compared_by_their_bytes(model, expected, tmp_path, are_equal):
    copy = shutil.copytree(model, tmp_path / "copy")
    if not are_equal:
        with open(max(copy.glob("*.safetensors")), "r+b") as file:
            file.seek(-9000, os.SEEK_END)
            file.write(b"\x80\x3f")

    def read(rank, group):
        return digests(
            graftfs.open(copy if rank == 3 else model, quantize="fp8").items(group=group)
        )

    for result in on_each_rank(read):
        assert result == expected if are_equal else "different views" in str(result)


def test_views_with_other_tensors_are_refused(model):
    def read(rank, group):
        return next(graftfs.open(model, cast="f32" if rank else "f16").items(group=group))[0]

    assert all("different tensors" in str(result) for result in on_each_rank(read))


def test_a_wrong_name_on_one_rank_is_raised_on_all(model):
    def read(rank, group):
        return list(graftfs.open(model).items(["nope"] if rank == 1 else None, group=group))

    assert all("no tensor 'nope'" in str(result) for result in on_each_rank(read))


def test_an_error_on_one_rank_is_raised_on_all(model, tmp_path):
    pins = tmp_path / "pins"
    sums = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in model.iterdir()}
    pins.write_text("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    copy = shutil.copytree(model, tmp_path / "copy")

    def read(rank, group):
        source = {"path": copy if rank == 1 else model, "pins": pins}
        view = graftfs.open({"from": source, "steps": [{"quantize": "fp8"}]})
        if rank == 1:
            for file in copy.glob("*.safetensors"):
                os.truncate(file, 100)
        return digests(view.items(group=group))

    errors = on_each_rank(read)
    for error in errors:
        assert isinstance(error, graftfs.Error) and str(copy) in str(error)
    assert str(errors[0]).startswith("rank 1: ")
