"""The `ckpt snapshot` command."""

from pathlib import Path

import click

from ckpttool.cli.command import PATH, Command, json_option, model_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.cli.views.history import describe_entry, entry_document
from ckpttool.jobs.snapshot import snapshot


@click.command("snapshot", cls=Command)
@click.argument("path", type=PATH)
@model_option
@click.option("--label", metavar="TEXT", help="A name to restore it by. Labelled snapshots are never pruned.")
@json_option
def command(path: Path, model: str | None, label: str | None, as_json: bool) -> None:
    """Save a verified copy of a model in its history.

    If ckpt is training the model, the run saves after its current step, and that save is copied.

    \b
    Example:
      ckpt snapshot workspace/model --label before-gan
    """
    with progress_bar("Copying") as on_progress:
        entry = snapshot(path, model=model, label=label, on_progress=on_progress)
    if as_json:
        print_json(entry_document(entry))
    else:
        say(f"Kept as {describe_entry(entry)} in {entry.path}")
