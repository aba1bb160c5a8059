"""Without graftfs, a loader must fail on a thin folder, and never answer from random weights."""

import mlx_lm.utils
import pytest
import safetensors
import tiny_models
import torch
import transformers
from harness import graftfs


@pytest.mark.parametrize("steps", [(), ("--quantize", "fp8")])
def test_loaders_fail_whatever_lay_beside_the_weights(tmp_path, steps):
    base, thin = tmp_path / "base", tmp_path / "thin"
    model = tiny_models.make("llama", base)
    torch.save(model.state_dict(), base / "pytorch_model.bin")
    for name in ("training_args.bin", "speakers.pt"):
        torch.save({}, base / name)
    graftfs("export", base, *steps, thin, "--thin")
    with pytest.raises(OSError, match=r"No such file|no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(thin)
    with pytest.raises(FileNotFoundError, match="No safetensors"):
        mlx_lm.utils.load_model(thin)
    # vLLM and SGLang would fall back on speakers.pt, if they found no safetensors file.
    [decoy] = thin.glob("*.safetensors")
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(decoy, "pt")
