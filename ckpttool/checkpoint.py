"""The in-memory form of a checkpoint, which every format is read into and written from.

A `Checkpoint` holds `Part`s, each a network or an optimizer's state, and a `Part` holds lazy `Tensor`s.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from ckpttool.nesting import ABSENT, Reference, plain_values, substitute, with_entries
from ckpttool.tensor import Array, Shape, Tensor

Role: TypeAlias = Literal["weights", "optimizer", "other"]
Place: TypeAlias = tuple[str, str]
"""A part's name and a key in that part."""

STEP_KEY = "iters:0"
"""The key of an optimizer's step counter."""


@dataclass(frozen=True, eq=False)
class Table:
    """A table of numbers whose rows may differ in length, such as the loss history.

    Attributes:
        values: A two-dimensional float64 array. In a loss history it has one row per iteration, oldest first, and one
            column per loss. Short rows are padded with NaN.
        widths: The length of each row, or None if all are equally long. They differ if, for example, a fork of
            DeepFaceLab began to record a third loss.
    """

    values: Array = field(default_factory=lambda: np.empty((0, 0)))
    widths: Array | None = None

    @classmethod
    def stack(cls, blocks: Sequence[Array]) -> "Table":
        """Build a table from the rows of several two-dimensional arrays."""
        return cls.gather([block.shape for block in blocks], blocks)

    @classmethod
    def gather(cls, shapes: Sequence[Shape], blocks: Iterable[Array]) -> "Table":
        """Build a table as `stack` does, holding only one block in memory at a time. `shapes` are the blocks'."""
        counts, widths = [shape[0] for shape in shapes if shape[0]], [shape[1] for shape in shapes if shape[0]]
        values, start = np.empty((sum(counts), max(widths, default=0))), 0
        for block in filter(len, blocks):
            rows, start = values[start : start + len(block)], start + len(block)
            rows[:, : block.shape[1]], rows[:, block.shape[1] :] = block, np.nan
        return cls(values, np.repeat(np.array(widths, np.uint8), counts) if len(set(widths)) > 1 else None)

    def __len__(self) -> int:
        return len(self.values)

    def blocks(self) -> Iterator[Array]:
        """Yield each run of equally long rows as an array, without padding."""
        if self.widths is None:
            yield self.values
            return
        edges = [0, *(np.flatnonzero(np.diff(self.widths)) + 1), len(self)]
        for start, stop in pairwise(edges):
            yield self.values[start:stop, : self.widths[start]]

    def extended(self, rows: Sequence[Sequence[float]] | Array) -> "Table":
        """Return a new table with `rows` appended."""
        return Table.stack([*self.blocks(), np.array(rows, np.float64)])


@dataclass(frozen=True)
class TensorRole:
    """What a tensor is for, in a file that mixes weights with optimizer state.

    Attributes:
        kind: A weight, an optimizer's slot, a weight's exponential moving average, or a counter.
        owner: The key of the weight that the tensor belongs to, if known.
        slot: The name of the slot or counter, as the program that wrote the file calls it.
        rule: The update rule that uses the slot, such as "adam", if known.
        label: The variable's own name, where its key is a path of attributes.
    """

    kind: Literal["weight", "slot", "ema", "counter"]
    owner: str | None = None
    slot: str | None = None
    rule: str | None = None
    label: str | None = None


@dataclass(frozen=True)
class Omitted:
    """A stored tensor that ckpt leaves out, because safetensors cannot hold its type."""

    key: str
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.key} ({self.dtype})"


@dataclass(frozen=True)
class GraphValue:
    """An input or an output of an exported graph.

    Attributes:
        dtype: The name of its type, or None if it is not a tensor.
        shape: Each axis's length or, if that is free, its name or None. None if not even the axes are declared.
    """

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Signature:
    """How to run the graph of an ONNX file.

    Attributes:
        inputs: What it takes, in order.
        outputs: What it returns, in order.
        kind: The family that it was exported from, such as "SAEHD", or None if the file does not show that.
        resolution: The side of the pictures that a face model takes, or None for any other model.
        opset: The version of the standard operators.
        producer: The program that wrote the file.
    """

    inputs: tuple[GraphValue, ...]
    outputs: tuple[GraphValue, ...]
    kind: str | None
    resolution: int | None
    opset: int | None
    producer: str | None


