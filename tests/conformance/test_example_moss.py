"""extract-moss-tts.yaml, on a tiny model with the tensor names of MOSS-TTS."""

import io

import numpy as np
import torch
import transformers
from harness import ROOT, mounted, read_config, read_tensors, read_tree
from torch_models import other_files, random_tensors, randomize, raw, write_sharded

RECIPE = ROOT / "examples" / "extract-moss-tts.yaml"
CODEBOOKS = 12
LANGUAGE = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "tie_word_embeddings": False,
}  # fmt: skip
CONFIG = {
    "model_type": "moss_tts_delay",
    "n_vq": CODEBOOKS,
    "transformers_version": "4.57.3",
    "language_config": LANGUAGE | {"_name_or_path": "Qwen/Qwen3-8B", "model_type": "other"},
}


def write_moss(folder):
    """Returns the backbone as transformers holds it, and all the tensors."""
    torch.manual_seed(0)
    backbone = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**LANGUAGE)).eval()
    randomize(backbone.parameters(), seed=0)
    backbone.to(torch.bfloat16)
    tensors = {f"language_model.{name}": each for name, each in backbone.model.state_dict().items()}
    tensors["lm_heads.0.weight"] = backbone.lm_head.weight.data
    audio = [f"emb_ext.{n}.weight" for n in range(CODEBOOKS)]
    audio += [f"lm_heads.{n + 1}.weight" for n in range(CODEBOOKS)]
    tensors |= random_tensors(dict.fromkeys(audio, (17, 32)), seed=1)
    write_sharded(folder, tensors, CONFIG)
    for name in ["vocab.json", "merges.txt", "modeling_moss_tts.py", "chat_template.jinja"]:
        (folder / name).write_text(name)
    return backbone, tensors


def saved_as_f16(tensor):
    file = io.BytesIO()
    np.save(file, tensor.to(torch.float16).numpy())
    return file.getvalue()


def test_backbone_arrays_and_metadata(tmp_path, mnt, monkeypatch):
    model = tmp_path / "moss"
    backbone, tensors = write_moss(model)
    monkeypatch.setenv("MODEL", str(model))
    monkeypatch.setenv("OUT", str(mnt))
    embeddings = {"embed_tokens.npy": "language_model.embed_tokens.weight"}
    heads = {"lm_head_text.npy": "lm_heads.0.weight"}
    for n in range(CODEBOOKS):
        embeddings[f"emb_ext_{n:02}.npy"] = f"emb_ext.{n}.weight"
        heads[f"lm_head_audio_{n:02}.npy"] = f"lm_heads.{n + 1}.weight"

    with mounted(RECIPE, mnt, "--strict"):
        view = mnt / "qwen3_backbone"
        assert read_tensors(view) == raw(backbone.state_dict())
        assert other_files(view) == {"config.json", "vocab.json", "merges.txt"}
        assert read_config(view) == LANGUAGE | {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "torch_dtype": "bfloat16",
            "transformers_version": "4.57.3",
        }
        loaded = transformers.AutoModelForCausalLM.from_pretrained(view)
        assert raw(loaded.state_dict()) == raw(backbone.state_dict())

        for folder, files in {"embeddings": embeddings, "lm_heads": heads}.items():
            expected = {file: saved_as_f16(tensors[name]) for file, name in files.items()}
            assert read_tree(mnt / folder) == expected

        assert read_config(mnt, "extraction_meta.json") == {
            "source_model": str(model),
            "n_vq": CODEBOOKS,
            "hidden_size": 32,
            "vocab_size": 50,
            "audio_vocab_size": 1024,
            "backbone_dir": str(view),
            "embedding_dir": str(mnt / "embeddings"),
            "lm_head_dir": str(mnt / "lm_heads"),
            "moss_config": CONFIG,
        }
