"""Mounts by, and for, users other than root."""

import contextlib
import hashlib
import json
import os

import needs
import pytest
from harness import graftfs, mounted, random_bf16, read_tree, write_model, write_recipe
from mounts import Q4, as_user, exported, layered_model, shared_host, shell

# fusermount3 needs an owner with a name: these are Debian's nobody and daemon.
OWNER, OTHER = 65534, 1


class Host:
    def __init__(self, folder, enter):
        self.enter = enter
        self.model = layered_model(folder / "model", layers=2, rows=256)
        self.mnt, self.cache = folder / "home" / "mnt", folder / "home" / "cache"
        self.mnt.mkdir(parents=True)
        shell("chown", "-R", f"{OWNER}:{OWNER}", folder / "home", self.model)

    def run(self, uid, *command, **options):
        return shell(*self.enter, *as_user(uid), *command, **options)

    @contextlib.contextmanager
    def mounted(self, *flags):
        self.run(OWNER, "graftfs", "mount", self.model, self.mnt, "--cache", self.cache, *flags)
        try:
            yield
        finally:
            self.run(OWNER, "graftfs", "unmount", self.mnt)

    def can_read(self, uid, name):
        return self.run(uid, "sha256sum", self.mnt / name, status=None).returncode == 0


@pytest.fixture
def host():
    with shared_host() as (folder, enter):
        yield Host(folder, enter)


def test_an_unprivileged_mount_is_its_owners_alone(host):
    with host.mounted(*Q4):
        for name, content in exported(host.model, *Q4).items():
            found = host.run(OWNER, "sha256sum", host.mnt / name).stdout
            assert found.startswith(hashlib.sha256(content).hexdigest())
        status = json.loads(host.run(OWNER, "graftfs", "status", host.mnt, "--json").stdout)
        assert not status["passthrough"]["enabled"] and status["passthrough"]["reason"]
        assert not host.can_read(OTHER, "config.json") and not host.can_read(0, "config.json")
    assert host.run(OWNER, "ls", host.mnt).stdout == ""
    assert host.run(OTHER, "ls", "-R", host.cache, status=2)


def test_harmless_changes_to_another_users_source(host):
    shell("chown", "-R", "0:0", host.model)
    with host.mounted(*Q4, "-o", "settle=600"):
        shell("chmod", "-R", "a+r", host.model)
        shell("cp", "-al", host.model, host.model.with_name("snapshot"))
        assert all(host.can_read(OWNER, name) for name in exported(host.model, *Q4))


@pytest.mark.skipif(needs.SANITIZED, reason="a sanitizer needs threads too")
def test_a_limit_on_threads_gives_a_mount_or_an_error_that_names_it(host):
    # A user of its own, since the limit counts all of a user's threads.
    uid, names = 2, exported(host.model, *Q4)
    shell("chown", "-R", uid, host.mnt.parent)
    check = 'cd "$0" && exec sha256sum ' + " ".join(names)
    outcomes = set()
    for limit in (*range(1, 33), 64):
        done = host.run(
            uid, "prlimit", f"--nproc={limit}", "graftfs", "mount", host.model, host.mnt, *Q4,
            "--cache", host.cache, "--threads", 2, status=None,
        )  # fmt: skip
        outcomes.add(done.returncode)
        if done.returncode != 0:
            assert "ulimit -u" in done.stderr, (limit, done.stderr)
            assert host.run(uid, "ls", host.mnt).stdout == ""
            continue
        try:
            found = host.run(uid, "sh", "-c", check, host.mnt).stdout
        finally:
            host.run(uid, "graftfs", "unmount", host.mnt)
        assert all(hashlib.sha256(content).hexdigest() in found for content in names.values())
    assert outcomes == {0, 2}


def test_an_unprivileged_user_clears_a_dead_mount(host):
    host.run(OWNER, "graftfs", "mount", host.model, host.mnt, "--cache", host.cache)
    status = json.loads(host.run(OWNER, "cat", host.mnt / ".graftfs" / "status.json").stdout)
    os.kill(status["pid"], 9)
    with host.mounted():
        assert host.can_read(OWNER, "config.json")


