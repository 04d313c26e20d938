"""Scoring a model on held-out samples, for `ckpt eval` and for each save of a training run.

A face-swapping model's score is the structural dissimilarity (DSSIM) of its reconstructions inside the face's mask.
Any other model's is the sum of its losses. Lower is better.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ckpttool import seeding
from ckpttool.data.batches import Batch, FaceRecipe, MaskRecipe
from ckpttool.data.held_out import SIDES, HeldOut, HeldOutArrays, HeldOutMasks, HeldOutPairs
from ckpttool.engines import Value
from ckpttool.engines.placement import Placement
from ckpttool.errors import InputError
from ckpttool.families.dfl.face_swap import FaceSwapFamily, unwarped
from ckpttool.families.family import Family, Inputs, Phase
from ckpttool.nn import Randomness, ops
from ckpttool.nn.losses import sample_mean, ssim_map
from ckpttool.tensor import Array, Shape
from ckpttool.train.inference import batch_rows, run_model

_WINDOW = 11  # as in the paper that defines SSIM
_DSSIM = {side: f"dssim_{side}" for side in SIDES}


@dataclass(frozen=True)
class SampleScore:
    """The score of one sample.

    Attributes:
        file: The face's file, `PACK/NAME` for one in a pack, or `FILE.npz[INDEX]`.
        score: Its score.
    """

    file: str
    score: float


@dataclass(frozen=True)
class Scores:
    """A model's `score`, the means of its `losses` and `metrics` by name, and its `samples`, the worst first."""

    score: float
    losses: dict[str, float]
    metrics: dict[str, float]
    samples: list[SampleScore]


def open_held_out(
    model: Family, src: Path | None, dst: Path | None, data: Path | None, count: int | None, flag: str = "--"
) -> HeldOut:
    """Open at most `count` samples for models like this one. `flag` is how the flags start that an error names."""
    if data and (src or dst):
        raise InputError(f"Give either faces ({flag}src and {flag}dst) or arrays ({flag}data), not both.")
    if data:
        return HeldOutArrays(data, model.inputs, count)
    match model.face_recipe():
        case None:
            raise InputError(f"{model.name} takes arrays. Give {', '.join(model.inputs)} with {flag}data FILE.npz.")
        case MaskRecipe() as recipe if src or dst:
            return HeldOutMasks(list(dict.fromkeys(filter(None, (src, dst)))), recipe, count)
        case FaceRecipe() as recipe if src and (dst or recipe.one_faceset):
            return HeldOutPairs(src, dst or src, count)
    raise InputError(f"Give the faces to score on with {flag}src and {flag}dst, or arrays with {flag}data.")


def measure_of(model: Family) -> str:
    """Say what the model's score measures. Scores can be compared only if this is the same."""
    if isinstance(model, FaceSwapFamily):
        return "DSSIM inside the mask"
    is_pretraining = isinstance(recipe := model.face_recipe(), MaskRecipe) and recipe.pretrain
    losses = " + ".join(name for name in model.loss_names if name not in model.metric_names)
    return f"{model.name}'s {'pretraining ' * is_pretraining}{losses}"


