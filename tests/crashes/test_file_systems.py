"""The writing commands on Windows, exFAT and Google Drive, and on read-only, full or vanishing disks."""

import errno
import os
import shutil
from contextlib import chdir
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from ckpttool import CkptError, open_checkpoint
from ckpttool.jobs.snapshot import snapshot
from ckpttool.store import find_checkpoint, open_writer
from ckpttool.store.transaction import disk
from tests.crashes import file_systems
from tests.crashes.commands import CASES, FOLDER, RENAME, REPORT, saved
from tests.crashes.file_systems import before, refusal
from tests.crashes.proof import State
from tests.crashes.simulated_disk import intercepted, lay_out
from tests.helpers import THOROUGH, tree
from tests.history.models import iteration_in, listed, version
from tests.store.interruption import interrupt

MODEL_CASES = CASES | {"rename": RENAME}
COMMAND_LINES = {name: case for name, case in MODEL_CASES.items() if isinstance(case.command, str)}


@pytest.mark.parametrize("name", MODEL_CASES)
def test_each_command_gives_the_same_result_on_every_file_system(here, name):
    case, states = MODEL_CASES[name], []
    case.prepare()
    for rules in (lambda _: None, file_systems.virus_scanner, file_systems.exfat, file_systems.drive):
        with chdir(shutil.copytree(here, here.parent / str(len(states)))), pytest.MonkeyPatch.context() as patch:
            rules(patch)
            with case.ready() as run:
                assert run() == 0
            states.append(State.at(Path(case.writes)))
    assert states == states[:1] * 4


def test_a_file_that_stays_open_fails_the_save_and_the_next_command_finishes_it(ckpt, here):
    saved(FOLDER, 1)
    pauses = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk.time, "sleep", pauses.append)
        before(patch, os, "replace", lambda _, target: target.name == "a_Fork_data.dat" and refusal(errno.EACCES)())
        assert "close programs" in " ".join(ckpt("edit", FOLDER, "--iteration", 9, code=3).err.split())
    assert 1 < sum(pauses) < 10
    assert open_checkpoint(FOLDER).iteration == 9
    snapshot(FOLDER)
    assert listed(FOLDER) == [("s2", "snapshot", 9), ("s1", "replaced", 1)]


def test_files_marked_read_only_block_neither_a_save_nor_a_prune_on_windows(ckpt, here):
    saved(FOLDER, 1, 2, 3)
    for path in filter(Path.is_file, here.rglob("*")):
        path.chmod(0o444)
    with pytest.MonkeyPatch.context() as patch:
        file_systems.windows(patch)
        ckpt("restore", FOLDER, "s1")
        ckpt("prune", FOLDER, "--apply")
    assert (iteration_in(FOLDER), listed(FOLDER)) == (1, [("s3", "replaced", 3)])


def test_a_linked_file_is_synced_on_windows(here):
    Path("a").touch()
    synced = []
    with pytest.MonkeyPatch.context() as patch:
        file_systems.windows(patch)
        patch.setattr(os, "fsync", lambda descriptor, sync=os.fsync: synced.append(sync(descriptor)))
        assert disk.link(Path("a"), Path("b"))
    assert synced


def test_a_second_writer_is_refused_without_flock(ckpt, here):
    saved(FOLDER, 1)
    with pytest.MonkeyPatch.context() as patch:
        file_systems.drive(patch)
        with open_writer(find_checkpoint(Path(FOLDER)), overwrite=True, keep=True):
            assert "another ckpt command" in ckpt("snapshot", FOLDER, code=2).err
        ckpt("snapshot", FOLDER)


def test_new_times_on_the_same_bytes_do_not_stop_a_run(here):
    saved(FOLDER, 1)
    with open_writer(find_checkpoint(Path(FOLDER)), overwrite=True, keep=True) as writer:
        for iteration in (2, 3):
            writer.save(version(iteration))
            for path in Path(FOLDER).iterdir():
                os.utime(path, (iteration, iteration))
    assert iteration_in(FOLDER) == 3


def test_a_mount_that_vanishes_at_any_step_is_a_failed_save(here):
    for vanishing in count(0, 1 if THOROUGH else 5):
        mount, away, steps = lay_out((), here / str(vanishing)), here / f"{vanishing} away", count()
        saved(mount / FOLDER, 1)

        def around(_step, original, *arguments):
            if next(steps) == vanishing:  # noqa: B023
                mount.rename(away)  # noqa: B023
            return original(*arguments)

        with open_writer(find_checkpoint(mount / FOLDER), overwrite=True, keep=True) as writer, intercepted(around):
            try:
                writer.save(version(2))
                allowed = {2}
            except CkptError:
                allowed = {1, 2}
        if not away.exists():
            break
        assert not mount.exists(), "the save wrote to the disk beneath the mount"
        assert iteration_in(away / FOLDER) in allowed
    assert vanishing > 30


@pytest.mark.parametrize("case", [*COMMAND_LINES.values(), REPORT], ids=[*COMMAND_LINES, "report"])
def test_a_read_only_folder_is_refused(ckpt, here, case):
    case.prepare()
    with pytest.MonkeyPatch.context() as patch:
        file_systems.read_only(patch, here)
        assert "cannot be written" in ckpt(*case.command.split(), code=2).err


@pytest.mark.parametrize("command", ["inspect", "verify", "log", "prune", "repair"])
def test_reading_works_in_a_read_only_folder_with_an_interrupted_save(ckpt, here, command):
    interrupt(here / FOLDER)
    with pytest.MonkeyPatch.context() as patch:
        file_systems.read_only(patch, here)
        ckpt(command, FOLDER)
        ckpt("convert", FOLDER, here.parent / "out.safetensors")
    assert iteration_in(here.parent / "out.safetensors") == 2


ONLY_DELETE = ("prune", "prune a Trainer's folder of its optimizer")


@pytest.mark.parametrize("name", [name for name in COMMAND_LINES if name not in ONLY_DELETE])
def test_too_little_space_is_noticed_before_anything_is_written(ckpt, here, name):
    MODEL_CASES[name].prepare()
    old = tree(here)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _path: SimpleNamespace(total=10**12, free=1))
        patch.setattr(disk, "write", lambda *_: pytest.fail("wrote"))
        assert "Free some space" in ckpt(*MODEL_CASES[name].command.split(), code=3).err
    assert tree(here) == old
