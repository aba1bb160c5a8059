import hashlib
import json
import os

import pytest
from harness import (
    graftfs,
    random_bf16,
    read_tensors,
    read_tree,
    refusal,
    report,
    write_model,
    write_recipe,
)
from shards import FIRST, SECOND


@pytest.fixture
def model(tmp_path):
    shards = {"a.weight": random_bf16(1, 64, 64)}, {"b.weight": random_bf16(2, 64, 64)}
    return write_model(tmp_path / "model", *shards, config={"hidden_size": 64})


def records(folder):
    return {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in read_tree(folder).items()
    }


def sums(folder, line="{hash}  {name}\n"):
    return "".join(
        line.format(hash=record["sha256"], HASH=record["sha256"].upper(), name=name)
        for name, record in records(folder).items()
    )


def pinned(source, pins, pointer="", steps=()):
    """A recipe beside `source` that pins it to a text, or to a value as JSON."""
    file = source.parent / "pins"
    file.write_bytes((pins if isinstance(pins, str) else json.dumps(pins)).encode())
    recipe = {"from": {"path": source, "pins": f"pins{pointer}"}, "steps": list(steps)}
    return write_recipe(source.parent / "recipe.json", recipe)


def flip_last_byte(path):
    """Keeps the size and the modification time."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        last = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([last ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


FORMS = {
    "sha256sum": lambda model: sums(model),
    "windows": lambda model: "\ufeff" + sums(model, "{HASH} *{name}\r\n"),
    "find": lambda model: "# release 3\n\n" + sums(model, "{hash}  ./{name}\n").rstrip(),
    "from the parent": lambda model: sums(model, "{hash}  model/{name}\n"),
    "absolute": lambda model: sums(model, f"{{hash}}  {model}/{{name}}\n"),
    "tagged": lambda model: sums(model, "SHA256 ({name}) = {hash}\n"),
    "json": records,
    "json with a mark": lambda model: "\ufeff" + json.dumps(records(model)),
    "json hashes": lambda model: {name: pin["sha256"] for name, pin in records(model).items()},
}


@pytest.mark.parametrize("form", FORMS)
def test_pins_pass_sound_files_and_catch_one_changed_bit(model, tmp_path, form):
    recipe = pinned(model, FORMS[form](model))
    graftfs("export", recipe, tmp_path / "sound")
    assert read_tree(tmp_path / "sound") == read_tree(model)

    flip_last_byte(model / SECOND)
    message = refusal("export", recipe, tmp_path / "changed")
    assert SECOND in message and records(model)[SECOND]["sha256"] in message
    assert not (tmp_path / "changed").exists()


def test_pointer_selects_the_pins(model, tmp_path):
    manifest = {"version": 1, "artifacts": records(model)}
    graftfs("export", pinned(model, manifest, "#/artifacts"), tmp_path / "out")
    assert "FILE#/key" in refusal("plan", pinned(model, manifest))
    assert "nothing at #/files" in refusal("plan", pinned(model, manifest, "#/files"))


def test_plan_checks_sizes_only(model):
    pins = records(model)
    flip_last_byte(model / FIRST)
    graftfs("plan", pinned(model, pins))
    pins[FIRST]["size"] += 1
    message = refusal("plan", pinned(model, pins))
    assert FIRST in message and str(pins[FIRST]["size"]) in message


@pytest.mark.parametrize("lacking", ["pin", "file"])
def test_only_a_shard_that_is_used_must_be_there_and_pinned(model, tmp_path, lacking):
    pins, expected = records(model), {"a.weight": read_tensors(model)["a.weight"]}
    if lacking == "pin":
        del pins[SECOND]
    else:
        (model / SECOND).unlink()
    graftfs("export", pinned(model, pins, steps=[{"keep": "a.*"}]), tmp_path / "out")
    assert read_tensors(tmp_path / "out") == expected
    message = refusal("export", pinned(model, pins), tmp_path / "all")
    assert SECOND in message and ("no pin" in message) == (lacking == "pin")


def test_weights_in_another_form_need_a_pin_while_they_are_shown(model, tmp_path):
    pins = records(model)
    (model / "pytorch_model.bin").write_bytes(b"pickle")
    assert "pytorch_model.bin" in refusal("export", pinned(model, pins), tmp_path / "out")
    graftfs("export", pinned(model, pins, steps=[{"keep": "a.*"}]), tmp_path / "out")


def test_other_files_are_checked_if_they_are_pinned(model, tmp_path):
    recipe = pinned(model, records(model))
    (model / "README.md").write_text("not pinned")
    graftfs("export", recipe, tmp_path / "out")
    (model / "config.json").write_text(json.dumps({"hidden_size": 65}, indent=2))
    assert "config.json" in refusal("export", recipe, tmp_path / "changed")
    (model / "config.json").unlink()
    assert "config.json" in refusal("export", recipe, tmp_path / "missing")


def test_sums_that_list_themselves_and_a_single_file(model, tmp_path):
    (model / "SHA256SUMS").touch()
    (model / "SHA256SUMS").write_text(sums(model))
    for number, path in enumerate([model, model / FIRST]):
        recipe = {"from": {"path": path, "pins": model / "SHA256SUMS"}}
        graftfs("export", write_recipe(tmp_path / "r.json", recipe), tmp_path / f"out{number}")
    flip_last_byte(model / FIRST)
    assert "SHA-256" in refusal("export", tmp_path / "r.json", tmp_path / "changed")


@pytest.mark.parametrize(
    "pins, cause",
    [
        ("", "no pins"),
        (f"{'0' * 64}  a\n{'0' * 32}  b\n", "pins:2"),
        (f"{'0' * 64}  a\n{'1' * 64}  ./a\n", "twice"),
        ({FIRST: {"sha256": "0" * 64, "size": -1}}, "size"),
        ({FIRST: {"size": 1}}, "sha256"),
        ([], "object"),
        ({"other.safetensors": "0" * 64}, "none of"),
    ],
)
def test_bad_pin_files_are_refused(model, pins, cause):
    assert cause in refusal("plan", pinned(model, pins))


def bytes_read(*args):
    """What a command reads, as the kernel counts it for this process and its ended children."""

    def count():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    before = count()
    graftfs(*args)
    return count() - before


def test_a_checked_hash_is_remembered(tmp_path):
    tensors = {"small": random_bf16(1, 8), "large": random_bf16(2, 2048, 2048)}
    model = write_model(tmp_path / "model", tensors)
    size = (model / "model.safetensors").stat().st_size
    recipe = pinned(model, records(model), steps=[{"keep": "small"}])
    assert bytes_read("export", recipe, tmp_path / "first") > size
    assert bytes_read("export", recipe, tmp_path / "second") < size / 4
    assert bytes_read("verify", recipe) > size


@pytest.mark.parametrize("step", ["graft", "files"])
def test_verify_reports_the_pins_of_a_step_as_faults(model, tmp_path, step):
    (tmp_path / "pins").write_text(sums(model))
    source = {"path": model, "pins": "pins"}
    steps = {"graft": {"from": source, "tensors": "a.*"}, "files": {"from": source, "keep": "*"}}
    target = write_model(tmp_path / "target", {"own": random_bf16(3, 8)})
    recipe = write_recipe(tmp_path / "r.json", {"from": target, "steps": [{step: steps[step]}]})
    graftfs("verify", recipe)
    flip_last_byte(model / FIRST)
    [fault] = report("verify", recipe, status=1)["faults"]
    assert (fault["kind"], fault["file"]) == ("pin", str(model / FIRST))
