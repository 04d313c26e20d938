"""The ways in which a checkpoint's files are arranged, each a subclass of `Location`.

A `ModelFolder` is DeepFaceLab's file for each part. `Shards` are Hugging Face's pieces of a safetensors file,
and `PyTorchShards` those of a PyTorch file. A `HuggingFaceFolder` is either with its config and tokenizer.
A `FileSet` is everything else: one file in any registered format, with its companion files if it has any.
A `PortFolder` is a `ModelFolder` of one of DeepFaceLab's PyTorch ports, and its `find` finds both.
"""

from pathlib import Path

from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.hugging_face import HuggingFaceFolder
from ckpttool.store.locations.location import Location
from ckpttool.store.locations.port_folder import PortFolder
from ckpttool.store.locations.pytorch_shards import PyTorchShards
from ckpttool.store.locations.shards import Shards


def locations_at(path: Path) -> list[Location]:
    """Return the checkpoints that a file or folder may mean. The first arrangement that finds any wins."""
    arrangements = (PortFolder.find, HuggingFaceFolder.find, PyTorchShards.find, Shards.find, FileSet.find)
    return next(filter(None, (find(path) for find in arrangements)), [])
