"""From a path that a user gave to the `Location` at which a checkpoint is to be written."""

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.format import Format
from ckpttool.formats.hugging_face import CONFIG
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.file_names import DATA, are_stock_parts, join_stem
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.registry import format_by_ending, writable_formats
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.source import read_errors, read_only
from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.hugging_face import HuggingFaceFolder
from ckpttool.store.locations.location import Location
from ckpttool.store.locations.model_folder import ModelFolder
from ckpttool.store.locations.shards import UNSHARDED, Shards, is_index_name
from ckpttool.store.transaction.prefix import Prefix, refuse_other_spelling

AnyPath: TypeAlias = str | os.PathLike[str]

# A user who gives one of these endings expects that format, and would be surprised by a folder of that name.
_OTHER_ENDINGS = {".dfm", ".gguf", ".h5", ".keras", ".onnx", ".pb", ".tflite", ".zip"}

log = logging.getLogger(__name__)


def destination(
    target: AnyPath,
    checkpoint: Checkpoint,
    to: str | None = None,
    max_shard_size: int | None = None,
    *,
    origin: Location | None = None,
    dtype: str | None = None,
) -> Location:
    """Return the location for writing `checkpoint` to `target`.

    Args:
        target: A file or a folder. A string that ends in a path separator is a folder, whatever its ending.
        checkpoint: What is to be written. In a DeepFaceLab folder, its name and family give the file names.
        to: The name of the format. By default the ending decides, and a path without a known one is a folder.
        max_shard_size: The most bytes of tensor data in a shard, to write sharded safetensors.
        origin: Where the checkpoint comes from. If that is a Hugging Face folder, a folder gets its small files too.
        dtype: The type to which the weights are cast, which a Hugging Face folder's config must state.

    Raises:
        InputError: If ckpt does not write that format, or the path cannot hold the checkpoint.
    """
    path, is_folder = Path(target), _ends_in_separator(target)
    if to is None and not is_folder:
        _refuse_read_only_ending(path)
        to = PYTORCH.name if origin and _is_named_like_pytorch_file(path, origin) else None
    format = LERAS if to is None and is_folder else _format_for(path, to)
    source = HuggingFaceFolder.around(origin) if origin and checkpoint.family is None else None
    if source and to != LERAS.name and (is_folder or (source is origin and not _has_file_ending(path))):
        return _hugging_face_destination(path, checkpoint, source, format if to else None, max_shard_size, dtype)
    if is_folder and (format is not LERAS or (to is None and (max_shard_size or not _is_model(checkpoint)))):
        _refuse_file(path)
        format = format if to else SAFETENSORS
        path /= "pytorch_model.bin" if format is PYTORCH else f"model{format.endings[0]}"
    if max_shard_size is not None:
        location = _shard_destination(path, format, max_shard_size)
    elif format is LERAS and (is_folder or path.suffix.lower() not in LERAS.endings):
        return _folder_destination(path, checkpoint)
    else:
        location = file_destination(path, format.name)
    return _with_config(location, source, origin.format, dtype) if origin and source and dtype else location


def training_destination(target: AnyPath, checkpoint: Checkpoint, source: Format) -> Location:
    """Return the location for a training run's saves, refusing now what would otherwise fail hours later.

    The ending decides the format. Without a known one, the model keeps the format that it has.
    """
    path = Path(target)
    _refuse_read_only_ending(path)
    if path.suffix.lower() in LERAS.endings:
        raise InputError(
            f"{path}: a .npy file holds one part, not a whole model. Give a folder, or a .safetensors file."
        )
    keeps_format = source.write and source is not LERAS and not format_by_ending(path)
    return destination(target, checkpoint, source.name if keeps_format else None)


def file_destination(path: Path, to: str | None = None) -> Location:
    """Return the location for writing a file, never a folder. Without `to` or a known ending, it is a weight file."""
    format = _format_for(path, to)
    with read_errors(path):
        if path.is_dir():
            raise InputError(f"{path}: this is a folder, but one file is to be written. Give a file name.")
        if format is SAFETENSORS and is_index_name(path):
            return Shards.at(path)
        # Writing one file over shards must also remove them, in the same commit.
        file, shards = FileSet.at(path, format), Shards.at(path, sys.maxsize)
        if format is SAFETENSORS and path.suffix == UNSHARDED:
            # A Hugging Face folder's history is under the shards' prefix, and its weights must not start a second.
            has_only_that = shards.prefix.history.is_dir() and not file.prefix.history.is_dir()
            if shards.is_in_use or (has_only_that and HuggingFaceFolder.named_by(path) and not file.link):
                return shards
        return file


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
    if ending in (".dfm", ".onnx"):
        raise InputError(f"{path}: only `ckpt export` writes {ending} files. Use that, or give another name.")
    raise InputError(
        f"{path}: ckpt does not write {ending} files. Give a folder, or a name ending in .safetensors or .pt."
    )