def score_model(
    model: Family,
    placement: Placement,
    samples: HeldOut,
    resolution: int | None = None,
    on_batch: Callable[[int], object] = lambda _count: None,
) -> Scores:
    """Score the model's current weights, without changing it.

    Args:
        model: The model.
        placement: Where it computes.
        samples: What to score it on.
        resolution: The size to which a face-swapping model's reconstructions are enlarged, to compare them with faces
            of that size. By default, its own.
        on_batch: Called after each batch, with its number of samples.
    """
    losses: dict[str, list[float]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    recipe = model.face_recipe()
    for number, rows in enumerate(batch_rows(len(samples), model.inputs)):
        batch, found = samples.batch(rows, recipe), {}
        if isinstance(model, FaceSwapFamily):
            batch = targets = dict(unwarped(batch))
            if recipe and resolution not in (None, recipe.resolution):
                targets = samples.batch(rows, replace(recipe, resolution=resolution))
            found = _reconstruction_dssim(model, placement, batch, targets, number)
        batch = {name: batch[name] for name in model.inputs}
        found |= run_model(model, placement, model.metrics, batch)
        for name, values in (found | _reported(model, placement, batch, number)).items():
            is_loss = name in model.loss_names and name not in model.metric_names
            (losses if is_loss else metrics)[name] += _per_sample(values, len(rows))
        on_batch(len(rows))

    if isinstance(model, FaceSwapFamily):
        for side in SIDES:  # count each face once, also on the side that had to start again
            for column in (losses.get(side, []), metrics[_DSSIM[side]]):
                del column[len(samples.names(side)) :]
        groups = [(samples.names(side), metrics[_DSSIM[side]]) for side in SIDES]
    else:
        groups = [(samples.names(None), sum(map(np.array, losses.values()), np.zeros(len(samples))).tolist())]
    scored = [SampleScore(*pair) for names, scores in groups for pair in zip(names, scores, strict=True)]
    return Scores(
        _mean([_mean(scores) for _, scores in groups]),
        {name: _mean(values) for name, values in losses.items()},
        {name: _mean(values) for name, values in metrics.items()},
        sorted(scored, key=lambda sample: (not np.isnan(sample.score), -sample.score)),
    )


def masked_dssim(a: Value, b: Value, mask: Value) -> Value:
    """Return each sample's mean DSSIM over all windows, weighted by the mask at their centres.

    Unlike that of two masked pictures, it does not grow with the mask's area. An empty mask counts as a full one.
    """
    margin = _WINDOW // 2
    weights = mask[:, margin:-margin, margin:-margin] + 1e-9
    return (1 - sample_mean(ssim_map(a, b, _WINDOW) * weights) / sample_mean(weights)) / 2


def _reconstruction_dssim(
    model: FaceSwapFamily, placement: Placement, batch: Batch, targets: Batch, number: int
) -> Batch:
    """Reconstruct the faces of `batch`, and return their DSSIM against `targets`, which may be larger."""

    def reconstruct(inputs: Inputs) -> list[Value]:
        return [image for image, _ in model.reconstruct(inputs, _PortableRandomness(0, number))]

    def compare(inputs: Inputs) -> dict[str, Value]:
        return {
            name: masked_dssim(inputs[f"target_{side}"], inputs[side], inputs[f"mask_{side}"])
            for side, name in _DSSIM.items()
        }

    size = targets["target_src"].shape[1:3]
    drawn = {
        side: np.stack([cv2.resize(image, size, interpolation=cv2.INTER_CUBIC) for image in images]).clip(0, 1)
        for side, images in zip(SIDES, run_model(model, placement, reconstruct, batch), strict=True)
    }
    return dict(run_model(model, placement, compare, targets | drawn))


def _reported(model: Family, placement: Placement, batch: Batch, number: int) -> Batch:
    """Return what the model's phases report for a batch, in the order of its `loss_names`."""

    def report(phase: Phase, random: Randomness, inputs: Inputs) -> dict[str, Value]:
        return dict(phase.objective(inputs, random).reported)

    reported: Batch = {}
    for seed, phase in enumerate(model.phases):
        if not reported.keys() >= set(model.loss_names):  # a discriminator's phase may have nothing to report
            reported |= run_model(model, placement, partial(report, phase, _PortableRandomness(seed, number)), batch)
    return model.in_loss_order(reported)


def _per_sample(values: Array, count: int) -> list[float]:
    """Return a mean for each of `count` samples. If the first axis is not the samples, all get the same."""
    rows = values.reshape(count if values.shape[:1] == (count,) else 1, -1).mean(axis=1, dtype=np.float64)
    return list(np.broadcast_to(rows, count).tolist())


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


class _PortableRandomness(Randomness):
    """Draws with NumPy, so that a model gets the same score on both engines."""

    def uniform(self, purpose: str, shape: Shape) -> Value:
        return ops.constant(self._generator(purpose).random(tuple(shape), np.float32))

    def normal(self, purpose: str, shape: Shape) -> Value:
        return ops.constant(self._generator(purpose).standard_normal(tuple(shape), np.float32))

    def _generator(self, purpose: str) -> np.random.Generator:
        return seeding.generator(self.seed, purpose, self.iteration)
