"""`ckpt prune`: deleting the entries of a history that no retention rule keeps."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TypeVar

from ckpttool.errors import InputError
from ckpttool.segments import TrainingRecord
from ckpttool.store import AUTOBACKUP, UNKNOWN, AnyPath, Entry, drop_entries, find_checkpoint, list_entries, write_lock
from ckpttool.verification.collapse import conditions_digest, find_collapse
from ckpttool.verification.entries import is_healthy

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Pruning:
    """What `prune` did, or would do.

    Attributes:
        entries: All of ckpt's own entries from before the pruning, newest first. Autobackups are not among them.
        rules: By id, the names of the rules that keep an entry.
    """

    entries: list[Entry]
    rules: dict[str, list[str]]

    @property
    def dropped(self) -> list[Entry]:
        """The entries that no rule keeps."""
        return [entry for entry in self.entries if entry.id not in self.rules]


def prune(
    path: AnyPath,
    *,
    model: str | None = None,
    keep_last: int = 0,
    keep_every: int | None = None,
    keep_best: int = 0,
    apply: bool = False,
) -> Pruning:
    """Work out which entries of a model's history no retention rule keeps, and with `apply` delete them.

    Labelled entries and the newest healthy one always stay. DeepFaceLab's autobackups are never touched.

    Args:
        path: The model.
        model: The name of one of several models in a folder.
        keep_last: Keep this many of the newest entries.
        keep_every: Keep the first entry in each span of this many iterations.
        keep_best: Keep this many entries with the lowest loss, for each setting of options and data.
        apply: Delete the other entries, all or none. Without it, nothing is changed.

    Returns:
        The entries, and the rules that keep each.

    Raises:
        InputError: If the path leads to no single model, a count is out of range, or another command is writing.
        WorkError: If deleting fails.
    """
    if min(keep_last, keep_best) < 0 or (keep_every is not None and keep_every < 1):
        raise InputError(f"{path}: keep_last and keep_best must be at least 0, and keep_every at least 1.")
    location = find_checkpoint(path, model, purpose="history")
    with write_lock(location) if apply else nullcontext():
        pruning = Pruning([entry for entry in list_entries(location) if entry.reason != AUTOBACKUP], {})
        for rule, entries in _rules(pruning.entries, keep_last, keep_every, keep_best):
            for entry in entries:
                pruning.rules.setdefault(entry.id, []).append(rule)
        if apply and pruning.dropped:
            drop_entries(location, [entry.id for entry in pruning.dropped])
    return pruning


def _rules(entries: list[Entry], last: int, every: int | None, best: int) -> Iterator[tuple[str, list[Entry]]]:
    """Yield the name of each retention rule, and the entries that it keeps."""
    yield "labelled", [entry for entry in entries if entry.label is not None]
    yield "unreadable record", [entry for entry in entries if entry.reason == UNKNOWN]  # it may have had a label
    healthy = next(filter(is_healthy, entries), None)
    yield ("newest healthy", [healthy]) if healthy else ("none is healthy", entries)  # each may help a repair
    yield "last", entries[:last]
    yield "best", _best_of_each_setting(entries, best) if best else []
    if every:
        oldest_first = sorted(entries, key=lambda entry: (entry.iteration or 0, entry.time))
        yield "every", first_of_each_span([(entry.iteration, entry) for entry in oldest_first], every)


def _best_of_each_setting(entries: list[Entry], count: int) -> list[Entry]:
    """Return the entries with the lowest losses for each setting of options and data. Only those can be compared."""
    groups: dict[str | None, list[Entry]] = defaultdict(list)
    for entry in sorted((entry for entry in entries if entry.loss is not None), key=lambda entry: entry.loss or 0):
        try:
            state = entry.location.read().checkpoint
        except InputError:
            groups[None].append(entry)
            continue
        if not find_collapse(state):
            segment = TrainingRecord.of(state).latest(state.iteration)
            groups[segment.conditions if segment else conditions_digest(state.options)].append(entry)
    return [entry for group in groups.values() for entry in group[:count]]


def first_of_each_span(by_iteration: list[tuple[int | None, _Item]], span: int) -> list[_Item]:
    """Return the first item of each span of iterations, not the last, so that later pruning keeps the same items."""
    firsts: dict[int, _Item] = {}
    for iteration, item in by_iteration:
        if iteration is not None:
            firsts.setdefault(iteration // span, item)
    return list(firsts.values())
