"""Results go to stdout; progress, notices and errors go to stderr."""

import json
import logging
import sys
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from ckpttool.text import printable


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # nobody is reading the progress, which is no reason to stop the work


# Without markup, brackets in a name from a file stay brackets.
out = Console(markup=False, highlight=False, emoji=False)
err = _Stderr(stderr=True, markup=False, highlight=False, emoji=False)


def text(value: object, style: str = "") -> Text:
    """The one way in which anything from a file reaches the screen."""
    return Text(printable(str(value)), style)


def say(message: str) -> None:
    out.print(text(message), soft_wrap=True)


def complain(label: str, message: object, style: str) -> None:
    err.print(Text.assemble((f"{label}: ", style), text(message)), soft_wrap=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, allow_nan=False, indent=2 if out.is_terminal else None))


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain("Note", record.getMessage(), "yellow")


_NOTICES = _Notices()


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("ckpttool")
    logger.addHandler(_NOTICES)
    logger.propagate = False  # importing TensorFlow may give the root logger a handler
