"""deploy-dsv4-adapter.yaml, on a tiny model with the native tensor names of DeepSeek V4."""

import json

import pytest
import torch
from harness import ROOT, mounted, read_config, read_tensors, refusal, write_shard
from torch_models import (
    assert_same_merge,
    flip_last_bit,
    other_files,
    pins_of,
    random_tensors,
    raw,
    tensors_in,
    write_sharded,
)

RECIPE = ROOT / "examples" / "deploy-dsv4-adapter.yaml"
LAYERS, EXPERTS, HIDDEN, INNER, RANK = 2, 3, 160, 64, 8
CONFIG = {
    "model_type": "deepseek_v4", "num_hidden_layers": LAYERS, "n_routed_experts": EXPERTS,
    "hidden_size": HIDDEN, "moe_intermediate_size": INNER, "num_nextn_predict_layers": 1,
    "use_cache": False,
}  # fmt: skip
QUANTIZATION = {
    "quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}  # fmt: skip
# For each module of a layer: its shape, whether it is FP8, and its name in an adapter.
MODULES = {
    "attn.wq_a": ((96, HIDDEN), True, "self_attn.q_a_proj"),
    "attn.wq_b": ((256, 96), True, "self_attn.q_b_proj"),
    "attn.wkv": ((64, HIDDEN), True, "self_attn.kv_proj"),
    "attn.wo_a": ((64, 128), True, None),
    "attn.wo_b": ((HIDDEN, 64), True, "self_attn.o_b_proj"),
    "attn.compressor.wkv": ((64, HIDDEN), False, "self_attn.compressor.kv_proj"),
    "attn.compressor.wgate": ((64, HIDDEN), False, "self_attn.compressor.gate_proj"),
    "attn.indexer.wq_b": ((64, 96), True, None),
    "attn.indexer.compressor.wkv": ((64, HIDDEN), False, None),
    "attn_norm": ((HIDDEN,), False, None),
    "ffn.gate": ((EXPERTS, HIDDEN), False, None),
    "ffn.shared_experts.w1": ((INNER, HIDDEN), True, "mlp.shared_experts.gate_proj"),
    "ffn.shared_experts.w2": ((HIDDEN, INNER), True, "mlp.shared_experts.down_proj"),
    "ffn.shared_experts.w3": ((INNER, HIDDEN), True, "mlp.shared_experts.up_proj"),
}
PROJECTIONS = {
    "gate": ("w1", INNER, HIDDEN),
    "down": ("w2", HIDDEN, INNER),
    "up": ("w3", INNER, HIDDEN),
}
STANDARD, FUSED = "adapter_model.safetensors", "fused_expert_lora.safetensors"


def powers_of_two(*shape):
    return torch.randint(118, 124, shape, dtype=torch.uint8).view(torch.float8_e8m0fnu)


class Job:
    """The inputs, which a test may change before it writes them, and the expected tensors."""

    def __init__(self):
        torch.manual_seed(0)
        tables = {"embed.weight": (40, HIDDEN), "head.weight": (40, HIDDEN), "norm.weight": HIDDEN}
        self.decoded = random_tensors(tables, seed=0) | {"hc_head_scale": torch.randn(1)}
        self.native = self.decoded | random_tensors({"mtp.0.norm.weight": HIDDEN}, seed=1)
        self.standard, self.deltas, self.fused, self.per_expert = {}, {}, {}, {}
        for layer in range(LAYERS):
            self.add_non_experts(layer)
            self.add_experts(layer)
        self.config = {"r": RANK, "lora_alpha": 16, "target_modules": ["q_a_proj"], "bias": "none"}
        self.manifest = {
            "status": "ready",
            "expert_weight_format": "mxfp4",
            "lora": {"rank": RANK, "alpha": 16.0},
        }
        self.artifacts = ["adapter_config.json", STANDARD, FUSED]

    def add_non_experts(self, layer):
        unchanged = {
            f"layers.{layer}.hc_attn_scale": torch.randn(3),
            f"layers.{layer}.ffn.gate.tid2eid": torch.randint(EXPERTS, (40, 2)),
        }
        self.native |= unchanged
        self.decoded |= unchanged
        for module, (shape, is_fp8, adapted) in MODULES.items():
            path = f"layers.{layer}.{module}"
            weight = torch.randn(shape).to(torch.float8_e4m3fn if is_fp8 else torch.bfloat16)
            self.native[path + ".weight"] = weight
            if is_fp8:
                scale = powers_of_two(*(-(-side // 128) for side in shape))
                self.native[path + ".scale"] = scale
                spread = torch.kron(scale.float(), torch.ones(128, 128))[: shape[0], : shape[1]]
                weight = (weight.float() * spread).bfloat16()
            self.decoded[path + ".weight"] = weight
            if adapted:
                a, b = torch.randn(RANK, shape[1]) / 20, torch.randn(shape[0], RANK) / 20
                key = f"base_model.model.model.layers.{layer}.{adapted}"
                self.standard |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
                self.deltas[path + ".weight"] = 2 * (b @ a)

    def add_experts(self, layer):
        for projection, (native, rows, columns) in PROJECTIONS.items():
            factors = {
                "a": torch.randn(EXPERTS, RANK, columns).bfloat16(),
                "b": torch.randn(EXPERTS, rows, RANK).bfloat16(),
            }
            for side, stacked in factors.items():
                self.fused[f"layers.{layer}.experts.{projection}_lora_{side}"] = stacked
                for expert, tensor in enumerate(stacked):
                    module = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj"
                    self.per_expert[f"{module}.lora_{side.upper()}.weight"] = tensor
            for expert in range(EXPERTS):
                path = f"layers.{layer}.ffn.experts.{expert}.{native}"
                codes = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
                self.native[path + ".weight"] = codes
                self.native[path + ".scale"] = powers_of_two(rows, columns // 32)

    def write(self, folder, monkeypatch):
        base, adapter, pins = folder / "base", folder / "adapter", folder / "pins.json"
        write_sharded(base, self.native, CONFIG | {"quantization_config": QUANTIZATION})
        for name in ["tokenizer.json", "README.md"]:
            (base / name).write_text("{}")
        pins.write_text(json.dumps(pins_of(base.glob("*.safetensors"))))
        adapter.mkdir()
        write_shard(adapter / STANDARD, raw(self.standard))
        write_shard(adapter / FUSED, raw(self.fused))
        (adapter / "adapter_config.json").write_text(json.dumps(self.config))
        self.manifest["artifacts"] = pins_of(adapter / name for name in self.artifacts)
        (adapter / "kt_adapter_manifest.json").write_text(json.dumps(self.manifest))
        for name, path in {"BASE": base, "ADAPTER": adapter, "PINS": pins}.items():
            monkeypatch.setenv(name, str(path))
        return base, adapter


def test_components_and_control(tmp_path, mnt, monkeypatch):
    job = Job()
    base, adapter = job.write(tmp_path, monkeypatch)
    merged = job.decoded | {
        name: (job.decoded[name].float() + delta).bfloat16() for name, delta in job.deltas.items()
    }
    edits = {"torch_dtype": "bfloat16", "num_nextn_predict_layers": 0, "use_cache": True}
    control = {
        name: torch.zeros_like(tensor) if ".lora_B." in name else tensor
        for name, tensor in job.per_expert.items()
    }

    with mounted(RECIPE, mnt, "--strict"):
        for component in ["all", "nonexperts", "experts", "base"]:
            model = mnt / component / "model"
            if component in ["all", "nonexperts"]:
                assert_same_merge(tensors_in(model), merged)
            else:
                assert read_tensors(model) == raw(job.decoded)
            assert read_config(model) == CONFIG | edits
            assert other_files(model) == {"config.json", "tokenizer.json"}
            index = read_config(model, "model.safetensors.index.json")
            assert index["weight_map"].keys() == merged.keys()

            record = read_config(mnt / component, "deployment_manifest.json")
            has_experts = (mnt / component / "experts").exists()
            assert (
                record["expert_effect_enabled"] == has_experts == (component in ["all", "experts"])
            )
            assert record["component"] == component
            assert (record["source"], record["adapter"]) == (str(base), str(adapter))
            assert record["adapter_artifacts"] == job.manifest["artifacts"]

        experts = {"all/experts": job.per_expert, "experts/experts": job.per_expert}
        for view, tensors in (experts | {"zero-b": control}).items():
            assert {path.name for path in (mnt / view).iterdir()} == {
                STANDARD,
                "adapter_config.json",
            }
            assert read_tensors(mnt / view) == raw(tensors)
            assert read_config(mnt / view, "adapter_config.json") == job.config | {
                "target_modules": ["gate_proj", "up_proj", "down_proj"],
                "base_model_name_or_path": str(base),
                "peft_type": "LORA",
                "task_type": "CAUSAL_LM",
            }


def move_layer(tensors):
    for name in [name for name in tensors if name.startswith("layers.1.")]:
        tensors[name.replace("layers.1.", "layers.2.")] = tensors.pop(name)


Q_A = "base_model.model.model.layers.0.self_attn.q_a_proj"
UP_A = "layers.1.experts.up_lora_a"
FAULTS = {
    "status": lambda job: job.manifest.update(status="training"),
    "expert_weight_format": lambda job: job.manifest.update(expert_weight_format="int8"),
    "#/lora": lambda job: job.manifest.update(lora={"rank": 8, "alpha": 32}),
    "#/r": lambda job: job.config.update(r=4),
    "lora_alpha": lambda job: job.config.update(lora_alpha=8),
    "lora_dropout": lambda job: job.config.update(lora_dropout=0.1),
    "use_rslora": lambda job: job.config.update(use_rslora=True),
    "alpha_pattern": lambda job: job.config.update(alpha_pattern={"kv_proj": 4}),
    FUSED: lambda job: job.artifacts.remove(FUSED),
    "adapter_config.json": lambda job: job.artifacts.remove("adapter_config.json"),
    "no lora_B": lambda job: job.standard.pop(f"{Q_A}.lora_B.weight"),
    f"{Q_A}.weight": lambda job: job.standard.update({f"{Q_A}.weight": torch.ones(96, HIDDEN)}),
    "[96, 7]": lambda job: job.standard.update({f"{Q_A}.lora_A.weight": torch.ones(RANK, 7)}),
    "up_lora_a": lambda job: job.fused.pop(UP_A),
    "[2, 8, 160]": lambda job: job.fused.update({UP_A: job.fused[UP_A][:2]}),
    "bias": lambda job: job.fused.update({"layers.0.experts.bias": torch.ones(1)}),
    "layers.2.": lambda job: move_layer(job.fused),
}


@pytest.mark.parametrize("word", FAULTS)
def test_a_faulty_adapter_is_refused(tmp_path, mnt, monkeypatch, word):
    job = Job()
    FAULTS[word](job)
    job.write(tmp_path, monkeypatch)
    assert word in refusal("mount", RECIPE, mnt)


@pytest.mark.parametrize(
    "file",
    [
        "base/model-00002-of-00003.safetensors",
        f"adapter/{STANDARD}",
        f"adapter/{FUSED}",
        "adapter/adapter_config.json",
    ],
)
def test_a_changed_file_leaves_no_export(tmp_path, monkeypatch, file):
    Job().write(tmp_path, monkeypatch)
    flip_last_bit(tmp_path / file)
    message = refusal("export", RECIPE, tmp_path / "out")
    assert file in message and "SHA-256" in message
    assert not (tmp_path / "out").exists()
