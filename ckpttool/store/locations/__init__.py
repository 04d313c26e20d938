"""The ways in which a checkpoint's files are arranged, each a subclass of `Location`.

A `ModelFolder` is DeepFaceLab's file for each part. `Shards` are Hugging Face's pieces of a safetensors file,
and `PyTorchShards` those of a PyTorch file. A `HuggingFaceFolder` is either with its config and tokenizer.
A `FileSet` is everything else: one file in any registered format, with its companion files if it has any.
A `PortFolder` is a `ModelFolder` of one of DeepFaceLab's PyTorch ports, and its `find` finds both.

`save_info.py` is what ckpt stores beside a `ModelFolder`, and `small_files.py` chooses the files that a converted
`HuggingFaceFolder` takes along.
"""

from collections.abc import Iterator
from pathlib import Path

from ckpttool.errors import DamageError
from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.hugging_face import HuggingFaceFolder
from ckpttool.store.locations.location import Location
from ckpttool.store.locations.port_folder import PortFolder
from ckpttool.store.locations.pytorch_shards import PyTorchShards
from ckpttool.store.locations.shards import Shards


def locations_at(path: Path) -> list[Location]:
    """Return the checkpoints that a file or folder may mean. The first arrangement that finds any wins."""
    return next(arrangements_at(path), [])


def arrangements_at(path: Path) -> Iterator[list[Location]]:
    """Yield the checkpoints of each arrangement that finds any at `path`, the likeliest to be meant first.

    PyTorch's files come last. They often lie beside a model in another format, and must not hide it.
    """
    finders = (
        *(PortFolder.find, HuggingFaceFolder.find, PyTorchShards.find, Shards.find, _file_sets),
        *(HuggingFaceFolder.find_pytorch, PortFolder.find_without_state),
    )
    return filter(None, (find(path) for find in finders))


def _file_sets(path: Path) -> list[Location]:
    try:
        return FileSet.find(path)
    except DamageError:
        if HuggingFaceFolder.find_pytorch(path):  # a model converted from TensorFlow may keep its `checkpoint` file
            return []
        raise
