"""Reading safetensors lazily: ckpt's own files, and any other program's."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors
import xxhash

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageError, InputError
from ckpttool.formats.dtypes import resolve_dtype
from ckpttool.formats.safetensors import layout, values
from ckpttool.formats.source import Source, reading
from ckpttool.table import Table
from ckpttool.tensor import Array, Tensor, raw_bytes
from ckpttool.text import some_of


def read_safetensors(source: Source) -> Checkpoint:
    tensors, metadata = _read_header(source)
    if layout.DOCUMENT not in metadata:
        part = Part(source.path.stem, tensors, path=source.path)
        return Checkpoint({part.name: part}, metadata=metadata)
    try:
        checkpoint = _described(source, json.loads(metadata.pop(layout.DOCUMENT)), tensors)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise DamageError(source.path, "malformed", f"its ckpt metadata is damaged ({error})") from error
    return replace(checkpoint, metadata=metadata)


def _read_header(source: Source) -> tuple[dict[str, Tensor], dict[str, str]]:
    _validate(source)
    length = int.from_bytes(source.read(0, 8), "little")
    entries = json.loads(source.read(8, length))
    metadata = entries.pop(layout.METADATA, None) or {}
    if len(entries) > limits.TENSORS or any(len(entry["shape"]) > limits.RANK for entry in entries.values()):
        cause = f"it lists more than {limits.TENSORS:,} tensors, or one with more than {limits.RANK} axes"
        raise DamageError(source.path, "malformed", cause)
    tensors = {}
    for name, entry in entries.items():
        if entry["dtype"] not in layout.DTYPES:
            raise InputError(f"{source.path}: {name} is {entry['dtype']}, which ckpt does not read. Cast it first.")
        offset = 8 + length + entry["data_offsets"][0]
        tensors[name] = source.tensor(offset, resolve_dtype(layout.DTYPES[entry["dtype"]]), tuple(entry["shape"]))
    return tensors, metadata


def _validate(source: Source) -> None:
    try:
        with reading(source.path), safetensors.safe_open(source.path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        if "incomplete" in str(error) or "invalid header length" in str(error):
            raise DamageError(source.path, "truncated", "the file is cut short, or has bytes past its end") from error
        raise DamageError(source.path, "malformed", f"the safetensors header is damaged ({error})") from error


def _described(source: Source, document: Any, tensors: dict[str, Tensor]) -> Checkpoint:
    if document["version"] > layout.VERSION:
        raise InputError(
            f"{source.path}: it has format version {document['version']}, from a later ckpt. Upgrade ckpt."
        )
    digests = document["digests"]
    tensors = {name: _checked(source, name, tensor, digests.get(name)) for name, tensor in tensors.items()}
    if lost := [name for name in digests if name not in tensors]:
        raise DamageError(source.path, "missing-tensor", f"it lacks {some_of(lost)}, which its ckpt metadata lists")

    def decoded(field: str) -> Any:
        return values.decode(document[field], document["types"].get(field), tensors)

    def typed(field: str, kind: type) -> Any:
        value = document[field]
        if value is not None and (type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63)):
            raise ValueError(f"{field} is {value!r}")
        return value

    return Checkpoint(
        parts=_parts(source, document, tensors),
        name=typed("name", str),
        family=typed("family", str),
        iteration=typed("iteration", int),
        seed=typed("seed", int),
        options=dict(**decoded("options")),
        loss_history=_loss_history(tensors),
        previews=decoded("previews"),
        extras=dict(decoded("extras")),
    )


def _parts(source: Source, document: Any, tensors: dict[str, Tensor]) -> dict[str, Part]:
    is_lone_part = document["family"] is None and len(document["parts"]) == 1
    unclaimed = {name: tensor for name, tensor in tensors.items() if not name.startswith(layout.OWN)}
    parts = {}
    for entry in document["parts"]:
        name, role = entry["name"], entry["role"]
        if not isinstance(name, str) or role not in ("weights", "optimizer"):
            raise ValueError(f"part {name!r} has the role {role!r}")
        own = {key: unclaimed.pop(layout.tensor_name(name, key, is_lone_part=is_lone_part)) for key in entry["keys"]}
        parts[name] = Part(name, own, role, source.path)
    if unclaimed:
        raise ValueError(f"it does not list {some_of(list(unclaimed))}")
    return parts


def _loss_history(tensors: dict[str, Tensor]) -> Table:
    if layout.LOSS_HISTORY not in tensors:
        return Table()
    rows, columns = tensors[layout.LOSS_HISTORY].shape
    if rows > limits.HISTORY_ROWS or columns > limits.HISTORY_COLUMNS:
        raise ValueError("the loss history is past the limits")
    widths = (
        tensors[layout.LOSS_WIDTHS].read().astype(np.uint8).reshape(rows) if layout.LOSS_WIDTHS in tensors else None
    )
    return Table(tensors[layout.LOSS_HISTORY].astype(np.dtype(np.float64)).read(), widths)


def _checked(source: Source, name: str, tensor: Tensor, expected: str | None) -> Tensor:
    """The tensor, checked as it is read: the format itself does not notice an altered byte."""

    def chunks() -> Iterator[Array]:
        digest = xxhash.xxh3_64()
        for chunk in tensor.chunks():
            digest.update(raw_bytes(chunk))
            yield chunk
        if digest.hexdigest() != expected:
            raise DamageError(source.path, "checksum", f"{name} has changed since it was saved (its digest differs)")

    return replace(tensor, chunks=chunks)
