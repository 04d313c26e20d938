"""What must hold after a crash, and the ways to bring one about."""

import errno
import os
import random
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from signal import SIGINT

from ckpttool import InputError
from ckpttool.cli.signals import Stopped
from ckpttool.store.catalog import entries_of
from ckpttool.store.locate import find
from ckpttool.store.recovery import recover
from ckpttool.store.remains import find_even_if_lost
from tests.crashes.simulated_disk import SimulatedDisk, intercepted, lay_out, without_syncs

# How many of a command's second crashes are looked at. They run into the thousands.
SECOND_CRASHES = int(os.environ.get("CKPT_SECOND_CRASHES", 30))
LEFTOVERS = ("staging", "keeping", "commit.json", "commit.draft")
FAULTS = {
    "error": lambda: OSError(errno.EIO, "Input/output error"),
    "full disk": lambda: OSError(errno.ENOSPC, "No space left on device"),
    "Ctrl-C": lambda: Stopped(SIGINT),
}


@dataclass(frozen=True)
class State:
    """A model and its history, as a reading command sees them."""

    files: dict
    history: list

    @classmethod
    def at(cls, path):
        try:
            location = find_even_if_lost(path)
        except InputError:
            return cls({}, [])
        entries = [(e.id, e.reason, e.label, e.iteration, _contents(e.location)) for e in entries_of(location)]
        files = _contents(location)
        assert not files or _contents(find(path)) == files, "all commands find the same files"
        return cls(files, entries)


def _contents(location):
    return {location.site.stem + suffix: path.read_bytes() for suffix, path in location.files().items()}


class Proof:
    """Runs a command once without a fault, to learn the old state, the new one and every moment between."""

    def __init__(self, case, scratch, is_ignored=lambda: False):
        self.case, self.is_ignored = case, is_ignored
        self.roots = (scratch / str(number) for number in count())
        with chdir(root := lay_out((), next(self.roots))), without_syncs():
            case.prepare()
        self.start = SimulatedDisk(root).after_kill()
        with self._ready() as (root, run):
            self.old, self.disk = self._state(root), SimulatedDisk(root)
            self.moments = [self.disk.copy()]
            with self.disk.following(root, lambda: self.moments.append(self.disk.copy()), is_ignored):
                assert run() == 0
            assert self.disk.after_kill() == SimulatedDisk(root).after_kill(), "every change goes through disk.py"
        self.new, self.site = self._state(root), find_even_if_lost(root / case.writes).site
        self.folder = self.site.folder.relative_to(root)
        assert self.old != self.new
        self._require_tidy(root)

    def crashes(self, second_crashes=SECOND_CRASHES):
        """A kill and several power cuts at each step, and then again at each step of the recovery."""
        seen, again = {}, {}
        for moment in self.moments:
            for image in (moment.after_kill(), *moment.after_power_cuts()):
                if image not in seen:
                    # A kill leaves unsafe changes, which a power cut during the recovery can still undo.
                    is_kill = image == moment.after_kill()
                    seen[image], later = self._survives(image, moment.copy() if is_kill else None)
                    again |= dict.fromkeys(later, None if is_kill else seen[image])
        assert all(seen[image] == self.new for image in self.disk.after_power_cuts()), "what was done stays done"
        kills = [seen[moment.after_kill()] == self.new for moment in self.moments]
        assert kills == sorted(kills), "there is one commit point"
        fresh = [image for image in again if image not in seen]
        for image in random.Random(0).sample(fresh, min(second_crashes, len(fresh))):
            state, _ = self._survives(image, None, follow=False)
            assert again[image] in (None, state), "a second crash changes nothing"

    def faults(self, fault):
        """Each step fails in turn. A full disk stays full, so that tidying up may fail too."""
        for failing in count():
            failed = []
            with self._ready() as (root, run), intercepted(_failing(failing, fault, failed)):
                exit_code = run()
            if not failed:
                break
            state, either = self._state(root), [self.old, self.new]
            assert state in {0: [self.new], 2: [self.old], 3: either, 128 + SIGINT: either}[exit_code], failed
            assert exit_code or failed == ["link"], "no failure passes for a success"
            if state == self.old:
                self._require_tidy(root)
            if fault == "Ctrl-C":
                self._require_in_place(root, state)
            with without_syncs():
                self._recover(root)
            self._require_recovered(root, state)
        assert failing > 10

    @contextmanager
    def _ready(self):
        with chdir(root := lay_out(self.start, next(self.roots))), without_syncs(), self.case.ready() as run:
            yield root, run

    def _state(self, root):
        return State.at(root / self.case.writes)

    def _survives(self, image, disk, follow=True):
        root, later = lay_out(image, next(self.roots)), []
        state = self._state(root)
        assert state in (self.old, self.new), [path for path, *_ in image]
        assert SimulatedDisk(root).after_kill() == image, "reading changes nothing"
        self._require_fit_for_deepfacelab(root)
        disk = disk or SimulatedDisk(root)

        def note():
            later.extend([disk.after_kill(), *disk.after_power_cuts()] if follow else [])

        with disk.following(root, note, self.is_ignored):
            self._recover(root)
        self._require_recovered(root, state)
        return state, later

    def _recover(self, root):
        recover(self.site.within(root / self.folder))

    def _require_fit_for_deepfacelab(self, root):
        """It reads no manifest. It must find every file that the `data.dat` in the folder calls for."""
        found = self._plain_files(root)
        last = next(reversed(self.new.files))
        if found.get(last) == self.new.files[last] != self.old.files.get(last):
            assert all(found.get(name) == data for name, data in self.new.files.items() if "/" not in name)
        else:
            for name, data in self.old.files.items():
                assert "/" in name or found.get(name, b"gone") in (data, self.new.files.get(name))

    def _require_recovered(self, root, state):
        assert self._state(root) == state
        self._require_in_place(root, state)
        self._require_tidy(root)

    def _require_in_place(self, root, state):
        assert self._plain_files(root).items() >= {(n, data) for n, data in state.files.items() if "/" not in n}

    def _require_tidy(self, root):
        for folder, folders, files in os.walk(root):
            assert not {*folders, *files} & {*LEFTOVERS}
            assert all(Path(folder, name).stat().st_nlink == 1 for name in files), "no copy shares an inode"

    def _plain_files(self, root):
        return {path.name: path.read_bytes() for path in (root / self.folder).glob("*") if path.is_file()}


def _failing(number, fault, failed):
    steps, written = count(), set()

    def around(step, original, target, *others):
        is_void = step == "remove_if_empty" or (step == "remove" and not target.exists())
        if is_void or (step == "write" and target in written):
            return original(target, *others)
        written.add(target if step == "write" else None)
        if next(steps) == number or (failed and fault == "full disk" and step != "remove"):
            failed.append(step)
            if step == "link" and fault != "Ctrl-C":
                return False
            raise FAULTS[fault]()
        return original(target, *others)

    return around
