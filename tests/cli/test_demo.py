import os
import re

import needs
import pytest
from harness import PROGRAM, ROOT, SMOLLM_BASE
from mounts import shell


@pytest.mark.parametrize("model", ["made", "folder", "hub"])
def test_the_demo_shows_the_cache_filling(model, request):
    needs.require(needs.MOUNT)
    given = {"made": [], "hub": [SMOLLM_BASE]}.get(model)
    given = [request.getfixturevalue("smollm_base")] if given is None else given
    env = os.environ | {"GRAFTFS_PROGRAM": str(PROGRAM)}
    output = shell(ROOT / "scripts" / "demo", *given, env=env).stdout
    assert all(step in output for step in ("graft", "strip", "rename", "quantize"))
    before, after = re.findall(r"^(\S+)\tcache$", output, re.MULTILINE)
    assert after.endswith("M") and before != after
