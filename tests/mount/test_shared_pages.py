"""The preload library, which maps and reads the files behind a view directly."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import (
    PRELOAD,
    ROOT,
    graftfs,
    mount_status,
    mounted,
    random_bf16,
    read_tree,
    write_model,
    write_recipe,
)
from mounts import (
    MIB,
    Q4,
    RENAME,
    as_user,
    exported,
    largest_shard,
    layered_model,
    shared_host,
    shell,
    view_status,
    wait_until,
)

pytestmark = pytest.mark.concurrent

NOBODY = 65534
PRELOADED = {"LD_PRELOAD": str(PRELOAD)}

# For each line that it is given, it maps or reads the file, and prints whether it equals another.
COMPARER = """
import errno, mmap, os, sys
fd, expected = os.open(sys.argv[1], os.O_RDONLY), open(sys.argv[2], "rb").read()
for line in sys.stdin:
    try:
        if line == "map\\n":
            found = mmap.mmap(fd, 0, access=mmap.ACCESS_COPY)[:]
        else:
            found = b"".join(os.pread(fd, 1 << 20, at) for at in range(0, len(expected), 1 << 20))
        print(found == expected, flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""


def preloaded_python(code, *args):
    command = ["env", f"LD_PRELOAD={PRELOAD}", sys.executable, "-Sc", code, *args]
    return subprocess.Popen(
        map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def uneven_model(folder):
    """Without `odd`, what follows it is no longer where it was within its pages."""
    rows = {"a": 300, "even": 2, "b": 260, "small": 8, "odd": 1, "c": 200}
    tensors = {f"model.{n}.up_proj.weight": random_bf16(r, r, 1024) for n, r in rows.items()}
    return write_model(folder, tensors, config={"model_type": "llama"})


@pytest.mark.parametrize(
    ("steps", "is_warm", "shares"),
    [
        (RENAME, False, True),
        (("--strip", "*.even.*", "--strip", "*.odd.*"), False, True),
        ((), False, True),
        (("--cast", "f32"), True, True),
        (("--cast", "f32"), False, False),
    ],
    ids=["renamed", "stripped", "whole", "cached", "computed"],
)
def test_random_mappings_and_reads_equal_the_export_without_privilege(steps, is_warm, shares):
    with shared_host() as (folder, enter):
        model, home = uneven_model(folder / "model"), folder / "home"
        home.mkdir()
        shutil.copy(ROOT / "tests" / "random_reader.py", home)
        graftfs("export", model, home / "out", *steps)
        shell("chown", "-R", NOBODY, home)
        before, flags = read_tree(model), (*steps, "--cache", home / "cache")
        user = (*enter, *as_user(NOBODY), "graftfs")
        if is_warm:
            shell(*user, "warm", model, *flags)
        reader = ("/usr/bin/python3", home / "random_reader.py", "{}", home / "out", 1)
        [view] = json.loads(shell(*user, "run", model, *flags, "--no-warm", "--", *reader).stdout)[
            "views"
        ]
        assert view["passthrough_opens"] == view["errors"] == 0
        if shares:
            assert (
                min(view["shared_pages"][key] for key in ("mapped_bytes", "read_bytes")) > 8 * MIB
            )
        assert read_tree(model) == before


def test_random_mappings_and_reads_equal_the_export_as_the_mounts_owner(tmp_path):
    model = uneven_model(tmp_path / "model")
    graftfs("export", model, tmp_path / "out", *RENAME)
    reader = (sys.executable, "-S", ROOT / "tests" / "random_reader.py", "{}", tmp_path / "out", 2)
    [view] = json.loads(graftfs("run", model, *RENAME, "--", *reader).stdout)["views"]
    assert view["shared_pages"]["mapped_bytes"] > 8 * MIB


@pytest.fixture
def renamed(tmp_path, mnt):
    """A source shard of 8 MiB, and a reader of its renamed view."""
    model = layered_model(tmp_path / "model", layers=1)
    graftfs("export", model, tmp_path / "out", *RENAME)
    with (
        mounted(model, mnt, *RENAME, "-o", "settle=600"),
        preloaded_python(COMPARER, largest_shard(mnt), largest_shard(tmp_path / "out")) as reader,
    ):
        yield largest_shard(model), reader


@pytest.mark.parametrize("way", ["map", "read"])
def test_the_mount_serves_little_but_the_header_and_status_says_so(renamed, mnt, way):
    assert "LD_PRELOAD=" in graftfs("status", mnt).stdout
    assert ask(renamed[1], way) == "True"
    view = view_status(mnt)
    assert view["bytes_served"] < MIB // 4
    assert view["shared_pages"]["mapped_bytes" if way == "map" else "read_bytes"] > 7 * MIB
    assert "8.4 MB" in graftfs("status", mnt).stdout.partition("shared pages")[2].split("\n")[0]


@pytest.mark.parametrize("way", ["map", "read"])
@pytest.mark.parametrize("event", ["replaced", "deleted", "moved", "chmod"])
def test_only_the_planned_file_is_ever_used(renamed, mnt, event, way):
    source, reader = renamed
    assert ask(reader, "read") == "True"
    if event == "replaced":
        other = source.with_name("other")
        other.write_bytes(bytes(source.stat().st_size))
        shutil.copystat(source, other)
        other.rename(source)
        # The name that the kernel gives a file that has none.
        shutil.copy2(source, f"{source} (deleted)")
    actions = {
        "deleted": source.unlink,
        "moved": lambda: source.rename(source.with_name("moved")),
        "chmod": lambda: source.chmod(0o400),
    }
    actions.get(event, lambda: None)()
    assert [ask(reader, way), ask(reader, "map")] == ["True", "True"]
    shared = view_status(mnt)["shared_pages"]
    assert (shared["mapped_bytes"] > 0) == (event in ("moved", "chmod"))
    if event in ("replaced", "deleted"):
        assert (
            source.name in shared["last_refusal"] and "not shared" in graftfs("status", mnt).stdout
        )


def test_a_read_of_a_source_that_was_written_fails(renamed):
    source, reader = renamed
    assert ask(reader, "read") == "True"
    with open(source, "r+b") as file:
        file.seek(5 * MIB)
        file.write(b"changed")
    assert ask(reader, "read") == "EIO"


def test_a_reader_who_may_not_open_the_source_stays_with_the_mount():
    with shared_host() as (folder, enter):
        (folder / "private").mkdir(0o700)
        model, mnt = layered_model(folder / "private" / "model", layers=1), folder / "mnt"
        graftfs("export", model, folder / "out", *RENAME)
        mnt.mkdir()
        shell(*enter, "graftfs", "mount", model, mnt, *RENAME, "-o", "allow_other")
        try:
            reader = ("env", f"LD_PRELOAD={folder}/tools/{PRELOAD.name}", "/usr/bin/python3", "-c")
            files = [place / "model.safetensors" for place in (mnt, folder / "out")]
            done = shell(*enter, *as_user(NOBODY), *reader, COMPARER, *files, input="map\nread\n")
            assert done.stdout.split() == ["True", "True"]
            assert "Permission denied" in shell(*enter, "graftfs", "status", mnt).stdout
        finally:
            shell(*enter, "graftfs", "unmount", mnt)


def test_nopassthrough_turns_it_off(model, mnt):
    show = ("--", "sh", "-c", 'echo "$LD_PRELOAD"')
    asan_options = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    others = {"env": os.environ | {"LD_PRELOAD": "libm.so.6", "ASAN_OPTIONS": asan_options}}
    assert graftfs("run", model, *show, **others).stdout == f"libm.so.6:{PRELOAD}\n"
    assert graftfs("run", model, "-o", "nopassthrough", *show).stdout == "\n"
    with mounted(model, mnt, *RENAME, "-o", "nopassthrough"):
        shard = largest_shard(mnt)
        with preloaded_python(COMPARER, shard, shard) as reader:
            assert [ask(reader, "map"), ask(reader, "read")] == ["True", "True"]
        assert not mount_status(mnt)["shared_pages"]["enabled"]
        assert not any(view_status(mnt)["shared_pages"].values())


HOLDER = """
import ctypes, os, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
fd = os.open(sys.argv[1], os.O_RDONLY)
expected = os.pread(fd, 100, 2 << 20)
starts = [libc.mmap(None, 4 << 20, 1, 2, fd, 0) for _ in range(int(sys.argv[2]))]
os.close(fd)
assert all(ctypes.string_at(start + (2 << 20), 100) == expected for start in starts)
print(open("/proc/self/maps").read().count(sys.argv[3]), flush=True)
input()
"""


def test_a_reload_waits_for_a_mapping_that_is_all_the_sources(model, mnt, tmp_path):
    steps = [{"rename": {"model.*": "m.*"}}]
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "steps": steps})
    with mounted(recipe, mnt, "-o", "settle=1"):
        with preloaded_python(HOLDER, largest_shard(mnt), 1, model) as holder:
            assert holder.stdout.readline() == "1\n"
            write_recipe(recipe, {"from": model})
            assert "in use" in graftfs("reload", mnt).stdout
            ask(holder, "")
        wait_until(lambda: view_status(mnt)["generation"] > 1)


