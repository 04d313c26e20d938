"""`ckpt prune --run`: deleting the checkpoints of another program's run that no retention rule keeps.

Nothing here can be undone. So a checkpoint goes only if it is shown to be an earlier state of one that was verified.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ckpttool.errors import CkptError, DamageCode, DamageError, InputError, WorkError
from ckpttool.formats.hugging_face import TRAINER_STATE
from ckpttool.formats.leras.file_names import split_stem
from ckpttool.formats.pytorch import PYTORCH
from ckpttool.formats.tensorflow import TENSORFLOW
from ckpttool.jobs.ls import ListedCheckpoint, describe_run
from ckpttool.jobs.prune import first_of_each_span
from ckpttool.jobs.stripping import plan_stripping
from ckpttool.store import (
    AnyPath,
    Run,
    begin_removal,
    best_by_lightning,
    best_by_trainer,
    delete_checkpoint,
    find_runs,
    latest_by_tensorflow,
    link_targets,
    read_contents,
    strip_checkpoint,
)
from ckpttool.text import some_of
from ckpttool.verification.checks import check_checkpoint
from ckpttool.verification.entries import harmful_findings

NONE_IS_HEALTHY = "none is healthy"
_BEING_WRITTEN = "being written"
# An incomplete checkpoint that has not changed for this long was abandoned.
_ABANDONED_SECONDS = 3600
_TEMPORARY_ENDINGS = (".tmp", ".part", ".incomplete")

_Rules = Iterator[tuple[str, list[ListedCheckpoint]]]


@dataclass(frozen=True)
class RunPruning:
    """What `prune_run` did, or would do.

    Attributes:
        folder: The run's folder.
        entries: All of its checkpoints as they were before the pruning, newest first.
        rules: By path, the names of the rules that keep a checkpoint as it is.
        notes: By path, why a checkpoint could not be read or stripped.
        strips: Whether the others lose only their optimizer state.
    """

    folder: Path
    entries: list[ListedCheckpoint]
    rules: dict[Path, list[str]]
    notes: dict[Path, str]
    strips: bool

    @property
    def dropped(self) -> list[ListedCheckpoint]:
        """The checkpoints to delete."""
        return [] if self.strips else self._others

    @property
    def stripped(self) -> list[ListedCheckpoint]:
        """The checkpoints whose optimizer state is to be deleted."""
        return self._others if self.strips else []

    @property
    def freed_bytes(self) -> int:
        """About how much disk space that frees."""
        return sum(each.nbytes for each in self.dropped) + sum(each.optimizer_bytes or 0 for each in self.stripped)

    @property
    def _others(self) -> list[ListedCheckpoint]:
        return [each for each in self.entries if each.path not in self.rules]

    def keep(self, entry: ListedCheckpoint, rule: str, note: str | None = None) -> None:
        if rule not in (rules := self.rules.setdefault(entry.path, [])):
            rules.append(rule)
        if note:
            self.notes[entry.path] = note


def prune_run(
    folder: AnyPath,
    *,
    model: str | None = None,
    keep_last: int = 0,
    keep_every: int | None = None,
    strip_optimizers: bool = False,
    apply: bool = False,
) -> RunPruning:
    """Work out which checkpoints of a run no retention rule keeps, and with `apply` delete them for good.

    The newest healthy checkpoint always stays, and is read in full first. So do one that the run's records name as the
    best, one that a link leads to, one that is being written, and one without a number in its name.

    Args:
        folder: The run's folder, or one above it that holds no other run.
        model: The name of one of several runs, as `list_checkpoints` gives it.
        keep_last: Keep this many of the newest checkpoints.
        keep_every: Keep the first checkpoint in each span of this many steps.
        strip_optimizers: Keep the weights of the others, and delete only their optimizer state.
        apply: Make the changes, from the oldest checkpoint on. Without it, nothing is changed.

    Returns:
        The checkpoints, and the rules that keep each.

    Raises:
        InputError: If there is no rule, or the folder holds no run or several, or is read-only.
        WorkError: If deleting fails. Each checkpoint is then whole, or can no longer be taken for one.
    """
    if keep_last < 0 or (keep_every is not None and keep_every < 1):
        raise InputError(f"{folder}: keep_last must be at least 0, and keep_every at least 1.")
    if not (keep_last or keep_every):
        raise InputError(
            f"{folder}: pruning a run deletes for good, so it needs a rule. Give --keep-last or --keep-every."
        )
    runs, links = find_runs(Path(folder))
    run = _only_run(Path(folder), runs, model)
    entries = describe_run(run, read_contents).checkpoints[::-1]
    _refuse_repeated_steps(run, entries)
    pruning = RunPruning(run.folder, entries, {}, {}, strip_optimizers)
    for rule, kept in _rules(run, entries, links, keep_last, keep_every):
        for entry in kept:
            pruning.keep(entry, rule, entry.fault)
    for entry in pruning.stripped:
        _try_stripping(pruning, entry, apply=False)
    if apply:
        _apply(run, pruning)
    return pruning


# Which run


def _only_run(folder: Path, runs: list[Run], model: str | None) -> Run:
    numbered = [run for run in runs if run.name]
    if not numbered:
        raise InputError(
            f"{folder}: it holds no series of checkpoints, such as checkpoint-500 or step_500.pt. "
            "`ckpt ls` shows what it holds."
        )
    chosen = [run for run in numbered if model is None or model == run.name] or [
        run for run in numbered if run.is_deepfacelab and model == split_stem(run.name or "")[0]
    ]
    if len(chosen) == 1:
        return chosen[0]
    if len(folders := sorted({str(run.folder) for run in chosen})) > 1:
        raise InputError(f"{folder}: it holds several runs. Give the folder of one: {some_of(folders)}.")
    cause = "it holds several runs" if chosen else f"it holds no run {model!r}"
    names = some_of([f'"{name}"' for name in dict.fromkeys(run.name for run in chosen or numbered)], 5)
    raise InputError(f"{folder}: {cause}. Pick one with --model: {names}.")


def _refuse_repeated_steps(run: Run, entries: list[ListedCheckpoint]) -> None:
    """Refuse saves of the same step. The number that tells them apart may be a setting, or a member of an ensemble."""
    places = {}
    for each in entries:
        if its := each.stored.numbering:
            # TensorFlow's number always counts the saves, even if the stored step is never advanced.
            is_counter = its.is_explicit or each.iteration is None or each.format == TENSORFLOW.name
            places[each] = (its.counters if is_counter else (), its.version, each.iteration)
    counts = Counter(places.values())
    if names := [each.path.name for each, place in places.items() if counts[place] > 1]:
        raise InputError(
            f"{run.folder}: it seems to hold several runs, as {some_of(names, 2)} are of the same step. "
            "Move each run into a folder of its own."
        )


# Which checkpoints stay


def _rules(run: Run, entries: list[ListedCheckpoint], links: list[Path], last: int, every: int | None) -> _Rules:
    """Yield the name of each retention rule, and the checkpoints that it keeps. `entries` are the newest first."""
    series = [each for each in entries if each.stored.numbering or each.stored.is_live]
    recent = {each for each in series if time.time() - each.time.timestamp() < _ABANDONED_SECONDS}
    unfinished = {each for each in series if each.error} | _without_trainer_state(series)
    unfinished |= {each for each in recent if any(path.suffix in _TEMPORARY_ENDINGS for path in each.stamps)}
    whole = [each for each in series if each not in unfinished]
    yield from _newest(run, series, whole)
    yield "last", series[:last]
    if every:
        yield "every", first_of_each_span(_positions(whole[::-1]), every)
    best, latest = _recorded_best(run, entries), latest_by_tensorflow(run.folder)
    yield "best", [each for each in entries if each.path.name in best]
    yield "named as latest", [each for each in entries if each.path.name in latest]
    targets = link_targets(run, links)
    yield "linked", [each for each in entries if not each.stored.is_live and each.stored.is_among(targets)]
    yield "not numbered", [each for each in entries if each not in series]
    yield "live model", [each for each in entries if each.stored.is_live]
    yield "has a history", [each for each in entries if each.history_bytes]
    yield _BEING_WRITTEN, [*(unfinished & recent), *(each for each in entries if each.stored.is_locked)]
    yield "unreadable", [each for each in series if each.error and not _is_incomplete(each.error)]


def _newest(run: Run, series: list[ListedCheckpoint], whole: list[ListedCheckpoint]) -> _Rules:
    """Yield the newest healthy checkpoint, all that are newer, and those that hold something that it does not."""
    is_healthy = cache(_is_healthy)
    newest = next(filter(is_healthy, whole), None)
    if newest is None:
        yield NONE_IS_HEALTHY, series  # each may help a repair
        return
    yield "newest healthy", [newest]
    yield "newer than the healthy one", series[: series.index(newest)]

    def down_to_healthy(candidates: list[ListedCheckpoint]) -> list[ListedCheckpoint]:
        end = next((number for number, each in enumerate(candidates) if is_healthy(each)), len(candidates))
        return [] if newest in candidates[: end + 1] else candidates[: end + 1]

    yield "newest with an optimizer", down_to_healthy([each for each in whole if each.optimizer_bytes])
    # Two models, or two trainings of one, may share a series of names. Neither makes the other's last save obsolete.
    models = defaultdict(list)
    for each in whole:
        models[each.parameters, each.stored.numbering.version if each.stored.numbering else 0].append(each)
    for candidates in models.values():
        yield "newest of its model", down_to_healthy(candidates)
    # Names and stored steps may disagree, as when the count starts again with each epoch or after pretraining.
    if run.is_deepfacelab:
        yield "furthest trained", down_to_healthy(sorted(whole, key=lambda each: -(each.iteration or 0)))
    else:
        by_path = {each.path: each for each in whole}
        by_name = [by_path[each.path] for each in reversed(run.checkpoints) if each.path in by_path]
        yield "highest number", down_to_healthy(by_name)


def _is_healthy(entry: ListedCheckpoint) -> bool:
    try:
        return not any(harmful_findings(check_checkpoint(location)) for location in entry.stored.locations)
    except InputError:
        return False


def _without_trainer_state(series: list[ListedCheckpoint]) -> set[ListedCheckpoint]:
    """Return the folders of a Trainer's run that lack the file which it writes last."""
    lacking = {each for each in series if each.path / TRAINER_STATE not in each.stamps}
    return lacking if len(lacking) < len(series) else set()


