"""`ckpt resume-train`"""

import re
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import PATH, Command, family_option, force_option, model_option, seed_option, set_option
from ckpttool.cli.signals import stop_now
from ckpttool.cli.terminal import err, say
from ckpttool.cli.views.training import TrainingDisplay, format_losses
from ckpttool.train.session import Session

_SECONDS = {"s": 1, "m": 60, "h": 3600}


def _interval(_context: click.Context, _parameter: click.Parameter, given: str) -> int | timedelta:
    if re.fullmatch(r"0*[1-9][0-9]{0,17}", given):
        return int(given)
    if (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smh])", given)) and float(match[1]):
        return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])
    raise click.BadParameter(f"{given!r} is neither a count of steps nor a duration such as 90s, 10m or 2h.")


@click.command("resume-train", cls=Command)
@click.argument("path", type=PATH)
@model_option
@family_option
@click.option("--src", type=PATH, metavar="FACES", help="Aligned src faces: a folder of JPGs or a faceset.pak.")
@click.option("--dst", type=PATH, metavar="FACES", help="Aligned dst faces.")
@click.option("--data", type=PATH, metavar="FILE.npz", help="Ready arrays in place of faces, used as they are.")
@click.option("--steps", type=click.IntRange(0), metavar="N", help="Train this many more iterations.")
@click.option("--until", type=click.IntRange(0), metavar="ITER", help="Train up to this iteration.")
@click.option("--output", type=PATH, help="Save here, and leave PATH as it is.")
@force_option
@click.option("--no-shuffle", is_flag=True, help="Take the samples in order, from the first.")
@set_option
@seed_option
@click.option(
    "--save-every", default="10m", show_default=True, callback=_interval, metavar="N|TIME", help="Steps, or a duration."
)
@click.option("--reinit", multiple=True, metavar="PART", help="Start this part and its slots afresh. Repeatable.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, gpu or gpu:N.")
@click.option("--dry-run", is_flag=True, help="Report one batch's losses and write a preview; train and save nothing.")
def command(path: Path, no_shuffle: bool, dry_run: bool, **choices: Any) -> None:
    """Train a model on from exactly where it stopped.

    Without --steps or --until it trains up to the model's target_iter, or until Ctrl-C, which saves first.

    \b
    Examples:
      ckpt resume-train model --src data_src/aligned --dst data_dst/aligned
      ckpt resume-train model.safetensors --data batches.npz --steps 1000 --set batch_size=8
    """
    run = {name: choices.pop(name) for name in ("steps", "until", "output", "force", "save_every")}
    with err.status("Loading the model and the data"):
        session = Session(path, shuffle=not no_shuffle, **choices)
    if dry_run:
        _dry_run(session)
    else:
        _train(session, run)


def _dry_run(session: Session) -> None:
    say(f"Iteration {session.iteration:,}: {format_losses(session.dry_run())}. Nothing was trained or saved.")
    if picture := session.preview():
        with tempfile.NamedTemporaryFile(prefix="ckpt-preview-", suffix=".png", delete=False) as file:
            file.write(picture)
        say(f"Preview: {file.name}")


def _train(session: Session, run: dict[str, Any]) -> None:
    with TrainingDisplay() as display:
        outcome = session.train(observer=display, **run)
    if outcome.saves:
        say(f"Trained {outcome.steps:,} steps. {outcome.path} is saved at iteration {outcome.iteration:,}.")
    elif not display.signal:
        say(f"Nothing to train: {outcome.path} is at iteration {outcome.iteration:,}. To go further, give --steps N.")
    if outcome.preview:
        say(f"Preview: {outcome.preview}")
    if outcome.kept:
        say(f"The state from before this run is kept in {outcome.kept}")
    if display.signal:
        stop_now(display.signal)
