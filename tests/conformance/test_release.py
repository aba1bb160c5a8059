"""A release in GGUF: its names, and its way from a mount to the Hub."""

import hashlib
import re
import shutil

import gguf
import graftfs as library
import huggingface_hub
import llama_cpp
import pytest
from gguf_models import edit_config, shared_family
from harness import ROOT, graftfs, mounted, read_config, read_tree, write_recipe
from hub_server import Hub

MIXES = ["q8_0", "q5_k_m", "q4_k_m", "iq4_xs", "q3_k_m", "q2_k"]
SNAPSHOT = "models--org--Tiny-1B/snapshots/" + "0123456789" * 4


@pytest.fixture
def copy_of(tmp_path_factory, tmp_path):
    def copy(path, family="llama-2"):
        return shutil.copytree(
            shared_family(tmp_path_factory.getbasetemp(), family), tmp_path / path
        )

    return copy


def converted(target, out):
    graftfs("export", target, out, "--force")
    return out


def name_in(path):
    return gguf.GGUFReader(path).fields["general.name"].contents()


@pytest.mark.parametrize(
    ("path", "card", "config", "name"),
    [
        (SNAPSHOT, "model_name: Other", None, "Tiny-1B"),
        ("Tuned", "model-index: [{name: Tuned Chat}]", "org/Older", "Tuned Chat"),
        ("model", "model_name: /home/ann/x", "org/Older", "Older"),
        ("Tuned", "{", "/home/ann/older", "Tuned"),
        ("Tuned/checkpoints/checkpoint-500", None, None, "Tuned-checkpoint-500"),
        ("home/ann/checkpoint-500", None, None, "llama"),
        ("Tuned/" + "0123456789" * 4, None, None, "llama"),
    ],
)
def test_the_name_is_that_of_the_model(copy_of, tmp_path, path, card, config, name):
    model = copy_of(path)
    if card:
        (model / "README.md").write_text(f"---\n{card}\n---\n")
    edit_config(model, lambda settings: settings.update(_name_or_path=config))
    assert name_in(converted(model, tmp_path / "out.gguf")) == name


@pytest.mark.parametrize(("family", "name"), [("llama-2", "Delphi3-Phi-3"), ("phi-3", "Tuned")])
def test_a_name_does_not_change_the_tokens(copy_of, tmp_path, family, name):
    named = converted(copy_of(name, family), tmp_path / "named.gguf")
    plain = converted(copy_of("model", family), tmp_path / "plain.gguf")
    assert name_in(named).startswith(name[:5])
    text = "<|im_start|>  a <|im_end|>\n b"
    assert llama_cpp.token_ids(named, text) == llama_cpp.token_ids(plain, text)


def test_thin_folders_and_pins_outlast_a_new_name(copy_of, tmp_path):
    model, thin = copy_of("Tuned"), tmp_path / "thin"
    lines = [f"{hashlib.sha256(data).hexdigest()}  {n}\n" for n, data in read_tree(model).items()]
    (tmp_path / "pins").write_text("".join(lines))

    def pinned(folder):
        recipe = write_recipe(tmp_path / "r.json", {"from": {"path": folder, "pins": "./pins"}})
        return converted(recipe, tmp_path / "pinned.gguf").read_bytes()

    before = pinned(model)
    graftfs("export", model, thin, "--thin", "--quantize", "gguf-bf16")
    model.rename(tmp_path / "Renamed")
    assert pinned(tmp_path / "Renamed") == before
    model.symlink_to("Renamed")
    graftfs("export", thin, tmp_path / "full")
    assert name_in(tmp_path / "full" / "model.gguf") == "Tuned"


@pytest.mark.usefixtures("package")
def test_the_library_opens_a_view_that_has_a_folder(copy_of):
    model = copy_of("Tuned")
    with library.open({"from": str(model), "output": {"folder": "a/b", "card": True}}) as view:
        assert read_config(view.folder) == read_config(model)


@pytest.fixture
def hub(monkeypatch):
    # The mock takes large files as Git LFS does, and not through Xet.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = Hub()
    yield server
    server.close()


def test_the_example_is_uploaded_from_its_mount(copy_of, hub, tmp_path, mnt, monkeypatch):
    model, imatrix = copy_of("Tuned"), tmp_path / "imatrix.gguf"
    (model / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: org/Base\n---\n")
    (model / "LICENSE").write_text("terms")
    (model / "NOTICE").write_text("notice")
    whole = converted(model, tmp_path / "whole.gguf")
    text = ["-f", ROOT / "bench" / "perplexity.txt", "-c", 64, "--chunks", 2, "-t", 1]
    llama_cpp.run("llama-imatrix", "-m", whole, *text, "-o", imatrix)
    monkeypatch.setenv("MODEL", str(model))
    monkeypatch.setenv("IMATRIX", str(imatrix))
    recipe, out = ROOT / "examples" / "release.yaml", tmp_path / "out"
    with mounted(recipe, mnt):
        api = huggingface_hub.HfApi(endpoint=hub.api.url, token="hf_mock")
        commit = api.upload_folder(repo_id="me/Tuned-GGUF", folder_path=mnt)

    received = hub.commits[commit.oid]
    assert set(received) == {"README.md", "LICENSE", "NOTICE", *(f"Tuned-{q}.gguf" for q in MIXES)}
    for flags in ([], ["--force"]):
        graftfs("export", recipe, out, "--cache-size", 0, *flags)
    assert [name for name, data in read_tree(out).items() if received[name] != data] == []
    assert not any(str(tmp_path).encode() in data for data in received.values())

    card = huggingface_hub.ModelCard(received["README.md"].decode())
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "org/Base")
    assert card.data.tags == ["gguf", "graftfs", "imatrix"]
    assert re.findall(r"`(\S+\.gguf)` \| `gguf-(\w+)` \|.*\| (\d+) \|", card.text) == [
        (f"Tuned-{q}.gguf", q, str(len(received[f"Tuned-{q}.gguf"]))) for q in MIXES
    ]
    llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "q4_k_m", "--imatrix", imatrix)
    graftfs("export", recipe, tmp_path / "one.gguf", "--view", "q4_k_m")
    assert (tmp_path / "one.gguf").read_bytes() == received["Tuned-q4_k_m.gguf"]
    assert llama_cpp.read(tmp_path / "one.gguf")[1] == llama_cpp.read(tmp_path / "theirs.gguf")[1]
