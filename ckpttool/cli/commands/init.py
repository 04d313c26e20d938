"""The `ckpt init` command."""

from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from ckpttool.cli.command import PATH, Command, force_option, json_option, seed_option, set_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.jobs.init import DEFAULT_NAME, init


@click.command("init", cls=Command)
@click.argument("family")
@click.argument("path", type=PATH)
@click.option("--name", help=f"The model's name, with which its file names begin.  [default: {DEFAULT_NAME}]")
@set_option
@seed_option
@force_option
@json_option
def command(family: str, path: Path, as_json: bool, **choices: Any) -> None:
    """Create a new, untrained model with its optimizer state.

    FAMILY is saehd, amp, quick96, xseg, or MODULE:CLASS for a model of your own.
    PATH is a folder, or a file that ends in .safetensors or .pt.

    \b
    Example:
      ckpt init saehd model --name first --set archi=df-ud --set resolution=192
    """
    with progress_bar("Initialising") as on_progress:
        made = init(family, path, on_progress=on_progress, **choices)
    if as_json:
        size = {"parameters": made.parameters, "bytes": made.nbytes}
        print_json({"path": path, "name": made.name, "family": made.family, "seed": made.seed} | size)
    else:
        say(f"Wrote a fresh {made.family} model to {path} ({made.parameters:,} parameters, {decimal(made.nbytes)}).")
