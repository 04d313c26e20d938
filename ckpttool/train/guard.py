"""Detecting a collapse during a run, and protecting the last good save from it.

A jump of the loss, or dead outputs (saturated, not finite, or the same for every face) in a preview, makes a collapse
*suspected*. The last good save is then copied into the history under a label, and saves are held back until the model
recovers or the collapse lasts long enough to be *confirmed*. docs/collapses.md gives the rules.
"""

import logging
from dataclasses import replace
from typing import Literal, TypeAlias

from ckpttool.store import Entry, Writer
from ckpttool.train.control import RunControl
from ckpttool.train.live_model import LiveModel
from ckpttool.train.loss_history import Mark
from ckpttool.train.observer import CollapseReport
from ckpttool.verification.collapse import LASTING, SPIKE, WINDOW, Collapse, find_collapse

OnCollapse: TypeAlias = Literal["stop", "rollback", "continue"]

_LABEL = "before-collapse"
# A model whose outputs still look healthy gets more steps in which to start recovering.
_PATIENCE_WHILE_ALIVE = 3 * LASTING

log = logging.getLogger(__name__)


class CollapseGuard:
    """Decides whether a run may save and whether it must stop. With several workers, only the chief has one.

    It is in one of three states: healthy (`collapse` is None), suspected (`collapse` is set), or confirmed
    (`is_confirmed` is set too).

    Args:
        live: The model in training.
        writer: The writer through which the run saves.
        control: Is told of each collapse, and of a save that is put back.
        on_collapse: What the run does about a confirmed collapse.
        started_here: Whether the writer's location holds the state from which the run began.

    Attributes:
        collapse: The suspected or confirmed collapse.
        last_good: The protected history entry with the last save from before `collapse`, if there is one.
        reports: Every collapse confirmed so far.
    """

    def __init__(
        self, live: LiveModel, writer: Writer, control: RunControl, on_collapse: OnCollapse, *, started_here: bool
    ) -> None:
        self._live, self.writer, self.on_collapse, self._started_here = live, writer, on_collapse, started_here
        self._control, self._outputs = control, _OutputChecks(live)
        self._start = self._next_review = live.iteration
        # An earlier run already reported any older jump, and the user chose to continue. A newer one is undecided.
        self._jumps_since = live.iteration - LASTING + 2
        self.collapse: Collapse | None = None
        self.is_confirmed = self._is_spiking = False
        self.last_good: Entry | None = None
        self.reports: list[CollapseReport] = []

    @property
    def is_calm(self) -> bool:
        """Whether there is no sign of a collapse, not even a spike that is too recent to raise a suspicion."""
        return self.collapse is None and not self._is_spiking

    @property
    def must_stop(self) -> bool:
        return self.is_confirmed and self.on_collapse != "continue"

    @property
    def began_before_run(self) -> bool:
        """Whether the collapse began before this run did, in which case the run has no good save."""
        return self.collapse is not None and self.collapse.last_good < self._start

    @property
    def last_good_of_this_run(self) -> Entry | None:
        """`last_good`, unless that is only a copy of the state from before the run."""
        return None if self.last_good == self.writer.copy_of_original else self.last_good

    @property
    def collapsed_at(self) -> int | None:
        """The iteration of the collapse, for a save with dead outputs to record. If None, such a save is skipped."""
        return self.collapse.iteration if self.collapse and (self.is_confirmed or self.began_before_run) else None

    def start(self) -> None:
        """Check the model before its first step, so that a collapsed one is never taken for the last good save."""
        self._outputs.check()
        earlier = find_collapse(self._live.current_state())
        if earlier:
            self._control.mark(Mark(earlier.iteration, "collapse"))
        if symptom := self._outputs.symptom:
            dated = earlier or self._live.monitor.collapse_from_symptom(symptom, None, self._start - 2)
            self.collapse = replace(dated, symptom=symptom, last_good=min(dated.last_good, self._start - 1))
            log.warning("The model has collapsed before this run: its outputs are %s.", symptom)
        elif earlier and not earlier.symptom:
            log.warning("The model may have collapsed before this run: %s. Look at its preview.", earlier)

    def stepped(self) -> None:
        """Review the losses, if enough steps have passed since the last review."""
        if self._live.iteration >= self._next_review:
            self._review()

    def may_save(self) -> bool:
        """Return False while the state may be the start of a collapse, which must not replace a good save."""
        if self.collapse is None:
            self._review()
        if self.collapse is None:
            return self.is_calm and not self._live.monitor.is_high()
        return not self.must_stop and (self.is_confirmed or self.collapse.is_recovering)

    def note_preview(self, iteration: int, symptom: str | None) -> None:
        """Record what the preview of a save showed, and review at the next step. Training may be past `iteration`."""
        self._outputs.note(iteration, symptom)
        self._next_review = 0

    def conclude(self) -> None:
        """Confirm or clear a suspected collapse without waiting, because the run is ending."""
        self._review(is_ending=True)

    def confirm_nan(self) -> bool:
        """Treat a loss that is not finite as a confirmed collapse, if the run would then go back to a good save.

        Return False if it would not. The loss is then an ordinary error.
        """
        if self.on_collapse == "continue" or not (self.collapse or self.on_collapse == "rollback"):
            return False
        self._suspect(self.collapse or self._evidence() or self._live.monitor.collapse_from_nan())
        self._confirm()
        return True

    def restore_last_good(self) -> None:
        """Put the last good save, if there is one, back in place on disk."""
        if self.collapse and self.last_good:
            self.writer.restore(self.last_good)
            self._control.update(saved_iteration=self.last_good.iteration)
            # Saves from just after the collapse began have too few high losses to show it, and would pass as healthy.
            # If the only good state is the one from before the run, they stay: they are the best that the run has left.
            if self.last_good_of_this_run:
                self.writer.drop_saves(range(self.collapse.last_good + 1, self.collapse.iteration + SPIKE))

    def _review(self, *, is_ending: bool = False) -> None:
        """Look at the evidence, and suspect, confirm or clear a collapse."""
        now = self._live.iteration
        self._next_review = now + (LASTING if self.is_confirmed else WINDOW)
        collapse = self._evidence()
        if collapse and not self.is_confirmed:
            # A preview takes time, so draw one only when the result can change the state.
            is_decisive = self._age(collapse) >= LASTING and now >= self._outputs.checked_at + LASTING // 2
            if self.collapse is None or is_decisive or is_ending:
                self._outputs.check()
                collapse = self._evidence()
        is_spike = collapse and not (self.collapse or collapse.symptom or is_ending) and self._age(collapse) < SPIKE
        self._is_spiking = bool(is_spike)
        if collapse is None or is_spike:
            self._clear()
            return
        self._suspect(collapse)
        if not self.is_confirmed and self._has_lasted(collapse, is_ending):
            self._confirm()

    def _evidence(self) -> Collapse | None:
        """Return the collapse that the outputs and the losses point to, if any."""
        symptom = self._outputs.symptom
        if symptom and self.collapse and self._outputs.alive_at is None:  # dead since the start
            return self.collapse
        monitor = self._live.monitor
        jump = monitor.find_jump(self._jumps_since)
        return monitor.collapse_from_symptom(symptom, jump, self._outputs.alive_at or self._start) if symptom else jump

    def _age(self, collapse: Collapse) -> int:
        """Return the number of steps since the collapse, or since the run began if the outputs were dead by then."""
        was_dead = collapse.symptom and self._outputs.alive_at is None
        return self._live.iteration - (self._start if was_dead else collapse.iteration - 1)

    def _has_lasted(self, collapse: Collapse, is_ending: bool) -> bool:
        """Return whether the collapse has lasted long enough to be confirmed."""
        if collapse.symptom:
            return self._age(collapse) >= LASTING or (is_ending and not self.began_before_run)
        patience = _PATIENCE_WHILE_ALIVE if self._live.can_check_outputs and not is_ending else LASTING
        return not collapse.is_recovering and self._age(collapse) >= patience

    def _suspect(self, collapse: Collapse) -> None:
        """Record the collapse. If it is a new one, protect the last good save and warn."""
        is_new, self.collapse = self.collapse is None, collapse
        if not is_new:
            return
        if not self.began_before_run:
            label = f"{_LABEL}-{collapse.iteration}"
            self.last_good = self.writer.protect(collapse.last_good, label, with_original=self._started_here)
        good = self.last_good
        kept = f" The save of iteration {good.iteration or 0:,} is kept as {good.id}." if good else ""
        log.warning("The model may be collapsing: %s.%s", collapse, kept)

    def _confirm(self) -> None:
        assert self.collapse
        self.is_confirmed = True
        self._control.mark(Mark(self.collapse.iteration, "collapse"))
        kept = self.last_good.id if self.last_good else None
        self.reports.append(CollapseReport(self.collapse.iteration, self.collapse.before, self.collapse.after, kept))
        if self.on_collapse == "continue":
            log.warning("The model has collapsed: %s. Training goes on.", self.collapse)
            if not self.collapse.symptom:  # the model may still work, so keep watching for a later jump
                self._jumps_since = self._live.iteration
                self.collapse, self.last_good, self.is_confirmed = None, None, False

    def _clear(self) -> None:
        if self.collapse:
            log.warning("The model has recovered by iteration %s.", f"{self._live.iteration:,}")
            if self.last_good and not self.is_confirmed:
                self.writer.release(self.last_good)
        self.collapse, self.last_good, self.is_confirmed = None, None, False


class _OutputChecks:
    """The result of the latest check of a model's outputs."""

    def __init__(self, live: LiveModel) -> None:
        self._live = live
        self.symptom: str | None = None
        self.checked_at = -1
        self.alive_at: int | None = None
        """The last iteration at which the outputs showed no symptom."""

    def check(self) -> None:
        """Draw a preview and check it, unless this iteration has been checked already."""
        if self._live.can_check_outputs and self.checked_at != self._live.iteration:
            try:
                self.note(self._live.iteration, self._live.preview().symptom)
            except Exception as error:  # such as running out of memory. A failed check must not end the run
                log.warning("The model's outputs could not be checked. %s", error)

    def note(self, iteration: int, symptom: str | None) -> None:
        """Record a result, unless a newer one is known. The preview of a background save can arrive late."""
        if iteration >= self.checked_at:
            self.symptom, self.checked_at = symptom, iteration
            self.alive_at = self.alive_at if symptom else iteration
