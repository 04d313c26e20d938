"""The `ckpt eval` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ckpttool.cli.command import (
    PATH,
    Command,
    device_option,
    engine_option,
    expand_paths,
    family_option,
    json_option,
    models_option,
    whole_number,
)
from ckpttool.cli.terminal import print_json, print_table, progress_bar, say
from ckpttool.jobs.eval import Evaluation, evaluate
from ckpttool.text import quantity


@click.command("eval", cls=Command)
@click.argument("paths", type=PATH, nargs=-1, required=True, metavar="PATH...")
@click.option("--src", type=PATH, metavar="FACES", help="Held-out src faces: a folder of JPGs, or a pack.")
@click.option("--dst", type=PATH, metavar="FACES", help="Held-out dst faces.")
@click.option("--data", type=PATH, metavar="FILE.npz", help="Score on these arrays instead of faces.")
@click.option("--history", is_flag=True, help="Also score every entry of each model's history.")
@click.option("--samples", type=whole_number(1), metavar="N", help="Use only N samples, or N faces of each side.")
@click.option("--worst", type=whole_number(0), default=0, metavar="N", help="Name the N samples that score worst.")
@models_option
@family_option
@engine_option
@device_option
@json_option
def command(paths: tuple[Path, ...], as_json: bool, **choices: Any) -> None:
    """Score models on the same held-out samples, and say which is best.

    Changes nothing. Lower is better: a face-swapping model's score is the DSSIM of its reconstructions inside the
    mask, and any other model's is the sum of its losses.

    \b
    Examples:
      ckpt eval model --history --src held_out/src --dst held_out/dst
      ckpt eval model --src data_src/aligned --dst data_dst/aligned --worst 20
      ckpt eval first second --family digits:Digits --data test.npz
    """
    with progress_bar("Scoring", in_bytes=False) as on_progress:
        done = evaluate(expand_paths(paths), on_progress=on_progress, **choices)
    if as_json:
        print_json(asdict(done))
    else:
        _print_evaluation(done)


def _print_evaluation(done: Evaluation) -> None:
    """Print a table of the scores, and the worst samples of the best model."""
    # A loss that is the whole score would only repeat it.
    details = [(each.losses if len(each.losses) > 1 else {}) | each.metrics for each in done.results]
    names = list(dict.fromkeys(name for each in details for name in each))
    rows = [
        [each.path, f"{each.iteration or 0:,}", f"{each.score:#.4g}"]
        + [f"{values[name]:#.4g}" if name in values else "" for name in names]
        for each, values in zip(done.results, details, strict=True)
    ]
    print_table(["Model", "Iteration", "Score", *names], rows)
    say("")
    say(f"The score is {done.measure}, over {quantity(done.samples, 'sample')}. Lower is better.", "dim")
    best = next((each for each in done.results if each.path == done.best), done.results[0])
    if done.best and len(done.results) > 1:
        say(f"Best: {best.path}, at iteration {best.iteration or 0:,}.", "bold green")
    if best.worst:
        print_table(
            [f"Worst samples of {best.path}", "Score"], [[each.file, f"{each.score:#.4g}"] for each in best.worst]
        )
