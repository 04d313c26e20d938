"""Remembering the data on which each model last trained.

Paths often hold the names of the user and of the people in the faces. So they stay in the user's cache, and never go
into the model's folder, which is shared.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from ckpttool.formats.source import real_path
from ckpttool.store import Location
from ckpttool.user_cache import UserCache, name_for

_FLAGS = ("src", "dst", "data")
_CACHE = UserCache("runs", version=b"1", max_files=1000)

log = logging.getLogger(__name__)


def remember_data(location: Location, paths: Sequence[Path | None]) -> None:
    """Note the src, dst and data paths of a model's run."""
    given = {flag: str(path.absolute()) for flag, path in zip(_FLAGS, paths, strict=True) if path}
    _CACHE.store(_name(location), given)


def last_data(location: Location) -> list[Path | None]:
    """Return the src, dst and data paths of the model's last run on this machine, and say so if there are any."""
    given = _CACHE.load(_name(location))
    if given:
        flags = " ".join(f"--{flag} {path}" for flag, path in given.items())
        log.warning("Using the data of this model's last run: `%s`", flags)
    return [Path(given[flag]) if flag in given else None for flag in _FLAGS]


def _name(location: Location) -> str:
    return name_for(real_path(location.prefix.folder) / location.prefix.stem)
