"""Opening and saving a checkpoint by its path."""

from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.detect import Format
from ckpttool.store.locate import destination, find
from ckpttool.store.writer import writing

AnyPath: TypeAlias = str | PathLike[str]


def open_checkpoint(path: AnyPath, *, model: str | None = None) -> Checkpoint:
    """Read the structure of a checkpoint in any format that ckpt reads. Tensor data stays on disk."""
    return find(Path(path), model).read().whole()


def save_checkpoint(checkpoint: Checkpoint, path: AnyPath, *, to: Format | None = None, force: bool = False) -> None:
    """Write `checkpoint`, whole or not at all. With `force`, what it replaces goes into the history."""
    with writing(destination(Path(path), checkpoint, to), overwrite=force, keep=True) as writer:
        writer.save(checkpoint)
