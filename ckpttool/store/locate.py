"""From a path that a user gave to the place of one checkpoint."""

import os
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.detect import Format, detect
from ckpttool.formats.source import read_only, reading
from ckpttool.formats.zips import ZipPath
from ckpttool.store import discovery
from ckpttool.store.location import Location
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.npz_file import npz_file
from ckpttool.store.shards import WHOLE, Shards, is_index_name, safetensors_in, sharded_model
from ckpttool.store.single_files import SafetensorsFile, WeightFile
from ckpttool.store.site import SIDECAR, Site
from ckpttool.store.tensorflow_files import tensorflow_checkpoints
from ckpttool.store.zipped import through_zip

Finder: TypeAlias = Callable[[Path, str | None], Location]

_READ_ONLY_ENDINGS = {".zip": "a zip", ".npz": "an .npz"}
# A path means something if it exists with one of these: as a lost model, a TensorFlow prefix or the name of shards.
_IMPLIED_ENDINGS = ("", SIDECAR, ".index", ".index.json")


def _model_folders(path: Path) -> list[Location]:
    if path.is_dir():
        stems = list(discovery.group_by_model(discovery.visible_files(path)))
        # Loose parts, such as pretrained ones, count as a model only where there is no other.
        return [ModelFolder(Site(path, stem)) for stem in [stem for stem in stems if stem] or stems]
    for suffix in (discovery.DATA, discovery.SUMMARY):
        if path.name.endswith(suffix) and path.is_file():
            return [ModelFolder(Site(path.parent, path.name.removesuffix(suffix)))]
    return []


def _single_file(path: Path) -> list[Location]:
    if path.is_dir():
        return []
    file = WeightFile.at(path)
    return [file if detect(file.source()) == "leras" else SafetensorsFile.at(path)]


FINDERS: tuple[Callable[[Path], list[Location]], ...] = (
    _model_folders,
    sharded_model,
    safetensors_in,
    tensorflow_checkpoints,
    npz_file,
    _single_file,
)
"""Each gives the checkpoints of its format that a path may mean, and the first to find any wins.

A new format is a `Location`, its finder, and a line here.
"""


def find_all(path: Path, model: str | None = None) -> list[Location]:
    """The checkpoints that `path` may mean: at least one. `model` is a name, or name and family."""
    if split_reference(path):
        raise unchangeable(path)
    with reading(path):
        path = through_zip(path)
        found = next(filter(None, (finder(path) for finder in FINDERS)), None)
        if found is None:
            raise InputError(f"{path}: the folder holds no DeepFaceLab model. {_where_else(path)}")
        return _chosen(path, found, model) if model is not None and path.is_dir() else found


def find(path: Path, model: str | None = None) -> Location:
    location, *others = find_all(path, model)
    if others:
        raise InputError(
            f"{path}: the folder holds several models. Pick one with --model: {_choices([location, *others])}."
        )
    return location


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


def full_name(location: Location) -> str:
    """What tells a model from the others in its folder."""
    return location.site.stem if isinstance(location, ModelFolder) else location.path.name


def destination(
    path: Path, checkpoint: Checkpoint, to: Format | None = None, max_shard_size: int | None = None
) -> Location:
    """Where `checkpoint` would go under `path`. Without `to`, the path's ending decides."""
    ending = path.suffix.lower()
    if to not in (None, "leras", "safetensors"):
        raise InputError(f"{path}: ckpt does not write {to}. Choose leras or safetensors.")
    if to is None and ending in _READ_ONLY_ENDINGS and not path.is_dir():
        if path.exists():
            raise read_only(path, _READ_ONLY_ENDINGS[ending])
        raise InputError(f"{path}: ckpt does not write {ending} files. Give a folder, or a name ending in {WHOLE}.")
    if max_shard_size is not None:
        return _shard_destination(path, to, max_shard_size)
    if _is_safetensors(path, to) or ending == ".npy":
        return file_destination(path, to)
    if checkpoint.family is None and not discovery.are_stock_parts(checkpoint.parts):
        raise InputError(
            f"{path}: these tensors are not a model, so they make no model folder. Give a {WHOLE} or .npy file name."
        )
    with reading(path):
        if path.is_file():
            raise InputError(f"{path}: this is a file, but a DeepFaceLab model needs a folder. Choose another path.")
    return ModelFolder(Site(path, discovery.join_stem(checkpoint.name, checkpoint.family)))


def file_destination(path: Path, to: Format | None = None) -> Location:
    with reading(path):
        if path.is_dir():
            raise InputError(f"{path}: this is a folder, but one file is to be written. Give a file name.")
        if not _is_safetensors(path, to):
            return WeightFile.at(path)
        if is_index_name(path):
            return Shards.named(path)
        if path.suffix == WHOLE and (stale := Shards.named(path, sys.maxsize)).is_in_use:
            return stale
    return SafetensorsFile.at(path)


def file_exists(path: Path) -> bool:
    """True also for a file whose save is committed but not yet finished."""
    return path.exists() or bool(WeightFile.at(path).files() or sharded_model(path))


def _means_something(path: Path) -> bool:
    with reading(path):
        return any(os.path.lexists(f"{path}{end}") for end in _IMPLIED_ENDINGS) or bool(ZipPath(path).archive_path())


def _is_safetensors(path: Path, to: Format | None) -> bool:
    return to == "safetensors" or (to is None and (path.suffix.lower() == WHOLE or is_index_name(path)))


def _shard_destination(path: Path, to: Format | None, max_shard_size: int) -> Location:
    if not _is_safetensors(path, to):
        raise InputError(f"{path}: only safetensors has shards. Give a name such as {path / f'model{WHOLE}'}.")
    if max_shard_size < 1:
        raise InputError(f"{path}: a shard cannot hold {max_shard_size} bytes. Give a size such as 5GB.")
    with reading(path):
        return Shards.named(path / f"model{WHOLE}" if path.is_dir() else path, max_shard_size)


def _chosen(folder: Path, found: list[Location], model: str) -> list[Location]:
    for name_of in (full_name, _short_name):
        if chosen := [location for location in found if _same_name(name_of(location), model)]:
            return chosen
    raise InputError(f"{folder}: there is no model {model!r}. Pick one with --model: {_choices(found)}.")


def _short_name(location: Location) -> str | None:
    stem = location.site.stem
    return discovery.split_stem(stem)[0] if isinstance(location, ModelFolder) else stem.removesuffix(WHOLE)


def _where_else(folder: Path) -> str:
    names = sorted(discovery.visible_files(folder))
    for inner in (folder / "model", folder / "workspace" / "model"):
        if inner.is_dir():
            return f"Did you mean {inner}?"
    if single := next((name for name in names if name.endswith((".npy", *_READ_ONLY_ENDINGS))), None):
        return f"To open one file, name it, as in {folder / single}."
    if any(name.endswith(".h5") for name in names):
        return "Its Keras .h5 files are from DeepFaceLab 1, which ckpt does not read."
    return "Give the folder with the files named like NAME_SAEHD_data.dat."


def _same_name(stored: str | None, given: str) -> bool:
    # macOS stores accents decomposed, while keyboards type them composed.
    return stored is not None and unicodedata.normalize("NFC", stored) == unicodedata.normalize("NFC", given)


def _choices(locations: list[Location]) -> str:
    return ", ".join(f'"{full_name(location)}"' for location in locations)
