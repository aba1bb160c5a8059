"""vLLM's `--load-format graftfs`, which reads a thin folder's weights in each worker."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from vllm.distributed import get_tp_group, get_world_group, model_parallel_is_initialized
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.transformers_utils import config as vllm_configs

from ._flags import split_keywords
from ._view import open

# vLLM shows the notes of its own loggers only.
_LOG = logging.getLogger("vllm.graftfs")


def _is_thin(folder: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(folder, "graftfs.json"))


@register_model_loader("graftfs")
class GraftfsLoader(DefaultModelLoader):
    """Whatever is not a thin folder, such as a draft model from the Hub, loads as usual."""

    counter_before_loading_weights: float
    enable_weights_track: bool | None

    def __init__(self, load_config: Any) -> None:
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        self._options, usual.model_loader_extra_config = split_keywords(
            load_config.model_loader_extra_config
        )
        super().__init__(usual)
        # Otherwise a quantized model would keep random values for weights that are missing.
        if self.enable_weights_track is None:
            self.enable_weights_track = True
        self._in_use = contextlib.ExitStack()
        self._all_ranks_load = False

    def download_model(self, model_config: Any) -> None:
        if _is_thin(model_config.model):
            open(model_config.model, **self._options).close()
        else:
            super().download_model(model_config)

    def load_model(self, vllm_config: Any, *args: Any, **keywords: Any) -> Any:
        # Only the last pipeline stage loads a draft model, and elastic ranks come one by one.
        is_elastic = getattr(vllm_config.parallel_config, "enable_elastic_ep", False)
        self._all_ranks_load = vllm_config.speculative_config is None and not is_elastic
        return super().load_model(vllm_config, *args, **keywords)

    def load_weights(self, model: Any, model_config: Any) -> None:
        # The model may stop early, or use a tensor after the last one has come. So the ranks are
        # let go and the sources are checked here.
        with self._in_use:
            super().load_weights(model, model_config)

    def _group(self) -> Any:
        if not model_parallel_is_initialized():
            return None
        ranks = get_world_group() if self._all_ranks_load else get_tp_group()
        if ranks.world_size == 1:
            return None
        is_nccl = "nccl" in str(dist.get_backend(ranks.device_group))
        return ranks.device_group if is_nccl else ranks.cpu_group

    def _get_weights_iterator(self, source: Any) -> Iterator[tuple[str, Any]]:
        folder = os.path.join(source.model_or_path, getattr(source, "subfolder", None) or "")
        # Patterns name files beside the weights, such as a pooler's, which a thin folder has.
        if source.allow_patterns_overrides or not _is_thin(folder):
            yield from super()._get_weights_iterator(source)
            return
        self.counter_before_loading_weights = (
            self.counter_before_loading_weights or time.perf_counter()
        )
        view = self._in_use.enter_context(open(folder, **self._options))
        is_unused = getattr(source, "is_unused_weight", None) or (lambda name: False)
        names = [name for name in view.keys() if not is_unused(name)]  # noqa: SIM118
        items = view.items(names, group=self._group())
        self._in_use.callback(items.close)
        for name, tensor in items:
            yield source.prefix + name, tensor
        _LOG.info("graftfs computed %d bytes on this rank", view.computed_bytes)


def _headers_in(folder: Any) -> dict[str, Any]:
    """vLLM asks these if a head is tied, which layers AWQ left plain, and what the dtype is."""
    if not _is_thin(folder):
        return dict(_headers_in_files(folder))
    with open(folder) as view:
        slices = {name: view.get_slice(name) for name in view.keys()}  # noqa: SIM118
    return {name: {"dtype": at.get_dtype(), "shape": at.get_shape()} for name, at in slices.items()}


_headers_in_files: Any = getattr(vllm_configs, "_read_safetensors_metadata_in_dir", None)
if _headers_in_files:
    vllm_configs._read_safetensors_metadata_in_dir = _headers_in
