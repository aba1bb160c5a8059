"""What is compared with what, and the ratio that each comparison should reach."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import models
import peers
from readers import READERS, Reader, by_mmap, shards_of
from rig import Rig, Run, timed

Side = Callable[[], Run]
Target = Sequence[object]


@dataclass(frozen=True)
class Measure:
    """Its ratio is the peer's time over ours, so more is better."""

    name: str
    against: str
    goal: float | None
    ours: Side
    peer: Side


class Measures:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.model = rig.made("model", models.write_llama)
        self.donor = rig.made("donor", models.write_donor)
        self.grafted = [self.model, "--graft", f"mtp.*={self.donor}"]
        # transformers takes either name, and no shard survives whole.
        self.renamed = [self.model, "--rename", "model.*=*"]

    def quantized(self, scheme: str) -> Target:
        return [self.model, "--quantize", scheme]

    def view(
        self,
        target: Target,
        warm: Sequence[Path] = (),
        cached: bool = False,
        read: Reader = by_mmap,
        unprivileged: bool = False,
    ) -> Side:
        def run() -> Run:
            self.rig.reset(warm, target if cached else ())
            return self.rig.load_view(target, read, unprivileged)

        return run

    def files(self, name: str, target: Target, warm: bool = False, read: Reader = by_mmap) -> Side:
        def run() -> Run:
            folder = self.rig.made(name, lambda out: self.rig.graftfs("export", *target, out))
            self.rig.reset([folder] if warm else [])
            return timed(lambda: read(folder))

        return run

    def work(self, work: Callable[[], object], warm: Sequence[Path]) -> Side:
        def run() -> Run:
            self.rig.reset(warm)
            return timed(work)

        return run

    def script(self, convert: Callable[[Path, Path], None]) -> Side:
        def convert_and_load() -> None:
            convert(self.model, self.rig.out)
            by_mmap(self.rig.out)

        return self.work(convert_and_load, [self.model])

    def loads(self) -> Iterator[Measure]:
        model, grafted, renamed, q4 = (
            self.model,
            self.grafted,
            self.renamed,
            self.quantized("mlx-q4"),
        )
        plain, cold_files = "the plain files", self.files("model", [])
        ours, peer = self.view(grafted, [model, self.donor]), self.files("grafted", grafted, True)
        yield Measure("grafted view, warm", plain, 0.9, ours, peer)
        ours, peer = self.view(grafted), self.files("grafted", grafted)
        yield Measure("grafted view, cold", plain, 0.9, ours, peer)
        ours, peer = self.view(q4, cached=True), self.files("mlx-q4", q4)
        yield Measure("cached mlx-q4 view, cold", "its export", 0.9, ours, peer)
        yield Measure("renamed view, cold", plain, 0.85, self.view(renamed), cold_files)
        ours, peer = self.view(renamed, [model]), self.files("model", [], warm=True)
        yield Measure("renamed view, warm", plain, 0.5, ours, peer)
        ours = self.view(renamed, unprivileged=True)
        yield Measure("renamed view, unprivileged, cold", plain, 0.6, ours, cold_files)
        ours = self.view(self.quantized("nvfp4"))
        yield Measure("first load of nvfp4, cold", "the BF16 original", 0.8, ours, cold_files)

    def conversions(self) -> Iterator[Measure]:
        model = self.model
        ours = self.view(self.quantized("mlx-q4"), [model])
        peer = self.script(peers.convert_with_mlx)
        yield Measure("first load of mlx-q4, warm", "mlx: convert, save, load", 8, ours, peer)
        for scheme, preset in {"fp8": "FP8_DYNAMIC", "w4a16": "W4A16", "nvfp4": "NVFP4A16"}.items():
            ours = self.view(self.quantized(scheme), [model])
            peer = self.script(partial(peers.compress, preset=preset))
            yield Measure(f"first load of {scheme}, warm", "llm-compressor, load", 10, ours, peer)
        adapter = self.rig.made("adapter", models.write_adapter)
        ours = self.view([model, "--lora", adapter], [model])
        peer = self.script(partial(peers.merge_with_peft, adapter=adapter))
        yield Measure("first load of a LoRA view, warm", "PEFT: merge, save, load", 4, ours, peer)

    def exports(self) -> Iterator[Measure]:
        model, other = self.model, self.rig.made("other", partial(models.write_llama, seed=1))
        spans = [[0, 16], [8, models.LAYERS]]
        slices = [{"sources": [{"model": str(model), "layer_range": span}]} for span in spans]
        halves = [{"model": str(each), "parameters": {"weight": 0.5}} for each in (model, other)]
        for name, step, config in [
            (
                "repeated layers",
                f"layers: 0-15,8-{models.LAYERS - 1}",
                {"merge_method": "passthrough", "slices": slices},
            ),
            (
                "a blend",
                f"blend: {{with: {{{other}: 0.5}}}}",
                {"merge_method": "linear", "models": halves},
            ),
        ]:
            export = partial(self.rig.graftfs, "export", model, self.rig.out, "--step", step)
            merge = partial(peers.merge_with_mergekit, self.rig.out, config)
            ours, peer = (self.work(work, [model, other]) for work in (export, merge))
            yield Measure(f"export of {name}, warm", "mergekit", 2, ours, peer)

    def scaling(self) -> Iterator[Measure]:
        rig = self.rig
        giant = rig.made("giant", models.write_giant)

        def mount_giant() -> Run:
            rig.reset()
            peers.parse_with_python(giant)
            return rig.load_view([giant, "--quantize", "fp8"], lambda _: None)

        def parse_giant() -> Run:
            return timed(lambda: peers.parse_with_python(giant))

        name = "mount of 200,000 tensors with fp8"
        yield Measure(name, "`json.loads` of its headers", 1 / 3, mount_giant, parse_giant)

        def warm_in_memory(threads: int) -> Run:
            rig.reset([self.model])
            # In memory, so that the disk's rate is not what is measured.
            with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
                flags = ["--threads", threads, "--cache", cache]
                return timed(lambda: rig.graftfs("warm", *self.quantized("mlx-q4"), *flags))

        ours, peer = partial(warm_in_memory, 2), partial(warm_in_memory, 1)
        yield Measure("`warm` of mlx-q4, two threads", "one thread", 1.7, ours, peer)

        def large_per_small_size() -> Run:
            large = rig.made("large", partial(models.write_llama, layers=224))
            run = self.view([large, "--quantize", "mlx-q4"])()
            small_size, large_size = (
                sum(map(os.path.getsize, shards_of(m))) for m in (self.model, large)
            )
            return Run(run.seconds * small_size / large_size, run.peak_bytes)

        name, peer_view = "20 GB to mlx-q4, cold, per 2.2 GB", self.view(self.quantized("mlx-q4"))
        yield Measure(name, "2.2 GB", 1 / 1.2, large_per_small_size, peer_view)

    def with_real_readers(self) -> Iterator[Measure]:
        for reader, read in READERS.items():
            scheme = "fp8" if "from_pretrained" in reader else "mlx-q4"
            quantized, original = self.quantized(scheme), self.files("model", [], read=read)
            for name, against, ours, peer in [
                (
                    "grafted",
                    "the plain files",
                    self.view(self.grafted, read=read),
                    self.files("grafted", self.grafted, read=read),
                ),
                ("renamed", "the plain files", self.view(self.renamed, read=read), original),
                (f"first {scheme}", "the BF16 original", self.view(quantized, read=read), original),
                (
                    f"cached {scheme}",
                    "its export",
                    self.view(quantized, cached=True, read=read),
                    self.files(scheme, quantized, read=read),
                ),
            ]:
                yield Measure(f"{reader}, {name}, cold", against, None, ours, peer)

    def all(self) -> Iterator[Measure]:
        for group in (self.loads, self.conversions, self.exports, self.scaling):
            yield from group()
        yield from self.with_real_readers()
