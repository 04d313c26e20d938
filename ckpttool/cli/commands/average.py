"""The `ckpt average` command."""

from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import DESTINATION, PATH, Command, expand_paths, force_option, json_option, models_option
from ckpttool.cli.terminal import print_json, progress_bar
from ckpttool.cli.views.editing import average_document, print_average
from ckpttool.jobs.average import average


def _parse_numbers(_context: click.Context, _parameter: click.Parameter, given: str | None) -> list[float] | None:
    try:
        return None if given is None else [float(word) for word in given.split(",")]
    except ValueError:
        raise click.BadParameter(f"{given!r} is not a list of numbers, such as 1,2.") from None


@click.command("average", cls=Command)
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="A B...")
@click.option(
    "--output", type=DESTINATION, required=True, help="A folder, or a file that ends in .safetensors, .pt or .npy."
)
@click.option(
    "--weights", metavar="1,2,...", callback=_parse_numbers, help="Each input's weight in the mean.  [default: equal]"
)
@models_option
@force_option
@json_option
def command(paths: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Write the weighted mean of several models' weights.

    Integer tensors, optimizer state, options and losses come from the input with the highest iteration.
    PATH@REF names an entry of a model's history, as `ckpt log` lists them.

    \b
    Examples:
      ckpt average model model@s4 model@s3 --output smooth
      ckpt average first second --weights 3,1 --output mix.safetensors
    """
    with progress_bar("Averaging") as on_progress:
        done = average(expand_paths(paths), on_progress=on_progress, **choices)
    if as_json:
        print_json(average_document(done))
    else:
        print_average(done)
