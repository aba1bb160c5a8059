"""Thin folders: what they hold, what they stand for, and when they are refused."""

import json
import os
import shutil
import signal
import stat

import pytest
from harness import (
    PROGRAM,
    graftfs,
    mounted,
    random_bf16,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
    write_shard,
)
from hub_server import Hub

RECORD = "graftfs.json"
DECOY = "graftfs-no-weights.safetensors"
WEIGHT = "model.layers.0.mlp.up_proj.weight"
CAST = ("--cast", "f32")
SHARD = "model-00001-of-00002.safetensors"


def make_model(folder, seed=0):
    shards = {WEIGHT: random_bf16(seed, 32, 64)}, {"model.norm.weight": random_bf16(seed + 1, 64)}
    write_model(folder, *shards, config={"model_type": "test", "dtype": "bfloat16"})
    (folder / "tokenizer.json").write_text("{}")
    (folder / "README.md").write_text("A model.")
    return folder


def make_adapter(folder):
    folder.mkdir(exist_ok=True)
    module = "base_model.model." + WEIGHT.removesuffix(".weight")
    factors = {"A": random_bf16(7, 2, 64), "B": random_bf16(8, 32, 2)}
    tensors = {f"{module}.lora_{letter}.weight": factor for letter, factor in factors.items()}
    write_shard(folder / "adapter_model.safetensors", tensors)
    write_recipe(folder / "adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 4})
    return folder


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return make_model(tmp_path / "model")


@pytest.fixture
def view(tmp_path):
    """Gives the files of a target's export, which is then removed."""

    def files(*words, **options):
        graftfs("export", *words, tmp_path / "scratch", **options)
        tree = read_tree(tmp_path / "scratch")
        shutil.rmtree(tmp_path / "scratch")
        return tree

    return files


@pytest.fixture
def thin(tmp_path):
    graftfs("export", "model", *CAST, "thin", "--thin")
    return tmp_path / "thin"


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit_record(folder, change):
    record = json.loads((folder / RECORD).read_text())
    change(record)
    write_recipe(folder / RECORD, record)


def test_it_has_all_but_the_weights_and_stands_for_the_view(thin, view, tmp_path):
    full, files = view("model", *CAST), read_tree(thin)
    record = json.loads(files.pop(RECORD))
    assert files == {name: full[name] for name in full if not name.endswith(".safetensors")}
    assert {each["path"] for each in record["weights"]} == full.keys() - files.keys()
    moved = tmp_path / "elsewhere" / "moved"
    moved.parent.mkdir()
    thin.rename(moved)
    assert view(moved, cwd="/") == view(moved / RECORD) == full
    graftfs("diff", moved, "model", *CAST)
    assert report("verify", moved)["faults"] == []
    assert report("warm", moved)["bytes"] > 0
    assert WEIGHT in graftfs("ls", moved).stdout


def test_it_outlives_its_recipe_and_all_that_led_to_it(model, view, tmp_path, monkeypatch):
    make_model(tmp_path / "runs" / "7", 2)
    make_model(tmp_path / "runs" / "8", 4)
    make_adapter(tmp_path / "adapter")
    (tmp_path / "best").symlink_to("model")
    work = tmp_path / "work"
    work.mkdir()
    graftfs("export", "model", "pinned", "--manifest")
    shutil.move("pinned/graftfs-manifest.json", work / "pins.json")
    (work / "merge.yaml").write_text("""
        merge_method: linear
        hf_token: a-secret
        models:
          - {model: "../runs/${step}", parameters: {weight: "${w}"}}
          - {model: {path: ../best, pins: "pins.json#/files"}, parameters: {weight: 1}}
    """)
    (work / "recipe.yaml").write_text("""
        views:
          private: {from: "https://huggingface.co/org/other?token=a-secret"}
          "mix-${step}": {each: {step: {folders: "../runs/*"}}, from: merge.yaml}
          tuned:
            from: view:mix-8
            steps:
              - lora: ${ROOT}/adapter
              - config: {set: {a: 1.10, b: "1.10", c: 0x10, d: null, e: {$path: here}}}
            output: {stem: 1.10}
    """)
    monkeypatch.setenv("ROOT", str(tmp_path))
    words = "recipe.yaml", "--view", "tuned", "--set", "w=0.25", "--set", "unused=a-secret"
    words += "--shard-size", "1kB", "--allow", "unmerged-adapter"
    full = view(*words, cwd=work)
    graftfs("export", *words, "../thin", "--thin", cwd=work)
    assert "secret" not in (tmp_path / "thin" / RECORD).read_text()
    for gone in ("work", "runs/7"):
        shutil.rmtree(gone)
    os.unlink("best")
    monkeypatch.delenv("ROOT")
    assert view("thin") == full
    graftfs("export", "thin", "again", "--thin")
    shutil.rmtree("thin")
    assert view("again") == full


def test_a_piped_recipe_a_path_that_is_not_utf8_and_another_container(view, tmp_path):
    odd = os.fsdecode(b"caf\xe9")
    make_model(tmp_path / odd / "model", 3)
    recipe = json.dumps({"from": "model", "output": {"container": "npy"}})
    graftfs("export", "-", "../thin", "--thin", input=recipe, cwd=odd)
    assert not list((tmp_path / "thin").glob("*.npy"))
    assert view("thin") == view("-", input=recipe, cwd=odd)


def test_each_view_gets_a_thin_folder(view, tmp_path):
    views = {"${t}": {"each": {"t": ["f16", "f32"]}, "from": "model", "steps": [{"cast": "${t}"}]}}
    recipe = write_recipe(tmp_path / "recipe.json", {"views": views})
    graftfs("export", recipe, "out")
    graftfs("export", recipe, "out", "--thin", "--force")
    for name in ("f16", "f32"):
        assert view(f"out/{name}") == view("model", "--cast", name)
    assert "only the view 'f16'" in refusal("ls", "out/f16", "--view", "f32")


def test_it_survives_a_copy_of_its_sources_but_no_other_bytes(thin, model, view, tmp_path):
    full = view(thin)
    model.rename("old")
    assert f"{model}: No such file" in refusal("ls", thin)
    shutil.copytree("old", model)
    (model / "README.md").write_text("Another card.")
    (model / "chat_template.jinja").write_text("new")
    assert view(thin) == full
    flip_last_byte(model / SHARD)
    for command in (("ls", thin), ("export", thin, "out"), ("ls", thin, "--strip", "*norm*")):
        assert f"{model / SHARD} has changed: its SHA-256" in refusal(*command)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("model/tokenizer.json", "[]", "model/tokenizer.json or this record has changed"),
        ("model/config.json", '{"model_type": "test", "a": 1}', "config.json would now have other"),
        ("adapter/adapter_config.json", '{"r": 2, "lora_alpha": 8}', "would now have other bytes"),
        ("thin/config.json", "{}", "thin/config.json: it has been edited"),
        ("thin/tokenizer.json", "[]", "thin/tokenizer.json: it has been edited"),
    ],
)
def test_a_changed_small_file_is_refused(tmp_path, file, text, cause):
    make_adapter(tmp_path / "adapter")
    graftfs("export", "model", "--lora", "adapter", *CAST, "thin", "--thin")
    (tmp_path / file).write_text(text)
    assert cause in refusal("ls", "thin")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record.update(format=2), "upgrade graftfs"),
        (lambda record: record.update(format="1"), "`format`"),
        (lambda record: record.pop("sources"), "'sources' is missing"),
        (lambda record: record["weights"].pop(), "other bytes"),
        (lambda record: record["weights"][0].update(digest="0" * 64), "other bytes"),
        (lambda record: record["files"][0].update(path="../x"), "no file name"),
        (lambda record: record["recipe"].update(steps=[{"strip": "*norm*"}]), "other bytes"),
        (lambda record: record["recipe"].update({"from": "."}), "in a circle"),
    ],
)
def test_an_edited_record_is_refused(thin, change, cause):
    edit_record(thin, change)
    message = refusal("ls", thin)
    assert cause in message and RECORD in message


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_cut_record_is_refused(thin, length):
    os.truncate(thin / RECORD, length)
    assert RECORD in refusal("ls", thin)


