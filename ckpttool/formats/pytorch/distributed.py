"""Reading a folder from `torch.distributed.checkpoint`, and joining the chunks of each tensor.

The pickle `.metadata` lists the chunks. Each is a small file of `torch.save`, stored at an offset in a `.distcp` file.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint, Omitted
from ckpttool.errors import DamageCode, DamageError
from ckpttool.formats.bounds import require_at_most, require_depth, require_shape, resolve_dtype
from ckpttool.formats.pickles.machine import Budget
from ckpttool.formats.pickles.objects import Object
from ckpttool.formats.pytorch.dtypes import READABLE
from ckpttool.formats.pytorch.files import Loaded, Unpickler, budget_for, load_zip
from ckpttool.formats.pytorch.imports import beyond_tensors, is_code, unsafe_pickle
from ckpttool.formats.pytorch.parts import into_parts
from ckpttool.formats.pytorch.views import View, in_slabs
from ckpttool.formats.signatures import require_content
from ckpttool.formats.source import Source, list_folder, require_shards
from ckpttool.formats.zips import Archive
from ckpttool.nesting import bare
from ckpttool.tensor import Array, DType, Shape, Tensor

# Every `.metadata` names these, for its own classes and for the path under which it was saved.
_OWN_NAMES = ("torch.distributed.checkpoint.", "torch.distributed._shard.", "pathlib.")


@dataclass(frozen=True)
class _Chunk:
    """A box of a tensor's values, from the index `corner` on."""

    source: Source
    corner: Shape
    shape: Shape

    def view(self, key: str, dtype: DType) -> View:
        """Read the chunk's own structure."""
        loaded = _load(self.source, Budget())
        if error := unsafe_pickle(self.source.path, loaded.names):
            raise error
        view = getattr(bare(loaded.value), "tie", None)
        if not isinstance(view, View) or (view.dtype, view.shape) != (dtype, self.shape):
            raise DamageError(self.source.path, DamageCode.MALFORMED, f"a chunk of {key} is not as .metadata says")
        return view


def read_distributed(metadata: Source) -> Checkpoint:
    """Read the checkpoint whose `.metadata` this is. No chunk of a tensor is opened until its values are needed."""
    require_content(metadata)
    folder = metadata.path.parent
    stored_bytes = sum(Source.at(path).size for path in list_folder(folder) if path.suffix == ".distcp")
    unpickler = Unpickler(metadata, budget := budget_for(stored_bytes))
    records, _ = unpickler.load(metadata)
    with unpickler.errors():
        places = _places(metadata, records.state["storage_data"])
        if sum(place.size for place in places.values()) > stored_bytes:
            raise ValueError("its chunks have more bytes than its .distcp files")
        routes, root, names = records.state.get("planner_data") or {}, dict[Any, Any](), []
        for key, entry in records.state["state_dict_metadata"].items():
            if entry.name.endswith(".TensorStorageMetadata"):
                value: Any = _tensor(metadata, key, entry, places, budget)
            else:
                budget.steps.spend(100)  # opening a zip takes about as long
                loaded = _load(places[key, None], budget)
                value = loaded.value
                names += loaded.names
            _insert(root, routes.get(key, (key,)), value)
        names += (name for name in unpickler.names if not name.startswith(_OWN_NAMES) or is_code(name))
        checkpoint = into_parts(_with_lists(root), folder.absolute().name, metadata.path, stored_bytes)
    return replace(checkpoint, globals=beyond_tensors(names))


def _load(source: Source, budget: Budget) -> Loaded:
    if source.read(0, 2) != b"PK":
        cause = "a chunk in it is damaged, or was stored compressed or as safetensors, which ckpt does not read"
        raise DamageError(source.path, DamageCode.MALFORMED, cause)
    return load_zip(Archive(source), budget)


def _places(metadata: Source, storage_data: dict[Object, Object]) -> dict[tuple[str, Shape | None], Source]:
    """Return the bytes of each chunk, by its tensor's key and its corner. A plain value has the corner None."""
    names = sorted({_text(info.state["relative_path"]) for info in storage_data.values()})
    require_at_most(len(names), limits.SHARDS, "shards")
    for name in names:
        if PureWindowsPath(name).name != name or name in ("", "..") or "\0" in name:
            raise ValueError(f"it names the file {name!r}, which is not in its folder")
    files = dict(
        zip(names, require_shards([metadata.path.parent / name for name in names], metadata.path), strict=True)
    )
    places = {}
    for index, info in storage_data.items():
        file, (offset, length) = files[info.state["relative_path"]], (info.state["offset"], info.state["length"])
        require_shape((offset, length), is_dense=False)
        if offset + length > file.size:
            raise DamageError(file.path, DamageCode.TRUNCATED, "the file is cut short")
        corner = index.state.get("offset")
        places[_text(index.state["fqn"]), None if corner is None else _size(corner)] = file.range(offset, length)
    return places


