"""Signs of life on a terminal: a bar for work that is counted in bytes, and a spinner for other work."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ckpttool.cli.terminal import err

_STEP_BYTES = 1 << 19  # an update of the bar costs as much as reading a small tensor


def spinner(label: str) -> AbstractContextManager[object]:
    return err.status(label, spinner="line")  # rich's default is Braille, which not every console can print


@contextmanager
def byte_progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback that takes the bytes done and the total, or None where there is no terminal to show them."""
    if not err.is_terminal:
        yield None
        return
    from rich import progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(label, *columns, console=err, transient=True) as bar:
        task = bar.add_task(label, total=None)
        shown = -_STEP_BYTES

        def show(done: int, total: int) -> None:
            nonlocal shown
            if abs(done - shown) >= _STEP_BYTES or done == total:
                shown = done
                bar.update(task, completed=done, total=total)

        yield show
