"""The `ckpt resume-train` command."""

import re
import tempfile
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, get_args

import click

from ckpttool.cli.command import (
    DESTINATION,
    PATH,
    Command,
    engine_option,
    family_option,
    force_option,
    json_option,
    model_option,
    seed_option,
    set_option,
    whole_number,
)
from ckpttool.cli.serving import announce, open_server, serve_option
from ckpttool.cli.signals import die_on_stop_signal, stop_now
from ckpttool.cli.terminal import err, print_json, spinner
from ckpttool.cli.views.training import TrainingDisplay, print_dry_run, print_outcome, warn_of_collapses
from ckpttool.jobs.resume_train import Session
from ckpttool.train.guard import OnCollapse
from ckpttool.train.observer import Outcome
from ckpttool.train.precision import Precision
from ckpttool.train.rollback import CollapseError

_SECONDS = {"s": 1, "m": 60, "h": 3600}
# These flags go to `Session.train`, and the others to `Session`.
_TRAIN_FLAGS = ("steps", "until", "output", "force", "save_every", "keep", "tensorboard", "on_collapse")


def _parse_interval(_context: click.Context, _parameter: click.Parameter, given: str) -> int | timedelta:
    if re.fullmatch(r"0*[1-9][0-9]{0,17}", given):
        return int(given)
    if (match := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?)([smh])", given)) and float(match[1]):
        return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])
    raise click.BadParameter(f"{given!r} is neither a count of steps nor a duration such as 90s, 10m or 2h.")


@click.command("resume-train", cls=Command)
@click.argument("path", type=PATH)
@model_option
@family_option
@click.option(
    "--src", type=PATH, metavar="FACES", help="Aligned src faces: a folder of JPGs, or a faceset.pak or .zip."
)
@click.option("--dst", type=PATH, metavar="FACES", help="Aligned dst faces.")
@click.option(
    "--data", type=PATH, metavar="FILE.npz", help="Train on these arrays instead of faces, without augmentation."
)
@click.option("--steps", type=whole_number(0), metavar="N", help="Train this many more iterations.")
@click.option("--until", type=whole_number(0), metavar="ITER", help="Train up to this iteration.")
@click.option("--output", type=DESTINATION, help="Save here, and leave PATH unchanged.")
@force_option
@click.option("--no-shuffle", is_flag=True, help="Use the samples in order, starting with the first.")
@set_option
@seed_option
@click.option(
    "--save-every",
    default="10m",
    show_default=True,
    callback=_parse_interval,
    metavar="N|TIME",
    help="How often to save: a number of steps, or a time such as 90s or 2h.",
)
@click.option(
    "--keep",
    type=whole_number(0),
    default=2,
    show_default=True,
    metavar="N",
    help="How many earlier saves to keep in the history.",
)
@click.option("--eval-src", type=PATH, metavar="FACES", help="Held-out src faces: score each save, and keep the best.")
@click.option("--eval-dst", type=PATH, metavar="FACES", help="Held-out dst faces.")
@click.option("--eval-data", type=PATH, metavar="FILE.npz", help="Held-out arrays, instead of faces.")
@click.option("--eval-samples", type=whole_number(1), metavar="N", help="Score on only N of the held-out samples.")
@click.option(
    "--on-collapse",
    type=click.Choice(get_args(OnCollapse)),
    help="If the model collapses: restore the last good save and stop, restore it and train again, or keep a copy "
    "of it and continue.  "
    "[default: stop; for your own family, continue]",
)
@click.option(
    "--reinit", multiple=True, metavar="PART", help="Reinitialise this part and its optimizer state. Repeatable."
)
@engine_option
@click.option("--device", default="auto", metavar="DEVICE", help="auto (the default), cpu, gpu, or several: gpu:0,1.")
@click.option(
    "--precision",
    type=click.Choice(get_args(Precision)),
    default="float32",
    show_default=True,
    help="mixed multiplies in bfloat16 where the device has it, else in float16. Weights stay float32.",
)
@click.option(
    "--accumulate",
    type=whole_number(1),
    default=1,
    metavar="N",
    help="Split each batch into N pieces, to use less memory.",
)
@click.option(
    "--tensorboard", type=PATH, metavar="DIR", help="Log losses, learning rates and previews for TensorBoard."
)
@serve_option
@click.option("--dry-run", is_flag=True, help="Show one batch's losses and write a preview, without training.")
@json_option
def command(path: Path, no_shuffle: bool, serve: str | None, dry_run: bool, as_json: bool, **choices: Any) -> None:
    """Continue training a model from exactly where it stopped.

    Without --steps or --until it trains up to the model's target_iter, or until Ctrl-C, which saves first.
    In a terminal, the key s saves, b takes a snapshot, and q saves and stops. Without --src, --dst or --data, it takes
    those of the model's last run on this machine.

    \b
    Examples:
      ckpt resume-train model --src data_src/aligned --dst data_dst/aligned
      ckpt resume-train model --serve 8080
      ckpt resume-train model.safetensors --data batches.npz --steps 1000
    """
    train_flags = {name: choices.pop(name) for name in _TRAIN_FLAGS}
    if dry_run and serve is not None:
        raise click.UsageError("--dry-run trains nothing, so there is no run to serve. Leave out one of the two.")
    server = open_server(serve)  # before the long load, which a port in use would waste
    with spinner("Loading the model and the data"):
        session = Session(path, shuffle=not no_shuffle, **choices)
    if session.workers > 1:
        err.print(f"Waiting for all {session.workers} workers.")
        die_on_stop_signal()  # the wait is inside the engine
    if dry_run:
        _dry_run(session, path, as_json)
        return
    announce(server)
    try:
        with TrainingDisplay(session.control, session.engine) as display:
            outcome = session.train(observer=display, server=server, **train_flags)
    except CollapseError as error:
        if as_json:
            print_json(asdict(error.outcome))
        raise
    if as_json:
        print_json(asdict(outcome))
    else:
        print_outcome(outcome, was_stopped=display.was_stopped)
    warn_of_collapses(outcome)
    if display.signal:
        stop_now(display.signal)


def _dry_run(session: Session, path: Path, as_json: bool) -> None:
    """Print the losses of one batch, and write a preview to a temporary file."""
    outcome = Outcome(path, 0, session.iteration, session.dry_run(), engine=session.engine, device=session.device)
    if picture := session.preview():
        with tempfile.NamedTemporaryFile(prefix="ckpt-preview-", suffix=".png", delete=False) as file:
            file.write(picture)
        outcome = replace(outcome, preview=Path(file.name))
    if as_json:
        print_json(asdict(outcome))
    else:
        print_dry_run(outcome)
