"""On Windows and macOS, one file answers to names that differ in case.

A model's files are grouped by their names in the folder's listing, so that spelling is the one that counts.
"""

import unicodedata
from contextlib import suppress
from pathlib import Path

from ckpttool.errors import InputError


def composed(name: str) -> str:
    """macOS stores accents decomposed, while keyboards type them composed."""
    return unicodedata.normalize("NFC", name)


def as_listed(path: Path) -> Path:
    """A file's path with the name that its folder lists. Any other path as it is."""
    with suppress(OSError):  # a file can be readable in a folder that is not
        names = [each.name for each in path.parent.iterdir()] if path.is_file() else []
        if path.name not in names:
            wanted = composed(path.name).casefold()
            return next((path.with_name(name) for name in names if composed(name).casefold() == wanted), path)
    return path


def refuse_other_spelling(target: Path) -> None:
    """Writing `target` would replace such a file without asking, and without keeping it in the history."""
    if (listed := as_listed(target)).name != target.name:
        raise InputError(
            f"{listed}: on this disk, writing {target.name} would replace this file. "
            "Spell the name as it is there, or choose another name or folder."
        )
