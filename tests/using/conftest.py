import shutil

import pytest

from tests.paths import FACES


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch, on_torch):
    """A working folder with three src faces and two dst faces."""
    for side, count in ("src", 3), ("dst", 2):
        (tmp_path / side).mkdir()
        for file in sorted((FACES / side).iterdir())[:count]:
            shutil.copy(file, tmp_path / side)
    monkeypatch.chdir(tmp_path)
