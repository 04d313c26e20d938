"""The writing commands under test. Add a new one to `CASES`, under a key that starts with the command's name."""

import shutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckpttool import Checkpoint, InputError, WorkError, convert, init, save_checkpoint
from ckpttool.cli import main
from ckpttool.cli.signals import Stopped
from ckpttool.data.drawn import draw_faceset
from ckpttool.jobs.snapshot import snapshot
from ckpttool.jobs.watch import Watcher
from ckpttool.store import StoredScore, find_checkpoint, open_writer
from ckpttool.store.transaction import disk
from tests.crashes import counter
from tests.helpers import THOROUGH, TINY
from tests.history.models import deepfacelab_saves, version

FOLDER, FILE, INDEX = "model", "m.safetensors", "m.safetensors.index.json"
HUB = "hub"
STRIP = "prune . --run --keep-last 1 --strip-optimizers --apply"


@dataclass(frozen=True)
class Case:
    """A command to interrupt."""

    command: str | Callable
    """A command line, or a context manager that sets up and yields the function to interrupt."""
    writes: str
    """The path of the checkpoint that the command changes."""
    prepare: Callable = lambda: None
    """Creates the command's input files in the current folder."""
    faults: tuple[str, ...] = ("error",)
    """The faults to inject at each step. A thorough run injects all of `trial.FAULTS`."""
    least_steps: int = 5
    """With fewer steps that can fail, the faults must have missed the command."""

    @contextmanager
    def ready(self):
        """Yield a function that runs the command in the current folder and returns its exit code."""
        if isinstance(self.command, str):
            yield partial(_command_line, self.command.split())
        else:
            with self.command(Path(self.writes)) as act:
                yield partial(_exit_code, act)


def _command_line(words):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert "has a fault" not in result.output
    return result.exit_code


def _exit_code(act):
    try:
        act()
    except (InputError, WorkError) as error:
        return 2 if isinstance(error, InputError) else 3
    except Stopped as stop:
        return 128 + stop.number
    return 0


def saved(path, *iterations):
    """Save a model at each iteration. The last has an extra part, so that replacing it also removes a file."""
    for iteration in iterations:
        parts = ("encoder", "GAN") if iteration == iterations[-1] else ("encoder",)
        save_checkpoint(version(iteration, parts), path, force=True)


A_FOLDER, A_FILE, A_COUNTER = partial(saved, FOLDER, 1), partial(saved, FILE, 1), partial(counter.start, FILE)


def weight_file():
    saved(FOLDER, 1, 2)
    save_checkpoint(Checkpoint(version(1, ["GAN"]).parts), "w.npy")


def damaged():
    saved(FOLDER, 1)
    snapshot(FOLDER)
    Path(FOLDER, "a_Fork_encoder.npy").write_bytes(bytes(100))


def with_history():
    saved(FOLDER, 1)
    snapshot(FOLDER)


def with_page():
    saved(FILE, 1)
    Path("page.html").write_text("old")


def face_model():
    init("saehd", FOLDER, options=TINY | {"resolution": 32}, seed=1)


def with_faces():
    face_model()
    draw_faceset(Path("faces"), count=2, size=32, seed=1)


def with_export():
    counter.start(FILE)
    Path("m.onnx").write_text("old")


def sharded():
    saved(FOLDER, 1)
    convert(FOLDER, FILE, max_shard_size=12)
    shutil.rmtree(FOLDER)


def hugging_face():
    """Make a Hugging Face folder of a `.bin` file, with a file in a subfolder."""
    import torch

    Path(HUB, "pooling").mkdir(parents=True)
    torch.save({"w": torch.ones(2), "b": torch.zeros(2)}, Path(HUB, "pytorch_model.bin"))
    Path(HUB, "config.json").write_text('{"dtype": "float32"}')
    Path(HUB, "pooling", "config.json").write_text("{}")


def cast_hugging_face():
    hugging_face()
    convert(HUB, HUB, to="safetensors", dtype="float16", force=True)


