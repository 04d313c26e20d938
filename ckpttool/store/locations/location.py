"""The `Location` interface, and how to read one consistently while a trainer is saving to it.

A reader takes no lock, so it can never delay a save. It looks at the files before and after reading their structure,
and starts over if they changed. Inside `holding_files`, the tensors then stay readable even if the files are replaced.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

from ckpttool import limits
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode, DamageError, InputError
from ckpttool.formats.format import Format
from ckpttool.formats.leras.summary import Summary
from ckpttool.formats.source import Content, Source, file_system, holding_tentatively
from ckpttool.store.locations.save_info import SaveInfo
from ckpttool.store.transaction.prefix import PREVIEW, SIDECAR, Prefix

STATE = "<state>"
"""Stands where a part's name would, for the rest of a checkpoint: its options, iteration and losses."""

Stamps: TypeAlias = dict[str, tuple[int, int]]
"""The size and modification time of each of a checkpoint's files, by suffix."""

T = TypeVar("T")

_READ_TIMEOUT_SECONDS = 120
_ATTEMPTS = 4
_MODEL_ENDINGS = (".npy", ".dat", "_summary.txt", ".tmp", ".safetensors", ".json")


@dataclass(frozen=True)
class ReadResult:
    """What could be read of a checkpoint, and the errors of what could not, by part name or `STATE`."""

    checkpoint: Checkpoint
    damage: dict[str, DamageError] = field(default_factory=dict)

    def whole(self) -> Checkpoint:
        """Return the checkpoint, or raise the first error if any of it could not be read."""
        for error in self.damage.values():
            raise error
        return self.checkpoint


@dataclass(frozen=True)
class Location(ABC):
    """The place on disk where one checkpoint is, or is to be written. It holds no file open and caches nothing.

    A subclass implements the four abstract members. The defaults of the others suit a checkpoint that holds all its
    state in its tensor files, and that only ckpt saves to. `ModelFolder` overrides most of them.
    """

    prefix: Prefix
    format: Format = field(kw_only=True)

    has_file_per_part: ClassVar[bool] = False
    """Whether each part, and the state, is a file of its own that is named after the model and can be lost alone."""
    has_optimizer_aside: ClassVar[bool] = False
    """Whether any optimizer is in a file of its own, without which other programs load the weights."""

    @property
    @abstractmethod
    def path(self) -> Path:
        """The path by which a user would name this checkpoint."""

    @abstractmethod
    def files(self) -> dict[str, Path]:
        """Return the files that exist now, by suffix. A committed save counts even if it is not yet in place."""

    @abstractmethod
    def _read(self) -> ReadResult:
        """Read the structure once, without regard to a save in progress."""

    @abstractmethod
    def contents(self, checkpoint: Checkpoint) -> dict[str, Content]:
        """Return the files that would hold `checkpoint` here, by suffix, in the order in which to put them in place."""

    # Names and paths

    @property
    def full_name(self) -> str:
        """The value of `--model` that tells this checkpoint from all others in its folder."""
        return self.path.name

    @property
    def short_name(self) -> str | None:
        """A shorter value of `--model`, which may match others too."""
        return self.prefix.stem.removesuffix(".safetensors")

    @property
    def needs_model_flag(self) -> bool:
        """Whether `path` also leads to other checkpoints, so that a command must add `--model`."""
        return False

    @property
    def is_in_zip(self) -> bool:
        return file_system(self.prefix.folder).is_archive

    @property
    def is_in_history(self) -> bool:
        """Whether this is the copy inside an entry of a history."""
        return self.prefix.folder.parent.match(f"*{SIDECAR}/history")

    @property
    def state_path(self) -> Path:
        """The file that holds, or would hold, the options, iteration and losses."""
        return self.path

    @property
    def preview_path(self) -> Path:
        """The file that holds, or would hold, the picture from the last training save."""
        return self.prefix.path(PREVIEW)

    def part_path(self, name: str) -> Path:
        """Return the file that holds, or would hold, a part."""
        return self.path

    def moved_to(self, prefix: Prefix) -> Self:
        """Return the same kind of location under another prefix, such as that of a copy in the history."""
        return replace(self, prefix=prefix)

    def covering(self, suffixes: Collection[str]) -> "Location":
        """Return the location that has a place for each of these files, which are those of an entry of its history."""
        return self

    def owns(self, path: Path) -> bool:
        """Return whether a save here may replace or remove the file at `path`."""
        return self.prefix.owns(path)

    def for_reading(self) -> Self:
        """Return a location that reads on, with a notice, past damage to files that the weights do not need."""
        return self

    def whole_model(self) -> "Location":
        """Return the model to which this file belongs if it is one part of a model, or else this location."""
        return self

    # Reading

    def read(self) -> ReadResult:
        """Read the structure of one complete save, even while a trainer is saving here."""
        return read_consistently(self.prefix, self._read, self._is_being_saved)

    def read_state(self) -> Checkpoint:
        """Read the options, iteration and losses. The result may lack the parts."""
        return self.read().checkpoint

    def read_preview(self) -> bytes | None:
        """Return the PNG picture that was saved with the model, if there is one and it can be read."""
        try:
            source = Source.at(self.preview_path)
            return source.read(0, min(source.size, limits.PICTURE_BYTES))
        except InputError:
            return None

    def stamps(self) -> Stamps:
        """Return the size and time of each file. They change when any program saves here."""
        sources = {suffix: Source.at(path) for suffix, path in self.files().items()}
        return {suffix: (source.size, source.modified_ns) for suffix, source in sources.items()}

    # What DeepFaceLab, or ckpt, stores beside the files of a model folder

    def read_summary(self) -> Summary:
        """Read the text summary, which repeats the iteration and the options. It is empty if there is none."""
        return Summary()

    def read_save_info(self) -> SaveInfo:
        """Read what ckpt recorded at its last save, where the format itself has no room for that."""
        return SaveInfo()

    def default_options(self) -> dict[str, Any]:
        """Read the values that the folder supplies for options which the model lacks."""
        return {}

    def shared_files(self) -> list[Path]:
        """Return the files that this checkpoint depends on, but shares with the others in its folder."""
        return []

    def autobackups(self) -> list[Path]:
        """Return the folders of the backups that another program has made."""
        return []

    # Saves by another program, which are not atomic

    def temporaries(self) -> dict[str, Path]:
        """Return the files that a save wrote but did not rename, by the part or `STATE` that each was to become."""
        return {}

    def including_temporaries(self) -> Self:
        """Return a location whose `files` include the `temporaries`, so that a save archives and removes them too."""
        return self

    def has_finished_save(self, stamps: Stamps, previous: Stamps) -> bool:
        """Return whether `stamps` show a complete save. `previous` are the stamps of the last complete one."""
        return True

    def has_begun_next_save(self, stamps: Stamps) -> bool:
        """Return whether a new save has started since `stamps`. This is cheap enough to ask after every megabyte."""
        return False

    def _is_being_saved(self, result: ReadResult) -> bool:
        """Return whether `result` shows a save that is still in progress."""
        return False


