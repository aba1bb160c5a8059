"""What is compared with what, and the ratio that each comparison should reach."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import llama_tools
import models
import peers
import recovery
from readers import NAME_ORDER, POPULATE, READERS, THREADS, Reader, by_safe_open, shards_of
from rig import Rig, Run, timed

Side = Callable[[], Run]
Target = Sequence[object]
PLAIN = "the plain files"


@dataclass(frozen=True)
class Measure:
    """Its ratio is the peer's time over ours, so more is better."""

    name: str
    against: str
    goal: float | None
    ours: Side
    peer: Side
    most_mib: int | None = None  # For the daemon's peak.
    most_page_cache: float | None = None  # More than before, as a share of the model.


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
        read: Reader = by_safe_open,
        unprivileged: bool = False,
    ) -> Side:
        def run() -> Run:
            self.rig.reset(warm, target if cached else ())
            return self.rig.load_view(target, read, unprivileged)

        return run

    def files(
        self, name: str, target: Target, warm: bool = False, read: Reader = by_safe_open
    ) -> Side:
        def run() -> Run:
            folder = self.exported(name, target)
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
            by_safe_open(self.rig.out)

        return self.work(convert_and_load, [self.model])

    def recipe(self, name: str, source: Path, steps: Sequence[object]) -> Path:
        """With a view for each step, named by its number."""
        views = {str(n): {"from": str(source), "steps": [step]} for n, step in enumerate(steps)}
        path = self.rig.folder / f"{name}.json"
        path.write_text(json.dumps({"views": views}))
        return path

    def command(
        self,
        reader: str,
        model: Path,
        target: Target = (),
        views: Sequence[str] = (".",),
        unprivileged: bool = False,
        cold: bool = False,
    ) -> Side:
        def run() -> Run:
            self.rig.reset([] if cold else [model, self.donor], spare=False)
            return self.rig.load_in_command(reader, model, target, views, unprivileged)

        return run

    def exported(self, name: str, target: Target) -> Path:
        return self.rig.made(name, lambda out: self.rig.graftfs("export", *target, out))

    def runs(self) -> Iterator[Measure]:
        """With the preload library, and warm unless they say otherwise."""
        model, shorter = self.model, [self.model, "--step", "layers: {drop: 11}"]
        for reader, goal in {NAME_ORDER: 0.9, THREADS: 0.8}.items():
            for view, target, files in [
                ("renamed", self.renamed, model),
                ("without a middle layer", shorter, self.exported("shorter", shorter)),
            ]:
                for user, unprivileged in {"": False, ", unprivileged": True}.items():
                    ours = self.command(reader, model, target, unprivileged=unprivileged)
                    name, peer = f"`run`, {view}{user}, {reader}", self.command(reader, files)
                    yield Measure(name, PLAIN, goal, ours, peer, most_page_cache=0.05)
            ours, peer = (self.command(reader, model, t, cold=True) for t in (self.renamed, ()))
            yield Measure(f"`run`, cold, renamed, {reader}", PLAIN, 0.8, ours, peer)
        ours = self.command(NAME_ORDER, model, self.grafted)
        peer = self.command(NAME_ORDER, self.exported("grafted", self.grafted))
        yield Measure("`run`, grafted", PLAIN, 0.92, ours, peer, most_page_cache=0.05)

        steps: list[object] = [{"rename": {"model.*": f"v{n}.*"}} for n in range(10)]
        steps += [{"layers": {"drop": n}} for n in range(6, 16)]
        views = [str(n) for n in range(len(steps))]
        ours = self.command(NAME_ORDER, model, [self.recipe("twenty", model, steps)], views)
        peer = self.command(NAME_ORDER, model, views=views)
        name = "`run`, 20 such views in turn"
        yield Measure(name, "the plain files 20 times", 0.9, ours, peer, most_page_cache=0.5)

    def loads(self) -> Iterator[Measure]:
        """From a bare mount."""
        model, grafted, q4 = self.model, self.grafted, self.quantized("mlx-q4")
        original, warm_original = self.files("model", []), self.files("model", [], warm=True)
        ours, peer = self.view(grafted, [model, self.donor]), self.files("grafted", grafted, True)
        yield Measure("grafted view, warm", PLAIN, 0.92, ours, peer)
        ours, peer = self.view(grafted), self.files("grafted", grafted)
        yield Measure("grafted view, cold", PLAIN, 0.9, ours, peer)
        ours, peer = self.view(q4, cached=True), self.files("mlx-q4", q4)
        yield Measure("cached mlx-q4 view, cold", "its export", 0.9, ours, peer)
        ours = self.view(self.renamed, [model])
        yield Measure("renamed view, warm", PLAIN, None, ours, warm_original)
        ours = self.view(self.renamed, unprivileged=True)
        yield Measure("renamed view, unprivileged, cold", PLAIN, 0.6, ours, original)
        for reader, read in READERS.items():
            ours, peer = self.view(self.renamed, read=read), self.files("model", [], read=read)
            yield Measure(f"renamed view, cold, {reader}", PLAIN, 0.8, ours, peer)
        ours = self.view(self.quantized("nvfp4"))
        yield Measure("first load of nvfp4, cold", "the BF16 original", 0.8, ours, original)
        read = READERS["`from_pretrained`"]
        ours, peer = self.view(self.quantized("fp8"), read=read), self.files("model", [], read=read)
        name = "first load of fp8, cold, `from_pretrained`"
        yield Measure(name, "the BF16 original", 0.8, ours, peer)
        ours, peer = (
            self.command(THREADS, model, self.quantized("fp8")),
            self.command(THREADS, model),
        )
        yield Measure(f"`run`, first fp8, {THREADS}", "the BF16 original", None, ours, peer)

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

    def pytorch_files(self) -> Iterator[Measure]:
        model = self.rig.made("bin", partial(models.write_as_bin, model=self.model))

        def convert_and_load() -> None:
            peers.convert_with_torch(model, self.rig.out)
            by_safe_open(self.rig.out)

        against = "`torch.load`, save, load"
        for state, warm in {"warm": [model], "cold": []}.items():
            name, peer = f"first load of .bin shards, {state}", self.work(convert_and_load, warm)
            yield Measure(name, against, 4, self.view([model], warm), peer, 256)
            ours = self.command(NAME_ORDER, model, [model], cold=not warm)
            yield Measure(f"`run`, {name}", against, 4, ours, peer)
        ours, peer = self.command(NAME_ORDER, model, [model]), self.command(NAME_ORDER, self.model)
        yield Measure("`run`, .bin shards", "safetensors", None, ours, peer, most_page_cache=0.05)

    def ggufs(self) -> Iterator[Measure]:
        model = self.rig.made(
            "with-tokenizer", partial(models.write_with_tokenizer, model=self.model)
        )
        mix = [model, "--quantize", "gguf-q4_k_m"]
        ours = self.view(mix, [model], read=llama_tools.load)
        peer = self.work(
            partial(llama_tools.convert_quantize_and_load, model, self.rig.out), [model]
        )
        yield Measure(
            "first load of gguf-q4_k_m, warm",
            "llama.cpp: convert, quantize, load",
            8,
            ours,
            peer,
            256,
        )

        def run_edited(name: str, target: Callable[[Path], Target], plain: bool) -> Run:
            whole = self.exported("gguf-q8_0", [model, "--quantize", "gguf-q8_0"])
            if plain:
                return self.command(POPULATE, self.exported(name, target(whole)))()
            return self.command(POPULATE, whole, target(whole))()

        def renamed(whole: Path) -> Target:
            path = self.rig.folder / "metadata.json"
            path.write_text(
                json.dumps(
                    {"from": str(whole), "output": {"metadata": {"general.name": "another"}}}
                )
            )
            return [path]

        edits: dict[str, Callable[[Path], Target]] = {
            "with a key set": renamed,
            "without a middle layer": lambda whole: [whole, "--step", "layers: {drop: 11}"],
        }
        for name, target in edits.items():
            ours, peer = (
                partial(run_edited, f"gguf {name}", target, plain) for plain in (False, True)
            )
            yield Measure(
                f"`run`, a gguf {name}, {POPULATE}",
                "its export",
                None,
                ours,
                peer,
                most_page_cache=0.05,
            )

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

    def merges(self) -> Iterator[Measure]:
        rig = self.rig
        base = rig.made("merge-base", partial(models.write_llama, layers=models.MERGE_LAYERS))
        tuned = [
            rig.made(f"merge-{seed}", partial(models.write_finetune, base=base, seed=seed))
            for seed in (1, 2)
        ]
        halves = [{"model": str(t), "parameters": {"weight": 0.5, "density": 0.5}} for t in tuned]
        cases: list[tuple[str, int, dict[str, object]]] = [
            ("slerp", 3, {"models": [{"model": str(tuned[0])}], "parameters": {"t": 0.5}}),
            ("ties", 20, {"models": halves}),
            ("dare_ties", 12, {"models": halves}),
        ]
        for method, goal, settings in cases:
            config = {"merge_method": method, "base_model": str(base), **settings}
            file = rig.folder / f"{method}.json"
            file.write_text(json.dumps(config | {"dtype": "bfloat16"}))
            warm = [base, *tuned]
            for place, out in [("", rig.out), (" into memory", rig.out_in_memory)]:
                if place and method != "slerp":
                    continue  # Only there does the disk take longer than the work.
                ours = partial(rig.export, [file], out, warm)
                peer = self.work(partial(peers.merge_with_mergekit, out, config), warm)
                yield Measure(
                    f"export of a {method} merge{place}", "mergekit", goal, ours, peer, 256
                )
        ours = partial(rig.export, [rig.folder / "slerp.json"], rig.out, warm)
        peer = self.work(partial(peers.copy_and_sync, base, rig.out), warm)
        yield Measure("export of a slerp merge", "copying one model, and syncing", None, ours, peer)

    def chains(self) -> Iterator[Measure]:
        rig, matrix = self.rig, self.rig.made("matrix", models.write_matrix)
        permute = ["--step", "permute: {tensors: '*', axes: [1, 0]}"]
        halve = ["--step", "scale: {tensors: '*', value: 0.5}"]

        def export_in_turn(*stages: Sequence[str]) -> Run:
            rig.reset([matrix])
            # In memory, so that the disk's rate is not what is measured.
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                places = [matrix, *(Path(folder, str(n)) for n in range(len(stages)))]

                def export() -> None:
                    for n, steps in enumerate(stages):
                        rig.graftfs("export", places[n], places[n + 1], *steps, "--cache-size", 0)

                return timed(export)

        for name, stages in {
            "permute, then quantize": [permute, ["--quantize", "mlx-q4"]],
            "four permutes, each scaled": [permute, halve] * 4,
        }.items():
            ours, peer = partial(export_in_turn, sum(stages, [])), partial(export_in_turn, *stages)
            yield Measure(name, "the steps apart", 0.5, ours, peer)

    def scaling(self) -> Iterator[Measure]:
        rig = self.rig
        giant = rig.made("giant", models.write_giant)

        def mount(source: Path, target: Target, times: int = 1) -> Run:
            """Its cost is divided by `times`."""
            rig.reset()
            peers.parse_with_python(source)
            run = rig.load_view(target, lambda _: None)
            return Run(run.seconds / times, run.peak_bytes)

        def mount_tenfold() -> Run:
            tenfold = rig.made("tenfold", partial(models.write_giant, layers=610))
            return mount(tenfold, [tenfold, "--quantize", "fp8"], 10)

        def mount_views(count: int) -> Run:
            deep = rig.made("deep", models.write_deep)
            steps = [{"layers": {"drop": (100 + n) % 200}} for n in range(count)]
            return mount(deep, [self.recipe("sweep", deep, steps)], count)

        name, ours = (
            "mount of 200,000 tensors with fp8",
            partial(mount, giant, [giant, "--quantize", "fp8"]),
        )
        parse = partial(timed, partial(peers.parse_with_python, giant))
        yield Measure(name, "`json.loads` of its headers", 1 / 3, ours, parse, most_mib=250)
        name = "mount of 2,000,000 tensors with fp8, time per 200,000"
        yield Measure(name, "200,000", 0.8, mount_tenfold, ours, most_mib=2500)
        name = "mount of 200 views of 100,000 tensors, each without one layer, time per view"
        ours, peer = partial(mount_views, 200), partial(mount_views, 1)
        yield Measure(name, "one view", 1, ours, peer, most_mib=953)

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

    def recoveries(self) -> Iterator[Measure]:
        for name, target in (("renamed", self.renamed), ("fp8", self.quantized("fp8"))):
            ours, peer = (
                partial(recovery.replace_server, self.rig, target, k) for k in (True, False)
            )
            name = f"{recovery.TIMES} crashes under a {name} view, each until a read is answered"
            yield Measure(name, "unmounting and mounting", None, ours, peer)

    def all(self) -> Iterator[Measure]:
        for group in (
            self.runs,
            self.loads,
            self.conversions,
            self.pytorch_files,
            self.ggufs,
            self.exports,
            self.merges,
            self.chains,
            self.scaling,
            self.recoveries,
        ):
            yield from group()
