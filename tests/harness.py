"""Runs the graftfs program as a user would, and makes small checkpoints for it."""

import contextlib
import json
import os
import re
import struct
import subprocess
from pathlib import Path

import needs
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = Path(os.environ.get("GRAFTFS_PROGRAM", ROOT / "build" / "graftfs")).resolve()
PRELOAD = PROGRAM.with_name("libgraftfs-preload.so")
TIMEOUT = int(os.environ.get("GRAFTFS_TEST_TIMEOUT", 180))
SMOLLM_BASE = "HuggingFaceTB/SmolLM2-135M"
SMOLLM = f"{SMOLLM_BASE}-Instruct"

NUMPY_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16",
    "uint32": "U32", "int32": "I32", "uint64": "U64", "int64": "I64",
    "float16": "F16", "float32": "F32", "float64": "F64", "complex64": "C64",
}  # fmt: skip


def graftfs(*args, status=0, **options):
    """Runs a command and checks its exit status, unless that is None."""
    if (
        args[:1] in [("mount",), ("unmount",), ("run",), ("status",), ("reload",), ("restart",)]
        and "--no-mount" not in args
        and "--thin" not in args
    ):
        needs.require(needs.MOUNT)
    options.setdefault("timeout", TIMEOUT)
    done = subprocess.run([PROGRAM, *map(str, args)], capture_output=True, text=True, **options)
    assert status is None or done.returncode == status, f"{done.returncode}: {done.stderr}"
    return done


def report(*args, **options):
    """The --json output of a command."""
    return json.loads(graftfs(*args, "--json", **options).stdout)


def diagnostic_codes(*args):
    """The codes of what `plan` says of a target's one view."""
    (view,) = report("plan", *args)["views"]
    return [each["code"] for each in view["diagnostics"]]


def refusal(*args, **options):
    """The message of a command that must be refused."""
    return graftfs(*args, status=2, **options).stderr


def is_mounted(folder):
    """The kernel escapes these four characters. Any other, such as a return, it lists as it is."""
    listed = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], os.fsencode(folder))
    with open("/proc/self/mountinfo", "rb") as mounts:
        return any(line.split(b" ")[4] == listed for line in mounts)


def watchdog(folder):
    """A context that ends a hung mount, so its test fails. A hung reader may hold the GIL."""
    script = f'timeout {2 * TIMEOUT} cat || "$0" unmount --force "$1"'
    return subprocess.Popen(["sh", "-c", script, PROGRAM, folder], stdin=subprocess.PIPE)


@contextlib.contextmanager
def mounted(target, folder, *flags):
    """Mounts `target` on `folder` for the length of a `with` block."""
    if not is_mounted(folder):
        folder.mkdir(exist_ok=True)
    graftfs("mount", target, folder, *flags)
    try:
        with watchdog(folder):
            yield folder
    finally:
        # A loader may keep a mapping, which must not keep the mount.
        if graftfs("unmount", folder, status=None).returncode != 0:
            graftfs("unmount", folder, "--force")


def mount_status(folder):
    return json.loads((folder / ".graftfs" / "status.json").read_text())


def write_recipe(path, recipe):
    """Writes a recipe given as a dict; paths in it become strings."""
    path.write_text(json.dumps(recipe, default=str))
    return path


def bf16(values):
    """A (dtype, shape, bytes) tensor of `values`, cut to bfloat16."""
    values = np.asarray(values, np.float32)
    return "BF16", list(values.shape), (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def random_bf16(seed, *shape):
    return bf16(np.random.default_rng(seed).standard_normal(shape, np.float32) * 0.05)


def as_raw(tensor):
    """A numpy array as (dtype, shape, bytes)."""
    if isinstance(tensor, tuple):
        return tensor
    return NUMPY_DTYPES[tensor.dtype.name], list(tensor.shape), tensor.tobytes()


def write_shard(path, tensors, metadata=None):
    """Writes arrays or (dtype, shape, bytes) tensors in the order given, unlike the library."""
    header = {"__metadata__": {"format": "pt"} if metadata is None else metadata}
    raw = {name: as_raw(tensor) for name, tensor in tensors.items()}
    offset = 0
    for name, (dtype, shape, data) in raw.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + len(data)],
        }
        offset += len(data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, _, data in raw.values():
            file.write(data)
    return path


def write_model(folder, *shards, config=None):
    """A model folder with one shard for each dict of tensors, and an index if there are several."""
    folder.mkdir(parents=True, exist_ok=True)
    if len(shards) == 1:
        write_shard(folder / "model.safetensors", shards[0])
    else:
        weight_map = {}
        for number, tensors in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            write_shard(folder / name, tensors)
            weight_map |= dict.fromkeys(tensors, name)
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def read_tensors(folder):
    """Every tensor in a folder's shards as (dtype, shape, bytes), read by the real library."""
    import safetensors

    tensors = {}
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in safetensors.deserialize(shard.read_bytes()):
            assert name not in tensors, f"{name} is in two shards"
            tensors[name] = tensor["dtype"], tensor["shape"], bytes(tensor["data"])
    return tensors


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def read_tree(folder):
    """The bytes of every file below `folder`, by relative path."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def published_model(name):
    """The Hub cache snapshot of a published model."""
    from huggingface_hub import hf_hub_download, list_repo_files

    # File by file, since snapshot_download lists by commit, and a mirror may list only main.
    for file in list_repo_files(name):
        if file.endswith((".json", ".safetensors", ".txt")):
            hf_hub_download(name, file)
    return Path(hf_hub_download(name, "config.json")).parent
