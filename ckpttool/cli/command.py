"""The parts that all commands share: argument types, common flags, and the `Command` class with its exit codes."""

import glob
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from ckpttool.cli import debug_option, terminal
from ckpttool.cli.signals import Stopped, on_stop_signal, stop_now
from ckpttool.errors import CkptError, InputError
from ckpttool.formats.npz import VOID_DTYPES
from ckpttool.seeding import SEED_LIMIT

REFUSED, FAILED = 2, 3
_TENSORFLOW_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def expand_path(word: str) -> list[str]:
    """Expand `~`, variables and wildcards in a path on Windows, whose shells leave that to the program."""
    if sys.platform != "win32" or os.path.lexists(word):
        return [word]
    word = os.path.expanduser(os.path.expandvars(word))  # noqa: PTH111 (a Path would lose a trailing separator)
    return sorted(glob.glob(word, recursive=True)) or [word]  # noqa: PTH207


def expand_paths(paths: Iterable[Path]) -> list[Path]:
    """Apply `expand_path` to an argument that takes several paths, where a pattern may match many."""
    return [Path(each) for path in paths for each in expand_path(str(path))]


class _PathType(click.Path):
    """A path argument. It must not be empty, and a pattern is expanded if it matches a single path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # probably a script's unset variable, which Path would take for the current folder
            self.fail("the path is empty. For the current folder, give a dot.", param, ctx)
        matches = expand_path(value) if isinstance(value, str) else ()
        return super().convert(matches[0] if len(matches) == 1 else value, param, ctx)


PATH = _PathType(path_type=Path, readable=False)
DESTINATION = _PathType(path_type=str, readable=False)
"""A path to write. It stays a string, because a `Path` would lose the separator at the end that marks a folder."""


def whole_number(low: int, high: float = math.inf) -> Callable[[str], int]:
    """Return a parser for a whole number from `low` to `high`.

    click's IntRange is harder to read: it shows "x>=0" in the help and "a valid integer range" in errors.
    """

    def parse(given: str) -> int:
        with suppress(ValueError):
            if low <= (value := int(given)) <= high:
                return value
        allowed = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise click.BadParameter(f"{given!r} is not a whole number {allowed}.")

    return parse


def _parse_settings(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in batch_size=8.")
    return {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in pairs)}


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON document.")
model_option = click.option("--model", metavar="NAME", help="Which model in the folder to use: name or name_FAMILY.")
models_option = click.option(
    "--model", metavar="NAME", multiple=True, help="Which model in the folder to use. Give one, or one for each path."
)
family_option = click.option(
    "--family", metavar="MODULE:CLASS", help="The Python class of your own model.  [default: CKPT_FAMILY]"
)
engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "tensorflow", "torch"]),
    help="The library that computes. auto takes the one that sees a GPU.  [default: CKPT_ENGINE, or auto]",
)
device_option = click.option(
    "--device", default="auto", metavar="DEVICE", help="auto (the default), cpu, gpu or gpu:N."
)
force_option = click.option("--force", is_flag=True, help="Replace an existing destination.")
set_option = click.option(
    "--set", "options", metavar="KEY=VALUE", multiple=True, callback=_parse_settings, help="Set an option. Repeatable."
)
void_dtype_option = click.option(
    "--void-dtype",
    type=click.Choice(VOID_DTYPES),
    metavar="TYPE",
    multiple=True,
    help=f"The real dtype of an .npz's void arrays. Give one for each item size: {', '.join(VOID_DTYPES)}.",
)
seed_option = click.option(
    "--seed",
    type=whole_number(0, SEED_LIMIT - 1),
    metavar="N",
    help="Seed for every random draw. Saved with the model.",
)


class Command(click.Command):
    """A subcommand that takes --debug, and turns an error or a stop signal into a message and an exit code."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        debug_option(self)

    def invoke(self, context: click.Context) -> None:
        terminal.set_up()
        try:
            with on_stop_signal(stop_now), _engine_log(is_on=context.meta["debug"]):
                super().invoke(context)
        except Stopped as stop:
            context.exit(128 + stop.number)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if context.meta["debug"]:
                terminal.err.print_exception()
            terminal.notify("Error", _error_message(error), "bold red")
            context.exit(REFUSED if isinstance(error, InputError) else FAILED)


@contextmanager
def _engine_log(*, is_on: bool) -> Iterator[None]:
    """Let TensorFlow log if it is imported inside the block. Only its log tells which of CUDA's libraries it misses."""
    if not is_on or _TENSORFLOW_LOG_LEVEL in os.environ:
        yield
        return
    os.environ[_TENSORFLOW_LOG_LEVEL] = "0"
    try:
        yield
    finally:
        os.environ.pop(_TENSORFLOW_LOG_LEVEL, None)


def _error_message(error: Exception) -> str:
    if isinstance(error, CkptError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. The last save is intact; close other programs and try again."
    if isinstance(error, OSError):
        return f"{error.filename or 'System error'}: {error.strerror}. The last save is intact."
    return f"ckpt has a fault ({type(error).__name__}: {error}). Please report it, with the output of --debug."
