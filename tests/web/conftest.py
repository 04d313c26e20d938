import pytest

from ckpttool.train import live_previews
from tests.train import small
from tests.web.serving import steady_model, training


@pytest.fixture(autouse=True)
def quick(on_torch, monkeypatch):
    """Previews are drawn at once, however busy the machine is."""
    monkeypatch.setattr(live_previews, "_REFRESH_SHARE", 1)
    monkeypatch.setattr(live_previews, "_NEW_SHARE", 1)


@pytest.fixture
def run(tmp_path):
    """A client of a small model's run. The model is in `tmp_path / "model"`."""
    with training(small.session(steady_model(tmp_path))) as client:
        yield client
