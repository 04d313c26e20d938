"""Earlier states of a checkpoint, whoever kept them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store import history
from ckpttool.store.locate import find
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.site import Site


@dataclass(frozen=True)
class Copy:
    location: Location
    iteration: int


def copies_of(location: Location) -> list[Copy]:
    """ckpt's history and DeepFaceLab's autobackups, the furthest trained first. None has been verified."""
    return sorted(_readable(location), key=lambda copy: -copy.iteration)


def _readable(location: Location) -> Iterator[Copy]:
    for folder in [*reversed(history.entries(location.site)), *location.backups()]:
        with suppress(InputError):
            copy = _in(folder, location)
            state = copy.read_state() if isinstance(copy, ModelFolder) else copy.read().checkpoint
            yield Copy(copy, state.iteration or 0)


def _in(folder: Path, location: Location) -> Location:
    # Renaming a model does not rename the files inside its copies.
    return find(folder) if isinstance(location, ModelFolder) else type(location)(Site(folder, location.site.stem))
