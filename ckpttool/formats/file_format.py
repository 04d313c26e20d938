"""What ckpt must know of a format that is one file, and that it only reads."""

from collections.abc import Callable
from dataclasses import dataclass

from ckpttool.checkpoint import Checkpoint
from ckpttool.formats.detect import Format
from ckpttool.formats.source import Source


@dataclass(frozen=True)
class FileFormat:
    name: Format
    kind: str
    """What a message calls such a file."""
    ending: str
    """The usual one, in lower case. Nothing is written under it."""
    recognises: Callable[[Source], bool]
    """By content, whatever the name. It is asked about files of every other format too."""
    read: Callable[[Source], Checkpoint]
