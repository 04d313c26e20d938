"""From a path that a user gave to the `Location` at which a checkpoint is to be written."""

import sys
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.format import Format
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.file_names import DATA, are_stock_parts, join_stem
from ckpttool.formats.registry import format_by_ending, writable_formats
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.source import read_errors, read_only
from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.location import Location
from ckpttool.store.locations.model_folder import ModelFolder
from ckpttool.store.locations.shards import UNSHARDED, Shards, is_index_name
from ckpttool.store.transaction.prefix import Prefix, refuse_other_spelling

# A user who gives one of these endings expects that format, and would be surprised by a folder of that name.
_OTHER_ENDINGS = {".dfm", ".gguf", ".h5", ".keras", ".onnx", ".pb", ".tflite", ".zip"}


def destination(
    path: Path, checkpoint: Checkpoint, to: str | None = None, max_shard_size: int | None = None
) -> Location:
    """Return the location for writing `checkpoint` to `path`.

    Args:
        path: A file, or a folder for DeepFaceLab's files.
        checkpoint: What is to be written. In a folder, its name and family give the file names.
        to: The name of the format. By default the ending decides, and a path without a known one is a folder.
        max_shard_size: The most bytes of tensor data in a shard, to write sharded safetensors.

    Raises:
        InputError: If ckpt does not write that format, or the path cannot hold the checkpoint.
    """
    if to is None:
        _refuse_read_only_ending(path)
    format = _format_for(path, to)
    if max_shard_size is not None:
        return _shard_destination(path, format, max_shard_size)
    if format is LERAS and path.suffix.lower() not in LERAS.endings:
        return _folder_destination(path, checkpoint)
    return file_destination(path, to)


def training_destination(path: Path, checkpoint: Checkpoint, source: Format) -> Location:
    """Return the location for a training run's saves, refusing now what would otherwise fail hours later.

    The ending decides the format. Without a known one, the model keeps the format that it has.
    """
    _refuse_read_only_ending(path)
    if path.suffix.lower() in LERAS.endings:
        raise InputError(
            f"{path}: a .npy file holds one part, not a whole model. Give a folder, or a .safetensors file."
        )
    keeps_format = source.write and source is not LERAS and not format_by_ending(path)
    return destination(path, checkpoint, source.name if keeps_format else None)


def file_destination(path: Path, to: str | None = None) -> Location:
    """Return the location for writing a file, never a folder. Without `to` or a known ending, it is a weight file."""
    format = _format_for(path, to)
    with read_errors(path):
        if path.is_dir():
            raise InputError(f"{path}: this is a folder, but one file is to be written. Give a file name.")
        if format is SAFETENSORS and is_index_name(path):
            return Shards.at(path)
        # Writing one file over shards must also remove them, in the same commit.
        if format is SAFETENSORS and path.suffix == UNSHARDED and (shards := Shards.at(path, sys.maxsize)).is_in_use:
            return shards
        return FileSet.at(path, format)


def _format_for(path: Path, to: str | None) -> Format:
    if to is None:
        return SAFETENSORS if is_index_name(path) else format_by_ending(path, writable=True) or LERAS
    formats = writable_formats()
    if to not in formats:
        choices = " or ".join(f"{name} ({each.title})" if each.title else name for name, each in formats.items())
        raise InputError(f"{path}: ckpt does not write {to}. Choose {choices}.")
    return formats[to]


def _refuse_read_only_ending(path: Path) -> None:
    ending, format = path.suffix.lower(), format_by_ending(path)
    is_refused = format.write is None if format else ending in _OTHER_ENDINGS
    if not is_refused or path.is_dir():
        return
    if path.exists() and (format or ending == ".zip"):
        raise read_only(path, format.description if format else "a zip")
    raise InputError(f"{path}: ckpt does not write {ending} files. Give a folder, or a name ending in .safetensors.")


def _folder_destination(path: Path, checkpoint: Checkpoint) -> Location:
    if checkpoint.family is None and not are_stock_parts(checkpoint.parts):
        raise InputError(
            f"{path}: these tensors are not a model, so they make no model folder. "
            "Give a .safetensors or .npy file name."
        )
    with read_errors(path):
        if path.is_file():
            raise InputError(f"{path}: this is a file, but a DeepFaceLab model needs a folder. Choose another path.")
    prefix = Prefix(path, join_stem(checkpoint.name, checkpoint.family))
    prefix.require_storable()
    refuse_other_spelling(prefix.path(DATA))  # the save checks this too, but a run's first save may be hours away
    return ModelFolder(prefix)


def _shard_destination(path: Path, format: Format, max_shard_size: int) -> Location:
    if format is not SAFETENSORS:
        raise InputError(f"{path}: only safetensors has shards. Give a name such as {path / 'model.safetensors'}.")
    if max_shard_size < 1:
        raise InputError(f"{path}: a shard cannot hold {max_shard_size} bytes. Give a size such as 5GB.")
    with read_errors(path):
        return Shards.at(path / "model.safetensors" if path.is_dir() else path, max_shard_size)
