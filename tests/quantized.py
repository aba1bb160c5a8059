"""Small models for the tests of quantization, and how loaders read their configs."""

import re

import harness
import numpy as np

MLX_SCHEMES = {
    **{
        f"mlx-q{bits}": {"group_size": 64, "bits": bits, "mode": "affine"}
        for bits in (2, 3, 4, 5, 6, 8)
    },
    "mlx-mxfp4": {"group_size": 32, "bits": 4, "mode": "mxfp4"},
    "mlx-nvfp4": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
    "mlx-mxfp8": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
}
PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
PROJECTIONS = [f"self_attn.{p}_proj" for p in "qkvo"] + [
    f"mlp.{p}_proj" for p in ("gate", "up", "down")
]


def weights(*modules, shape=(128, 128), seed=0):
    return {
        f"{module}.weight": harness.random_bf16(seed + number, *shape)
        for number, module in enumerate(modules)
    }


def decoder(layers=2):
    """The tensors of a decoder with a tied head."""
    tensors = weights("model.embed_tokens") | weights("model.norm", shape=(128,))
    for layer in range(layers):
        prefix = f"model.layers.{layer}"
        tensors |= weights(*(f"{prefix}.{p}" for p in PROJECTIONS), seed=10 * layer + 1)
        tensors |= weights(f"{prefix}.input_layernorm", shape=(128,))
    return tensors


def random_bytes(seed, dtype, *shape, low=0, high=256):
    data = np.random.default_rng(seed).integers(low, high, shape, dtype=np.uint8)
    return dtype, list(shape), data.tobytes()


def random_fp8(seed, *shape):
    """Every finite E4M3 code is as likely as another."""
    codes = np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    return "F8_E4M3", list(shape), codes.tobytes()


def block_fp8(*modules, shape=(128, 128)):
    tensors = {}
    for seed, module in enumerate(modules):
        grid = [*shape[:-2], *(-(-side // 128) for side in shape[-2:])]
        tensors[f"{module}.weight"] = random_fp8(seed, *shape)
        scales = np.random.default_rng(seed).random(grid, np.float32) / 100
        tensors[f"{module}.weight_scale_inv"] = scales
    return tensors


def recipe(folder, source, *steps):
    return harness.write_recipe(folder / "recipe.json", {"from": source, "steps": list(steps)})


def shown(mnt, source, *steps):
    """The tensors and the config that a mount of these steps shows."""
    with harness.mounted(recipe(mnt.parent, source, *steps), mnt):
        has_config = (mnt / "config.json").exists()
        return harness.read_tensors(mnt), harness.read_config(mnt) if has_config else None


def quantize(scheme, **keys):
    return {"quantize": {"scheme": scheme, **keys}}


def exported(folder, source, *steps):
    harness.graftfs("export", recipe(folder.parent, source, *steps), folder)
    return folder


def refused(folder, source, *steps):
    return harness.refusal("plan", recipe(folder, source, *steps))


def differing(actual, expected):
    """The names that are not in both, or not with the same dtype, shape and bytes."""
    return sorted(name for name in {*actual, *expected} if actual.get(name) != expected.get(name))


def modules_with(tensors, suffix):
    return {name.removesuffix(suffix) for name in tensors if name.endswith(suffix)}


def covers(rules, module):
    return any(
        re.match(rule[3:], module) if rule.startswith("re:") else rule == module for rule in rules
    )


def declared_group(config, module):
    """The config group that compressed-tensors gives a linear layer, or None."""
    settings = config["quantization_config"]
    if covers(settings["ignore"], module):
        return None
    groups = settings["config_groups"].values()
    named = [group for group in groups if covers(group["targets"], module)]
    chosen = named or [group for group in groups if "Linear" in group["targets"]]
    assert len(chosen) <= 1, f"loaders would disagree about {module}"
    return chosen[0] if chosen else None


def assert_config_fits(tensors, config):
    """Each linear layer has a group exactly if it is quantized, and then one of its width."""
    quantized = modules_with(tensors, ".weight_scale")
    for module in quantized:
        group = declared_group(config, module)
        assert group, module
        dtype, shape, _ = tensors.get(f"{module}.weight_packed") or tensors[f"{module}.weight"]
        stored_bits = shape[-1] * (32 if dtype == "I32" else 8) // 128
        assert group["weights"]["num_bits"] == stored_bits, module
        assert (group["weights"]["type"] == "int") == (dtype == "I32"), module
    plain = {m for m in modules_with(tensors, ".weight") if len(tensors[f"{m}.weight"][1]) == 2}
    for module in (plain | {"lm_head"}) - quantized:
        assert declared_group(config, module) is None, module


def awkward_values(dtype):
    """A torch matrix whose every group of 16 columns or more holds one kind of awkward value."""
    import torch

    generator = torch.Generator().manual_seed(3)
    columns = 256

    def normal(rows, scale):
        return torch.randn(rows, columns, generator=generator) * scale

    def pattern(*values):
        return torch.tensor(values).repeat(columns // len(values))[None]

    tiny = torch.finfo(dtype).tiny
    steps = torch.arange(columns)[None] % 16
    rows = [
        pattern(0.0),
        pattern(0.0, -0.0),
        pattern(0.37),
        pattern(-2.5),
        pattern(
            6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5
        ),
        pattern(448, 17, 19, 21, -23, 2**-10, 3 * 2**-10, 0),
        steps - 7.5,
        steps * 0.5,
        normal(4, tiny / 4),
        normal(4, 0.05).abs(),
        -normal(4, 0.05).abs(),
        normal(4, 1e-4),
        normal(4, 30),
    ]
    values = torch.cat(rows)
    return torch.cat([values, normal(128 - len(values), 0.02)]).to(dtype)


def reference_inputs(folder, published, dtype):
    """A folder with awkward values and the first layer of a published model, in `dtype`."""
    import safetensors.torch

    with safetensors.safe_open(published / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if ".layers.0." in name]  # noqa: SIM118
        tensors = {name: file.get_tensor(name).to(dtype) for name in names}
    awkward = awkward_values(dtype)
    tensors["awkward.mixed.weight"] = awkward
    tensors["awkward.zero.weight"] = awkward * 0
    tensors["awkward.tiny.weight"] = awkward[8:12].repeat(32, 1)
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return folder
