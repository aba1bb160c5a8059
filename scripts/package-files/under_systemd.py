"""Takes the unit through start, reload, crash, upgrade and stop. systemd must be PID 1."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

UNIT, MOUNT, RECIPE = "graftfs@chat", Path("/run/graftfs/chat"), Path("/etc/graftfs/chat.yaml")
AS_USER = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
USERS_MOUNT = "/tmp/a user's mount"


def run(*words: object) -> str:
    return subprocess.check_output(list(map(str, words)), text=True, timeout=120).strip()


def unit(name: str) -> str:
    return run("systemctl", "show", "--value", "--property", name, UNIT)


def status(folder: object = MOUNT, *prefix: str) -> Any:
    return json.loads(run(*prefix, "graftfs", "status", folder, "--json"))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, run("journalctl", "--unit", UNIT)
        time.sleep(0.1)


def first_shard(folder: Path) -> Path:
    return min(folder.glob("*.safetensors"))


def save_recipe(scheme: str) -> bytes:
    """Returns the first shard that it gives."""
    RECIPE.write_text(f"{{from: /models/base, steps: [quantize: {scheme}]}}")
    run("graftfs", "export", RECIPE, "/tmp/export", "--force", "--cache-size=0")
    return first_shard(Path("/tmp/export")).read_bytes()


def read_afresh(fd: int) -> bytes:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    return os.pread(fd, 1 << 30, 0)


def runs_installed_program(server: int) -> bool:
    return os.path.samefile(f"/proc/{server}/exe", "/usr/bin/graftfs")


def main() -> None:
    os.mkdir("/models")
    run("python3", "/src/scripts/demo-files/make_models.py", "/models")
    RECIPE.parent.mkdir()
    save_recipe("fp8")
    run("systemctl", "start", UNIT)
    keeper = status()["pid"]
    assert unit("MainPID") == str(keeper) and unit("OOMPolicy") == "continue"

    expected = save_recipe("mlx-q4")
    run("systemctl", "reload", UNIT)
    shard = os.open(first_shard(MOUNT), os.O_RDONLY)
    assert read_afresh(shard) == expected

    os.kill(status()["server_pid"], signal.SIGKILL)
    assert read_afresh(shard) == expected and status()["restarts"] == 1
    wait_until(lambda: "ended by signal 9" in run("journalctl", "--unit", UNIT, "--priority=4"))

    run(*AS_USER, "mkdir", USERS_MOUNT)
    run(*AS_USER, "graftfs", "mount", "/models/base", USERS_MOUNT, "--cache-size=0")
    run("dpkg", "--install", *Path("/").glob("graftfs_*.deb"))
    for now, restarts in ((status(), 2), (status(USERS_MOUNT, *AS_USER), 1)):
        assert now["restarts"] == restarts and runs_installed_program(now["server_pid"])
    run(*AS_USER, "graftfs", "unmount", USERS_MOUNT)
    assert read_afresh(shard) == expected
    assert (unit("MainPID"), unit("NRestarts")) == (str(keeper), "0")

    os.kill(keeper, signal.SIGKILL)
    wait_until(lambda: unit("NRestarts") == "1" and unit("ActiveState") == "active")
    assert first_shard(MOUNT).read_bytes() == expected

    last = status()
    run("systemctl", "stop", UNIT)
    assert unit("Result") == "success" and not os.path.ismount(MOUNT)
    assert not any(os.path.exists(f"/proc/{last[key]}") for key in ("pid", "server_pid"))


if __name__ == "__main__":
    main()
