"""How long readers wait for a new server."""

import json
import mmap
import os
import signal
from collections.abc import Sequence

from readers import shards_of
from rig import Rig, Run, timed

TIMES = 100


def replace_server(rig: Rig, target: Sequence[object], by_crash: bool) -> Run:
    """Without a keeper, the way to a new server is to mount again, which no open file survives."""

    def server() -> int:
        return int(json.loads((rig.mnt / ".graftfs" / "status.json").read_text())["server_pid"])

    def replace_and_read() -> None:
        for turn in range(TIMES):
            if by_crash:
                os.kill(old := server(), signal.SIGKILL)
                while server() == old:
                    continue
            else:
                rig.graftfs("unmount", rig.mnt)
                rig.graftfs("mount", *target, rig.mnt)
            with open(os.open(shard, os.O_RDONLY | os.O_DIRECT), "rb") as file:
                os.preadv(file.fileno(), [mmap.mmap(-1, 4096)], (turn + 1) * step)

    rig.reset(spare=False)
    rig.graftfs("mount", *target, rig.mnt)
    try:
        shard = max(shards_of(rig.mnt), key=os.path.getsize)
        step = shard.stat().st_size // (TIMES + 1) // 4096 * 4096
        return timed(replace_and_read)
    finally:
        rig.graftfs("unmount", "--force", rig.mnt)
