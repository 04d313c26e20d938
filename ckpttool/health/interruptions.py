"""Making sense of a save that DeepFaceLab did not finish.

It writes the summary, the networks, the optimizers and `data.dat`, in that order, each by way of a `.tmp` file.
XSeg alone writes its optimizer before its network.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageError
from ckpttool.formats import data_dat, leras
from ckpttool.formats.source import Source
from ckpttool.health.scan import scan_parts
from ckpttool.health.verification import Examination
from ckpttool.store.location import STATE


def age_of_networks(live: Examination, temporaries: Collection[str]) -> Literal["old", "new", "mixed"]:
    """In a torn save: whether the networks are all of `data.dat`'s iteration, all of the summary's, or in doubt."""
    parts = live.checkpoint.parts
    if STATE in temporaries:
        return "new"
    if live.checkpoint.family == "XSeg":
        return "old" if temporaries and all(map(live.is_sound, temporaries)) else "mixed"
    if any(map(leras.is_optimizer_name, temporaries)) or any(
        part.step == live.summary.iteration for part in parts.values()
    ):
        return "new"
    return "old" if list(temporaries) == ["encoder"] and live.is_sound("encoder") else "mixed"


def whole_part(path: Path, name: str) -> Part | None:
    """What a `.tmp` holds, if it reads in full and its values are sound."""
    try:
        part = leras.read_part(Source.at(path), name)
    except DamageError:
        return None
    return part if all(scan.is_sound for scan in scan_parts({name: part})[name].values()) else None


def whole_state(path: Path) -> Checkpoint | None:
    try:
        state = data_dat.read_state(Source.at(path))
    except DamageError:
        return None
    return state if state.iteration else None
