"""Whether stored parts are those that a model's options call for. Reads no tensor data."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ckpttool.checkpoint import Part
from ckpttool.errors import DamageError
from ckpttool.formats.leras import is_optimizer_name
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
    if part is None:
        yield missing_part(path, name)
        return
    weights = holder.weights_by_key
    if unknown := [key for key in part.tensors if key not in weights]:
        cause = f"{name} holds {some_of(unknown)}, for which a model with these options has no place"
        yield DamageError(path, "unknown-tensor", cause, _remedy(name), tensor=unknown[0])
    for key, tensor in part.tensors.items():
        if key in weights and key not in skipped and not weights[key].fits(tensor.shape):
            cause = f"{key} has the shape {tensor.shape}, but the model's options call for {weights[key].shape}"
            yield DamageError(path, "shape-mismatch", cause, _remedy(name), tensor=key)
    if missing := [key for key in weights if key not in part.tensors and key not in skipped]:
        yield missing_tensors(path, name, missing)


def missing_part(path: Path, name: str) -> DamageError:
    # An export without optimizers has lost nothing, so `repair` would leave it as it is.
    afresh = f"Start it afresh with `ckpt resume-train --reinit {name}`. If it was lost, `ckpt log` may list a copy."
    remedy = afresh if is_optimizer_name(name) else _remedy(name)
    return DamageError(path, "missing-part", f"the part {name} is missing", remedy)


def missing_tensors(path: Path, name: str, keys: list[str]) -> DamageError:
    return DamageError(path, "missing-tensor", f"{name} lacks {some_of(keys)}", _remedy(name), tensor=keys[0])


def _remedy(name: str) -> str:
    return f"Run `ckpt repair` on the model, or start the part afresh with `ckpt resume-train --reinit {name}`."