def test_it_is_a_source_for_further_steps(thin, model, view, tmp_path):
    rename = "--rename", "model.*=net.*"
    full = view("model", *CAST, *rename)
    assert view(thin, *rename) == full
    graftfs("export", thin, *rename, "second", "--thin")
    os.utime(model / SHARD)
    assert view("second") == full
    assert view(thin, "--shard-size", "1kB") == view("model", *CAST, "--shard-size", "1kB")
    graftfs("export", make_adapter(tmp_path / "adapter"), "thin-adapter", "--thin")
    assert view("model", "--lora", "thin-adapter") == view("model", "--lora", "adapter")
    pinned = write_recipe(tmp_path / "r.json", {"from": {"path": "thin", "pins": "pins.json"}})
    files = json.loads((thin / RECORD).read_text())["files"]
    write_recipe(tmp_path / "pins.json", {each["path"]: each["sha256"] for each in files})
    assert "takes no pins" in refusal("ls", pinned)


def test_a_record_never_reaches_a_full_view(thin, view, tmp_path):
    assert RECORD not in view("model", "--step", "files: {from: thin}")
    trained = make_model(tmp_path / "trained", 5)
    full = view(trained)
    shutil.copy(thin / RECORD, trained)
    assert view(trained) == full
    assert "weights of its own" in refusal("ls", trained / RECORD)


