"""Opening and saving a checkpoint by its path."""

from os import PathLike
from pathlib import Path
from typing import TypeAlias

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.detect import Format
from ckpttool.store.destinations import destination
from ckpttool.store.locate import find
from ckpttool.store.references import refuse_entry
from ckpttool.store.writer import writing

AnyPath: TypeAlias = str | PathLike[str]


def read_checkpoint(path: AnyPath) -> Checkpoint:
    """`open_checkpoint` for the layers below `health`, which cannot judge a history and so take no `PATH@REF`."""
    return find(Path(path)).read().whole()


def save_checkpoint(checkpoint: Checkpoint, path: AnyPath, *, to: Format | None = None, force: bool = False) -> None:
    """Write `checkpoint`, whole or not at all. With `force`, what it replaces goes into the history."""
    refuse_entry(Path(path))
    with writing(destination(Path(path), checkpoint, to), overwrite=force, keep=True) as writer:
        writer.save(checkpoint)
