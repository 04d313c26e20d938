"""Telling `PATH@REF` from a plain path."""

import os
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.formats.source import reading
from ckpttool.formats.zips import ZipPath
from ckpttool.store.site import SIDECAR

# A path means something if it exists with one of these: as a lost model, a TensorFlow prefix or the name of shards.
_IMPLIED_ENDINGS = ("", SIDECAR, ".index", ".index.json")


def split_reference(path: Path) -> tuple[Path, str] | None:
    """The PATH and the REF of `PATH@REF`. None for a plain path, such as one that exists with an @ in its name."""
    text = str(path)
    splits = [(Path(text[:at]), text[at + 1 :]) for at in reversed(range(len(text) - 1)) if text[at] == "@"]
    if not splits or _means_something(path):
        return None
    return next(((base, ref) for base, ref in splits if _means_something(base)), None)


def unchangeable(entry: Path) -> InputError:
    return InputError(
        f"{entry}: this is an entry of a model's history, which can only be read. "
        "Write to another path (--output), or bring the entry back with `ckpt restore PATH REF` and give PATH alone."
    )


def _means_something(path: Path) -> bool:
    with reading(path):
        return any(os.path.lexists(f"{path}{end}") for end in _IMPLIED_ENDINGS) or bool(ZipPath(path).archive_path())
