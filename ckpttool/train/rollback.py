"""Recovering from a collapse: go back to the last good save, then train again from there or stop with an explanation.

`guard.py` detects the collapse and protects that save. After each rollback, a new `Run` trains the reloaded model.
"""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from ckpttool.errors import WorkError
from ckpttool.seeding import derive
from ckpttool.store import Location
from ckpttool.train.guard import CollapseGuard
from ckpttool.train.observer import Outcome
from ckpttool.train.run import Run
from ckpttool.verification.remedies import command_line

_MOST_ROLLBACKS_WITHOUT_PROGRESS = 3

log = logging.getLogger(__name__)


class CollapseError(WorkError):
    """Training ended because the model collapsed.

    Attributes:
        outcome: How far training got, and what was saved.
    """

    def __init__(self, message: str, outcome: Outcome) -> None:
        super().__init__(message)
        self.outcome = outcome


@dataclass(frozen=True)
class RollbackLoop:
    """Trains one run after another, until one ends without a collapse or no more rollbacks are allowed.

    It keeps no reference to the model, so that a reloaded one can take the memory of the one that collapsed.

    Attributes:
        new_run: Returns a run of the currently loaded model.
        reload: Loads the model again with the given seed, from the given save or, for None, as training began.
        source: Where the model was first loaded from, for messages.
        source_path: The same, as the user gave it.
    """

    new_run: Callable[[], Run]
    reload: Callable[[Location | None, int], None]
    source: Location
    source_path: Path

    def train(self, outcome: Outcome) -> tuple[Outcome, str | None]:
        """Train, and return `outcome` brought up to date. If a collapse ended training, also return its explanation."""
        first, furthest_collapse, without_progress = outcome.iteration, -1, 0
        for attempt in count():
            run = self.new_run()
            began_at = run.live.iteration
            run.train(announce_start=attempt == 0)
            guard = run.saver.guard if run.saver else None
            collapses = outcome.collapses + tuple(guard.reports if guard else ())
            scores = outcome.scores + tuple(run.scores)
            steps = outcome.steps + run.live.iteration - began_at
            outcome = replace(
                outcome,
                steps=steps,
                iteration=run.live.iteration,
                losses=run.losses,
                collapses=collapses,
                scores=scores,
            )
            if not run.has_collapsed:
                break
            if not (guard and guard.collapse):
                return outcome, "the model collapsed, so the first worker ended the run. Its output says more."

            guard.restore_last_good()
            collapse, own_save = guard.collapse, guard.last_good_of_this_run
            outcome = replace(outcome, iteration=(own_save.iteration or 0) if own_save else first)
            # Count the rollbacks in a row that have no good save at or beyond the furthest earlier collapse.
            without_progress = 0 if outcome.iteration >= furthest_collapse else without_progress + 1
            furthest_collapse = max(furthest_collapse, collapse.iteration)
            may_roll_back = guard.on_collapse == "rollback" and not (run.was_stopped or guard.began_before_run)
            if not may_roll_back or without_progress >= _MOST_ROLLBACKS_WITHOUT_PROGRESS:
                return outcome, self._explain(guard)

            log.warning("The model has collapsed: %s. Going back to iteration %s.", collapse, f"{outcome.iteration:,}")
            # The stored state from before the run lacks its --set and --reinit changes, so those are applied again.
            location = guard.writer.location if own_save else None
            seed = derive(run.live.seed, "rollback") % 2**31
            del run, guard
            self.reload(location, seed)
            gc.collect()  # frees the old variables, which the graphs hold in cycles, before the new ones are made
        return outcome, None

    def _explain(self, guard: CollapseGuard) -> str:
        """Return a message that says why training stopped, what is on disk, and what to try."""
        if guard.began_before_run:
            go_back = command_line("restore", self.source, "last-good")
            return (
                f"the model had collapsed before this run, and did not recover: {guard.collapse}. Training stopped. "
                f"Go back with `{go_back}`, or keep training it with --on-collapse continue."
            )
        if good := guard.last_good:
            state = f"The model is the last good save, of iteration {good.iteration or 0:,}, also kept as {good.id}."
        else:
            target = guard.writer.location.path
            state = f"No save from before that is kept at {target}. The run began from {self.source_path}."
        retry = "" if guard.on_collapse == "rollback" else ", or --on-collapse rollback to retry with other batches"
        return (
            f"the model collapsed: {guard.collapse}. Training stopped. {state} "
            f"Try a lower --set lr=RATE, --set clipnorm=1, or less GAN or style power{retry}."
        )
