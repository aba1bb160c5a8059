"""Writes the demo's two models of random weights into a folder, with the standard library."""

import json
import math
import random
import struct
import sys
from pathlib import Path

HIDDEN, INNER, VOCABULARY, LAYERS = 512, 1536, 8192, 4
Shapes = dict[str, list[int]]


def layer(prefix: str) -> Shapes:
    shapes = {f"self_attn.{name}_proj": [HIDDEN, HIDDEN] for name in "qkvo"}
    shapes |= {"mlp.gate_proj": [INNER, HIDDEN], "mlp.up_proj": [INNER, HIDDEN]}
    shapes |= {"mlp.down_proj": [HIDDEN, INNER]}
    shapes |= {"input_layernorm": [HIDDEN], "post_attention_layernorm": [HIDDEN]}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def random_bf16(count: int) -> bytes:
    data = bytearray(random.randbytes(2 * count))
    # The upper byte keeps its sign and gets an exponent near that of real weights.
    data[1::2] = data[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    return bytes(data)


def write_model(folder: Path, shapes: Shapes, config: dict[str, object]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir()
    shard = struct.pack("<Q", len(text)) + text + random_bf16(end // 2)
    (folder / "model.safetensors").write_bytes(shard)
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main(folder: Path) -> None:
    random.seed(0)
    body = {"model.embed_tokens.weight": [VOCABULARY, HIDDEN], "model.norm.weight": [HIDDEN]}
    for number in range(LAYERS):
        body |= layer(f"model.layers.{number}")
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_attention_heads": 8,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
    }
    finetune = body | layer("visual.blocks.0")
    write_model(folder / "finetune", {f"_orig_mod.{n}": s for n, s in finetune.items()}, config)
    write_model(
        folder / "base", body | layer("mtp.layers.0"), config | {"mtp_num_hidden_layers": 1}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
