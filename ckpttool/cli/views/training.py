"""The output of `ckpt resume-train`: progress while it trains, and a summary at the end."""

import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from ckpttool.cli.signals import on_stop_signal
from ckpttool.cli.terminal import err, notify, say, text
from ckpttool.engines.loading import TITLES
from ckpttool.text import quantity
from ckpttool.train.observer import Observer, Outcome, SaveScore

_LOG_SECONDS = 10
_SPEED_WINDOW = 50


def print_dry_run(outcome: Outcome) -> None:
    say(f"Iteration {outcome.iteration:,}: {_format_losses(outcome.losses)}. Nothing was trained or saved.")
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
    """Shows a run's progress: a live line on a terminal, or a line every few seconds in a log.

    Once training has started, it also catches stop signals and ends the run after the current step, so that it can
    save. Use it as a context manager.

    Attributes:
        signal: The number of the first stop signal that arrived, if any.
    """

    def __init__(self, engine: str) -> None:
        ExitStack.__init__(self)
        self._engine = engine
        self.signal: int | None = None
        self._live: Live | None = None
        self._step_ends: deque[float] = deque(maxlen=_SPEED_WINDOW)
        self._logged = -math.inf

    def started(self, iteration: int, last: int | None, device: str) -> None:
        self._first, self._last = iteration, last
        self.enter_context(on_stop_signal(self._note_signal))
        goal = "until Ctrl-C" if last is None else f"to {last:,}"
        err.print(f"Training on {device} from iteration {iteration:,} {goal}, with {TITLES[self._engine]}.")
        if err.is_terminal:
            self._live = self.enter_context(Live(text("Preparing the first step", "dim"), console=err))

    def stepped(self, iteration: int, losses: Mapping[str, float]) -> None:
        self._step_ends.append(now := time.monotonic())
        line = f"iteration {iteration:,}  {_format_losses(losses)}{self._pace(iteration)}"
        if self._live:
            self._live.update(self._with_bar(line, iteration))
        elif now - self._logged >= _LOG_SECONDS or iteration == self._last:
            err.print(text(line), soft_wrap=True)
            self._logged = now

    def saved(self, iteration: int) -> None:
        if iteration != self._last and not self.signal:
            err.print(text(f"Saved at iteration {iteration:,}.", "dim"))

    def scored(self, result: SaveScore) -> None:
        metrics = f"  {_format_losses(result.metrics)}".rstrip()
        line = f"Held-out score at iteration {result.iteration:,}: {result.score:#.4g}{metrics}"
        err.print(text(f"{line}  (best so far)", "green") if result.is_best else text(line), soft_wrap=True)

    def wants_stop(self) -> bool:
        if self.signal:
            err.print(text("Saving, then stopping.", "yellow"))
        return self.signal is not None

    def _note_signal(self, number: int) -> None:
        self.signal = self.signal or number

    def _pace(self, iteration: int) -> str:
        """Return the speed and the time left. The first step does not count, because it includes one-time work."""
        if len(self._step_ends) < 2:
            return ""
        seconds = (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)
        speed = f"  {seconds:.2f} s/step" if seconds >= 1 else f"  {seconds * 1000:.0f} ms/step"
        if self._last is None:
            return speed
        return f"{speed}  {timedelta(seconds=min(round(seconds * (self._last - iteration)), 10**9))} left"

    def _with_bar(self, line: str, iteration: int) -> Table:
        grid = Table.grid()
        grid.add_row(text(line))
        if self._last is not None:
            grid.add_row(ProgressBar(self._last - self._first, iteration - self._first, width=60))
        return grid


def _format_losses(losses: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in losses.items())
