"""Protecting a run from its own collapse.

A jump of the loss, or dead outputs in a save's preview, raises a suspicion. The last good save is then copied into the
history under a label, and saving waits until the suspicion has passed or the collapse has lasted.
"""

import logging
from dataclasses import replace
from typing import Literal, TypeAlias

from ckpttool.health.collapse import LASTING, WINDOW, Collapse, find_collapse
from ckpttool.segments import DeadOutputs
from ckpttool.store.catalog import Entry
from ckpttool.store.writer import Writer
from ckpttool.train.live_model import LiveModel
from ckpttool.train.observer import CollapseReport

OnCollapse: TypeAlias = Literal["stop", "rollback", "continue"]

_LABEL = "before-collapse"
# A model whose outputs are still alive may take longer to show that it is recovering.
_PATIENCE_WHILE_ALIVE = 3 * LASTING

log = logging.getLogger(__name__)


class CollapseGuard:
    """Decides, on the chief, whether a run may save and whether it must end.

    Args:
        live: The model in training.
        writer: Where the run saves.
        on_collapse: What the run does about a collapse that lasts.
        started_here: Whether the writer's location holds the state from which the run began.
    """

    def __init__(self, live: LiveModel, writer: Writer, on_collapse: OnCollapse, *, started_here: bool) -> None:
        self._live, self._writer, self._on_collapse, self._started_here = live, writer, on_collapse, started_here
        self.reports: list[CollapseReport] = []
        self.collapse: Collapse | None = None
        """The one that is suspected, or has lasted."""
        self.has_lasted = False
        self.last_good: Entry | None = None
        """The protected save from before `collapse`."""
        self.was_dead_at_start = False
        self._first = self._last_seen_alive = self._due = live.iteration
        self._symptom: str | None = None
        self._looked_at: int | None = None

    @property
    def must_stop(self) -> bool:
        return self.has_lasted and self._on_collapse != "continue"

    @property
    def dead_outputs(self) -> DeadOutputs | None:
        """What a save with dead outputs is to record. While this is None, no such save is written."""
        if self.collapse and (self.has_lasted or self.was_dead_at_start):
            return DeadOutputs(self.collapse.iteration, self.collapse.symptom or "")
        return None

    def start(self) -> None:
        """Look at the model before its first step, so that a dead one is never taken for the last good save."""
        symptom, earlier = self._look(), find_collapse(self._live.current_state())
        if symptom:
            self.was_dead_at_start, self._due = True, self._first + LASTING
            dated = earlier or self._live.monitor.collapse_with(symptom, self._first - 2)
            self.collapse = replace(dated, symptom=symptom)
            log.warning("The model has collapsed before this run: its outputs are %s.", symptom)
        elif earlier and not earlier.symptom:
            log.warning("The model may have collapsed before this run: %s. Look at its preview.", earlier)

    def stepped(self) -> None:
        if self._live.iteration >= self._due:
            self._review()

    def may_save(self) -> bool:
        """Return False while the state may be the start of a collapse, which must not replace a good save."""
        if self.collapse is None:
            self._review()
        if self.collapse is None:
            return not self._live.monitor.is_high()
        return not self.must_stop and (self.has_lasted or (self.collapse.is_recovering and not self._symptom))

    def saw(self, iteration: int, symptom: str | None) -> None:
        """Take note of what the preview of a save showed. Training may be further by now."""
        if iteration >= (self._looked_at or 0):
            self._note(iteration, symptom)
            self._due = 0

    def conclude(self) -> None:
        """Decide about a suspicion now, because the run is ending."""
        self._review(is_ending=True)

    def lost_to_nan(self) -> bool:
        """Take a loss that is not finite for a lasting collapse, if there is any going back to do, and say so."""
        if self._on_collapse == "continue" or not (self.collapse or self._on_collapse == "rollback"):
            return False
        self._suspect(self.collapse or self._live.monitor.turn_to_nan())
        self._confirm()
        return True

    def go_back(self) -> None:
        """Make the last good save the live model again, if there is one."""
        if self.collapse and self.last_good:
            self._writer.restore(self.last_good)
            # These hold too little of the collapse to show it, and would pass for healthy.
            self._writer.drop_saves(range(self.collapse.last_good + 1, self.collapse.iteration + WINDOW))

    def _review(self, *, is_ending: bool = False) -> None:
        now = self._live.iteration
        self._due = now + (LASTING if self.has_lasted else WINDOW)
        collapse = self._evidence()
        if collapse and not self.has_lasted:
            age = now - max(collapse.iteration - 1, self._first)
            if self.collapse is None or is_ending or (age >= LASTING and now >= (self._looked_at or 0) + LASTING // 2):
                self._look()
                collapse = self._evidence()
        if collapse is None:
            self._clear()
            return
        self._suspect(collapse)
        if not self.has_lasted and self._lasts(collapse, is_ending):
            self._confirm()

    def _evidence(self) -> Collapse | None:
        monitor = self._live.monitor
        if self._symptom and self.collapse and self.was_dead_at_start:
            return self.collapse
        if self._symptom:
            return monitor.collapse_with(self._symptom, self._last_seen_alive)
        jump = monitor.jump()
        # A run answers for its own steps. An earlier jump was reported at its start, and the user trains on.
        return jump if jump and jump.iteration > self._first - WINDOW else None

    def _lasts(self, collapse: Collapse, is_ending: bool) -> bool:
        age = self._live.iteration - max(collapse.iteration - 1, self._first)
        if collapse.symptom:
            return age >= LASTING or (is_ending and not self.was_dead_at_start)
        is_known_alive = self._live.judges_outputs and not is_ending
        return not collapse.is_recovering and age >= (_PATIENCE_WHILE_ALIVE if is_known_alive else LASTING)

    def _look(self) -> str | None:
        if self._live.judges_outputs and self._looked_at != self._live.iteration:
            try:
                self._note(self._live.iteration, self._live.preview().symptom)
            except Exception as error:  # as when memory runs out, which is no reason to end the run
                log.warning("The model's outputs could not be checked. %s", error)
        return self._symptom

    def _note(self, iteration: int, symptom: str | None) -> None:
        self._symptom, self._looked_at = symptom, iteration
        if symptom is None:
            self._last_seen_alive = iteration

    def _suspect(self, collapse: Collapse) -> None:
        is_new, self.collapse = self.collapse is None, collapse
        if is_new:
            label = f"{_LABEL}-{collapse.iteration}"
            self.last_good = self._writer.protect(collapse.last_good, label, with_original=self._started_here)
            good = self.last_good
            kept = f" The save of iteration {good.iteration or 0:,} is kept as {good.id}." if good else ""
            log.warning("The model may be collapsing: %s.%s", collapse, kept)

    def _confirm(self) -> None:
        assert self.collapse
        self.has_lasted = True
        kept = self.last_good.id if self.last_good else None
        self.reports.append(CollapseReport(self.collapse.iteration, self.collapse.before, self.collapse.after, kept))
        if self._on_collapse == "continue":
            log.warning("The model has collapsed: %s. Training goes on.", self.collapse)

    def _clear(self) -> None:
        if self.collapse:
            log.warning("The model has recovered by iteration %s.", f"{self._live.iteration:,}")
            if self.last_good and not self.has_lasted:
                self._writer.release(self.last_good)
        self.collapse, self.last_good, self.has_lasted, self.was_dead_at_start = None, None, False, False
