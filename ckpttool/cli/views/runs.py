"""The checkpoints of whole runs, as `ckpt ls` and `ckpt prune --run` show them on the screen and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from ckpttool.cli.terminal import out, print_table, say
from ckpttool.jobs.ls import ListedCheckpoint, Listing
from ckpttool.jobs.prune_run import NONE_IS_HEALTHY, RunPruning
from ckpttool.text import quantity


def print_listing(listing: Listing) -> None:
    """Print a table for each run, and the totals."""
    for run in listing.runs:
        say(f"{run.folder}: {run.name}" if run.name else str(run.folder), "bold cyan")
        rows = [
            [
                _name(each, run.folder),
                each.format or "",
                _number(each.iteration),
                _number(each.parameters),
                decimal(each.nbytes),
                decimal(each.optimizer_bytes) if each.optimizer_bytes else "",
                _time(each),
                each.fault or ("ok" if each.ok else ""),
            ]
            for each in run.checkpoints
        ]
        state = "State" if any(each.ok is not None for each in run.checkpoints) else ""
        print_table(
            ["Name", "Format", "Step", "Parameters", "Size", "Optimizer", "Time", state], rows, ends_in_text=True
        )
        if len(listing.runs) > 1 and len(run.checkpoints) > 1:
            say(f"{_totals(run.checkpoints)}.", "dim")
        out.print()
    say(f"In all: {_totals(listing.checkpoints)}.")
    if history := sum(each.history_bytes for each in listing.checkpoints):
        say(f"ckpt's own history of them takes {decimal(history)}. `ckpt log` lists a model's.")


def listing_document(listing: Listing) -> dict[str, Any]:
    checkpoints: list[dict[str, Any]] = [
        _document(each) | {"run": {"folder": run.folder, "name": run.name}}
        for run in listing.runs
        for each in run.checkpoints
    ]
    totals = {key: sum(each[key] or 0 for each in checkpoints) for key in ("bytes", "optimizer_bytes", "history_bytes")}
    return {"checkpoints": checkpoints, **totals}


def print_run_pruning(pruning: RunPruning, applied: bool) -> None:
    """Print what happens to each checkpoint, and how much space that frees."""
    rows = []
    for each in pruning.entries:
        rules = ", ".join(pruning.rules.get(each.path, []))
        action = f"keep: {rules}" if rules else _action(pruning, each)
        note = f" ({pruning.notes[each.path]})" if each.path in pruning.notes else ""
        rows.append(
            [_name(each, pruning.folder), _number(each.iteration), decimal(each.nbytes), _time(each), action + note]
        )
    say(str(pruning.folder), "bold cyan")
    print_table(["Name", "Step", "Size", "Time", "Action"], rows, ends_in_text=True)
    others = pruning.dropped + pruning.stripped
    what = f"{'the optimizer state of ' * pruning.strips}{quantity(len(others), 'checkpoint')}"
    if any(NONE_IS_HEALTHY in rules for rules in pruning.rules.values()):
        say("No checkpoint of this run is healthy, so all are kept. `ckpt ls --verify` shows what is wrong.")
    elif not others:
        say("Nothing to delete.")
    elif applied:
        say(f"Deleted {what}, {decimal(pruning.freed_bytes)}.")
    else:
        say(f"This would delete {what} for good, {decimal(pruning.freed_bytes)}. Add --apply to do it.")


def run_pruning_document(pruning: RunPruning, applied: bool) -> dict[str, Any]:
    """Return the JSON of `prune`, with the keys of `ls` added to each entry."""
    entries = [
        {"id": _name(each, pruning.folder), "label": None, "reason": "run", **_document(each)}
        | {"rules": pruning.rules.get(each.path, []), "action": _action(pruning, each)}
        | {"note": pruning.notes.get(each.path)}
        for each in pruning.entries
    ]
    return {"applied": applied, "entries": entries}


def _document(checkpoint: ListedCheckpoint) -> dict[str, Any]:
    return {
        "path": checkpoint.path,
        "format": checkpoint.format,
        "iteration": checkpoint.iteration,
        "parameters": checkpoint.parameters,
        "bytes": checkpoint.nbytes,
        "optimizer_bytes": checkpoint.optimizer_bytes,
        "history_bytes": checkpoint.history_bytes,
        "time": checkpoint.time.isoformat(timespec="seconds"),
        "loss": checkpoint.loss,
        "ok": checkpoint.ok,
        "error": checkpoint.fault,
    }


def _action(pruning: RunPruning, checkpoint: ListedCheckpoint) -> str:
    return "keep" if checkpoint.path in pruning.rules else "strip" if pruning.strips else "delete"


def _totals(checkpoints: Sequence[ListedCheckpoint]) -> str:
    words = f"{quantity(len(checkpoints), 'checkpoint')}, {decimal(sum(each.nbytes for each in checkpoints))}"
    if optimizers := sum(each.optimizer_bytes or 0 for each in checkpoints):
        words += f", of which {decimal(optimizers)} is optimizer state"
    if damaged := sum(each.ok is False for each in checkpoints):
        words += f"; {damaged:,} with an error"
    return words


def _name(checkpoint: ListedCheckpoint, folder: Path) -> str:
    if checkpoint.stored.is_live:
        return checkpoint.stored.locations[0].full_name
    return str(checkpoint.path.relative_to(folder))


def _number(value: int | None) -> str:
    return "" if value is None else f"{value:,}"


def _time(checkpoint: ListedCheckpoint) -> str:
    return f"{checkpoint.time.astimezone():%Y-%m-%d %H:%M}"
