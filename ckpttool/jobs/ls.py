"""`ckpt ls`: describing every checkpoint under a folder, grouped by run and ordered by step."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from ckpttool.errors import DamageError, InputError
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import (
    AUTOBACKUP,
    AnyPath,
    Contents,
    Location,
    QuickReader,
    Run,
    RunCheckpoint,
    TrainingProgress,
    find_runs,
    list_entries,
)
from ckpttool.verification.checks import findings_of


@dataclass(frozen=True, eq=False)
class ListedCheckpoint:
    """One checkpoint under a folder.

    Attributes:
        path: Its file, its folder, or its TensorFlow prefix.
        format: The name of the format of its weights, or None if that is not recognised.
        iteration: The step that it stores or, failing that, that its name gives. None if neither does.
        parameters: The number of values in its networks, or None if it cannot be read.
        nbytes: The size of its files.
        optimizer_bytes: How much of that is optimizer state, or None if it cannot be read.
        time: When its newest file was written, in UTC.
        loss: The mean loss over its last iterations, if it records any.
        history_bytes: The size of the history that ckpt keeps for it, whose entries `history` lists.
        error: The first error in it, if any was found.
        ok: False if there is an error, True if it was read in full without one, and otherwise None.
    """

    path: Path
    format: str | None
    iteration: int | None
    parameters: int | None
    nbytes: int
    optimizer_bytes: int | None
    time: datetime
    loss: float | None
    history_bytes: int
    error: InputError | None
    ok: bool | None
    stored: RunCheckpoint = field(repr=False)
    stamps: dict[Path, tuple[int, int]] = field(repr=False)
    """The size and time of each of its files, from before it was read."""

    @property
    def fault(self) -> str | None:
        """The cause of its `error`, with the file's name if that is not the checkpoint's own."""
        if not isinstance(self.error, DamageError):
            return self.error.cause if self.error else None
        path = Path(self.error.path)
        return self.error.cause if path == self.path else f"{path.name}: {self.error.cause}"


@dataclass(frozen=True)
class ListedRun:
    """The checkpoints of one run.

    Attributes:
        folder: Where they are.
        name: The pattern of their names, such as "checkpoint-*", or a DeepFaceLab model's `NAME_FAMILY`. None for
            checkpoints that belong to no series.
        checkpoints: From the earliest step to the latest.
    """

    folder: Path
    name: str | None
    checkpoints: list[ListedCheckpoint]


@dataclass(frozen=True)
class Listing:
    """What `list_checkpoints` found.

    Attributes:
        runs: The runs, in the order of their folders' names.
    """

    runs: list[ListedRun]

    @property
    def checkpoints(self) -> list[ListedCheckpoint]:
        """The checkpoints of all the runs."""
        return [each for run in self.runs for each in run.checkpoints]


def list_checkpoints(folder: AnyPath = ".", *, verify: bool = False, on_progress: OnProgress | None = None) -> Listing:
    """Find every checkpoint under a folder, in any format, and describe each from its structure.

    Args:
        folder: Where to search. Hidden folders and links to folders are not entered.
        verify: Also read each checkpoint in full, as `verify` does.
        on_progress: Called with the bytes verified and the total.

    Returns:
        The checkpoints by run. Damage to one is its `error`, and is not raised.

    Raises:
        InputError: If `folder` is not a folder that can be listed.
    """
    found, _links = find_runs(Path(folder))
    listing = Listing([listed for run in found if (listed := describe_run(run, QuickReader())).checkpoints])
    if not verify:
        return listing
    progress = ProgressCounter(on_progress, sum(each.nbytes for each in listing.checkpoints))
    return Listing(
        [replace(run, checkpoints=[_verified(each, progress) for each in run.checkpoints]) for run in listing.runs]
    )


def describe_run(run: Run, read: Callable[[Location], Contents]) -> ListedRun:
    """Read the structure of a run's checkpoints, and order them by step."""
    listed = [each for stored in run.checkpoints if (each := _described(stored, read))]
    if run.is_deepfacelab:  # its backups are in the order of their making, and its iteration may start again
        return ListedRun(run.folder, run.name, listed)
    numbered = list(_with_steps_from_names([each for each in listed if each.stored.numbering]))
    listed = numbered + [each for each in listed if not each.stored.numbering]
    return ListedRun(run.folder, run.name, _by_step(listed))


def _described(stored: RunCheckpoint, read: Callable[[Location], Contents]) -> ListedCheckpoint | None:
    """Describe a checkpoint. Return None for one that has just been deleted, and for a file without tensors."""
    stamps = stored.stamps()
    contents = sorted(map(read, stored.locations), key=lambda each: -each.parameters)
    error = stored.error or next((each.error for each in contents if each.error), None)
    if not stamps or not (error or any(each.has_tensors for each in contents)):
        return None
    progress = next((each.progress for each in contents if each.progress.iteration is not None), TrainingProgress())
    newest = max(0, *(modified for _, modified in stamps.values()))  # Windows converts no time before 1970
    return ListedCheckpoint(
        path=stored.path,
        format=contents[0].format if contents else None,
        iteration=progress.iteration,
        parameters=None if error else sum(each.parameters for each in contents),
        nbytes=sum(size if stored.is_folder else _linked_size(path, size) for path, (size, _) in stamps.items()),
        optimizer_bytes=None if error else sum(each.optimizer_bytes for each in contents),
        time=datetime.fromtimestamp(newest / 1e9, UTC),
        loss=progress.loss,
        history_bytes=sum(map(_history_bytes, stored.locations)),
        error=error,
        ok=False if error else None,
        stored=stored,
        stamps=stamps,
    )


def _linked_size(path: Path, own_size: int) -> int:
    """Return a file's size or, for a link such as those in Hugging Face's cache, that of its target."""
    with suppress(OSError):
        if path.is_symlink():
            return path.stat().st_size
    return own_size


def _history_bytes(location: Location) -> int:
    with suppress(InputError, OSError):
        if location.prefix.history.is_dir():
            return sum(entry.nbytes for entry in list_entries(location) if entry.reason != AUTOBACKUP)
    return 0


def _with_steps_from_names(series: list[ListedCheckpoint]) -> Iterator[ListedCheckpoint]:
    """Fill in missing iterations from the names, unless the series shows that its names count something else."""
    steps = [each.stored.numbering.step if each.stored.numbering else None for each in series]
    # Early versions of Lightning put the index of the last step in the name, which is one less than their count.
    are_steps = all(
        each.iteration is None or (step is not None and abs(each.iteration - step) <= 1)
        for each, step in zip(series, steps, strict=True)
    )
    for each, step in zip(series, steps, strict=True):
        yield replace(each, iteration=step) if are_steps and each.iteration is None else each


def _by_step(listed: list[ListedCheckpoint]) -> list[ListedCheckpoint]:
    """Sort checkpoints by iteration. One that has none stays behind the one that it follows by its name."""
    steps, step = {}, -1
    for each in listed:
        step = steps[each] = step if each.iteration is None else each.iteration
    return sorted(listed, key=steps.__getitem__)


def _verified(listed: ListedCheckpoint, progress: ProgressCounter) -> ListedCheckpoint:
    error = listed.error
    try:
        findings = (finding for location in listed.stored.locations for finding in findings_of(location))
        error = error or next((finding.damage for finding in findings if finding.is_error), None)
    except InputError as failure:
        error = failure
    progress.add(listed.nbytes)
    return replace(listed, error=error, ok=error is None)
