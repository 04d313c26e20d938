"""The assertions that must hold after a crash or an I/O error."""

import os
import random
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT

from ckpttool import InputError
from ckpttool.store import find_checkpoint, list_entries
from ckpttool.store.transaction.recovery import recover
from tests.crashes.simulated_disk import SimulatedDisk
from tests.crashes.trial import Trial
from tests.helpers import THOROUGH

# How many crashes during recovery are checked for each command. There are thousands.
SECOND_CRASHES = 1000 if THOROUGH else 10
LEFTOVERS = {"staging", "keeping", "commit.json", "commit.draft"}


@dataclass(frozen=True)
class State:
    """A model and its history, as a reading command sees them."""

    files: dict
    history: list

    @classmethod
    def at(cls, path, model=None):
        try:
            location = find_checkpoint(path, model, purpose="history")
        except InputError:
            return cls({}, [])
        entries = [(e.id, e.reason, e.label, e.iteration, _contents(e.location)) for e in list_entries(location)]
        files = _contents(location)
        assert not files or _contents(find_checkpoint(path, model)) == files, "the two finders disagree"
        return cls(files, entries)


def _contents(location):
    return {location.prefix.name(suffix): path.read_bytes() for suffix, path in location.files().items()}


class Proof:
    """Checks that an interrupted command leaves the old state or the new one, and that recovery preserves it."""

    def __init__(self, case, scratch, is_ignored=lambda: False, checked=None):
        """`checked` maps the images that an earlier proof of this case has passed to their states."""
        self.trial = trial = Trial(case, scratch, is_ignored)
        self.old = self._state(trial.lay_out(trial.moments[0].after_kill()))
        self.new = self._state(root := trial.lay_out(trial.moments[-1].after_kill()))
        self.prefix = find_checkpoint(root / case.writes, purpose="history").prefix
        self.folder = self.prefix.folder.relative_to(root)
        self.new_in_subfolders = self._in_subfolders(root)
        self.checked, self.second_crashes = {} if checked is None else checked, {}
        assert self.old != self.new
        self._require_tidy(root)

    def crashes(self):
        """Check a kill and several power cuts after each step, then a sample of second crashes during recovery."""
        moments = self.trial.moments
        for image in moments[-1].after_power_cuts():
            assert self._check(image) == self.new, "a power cut undid a finished command"
            assert not any(path.endswith("commit.json") for path, *_ in image), (
                "a stale manifest could undo a later save"
            )
        is_new = []
        for moment in moments:
            is_new.append(self._check(moment.after_kill(), moment) == self.new)
            for image in moment.after_power_cuts():
                self._check(image)
        assert is_new == sorted(is_new), "the new state appeared and vanished again"
        fresh = [image for image in self.second_crashes if image not in self.checked]
        for image in random.Random(0).sample(fresh, min(SECOND_CRASHES, len(fresh))):
            assert self.second_crashes[image] in (None, self._check(image)), "a crash during recovery changed the state"

    def faults(self, fault):
        """Check the state and the exit code after `fault` at each step."""
        either = [self.old, self.new]
        for exit_code, root in self.trial.faults(fault):
            state = self._check(SimulatedDisk(root).after_kill())
            assert state in {0: [self.new], 2: [self.old], 3: either, 128 + SIGINT: either}[exit_code]
            if state == self.old:
                self._require_tidy(root)
            if fault == "Ctrl-C":
                self._require_in_place(root, state)

    def _state(self, root):
        return State.at(root / self.trial.case.writes)

    def _check(self, image, killed=None):
        """Check an image before and after recovery, and return its state.

        If the image comes from a kill, `killed` is the simulated disk at that moment. A power cut during recovery
        can still undo its unsynced changes.
        """
        if image in self.checked:
            return self.checked[image]
        state = self._state(root := self.trial.lay_out(image))
        assert state in (self.old, self.new), [path for path, *_ in image]
        disk = SimulatedDisk(root)
        assert disk.after_kill() == image, "reading changed the files"
        self._require_usable_by_deepfacelab(root)
        disk = killed.copy() if killed else disk

        def collect_images():
            for later in (disk.after_kill(), *disk.after_power_cuts()):
                self.second_crashes.setdefault(later, None if killed else state)

        with disk.following(root, collect_images, self.trial.is_ignored):
            self._recover(root)
        # Most crashes recover to the same few images.
        if self.checked.get(recovered := SimulatedDisk(root).after_kill()) != state:
            assert self._state(root) == state
        self._require_in_place(root, state)
        self._require_tidy(root)
        if state == self.new:
            assert self._in_subfolders(root) == self.new_in_subfolders
        self.checked[image] = self.checked[recovered] = state
        return state

    def _recover(self, root):
        recover(self.prefix.within(root / self.folder))

    def _require_usable_by_deepfacelab(self, root):
        """Check that DeepFaceLab, which reads no manifest, finds every file that the folder's `data.dat` needs."""
        found = self._plain_files(root)
        last = next(reversed(self.new.files))
        if found.get(last) == self.new.files[last] != self.old.files.get(last):
            assert all(found.get(name) == data for name, data in self.new.files.items() if "/" not in name)
        elif found != self.new.files:  # a command may only remove a file
            for name, data in self.old.files.items():
                assert "/" in name or found.get(name, b"gone") in (data, self.new.files.get(name))

    def _require_in_place(self, root, state):
        """Check that the state's files are under their final names, and not just staged."""
        assert self._plain_files(root).items() >= {(n, data) for n, data in state.files.items() if "/" not in n}

    def _require_tidy(self, root):
        for folder, folders, files in os.walk(root):
            assert not {*folders, *files} & LEFTOVERS
            assert all(Path(folder, name).stat().st_nlink == 1 for name in files), "a hard link was left behind"

    def _in_subfolders(self, root):
        """Return the files that a commit may put in subfolders, which no location lists."""
        paths = (path for path in (root / self.folder).glob("*/*") if not path.parent.name.endswith("_ckpt"))
        return {path.relative_to(root): path.read_bytes() for path in paths if path.is_file()}

    def _plain_files(self, root):
        return {path.name: path.read_bytes() for path in (root / self.folder).glob("*") if path.is_file()}
