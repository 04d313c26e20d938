"""The interface that every checkpoint format implements."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.source import Content, Source


@dataclass(frozen=True)
class Files:
    """The files of one stored checkpoint. Each is named like `path` plus a suffix, which is "" for the main file.

    Attributes:
        path: The name by which users know the checkpoint.
        by_suffix: Where each existing file can be read. During a save, that may be the staging folder.
            Empty for a read-only format, whose files `source` finds by name.
    """

    path: Path
    by_suffix: Mapping[str, Path]

    def source(self, suffix: str = "") -> Source:
        """Return the file with this suffix, or raise an `InputError` that names the missing file."""
        return Source.at(self.by_suffix.get(suffix) or self.path.with_name(self.path.name + suffix))


@dataclass(frozen=True)
class Outline:
    """What a quick look at a checkpoint shows. With it, a listing need read only one of the many saves of a run.

    Attributes:
        layout: Equal for saves whose tensors have the same sizes, types and order.
        counters: Stored integers among which the iteration may be, by any name and in a fixed order.
    """

    layout: Hashable
    counters: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Format:
    r"""A checkpoint format of one file or several. The store adds atomic saves, the lock and the history.

    Attributes:
        name: The identifier in JSON output and in `convert --to`.
        description: What a message calls a checkpoint in this format, such as "an .npz".
        endings: The usual endings of the main file, in lower case. They choose the format of a new file.
        recognises: Says by content whether a file is this format's main file. It sees other formats' files too.
        read: Reads the structure. Tensors must stay lazy.
        write: Returns the files that hold a checkpoint under a path, by suffix and with the main file last.
            None for a format that ckpt only reads.
        suffixes: A regular expression that matches the suffix of each file, including the main file's empty one:
            `r"|\.\d+"` for `a.toy`, `a.toy.0`, `a.toy.1` and so on. Empty for a format of one file.
        locate: Given a path that is not a main file, such as a folder or a companion file, returns the path of each
            checkpoint that it stands for. Most formats need none.
        outline: Takes a much quicker look than `read`. If it cannot, it returns None or raises an `InputError`.
        title: The name to show to people, if `name` would mean little to them.
    """

    name: str
    _: KW_ONLY
    description: str
    endings: tuple[str, ...]
    recognises: Callable[[Source], bool]
    read: Callable[[Files], Checkpoint]
    write: Callable[[Checkpoint, Path], dict[str, Content]] | None = None
    suffixes: str = ""
    locate: Callable[[Path], list[Path]] = lambda _path: []
    outline: Callable[[Files], Outline | None] = lambda _files: None
    title: str | None = None

    def __repr__(self) -> str:
        return f"Format({self.name!r})"
