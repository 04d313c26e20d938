"""`ckpt average`: the weighted mean of several models, or of several saves of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ckpttool.arithmetic.mean import Term, checked_weights, is_averaged, mean, newest
from ckpttool.errors import InputError
from ckpttool.formats.source import holding_files
from ckpttool.jobs.opening import find_sources
from ckpttool.jobs.saving import Saved, open_output, save
from ckpttool.progress import OnProgress
from ckpttool.store import AnyPath, Location
from ckpttool.verification.findings import structural_findings


@dataclass(frozen=True)
class Input:
    """One of the averaged models. `share` is its weight divided by the sum of all the weights."""

    path: str
    iteration: int | None
    share: float


@dataclass(frozen=True)
class Average:
    """What `average` did.

    Attributes:
        saved: Where the result was written.
        base: The input with the highest iteration, which supplied everything that is not averaged.
        tensors: How many tensors were averaged.
    """

    saved: Saved
    inputs: list[Input]
    base: str
    tensors: int


@holding_files()
def average(
    paths: Sequence[AnyPath],
    output: AnyPath,
    *,
    weights: Sequence[float] | None = None,
    model: str | Sequence[str] | None = None,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Average:
    """Write the weighted mean of the floating-point weights of several models, atomically.

    Everything else, such as options and optimizer state, comes from the input with the highest iteration.

    Args:
        paths: Two or more models with the same tensors, as in `open_checkpoint`.
        output: A .safetensors or .pt file, an .npy weight file, or a folder for DeepFaceLab's files.
        weights: One number for each path. They need not add up to 1, and are equal by default.
        model: The name of one of several models in a folder: one for all the paths, or one for each.
        force: Replace an existing `output`, which then goes into its history.
        on_progress: Called with the bytes done and the total.

    Returns:
        Where the result is, and what went into it.

    Raises:
        InputError: If an input is damaged, the inputs do not match, or `output` exists. Nothing is changed.
        WorkError: If writing fails, or the mean of a model holds NaN or infinity.
    """
    if len(paths) < 2:
        raise InputError("An average takes at least two models. Earlier saves of one are named like PATH@s1.")
    weights = checked_weights(weights, len(paths))
    sources = find_sources(paths, model)
    terms = list(map(_term, paths, sources, weights))
    result = mean(terms)
    with open_output(output, result, sources[terms.index(newest(terms))], force) as writer:
        if writer.stamps:  # see `open_output`
            terms = list(map(_term, paths, sources, weights))
            result = mean(terms)
        base = newest(terms)
        save(writer, result, sources[terms.index(base)], on_progress)
    inputs = [Input(term.label, term.checkpoint.iteration, term.weight / math.fsum(weights)) for term in terms]
    count = sum(is_averaged(part, tensor) for part in result.parts.values() for tensor in part.tensors.values())
    return Average(Saved.by(writer, result), inputs, base.label, count)


def _term(path: AnyPath, location: Location, weight: float) -> Term:
    """Read one input, refusing a damaged one."""
    stored = location.read()
    for finding in structural_findings(location, stored):
        if finding.is_error:
            raise finding.damage
    return Term(str(path), stored.checkpoint, weight)
