"""Working out how a run's checkpoint can lose its optimizer state and nothing else, for `prune --run`."""

import re
from dataclasses import replace
from pathlib import Path

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.pytorch.writer import simplified_classes
from ckpttool.formats.signatures import is_legacy_pytorch
from ckpttool.formats.source import Source
from ckpttool.jobs.inspect import optimizer_summary
from ckpttool.jobs.ls import ListedCheckpoint
from ckpttool.nesting import Reference
from ckpttool.store import Location
from ckpttool.text import some_of

# What PyTorch's optimizers call their copies of the weights. `ax` is ASGD's average, which is its result.
_COPY_OF_WEIGHTS = re.compile(r"(?<![a-z])(ema|swa|ax|averaged?|shadow|slow|master|fp32)(?![a-z])", re.IGNORECASE)


def plan_stripping(entry: ListedCheckpoint) -> tuple[list[Path], dict[Location, Checkpoint]]:
    """Return the files that hold only optimizer state, and what is to stay at each location that also holds more.

    Raises:
        InputError: If anything else would be lost. Its `cause` says what.
    """
    if entry.error:
        raise entry.error
    if not entry.parameters:
        raise InputError("it holds no weights")
    if any("optim_states" in path.name for path in entry.stamps):
        raise InputError("DeepSpeed keeps the full-precision weights among the optimizer's state")
    files: list[Path] = []
    rewrites = {}
    for location in entry.stored.locations:
        checkpoint = location.read().whole()
        optimizers = [part for part in checkpoint.parts.values() if part.role == "optimizer"]
        rest = [part for part in checkpoint.parts.values() if part.role != "optimizer"]
        if not optimizers:
            continue
        own = {part.path or location.path for part in optimizers}
        has_own_files = own.isdisjoint(part.path or location.path for part in rest)
        # In a PyTorch file, plain values may stand beside the optimizer.
        if has_own_files and (rest or checkpoint.nesting is None) and location.format.write:
            files += sorted(own)
        else:
            rewrites[location] = _only(rest, checkpoint)
            _require_lossless(location, rewrites[location])
        for part in optimizers:
            _require_no_weights(checkpoint, part)
        if any(path.is_symlink() or path not in entry.stamps for path in own):
            raise InputError("its optimizer's state is behind a link")
    return files, rewrites


def _require_no_weights(checkpoint: Checkpoint, optimizer: Part) -> None:
    """Refuse an optimizer that holds weights, or that only its name shows to be one, as with `optim_params`."""
    roles = optimizer.roles
    if roles and not any(role.slot or role.kind != "slot" for role in roles.values()):
        raise InputError(f"{optimizer.name} is not laid out like an optimizer's state, and may be weights")
    if optimizer_summary(checkpoint, optimizer).has_averages:
        raise InputError("its optimizer holds the moving averages of the weights")
    if copies := [key for key, role in roles.items() if _COPY_OF_WEIGHTS.search(role.slot or key)]:
        raise InputError(f"its optimizer holds averaged or full-precision weights, such as {copies[0]}")


def _only(parts: list[Part], checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint with only these parts, and without the lists that held only others.

    Lightning refuses to resume without `optimizer_states`. With an empty list, it would silently start them afresh.
    """
    gone = [Reference(name) for name in checkpoint.parts.keys() - {part.name for part in parts}]

    def is_emptied(value: object) -> bool:
        return (
            isinstance(value, list)
            and bool(value)
            and all(isinstance(each, Reference) and each in gone for each in value)
        )

    if isinstance(nesting := checkpoint.nesting, dict):
        nesting = {key: value for key, value in nesting.items() if not is_emptied(value)}
    return replace(checkpoint.with_parts(parts), nesting=nesting)


def _require_lossless(location: Location, checkpoint: Checkpoint) -> None:
    """Refuse to rewrite a file unless the program that wrote it would load the same from it."""
    if location.format.write is None:
        raise InputError(f"ckpt does not write {location.format.description}")
    if location.format is PYTORCH:
        if is_legacy_pytorch(Source.at(location.path)):
            raise InputError("ckpt does not write the form from before PyTorch 1.6")
        if classes := checkpoint.globals or simplified_classes(checkpoint, location.path):
            raise InputError(f"ckpt cannot write its objects of {some_of(classes)}")
    if checkpoint.omitted:
        raise InputError(f"ckpt cannot write {some_of(list(map(str, checkpoint.omitted)))}")
