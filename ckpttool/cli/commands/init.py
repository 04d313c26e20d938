"""`ckpt init`"""

from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from ckpttool.cli.command import PATH, Command, force_option, seed_option, set_option
from ckpttool.cli.terminal import say
from ckpttool.jobs.creation import DEFAULT_NAME, init


@click.command("init", cls=Command)
@click.argument("family")
@click.argument("path", type=PATH)
@click.option("--name", default=DEFAULT_NAME, show_default=True, help="The model's name, which starts its file names.")
@set_option
@seed_option
@force_option
def command(family: str, path: Path, **choices: Any) -> None:
    """Make a fresh model with its optimizer state.

    FAMILY is saehd. PATH is a folder, or a file that ends in .safetensors.

    \b
    Example:
      ckpt init saehd model --name first --set archi=df-ud --set resolution=192
    """
    made = init(family, path, **choices)
    say(f"Wrote {made.family} model {made.name} to {path} ({made.parameters:,} parameters, {decimal(made.nbytes)}).")
