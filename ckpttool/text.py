"""Helpers for text that is shown to the user."""

import unicodedata
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot send commands to the terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or unicodedata.category(char) == "Zs" else ascii(char)[1:-1] for char in text
    )


def quantity(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 file" or "2 files". The plural must be a plain "s"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], shown: int = 3) -> str:
    """List the first few names and count the rest, as in "a, b, c and 4 more"."""
    rest = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def shortened(text: str, width: int) -> str:
    """Return the text, or its start and "..." if it has more than `width` characters."""
    return text if len(text) <= width else f"{text[: width - 3]}..."
