"""Remembering the data on which each model last trained.

Paths often hold the names of the user and of the people in the faces. So they stay in the user's cache, and never go
into the model's folder, which is shared.

They are filed under the model's path, to which users also copy other models. So they are stored with digests that
identify the model: one of the state from which each run began, and the `conditions` that its saves record.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

import xxhash

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.source import real_path
from ckpttool.segments import TrainingRecord
from ckpttool.store import Location
from ckpttool.user_cache import UserCache, name_for
from ckpttool.verification.remedies import command_line, quoted

_FLAGS = ("--src", "--dst", "--data")
_CACHE = UserCache("runs", version=b"2", max_files=1000)
_MAX_DIGESTS = 200

log = logging.getLogger(__name__)


def state_digest(state: Checkpoint) -> str:
    """Return a digest that tells a stored model from others, without reading its weights."""
    facts = (state.family, state.iteration, state.seed, state.loss_history.values[-1:].tobytes())
    return xxhash.xxh3_64_hexdigest(ascii(facts).encode())


def remember_data(location: Location, paths: Sequence[Path | None], digests: Sequence[str], *, replace: bool) -> None:
    """Note the src, dst and data paths of a model's run.

    Args:
        location: The model.
        paths: The three paths.
        digests: The `state_digest` of the model before the run, and the conditions of the run's segment.
        replace: Whether to do so even if other paths are remembered.
    """
    given = {flag: str(path.absolute()) for flag, path in zip(_FLAGS, paths, strict=True) if path}
    earlier = _CACHE.load(_name(location))
    if earlier.get("paths") == given:  # `ckpt restore` may bring back the state from before any of those runs
        digests = list(dict.fromkeys([*digests, *earlier["digests"]]))[:_MAX_DIGESTS]
    elif earlier and not replace:
        return
    _CACHE.store(_name(location), {"paths": given, "digests": digests})


def last_data(location: Location, stored: Checkpoint) -> list[Path | None]:
    """Return the src, dst and data paths of the model's last run on this machine, and say so if there are any.

    Raises:
        InputError: If the last run at this location was that of another model than `stored`.
    """
    if not (last := _CACHE.load(_name(location))):
        return [None] * len(_FLAGS)
    given = last["paths"]
    words = [word for pair in given.items() for word in pair]
    if {state_digest(stored), *(each.conditions for each in TrainingRecord.of(stored).segments)}.isdisjoint(
        last["digests"]
    ):
        raise InputError(
            f"{location.path}: this is not the model that last trained here, so give its data. "
            f"To take the same data anyway: `{command_line('resume-train', location, *words)}`"
        )
    log.warning("Using the data of this model's last run: `%s`", " ".join(map(quoted, words)))
    return [Path(given[flag]) if flag in given else None for flag in _FLAGS]


def _name(location: Location) -> str:
    return name_for(real_path(location.prefix.folder) / location.prefix.stem)
