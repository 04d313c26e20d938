"""Comparing two checkpoints: the full difference, and the mismatches that forbid mixing their weights."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from ckpttool.arithmetic.pairing import TensorRef, are_comparable, tensors_by_name
from ckpttool.arithmetic.statistics import Distance, combine_distances, distances
from ckpttool.checkpoint import Checkpoint, Role
from ckpttool.families.dfl.files import SHAPELESS_ARCHI_LETTERS, SHAPELESS_OPTIONS
from ckpttool.formats.pytorch.optimizers import settings_of
from ckpttool.nesting import plain_values
from ckpttool.tensor import Tensor

_SHOWN_MISMATCHES = 3


class Pair(NamedTuple):
    """A value in checkpoint A and in checkpoint B. A side that lacks the value has None."""

    a: Any
    b: Any


@dataclass(frozen=True)
class TensorDifference:
    """The comparison of one tensor in checkpoints A and B.

    Attributes:
        name: The tensor's name in both checkpoints: its key without `:0`, after its part's name if they are models.
        part: The name of the tensor's part.
        key: The tensor's key in that part.
        role: The part's role, such as "weights" or "optimizer".
        a: The tensor in A, or None if A lacks it.
        b: The tensor in B, or None if B lacks it.
        distance: How far the values are apart. None unless both sides have the tensor in the same shape.
    """

    name: str
    part: str
    key: str
    role: Role
    a: Tensor | None
    b: Tensor | None
    distance: Distance | None

    @property
    def status(self) -> Literal["same", "changed", "reshaped", "added", "removed"]:
        """What happened to the tensor from A to B. Equal values are "same", even if their dtypes differ."""
        if self.distance:
            return "changed" if self.distance.differs else "same"
        return "added" if self.a is None else "removed" if self.b is None else "reshaped"


@dataclass(frozen=True)
class Difference:
    """The comparison of checkpoints A and B. Names, seeds, loss histories and previews are not compared.

    Attributes:
        family: The family of A and of B, as a tuple.
        iteration: The iteration of A and of B, as a tuple.
        options: The options that differ, by name, each as a tuple of A's value and B's.
        tensors: The comparison of every tensor, including those that are the same.
        values: If both come from PyTorch, the plain values and optimizers' settings that differ, in the form of
            `options`.
    """

    family: Pair
    iteration: Pair
    options: dict[str, Pair]
    tensors: list[TensorDifference]
    values: dict[str, Pair] = field(default_factory=dict)

    @property
    def differing(self) -> list[TensorDifference]:
        """The tensors whose status is not "same"."""
        return [tensor for tensor in self.tensors if tensor.status != "same"]

    @property
    def identical(self) -> bool:
        """Whether the family, the iteration, the options, the plain values and all tensors are the same."""
        has_changes = self.options or self.values or self.differing
        return all(a == b for a, b in (self.family, self.iteration)) and not has_changes


def difference(a: Checkpoint, b: Checkpoint) -> Difference:
    """Compare two checkpoints, reading every tensor that both have."""
    in_a, in_b = tensors_by_name(a, b), tensors_by_name(b, a)
    # When a single file is compared with a model, report the model's part names: they say more than a file name.
    places = in_b if a.is_lone_part and not b.is_lone_part else in_a

    sides = {name: (_tensor(in_a.get(name)), _tensor(in_b.get(name))) for name in in_a | in_b}
    pairs = {name: (old, new) for name, (old, new) in sides.items() if old and new and are_comparable(old, new)}
    found = dict(zip(pairs, distances(list(pairs.values())), strict=True))
    # Two single files count as the same part, even if their names differ.
    one_part = next(iter(a.parts)) if a.is_lone_part and b.is_lone_part else None
    tensors = []
    for name, (old, new) in sides.items():
        part, key = places.get(name) or in_a.get(name) or in_b[name]
        tensors.append(TensorDifference(name, one_part or part.name, key, part.role, old, new, found.get(name)))
    options = differing_options(a.options, b.options)
    # Bare tensors have no such values, and yet are the same weights.
    values = differing_options(*both) if all(both := (_plain_values(a), _plain_values(b))) else {}
    return Difference(Pair(a.family, b.family), Pair(a.iteration, b.iteration), options, tensors, values)


def _plain_values(checkpoint: Checkpoint) -> dict[str, Any]:
    values = checkpoint.values
    for part in checkpoint.parts.values():
        if settings := settings_of(part):
            path = "param_groups" if checkpoint.is_lone_part else f"{part.name}.param_groups"
            values |= plain_values([(path, settings)])
    # PyTorch has no arrays of text, so a copy that ckpt wrote for it has lists.
    return {key: value.read().tolist() if isinstance(value, Tensor) else value for key, value in values.items()}


def differing_options(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Pair]:
    """Return the options whose values differ. A missing option counts as None."""
    return {key: Pair(a.get(key), b.get(key)) for key in {**a, **b} if not _is_same(a.get(key), b.get(key))}


def total_distance(tensors: Iterable[TensorDifference]) -> Distance:
    """Return the distance of several tensors taken as one vector.

    If any are floating-point, only those count, because a step counter would dwarf the optimizer's slots.
    """
    measured = [(each.distance, each.a.is_float) for each in tensors if each.distance and each.a]
    has_floats = any(is_float for _, is_float in measured)
    return combine_distances([found for found, is_float in measured if is_float == has_floats])


def _tensor(ref: TensorRef | None) -> Tensor | None:
    return ref.tensor if ref else None


def _is_same(a: Any, b: Any) -> bool:
    """Compare two option values by content. NaN equals NaN, and a list equals a tuple."""
    match a, b:
        case Tensor(), Tensor():
            return are_comparable(a, b) and _is_same(a.read().ravel().tolist(), b.read().ravel().tolist())
        case dict(), dict():
            return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
        case (list() | tuple(), list() | tuple()):
            return len(a) == len(b) and all(map(_is_same, a, b))
    a, b = (each.item() if isinstance(each, np.generic) else each for each in (a, b))
    return bool(a == b or (a != a and b != b))


def tensor_mismatches(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> list[str]:
    """Describe each tensor that one side lacks, or that differs in shape or in being floating-point.

    Each description gives `theirs` first, as in "dense/bias is (8,) against (4,)".
    """
    pairs = {name: (ours.get(name), theirs.get(name)) for name in {**ours, **theirs}}
    return [
        f"{name} is {_describe(b, a)} against {_describe(a, b)}"
        for name, (a, b) in pairs.items()
        if not (a and b and are_comparable(a, b) and a.is_float == b.is_float)
    ]


def option_mismatches(ours: Checkpoint, theirs: Checkpoint, parts: Collection[str]) -> list[str]:
    """Describe the differences in family or options that make `parts` incompatible even if their shapes match.

    Anything that one side does not record is skipped, so bare tensors always pass.
    """
    if ours.family and theirs.family and ours.family != theirs.family:
        return [f"the family is {theirs.family} against {ours.family}"]
    shapeless = {name for name, part in SHAPELESS_OPTIONS.items() if part is None or part in parts}
    return [
        f"{key} is {b} against {a}"
        for key, (a, b) in differing_options(ours.options, theirs.options).items()
        if a is not None
        and b is not None
        and (key in shapeless or (key == "archi" and _archi_letters(a) != _archi_letters(b)))
    ]


def first_few(differences: list[str]) -> str:
    """Join the first few mismatches for a message, and count the rest."""
    rest = f"; and {len(differences) - _SHOWN_MISMATCHES:,} more" if differences[_SHOWN_MISMATCHES:] else ""
    return "; ".join(differences[:_SHOWN_MISMATCHES]) + rest


def _describe(tensor: Tensor | None, other: Tensor | None) -> str:
    """Say how `tensor` differs from `other`: by its absence, its dtype or its shape."""
    if tensor is None:
        return "absent"
    return tensor.dtype.name if other and are_comparable(tensor, other) else str(tensor.shape)


def _archi_letters(archi: Any) -> frozenset[str]:
    return SHAPELESS_ARCHI_LETTERS & set(str(archi))
