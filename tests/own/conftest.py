import shutil
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """A working folder with the examples. Whatever is imported from it is forgotten afterwards."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for file in tmp_path.glob("*.py"):
        if Path(getattr(sys.modules.get(file.stem), "__file__", "") or "").parent == tmp_path:
            del sys.modules[file.stem]