def script_run():
    """Make a run of two `.pt` files, each with an optimizer."""
    import torch

    for step in (1, 2):
        slots = {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
        torch.save({"model": {"w": torch.full([2], float(step))}, "optimizer": slots}, f"step_{step}.pt")


def trainer_run():
    """Make a run of two of a Trainer's folders."""
    import torch

    script_run()
    for step in (1, 2):
        (folder := Path(f"checkpoint-{step}")).mkdir()
        saved = torch.load(file := Path(f"step_{step}.pt"))
        torch.save(saved["model"], folder / "pytorch_model.bin")
        torch.save(saved["optimizer"], folder / "optimizer.pt")
        (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
        file.unlink()


def newest_damaged():
    saved(FOLDER, 1, 2, 3, 4)
    next(Path().rglob("s3-*/*encoder.npy")).write_bytes(b"")


@contextmanager
def training(path, earlier_saves, links=True):
    """Yield a function that saves as `resume-train --keep 1` does, but without training."""
    with (
        open_writer(find_checkpoint(path), overwrite=True, keep=True, recent=1) as writer,
        pytest.MonkeyPatch.context() as patch,
    ):
        if not links:
            patch.setattr(disk.os, "link", _refuse_link)

        def save():
            writer.save(version(10 + writer.saves, ["encoder"]), b"picture", finite_only=True)

        for _ in range(earlier_saves):
            save()
        yield save


@contextmanager
def keeping_the_best(path):
    """Yield a function that replaces the best save, as `resume-train --eval-data` does."""
    with open_writer(find_checkpoint(path), overwrite=True, keep=True) as writer:
        writer.keep_if_best(StoredScore(2.0, "data"))
        writer.save(version(10, ["encoder"]))
        yield partial(writer.keep_if_best, StoredScore(1.0, "data"))


def _refuse_link(source, target):
    raise PermissionError


@contextmanager
def watching(path):
    """Yield a function in which `watch` notices a new save by DeepFaceLab, keeps it and drops the previous one."""
    watcher = Watcher(find_checkpoint(deepfacelab_saves(path, 1)), keep=1)

    def look():
        if failure := (watcher.look() or watcher.look()).failure:
            raise WorkError(failure)

    look()
    deepfacelab_saves(path, 2)
    yield look


CASES = {
    "init": Case(f"init {counter.FAMILY} new/model --seed 1", "new/model"),
    "convert to a file": Case(f"convert {FOLDER} {FILE}", FILE, A_FOLDER, ("full disk",)),
    "convert to shards": Case(f"convert {FOLDER} {FILE} --max-shard-size 12", INDEX, A_FOLDER, ()),
    "convert over a weight file": Case(f"convert {FOLDER}/a_Fork_GAN.npy w.npy --force", "w.npy", weight_file, ()),
    "convert a folder in place": Case(
        f"convert {FOLDER} {FOLDER} --force --dtype float16", FOLDER, A_FOLDER, ("error", "Ctrl-C")
    ),
    "convert a file in place": Case(
        f"convert {FILE} {FILE} --force --dtype float16", FILE, A_FILE, ("error", "full disk")
    ),
    "convert shards in place": Case(f"convert {INDEX} {INDEX} --force --dtype float16", INDEX, sharded, ()),
    "convert to a Hugging Face folder": Case(f"convert {HUB} new/", "new", hugging_face, ()),
    "convert a Hugging Face folder in place": Case(
        f"convert {HUB} {HUB} --force --to safetensors --dtype float16", HUB, hugging_face, ()
    ),
    "resume-train later": Case(partial(training, earlier_saves=2), FOLDER, A_FOLDER, ()),
    "resume-train without links": Case(partial(training, earlier_saves=2, links=False), FILE, A_FILE, ("full disk",)),
    "resume-train with a new best": Case(keeping_the_best, FILE, A_FILE),
    "snapshot": Case(f"snapshot {FOLDER} --label x", FOLDER, A_FOLDER),
    "restore": Case(f"restore {FOLDER} s1", FOLDER, partial(saved, FOLDER, 1, 2), ()),
    "prune": Case(f"prune {FOLDER} --apply", FOLDER, newest_damaged),
    "prune a run's file of its optimizer": Case(STRIP, "step_1.pt", script_run),
    "prune a Trainer's folder of its optimizer": Case(STRIP, "checkpoint-1", trainer_run, (), least_steps=2),
    "watch": Case(watching, FOLDER),
    "repair": Case(f"repair {FOLDER} --apply", FOLDER, damaged, ()),
    "edit": Case(f"edit {FILE} --iteration 9 --rename b", FILE, A_FILE),
    "grow": Case(f"grow {FOLDER} --set e_dims=6 --output {FILE}", FILE, face_model, ()),
    "average": Case(f"average {FILE} {FILE} --weights 1,3 --output {FILE} --force", FILE, A_FILE),
}
if THOROUGH:
    CASES |= {
        "convert to a folder": Case(f"convert {FILE} {FOLDER}", FOLDER, A_FILE),
        "convert a file into shards": Case(f"convert {FILE} {FILE} --force --max-shard-size 12", FILE, A_FILE),
        "convert shards into a file": Case(f"convert {FILE} {FILE} --force", FILE, sharded),
        "resume-train": Case(f"resume-train {FILE} {' '.join(counter.FLAGS)} --steps 1", FILE, A_COUNTER),
        "convert a .pt in place": Case("convert step_1.pt step_1.pt --force --dtype float16", "step_1.pt", script_run),
        "restore a Hugging Face folder": Case(f"restore {HUB} s1", HUB, cast_hugging_face),
        "edit a folder": Case(f"edit {FOLDER} --iteration 9", FOLDER, A_FOLDER),
    }
# `Proof` does not fit these, as one changes two model names and the others no model: see test_rename_and_report.py.
RENAME = Case(f"edit {FOLDER} --rename b", FOLDER, with_history)
REPORT = Case(f"report {FILE} --output page.html --force", "page.html", with_page)
PREDICT = Case("predict model --faces faces --output out --limit 2 --engine torch", "out", with_faces)
EXPORT = Case(f"export {FILE} m.onnx --family {counter.FAMILY} --force", "m.onnx", with_export)
