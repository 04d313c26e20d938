"""Whether stored parts are those that a model's options call for. Reads no tensor data."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ckpttool.checkpoint import Part
from ckpttool.errors import DamageError
from ckpttool.nn.saveable import Saveable
from ckpttool.text import some_of


def misfit(
    holder: Saveable, name: str, part: Part | None, path: Path, skipped: Collection[str] = ()
) -> DamageError | None:
    """Why `part` cannot fill `holder` exactly, if it cannot. The keys in `skipped` need no values."""
    return next(misfits(holder, name, part, path, skipped), None)


def misfits(
    holder: Saveable, name: str, part: Part | None, path: Path, skipped: Collection[str] = ()
) -> Iterator[DamageError]:
    remedy = f"Restore it from a backup, or start it afresh with `ckpt resume-train --reinit {name}`."
    if part is None:
        yield DamageError(path, "missing-part", f"the part {name} is missing", remedy)
        return
    weights = holder.weights_by_key
    if unknown := [key for key in part.tensors if key not in weights]:
        cause = f"{name} holds {some_of(unknown)}, for which a model with these options has no place"
        yield DamageError(path, "unknown-tensor", cause, remedy, tensor=unknown[0])
    for key, tensor in part.tensors.items():
        if key in weights and key not in skipped and not weights[key].fits(tensor.shape):
            cause = f"{key} has the shape {tensor.shape}, but the model's options call for {weights[key].shape}"
            yield DamageError(path, "shape-mismatch", cause, remedy, tensor=key)
    if missing := [key for key in weights if key not in part.tensors and key not in skipped]:
        yield DamageError(path, "missing-tensor", f"{name} lacks {some_of(missing)}", remedy, tensor=missing[0])
