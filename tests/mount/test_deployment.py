"""What fstab, systemd and a Kubernetes sidecar ask of a mount."""

import configparser
import os
import re
import signal
import socket
import subprocess

import needs
import pytest
from harness import PROGRAM, ROOT, is_mounted, mount_status, mounted, refusal, write_recipe
from mounts import (
    Q4,
    differing,
    disk,
    largest_shard,
    layered_model,
    namespace,
    shared_host,
    shell,
    view_status,
)


def test_an_fstab_line_mounts_and_unmounts(model, quantized, mnt, tmp_path):
    recipe = write_recipe(tmp_path / "r.json", {"from": model, "steps": [{"quantize": "mlx-q4"}]})
    options = f"allow_other,nofail,_netdev,x-systemd.automount,cache={tmp_path}/mine,cache_size=1G"
    (tmp_path / "fstab").write_text(f"{recipe} {mnt} fuse.graftfs {options} 0 0\n")
    with shared_host() as (folder, enter):
        # mount(8) resets PATH for its helpers.
        shell(*enter, "mount", "--bind", folder / "tools", "/usr/local/bin")
        for _ in ("mounts", "finds it mounted"):
            shell(*enter, "mount", "--fstab", tmp_path / "fstab", "--all")
        found = shell(*enter, "cat", mnt / "config.json").stdout
        assert str(tmp_path / "mine") in shell(*enter, "graftfs", "status", mnt, "--json").stdout
        shell(*enter, "umount", mnt)
        assert shell(*enter, "ls", mnt).stdout == ""
        shell(*enter, "mount", "-t", "fuse.graftfs", model, mnt, "-o", "cache_size=0")
        assert "config.json" in shell(*enter, "ls", mnt).stdout
        shell(*enter, "umount", mnt)
    assert found.encode() == quantized["config.json"]


def test_systemd_is_told_once_the_mount_answers_and_gets_levels(model, quantized, mnt, tmp_path):
    log = tmp_path / "journal"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener, open(log, "w") as stream:
        listener.bind(str(tmp_path / "notify"))
        listener.settimeout(60)
        told = {
            "NOTIFY_SOCKET": listener.getsockname(),
            "JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}",
        }
        command = [PROGRAM, "mount", "-f", model, mnt, *Q4]
        with subprocess.Popen(command, env=os.environ | told, stderr=stream) as daemon:
            try:
                assert listener.recv(100) == b"READY=1"
                assert mount_status(mnt)["pid"] == daemon.pid
                assert differing(mnt, quantized) == []
            finally:
                daemon.send_signal(signal.SIGTERM)
            assert daemon.wait(60) == 0
    assert not is_mounted(mnt)
    assert log.read_text().startswith("<6>serving")


def test_a_sidecars_mount_reaches_a_reader_in_another_namespace(model, quantized, tmp_path):
    with disk(tmp_path / "volume", "-t", "tmpfs", "--make-shared", "tmpfs") as volume:
        (volume / "model").mkdir()
        bidirectional, host_to_container = ("--propagation=unchanged",), ("--propagation=slave",)
        with namespace(*bidirectional) as sidecar, namespace(*host_to_container) as server:
            probe = (*server, "cat", volume / "model" / "config.json")
            for _ in ("starts", "restarts"):
                shell(*probe, status=1)
                shell(*sidecar, PROGRAM, "mount", model, volume / "model", *Q4, "-o", "allow_other")
                try:
                    assert shell(*probe).stdout.encode() == quantized["config.json"]
                finally:
                    shell(*sidecar, PROGRAM, "unmount", volume / "model")


def test_overlayfs_can_sit_on_a_mount(model, quantized, mnt, tmp_path):
    for name in ("upper", "work"):
        (tmp_path / name).mkdir()
    layers = f"lowerdir={mnt},upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    with (
        mounted(model, mnt, *Q4),
        disk(tmp_path / "top", "-t", "overlay", "-o", layers, "x") as top,
    ):
        (top / "config.json").write_text("{}")
        assert differing(top, quantized | {"config.json": b"{}"}) == []


def test_a_source_on_overlayfs_is_still_passed_through(model, mnt, tmp_path):
    (tmp_path / "empty").mkdir()
    layers = f"lowerdir={model}:{tmp_path}/empty"
    with disk(tmp_path / "top", "-t", "overlay", "-o", layers, "x") as top, mounted(top, mnt):
        largest_shard(mnt).read_bytes()
        assert view_status(mnt)["passthrough_opens"] == mount_status(mnt)["passthrough"]["enabled"]


@pytest.mark.root
def test_generic_mount_options(model, quantized, mnt):
    label = 'context="system_u:object_r:container_file_t:s0:c1,c2"'
    # A kernel with SELinux on would judge the label itself.
    options = "nodiratime,lazytime,nosymfollow,X-mount.mkdir,comment=x"
    if not os.path.exists("/sys/fs/selinux/enforce"):
        options += "," + label
    with mounted(model, mnt, *Q4, "-o", options):
        assert differing(mnt, quantized) == []
        assert "nosymfollow" in shell("findmnt", "--output", "options", mnt).stdout
    assert "contxt" in refusal("mount", model, mnt, "-o", "contxt=a")


@pytest.mark.skipif(needs.SANITIZED, reason="that build is never installed")
def test_the_installed_program_starts_with_the_libraries_it_was_built_with(tmp_path):
    def libfuse_of(program):
        return re.search(r"libfuse\S+ => (\S+)", shell("ldd", program).stdout)[1]

    shell("cmake", "--install", PROGRAM.parent, env=os.environ | {"DESTDIR": str(tmp_path)})
    [installed] = tmp_path.glob("**/bin/graftfs")
    assert shell(installed, "--version").stdout == shell(PROGRAM, "--version").stdout
    assert libfuse_of(installed) == libfuse_of(PROGRAM)
    model = layered_model(tmp_path / "model", layers=1, rows=8)
    preloaded = shell(installed, "run", model, "--", "printenv", "LD_PRELOAD").stdout
    assert preloaded == f"{installed.parent.parent}/lib/graftfs/libgraftfs-preload.so\n"


def test_the_unit_starts_again_after_a_hub_outage(hub, mnt):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "packaging" / "graftfs@.service")
    hub.close()
    status = shell(PROGRAM, "mount", "-f", "hf://org/model", mnt, status=2).returncode
    assert unit["Service"]["Restart"] == "on-failure"
    assert str(status) not in unit["Service"].get("RestartPreventExitStatus", "")
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"


def test_the_examples_have_timeouts_and_tags():
    packaging = ROOT / "packaging"
    lines = re.findall(r"^/.*", (packaging / "fstab").read_text(), re.MULTILINE)
    assert lines and all("x-systemd.mount-timeout=" in line for line in lines)
    manifests = "".join(path.read_text() for path in packaging.glob("kubernetes/*.yaml"))
    images = re.findall(r"image: (.*)", manifests)
    assert f"graftfs:{shell(PROGRAM, '--version').stdout.split()[-1]}" in images
    assert all(re.search(r":v?\d", image) for image in images)