def test_the_number_of_added_mappings_is_limited(model, mnt):
    with (
        mounted(model, mnt, *RENAME),
        preloaded_python(HOLDER, largest_shard(mnt), 4200, model) as holder,
    ):
        assert holder.stdout.readline() == "4096\n"
        ask(holder, "")


def test_a_streaming_reader_leaves_nothing_computed_in_the_mounts_page_cache(model, mnt, tmp_path):
    [(name, content)] = [item for item in exported(model, *Q4).items() if len(item[1]) > MIB]
    with mounted(model, mnt, *Q4):
        words = (f"if={mnt / name}", f"of={tmp_path / 'copy'}", "bs=16M")
        shell("dd", *words, env=os.environ | PRELOADED)
        assert bool((tmp_path / "copy").read_bytes() == content)
        assert view_status(mnt)["bytes_served"] == len(content)
        # Whichever way this open is served, it must not find the bytes in the mount's own pages.
        assert bool((mnt / name).read_bytes() == content)
        view = view_status(mnt)
        reads_directly = [int(n) for n in re.findall(r"\d+", os.uname().release)[:2]] >= [6, 9]
        if view["passthrough_opens"] == 0:
            assert view["bytes_served"] == (2 if reads_directly else 1) * len(content)


def test_it_needs_only_libc():
    needed = [
        line for line in shell("readelf", "-d", PRELOAD).stdout.splitlines() if "NEEDED" in line
    ]
    assert [line.split()[-1] for line in needed] == ["[libc.so.6]"]


MUSL_PROGRAM = """
int open(const char*, int), read(int, void*, long), write(int, const void*, long);
void exit(int);
static char bytes[1 << 20];
__attribute__((force_align_arg_pointer)) void _start(void) {
  exit(write(1, bytes, read(0, bytes, sizeof bytes)) != sizeof bytes);
}
"""


def test_a_program_of_musl_runs_and_reads_the_right_bytes(model, tmp_path):
    [musl] = Path("/lib").glob("*-linux-musl/libc.so")
    program = tmp_path / "head"
    linking = ["-nostdlib", "-fPIE", "-pie", musl, f"-Wl,--dynamic-linker={musl}"]
    shell("gcc", "-x", "c", "-", "-x", "none", *linking, "-o", program, input=MUSL_PROGRAM)
    script = f"{program} < {{}}/model.safetensors > {tmp_path}/start"
    graftfs("run", model, *RENAME, "--shard-size", "1GB", "--", "sh", "-c", script)
    expected = exported(model, *RENAME, "--shard-size", "1GB")["model.safetensors"]
    assert (tmp_path / "start").read_bytes() == expected[: 1 << 20]
