"""Scoring each save of a run on held-out data, and keeping the best one in the model's history."""

import logging
import math
from dataclasses import replace
from pathlib import Path

from ckpttool.errors import CkptError
from ckpttool.families.family import Family
from ckpttool.seeding import derive
from ckpttool.store import Location, StoredScore, Writer, best_entry
from ckpttool.train.batches import data_digest
from ckpttool.train.live_model import LiveModel
from ckpttool.train.observer import BestSave, SaveScore

log = logging.getLogger(__name__)


class SaveScorer:
    """Scores a model in training on one set of held-out samples. The arguments are those of `open_held_out`.

    The best score so far is in the history, with the entry that has it. So a later run on the same samples continues
    from it, and nothing about scoring goes into the model's own files.
    """

    def __init__(self, model: Family, src: Path | None, dst: Path | None, data: Path | None, count: int | None) -> None:
        from ckpttool.train.scoring import measure_of, open_held_out  # imports OpenCV, which is slow

        self._samples = open_held_out(model, src, dst, data, count, flag="--eval-")
        facts = (data_digest([src, dst, data]), len(self._samples), measure_of(model), repr(dict(model.inputs)))
        self._conditions = f"{derive(0, *facts):x}"

    def score(self, live: LiveModel) -> SaveScore:
        """Score the current weights. Call this between two steps, in the thread that trains."""
        from ckpttool.train.scoring import score_model

        scores = score_model(live.model, live.placement, self._samples)
        if not math.isfinite(scores.score):
            message = "The held-out score is not finite, so it cannot choose the best save. Look for NaN in that data."
            log.warning(message, extra={"once": True})
        return SaveScore(live.iteration, scores.score, scores.losses, scores.metrics)

    def keep_if_best(self, writer: Writer, scored: SaveScore) -> SaveScore:
        """Keep the writer's live files, which were `scored`, if they are the best so far. Note that in the result."""
        try:
            is_best = math.isfinite(scored.score) and writer.keep_if_best(StoredScore(scored.score, self._conditions))
        except CkptError as error:  # the save itself is complete, so training can go on
            log.warning("The save of iteration %s could not be kept as the best. %s", f"{scored.iteration:,}", error)
            return scored
        return replace(scored, is_best=is_best)

    def best(self, location: Location) -> BestSave | None:
        """Return the best save on these samples, of this run or an earlier one."""
        entry = best_entry(location, self._conditions)
        return BestSave(entry.id, entry.iteration, entry.score.value) if entry and entry.score else None
