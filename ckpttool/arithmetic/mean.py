"""The weighted mean of several checkpoints' weights, summed in float64 as they are read."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ckpttool.arithmetic.difference import first_few, option_mismatches, tensor_mismatches
from ckpttool.arithmetic.pairing import TensorRef, aligned_blocks, full_key, tensors_by_name, wide_type
from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import InputError
from ckpttool.tensor import Array, DType, Tensor
from ckpttool.text import some_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Term:
    """One input of a mean: a checkpoint, its weight in the mean, and its name in messages (`label`)."""

    label: str
    checkpoint: Checkpoint
    weight: float


def checked_weights(weights: Sequence[float] | None, count: int) -> Sequence[float]:
    """Validate the user's weights for `count` models and return them. None gives equal weights."""
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        raise InputError(f"There are {count} models, so give {count} weights, not {len(weights)}.")
    if not math.isfinite(size := sum(map(abs, weights))):
        raise InputError("The weights must be finite numbers, such as 1,2.")
    if abs(math.fsum(weights)) <= 1e-12 * size:  # 0.1 + 0.2 - 0.3 is not quite 0
        raise InputError("The weights sum to zero, so there is no mean. Give other weights, such as 1,2.")
    return weights


def newest(terms: Sequence[Term]) -> Term:
    """Return the term with the highest iteration, or the first of them if several tie."""
    return max(terms, key=lambda term: term.checkpoint.iteration or 0)


def is_averaged(part: Part, tensor: Tensor) -> bool:
    """Return whether a tensor is averaged: only a network's floating-point and complex tensors are."""
    return part.role == "weights" and (tensor.is_float or tensor.dtype.kind == "c")


def mean(terms: Sequence[Term]) -> Checkpoint:
    """Return the newest checkpoint with its networks' weights replaced by lazy means. All else is kept as it is.

    Raises:
        InputError: The checkpoints do not have one architecture, or there is nothing to average. Reading a tensor of
            the result raises it too, if the mean is not finite.
    """
    base = newest(terms)
    if not any(is_averaged(part, t) for part in base.checkpoint.parts.values() for t in part.tensors.values()):
        raise InputError(f"{base.label}: it holds no floating-point weights, so there is nothing to average.")
    matches = [_matching_tensors(base, term) for term in terms]
    counted = [number for number, term in enumerate(terms) if term.weight]

    def averaged(part: Part, key: str, tensor: Tensor) -> Tensor:
        if not is_averaged(part, tensor):
            return tensor
        tensors = [matches[number][part.name, key] for number in counted]
        name, dtype = full_key(base.checkpoint, part, key), _common_dtype([tensor, *tensors])
        result = Tensor(dtype, tensor.shape, lambda: _mean_blocks(name, tensors, [terms[n] for n in counted], dtype))
        return result.tied_like(("mean", dtype), *tensors)

    return base.checkpoint.map(averaged)


def _matching_tensors(base: Term, term: Term) -> dict[tuple[str, str], Tensor]:
    """Check that `term` fits `base`, and return its tensors by the part name and key that they have in `base`."""
    ours, theirs = tensors_by_name(base.checkpoint, term.checkpoint), tensors_by_name(term.checkpoint, base.checkpoint)
    # Another program's file may not mark its optimizer slots, so a tensor counts as a slot if either side says so.
    slots = {name for side in (ours, theirs) for name, (part, _) in side.items() if part.role != "weights"}
    # An integer tensor may be missing on one side. It is never averaged, and libraries drop buffers such as
    # position_ids from one version to the next.
    kept, left_out = (
        [name for name in side if name not in other and name not in slots and side[name].tensor.dtype.kind in "biu"]
        for side, other in ((ours, theirs), (theirs, ours))
    )
    ignored = slots.union(kept, left_out)

    def weights(side: dict[str, TensorRef]) -> dict[str, Tensor]:
        return {name: ref.tensor for name, ref in side.items() if name not in ignored}

    mismatches = tensor_mismatches(weights(ours), weights(theirs))
    if mismatches := mismatches or option_mismatches(base.checkpoint, term.checkpoint, base.checkpoint.parts):
        raise InputError(
            f"{term.label} does not fit {base.label}: {first_few(mismatches)}. Average only models of one architecture."
        )
    for names, has, lacks, verb in ((kept, base, term, "keeps"), (left_out, term, base, "leaves out")):
        if names:
            message = "The mean %s %s: integers that %s has and %s lacks."
            log.warning(message, verb, some_of(names), has.label, lacks.label, extra={"once": True})
    return {(ref.part.name, ref.key): theirs.get(name, ref).tensor for name, ref in ours.items()}


def _common_dtype(tensors: Sequence[Tensor]) -> DType:
    """Return a type that holds the values of all the tensors. For float16 with bfloat16, that is float32."""
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(np.float32, *(d for d in dtypes if d.itemsize > 2))


def _mean_blocks(name: str, tensors: Sequence[Tensor], terms: Sequence[Term], dtype: DType) -> Iterator[Array]:
    """Yield the weighted mean of `tensors`, one block at a time."""
    wide, total = wide_type(tensors), math.fsum(term.weight for term in terms)
    for blocks in aligned_blocks(tensors):
        with np.errstate(over="ignore", invalid="ignore"):
            summed, *others = (_scaled(block, term.weight, wide) for block, term in zip(blocks, terms, strict=True))
            for other in others:
                summed += other
            result = np.divide(summed, total, out=summed).astype(dtype)
        if not (is_finite := np.isfinite(result)).all():
            result[~is_finite] = _shared_infinities(name, [block[~is_finite] for block in blocks], terms)
        yield result


def _scaled(block: Array, weight: float, wide: DType) -> Array:
    values = block.astype(wide)
    return values if weight == 1 else np.multiply(values, weight, out=values)


def _shared_infinities(name: str, values: Sequence[Array], terms: Sequence[Term]) -> Array:
    """Return the values for the positions where the mean is not finite, or raise `InputError`.

    They are accepted only if every input has the same infinity there, as in an attention mask.
    """
    if all(np.isinf(each).all() and np.array_equal(each, values[0]) for each in values):
        return values[0]
    for each, term in zip(values, terms, strict=True):
        if not np.isfinite(each).all():
            raise InputError(f"{term.label}: {name} holds NaN or infinity, which would spoil the mean. Leave it out.")
    raise InputError(f"The mean of {name} overflows its type. Choose weights that are not negative.")
