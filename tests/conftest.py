import itertools
import os
import shutil
import signal
from collections import Counter

import needs
import pytest

# The workers fill the cores already, and OpenMP's threads would spin while they wait for one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background job ignores Ctrl-C, and so would every program that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("harness")

import harness  # noqa: E402


def pytest_runtest_setup(item):
    if item.path.parent.name == "mount":
        needs.require(needs.MOUNT)
    if item.get_closest_marker("root"):
        needs.require(needs.ROOT)


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Left out {count}: {reason}")
    if skipped:
        terminalreporter.write_line("The option -rs lists them.")


folder_numbers = itertools.count(1)


@pytest.fixture
def tmp_path(tmp_path_factory, request):
    """Unlike pytest's own, it is not named after the test.

    Messages quote paths, so a word or a number in the name would be found in any of them.
    """
    name = f"{next(folder_numbers):b}".replace("0", "q").replace("1", "z")
    folder = tmp_path_factory.mktemp(name, numbered=False)
    failures = request.session.testsfailed
    yield folder
    if request.session.testsfailed == failures:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a cache of its own."""
    monkeypatch.setenv("GRAFTFS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mnt(tmp_path):
    """An empty folder to mount on, cleared of any mount that a failed test leaves."""
    folder = tmp_path / "mnt"
    folder.mkdir()
    with harness.watchdog(folder):
        yield folder
    if harness.is_mounted(folder):
        harness.graftfs("unmount", folder, "--force")


@pytest.fixture(scope="session")
def smollm():
    return harness.published_model(harness.SMOLLM)


@pytest.fixture(scope="session")
def smollm_base():
    return harness.published_model(harness.SMOLLM_BASE)