def test_an_adapter_in_the_folder_is_not_taken_for_the_model(thin, model):
    shutil.copy(next(model.glob("*.safetensors")), thin / "adapter_model.safetensors")
    assert "an adapter has been saved" in refusal("ls", thin)


def test_another_file_of_that_name_is_an_ordinary_one(model, view):
    recipe = write_recipe(model / RECORD, {"from": ".", "steps": [{"cast": "f32"}]})
    assert view(recipe) == view(model, *CAST)
    assert view(model)[RECORD] == recipe.read_bytes()


def test_no_file_is_left_that_could_pass_for_the_weights(model, view, tmp_path):
    others = "pytorch_model.bin", "consolidated.safetensors", "optimizer.pt", "onnx/model.onnx"
    (model / "onnx").mkdir()
    for name in (*others, "training_args.bin"):
        (model / name).write_bytes(b"x")
    graftfs("export", model, "thin", "--thin")
    assert read_tree(tmp_path / "thin").keys() == {
        "README.md", "config.json", "tokenizer.json", "model.safetensors.index.json",
        "training_args.bin", RECORD,
    }  # fmt: skip
    (model / "speakers.pt").write_bytes(b"x")
    for _ in range(2):
        graftfs("export", model, "thin", "--thin", "--force")
    assert {"speakers.pt", DECOY} <= read_tree(tmp_path / "thin").keys()
    assert view("thin").keys() == view(model).keys() - set(others)
    make_adapter(model)
    assert "--lora" in refusal("export", model, "more", "--thin")


def test_force_replaces_a_thin_folder_but_no_other_work(thin, view):
    assert "input" in refusal("export", thin, thin, "--force")
    assert "input" in refusal("export", "model", "model", "--thin", "--force")
    (thin / "notes").mkdir()
    (thin / "notes" / "mine.txt").touch()
    assert "mine.txt" in refusal("export", "model", thin, "--force")
    shutil.rmtree(thin / "notes")
    graftfs("export", "model", thin, "--force")
    assert read_tree(thin) == view("model")


@pytest.mark.parametrize("private", [f"model/{SHARD}", "recipe.json"])
def test_the_record_is_as_private_as_any_input(tmp_path, private):
    write_recipe(tmp_path / "recipe.json", {"from": "model"})
    os.chmod(private, 0o600)
    graftfs("export", "recipe.json", "thin", "--thin")
    assert stat.S_IMODE(os.stat(f"thin/{RECORD}").st_mode) == 0o600


