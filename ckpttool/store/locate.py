"""From a path that a user gave to the place of one checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ckpttool.errors import InputError
from ckpttool.formats.registry import read_only_endings
from ckpttool.formats.source import reading
from ckpttool.store import discovery
from ckpttool.store.consistency import retried
from ckpttool.store.entry_paths import split_reference, unchangeable
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder, model_folders
from ckpttool.store.shards import WHOLE, safetensors_in, sharded_model
from ckpttool.store.single_files import WeightFile, registered_file, writable_file
from ckpttool.store.spelling import as_listed, composed
from ckpttool.store.tensorflow_files import tensorflow_checkpoints
from ckpttool.store.zipped import through_zip

Finder: TypeAlias = Callable[[Path, str | None], Location]

# Each gives the checkpoints of its kind that a path may mean, and the first to find any wins.
_FINDERS = (model_folders, registered_file, sharded_model, safetensors_in, tensorflow_checkpoints, writable_file)


def find_all(path: Path, model: str | None = None) -> list[Location]:
    """The checkpoints that `path` may mean: at least one. `model` is a name, or name and family."""
    if split_reference(path):
        raise unchangeable(path)
    return retried(lambda: _find_all(path, model))


def _find_all(path: Path, model: str | None) -> list[Location]:
    with reading(path):
        path = through_zip(as_listed(path))
        found = next(filter(None, (finder(path) for finder in _FINDERS)), None)
        if found is None:
            raise InputError(f"{path}: the folder holds no DeepFaceLab model. {_where_else(path)}")
        if model is None or not path.is_dir():
            return found
        if chosen := named(found, model):
            return chosen
        raise InputError(f"{path}: there is no model {model!r}. Pick one with --model: {_choices(found)}.")


def find(path: Path, model: str | None = None) -> Location:
    location, *others = find_all(path, model)
    if others:
        raise InputError(
            f"{path}: the folder holds several models. Pick one with --model: {_choices([location, *others])}."
        )
    return location


def full_name(location: Location) -> str:
    """What tells a model from the others in its folder."""
    return location.site.stem if isinstance(location, ModelFolder) else location.path.name


def file_exists(path: Path) -> bool:
    """True also for a file whose save is committed but not yet finished."""
    return path.exists() or bool(WeightFile.at(path).files() or sharded_model(path))


def named(found: list[Location], model: str) -> list[Location]:
    """Those that `--model` picks."""
    for name_of in (full_name, _short_name):
        if chosen := [location for location in found if _same_name(name_of(location), model)]:
            return chosen
    return []


def _short_name(location: Location) -> str | None:
    stem = location.site.stem
    return discovery.split_stem(stem)[0] if isinstance(location, ModelFolder) else stem.removesuffix(WHOLE)


def _where_else(folder: Path) -> str:
    names = sorted(discovery.visible_files(folder))
    for inner in (folder / "model", folder / "workspace" / "model"):
        if inner.is_dir():
            return f"Did you mean {inner}?"
    if single := next((name for name in names if name.endswith((".npy", *read_only_endings()))), None):
        return f"To open one file, name it, as in {folder / single}."
    if any(name.endswith(".h5") for name in names):
        return "Its Keras .h5 files are from DeepFaceLab 1, which ckpt does not read."
    return "Give the folder with the files named like NAME_SAEHD_data.dat."


def _same_name(stored: str | None, given: str) -> bool:
    return stored is not None and composed(stored) == composed(given)


def _choices(locations: list[Location]) -> str:
    return ", ".join(f'"{full_name(location)}"' for location in locations)
