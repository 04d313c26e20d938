"""Runs a command to collect what a crash or an I/O error at each of its steps would leave on disk."""

import errno
from contextlib import chdir, contextmanager
from datetime import UTC, datetime
from itertools import count
from signal import SIGINT
from types import SimpleNamespace

from ckpttool.cli.signals import Stopped
from ckpttool.store.transaction import entry_folders
from tests.crashes.simulated_disk import SimulatedDisk, intercepted, lay_out, without_syncs
from tests.helpers import THOROUGH

FAULTS = {
    "error": lambda: OSError(errno.EIO, "Input/output error"),
    "full disk": lambda: OSError(errno.ENOSPC, "No space left on device"),
    "Ctrl-C": lambda: Stopped(SIGINT),
}
ERRORS = ("error", "full disk") if THOROUGH else ("error",)


class Trial:
    """One undisturbed run of a command. `moments` holds the simulated disk at the start and after each step."""

    def __init__(self, case, scratch, is_ignored=lambda: False):
        self.case, self.is_ignored = case, is_ignored
        self._roots = (scratch / str(number) for number in count())
        with chdir(root := self.lay_out(())), _in_year(2030):
            case.prepare()
        self._start = SimulatedDisk(root).after_kill()
        with self._ready() as (root, run):
            disk = SimulatedDisk(root)
            self.moments = [disk.copy()]
            with disk.following(root, lambda: self.moments.append(disk.copy()), is_ignored):
                assert run() == 0
            assert disk.after_kill() == SimulatedDisk(root).after_kill(), "a change bypassed disk.py"

    def lay_out(self, image):
        return lay_out(image, next(self._roots))

    def crashes(self, faults):
        """Return every image that a kill, a power cut or one of `faults` may leave, with late crashes first."""
        crashed = [each for at in reversed(self.moments) for each in (at.after_kill(), *at.after_power_cuts())]
        failed = [SimulatedDisk(root).after_kill() for fault in faults for _, root in self.faults(fault)]
        return list(dict.fromkeys(crashed + failed))

    def faults(self, fault):
        """Run the command once for each step, with `fault` at that step. Yield the exit code and the folder."""
        for number in count():
            failed = []
            with self._ready() as (root, run), intercepted(_failing(number, fault, failed)):
                exit_code = run()
            if not failed:
                break
            assert exit_code or failed == ["link"], "the command hid a failure"
            yield exit_code, root
        assert number >= self.case.least_steps

    @contextmanager
    def _ready(self):
        with chdir(root := self.lay_out(self._start)), _in_year(2031), self.case.ready() as run:
            yield root, run


@contextmanager
def _in_year(year):
    """Freeze the clock, so that runs that stop at the same step leave the same image, which is checked once."""
    clock = SimpleNamespace(now=lambda _zone: datetime(year, 1, 1, tzinfo=UTC), fromisoformat=datetime.fromisoformat)
    with without_syncs() as patch:
        patch.setattr(entry_folders, "datetime", clock)
        yield


def _failing(number, fault, failed):
    """Return an interceptor that fails the step with this number, and appends its name to `failed`.

    A full disk stays full: every later step but a removal fails too.
    """
    steps, written = count(), set()

    def around(step, original, target, *others):
        cannot_fail = step == "remove_if_empty" or (step == "remove" and not target.exists())
        if cannot_fail or (step == "write" and target in written):
            return original(target, *others)
        written.add(target if step == "write" else None)
        if next(steps) == number or (failed and fault == "full disk" and step != "remove"):
            failed.append(step)
            if step == "link" and fault != "Ctrl-C":
                return False
            raise FAULTS[fault]()
        return original(target, *others)

    return around
