"""DeepFaceLab's file names, and telling from them alone which models share a folder.

A weight file is `NAME_FAMILY_PART.npy`, and `NAME_FAMILY` is the model's stem. Names and parts may both contain
underscores, so the names of the `data.dat` files decide where the stem ends.
"""

import re
from collections.abc import Collection
from pathlib import Path

from ckpttool.families.dfl.files import STOCK_PARTS, STOCK_STEM

DATA = "_data.dat"
SUMMARY = "_summary.txt"
BACKUPS = "_autobackups"
TEMPORARY = ".tmp"

_STOCK_FILE = re.compile(rf"({STOCK_STEM})_(?:\w+\.npy|data\.dat)", re.ASCII | re.DOTALL)
_KNOWN_PART_FILE = re.compile(rf"(?:(.*)_)?({'|'.join(STOCK_PARTS)})\.npy", re.DOTALL)
# Leaves out the "encoder (1).npy" and "encoder - Copy.npy" that file managers make.
_PART_FILE = re.compile(r"(\w+)\.npy", re.ASCII)


def group_by_model(names: Collection[str]) -> dict[str, dict[str, str]]:
    """Return the weight files among `names`, by stem and by part. Parts without a model have the empty stem."""
    stock = {match[1] for match in map(_STOCK_FILE.fullmatch, names) if match}
    declared = {name.removesuffix(suffix) for name in names for suffix in (DATA, SUMMARY) if name.endswith(suffix)}
    stems = sorted(stock | declared, key=len, reverse=True)
    models: dict[str, dict[str, str]] = {stem: {} for stem in stock if stem + DATA in names}
    for name in names:
        if owner := _owner(name, stems):
            stem, part = owner
            models.setdefault(stem, {})[part] = name
    return {stem: dict(sorted(models[stem].items(), key=lambda entry: _rank(entry[0]))) for stem in sorted(models)}


def split_stem(stem: str) -> tuple[str | None, str | None]:
    """Return the name and the family in a stem. XSeg models have no name."""
    name, underscore, family = stem.rpartition("_")
    return name if underscore else None, family or None


def join_stem(name: str | None, family: str | None) -> str:
    return "_".join(word for word in (name, family) if word is not None)


def part_suffix(stem: str, part: str) -> str:
    return f"_{part}.npy" if stem else f"{part}.npy"


def part_name(file_name: str) -> str:
    """Return the part that a weight file holds, judged by its name alone."""
    match = _KNOWN_PART_FILE.fullmatch(file_name)
    return match[2] if match else Path(file_name).stem


def are_stock_parts(parts: Collection[str]) -> bool:
    """Return whether these are all parts of DeepFaceLab's own families, which are recognised even without a stem."""
    return bool(parts) and all(part in STOCK_PARTS for part in parts)


def _owner(name: str, stems: list[str]) -> tuple[str, str] | None:
    """Return the stem and the part of a weight file's name, or None for any other file."""
    for stem in stems:
        if name.startswith(f"{stem}_") and (match := _PART_FILE.fullmatch(name, len(stem) + 1)):
            return stem, match[1]
    match = _KNOWN_PART_FILE.fullmatch(name)
    return (match[1] or "", match[2]) if match else None


def _rank(part: str) -> tuple[int, str]:
    """Return a sort key that gives the order in which DeepFaceLab writes its parts."""
    return STOCK_PARTS.index(part) if part in STOCK_PARTS else len(STOCK_PARTS), part
