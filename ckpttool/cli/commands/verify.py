"""The `ckpt verify` command."""

from pathlib import Path

import click
from rich.filesize import decimal

from ckpttool.cli.command import PATH, Command, engine_option, json_option, model_option
from ckpttool.cli.terminal import print_json, progress_bar, say
from ckpttool.cli.views.findings import finding_document, print_findings
from ckpttool.jobs.verify import verify
from ckpttool.verification.findings import tally


@click.command("verify", cls=Command)
@click.argument("path", type=PATH)
@model_option
@click.option("--outputs", is_flag=True, help="Also run the model on a few faces, to see whether it has collapsed.")
@engine_option
@json_option
def command(path: Path, model: str | None, outputs: bool, engine: str | None, as_json: bool) -> None:
    """Read a whole checkpoint and report any damage.

    Changes nothing. Exits with 1 if any finding is an error.

    \b
    Examples:
      ckpt verify workspace/model
      ckpt verify workspace/model --outputs
      ckpt verify last.ckpt --json
    """
    if engine and not outputs:
        raise click.UsageError("--engine is only used with --outputs.")
    with progress_bar("Verifying") as on_progress:
        done = verify(path, model=model, outputs=outputs, engine=engine, on_progress=on_progress)
    if as_json:
        print_json({"ok": done.ok, "findings": list(map(finding_document, done.findings))})
    else:
        print_findings(done.findings)
        verdict = tally(done.findings) or "healthy"
        say(f"{done.path}: {verdict} ({done.tensors:,} tensors read, {decimal(done.nbytes)}).")
    raise click.exceptions.Exit(0 if done.ok else 1)
