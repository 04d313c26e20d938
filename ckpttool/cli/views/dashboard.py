"""What the live view of a run shows: progress, loss curves, speed, device, last save, a warning and the keys."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.filesize import decimal
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ckpttool.cli.terminal import text
from ckpttool.cli.views.curve import CURVE_LINES, CURVE_STYLES, Curve
from ckpttool.train.control import Status
from ckpttool.train.loss_history import LossHistory

_CURVE_ITERATIONS = 10_000
_MIN_CURVE_WIDTH = 24
_MAX_WIDTH = 120
_MAX_WARNING_LINES = 3
_GAP = "   "
_ACTIVITIES = {"starting": "Preparing the first step", "saving": "Saving", "stopping": "Saving, then stopping"}


def format_losses(losses: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in losses.items())


def format_pace(status: Status) -> list[str]:
    """Return the time that a step takes and the time that is left, as far as they are known."""
    if not status.steps_per_second:
        return []
    seconds, left = 1 / status.steps_per_second, status.seconds_left
    speed = f"{seconds:.2f} s/step" if seconds >= 1 else f"{seconds * 1000:.0f} ms/step"
    return [speed] if left is None else [speed, f"{timedelta(seconds=round(min(left, 10**9)))} left"]


@dataclass(frozen=True)
class Dashboard:
    """A run at one moment, laid out for the size of the terminal. The curves are left out if it is too small.

    Attributes:
        status: How the run stands.
        history: Its losses, of which the latest are drawn.
        keys: What each key does.
        is_asked: Whether a key has asked for a save that is not done yet.
    """

    status: Status
    history: LossHistory
    keys: Mapping[str, str]
    is_asked: bool = False

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width = min(options.max_width, _MAX_WIDTH)
        above = [Text(), *self._progress(width)]
        below = [*_flow(list(self._facts()), width), *self._warning(console, width), *_flow(self._footer(), width)]
        # One line more than the curves take, for the cursor.
        if options.size.height > len(above) + len(below) + CURVE_LINES + 2 and width >= _MIN_CURVE_WIDTH:
            yield from (*above, *self._curves(width), *below)
        else:
            yield from (*above, *_flow(self._losses(), width), *below)

    def _progress(self, width: int) -> Iterator[RenderableType]:
        status = self.status
        goal = "" if status.last is None else f" of {status.last:,}"
        yield from _flow(
            [Text(f"iteration {status.iteration:,}{goal}", "bold"), *map(Text, format_pace(status))], width
        )
        if status.last is not None:
            bar = Table.grid()  # ends the bar's line
            bar.add_row(ProgressBar(status.last - status.first, status.iteration - status.first, width=width))
            yield bar

    def _losses(self) -> list[Text]:
        return [text(format_losses({name: value})) for name, value in self.status.losses.items()]

    def _curves(self, width: int) -> Iterator[RenderableType]:
        """Yield the curves that fit side by side, each under its latest value, and the values of any other losses."""
        last, losses = self.history.last, self._losses()
        rows = self.history.rows(last - _CURVE_ITERATIONS + 1, last)
        count = min(len(losses), len(CURVE_STYLES), width // _MIN_CURVE_WIDTH) if len(rows) > 1 else 0
        if count:
            grid = Table.grid(padding=(0, 1))
            for _ in range(count):
                grid.add_column(width=width // count - 1, no_wrap=True, overflow="crop")
            grid.add_row(*(Text(each.plain, style) for each, style in zip(losses[:count], CURVE_STYLES, strict=False)))
            grid.add_row(*map(Curve, rows.T[:count], CURVE_STYLES))
            yield grid
        span = [Text(f"curves from iteration {last - len(rows) + 1:,}", "dim")] if count else []
        yield from _flow([*losses[count:], *span], width)

    def _facts(self) -> Iterator[Text]:
        status = self.status
        kind = "in use" if status.device.startswith("cpu") else "at most"
        yield _fact("Device", status.device + (f", {decimal(status.memory)} {kind}" if status.memory else ""))
        when = f", {_ago(status.saved_at)}" if status.saved_at else ""
        yield _fact("Saved", "not yet" if status.saved_iteration is None else f"at {status.saved_iteration:,}{when}")
        if entry := status.snapshot:
            yield _fact("Snapshot", f"{entry.id} at {entry.iteration or 0:,}")
        if score := status.score:
            yield _fact("Held-out score", f"{score.score:#.4g} at {score.iteration:,}")

    def _warning(self, console: Console, width: int) -> Sequence[Text]:
        """Return the start of the latest warning. It was printed in full, but may have scrolled away."""
        if not self.status.warnings:
            return []
        return text(self.status.warnings[-1], "yellow").wrap(console, width)[:_MAX_WARNING_LINES]

    def _footer(self) -> list[Text]:
        keys = [Text.assemble((key, "bold cyan"), (f" {action}", "dim")) for key, action in self.keys.items()]
        activity = _ACTIVITIES.get(self.status.state) or ("Saving after this step" if self.is_asked else None)
        return [*keys, Text(f"{activity}...", "yellow")] if activity else keys


def _fact(label: str, value: str) -> Text:
    return Text.assemble((f"{label} ", "dim"), text(value))


def _ago(moment: float) -> str:
    minutes = int(time.time() - moment) // 60
    return "just now" if minutes < 1 else f"{minutes} min ago" if minutes < 120 else f"{minutes // 60:,} h ago"


def _flow(items: Sequence[Text], width: int) -> list[Text]:
    """Put as many items on each line as fit. One that is wider than a line is cut."""
    lines: list[Text] = []
    for item in items:
        if lines and lines[-1].cell_len + len(_GAP) + item.cell_len <= width:
            lines[-1].append(_GAP).append(item)
        else:
            lines.append(Text.assemble(item, no_wrap=True, overflow="crop"))
    return lines
