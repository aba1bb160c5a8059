"""The manual agrees with the program, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest
from harness import PROGRAM, ROOT, graftfs

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*ROOT.glob("*.md"), ROOT / "examples" / "README.md", *MANUAL]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links_of(page):
    links = re.findall(r"\]\(([^):]*?)(?:#([^)]*))?\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def test_the_generated_parts_are_up_to_date():
    script = ROOT / "scripts" / "write-reference"
    subprocess.check_call([sys.executable, script, "--check", "--program", PROGRAM])


def test_every_step_has_its_part():
    parts = [name for page in MANUAL for name in re.findall(r"<!--step:(\w+)", page.read_text())]
    assert sorted(parts) == sorted(re.findall(r"^(\w+)  ", graftfs("steps").stdout, re.M))


def test_every_flag_is_explained():
    page = (ROOT / "docs" / "reference" / "commands.md").read_text()
    commands = re.findall(r"^  (\w+)[, ]", graftfs("help").stdout.partition("TARGET")[0], re.M)
    assert "export" in commands
    for command in commands:
        for flag in re.findall(r"^  (?:-\w,)?(--[\w-]+)", graftfs("help", command).stdout, re.M):
            assert flag == "--help" or flag in page, f"{command} {flag}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in links_of(page):
        assert path.exists() and (not anchor or anchor in anchors_of(path)), f"{path}#{anchor}"


def test_every_page_and_example_is_listed():
    assert set(MANUAL) <= {path for path, _ in links_of(ROOT / "README.md")}
    listed = {path for path, _ in links_of(ROOT / "examples" / "README.md")}
    assert listed == set((ROOT / "examples").glob("*.yaml"))


def test_it_stays_short():
    files = (path for path in (ROOT / "docs").rglob("*") if path.is_file())
    assert sum(len(path.read_text().split()) for path in files) <= 28_000
