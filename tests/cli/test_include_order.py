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


@pytest.mark.parametrize(
    "line, home",
    [
        ('find(config, "moe_num_experts");', "overlay/model/layout"),
        ('name.ends_with(".q_proj.weight");', "overlay/dialect"),
        ("gguf_of(model);", "overlay/format"),
    ],
)
def test_the_lint_keeps_knowledge_of_models_in_its_folders(tmp_path, line, home):
    for folder in (home, "overlay/steps"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.cpp").write_text(line)
    done = shell(sys.executable, ROOT / "scripts" / "check-includes", tmp_path, status=1)
    assert [each.split(":")[0] for each in done.stderr.splitlines()] == ["overlay/steps/a.cpp"]
