"""The `ckpt edit` command."""

from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import (
    DESTINATION,
    PATH,
    Command,
    family_option,
    force_option,
    json_option,
    model_option,
    seed_option,
    set_option,
)
from ckpttool.cli.terminal import print_json, progress_bar
from ckpttool.cli.views.editing import edit_document, print_edit
from ckpttool.jobs.edit import edit


def _parse_donors(_context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Path]:
    donors: dict[str, Path] = {}
    for pair in pairs:
        part, _, other = pair.partition("=")
        if not (part and other):
            raise click.BadParameter(f"{pair!r} is not PART=OTHER_MODEL, as in encoder=pretrained/model.")
        if part in donors:
            raise click.BadParameter(f"{part} is taken twice.")
        # Shells do not expand a ~ after an equals sign.
        donors[part] = Path(other).expanduser() if other.startswith("~/") else Path(other)
    return donors


@click.command("edit", cls=Command)
@click.argument("path", type=PATH)
@model_option
@family_option
@set_option
@click.option("--optimizer", metavar="NAME", help="Change the optimizer. Its state starts afresh.")
@click.option(
    "--reinit", multiple=True, metavar="PART", help="Reinitialise this part and its optimizer state. Repeatable."
)
@click.option(
    "--take",
    multiple=True,
    metavar="PART=OTHER",
    callback=_parse_donors,
    help="Take a part from another model. Repeatable.",
)
@click.option("--swap-decoders", is_flag=True, help="Exchange decoder_src and decoder_dst.")
@click.option("--use-ema", is_flag=True, help="Replace the weights with their moving averages.")
@click.option("--iteration", type=int, metavar="N", help="Set the iteration, to 1 or more.")
@seed_option
@click.option("--strip-previews", is_flag=True, help="Remove the preview batch, which holds training pictures.")
@click.option("--rename", metavar="NAME", help="Rename the model. It keeps its history.")
@click.option("--output", type=DESTINATION, help="Save here, and leave PATH unchanged.")
@force_option
@json_option
def command(path: Path, as_json: bool, **choices: Any) -> None:
    """Change a model without training it.

    All the edits are saved together, and `ckpt restore` undoes them. Optimizer state moves with its weights.
    OTHER is a model, a history entry as PATH@REF, or one weight file.

    \b
    Examples:
      ckpt edit workspace/model --set batch_size=8 --set random_warp=false
      ckpt edit pretrained --output anna --rename anna --set pretrain=false
      ckpt edit workspace/model --take inter_B=workspace/model@last-good
    """
    with progress_bar("Writing") as on_progress:
        done = edit(path, on_progress=on_progress, **choices)
    if as_json:
        print_json(edit_document(done))
    else:
        print_edit(done)