def _ends_in_separator(target: AnyPath) -> bool:
    return os.fspath(target).endswith((os.sep, os.altsep or os.sep))


def _has_file_ending(path: Path) -> bool:
    with read_errors(path):
        is_known = format_by_ending(path) or is_index_name(path) or path.suffix.lower() in _OTHER_ENDINGS
        return bool(is_known) and not path.is_dir()


def _is_named_like_pytorch_file(path: Path, origin: Location) -> bool:
    """Return whether `path` is named like a PyTorch source whose ending tells no format, such as .ckpt or .tar."""
    if origin.format is not PYTORCH or path.suffix != origin.path.suffix or _has_file_ending(path):
        return False
    with read_errors(path):
        return origin.path.is_file() and (path.is_file() or (bool(path.suffix) and not path.is_dir()))


def _is_model(checkpoint: Checkpoint) -> bool:
    return checkpoint.family is not None or are_stock_parts(checkpoint.parts)


def _refuse_file(folder: Path) -> None:
    with read_errors(folder):
        if folder.is_file():
            raise InputError(f"{folder}: this is a file, but the model needs a folder. Choose another path.")


def _hugging_face_destination(
    path: Path,
    checkpoint: Checkpoint,
    source: HuggingFaceFolder,
    format: Format | None,
    max_shard_size: int | None,
    dtype: str | None,
) -> Location:
    _refuse_file(path)
    folder = source.copy_to(path, checkpoint)
    keeps_format = folder.prefix.is_same(source.prefix) and max_shard_size is None
    format = format or (source.format if keeps_format else SAFETENSORS)
    if max_shard_size is not None:
        _require_shardable(path, format, max_shard_size)
    return replace(folder, format=format, shard_bytes=max_shard_size, dtype=dtype)


def _with_config(location: Location, source: HuggingFaceFolder, format: Format, dtype: str) -> Location:
    """Widen `location` to its Hugging Face folder if a cast in place must also change the dtype in `config.json`.

    The weights were read from `source`, in `format`, and are cast to `dtype`.
    """
    folder = HuggingFaceFolder.named_by(location.path)
    if not (folder and folder.prefix.is_same(source.prefix) and (whole := folder.for_cast(dtype))):
        return location
    if format is location.format is folder.format:
        return replace(whole, shard_bytes=location.shard_bytes if isinstance(location, Shards) else None)
    log.warning("%s states another type, and is left as it is. Give the folder to change it too.", CONFIG)
    return location


def _folder_destination(path: Path, checkpoint: Checkpoint) -> Location:
    if not _is_model(checkpoint):
        raise InputError(
            f"{path}: these tensors are not a model, so they make no model folder. "
            "Give a .safetensors, .pt or .npy file name, or choose the format with `convert --to`."
        )
    _refuse_file(path)
    prefix = Prefix(path, join_stem(checkpoint.name, checkpoint.family))
    prefix.require_storable()
    refuse_other_spelling(prefix.path(DATA))  # the save checks this too, but a run's first save may be hours away
    return ModelFolder(prefix)


def _require_shardable(path: Path, format: Format, max_shard_size: int) -> None:
    if format is not SAFETENSORS:
        example = path.with_suffix(UNSHARDED) if format_by_ending(path) else path / "model.safetensors"
        raise InputError(f"{path}: only safetensors has shards. Give a name such as {example}.")
    if max_shard_size < 1:
        raise InputError(f"{path}: a shard cannot hold {max_shard_size} bytes. Give a size such as 5GB.")


def _shard_destination(path: Path, format: Format, max_shard_size: int) -> Location:
    _require_shardable(path, format, max_shard_size)
    with read_errors(path):
        return Shards.at(path / "model.safetensors" if path.is_dir() else path, max_shard_size)
