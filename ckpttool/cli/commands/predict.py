"""The `ckpt predict` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import (
    PATH,
    Command,
    device_option,
    engine_option,
    expand_paths,
    family_option,
    force_option,
    json_option,
    models_option,
    whole_number,
)
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.jobs.predict import DEFAULT_MORPH, DEFAULT_ROWS, predict
from ckpttool.text import quantity


@click.command("predict", cls=Command)
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--faces", type=PATH, metavar="FACES", help="A faceset, a folder of square JPEGs or PNGs, or one picture."
)
@click.option("--data", type=PATH, metavar="FILE.npz", help="Run on these arrays instead of faces.")
@click.option("--output", type=PATH, required=True, help="A folder, a .png for one sheet, or with --data an .npz.")
@click.option(
    "--limit",
    type=whole_number(1),
    metavar="N",
    help=f"Use only the first N samples.  [default: all; for a sheet, {DEFAULT_ROWS} at equal distances]",
)
@click.option(
    "--morph", type=float, metavar="0..1", help=f"How far AMP moves the face towards src.  [default: {DEFAULT_MORPH}]"
)
@models_option
@family_option
@force_option
@engine_option
@device_option
@json_option
def command(paths: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Run a model on faces or arrays, or compare several on one sheet.

    A folder gets NAME.png, the swapped face, and NAME_mask.png for each face. A sheet has a column for each PATH.

    \b
    Examples:
      ckpt predict model --faces data_dst/aligned --output swapped
      ckpt predict model@s3 model --faces data_dst/aligned --output sheet.png
      ckpt predict mine --family digits:Digits --data test.npz --output out.npz
    """
    with progress_bar("Predicting", in_bytes=False) as on_progress:
        done = predict(expand_paths(paths), on_progress=on_progress, **choices)
    if as_json:
        print_json(asdict(done))
    else:
        samples = quantity(done.samples, "picture" if choices["faces"] else "sample")
        say(f"Wrote the outputs for {samples} to {done.path}.")
