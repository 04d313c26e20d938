"""Every command that writes. A new one takes one line in `CASES`."""

import shutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from ckpttool import InputError, WorkError, convert, save_checkpoint
from ckpttool.cli import main
from ckpttool.jobs.snapshots import snapshot
from ckpttool.jobs.watching import Watcher
from ckpttool.store import disk
from ckpttool.store.locate import find
from ckpttool.store.writer import writing
from tests.helpers import TINY, set_flags
from tests.history.models import deepfacelab_saves, version

FOLDER, FILE, INDEX = "model", "m.safetensors", "m.safetensors.index.json"


@dataclass(frozen=True)
class Case:
    command: str | Callable
    """A command line, or a context that gets ready and gives the one step that writes."""
    writes: str
    """The checkpoint that the command changes."""
    prepare: Callable = lambda: None

    @contextmanager
    def ready(self):
        """Gives a function that runs the command in the current folder, and returns its exit code."""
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
    return 0


def saved(path, *iterations):
    """The last version has a part that the others lack, so that replacing it also removes a file."""
    for iteration in iterations:
        parts = ("encoder", "GAN") if iteration == iterations[-1] else ("encoder",)
        save_checkpoint(version(iteration, parts), path, force=True)


def damaged():
    saved(FOLDER, 1)
    snapshot(FOLDER)
    Path(FOLDER, "a_Fork_encoder.npy").write_bytes(bytes(100))


def sharded():
    saved(FOLDER, 1)
    convert(FOLDER, FILE, max_shard_size=12)
    shutil.rmtree(FOLDER)


def newest_damaged():
    saved(FOLDER, 1, 2, 3, 4)
    next(Path().rglob("s3-*/*encoder.npy")).write_bytes(b"")


@contextmanager
def training(path, earlier_saves, links=True):
    """The saves of `resume-train --keep 1`, without the training."""
    with writing(find(path), overwrite=True, keep=True, recent=1) as writer, pytest.MonkeyPatch.context() as patch:
        if not links:
            patch.setattr(disk.os, "link", _refuse_link)

        def save():
            writer.save(version(10 + writer.saves, ["encoder"]), {"preview.png": b"picture"}, finite_only=True)

        for _ in range(earlier_saves):
            save()
        yield save


def _refuse_link(source, target):
    raise PermissionError


@contextmanager
def watching(path):
    watcher = Watcher(find(deepfacelab_saves(path, 1)), keep=1)

    def look():
        if failure := (watcher.look() or watcher.look()).failure:
            raise WorkError(failure)

    look()
    deepfacelab_saves(path, 2)
    yield look


CASES = {
    "init": Case(f"init saehd new/model --seed 1 {' '.join(set_flags(TINY))}", "new/model"),
    "convert to a file": Case(f"convert {FOLDER} {FILE}", FILE, partial(saved, FOLDER, 1)),
    "convert to a folder": Case(f"convert {FILE} {FOLDER}", FOLDER, partial(saved, FILE, 1)),
    "convert a folder in place": Case("convert model model --force --dtype float16", FOLDER, partial(saved, FOLDER, 1)),
    "convert a file in place": Case(f"convert {FILE} {FILE} --force --dtype float16", FILE, partial(saved, FILE, 1)),
    "convert to shards": Case(f"convert {FOLDER} {FILE} --max-shard-size 12", INDEX, partial(saved, FOLDER, 1)),
    "convert shards in place": Case(f"convert {INDEX} {INDEX} --force --dtype float16", INDEX, sharded),
    "resume-train, first save": Case(partial(training, earlier_saves=0), FOLDER, partial(saved, FOLDER, 1)),
    "resume-train, later save": Case(partial(training, earlier_saves=2), FOLDER, partial(saved, FOLDER, 1)),
    "resume-train, no links": Case(partial(training, earlier_saves=2, links=False), FILE, partial(saved, FILE, 1)),
    "snapshot": Case(f"snapshot {FOLDER} --label x", FOLDER, partial(saved, FOLDER, 1)),
    "restore": Case(f"restore {FOLDER} s1", FOLDER, partial(saved, FOLDER, 1, 2)),
    "prune": Case(f"prune {FOLDER} --apply", FOLDER, newest_damaged),
    "watch": Case(watching, FOLDER),
    "repair": Case(f"repair {FOLDER} --apply", FOLDER, damaged),
}
