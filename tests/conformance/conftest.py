import harness
import pytest


@pytest.fixture
def package(monkeypatch, tmp_path):
    """The Python package uses the program under test, here and in other processes."""
    monkeypatch.setenv("GRAFTFS_PROGRAM", str(harness.PROGRAM))
    monkeypatch.setenv("PYTHONPATH", str(harness.ROOT / "python"))
    monkeypatch.chdir(tmp_path)
