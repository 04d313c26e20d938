"""The errors that ckpt raises on purpose. Each message gives the file, the cause and what to do."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike

_ASK_VERIFY = "Run `ckpt verify` on the model to see all that is wrong, and `ckpt repair` to get it back."
_COPY_AGAIN = "Put back a backup, or copy it again from where it came."


class CkptError(Exception):
    """Base of ckpt's errors."""


class InputError(CkptError):
    """Bad usage or unreadable input. Nothing was changed."""


class WorkError(CkptError):
    """A failure while working, such as a full disk. The last good save is intact."""


class DamageError(InputError):
    """Something is wrong with a stored file. `code` names the kind of damage, for programs.

    Without a remedy of its own, the message points to `verify` and `repair`, and `remedy` is what is left after those.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        code: str,
        cause: str,
        remedy: str | None = None,
        *,
        tensor: str | None = None,
    ) -> None:
        super().__init__(f"{path}: {cause}. {remedy or _ASK_VERIFY}")
        self.path = path
        self.code = code
        self.cause = cause
        self.remedy = remedy or _COPY_AGAIN
        self.tensor = tensor

    def with_remedy(self, remedy: str) -> "DamageError":
        return DamageError(self.path, self.code, self.cause, remedy, tensor=self.tensor)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1) or [each for each in choices if word in each.split("-")]
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


@contextmanager
def concerning(path: str | PathLike[str]) -> Iterator[None]:
    """Put the file's name in front of a refusal from code that knows no files."""
    try:
        yield
    except DamageError:
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
