"""The `ckpt watch` command."""

import time
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import PATH, Command, model_option, whole_number
from ckpttool.cli.serving import announce, open_server, serve_option
from ckpttool.cli.terminal import err, notify, say
from ckpttool.cli.views.history import describe_entry
from ckpttool.jobs.watch import DEFAULT_INTERVAL, DEFAULT_KEEP, Sighting, describe_harm, watch


@click.command("watch", cls=Command)
@click.argument("path", type=PATH)
@model_option
@click.option(
    "--keep", type=whole_number(1), default=DEFAULT_KEEP, metavar="N", show_default=True, help="How many saves to keep."
)
@click.option(
    "--interval",
    type=click.FloatRange(0.01, 3600),
    default=DEFAULT_INTERVAL,
    metavar="SECONDS",
    show_default=True,
    help="How often to check for a new save.",
)
@serve_option
def command(path: Path, serve: str | None, **choices: Any) -> None:
    """Check and back up each save while DeepFaceLab trains, until Ctrl-C.

    Each finished, healthy save becomes a snapshot. A bad save triggers a warning, and never replaces a snapshot.

    \b
    Examples:
      ckpt watch workspace/model --keep 10
      ckpt watch workspace/model --serve 8080
    """
    server = open_server(serve)
    sightings = watch(path, server=server, **choices)
    notify("Watching", f"{path}. Stop with Ctrl-C.", "bold")
    announce(server)
    for sighting in sightings:
        _print_sighting(sighting)


def _print_sighting(sighting: Sighting) -> None:
    now = time.strftime("%H:%M:%S")
    if sighting.entry:
        say(f"{now}  Kept as {describe_entry(sighting.entry)}.")
    if sighting.harm:
        notify("Warning", f"{now}  {describe_harm(sighting)}", "bold red")
        err.bell()
    if sighting.failure:
        notify("Warning", f"{now}  {sighting.failure}", "yellow")
