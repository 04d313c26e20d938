"""Tied tensors in safetensors, where each name has bytes of its own.

ckpt's document lists the names of each tied tensor. By default all of them are stored. `safetensors.torch.save_model`
stores only one, and for each other name adds the metadata entry `dropped name: stored name`. So does `--drop-shared`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.bounds import require_tensor_names
from ckpttool.formats.safetensors import header
from ckpttool.tensor import Tensor


def tied_names(checkpoint: Checkpoint) -> list[list[str]]:
    """Return the names that each tied tensor has in the file."""
    is_flat = checkpoint.has_one_namespace
    return [[header.tensor_name(*place, has_one_namespace=is_flat) for place in group] for group in checkpoint.ties]


def with_shared_dropped(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the metadata that makes the writer store each tied tensor under one name only."""
    reserved = (header.FORMAT, header.DOCUMENT)
    entries = {name: first for first, *others in tied_names(checkpoint) for name in others if name not in reserved}
    return replace(checkpoint, metadata=checkpoint.metadata | entries)


def dropped_names(checkpoint: Checkpoint) -> set[str]:
    """Return the names that are not to be stored, because the metadata leads from them to their tensor."""
    metadata = checkpoint.metadata
    return {name for first, *others in tied_names(checkpoint) for name in others if metadata.get(name) == first}


def ties_in_metadata(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[list[str]]:
    """Return the ties in another program's file.

    Nothing marks `save_model`'s entries. Only a dotted key counts, or `{"output": "logits"}` would invent a tensor.
    """
    groups: dict[str, list[str]] = {}
    for name, stored in metadata.items():
        if "." in name and name not in tensors and stored in tensors:
            groups.setdefault(stored, [stored]).append(name)
    return [[first, *sorted(others)] for first, *others in groups.values()]


def restore_ties(groups: Any, tensors: dict[str, Tensor], metadata: dict[str, str], digests: Mapping[str, str]) -> None:
    """Mark the tied `tensors`, and move each dropped name from `metadata` into `tensors`.

    Raises:
        ValueError: The tensors of a group differ, or a name is in two groups. Like the rest of `bounds.MALFORMED`, it
            means that `groups`, which is not trusted, is damaged.
    """
    for first, *others in groups:
        stored, tie = tensors[first], object()
        for name in (first, *others):
            is_dropped = name not in tensors and metadata.pop(name) == first
            tensor = stored if is_dropped else tensors[name]
            is_alike = (tensor.dtype, tensor.shape) == (stored.dtype, stored.shape)
            if not (is_dropped or (is_alike and tensor.tie is None and digests.get(name) == digests.get(first))):
                raise ValueError(f"{name} cannot be tied to {first}")
            tensors[name] = replace(tensor, tie=tie)
    require_tensor_names(tensors)