def _is_incomplete(error: InputError) -> bool:
    """Return whether an error shows that data is missing. After any other, a checkpoint may be fine for its owner."""
    if not isinstance(error, DamageError):
        return False
    return error.code in (DamageCode.TRUNCATED, DamageCode.ZERO_FILLED) or not os.path.lexists(error.path)


def _positions(series: list[ListedCheckpoint]) -> list[tuple[int | None, ListedCheckpoint]]:
    """Pair each checkpoint with its step or, in a run that knows only epochs, with its epoch."""
    if any(each.iteration is not None for each in series):
        return [(each.iteration, each) for each in series]
    return [(its.counters[0], each) for each in series if (its := each.stored.numbering)]


def _recorded_best(run: Run, entries: list[ListedCheckpoint]) -> set[str]:
    """Return the names that the latest records give as the best. Earlier records name those that were beaten since."""
    names, versions = best_by_trainer(run.folder), set()
    for entry in entries:
        numbering = entry.stored.numbering
        if numbering is None or numbering.version not in versions:
            found = best_by_trainer(entry.path)
            for location in entry.stored.locations if entry.format == PYTORCH.name else ():
                with suppress(InputError):
                    found |= best_by_lightning(location.read().checkpoint)
            names |= found
            if found and numbering:
                versions.add(numbering.version)
    return names


