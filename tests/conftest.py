import functools
import gc
import os
import shutil
import sys
from dataclasses import dataclass

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from ckpttool import engines
from ckpttool.cli import main
from ckpttool.engines.tensorflow.loading import prepare_environment
from tests.paths import FOLDERS, ROOT

SLOWEST_FILES = [
    "families/test_reference.py",
    "crashes/test_every_step.py",
    "train/test_families.py",
    "train/test_workers.py",
    "collapses/test_runs.py",
    "collapses/test_face_models.py",
    "train/test_exact_resume.py",
    "own/test_examples.py",
    "engines/test_interchange.py",
    "train/test_changes.py",
    "train/test_replicas.py",
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # as the command does
if "PYTEST_XDIST_WORKER" in os.environ:  # every core has its own worker, and threads that wait for a core spin
    os.environ |= {"TF_NUM_INTRAOP_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
prepare_environment()  # before a test module imports TensorFlow itself, or it would round unlike a `ckpt` process
os.environ.pop("CKPT_ENGINE", None)  # a test chooses its engine with the `engine` fixture
os.environ.pop("CKPT_FAMILY", None)


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    """Keep the user's cache out of the tests, since it remembers each model's data by the model's path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_deepfacelab():
    """Skip the wait for DeepFaceLab to finish a recent save, since nothing will finish the tests' saves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckpttool.store.locations.model_folder._SAVE_PAUSE_SECONDS", 0)
        yield


@pytest.fixture(autouse=True, scope="session")
def no_wait_for_the_disk():
    """Skip fsync, which matters only in a power cut. tests/crashes simulates those, and subprocesses still sync."""
    with pytest.MonkeyPatch.context() as patch:
        if os.name != "nt":  # Windows refuses to sync some descriptors, and its tests must see that
            patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(params=engines.NAMES)
def engine(request, monkeypatch):
    """Runs a test on each engine, and gives its name. The variable reaches threads and subprocesses too."""
    monkeypatch.setenv("CKPT_ENGINE", request.param)
    return request.param


@pytest.fixture
def on_torch(request, monkeypatch):
    """Runs a test on PyTorch, which starts faster because it builds no graphs, unless the test asks for `engine`."""
    if "engine" not in request.fixturenames:
        monkeypatch.setenv("CKPT_ENGINE", "torch")


@pytest.fixture
def tmp_path(tmp_path_factory):
    """As pytest's, but not named after the test: a message that quotes the path would match words of that name."""
    return tmp_path_factory.mktemp("t")


@pytest.fixture
def copy_of(tmp_path):
    def copy(folder, name="model"):
        return shutil.copytree(FOLDERS / folder, tmp_path / name)

    return copy


@pytest.fixture
def model(copy_of):
    """A liae-ud model named tiny, at iteration 20, as DeepFaceLab saved it."""
    return copy_of("saehd-liae-ud")


@pytest.fixture(scope="module")
def browser():
    """Chromium. Where there is none, the test is skipped, unless CKPT_REQUIRE_BROWSER is set."""
    from playwright.sync_api import sync_playwright

    if (chromium := shutil.which(os.environ.get("CHROMIUM") or "chromium")) is None:
        give_up = pytest.fail if os.environ.get("CKPT_REQUIRE_BROWSER") else pytest.skip
        give_up("no browser: put chromium on PATH, or name it in the variable CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def ckpt():
    """Runs the command line in this process, and checks the exit code."""

    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        assert "has a fault" not in result.output
        return Result(result.exit_code, result.stdout, result.stderr)

    return run


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no worker is left alone with one at the end."""
    ranks = {ROOT / "tests" / name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


def pytest_collection_finish():
    """Cache the Python stack that TensorFlow records with each operation, which is slow under pytest's deep one."""
    if tf_stack := sys.modules.get("tensorflow.python.util.tf_stack"):
        tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)