def _tensor(
    metadata: Source, key: str, entry: Object, places: dict[tuple[str, Shape | None], Source], budget: Budget
) -> Tensor | Omitted:
    properties, shape = entry.state["properties"].state, _size(entry.state["size"])
    name = (properties["dtype"] if isinstance(properties, dict) else properties[0]).dotted.removeprefix("torch.")
    if name not in READABLE:
        return Omitted("", name, shape)
    budget.values.spend(len(entry.state["chunks"]))
    chunks = []
    for corner, sides in ((_size(each.state["offsets"]), _size(each.state["sizes"])) for each in entry.state["chunks"]):
        if any(start + side > whole for start, side, whole in zip(corner, sides, shape, strict=True)) and all(sides):
            raise ValueError(f"a chunk of {key} reaches outside it")
        if all(sides):
            chunks.append(_Chunk(places[key, corner], corner, sides))
    chunks.sort(key=lambda chunk: chunk.corner)
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape) or _overlap(chunks, budget):
        raise DamageError(metadata.path, DamageCode.MISSING_TENSOR, f"the chunks of {key} do not add up to all of it")
    dtype = resolve_dtype(name)
    return Tensor(dtype, shape, partial(_joined, key, dtype, shape, chunks))


def _overlap(chunks: list[_Chunk], budget: Budget) -> bool:
    """Return whether any two of the chunks, which are sorted by corner, share a value."""
    if len(chunks) < 2 or not chunks[0].shape:
        return False
    starts = np.array([chunk.corner for chunk in chunks])
    stops = starts + [chunk.shape for chunk in chunks]
    # Only the chunks that start before one ends along the first axis can overlap it.
    for at, end in enumerate(np.searchsorted(starts[:, 0], stops[:, 0]).tolist()):
        if end > at + 1:
            budget.steps.spend((end - at) // 64)
            if ((starts[at + 1 : end] < stops[at]) & (stops[at + 1 : end] > starts[at])).all(axis=1).any():
                return True
    return False


def _joined(key: str, dtype: DType, shape: Shape, chunks: list[_Chunk]) -> Iterator[Array]:
    """Yield a tensor's values. Chunks of whole rows follow one another, and any others are pieced together."""
    if all(chunk.shape[1:] == shape[1:] for chunk in chunks):
        for chunk in chunks:
            yield from chunk.view(key, dtype).chunks()
        return
    views = [chunk.view(key, dtype) for chunk in chunks]

    def fill(box: Array, corner: Sequence[int]) -> None:
        for chunk, view in zip(chunks, views, strict=True):
            start = np.maximum(corner, chunk.corner)
            stop = np.minimum(np.add(corner, box.shape), np.add(chunk.corner, chunk.shape))
            if (start < stop).all():
                view.fill(box[tuple(map(slice, start - corner, stop - corner))], (start - chunk.corner).tolist())

    yield from in_slabs(dtype, shape, fill)


class _Branch(dict[Any, Any]):
    """A container that flattening took apart. Integer keys are the positions in a list."""


def _insert(root: dict[Any, Any], route: Sequence[Any], value: Any) -> None:
    require_depth(len(route))
    if not all(type(step) is str or (type(step) is int and 0 <= step < limits.TENSORS) for step in route):
        raise ValueError("a key is neither text nor a position")
    *parents, last = route
    for step in parents:
        if not isinstance(root := root.setdefault(step, _Branch()), _Branch):
            raise ValueError(f"{step} is both a value and a container")
    if root.setdefault(last, value) is not value:
        raise ValueError(f"{last} appears twice")


def _with_lists(branch: dict[Any, Any]) -> Any:
    entries = {key: _with_lists(item) if isinstance(item, _Branch) else item for key, item in branch.items()}
    is_list = entries and entries.keys() == set(range(len(entries)))
    return [entries[position] for position in range(len(entries))] if is_list else entries


def _size(record: Object) -> Shape:
    require_shape(sides := record.arguments[0])
    return tuple(sides)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a name is not text")
    return value
