"""Reading safetensors lazily, whether ckpt or another program wrote them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import MALFORMED, load_json, require_at_most, require_expansion, require_state
from ckpttool.formats.safetensors import header
from ckpttool.formats.safetensors.document import described, require_version
from ckpttool.formats.safetensors.header import Entry, read_header
from ckpttool.formats.safetensors.index import Index
from ckpttool.formats.safetensors.ties import restore_ties
from ckpttool.formats.signatures import is_pickle, is_safetensors, unrecognised
from ckpttool.formats.source import Source
from ckpttool.tensor import Tensor
from ckpttool.text import some_of


def read_safetensors(source: Source, name: str) -> Checkpoint:
    """Read one file. If it is a shard, the result has only that shard's tensors.

    If the file does not describe its parts, all tensors go into one part called `name`.
    """
    return _checked_checkpoint(source.path, name, *read_header(source), is_whole=False)


def read_shards(index: Index, shards: Sequence[Source], name: str) -> Checkpoint:
    """Read a sharded checkpoint. `shards` are the files of `index.shards`, and `name` is as in `read_safetensors`."""
    entries: dict[str, Entry] = {}
    metadata = dict(index.metadata)
    for shard_name, shard in zip(index.shards, shards, strict=True):
        if not is_safetensors(shard):
            if not is_pickle(shard):
                raise unrecognised(shard)
            raise DamageError(shard.path, DamageCode.NOT_A_CHECKPOINT, "this shard is a pickle, not safetensors")
        own, own_metadata = read_header(shard)
        entries |= {key: entry for key, entry in own.items() if index.shard_of.get(key, shard_name) == shard_name}
        metadata |= own_metadata  # the last shard's document wins, and it describes the whole checkpoint
        with _metadata_errors(shard.path):
            require_at_most(len(entries), limits.TENSORS, "tensors")
    if missing := [key for key in index.shard_of if key not in entries]:
        shard = shards[index.shards.index(index.shard_of[missing[0]])]
        raise DamageError(shard.path, DamageCode.MISSING_TENSOR, f"it lacks {some_of(missing)}, which the index lists")
    return _checked_checkpoint(shards[-1].path, name, entries, metadata, is_whole=True)


def _checked_checkpoint(
    path: Path, name: str, entries: Mapping[str, Entry], metadata: dict[str, str], *, is_whole: bool
) -> Checkpoint:
    with _metadata_errors(path):
        checkpoint = _build_checkpoint(path, name, entries, metadata, is_whole=is_whole)
        require_state(checkpoint)
        require_expansion(checkpoint.nbytes, sum(entry.length for entry in entries.values()))
    return checkpoint


def _build_checkpoint(
    path: Path, name: str, entries: Mapping[str, Entry], metadata: dict[str, str], *, is_whole: bool
) -> Checkpoint:
    """Build the model that ckpt's document describes, or else a checkpoint of bare tensors.

    `is_whole` says that `entries` come from all shards, and not just from one file.
    """

    def lone_part(tensors: dict[str, Tensor]) -> Checkpoint:
        return Checkpoint({name: Part(name, tensors, path=path)}, metadata=metadata)

    if not _is_document(metadata.get(header.DOCUMENT, "")):
        return lone_part({key: entry.tensor() for key, entry in entries.items()})
    document = load_json(metadata.pop(header.DOCUMENT).encode())
    require_version(path, document)
    if document.get(header.ADDED_FORMAT) and metadata.get(header.FORMAT) == header.DEFAULT_FORMAT:
        del metadata[header.FORMAT]
    digests = document["digests"]
    tensors = {key: entry.tensor(str(digests.get(key))) for key, entry in entries.items()}
    if "shard" in document and not is_whole:
        return lone_part({key: tensor for key, tensor in tensors.items() if not key.startswith(header.OWN)})
    if missing := [key for key in digests if key not in tensors]:
        raise DamageError(
            path, DamageCode.MISSING_TENSOR, f"it lacks {some_of(missing)}, which its ckpt metadata lists"
        )
    restore_ties(document.get("ties", ()), tensors, metadata, digests)
    return replace(_from_document(path, document, tensors), metadata=metadata)


def _is_document(text: str) -> bool:
    """Return whether a metadata value is ckpt's document, and not another program's value for the same key.

    Either of two signs is enough, so that a damaged document is still recognised, and reported.
    """
    return text.startswith('{"version":') or '"digests"' in text


@contextmanager
def _metadata_errors(path: Path) -> Iterator[None]:
    """Turn the errors from malformed metadata into a `DamageError`."""
    try:
        yield
    except MALFORMED as error:
        raise DamageError(path, DamageCode.MALFORMED, f"its metadata is damaged ({error})") from error


def _from_document(path: Path, document: Any, tensors: dict[str, Tensor]) -> Checkpoint:
    """Distribute the tensors to the parts that the document lists. Every tensor must belong to exactly one."""
    entries = document["parts"]
    is_sorted_by_role = all("roles" in entry and "nesting" not in entry for entry in entries)
    is_flat = document["family"] is None and (len(entries) == 1 or is_sorted_by_role)  # as `has_one_namespace`
    arrays = {name: tensor for name, tensor in tensors.items() if name.startswith(header.OWN)}
    unclaimed = {name: tensor for name, tensor in tensors.items() if name not in arrays}

    def claim(part: str, key: str) -> Tensor:
        return unclaimed.pop(header.tensor_name(part, key, has_one_namespace=is_flat))

    checkpoint = described(path, document, arrays, claim)
    if unclaimed:
        raise ValueError(f"it does not list {some_of(list(unclaimed))}")
    return checkpoint
