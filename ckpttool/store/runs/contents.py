"""Summing up what a checkpoint holds, quickly enough for a listing of hundreds."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckpttool import limits
from ckpttool.errors import InputError
from ckpttool.formats.format import Files, Outline
from ckpttool.formats.hugging_face import MODEL_FILES, OPTIMIZER
from ckpttool.formats.registry import format_by_ending
from ckpttool.formats.source import Source, holding_files
from ckpttool.store.locations.file_set import FileSet
from ckpttool.store.locations.location import Location
from ckpttool.store.transaction.entry_folders import TrainingProgress


@dataclass(frozen=True)
class Contents:
    """What the structure of one location shows. With an `error`, the counts are of what could be read."""

    format: str
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    parameters: int = 0
    optimizer_bytes: int = 0
    has_tensors: bool = False
    error: InputError | None = None


@holding_files()
def read_contents(location: Location) -> Contents:
    """Read a checkpoint's structure. Damage is returned, and not raised."""
    try:
        result = location.read()
    except InputError as error:
        return Contents(location.format.name, error=error)
    checkpoint = result.checkpoint
    return Contents(
        location.format.name,
        TrainingProgress.of(checkpoint),
        checkpoint.parameters,
        sum(part.nbytes for part in checkpoint.parts.values() if part.role == "optimizer"),
        bool(checkpoint.omitted) or any(part.tensors for part in checkpoint.parts.values()),
        next(iter(result.damage.values()), None),
    )


class QuickReader:
    """Like `read_contents`, for the saves of one run. Of those with the same outline, it reads only the first."""

    def __init__(self) -> None:
        self._first: dict[Hashable, tuple[Outline, Contents]] = {}

    @holding_files()
    def __call__(self, location: Location) -> Contents:
        with suppress(InputError):
            if outline := _outline_of(location):
                key = (outline.layout, *((name, len(values)) for name, values in outline.counters.items()))
                if key not in self._first:
                    self._first[key] = outline, read_contents(location)
                    return self._first[key][1]
                if contents := _like(*self._first[key], location, outline):
                    return contents
        return read_contents(location)


def _like(first_outline: Outline, first: Contents, location: Location, outline: Outline) -> Contents | None:
    """Return the first save's contents with the progress of `location`, or None if that needs a full reading."""
    if first.error:
        return None
    if location.state_path != location.path:  # a Trainer's
        return replace(first, progress=TrainingProgress.of(location.read_state()))
    if first.progress == TrainingProgress():
        return first
    # Where the first one's iteration stands, so does this one's.
    pairs = (
        pair
        for key in outline.counters
        for pair in zip(first_outline.counters[key], outline.counters[key], strict=True)
    )
    iterations = {value for first_value, value in pairs if first_value == first.progress.iteration}
    if len(iterations) != 1 or min(iterations) < 0 or first.progress.loss is not None:
        return None
    return replace(first, progress=TrainingProgress(*iterations))


def _outline_of(location: Location) -> Outline | None:
    """Return the outline of one format's files or, for shards and a Trainer's folder, of all the files with tensors."""
    if isinstance(location, FileSet):
        return location.format.outline(Files(location.path, {}))
    if location.has_file_per_part:
        return None
    layouts: list[Hashable] = []
    for path in location.files().values():
        if path.name != OPTIMIZER and MODEL_FILES.fullmatch(path.name):
            continue
        if (format := format_by_ending(path)) is None:  # an index
            layouts.append(hash((source := Source.at(path)).read(0, min(source.size, limits.HEADER_BYTES))))
        elif outline := format.outline(Files(path, {})):
            layouts.append(outline.layout)
        else:
            return None
    return Outline(tuple(layouts))
