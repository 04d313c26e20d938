"""The `ckpt prune` command."""

from pathlib import Path
from typing import Any

import click
from rich.text import Text

from ckpttool.cli.command import PATH, Command, json_option, model_option, whole_number
from ckpttool.cli.terminal import out, print_json, say, spinner
from ckpttool.cli.views.history import count_and_size, entry_document, entry_table
from ckpttool.cli.views.runs import print_run_pruning, run_pruning_document
from ckpttool.jobs.prune import prune
from ckpttool.jobs.prune_run import prune_run


@click.command("prune", cls=Command)
@click.argument("path", type=PATH)
@model_option
@click.option("--run", is_flag=True, help="Prune the checkpoints that another program wrote in the folder PATH.")
@click.option("--keep-last", type=whole_number(0), default=0, metavar="N", help="Keep the N newest entries.")
@click.option("--keep-every", type=whole_number(1), metavar="ITERS", help="Keep one entry for each ITERS iterations.")
@click.option(
    "--keep-best",
    type=whole_number(0),
    default=0,
    metavar="N",
    help="Keep the N entries with the lowest loss, for each combination of options and data.",
)
@click.option(
    "--strip-optimizers",
    is_flag=True,
    help="With --run: keep the weights of the others, and delete the optimizer state.",
)
@click.option("--apply", is_flag=True, help="Delete the entries. Without this, only the plan is shown.")
@json_option
def command(
    path: Path, run: bool, keep_best: int, strip_optimizers: bool, apply: bool, as_json: bool, **choices: Any
) -> None:
    """Delete the entries of a model's history that no --keep rule selects.

    Labelled entries and the newest healthy one always stay. So do DeepFaceLab's autobackups.

    With --run, delete old checkpoints of one run instead, as `ckpt ls` lists them. That includes autobackups, needs
    --keep-last or --keep-every, and cannot be undone. The newest healthy one and the run's best always stay.

    \b
    Examples:
      ckpt prune workspace/model --keep-last 3 --keep-every 100000 --apply
      ckpt prune outputs --run --keep-last 2
      ckpt prune outputs --run --keep-last 1 --strip-optimizers --apply
    """
    if run and keep_best:
        raise click.UsageError("--keep-best is not used with --run, which always keeps the best that the run records.")
    if strip_optimizers and not run:
        raise click.UsageError("--strip-optimizers is only used with --run.")
    if run:
        _prune_run(path, apply, as_json, strip_optimizers=strip_optimizers, **choices)
    else:
        _prune_history(path, apply, as_json, keep_best=keep_best, **choices)


def _prune_run(path: Path, apply: bool, as_json: bool, **choices: Any) -> None:
    with spinner("Verifying the newest checkpoint" + ", then pruning" * apply):
        pruning = prune_run(path, apply=apply, **choices)
    if as_json:
        print_json(run_pruning_document(pruning, apply))
    else:
        print_run_pruning(pruning, apply)


def _prune_history(path: Path, apply: bool, as_json: bool, **choices: Any) -> None:
    with spinner("Verifying the newest entries"):
        pruning = prune(path, apply=apply, **choices)
    if as_json:
        entries = [entry_document(each) | {"rules": pruning.rules.get(each.id, [])} for each in pruning.entries]
        print_json({"applied": apply, "entries": entries})
        return
    if pruning.entries:
        actions = {entry.id: Text("drop", "red") for entry in pruning.dropped}
        actions |= {entry_id: Text(f"keep: {', '.join(rules)}", "green") for entry_id, rules in pruning.rules.items()}
        out.print(entry_table(pruning.entries, actions))
    if not pruning.entries:
        say("Nothing to drop: ckpt keeps no history here. For the checkpoints that another program wrote, add --run.")
    elif not pruning.dropped:
        say("Nothing to drop.")
    elif apply:
        say(f"Dropped {count_and_size(pruning.dropped)}.")
    else:
        say(f"This would drop {count_and_size(pruning.dropped)}. Add --apply to do it.")
