"""DeepFaceLab's format, named after its layer library, leras.

A model is a weight file for each part (`weights.py`), a `data.dat` (`data_dat.py`) and a `summary.txt` (`summary.py`).
`LERAS` reads and writes a single weight file. The store's `ModelFolder` puts a whole model together from all three.
`file_names.py` tells which files belong to which model, and `inherited_options.py` fills in the folder's defaults.
"""

from functools import partial
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import InputError
from ckpttool.formats.format import Files, Format
from ckpttool.formats.leras.file_names import part_name
from ckpttool.formats.leras.weights import read_part, write_part
from ckpttool.formats.signatures import is_pickle
from ckpttool.formats.source import Content


def _read(files: Files) -> Checkpoint:
    part = read_part(files.source(), part_name(files.path.name))
    return Checkpoint({part.name: part})


def _write(checkpoint: Checkpoint, path: Path) -> dict[str, Content]:
    if not checkpoint.is_lone_part:
        remedy = "Add --no-optimizer, or write safetensors" if checkpoint.has_one_namespace else "Give a folder instead"
        raise InputError(f"{path}: a .npy file holds one part, not a whole model. {remedy}.")
    [part] = checkpoint.parts.values()
    return {"": partial(write_part, part.tensors)}


LERAS = Format(
    "leras",
    description="a DeepFaceLab weight file",
    endings=(".npy",),
    recognises=is_pickle,
    read=_read,
    write=_write,
    title="DeepFaceLab's leras format",
)
