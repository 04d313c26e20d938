"""All output to the terminal: messages, tables, progress and JSON.

Results go to stdout. Progress, notices and errors go to stderr.
"""

import json
import logging
import math
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import click
import numpy as np
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ckpttool.progress import OnProgress
from ckpttool.tensor import Shape, Tensor
from ckpttool.text import printable

_PROGRESS_STEP_BYTES = 1 << 19  # redrawing the bar takes as long as reading a small tensor


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # the work continues even if nobody reads its progress

    def print(self, *objects: Any, **settings: Any) -> None:
        try:
            super().print(*objects, **settings)
        except OSError:  # such as a terminal that was closed under a background job
            self.quiet = True


# Markup is off, so that brackets in a name from a file are printed as they are.
out = Console(markup=False, highlight=False, emoji=False)
err = _Stderr(stderr=True, markup=False, highlight=False, emoji=False)


def text(value: object, style: str = "") -> Text:
    """Return `value` as styled text with control characters escaped. Use it for anything that comes from a file."""
    return Text(printable(str(value)), style)


def say(message: str, style: str = "") -> None:
    """Print a message on stdout, with control characters escaped."""
    out.print(Text(_wrap(message, out), style), soft_wrap=True)


def notify(label: str, message: object, style: str) -> None:
    """Print "label: message" on stderr, with the label in `style`."""
    line = Text(_wrap(f"{label}: {message}", err))
    line.stylize(style, 0, len(label) + 1)
    err.print(line, soft_wrap=True)


def _wrap(message: str, console: Console) -> str:
    """Escape a message, and wrap it if the console is a terminal. A `command` is never split, so it can be pasted."""
    line = printable(message)
    if not console.is_terminal:
        return line
    glued = re.sub(r"`[^`]*`", lambda command: command[0].replace(" ", "\0"), line)
    margin = " " * (len(line) - len(re.sub(r"^ +(\d+\. )?", "", line)))
    lines = textwrap.wrap(
        glued, console.width, subsequent_indent=margin, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(lines).replace("\0", " ")


class _WarningPrinter(logging.Handler):
    """Prints the library's warnings as notes. One logged with `extra={"once": True}` is shown once per command."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.shown:
            notify("Note", message, "yellow")
        if getattr(record, "once", False):
            self.shown.add(message)


_WARNINGS = _WarningPrinter()


def set_up() -> None:
    """Prepare for a command: escape characters that the console cannot encode, and print the library's warnings."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("ckpttool")
    _WARNINGS.shown.clear()
    logger.addHandler(_WARNINGS)
    logger.propagate = False  # importing TensorFlow may give the root logger a handler


def format_shape(shape: Shape | None) -> str:
    """Return a shape as in "3x3x64". None stands for the output of a layer that was never called."""
    return "unused" if shape is None else "x".join(map(str, shape)) or "scalar"


def print_table(heading: list[str], rows: list[list[str]], *, ends_in_text: bool = False) -> None:
    """Print a table whose first column is aligned left and the others right, or the last left with `ends_in_text`.

    A row of one cell is printed as a line of its own, and does not widen the table. rich's tables are unsuitable: they
    cut or fold long names, and take seconds for thousands of rows.
    """
    cells = [[text(cell).plain for cell in row] for row in (heading, *rows)]
    columns = zip(cells[0], *(row for row in cells[1:] if len(row) > 1), strict=True)
    widths = [max(map(cell_len, column)) for column in columns]
    lines = Text("\n")
    for number, row in enumerate(cells):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=False)]
        if ends_in_text and len(row) > 1:
            gaps[-1] = ""
        line = "  ".join([row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))])
        lines.append(f"{line.rstrip()}\n", "bold" if number == 0 else "dim" if len(row) == 1 else "")
    out.print(lines, soft_wrap=True, end="")


def spinner(label: str) -> AbstractContextManager[object]:
    """Show a spinner during a block, for work that is not counted in bytes."""
    return err.status(label, spinner="line")  # rich's default is Braille, which not every console can print


@contextmanager
def progress_bar(label: str, *, in_bytes: bool = True) -> Iterator[OnProgress | None]:
    """Show a progress bar during a block, and yield the callback that moves it. Without a terminal, yield None."""
    if not err.is_terminal:
        yield None
        return
    from rich import progress

    amounts = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else [progress.MofNCompleteColumn()]
    )
    columns = (progress.BarColumn(), *amounts, progress.TimeRemainingColumn())
    with progress.Progress(label, *columns, console=err, transient=True) as bar:
        task = bar.add_task(label, total=None)
        shown = -_PROGRESS_STEP_BYTES

        def show(done: int, total: int) -> None:
            nonlocal shown
            if abs(done - shown) >= _PROGRESS_STEP_BYTES or done == total or not in_bytes:
                shown = done
                bar.update(task, completed=done, total=total)

        yield show


def print_json(document: dict[str, Any]) -> None:
    """Print a command's result as strict JSON, indented on a terminal and on one line otherwise."""
    click.echo(json.dumps(to_json_types(document), allow_nan=False, indent=2 if out.is_terminal else None))


def to_json_types(value: Any) -> Any:
    """Convert `value` to the types that JSON has. Numbers that are not finite become None."""
    match value:
        case Tensor():
            return to_json_types(value.read().tolist())
        case np.generic():
            return to_json_types(value.item())
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {str(key): to_json_types(item) for key, item in value.items()}
        case list() | tuple() | set():
            return list(map(to_json_types, value))
        case None | int() | str():
            return value
    return str(value)
