"""Small finetunes of one base, and what mergekit and graftfs make of them."""

import contextlib
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import tiny_models
import tokenizers
import torch
import transformers
import yaml
from harness import graftfs
from mergekit.config import MergeConfiguration
from mergekit.io.tasks import LoaderCache
from mergekit.merge import MergeOptions, run_merge
from safetensors.torch import load_file, save_file
from torch_models import tensors_in

WORDS = ["<pad>", "<s>", "</s>", *(f"w{n}" for n in range(3, 96))]
FINETUNES = ("a", "b", "c", "d")


def save_tokenizer(folder, words=WORDS, added=(), template=None, eos="</s>"):
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<pad>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    tokenizer.add_tokens(list(added))
    tokenizer.eos_token, tokenizer.chat_template = eos, template
    tokenizer.save_pretrained(folder)


def finetune(model, folder, seed, **tokenizer):
    """Moves the weights partly as every other finetune does, as real ones are moved."""
    saved = {name: each.data.clone() for name, each in model.named_parameters()}
    common, own = torch.Generator().manual_seed(100), torch.Generator().manual_seed(seed)
    for each in model.parameters():
        noise = [torch.randn(each.shape, generator=generator) for generator in (common, own)]
        each.data += (0.004 * noise[0] + 0.006 * noise[1]).to(each.dtype)
    model.save_pretrained(folder)
    save_tokenizer(folder, **tokenizer)
    for name, each in model.named_parameters():
        each.data = saved[name]


def write_family(root, kind="llama", dtype=torch.float32, **changes):
    """The folders base, a, b, c and d."""
    model = tiny_models.make(kind, root / "base", dtype, **changes)
    save_tokenizer(root / "base")
    for seed, name in enumerate(FINETUNES):
        finetune(model, root / name, seed)
    for shard in root.glob("*/model.safetensors") if kind == "gemma3" else ():
        published = {
            name.replace("vision_tower.", "vision_tower.vision_model."): tensor.clone()
            for name, tensor in load_file(shard).items()
        }
        save_file(published, shard, {"format": "pt"})
    return root


def as_config(config):
    return yaml.safe_load(config) if isinstance(config, str) else config


def with_mergekit(root, config, out, stable=True):
    """torch's default sort leaves the order of equal values to the CPU; `stable` settles it."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(root))
        for name in ("sort", "argsort") if stable else ():
            settled = functools.partial(getattr(torch, name), stable=True)
            stack.enter_context(mock.patch.object(torch, name, settled))
        LoaderCache().loaders.clear()  # It remembers models by their relative names.
        options = MergeOptions(
            quiet=True,
            write_model_card=False,
            random_seed=0,
            lora_merge_cache=stack.enter_context(tempfile.TemporaryDirectory()),
        )
        run_merge(MergeConfiguration.model_validate(as_config(config)), str(out), options)
    return out


def write_config(folder, config, name="merge.yml"):
    (folder / name).write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    return folder / name


def with_graftfs(root, config, out, *flags):
    """As mergekit is run: in the folder of the models, with the config elsewhere."""
    file = write_config(out.parent, config, out.name + ".yml")
    graftfs("export", file, out, "--strict", *flags, cwd=root)
    return out


def weights_of(folder, kind):
    """Those that transformers loads, so that ties and the stacking of experts do not matter."""
    return tiny_models.load(kind, folder).state_dict()


def both(root, config, tmp_path, kind="llama", stable=True):
    ours = with_graftfs(root, config, tmp_path / "ours")
    theirs = with_mergekit(root, config, tmp_path / "theirs", stable)
    assert {each.dtype for each in tensors_in(ours).values()} == {
        each.dtype for each in tensors_in(theirs).values()
    }
    return weights_of(ours, kind), weights_of(theirs, kind)


def assert_close(ours, theirs, steps):
    """Within `steps` roundings of each tensor's largest value, in its dtype."""
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for name, wanted in theirs.items():
        assert ours[name].dtype == wanted.dtype and ours[name].shape == wanted.shape, name
        limit = steps * torch.finfo(wanted.dtype).eps * wanted.float().abs().max()
        assert (ours[name].float() - wanted.float()).abs().max() <= limit, name


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))
