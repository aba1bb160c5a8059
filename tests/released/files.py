"""GGUF and PyTorch files whose bytes depend on this file alone. Never change a writer."""

import io
import struct
import zipfile
from typing import Any

Tensor = tuple[str, list[int], bytes]
# A storage's key, and the offset, shape and strides of a tensor in it.
Strided = tuple[str, int, list[int], list[int]]

GGML_TYPES = {"F32": 0, "F16": 1, "Q8_0": 8, "BF16": 30}
STORAGES = {"F32": ("Float", 4), "F16": ("Half", 2), "BF16": ("BFloat16", 2)}


def gguf_text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_value(key: str, value: str | int) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + gguf_text(value)
    if key in ("split.no", "split.count"):
        return struct.pack("<IH", 2, value)
    return struct.pack("<II", 5 if key == "split.tensors.count" else 4, value)


def gguf_bytes(keys: dict[str, Any], tensors: dict[str, Tensor]) -> bytes:
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(gguf_text(key) + gguf_value(key, value) for key, value in keys.items())
    body = b""
    for name, (dtype, shape, data) in tensors.items():
        header += gguf_text(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        header += struct.pack("<IQ", GGML_TYPES[dtype], len(body))
        body += data + bytes(-len(data) % 32)
    return header + bytes(-len(header) % 32) + body


def pickled(value: Any, storages: dict[str, Tensor]) -> bytes:
    """Protocol 2. A tuple is a strided tensor, and a list is a tuple."""
    if isinstance(value, str):
        return b"X" + struct.pack("<I", len(value)) + value.encode()
    if isinstance(value, int):
        return b"J" + struct.pack("<i", value)
    if isinstance(value, list):
        return b"(" + b"".join(pickled(item, storages) for item in value) + b"t"
    if isinstance(value, dict):
        return b"}(" + b"".join(pickled(x, storages) for item in value.items() for x in item) + b"u"
    key, *place = value
    dtype, _, data = storages[key]
    kind, width = STORAGES[dtype]
    storage = pickled("storage", {}) + f"ctorch\n{kind}Storage\n".encode()
    storage += b"".join(pickled(item, {}) for item in (key, "cpu", len(data) // width))
    rest = b"".join(pickled(item, {}) for item in place) + b"\x89ccollections\nOrderedDict\n)R"
    return b"ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ" + rest + b"tR"


def whole(tensors: dict[str, Tensor]) -> dict[str, Strided]:
    """Each tensor of one or two axes as all of the storage that has its name."""
    return {name: (name, 0, shape, [*shape[1:], 1]) for name, (_, shape, _) in tensors.items()}


def torch_bytes(storages: dict[str, Tensor], root: dict[str, Any] | None = None) -> bytes:
    """As torch.save writes it, with each member at a multiple of 64 bytes."""
    members = {"data.pkl": b"\x80\x02" + pickled(root or whole(storages), storages) + b"."}
    members |= {f"data/{key}": data for key, (_, _, data) in storages.items()}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + 34 + len(member.filename)) % 64
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            archive.writestr(member, data)
    return file.getvalue()
