"""Checking a checkpoint in full."""

from dataclasses import dataclass
from pathlib import Path

from ckpttool.errors import DamageError, InputError
from ckpttool.health.findings import Finding
from ckpttool.health.scan import OnProgress
from ckpttool.health.verification import examine
from ckpttool.jobs.opening import find_source
from ckpttool.store.access import AnyPath
from ckpttool.store.destinations import file_destination
from ckpttool.store.locate import find
from ckpttool.store.location import Location
from ckpttool.store.remains import find_even_if_lost

_OWN_ENDINGS = (".npy", ".safetensors")


@dataclass(frozen=True)
class Verification:
    """`tensors` and `nbytes` count what was read."""

    path: Path
    findings: list[Finding]
    tensors: int
    nbytes: int

    @property
    def ok(self) -> bool:
        return not any(finding.is_error for finding in self.findings)


def verify(path: AnyPath, *, model: str | None = None, on_progress: OnProgress | None = None) -> Verification:
    """Read everything and change nothing. Damage is a finding, not an error; a path that leads nowhere is one."""
    try:
        location = find_source(path, model, find_damaged)
    except DamageError as error:
        return Verification(Path(path), [Finding("error", error)], 0, 0)
    examination = examine(location, on_progress)
    tensors = sum(map(len, examination.scans.values()))
    return Verification(location.path, examination.findings, tensors, examination.checkpoint.nbytes)


def find_damaged(path: Path, model: str | None) -> Location:
    """As `find`. Where a file is too damaged to tell its format its name tells, and where it is gone its history."""
    try:
        return find(path, model)
    except DamageError as error:
        if path.suffix.lower() not in _OWN_ENDINGS or Path(error.path) != path:
            raise
        return file_destination(path)
    except InputError:
        return find_even_if_lost(path, model)