def read_consistently(
    prefix: Prefix, read: Callable[[], T], is_unfinished: Callable[[T], bool] = lambda _result: False
) -> T:
    """Call `read` until no save at `prefix` overlaps the call, and return its result or raise its error.

    `is_unfinished` can reject a result that shows another program's save in progress.
    """
    deadline = time.monotonic() + _READ_TIMEOUT_SECONDS
    for attempt in count():
        before = _observe(prefix)
        with holding_tentatively() as close_new_files:
            try:
                result = read()
                if not is_unfinished(result) and _observe(prefix) == before:
                    return result
            except InputError:
                if _observe(prefix) == before:
                    raise
            close_new_files()
        if time.monotonic() > deadline:
            break
        time.sleep(min(0.005 * attempt, 0.2))
    cause = "it was saved again during each attempt to read it"
    raise DamageError(prefix.folder / prefix.stem, DamageCode.CHANGED, cause, "Let its writer finish, then try again.")


def with_retries(read: Callable[[], T]) -> T:
    """Call a quick `read`, and repeat it a few times if a trainer replaced or moved a file just as it was opened."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return read()
        except InputError as error:
            if not (isinstance(error.__cause__, OSError) or getattr(error, "code", None) == DamageCode.CHANGED):
                raise
    return read()


def seconds_since_change(prefix: Prefix) -> float:
    """Return the age of the newest file under `prefix`."""
    newest = max((stamp[1] for stamp in _observe(prefix).values() if stamp), default=0)
    return abs(time.time() - newest / 1e9)


def _observe(prefix: Prefix) -> dict[str, tuple[int, ...]]:
    """Return what any step of a save changes: each file's size, time and inode, and the names in the history."""
    if file_system(prefix.folder).is_archive:
        return {}
    seen: dict[str, tuple[int, ...]] = {}
    for folder, stem in ((prefix.folder, prefix.stem), (prefix.sidecar, "")):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name == stem or (entry.name.startswith(stem) and entry.name.endswith(_MODEL_ENDINGS)):
                    with suppress(OSError):
                        status = entry.stat()
                        seen[entry.path] = (status.st_size, status.st_mtime_ns, status.st_ino)
    with suppress(OSError):
        seen |= dict.fromkeys(os.listdir(prefix.history), ())  # noqa: PTH208
    return seen
