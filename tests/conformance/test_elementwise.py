"""add, scale, zero and blend, bit for bit against torch."""

import pytest
import torch
from harness import mounted, refusal, write_recipe
from safetensors.torch import load_file, save_file

FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SHAPES = {"scalar": (), "empty": (0, 4), "odd": (3, 37), "long_row": (1, 1_200_011)}


def floats(seed, dtype=None):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"{kind}.{name}": torch.randn(shape, generator=generator).to(dtype or own_dtype)
        for kind, own_dtype in FLOATS.items()
        for name, shape in SHAPES.items()
    }


def bits(tensors):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors.items()
    }


@pytest.fixture
def recipe(tmp_path):
    """A recipe of one step on the source `own`, beside any others."""

    def write(step, **sources):
        for name, tensors in sources.items():
            save_file(tensors, tmp_path / f"{name}.safetensors")
        return write_recipe(tmp_path / "r.json", {"from": "own.safetensors", "steps": [step]})

    return write


@pytest.fixture
def view(recipe, mnt):
    def read(step, **sources):
        with mounted(recipe(step, **sources), mnt):
            return {
                name: value
                for shard in mnt.glob("*.safetensors")
                for name, value in bits(load_file(shard)).items()
            }

    return read


@pytest.mark.parametrize("step, operation", [("add", torch.add), ("scale", torch.mul)])
@pytest.mark.parametrize("value", [1, -0.3])
def test_constants(view, step, operation, value):
    own = floats(0)
    expected = {name: operation(x.float(), value).to(x.dtype) for name, x in own.items()}
    other = {"other": torch.ones(3)}
    result = view({step: {"tensors": "*.*", "value": value}}, own=own | other)
    assert result == bits(expected | other)


def test_zero(view):
    own = floats(0) | {"ids.all": torch.arange(5), "nan.all": torch.tensor([torch.nan])}
    other = {"other": torch.ones(3)}
    expected = {name: torch.zeros_like(x) for name, x in own.items()}
    assert view({"zero": "*.*"}, own=own | other) == bits(expected | other)


@pytest.mark.parametrize(
    "arguments, own_weight",
    [
        ({"with": {"a.safetensors": 0.3, "b.safetensors": 0.1}}, 1 - (0.3 + 0.1)),
        ({"with": {"a.safetensors": 0.7, "b.safetensors": -0.7}}, 1),
        ({"with": {"a.safetensors": 2, "b.safetensors": 1}, "self": 0.25}, 0.25),
    ],
)
def test_blend_rounds_once(view, arguments, own_weight):
    own, a, b = floats(0), floats(1), floats(2, torch.bfloat16)
    of_a, of_b = arguments["with"].values()
    expected = {
        name: (own_weight * x.float() + of_a * a[name].float() + of_b * b[name].float()).to(x.dtype)
        for name, x in own.items()
    }
    ids = {"position_ids": torch.arange(5)}
    assert view({"blend": arguments}, own=own | ids, a=a, b=b) == bits(expected | ids)


def test_blend_needs_only_the_chosen_tensors(view):
    own = {"x": torch.tensor([1.0]), "y": torch.tensor([1.0])}
    step = {"blend": {"with": {"a.safetensors": 0.5}, "tensors": "x"}}
    result = view(step, own=own, a={"x": torch.tensor([4.0])})
    assert result == bits(own | {"x": torch.tensor([2.5])})


@pytest.mark.parametrize(
    "step, message",
    [
        ({"add": {"tensors": "ids", "value": 1}}, "ids: arithmetic needs BF16, F16 or F32"),
        ({"scale": {"tensors": "x", "value": 1e39}}, "does not fit F32"),
        ({"scale": {"tensors": "x", "value": 1e5}}, "tensor 'x'"),
        ({"add": {"tensors": "broken", "value": 1}}, "broken"),
        ({"blend": {"with": {"a.safetensors": 0.5}}}, "broken: a.safetensors has no such tensor"),
        ({"blend": {"with": {"a.safetensors": 0.5}, "tensors": "x"}}, "[2] here and [1, 2] in a"),
        ({"blend": {"with": {}}}, "from 1 to 64 sources"),
    ],
)
def test_refusals_leave_no_export(recipe, tmp_path, step, message):
    own = {"x": torch.ones(2).half(), "ids": torch.arange(2), "broken": torch.tensor([torch.nan])}
    target = recipe(step, own=own, a={"x": torch.ones(1, 2)})
    assert message in refusal("export", target, tmp_path / "out")
    assert not (tmp_path / "out").exists()
