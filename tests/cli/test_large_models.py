"""Models as large as published ones, in the dimension where cost could outgrow the job."""

import json
import math

import needs
import pytest
from harness import graftfs, report, write_recipe
from released.models import LAYER, mixture
from shards import entry, raw_shard


def write_mixture(folder, experts=3, added_tokens=0):
    """Its weights are a hole in the file."""
    files = mixture("moe", "")
    shapes = {name: shape for name, (_, shape, _) in files["model.safetensors"].items()}
    for name in [name for name in shapes if ".experts.0." in name]:
        shapes |= {name.replace("experts.0", f"experts.{n}"): shapes[name] for n in range(experts)}
    rows = 16 + added_tokens
    shapes |= dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"], [rows, 256])
    shapes[f"{LAYER}.mlp.gate.weight"] = [experts, 256]
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = entry("BF16", shape, end, end := end + 2 * math.prod(shape))
    folder.mkdir()
    with open(folder / "model.safetensors", "wb") as file:
        file.truncate(file.write(raw_shard(header)) + end)
    added = [{"id": 16 + n, "content": f"<|s_{n}|>", "special": True} for n in range(added_tokens)]
    files["tokenizer.json"]["added_tokens"] = added
    files["config.json"] |= {"num_experts": experts, "vocab_size": rows}
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text(json.dumps(files[name]))
    return folder


@pytest.mark.parametrize("scheme", ["gguf-q4_k_m", "mlx-q4"])
@pytest.mark.parametrize("method", ["slerp", "ties", "della", "linear"])
def test_a_merge_of_many_experts_converts_as_each_model_does(tmp_path, method, scheme):
    def tensors(target):
        [view] = report("ls", target, "--quantize", scheme)["views"]
        return [(each["name"], each["dtype"], each["shape"]) for each in view["tensors"]]

    base, other = (write_mixture(tmp_path / name, experts=512) for name in "ab")
    merge = {"merge_method": method, "base_model": base, "models": [{"model": other}]}
    parameters = {"t": 0.5} if method == "slerp" else {"weight": 0.5, "density": 0.5}
    config = write_recipe(tmp_path / "merge.json", merge | {"parameters": parameters})
    assert tensors(config) == tensors(base)


def test_many_weights_are_planned_alike_on_any_number_of_threads(tmp_path):
    model = write_mixture(tmp_path / "model", experts=800)
    words = ["ls", model, "--quantize", "nvfp4", "--shard-size", "4MB"]
    [alone], [together] = (report(*words, "--threads", n)["views"] for n in (1, 4))
    assert together == alone
    assert len([each for each in together["tensors"] if ".experts." in each["name"]]) >= 2400
    assert "BF16" not in {each["dtype"] for each in alone["tensors"] if ".experts." in each["name"]}


def test_very_many_added_tokens(tmp_path):
    """If each of them cost a look at all the others, this would take many minutes."""
    count = 20_000 if needs.SANITIZED else 500_000
    model = write_mixture(tmp_path / "model", added_tokens=count)
    done = graftfs("ls", model, "token_embd.*", "--quantize", "gguf-q8_0", "--json")
    assert json.loads(done.stdout)["views"][0]["tensors"][0]["shape"] == [count + 16, 256]
