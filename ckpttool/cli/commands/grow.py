"""The `ckpt grow` command."""

from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import (
    DESTINATION,
    PATH,
    Command,
    force_option,
    json_option,
    model_option,
    seed_option,
    set_option,
)
from ckpttool.cli.terminal import print_json, progress_bar
from ckpttool.cli.views.editing import growth_document, print_growth
from ckpttool.jobs.grow import grow


@click.command("grow", cls=Command)
@click.argument("path", type=PATH)
@set_option
@click.option("--output", type=DESTINATION, required=True, help="A folder, or a file that ends in .safetensors or .pt.")
@seed_option
@model_option
@force_option
@json_option
def command(path: Path, as_json: bool, **choices: Any) -> None:
    """Write a larger SAEHD or AMP model that starts from what this one has learned.

    --set takes e_dims, ae_dims, d_dims, d_mask_dims, AMP's inter_dims, and resolution. A wider model gives the same
    outputs as PATH, and trains on from there. At a higher resolution, it needs training before it is of use.

    \b
    Examples:
      ckpt grow workspace/model --set e_dims=80 --set d_dims=80 --output wider
      ckpt grow workspace/model --set resolution=256 --output sharper
    """
    with progress_bar("Growing") as on_progress:
        done = grow(path, on_progress=on_progress, **choices)
    if as_json:
        print_json(growth_document(done))
    else:
        print_growth(done)
