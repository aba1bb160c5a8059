"""`from_pretrained` of a view, without its weight files.

transformers takes tensors in place of files only if it is given no folder, and then it finds no
remote code, generation config or adapter. So it gets a thin folder with an empty weight file, and
its reader of such files answers for that one from the view. Any other reader fails on it.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ._command import Error, Target
from ._flags import likely_meant, split_keywords
from ._frameworks import shown_shape, torch_dtype
from ._thin_folder import ThinFolder
from ._view import View

# Weights that are offloaded to disk are read again from a safetensors file, but not from this one.
_STAND_IN = "pytorch_model.bin"
_INDEX = "model.safetensors.index.json"
# These choose weights, which the target has done. transformers would ignore some of them.
_REFUSED = {
    "revision": "write it in the target, as in hf://ORG/MODEL@REVISION",
    "subfolder": "make that folder the target",
    "variant": "make that file the target",
    "gguf_file": "transformers reads GGUF only from files, so use graftfs.mount",
    "state_dict": "the view gives the tensors",
}

# What `load_state_dict` gives for each stand-in, by the device that it is asked for.
_readers: dict[str, Callable[[Any], dict[str, Any]]] = {}


def load(model_class: Any, target: Target | View, /, *args: Any, **keywords: Any) -> Any:
    """What `model_class.from_pretrained` gives for an export of the target, which is not written.

    The target may be an open view. The keywords of `graftfs.open` go to it, and all others to
    `from_pretrained`.
    """
    ours, theirs = split_keywords(keywords)
    for keyword, advice in _REFUSED.items():
        if theirs.get(keyword):
            raise Error(f"graftfs.load does not take {keyword}: {advice}")
    # Some classes ignore a keyword that they do not know.
    for keyword in theirs:
        if meant := likely_meant(keyword):
            raise Error(f"unknown keyword {keyword!r}; did you mean {meant[0]!r}?")
    theirs.pop("use_safetensors", None)
    offline = {"offline": bool(theirs.get("local_files_only"))}
    with contextlib.ExitStack() as stack:
        if not isinstance(target, View):
            view = stack.enter_context(View(target, "pt", offline | ours))
        elif ours:
            raise Error(f"the view is open already, so give {', '.join(ours)} to graftfs.open")
        elif target._framework != "pt":
            raise Error("graftfs.load needs a view of torch's tensors")
        else:
            view = target
        for edited in (path for lent in view._folders.values() for path in lent.edited_files()):
            raise Error(f"{edited} has been edited; make that change in the recipe")
        folder = ThinFolder(view._handle(), view._name)
        stack.callback(folder.remove)
        stack.enter_context(_with_weights(view, folder.path))
        try:
            loaded = model_class.from_pretrained(str(folder.path), *args, **theirs)
        finally:
            # transformers may have reported a changed source as an error of its own.
            view._handle().check()
    # A name that leads to other weights would be worse than none, as in an adapter's config.
    is_named = not ours and not isinstance(target, (View, Mapping))
    name = os.fsdecode(target) if is_named else ""  # type: ignore[arg-type]
    _rename(loaded[0] if isinstance(loaded, tuple) else loaded, str(folder.path), name)
    return loaded


def _weight_files(folder: Path) -> list[str]:
    return [file["path"] for file in json.loads((folder / "graftfs.json").read_bytes())["weights"]]


def _check_config(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    quantization = config.get("quantization_config")
    if isinstance(quantization, dict) and quantization.get("quant_method") == "torchao":
        raise Error("torchao needs the metadata of the weight files, so use graftfs.mount")
    # This key would lead transformers past the stand-in.
    if named := config.pop("transformers_weights", None):
        if _weight_files(folder) != [named] and named != _INDEX:
            raise Error(
                f"the config's transformers_weights names {named}, which the view does not have;"
                " make that file the source, and remove the key with a `config` step"
            )
        (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def _with_weights(view: View, folder: Path) -> Iterator[None]:
    if (folder / "config.json").exists():
        _check_config(folder)
    elif (folder / "adapter_config.json").exists():
        from safetensors.torch import save_file

        # peft has readers of its own, and an adapter is small.
        save_file(dict(view.items()), folder / "adapter_model.safetensors")
    elif any(path.endswith(".gguf") for path in _weight_files(folder)):
        raise Error(_REFUSED["gguf_file"])
    _patch_reader()
    first_file = view.keys()
    if (folder / _INDEX).exists():
        files = json.loads((folder / _INDEX).read_bytes())["weight_map"]
        first = min(files.values())
        first_file = sorted(name for name in files if files[name] == first)
        (folder / _INDEX).unlink()
    (folder / _STAND_IN).touch(exist_ok=False)
    _readers[str(folder / _STAND_IN)] = functools.partial(_state_dict, view, first_file)
    try:
        yield
    finally:
        del _readers[str(folder / _STAND_IN)]


def _patch_reader() -> None:
    """It stays, since another thread may be loading. For any other file it changes nothing."""
    from transformers import modeling_utils

    original = modeling_utils.load_state_dict
    if getattr(original, "reads_views", False):
        return

    @functools.wraps(original)
    def load_state_dict(checkpoint_file: Any, *args: Any, **keywords: Any) -> Any:
        if read := _readers.get(os.fspath(checkpoint_file)):
            return read(keywords.get("map_location"))
        return original(checkpoint_file, *args, **keywords)

    load_state_dict.reads_views = True  # type: ignore[attr-defined]
    modeling_utils.load_state_dict = load_state_dict


def _state_dict(view: View, first_file: list[str], device: Any) -> dict[str, Any]:
    import torch

    if device is None:
        # These are read one by one, as each is cast and moved to its device.
        return {name: view.get_slice(name) for name in view.keys()}  # noqa: SIM118
    if str(device) != "meta":
        return {name: tensor.to(device) for name, tensor in view.items()}
    # Where the config has no dtype, transformers takes that of the first of these.
    return {
        tensor.name: torch.empty(shown_shape(tensor), dtype=torch_dtype(tensor), device="meta")
        for tensor in map(view._find, first_file)
    }


def _rename(loaded: Any, folder: str, name: str) -> None:
    """Leaves no mention of the temporary folder."""
    parts = list(loaded.modules()) if hasattr(loaded, "modules") else [loaded]
    for part in parts + [part.config for part in parts if hasattr(part, "config")]:
        if getattr(part, "name_or_path", None) == folder:
            part.name_or_path = name
