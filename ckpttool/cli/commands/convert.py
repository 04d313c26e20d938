"""`ckpt convert`"""

from pathlib import Path
from typing import Any

import click
from rich.filesize import decimal

from ckpttool.cli.command import PATH, Command, force_option, model_option
from ckpttool.cli.terminal import say
from ckpttool.cli.views.progress import byte_progress
from ckpttool.jobs.conversion import convert


@click.command("convert", cls=Command)
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@model_option
@click.option("--to", type=click.Choice(["safetensors", "leras"]), help="The format, if DST's ending does not say.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Cast floating-point weights.")
@click.option("--no-optimizer", is_flag=True, help="Leave out the optimizers' state.")
@click.option(
    "--keep-previews", is_flag=True, help="Put the preview batch, with its training pictures, in safetensors."
)
@force_option
def command(src: Path, dst: Path, no_optimizer: bool, **choices: Any) -> None:
    """Convert between DeepFaceLab's files and safetensors.

    A DST that ends in .safetensors is safetensors, .npy is one weight file, and any other is a DeepFaceLab folder.

    \b
    Examples:
      ckpt convert workspace/model model.safetensors
      ckpt convert model.safetensors restored
      ckpt convert workspace/model small.safetensors --dtype float16 --no-optimizer
    """
    with byte_progress("Converting") as on_progress:
        done = convert(src, dst, optimizer=not no_optimizer, on_progress=on_progress, **choices)
    say(f"Wrote {done.path} ({done.format}, {done.tensors:,} tensors, {decimal(done.nbytes)}).")
    if choices["dtype"]:
        where = f", in {done.largest_error_in}" if done.largest_error_in else ""
        say(f"The largest rounding error is {done.largest_error:.3g}{where}.")
    if done.kept:
        say(f"What it replaced is kept in {done.kept}")
