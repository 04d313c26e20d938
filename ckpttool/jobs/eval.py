"""`ckpt eval`: scoring several models on the same held-out samples. `train/scoring.py` defines the score."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.engines.placement import Placement
from ckpttool.errors import InputError
from ckpttool.families.dfl.face_swap import FaceSwapFamily
from ckpttool.families.registry import AnyFamily
from ckpttool.formats.source import holding_files
from ckpttool.jobs.running import OpenModel, find_models, on_device
from ckpttool.options import integer, validate
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import AnyPath, Location, list_entries
from ckpttool.train.scoring import SampleScore, measure_of, open_held_out, score_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelScore:
    """How one model did.

    Attributes:
        path: The model, as it was given, or `PATH@ID` for an entry of its history.
        iteration: Its iteration.
        score: Lower is better. It is NaN if the model's outputs are not finite.
        losses: The mean of each training loss, by name. Unlike the score, these depend on the model's options.
        metrics: The mean of each other measurement, by name.
        worst: The samples with the highest scores, the worst first.
    """

    path: str
    iteration: int | None
    score: float
    losses: dict[str, float]
    metrics: dict[str, float]
    worst: list[SampleScore]


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        results: One for each model, in the order given. A model's history follows it, newest first.
        best: The `path` of the first result with the lowest score, or None if no score is finite.
        measure: What the scores measure, in words.
        samples: The number of faces or samples on which each model was scored.
    """

    results: list[ModelScore]
    best: str | None
    measure: str
    samples: int


@holding_files()
def evaluate(
    paths: AnyPath | Sequence[AnyPath],
    *,
    src: AnyPath | None = None,
    dst: AnyPath | None = None,
    data: AnyPath | None = None,
    model: str | Sequence[str] | None = None,
    family: AnyFamily | None = None,
    history: bool = False,
    samples: int | None = None,
    worst: int = 0,
    engine: str | None = None,
    device: str = "auto",
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """Score models on the same samples, without augmentation, and find the best. Nothing is changed.

    A face-swapping model's score is the mean DSSIM of its reconstructions inside the mask, and any other model's is
    the sum of its losses. A face that cannot be read is logged and left out.

    Args:
        paths: One model or several, each as in `open_checkpoint`. They need no optimizer state.
        src: The held-out src faces: a folder of JPGs, a faceset.pak or a faceset.zip.
        dst: The held-out dst faces, likewise.
        data: An .npz file with one array for each of the family's inputs, used instead of faces.
        model: The name of one of several models in a folder: one for all paths, or one for each.
        family: The class of a model of your own, or its name as "MODULE:CLASS".
        history: Also score every entry of each model's history. One that cannot be scored is logged and left out.
        samples: Use only this many samples, or faces of each side, at equal distances. By default all.
        worst: How many of the worst samples to list for each model.
        engine: "tensorflow", "torch" or "auto", as in `Session`.
        device: "auto" (the first GPU, or else the CPU), "cpu", "gpu", or a numbered device such as "gpu:1".
        on_progress: Called with the samples done and the total, over all models.

    Returns:
        The scores, and which model is best.

    Raises:
        InputError: If a model or the data cannot be used, or the models' scores would measure different things.
        WorkError: If the device fails or runs out of memory.
    """
    validate("worst", worst, integer(0))
    if samples is not None:
        validate("samples", samples, integer(1))
    sources = find_models(paths, model)
    src_path, dst_path, data_path = (Path(each) if each else None for each in (src, dst, data))

    def score_all(placement: Placement) -> Evaluation:
        models = _open_models(sources, family, history, same_inputs=bool(data))
        measure, resolution = measure_of(models[0].model), _common_resolution(models)
        held_out = open_held_out(models[0].model, src_path, dst_path, data_path, samples)
        counter, results, count = ProgressCounter(on_progress, len(models) * len(held_out)), [], 0
        for each in models:
            with _skipped_if_unusable(each.path, is_optional=each.is_from_history):
                scores = score_model(each.model, placement, held_out, resolution, counter.add)
                count, listing = len(scores.samples), scores.samples[:worst]
                results.append(
                    ModelScore(each.path, each.iteration, scores.score, scores.losses, scores.metrics, listing)
                )
            each.unload()
        return Evaluation(results, _best(results), measure, count)

    return on_device(engine, device, score_all)


@dataclass(frozen=True)
class _Candidate(OpenModel):
    is_from_history: bool = False


def _open_models(
    sources: Sequence[tuple[str, Location]], family: AnyFamily | None, history: bool, *, same_inputs: bool
) -> list[_Candidate]:
    """Open each model and, with `history`, its entries. All must be comparable with the first."""
    # The models themselves come first, so that their files are among those that stay open during a save.
    given = [_Candidate.at(path, location, family) for path, location in sources]
    opened = []
    for each, (_, location) in zip(given, sources, strict=True):
        _require_comparable(each, given[0], same_inputs)
        opened.append(each)
        for entry in list_entries(location) if history else ():
            with _skipped_if_unusable(path := f"{each.path}@{entry.id}", is_optional=True):
                earlier = replace(_Candidate.at(path, entry.location, family), is_from_history=True)
                _require_comparable(earlier, given[0], same_inputs)
                opened.append(earlier)
    return opened


def _require_comparable(one: OpenModel, first: OpenModel, same_inputs: bool) -> None:
    if (measure := measure_of(one.model)) != (wanted := measure_of(first.model)):
        raise InputError(f"{one.path} is scored by {measure}, but {first.path} by {wanted}. Score them separately.")
    if same_inputs and one.model.inputs != first.model.inputs:
        raise InputError(f"{one.path} takes other arrays than {first.path}. Score them separately, or on faces.")


@contextmanager
def _skipped_if_unusable(path: str, *, is_optional: bool) -> Iterator[None]:
    """Leave out an entry of a history that is damaged, or that a running trainer has dropped meanwhile."""
    try:
        yield
    except InputError as error:
        if not is_optional:
            raise
        log.warning("Skipped %s. %s", path, error)


def _common_resolution(models: Sequence[OpenModel]) -> int | None:
    """Return the largest resolution of the face-swapping models. At its own, a small one would have an easier task."""
    recipes = [
        recipe for each in models if isinstance(each.model, FaceSwapFamily) and (recipe := each.model.face_recipe())
    ]
    resolutions = {recipe.resolution for recipe in recipes}
    if len(resolutions) > 1:
        log.warning("The models differ in resolution, so all are compared with faces of %d px.", max(resolutions))
    if len(face_types := {recipe.face_type for recipe in recipes}) > 1:
        log.warning(
            "The models crop faces differently (%s), so their scores compare only roughly.",
            ", ".join(sorted(face_types)),
        )
    return max(resolutions, default=None)


def _best(results: Sequence[ModelScore]) -> str | None:
    for each in results:
        if not math.isfinite(each.score):
            log.warning(
                "%s: its score is not finite. Look for NaN in the data, and in it with `ckpt verify`.", each.path
            )
    finite = [each for each in results if math.isfinite(each.score)]
    return min(finite, key=lambda each: each.score).path if finite else None
