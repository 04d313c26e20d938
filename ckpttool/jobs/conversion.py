"""From one format to another."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.edit.cast import Cast
from ckpttool.errors import InputError
from ckpttool.formats.detect import Format
from ckpttool.formats.dtypes import resolve_dtype
from ckpttool.formats.leras import needs_widening
from ckpttool.health.findings import structural_findings
from ckpttool.store.access import AnyPath
from ckpttool.store.locate import destination, find
from ckpttool.store.location import Location
from ckpttool.store.writer import writing
from ckpttool.tensor import Array

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversion:
    path: Path
    format: Format
    tensors: int
    nbytes: int
    largest_error: float
    """The largest absolute rounding error of the cast, and below, where it was."""
    largest_error_in: str | None
    kept: Path | None
    """Where the model that was replaced has gone."""


def convert(
    source: AnyPath,
    target: AnyPath,
    *,
    model: str | None = None,
    to: Format | None = None,
    dtype: Any = None,
    optimizer: bool = True,
    keep_previews: bool = False,
    force: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Stream a checkpoint to `target`, whole or not at all. `on_progress` gets the bytes done and the total."""
    origin = find(Path(source), model)
    reading = origin.read()
    for finding in structural_findings(origin, reading):
        if finding.severity == "error":
            raise finding.damage
        log.warning("%s: %s.", finding.damage.path, finding.damage.cause)
    checkpoint = reading.checkpoint
    location = destination(Path(target), checkpoint, to)
    in_place = location.site.is_same(origin.site)

    # A single file is overwritten as `cp` would. A folder may hold weeks of training that this copy lacks.
    with writing(location, overwrite=force, keep=in_place or location.path.is_dir()) as writer:
        if in_place:
            checkpoint = origin.read().whole()  # taking the lock may have finished an interrupted save
        if not optimizer:
            checkpoint = _without_optimizers(checkpoint, origin)
        cast = Cast(resolve_dtype(dtype or "float32"))
        if dtype:
            checkpoint = cast.weights_of(checkpoint)
        checkpoint = _adapted(checkpoint, location, keep_previews)
        writer.save(_counted(checkpoint, on_progress) if on_progress else checkpoint)
    tensors = sum(len(part.tensors) for part in checkpoint.parts.values())
    return Conversion(
        location.path,
        location.format,
        tensors,
        checkpoint.nbytes,
        cast.largest_error,
        cast.largest_error_in,
        writer.kept,
    )


def _without_optimizers(checkpoint: Checkpoint, origin: Location) -> Checkpoint:
    weights = [part for part in checkpoint.parts.values() if part.role == "weights"]
    if not weights:
        raise InputError(f"{origin.path}: it holds no weights, so nothing would be left. Leave out --no-optimizer.")
    return checkpoint.with_parts(weights)


def _adapted(checkpoint: Checkpoint, location: Location, keep_previews: bool) -> Checkpoint:
    """The checkpoint as it goes to `location`, with a notice for each thing that will differ there."""
    if location.format == "safetensors":
        if checkpoint.previews is None or keep_previews:
            return checkpoint
        log.warning("The preview batch holds training pictures and is left out. --keep-previews keeps it.")
        return replace(checkpoint, previews=None)
    tensors = (tensor for part in checkpoint.parts.values() for tensor in part.tensors.values())
    for dtype in sorted({tensor.dtype.name for tensor in tensors if needs_widening(tensor)}):
        log.warning("DeepFaceLab cannot load %s, so those values are stored as float32.", dtype)
    if checkpoint.iteration == 0:
        log.warning("The iteration is stored as 1: at 0, DeepFaceLab would overwrite the model.")
    if checkpoint.metadata and checkpoint.family is None:
        log.warning(
            "A weight file has no place for the metadata (%s), which is left out.", ", ".join(checkpoint.metadata)
        )
    return checkpoint


def _counted(checkpoint: Checkpoint, on_progress: Callable[[int, int], object]) -> Checkpoint:
    done, total = 0, checkpoint.nbytes

    def count(chunk: Array) -> Array:
        nonlocal done
        done += chunk.nbytes
        on_progress(done, total)
        return chunk

    return checkpoint.map(lambda _part, _key, tensor: tensor.map(count))
