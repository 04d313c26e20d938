"""Tied tensors in safetensors, where each name has bytes of its own.

ckpt's document lists the names of each tied tensor. By default all of them are stored. `safetensors.torch.save_model`
stores only one, and for each other name adds the metadata entry `dropped name: stored name`. So does `--drop-shared`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.bounds import require_expansion, require_tensor_names, too_large_to_write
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


def with_dropped_restored(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with a tied tensor for each name that `save_model` dropped, in place of its metadata entry.

    Reading leaves such a file as it is, so that a copy or a cast of it still suits `load_model`.

    Raises:
        InputError: The names would make the checkpoint larger than the limit.
    """
    if not checkpoint.is_lone_part:
        return checkpoint
    [part] = checkpoint.parts.values()
    tensors, metadata = dict(part.tensors), dict(checkpoint.metadata)
    for name, first in sorted(checkpoint.metadata.items()):
        # Nothing marks these entries. Only a dotted key counts, or `{"output": "logits"}` would invent a tensor.
        if "." in name and name not in part.tensors and first in part.tensors:
            tensors[name] = tensors[first] = replace(tensors[first], tie=tensors[first].tie or object())
            del metadata[name]
    restored = replace(checkpoint.with_parts([replace(part, tensors=tensors)]), metadata=metadata)
    try:
        require_expansion(restored.nbytes, checkpoint.nbytes)
    except ValueError as error:
        raise too_large_to_write(error) from error
    return restored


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
