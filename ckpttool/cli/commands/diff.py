"""The `ckpt diff` command."""

from pathlib import Path

import click

from ckpttool.cli.command import PATH, Command, json_option, models_option
from ckpttool.cli.terminal import print_json, progress_bar
from ckpttool.cli.views.difference import difference_document, print_difference
from ckpttool.jobs.diff import diff


@click.command("diff", cls=Command)
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@models_option
@click.option("--tensors", is_flag=True, help="List every tensor that differs, not just those that changed most.")
@json_option
def command(a: Path, b: Path, model: tuple[str, ...], tensors: bool, as_json: bool) -> None:
    """Show what changed from A to B: options, iteration and tensors.

    The two may differ in format and dtype. PATH@REF names an entry of a model's history.
    Exits with 1 if they differ.

    \b
    Examples:
      ckpt diff workspace/model@last-good workspace/model
      ckpt diff step-1000.pt step-2000.pt
      ckpt diff workspace/model small.safetensors --tensors
    """
    with progress_bar("Comparing") as on_progress:
        found = diff(a, b, model=model, on_progress=on_progress)
    if as_json:
        print_json(difference_document(found))
    else:
        print_difference(found, with_all_tensors=tensors)
    raise click.exceptions.Exit(0 if found.identical else 1)
