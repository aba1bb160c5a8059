"""What is compared with what, and the ratio that each comparison should reach."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import llama_tools
import models
import peers
import recovery
from readers import (
    NAME_ORDER,
    POPULATE,
    PRETRAINED,
    READERS,
    THREADS,
    Reader,
    by_safe_open,
)
from rig import Rig, Run, size_of, timed

Side = Callable[[], Run]
Target = Sequence[object]
PLAIN, ORIGINAL, MLX = "the plain files", "the BF16 original", "mlx: convert, save, load"


@dataclass(frozen=True)
class Measure:
    """Its ratio is the peer's time over ours, so more is better."""

    name: str
    against: str
    goal: float | None
    ours: Side
    peer: Side
    most_mib: int | None = None  # For the peak of the daemon, or of the library.
    most_page_cache: float | None = None  # More than before, as a share of the model.
    repeats: int = 3
    peer_repeats: int | None = None  # For a peer that is too slow to run as often.
    is_extra: bool = False  # It is left out unless asked for, to keep a whole run short.
    most_seconds: float | None = None


class Measures:
    def __init__(self, rig: Rig, size: models.Size) -> None:
        self.rig, self.size = rig, size
        self.model = self.made("model", models.write_llama)
        self.small = rig.made("small", partial(models.write_llama, size=size.small))
        self.donor = self.made("donor", models.write_donor)
        self.adapter = self.made("adapter", models.write_adapter)
        self.grafted = [self.model, "--graft", f"mtp.*={self.donor}"]
        # transformers takes either name, and no shard survives whole.
        self.renamed = [self.model, "--rename", "model.*=*"]

    def made(self, name: str, write: Callable[[Path, models.Size], None]) -> Path:
        return self.rig.made(name, lambda folder: write(folder, self.size))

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
        flags: Sequence[object] = (),
    ) -> Side:
        def run() -> Run:
            self.rig.reset([] if cold else [model, self.donor], spare=False)
            return self.rig.load_in_command(reader, model, target, views, unprivileged, flags)

        return run

    def exported(self, name: str, target: Target) -> Path:
        return self.rig.made(name, lambda out: self.rig.graftfs("export", *target, out))

    def in_process(self, cold: bool = False, **options: object) -> Side:
        """The same loop as `safe_open`'s takes the tensors from `graftfs.open`."""
        flags = ["--open", json.dumps(options, default=str)]
        return self.command(NAME_ORDER, self.model, cold=cold, flags=flags)

    def first_loads(self) -> Iterator[Measure]:
        """Warm unless they say otherwise."""
        rig, model, fp8 = self.rig, self.model, self.quantized("fp8")

        def after_a_pause(target: Target) -> Run:
            rig.reset([model])
            return rig.load_in_command(NAME_ORDER, model, target, flags=["--after=5"])

        ours: Side = partial(after_a_pause, fp8)
        peer: Side = partial(after_a_pause, ())
        yield Measure("fp8 under `run`, read 5 s after the start", ORIGINAL, 1, ours, peer)

        def whole_command(folder: Path, target: Target = ()) -> Side:
            load = partial(rig.load_in_command, PRETRAINED, folder, target, flags=["--spare-gib=0"])
            return self.work(load, [folder])

        name = f"fp8 under `run`, {PRETRAINED} with its imports"
        ours, peer = whole_command(model, fp8), whole_command(model)
        yield Measure(name, ORIGINAL, 0.95, ours, peer)
        peer = whole_command(self.exported("fp8", fp8))
        yield Measure(name, "its export", 0.95, ours, peer, repeats=2)
        ours, peer = self.command(THREADS, model, [*fp8, "--no-warm"]), self.command(THREADS, model)
        yield Measure(f"fp8 under `run --no-warm`, {THREADS}", ORIGINAL, None, ours, peer)

        ours, peer = self.in_process(rename="model.*=*"), self.command(NAME_ORDER, model)
        yield Measure("renamed, in process", PLAIN, 0.9, ours, peer, 256, most_page_cache=0.01)
        yield Measure("fp8, in process", ORIGINAL, 0.6, self.in_process(quantize="fp8"), peer, 256)
        ours, cold = (
            self.in_process(True, quantize="fp8"),
            self.command(NAME_ORDER, model, cold=True),
        )
        yield Measure("fp8, in process, cold", ORIGINAL, 0.9, ours, cold, 256)
        yield Measure(
            "nvfp4, in process", ORIGINAL, 0.5, self.in_process(quantize="nvfp4"), peer, 256
        )
        yield Measure(
            "a LoRA, in process", ORIGINAL, 0.4, self.in_process(lora=self.adapter), peer, 256
        )
        ours, peer = self.in_process(quantize="mlx-q4"), self.script(peers.convert_with_mlx)
        yield Measure("mlx-q4, in process", MLX, 12, ours, peer, 256)

        def in_the_view() -> Run:
            [view] = json.loads(rig.graftfs("plan", *fp8, "--json"))["views"]
            sizes = [file["size"] for file in view["files"] if file["served"] == "computed"]
            return Run(0, computed_bytes=sum(sizes))

        def in_four_ranks() -> Run:
            rig.reset([model], spare=False)
            return rig.load_in_ranks(model, {"quantize": "fp8"}, 4)

        name = "bytes of fp8 that four ranks compute over gloo"
        yield Measure(name, "the view's", 1 / 1.2, in_four_ranks, in_the_view, repeats=1)

    def runs(self) -> Iterator[Measure]:
        """With the preload library, and warm unless they say otherwise."""
        model, shorter = self.model, [self.model, "--step", "layers: {drop: 11}"]
        views_and_files = [
            ("renamed", self.renamed, model),
            ("without a middle layer", shorter, self.exported("shorter", shorter)),
        ]
        for reader, goal in {NAME_ORDER: 0.9, THREADS: 0.8}.items():
            for view, target, files in views_and_files:
                for user, unprivileged in {"": False, ", unprivileged": True}.items():
                    ours = self.command(reader, model, target, unprivileged=unprivileged)
                    name, peer = f"{view}{user}, {reader}", self.command(reader, files)
                    is_extra = [view != "renamed", unprivileged, reader == THREADS].count(True) > 1
                    yield Measure(name, PLAIN, goal, ours, peer, None, 0.05, is_extra=is_extra)
            ours, peer = (self.command(reader, model, t, cold=True) for t in (self.renamed, ()))
            name = f"renamed, cold, {reader}"
            yield Measure(name, PLAIN, 0.8, ours, peer, is_extra=reader == THREADS)
        ours = self.command(NAME_ORDER, model, self.grafted)
        peer = self.command(NAME_ORDER, self.exported("grafted", self.grafted))
        yield Measure(f"grafted, {NAME_ORDER}", PLAIN, 0.92, ours, peer, None, 0.05, is_extra=True)

        steps: list[object] = [{"rename": {"model.*": f"v{n}.*"}} for n in range(10)]
        steps += [{"layers": {"drop": n}} for n in range(6, 16)]
        views = [str(n) for n in range(len(steps))]
        ours = self.command(NAME_ORDER, model, [self.recipe("twenty", model, steps)], views)
        peer = self.command(NAME_ORDER, model, views=views)
        name, against = "20 renamed or shortened views in turn", "the plain files 20 times"
        yield Measure(name, against, 0.9, ours, peer, None, 0.5, repeats=1, is_extra=True)

    def loads(self) -> Iterator[Measure]:
        model, grafted, q4 = self.model, self.grafted, self.quantized("mlx-q4")
        original, warm_original = self.files("model", []), self.files("model", [], warm=True)
        ours, peer = self.view(grafted, [model, self.donor]), self.files("grafted", grafted, True)
        yield Measure("grafted, warm", PLAIN, 0.92, ours, peer)
        ours, peer = self.view(grafted), self.files("grafted", grafted)
        yield Measure("grafted, cold", PLAIN, 0.9, ours, peer, is_extra=True)
        ours, peer = self.view(q4, cached=True), self.files("mlx-q4", q4)
        yield Measure("cached mlx-q4, cold", "its export", 0.9, ours, peer, repeats=2)
        ours = self.view(self.renamed, [model])
        yield Measure("renamed, warm", PLAIN, None, ours, warm_original, repeats=2)
        ours = self.view(self.renamed, unprivileged=True)
        yield Measure("renamed, unprivileged, cold", PLAIN, 0.6, ours, original, is_extra=True)
        for reader, read in READERS.items():
            ours, peer = self.view(self.renamed, read=read), self.files("model", [], read=read)
            name = f"renamed, cold, {reader}"
            yield Measure(name, PLAIN, 0.8, ours, peer, repeats=2, is_extra=reader != NAME_ORDER)
        ours = self.view(self.quantized("nvfp4"))
        yield Measure("first nvfp4, cold", ORIGINAL, 0.8, ours, original, repeats=2)
        read = READERS[PRETRAINED]
        ours, peer = self.view(self.quantized("fp8"), read=read), self.files("model", [], read=read)
        yield Measure(f"first fp8, cold, {PRETRAINED}", ORIGINAL, 0.8, ours, peer, is_extra=True)

        ours, peer = self.view(q4, [model]), self.script(peers.convert_with_mlx)
        yield Measure("first mlx-q4, warm", MLX, 8, ours, peer, peer_repeats=1)
        for scheme, preset in {"fp8": "FP8_DYNAMIC", "w4a16": "W4A16", "nvfp4": "NVFP4A16"}.items():
            ours = self.view(self.quantized(scheme), [model])
            peer = self.script(partial(peers.compress, preset=preset))
            name, against = f"first {scheme}, warm", "llm-compressor, load"
            yield Measure(name, against, 10, ours, peer, peer_repeats=1, is_extra=scheme != "fp8")
        ours = self.view([model, "--lora", self.adapter], [model])
        peer = self.script(partial(peers.merge_with_peft, adapter=self.adapter))
        yield Measure(
            "first LoRA merge, warm", "PEFT: merge, save, load", 4, ours, peer, peer_repeats=1
        )

    def pytorch_files(self) -> Iterator[Measure]:
        model = self.rig.made("bin", partial(models.write_as_bin, model=self.model))

        def convert_and_load() -> None:
            peers.convert_with_torch(model, self.rig.out)
            by_safe_open(self.rig.out)

        against = "`torch.load`, save, load"
        for state, warm in {"warm": [model], "cold": []}.items():
            name, peer = f"first load of .bin shards, {state}", self.work(convert_and_load, warm)
            ours = self.command(NAME_ORDER, model, [model], cold=not warm)
            yield Measure(
                f"{name}, under `run`", against, 4, ours, peer, repeats=2, is_extra=not warm
            )
            yield Measure(name, against, 4, self.view([model], warm), peer, 256, is_extra=True)
        ours, peer = self.command(NAME_ORDER, model, [model]), self.command(NAME_ORDER, self.model)
        name = ".bin shards, under `run`"
        yield Measure(name, "safetensors", None, ours, peer, most_page_cache=0.05, repeats=2)

    def ggufs(self) -> Iterator[Measure]:
        model, small = (
            self.rig.made(name, partial(models.write_with_tokenizer, model=weights))
            for name, weights in [
                ("with-tokenizer", self.model),
                ("small-with-tokenizer", self.small),
            ]
        )
        for label, source in {"the small model": small, "the large model": model}.items():
            ours = self.view([source, "--quantize", "gguf-q4_k_m"], [source], read=llama_tools.load)
            convert = partial(llama_tools.convert_quantize_and_load, source, self.rig.out)
            name, against = f"first gguf-q4_k_m of {label}", "llama.cpp: convert, quantize, load"
            peer, is_extra = self.work(convert, [source]), source == model
            yield Measure(name, against, 8, ours, peer, 256, peer_repeats=1, is_extra=is_extra)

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
            yield Measure(f"a GGUF {name}, under `run`", "its export", None, ours, peer, None, 0.05)

    def exports(self) -> Iterator[Measure]:
        """Of the small model, since mergekit takes minutes for the large one."""
        rig, base = self.rig, self.small
        tuned = [
            rig.made(f"small-{seed}", partial(models.write_finetune, base=base, seed=seed))
            for seed in (1, 2)
        ]
        warm = [base, *tuned]
        slices = [{"sources": [{"model": str(base), "layer_range": [0, 2]}]}] * 2
        blended = [{"model": str(each), "parameters": {"weight": 0.5}} for each in warm[:2]]
        steps: list[tuple[str, str, dict[str, object]]] = [
            (
                "repeated layers",
                "layers: 0-1,0-1",
                {"merge_method": "passthrough", "slices": slices},
            ),
            (
                "a blend",
                f"blend: {{with: {{{tuned[0]}: 0.5}}}}",
                {"merge_method": "linear", "models": blended},
            ),
        ]
        for name, step, config in steps:
            ours = partial(rig.export, [base, "--step", step], rig.out, warm)
            peer = self.work(partial(peers.merge_with_mergekit, rig.out, config), warm)
            yield Measure(f"export of {name}", "mergekit", 2, ours, peer, repeats=2)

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
            for place, out in [("", rig.out), (" into memory", rig.out_in_memory)]:
                if place and method != "slerp":
                    continue  # Only there does the disk take longer than the work.
                ours = partial(rig.export, [file], out, warm)
                peer = self.work(partial(peers.merge_with_mergekit, out, config), warm)
                name, runs = f"export of a {method} merge{place}", 2 if method == "slerp" else 1
                yield Measure(name, "mergekit", goal, ours, peer, 256, None, 2, runs, bool(place))
        ours = partial(rig.export, [rig.folder / "slerp.json"], rig.out, warm)
        peer = self.work(partial(peers.copy_and_sync, base, rig.out), warm)
        against = "copying one model, and syncing"
        yield Measure("export of a slerp merge", against, None, ours, peer, is_extra=True)

    def repacks(self) -> Iterator[Measure]:
        rig, against = self.rig, "compressed-tensors' converter"
        # The converter only renames ModelOpt's codes, so both sides wait for the disk.
        for method, goal in {"AWQ": 5, "ModelOpt's NVFP4": None}.items():
            model = self.made(method.split()[-1], partial(models.write_quantized, method=method))
            target = [model, "--step", "repack: compressed-tensors"]
            ours = partial(rig.export, target, rig.out, [model])
            peer = self.work(partial(peers.repack, model, rig.out, method), [model])
            name = f"export of {method}, repacked"
            yield Measure(name, against, goal, ours, peer, 256, peer_repeats=1, is_extra=not goal)

    def chains(self) -> Iterator[Measure]:
        rig, matrix = self.rig, self.made("matrix", models.write_matrix)
        permute = ["--step", "permute: {tensors: '*', axes: [1, 0]}"]
        halve = ["--step", "scale: {tensors: '*', value: 0.5}"]

        def export_in_turn(*stages: Sequence[str]) -> Run:
            rig.reset([matrix], spare=False)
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
        giant = self.made("giant", models.write_giant)

        def mount(source: Path, target: Target, times: int = 1) -> Run:
            """Its cost is divided by `times`."""
            rig.reset(spare=False)
            rig.parse_headers(source)  # That brings them into the page cache.
            run = rig.load_view(target, lambda _: None)
            return Run(run.seconds / times, run.peak_bytes)

        def mount_tenfold() -> Run:
            tenfold = self.made("tenfold", partial(models.write_giant, layers=610))
            return mount(tenfold, [tenfold, "--quantize", "fp8"], 10)

        def mount_views(count: int) -> Run:
            deep = self.made("deep", models.write_deep)
            steps = [{"layers": {"drop": (100 + n) % 200}} for n in range(count)]
            return mount(deep, [self.recipe("sweep", deep, steps)], count)

        name, ours = (
            "mount of 200,000 tensors with fp8",
            partial(mount, giant, [giant, "--quantize", "fp8"]),
        )
        parse = partial(rig.parse_headers, giant)
        yield Measure(name, "`json.loads` of its headers", 0.7, ours, parse, 250, repeats=5)
        name = "mount of 2,000,000 tensors with fp8, time per 200,000"
        yield Measure(name, "200,000", 0.8, mount_tenfold, ours, 2500, repeats=1, is_extra=True)
        name = "mount of 200 views of 100,000 tensors, each without one layer, time per view"
        ours, peer = partial(mount_views, 200), partial(mount_views, 1)
        yield Measure(name, "one view", 1, ours, peer, 953, repeats=1, is_extra=True)

        def warm_in_memory(threads: int) -> Run:
            rig.reset([self.model])
            # In memory, so that the disk's rate is not what is measured.
            with tempfile.TemporaryDirectory(dir="/dev/shm") as cache:
                flags = ["--threads", threads, "--cache", cache]
                return timed(lambda: rig.graftfs("warm", *self.quantized("mlx-q4"), *flags))

        ours, peer = partial(warm_in_memory, 2), partial(warm_in_memory, 1)
        yield Measure("`warm` of mlx-q4, two threads", "one thread", 1.7, ours, peer, repeats=2)

        def large_per_small_size() -> Run:
            large = rig.made(
                "large", partial(models.write_llama, size=replace(self.size, layers=224))
            )
            run = self.view([large, "--quantize", "mlx-q4"])()
            return Run(run.seconds * size_of(self.model) / size_of(large), run.peak_bytes)

        name, peer_view = "20 GB to mlx-q4, cold, per 2.2 GB", self.view(self.quantized("mlx-q4"))
        yield Measure(
            name, "2.2 GB", 1 / 1.2, large_per_small_size, peer_view, repeats=1, is_extra=True
        )

    def recoveries(self) -> Iterator[Measure]:
        for name, target in (("renamed", self.renamed), ("fp8", self.quantized("fp8"))):
            ours, peer = (
                partial(recovery.replace_server, self.rig, target, k) for k in (True, False)
            )
            name = f"{recovery.TIMES} crashes under a {name} view, each until a read is answered"
            yield Measure(name, "unmounting and mounting", None, ours, peer, repeats=1)

    def tables(self) -> list[tuple[str, Callable[[], Iterable[Measure]]]]:
        return [
            ("First loads", self.first_loads),
            ("Chains and large plans", lambda: chain(self.scaling(), self.chains())),
            ("With shared pages", self.runs),
            ("From a bare mount", self.loads),
            ("PyTorch's files", self.pytorch_files),
            ("GGUF", self.ggufs),
            ("Exports and merges", self.exports),
            ("Repacking", self.repacks),
            ("Recovery", self.recoveries),
        ]
