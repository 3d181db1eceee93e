import pytest

from tests.cli.conftest import svdjax  # noqa: F401


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