@dataclass(frozen=True)
class Part:
    """One network's weights, or one optimizer's state. Parts are frozen: `map` makes a changed copy.

    Attributes:
        name: The part's name, such as "encoder".
        tensors: The tensors by key, in stored order.
        role: "weights" for a network, "optimizer", or "other" for what else a PyTorch checkpoint holds as tensors, such
            as a best score or a random generator's state. Only weights are counted as parameters, cast and averaged.
        path: The file that the part was read from, if any.
        roles: What each tensor is for, by key. Empty unless the part comes from a TensorFlow checkpoint or an .npz,
            which mix weights with optimizer state, or is a PyTorch optimizer.
        nesting: The containers and plain values around the tensors in a PyTorch checkpoint, as `ckpttool.nesting`
            describes. None stands for a plain dict of the tensors.
    """

    name: str
    tensors: dict[str, Tensor]
    role: Role = "weights"
    _: KW_ONLY
    path: Path | None = None
    roles: dict[str, TensorRole] = field(default_factory=dict)
    nesting: Any = None

    @property
    def size(self) -> int:
        """The number of values in all the tensors. A tied tensor counts once."""
        return sum(tensor.size for tensor in distinct(self.tensors.values()))

    @property
    def nbytes(self) -> int:
        """The stored size of all the tensors in bytes, with a tied tensor once for each of its names."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def step(self) -> int | None:
        """The number of steps that an optimizer has taken, or None if the part has no valid step counter."""
        counter = self.tensors.get(STEP_KEY)
        return None if counter is None else whole_number(counter)

    def map(self, function: Callable[[str, Tensor], Tensor]) -> "Part":
        """Return a copy of the part with each tensor replaced.

        Args:
            function: Called as `function(key, tensor)`. It returns the new tensor.
        """
        return replace(self, tensors={key: function(key, tensor) for key, tensor in self.tensors.items()})

    def nested(self) -> Any:
        """Return the nesting with the tensors in their places. Those that have none are added by key."""
        if self.nesting is None:
            return dict(self.tensors)
        unplaced = dict(self.tensors)

        def tensor_at(reference: Reference) -> Any:
            unplaced.pop(reference.key or "", None)
            return self.tensors.get(reference.key or "", ABSENT)

        nested = with_entries(substitute(self.nesting, tensor_at), unplaced)
        return {} if nested is ABSENT else nested


@dataclass(frozen=True)
class Checkpoint:
    """A model's whole state, or just the tensors of a weight file.

    A checkpoint is frozen: `map` and `with_parts` make changed copies. Its tensors are read lazily, so the files must
    stay unchanged while it is in use.

    Attributes:
        parts: The networks and optimizer states, by name.
        name: The model's name, or None if unknown.
        family: The kind of model, such as "SAEHD", or None for bare tensors.
        iteration: The number of iterations trained, or None if unknown.
        options: The model's options, by name.
        loss_history: The losses of each iteration, in `loss_history.values`. The last row is that of `iteration`.
        seed: The seed of all random draws in training, or None if there is none.
        previews: The batch of training pictures from which DeepFaceLab draws its preview.
        extras: Any other entries of `data.dat`. Forks of DeepFaceLab add keys of their own.
        metadata: The safetensors metadata that other programs wrote.
        omitted: The stored tensors that were left out, because of their type or of where they are stored.
        nesting: The containers and plain values around the parts in a PyTorch checkpoint, as `ckpttool.nesting`
            describes. None stands for the lone part itself, or else for a plain dict of the parts.
        globals: The dotted names that loading the file with PyTorch would import, beyond tensors and plain containers.
            They describe the file that was read, and are never written.
        unused: Bytes of the file that no part holds, such as those of omitted tensors. Reading them checks their CRC.
        layers_with_code: The layers of a Keras model that hold Python code, such as a Lambda. Never written either.
        signature: The inputs and outputs of an ONNX file's graph. Never written either.
    """

    parts: dict[str, Part]
    name: str | None = None
    family: str | None = None
    iteration: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    loss_history: Table = field(default_factory=Table)
    seed: int | None = None
    _: KW_ONLY
    previews: Any = None
    extras: dict[Any, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    omitted: tuple[Omitted, ...] = ()
    nesting: Any = None
    globals: tuple[str, ...] = ()
    unused: tuple[Tensor, ...] = ()
    layers_with_code: tuple[str, ...] = ()
    signature: Signature | None = None

    @property
    def parameters(self) -> int:
        """The number of values in the networks, without optimizer state. A tied tensor counts once."""
        networks = (part for part in self.parts.values() if part.role == "weights")
        return sum(tensor.size for tensor in distinct(each for part in networks for each in part.tensors.values()))

    @property
    def values(self) -> dict[str, Any]:
        """The plain values of a PyTorch checkpoint, such as its epoch, by dotted path. Optimizers' are left out."""
        is_whole = self.nesting is None and self.is_lone_part
        parts = (part for part in self.parts.values() if part.role != "optimizer" and part.nesting is not None)
        return plain_values([("", self.nesting), *(("" if is_whole else part.name, part.nesting) for part in parts)])

    @property
    def ties(self) -> list[list[Place]]:
        """The places of each tensor that has several names, in stored order."""
        places: dict[Hashable, list[Place]] = {}
        for part in self.parts.values():
            for key, tensor in part.tensors.items():
                if tensor.tie is not None:
                    places.setdefault(tensor.tie, []).append((part.name, key))
        return [group for group in places.values() if len(group) > 1]

    @property
    def nbytes(self) -> int:
        """The stored size of all tensors in bytes, including optimizer state."""
        return sum(part.nbytes for part in self.parts.values())

    @property
    def is_lone_part(self) -> bool:
        """Whether this is the content of a single weight file, rather than a model."""
        return self.family is None and len(self.parts) == 1

    @property
    def has_one_namespace(self) -> bool:
        """Whether all tensors came from one flat file, so that a key identifies a tensor without its part's name."""
        # PyTorch's optimizers have roles too, but each has its own nesting, and they all use the same keys.
        is_sorted_by_role = all(part.roles and part.nesting is None for part in self.parts.values())
        return self.is_lone_part or (self.family is None and is_sorted_by_role)

    def with_parts(self, parts: Iterable[Part]) -> "Checkpoint":
        """Return a copy of the checkpoint with other parts.

        Args:
            parts: All the parts of the copy, in order. Each is stored under its own `name`.
        """
        return replace(self, parts={part.name: part for part in parts})

    def map(self, function: Callable[[Part, str, Tensor], Tensor]) -> "Checkpoint":
        """Return a copy of the checkpoint with each tensor replaced.

        Args:
            function: Called as `function(part, key, tensor)`. It returns the new tensor. Build that with `Tensor.map`,
                and no values are read until the copy is saved.
        """
        return self.with_parts(part.map(partial(function, part)) for part in self.parts.values())

    def with_keys(self, new_key: Callable[[Part, str], str | None]) -> "Checkpoint":
        """Return a copy of the checkpoint with tensors renamed or removed. Ties, roles and nestings follow.

        Args:
            new_key: Called as `new_key(part, key)`. It returns the tensor's new key, which must be unique in the part,
                or None to remove the tensor. A part that loses all its tensors is removed too.
        """
        keys = {name: {key: new_key(part, key) for key in part.tensors} for name, part in self.parts.items()}
        owners = {old: new for name in keys if self.parts[name].role == "weights" for old, new in keys[name].items()}

        def renamed(nesting: Any, own_part: str = "") -> Any:
            def moved(reference: Reference) -> Any:
                if reference.key is None:
                    return reference
                key = keys.get(own_part if reference.part is None else reference.part, {}).get(reference.key)
                return ABSENT if key is None else Reference(reference.part, key)

            return None if (result := substitute(nesting, moved)) is ABSENT else result

        def with_owner(role: TensorRole) -> TensorRole:
            return replace(role, owner=owners.get(role.owner, role.owner)) if role.owner else role

        parts = []
        for name, part in self.parts.items():
            kept = {old: new for old, new in keys[name].items() if new is not None}
            tensors = {new: part.tensors[old] for old, new in kept.items()}
            roles = {new: with_owner(part.roles[old]) for old, new in kept.items() if old in part.roles}
            if tensors or not part.tensors:
                parts.append(replace(part, tensors=tensors, roles=roles, nesting=renamed(part.nesting, name)))
        return replace(self.with_parts(parts), nesting=renamed(self.nesting))

    def nested(self) -> Any:
        """Return the object that PyTorch would store: the nesting, with the parts and tensors in their places.

        The entry of a part or a tensor that is gone is left out. A part that has no place is added by its name.
        """
        if self.nesting is None:
            parts = {name: part.nested() for name, part in self.parts.items()}
            return next(iter(parts.values())) if self.is_lone_part else parts
        unplaced = {name: dict(part.tensors) for name, part in self.parts.items()}

        def content_at(reference: Reference) -> Any:
            if (part := self.parts.get(reference.part or "")) is None:
                return ABSENT
            if reference.key is None:
                unplaced[part.name].clear()
                return part.nested()
            unplaced[part.name].pop(reference.key, None)
            return part.tensors.get(reference.key, ABSENT)

        nested = substitute(self.nesting, content_at)
        rest = {name: replace(self.parts[name], tensors=left).nested() for name, left in unplaced.items() if left}
        return {} if (nested := with_entries(nested, rest)) is ABSENT else nested


def distinct(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the tensors without those that are tied to an earlier one."""
    seen: set[Hashable] = set()
    for tensor in tensors:
        if tensor.tie is None or tensor.tie not in seen:
            seen.add(tensor.tie)
            yield tensor


def distinct_bytes(parts: Iterable[Part]) -> int:
    """Return the size of the parts, with a tied tensor counted once."""
    return sum(tensor.nbytes for tensor in distinct(each for part in parts for each in part.tensors.values()))


def whole_number(counter: Tensor) -> int | None:
    """Return a counter's value, or None unless it is a single finite number that fits in 64 bits."""
    if counter.size != 1 or counter.dtype.kind not in "iuf":
        return None
    value = counter.read().item()
    return int(value) if abs(value) < 2**63 else None
