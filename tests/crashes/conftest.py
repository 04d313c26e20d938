import pytest

from tests.crashes.simulated_disk import without_syncs


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder, on a disk that is not waited for."""
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    with without_syncs():
        yield folder