# Changing the disk


def _try_stripping(pruning: RunPruning, entry: ListedCheckpoint, *, apply: bool) -> None:
    """Strip a checkpoint, or only check that this can be done. If it cannot, keep it and note why."""
    if entry.optimizer_bytes == 0:
        pruning.keep(entry, "no optimizer state")
        return
    try:
        files, rewrites = plan_stripping(entry)
        if apply:
            strip_checkpoint(entry.stored, files, rewrites)
    except CkptError as error:
        if apply and isinstance(error.__cause__, OSError):  # the disk is at fault, and not this checkpoint
            raise WorkError(str(error)) from error
        pruning.keep(entry, "cannot be stripped", error.cause if isinstance(error, InputError) else str(error))


def _apply(run: Run, pruning: RunPruning) -> None:
    """Delete or strip the checkpoints, oldest first. Verifying may have taken minutes, in which a trainer went on."""
    begin_removal(run)
    verified = [each for each in pruning.entries if "newest healthy" in pruning.rules.get(each.path, ())]
    if any(each.stored.stamps() != each.stamps for each in verified):
        raise InputError(f"{verified[0].path}: it changed while it was verified. Nothing was deleted. Try again.")
    for entry in reversed(pruning.dropped + pruning.stripped):
        if entry.stored.stamps() != entry.stamps:
            pruning.keep(entry, _BEING_WRITTEN)
        elif pruning.strips:
            _try_stripping(pruning, entry, apply=True)
        else:
            delete_checkpoint(run, entry.stored)
