"""Small helpers for text that people read."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name from a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1] for char in text
    )


def quantity(count: int, noun: str) -> str:
    """For a noun whose plural adds an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """The first few names, and a count of the rest."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def format_name(name: str) -> str:
    """Return a format's name as a person should read it. Few know that leras is DeepFaceLab's layer library."""
    return "DeepFaceLab's leras format" if name == "leras" else name
