"""The output of `ckpt resume-train`: progress while it trains, and a summary at the end."""

import math
import time
from collections.abc import Mapping
from contextlib import ExitStack

from ckpttool.cli.live_view import LiveView
from ckpttool.cli.signals import on_stop_signal
from ckpttool.cli.terminal import err, notify, say, text
from ckpttool.cli.views.dashboard import format_losses, format_pace
from ckpttool.cli.views.history import describe_entry
from ckpttool.engines.loading import TITLES
from ckpttool.store import Entry
from ckpttool.text import quantity
from ckpttool.train.control import RunControl
from ckpttool.train.observer import Observer, Outcome, SaveScore

_LOG_SECONDS = 10


def print_dry_run(outcome: Outcome) -> None:
    say(f"Iteration {outcome.iteration:,}: {format_losses(outcome.losses)}. Nothing was trained or saved.")
    if outcome.preview:
        say(f"Preview: {outcome.preview}")


def print_outcome(outcome: Outcome, *, was_stopped: bool) -> None:
    trained = f"Trained {quantity(outcome.steps, 'step')}"
    if outcome.saves:
        say(f"{trained}. {outcome.path} is saved at iteration {outcome.iteration:,}.")
    elif outcome.steps:
        say(f"{trained}, to iteration {outcome.iteration:,}. The chief saves the model.")
    elif not was_stopped:
        say(f"Nothing to train: {outcome.path} is at iteration {outcome.iteration:,}. To go further, give --steps N.")
    if outcome.preview:
        say(f"Preview: {outcome.preview}")
    if outcome.kept:
        say(f"The state from before this run is kept as {outcome.kept}. `ckpt restore` brings it back.")
    if best := outcome.best:
        say(f"The best save, of iteration {best.iteration or 0:,}, scores {best.score:#.4g} and is kept as {best.id}.")


def warn_of_collapses(outcome: Outcome) -> None:
    """Repeat the warning about each collapse, because the first one may have scrolled away hours ago."""
    for collapse in outcome.collapses:
        losses = f"the loss went from {collapse.before:.3g} to {collapse.after:.3g}"
        kept = f"The last good save is kept as {collapse.kept}, for `ckpt restore`." if collapse.kept else ""
        message = f"The model collapsed at iteration {collapse.iteration:,}: {losses}. {kept}"
        notify("Warning", message.rstrip(), "bold red")


class TrainingDisplay(Observer, ExitStack):
    """Shows a run's progress: in a `LiveView` on a terminal, or else as a line every few seconds.

    Once training has started, it also catches stop signals and ends the run after the current step, so that it can
    save. Use it as a context manager.

    Attributes:
        signal: The number of the first stop signal that arrived, if any.
        was_stopped: Whether a signal, a key or another request ended the run.
    """

    def __init__(self, control: RunControl, engine: str) -> None:
        ExitStack.__init__(self)
        self._control, self._engine, self._view = control, engine, LiveView(control)
        self.signal: int | None = None
        self.was_stopped = False
        self._snapshot: Entry | None = None
        self._logged_at, self._logged_iteration = -math.inf, -1

    def started(self, iteration: int, last: int | None, device: str) -> None:
        self._last = last
        self.enter_context(on_stop_signal(self._note_signal))
        goal = "until Ctrl-C" if last is None else f"to {last:,}"
        err.print(f"Training on {device} from iteration {iteration:,} {goal}, with {TITLES[self._engine]}.")
        self.callback(self._print_last_step)
        self.enter_context(self._control.collecting_warnings())
        self.enter_context(self._view)

    def stepped(self, iteration: int, losses: Mapping[str, float]) -> None:
        if (now := time.monotonic()) - self._logged_at >= _LOG_SECONDS or iteration == self._last:
            self._logged_at = now
            if not self._view.is_visible:
                self._print_step()

    def saved(self, iteration: int) -> None:
        if iteration != self._last and not self.was_stopped:
            err.print(text(f"Saved at iteration {iteration:,}.", "dim"))
        if (entry := self._control.status().snapshot) and entry != self._snapshot:
            self._snapshot = entry
            err.print(text(f"Kept as {describe_entry(entry)}."), soft_wrap=True)

    def scored(self, result: SaveScore) -> None:
        metrics = f"  {format_losses(result.metrics)}".rstrip()
        line = f"Held-out score at iteration {result.iteration:,}: {result.score:#.4g}{metrics}"
        err.print(text(f"{line}  (best so far)", "green") if result.is_best else text(line), soft_wrap=True)

    def wants_stop(self) -> bool:
        self.was_stopped = self._control.wants_stop
        if self.was_stopped:
            err.print(text("Saving, then stopping.", "yellow"))
        return self.was_stopped

    def _note_signal(self, number: int) -> None:
        self.signal = self.signal or number
        self._control.stop()

    def _print_step(self) -> None:
        status = self._control.status()
        line = "  ".join([f"iteration {status.iteration:,}", format_losses(status.losses), *format_pace(status)])
        err.print(text(line), soft_wrap=True)
        self._logged_iteration = status.iteration

    def _print_last_step(self) -> None:
        """Leave the last losses on a terminal's screen, from which the live view has gone."""
        status = self._control.status()
        if err.is_terminal and status.losses and status.iteration != self._logged_iteration:
            self._print_step()
