"""`ckpt diff`: comparing two checkpoints. `arithmetic/difference.py` does the comparison."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.arithmetic.difference import Difference, difference
from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.source import holding_files
from ckpttool.jobs.opening import find_sources
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import AnyPath, Location

log = logging.getLogger(__name__)


@holding_files()
def diff(
    a: AnyPath, b: AnyPath, *, model: str | Sequence[str] | None = None, on_progress: OnProgress | None = None
) -> Difference:
    """Compare two checkpoints in full, in any formats, and report what changed from `a` to `b`.

    Args:
        a: The first checkpoint, as in `open_checkpoint`.
        b: The second.
        model: The name of one of several models in a folder: one for both paths, or one for each.
        on_progress: Called with the bytes done and the total.

    Returns:
        The differences in family, iteration and options, and how far each tensor has moved.

    Raises:
        InputError: If a path leads to no checkpoint or to several, or a checkpoint is damaged.
    """
    locations = find_sources([a, b], model)
    stored = [location.read().whole() for location in locations]
    checkpoints = list(map(_as_far_as_shared, locations, stored, reversed(stored)))
    progress = ProgressCounter(on_progress, sum(checkpoint.nbytes for checkpoint in checkpoints))
    found = difference(*map(progress.checkpoint, checkpoints))
    pairs = zip(locations, checkpoints, strict=True)
    if not all(location.has_optimizer_aside and not (each.family or each.is_lone_part) for location, each in pairs):
        return found
    # The weights of a Hugging Face folder go by their own keys, with or without an optimizer beside them.
    tensors = [replace(each, name=each.key) if each.role == "weights" else each for each in found.tensors]
    return replace(found, tensors=tensors)


def _as_far_as_shared(location: Location, checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Leave out a Trainer's optimizer and state if the other side has none, so that a copy of its weights is equal."""
    if not location.has_optimizer_aside or checkpoint.family:
        return checkpoint
    if other.iteration is None:
        checkpoint = replace(checkpoint, iteration=None, options={})
    weights = [part for part in checkpoint.parts.values() if part.role == "weights"]
    if len(weights) != 1 or checkpoint.is_lone_part or any(part.role == "optimizer" for part in other.parts.values()):
        return checkpoint
    log.warning("%s: its optimizer is not compared, as the other checkpoint has none.", location.path)
    return checkpoint.with_parts(weights)
