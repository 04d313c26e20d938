"""The `ckpt ls` command."""

from contextlib import nullcontext
from pathlib import Path

import click

from ckpttool.cli.command import PATH, Command, json_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.cli.views.runs import listing_document, print_listing
from ckpttool.jobs.ls import list_checkpoints


@click.command("ls", cls=Command)
@click.argument("folder", metavar="[DIR]", type=PATH, default=".")
@click.option("--verify", is_flag=True, help="Read every checkpoint in full, and exit with 1 if any has an error.")
@json_option
def command(folder: Path, verify: bool, as_json: bool) -> None:
    """List every checkpoint under a folder, grouped by run and ordered by step.

    Reads only their structure, and changes nothing. DIR is the current folder unless given.

    \b
    Examples:
      ckpt ls
      ckpt ls outputs --verify
    """
    with progress_bar("Verifying") if verify else nullcontext() as on_progress:
        listing = list_checkpoints(folder, verify=verify, on_progress=on_progress)
    if as_json:
        print_json(listing_document(listing))
    elif listing.runs:
        print_listing(listing)
    else:
        say(f"There is no checkpoint under {folder.absolute()}.")
    raise click.exceptions.Exit(int(verify and not all(each.ok for each in listing.checkpoints)))