@pytest.mark.parametrize(
    "words",
    [
        ("export", "model", "out", "--symlinks"),
        ("export", "model", "out", "--manifest"),
        ("export", "model", "out.gguf"),
        ("run", "model", "--watch", "--", "true"),
    ],
)
def test_flags_that_need_weights_are_refused(words):
    assert "thin" in refusal(*words[:2], "--thin", *words[2:])


def test_run_computes_and_hashes_nothing_and_tidies_up(model, view, cache, tmp_path):
    run = "run", "model", *CAST, "--thin", "--", "sh", "-c"
    script = f'test {{}} = "$GRAFTFS_FOLDER" && {PROGRAM} export {{}} out && echo {{}}; exit 7'
    folder = graftfs(*run, script, status=7).stdout.strip()
    assert "model" in os.path.basename(folder) and not os.path.exists(folder)
    assert graftfs(*run, "echo {}").stdout.strip() == folder
    assert not list(cache.glob("v1/*/*"))
    assert read_tree(tmp_path / "out") == view("model", *CAST)
    graftfs(*run, "kill -TERM $PPID; exec sleep 60", status=128 + signal.SIGTERM)
    assert not os.path.exists(folder)
    message = refusal(*run, f"touch model/{SHARD}; {PROGRAM} ls {{}}")
    assert f"{SHARD} has changed or been replaced" in message


def test_a_mount_of_thin_folders_is_restarted_and_reloaded(thin, model, view, mnt, tmp_path):
    graftfs("export", "model", "--cast", "f16", "half", "--thin")
    os.utime(model / SHARD)
    graft = {"from": "half", "tensors": WEIGHT, "replace": True}
    both = {"from": "thin", "steps": [{"graft": graft}]}
    for target in (write_recipe(tmp_path / "both.json", both), thin):
        full = view(target)
        with mounted(target, mnt, "-o", "settle=1"):
            graftfs("restart", mnt)
            assert read_tree(mnt) == full
            if target == thin:
                graftfs("export", "half", thin, "--thin", "--force")
                graftfs("reload", mnt)
                assert read_tree(mnt) == view("half")


class TestHub:
    @pytest.fixture
    def hub(self, model, tmp_path, monkeypatch):
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or "_proxy" in name.lower():
                monkeypatch.delenv(name)
        large = write_model(tmp_path / "large", {WEIGHT: random_bf16(0, 512, 512)}, config={})
        server = Hub()
        server.commit = server.publish("org/name", read_tree(large) | {"pytorch_model.bin": b"x"})
        monkeypatch.setenv("HF_ENDPOINT", server.api.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_TOKEN", "hf_a-secret")
        yield server
        server.close()

    def test_an_export_downloads_no_weights_and_keeps_its_commit(self, hub, view, cache, tmp_path):
        graftfs("export", "https://huggingface.co/org/name?key=a-secret", *CAST, "thin", "--thin")
        assert sum(request.sent for request in hub.take_requests()) < 100_000
        assert "secret" not in (tmp_path / "thin" / RECORD).read_text()
        hub.publish("org/name", read_tree(tmp_path / "model"))
        shutil.rmtree(cache)
        full = view("large", *CAST)
        assert view("thin") == full
        shutil.copytree("large", f"hf/hub/models--org--name/snapshots/{hub.commit}")
        assert view("thin") == full

    def test_run_downloads_for_its_command(self, hub, view, tmp_path):
        command = "env", "HF_HUB_OFFLINE=1", PROGRAM, "export", "{}", "out"
        graftfs("run", "org/name", "--thin", "--cache", "other", "--", *command)
        assert read_tree(tmp_path / "out") == view("large")
        assert "pytorch_model.bin" not in [request.name for request in hub.take_requests()]

    def test_a_thin_folder_on_the_hub_is_refused(self, hub, thin):
        hub.publish("org/thin", read_tree(thin))
        assert "is a thin folder" in refusal("ls", "org/thin")