def test_an_unprivileged_mount_outlives_its_server(host):
    with host.mounted(*Q4, "-o", "auto_unmount"):
        status = json.loads(host.run(OWNER, "graftfs", "status", host.mnt, "--json").stdout)
        expected = hashlib.sha256(exported(host.model, *Q4)["config.json"]).hexdigest()
        shell("chmod", "0", *host.model.iterdir())
        os.kill(status["server_pid"], 9)
        host.run(OWNER, "graftfs", "restart", host.mnt)
        assert host.run(OWNER, "sha256sum", host.mnt / "config.json").stdout.startswith(expected)
        assert all(host.can_read(OWNER, name) for name in exported(host.model, *Q4))


def test_only_its_owner_or_root_may_restart_a_mount(host):
    with host.mounted("-o", "allow_other"):
        assert "not permitted" in host.run(OTHER, "graftfs", "restart", host.mnt, status=2).stderr
        host.run(0, "graftfs", "restart", host.mnt)


def test_others_get_what_the_modes_of_the_inputs_allow(host):
    (host.model / "model-00002-of-00002.safetensors").chmod(0o600)
    with host.mounted("-o", "allow_other", "--rename", "*.1.*=*.one.*"):
        assert host.can_read(OTHER, "model-00001-of-00002.safetensors")
        assert not host.can_read(OTHER, "model-00002-of-00002.safetensors")
        assert not host.can_read(OTHER, ".graftfs/tensors/model.layers.one.norm.weight.npy")
        assert host.can_read(OWNER, "model-00002-of-00002.safetensors")
        host.run(OTHER, "graftfs", "reload", host.mnt, status=2)
    with host.mounted("-o", f"allow_other,gid={OTHER},umask=027"):
        assert host.can_read(OTHER, "model-00002-of-00002.safetensors")
        assert not host.can_read(OTHER + 1, "config.json")


@pytest.mark.root
def test_links_out_of_the_source_are_not_shown_to_others(tmp_path, mnt):
    model = layered_model(tmp_path / "model", layers=1, rows=8)
    (tmp_path / "private").write_text("mine")
    (model / "notes.txt").symlink_to(tmp_path / "private")
    with mounted(model, mnt):
        assert (mnt / "notes.txt").read_text() == "mine"
    assert "notes.txt" in graftfs("mount", model, mnt, "-o", "allow_other").stderr
    assert not (mnt / "notes.txt").exists()


def test_a_tensor_name_stays_inside_the_view(tmp_path, mnt):
    names = ["../up", f"{tmp_path}/absolute", "a/../../b", "..", ".", "new\nline", "%2F"]
    model = write_model(tmp_path / "model", {name: random_bf16(0, 2) for name in names})
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "output": {"container": "npy"}})
    (tmp_path / "deep").mkdir()
    before = set(tmp_path.rglob("*"))
    graftfs("export", recipe, tmp_path / "deep" / "out", "--cache-size", "0")
    made = set(tmp_path.rglob("*")) - before - {tmp_path / "deep" / "out"}
    assert len(made) == len(names) and {path.parent for path in made} == {tmp_path / "deep" / "out"}
    with mounted(recipe, mnt):
        assert read_tree(mnt) == read_tree(tmp_path / "deep" / "out")


def test_a_snapshot_keeps_the_files_that_lie_in_the_hubs_shared_blobs(source, mnt, tmp_path):
    snapshot = tmp_path / "hub" / "models--org--m" / "snapshots" / "commit"
    shared = tmp_path / "hub" / "blobs" / "ab"
    for folder in (snapshot.parent, shared):
        folder.mkdir(parents=True)
    source.rename(snapshot)
    (snapshot / "config.json").rename(shared / "abcd")
    (snapshot / "config.json").symlink_to(shared / "abcd")
    for is_marked in (False, True):
        if is_marked:
            (shared.parent / ".huggingface-shared-blobs").write_text("1\n")
        with mounted(snapshot, mnt, "-o", "allow_other"):
            assert (mnt / "config.json").exists() == is_marked
