"""Small models, and shards taken apart or put together byte by byte."""

import json
import struct

from harness import mounted, random_bf16, read_tensors, write_recipe

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def named(*names):
    """A small tensor for each name, with values that depend on the name."""
    return {name: random_bf16(list(name.encode()), 2, 4) for name in names}


def raw_shard(header, data=b""):
    """The bytes of a shard with this header, which is neither padded nor checked."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def read_header(path):
    """A shard's metadata, and where each tensor starts in the file, in that order of bytes."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    metadata = header.pop("__metadata__", None)
    places = sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    return metadata, {name: 8 + length + facts["data_offsets"][0] for name, facts in places}


def write_index(folder, weight_map, name=INDEX):
    (folder / name).write_text(json.dumps({"weight_map": weight_map}))


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def loadable_tensors(folder):
    """A view's tensors, once its index is seen to list exactly what its shards hold."""
    shards = sorted(folder.glob("*.safetensors"))
    if len(shards) > 1:
        (index,) = folder.glob("*.safetensors.index.json")
        homes = {name: shard.name for shard in shards for name in read_header(shard)[1]}
        assert json.loads(index.read_text())["weight_map"] == homes
        assert not (folder / "model.safetensors").exists()
    return read_tensors(folder)


def recipe_for(source, *steps, **output):
    """A recipe of one view, written beside its source."""
    recipe = {"from": source, "steps": steps, "output": output}
    return write_recipe(source.parent / "recipe.json", recipe)


def tensors_of(target, mnt, *flags):
    with mounted(target, mnt, *flags):
        return loadable_tensors(mnt)
