"""What fstab, systemd and a Kubernetes sidecar ask of a mount."""

import os
import signal
import socket
import subprocess

from harness import PROGRAM, is_mounted, mount_status, write_recipe
from mounts import Q4, differing, disk, namespace, shared_host, shell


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
