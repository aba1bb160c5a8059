import sys

import pytest
from harness import ROOT
from mounts import shell


@pytest.mark.parametrize(
    "file, header, status",
    [
        ("overlay/steps/a.cpp", '"overlay/model/quant/b.h"', 0),
        ("overlay/model/a.cpp", '"overlay/model/quant/b.h"', 1),
        ("base/a.h", "<codec/b.h>", 1),
        ("base/a.h", '"../codec/b.h"', 1),
        ("fs/tree/a.h", "<fuse_lowlevel.h>", 1),
        ("fs/new/a.h", "<vector>", 1),
    ],
)
def test_the_lint_refuses_an_include_against_the_order(tmp_path, file, header, status):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"#include {header}\n")
    done = shell(sys.executable, ROOT / "scripts" / "check-includes", tmp_path, status=status)
    assert (file in done.stderr) == bool(status)
