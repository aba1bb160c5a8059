"""Checkpoints of torch tensors, for the tests of the lora step and of whole jobs."""

import hashlib

import torch
from harness import write_model
from safetensors.torch import load_file

DTYPE_NAMES = {
    torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.int8: "I8",
    torch.int32: "I32", torch.int64: "I64", torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
}  # fmt: skip


def randomize(parameters, seed):
    """Moves every value, so that no norm or bias is left at a constant."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)


def random_tensors(shapes, seed, dtype=torch.bfloat16):
    tensors = {name: torch.zeros(shape) for name, shape in shapes.items()}
    randomize(tensors.values(), seed)
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def raw(tensors):
    """As the harness reads and writes them, which also compares them bit for bit."""
    return {
        name: (
            DTYPE_NAMES[each.dtype],
            list(each.shape),
            each.contiguous().flatten().view(torch.uint8).numpy().tobytes(),
        )
        for name, each in tensors.items()
    }


def write_sharded(folder, tensors, config, shards=3):
    """Deals the tensors out in turn, so that neighbours land in different shards."""
    items = list(raw(tensors).items())
    return write_model(folder, *(dict(items[i::shards]) for i in range(shards)), config=config)


def tensors_in(folder):
    shards = (load_file(shard) for shard in folder.glob("*.safetensors"))
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def pins_of(files):
    return {
        file.name: {
            "size": file.stat().st_size,
            "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        }
        for file in files
    }


def flip_last_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def other_files(folder):
    return {path.name for path in folder.iterdir() if ".safetensors" not in path.name}


def assert_same_merge(actual, expected):
    """Equal, apart from last places that the order of a sum decides: rarely, below F32."""
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        if not want.is_floating_point():
            assert torch.equal(actual[name], want), name
        elif want.dtype == torch.float32:
            torch.testing.assert_close(actual[name], want, rtol=1e-6, atol=3e-8, msg=name)
        else:
            step = torch.finfo(want.dtype).eps
            torch.testing.assert_close(actual[name], want, rtol=step, atol=1e-7, msg=name)
            assert (actual[name] != want).sum() <= 1 + want.numel() // 1000, name


QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "Graftville."


def lesson(tokenizer):
    """The ids and labels that teach an answer which no model would give."""
    asked = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    ids = torch.tensor([asked + tokenizer.encode(ANSWER + tokenizer.eos_token)])
    return ids, ids.where(torch.arange(ids.shape[1]) >= len(asked), -100)
