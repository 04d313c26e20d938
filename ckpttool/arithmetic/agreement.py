"""Whether tensors of two models may be mixed. Reads no tensor data."""

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.arithmetic.difference import differing_options
from ckpttool.arithmetic.pairing import are_comparable
from ckpttool.checkpoint import Checkpoint
from ckpttool.tensor import Tensor

_SHOWN = 3
# These change what weights mean and leave no trace in the shapes, so a mixture would load and compute rubbish.
_UNSEEN_LETTERS = {"u", "c"}
_UNSEEN_OPTIONS = ("face_type", "morph_factor")


def unlike_tensors(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> list[str]:
    """For each tensor that differs in shape or in kind, what it is in `theirs` and in `ours`."""
    pairs = {name: (ours.get(name), theirs.get(name)) for name in {**ours, **theirs}}
    return [
        f"{name} is {_described(b, a)} against {_described(a, b)}"
        for name, (a, b) in pairs.items()
        if not (a and b and are_comparable(a, b) and a.is_float == b.is_float)
    ]


def unlike_options(ours: Checkpoint, theirs: Checkpoint, parts: Collection[str]) -> list[str]:
    """Likewise for what the shapes of these parts cannot show. Bare tensors have nothing to compare."""
    if ours.family and theirs.family and ours.family != theirs.family:
        return [f"the family is {theirs.family} against {ours.family}"]
    unseen = (*_UNSEEN_OPTIONS, "gan_patch_size") if "GAN" in parts else _UNSEEN_OPTIONS
    return [
        f"{key} is {b} against {a}"
        for key, (a, b) in differing_options(ours.options, theirs.options).items()
        if a is not None and b is not None and (key in unseen or (key == "archi" and _letters(a) != _letters(b)))
    ]


def first_of(differences: list[str]) -> str:
    rest = f"; and {len(differences) - _SHOWN:,} more" if differences[_SHOWN:] else ""
    return "; ".join(differences[:_SHOWN]) + rest


def _described(tensor: Tensor | None, other: Tensor | None) -> str:
    if tensor is None:
        return "absent"
    return tensor.dtype.name if other and are_comparable(tensor, other) else str(tensor.shape)


def _letters(archi: Any) -> set[str]:
    return _UNSEEN_LETTERS & set(str(archi))
