"""The errors that ckpt raises on purpose. Each message gives the file, the cause and what to do."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from os import PathLike

_ASK_VERIFY = "Run `ckpt verify` on the model to see all that is wrong, and `ckpt repair` to get it back."
_COPY_AGAIN = "Put back a backup, or copy it again from where it came."


class DamageCode(StrEnum):
    """The kinds of damage, as `verify` reports them. docs/recovery.md explains each, and its repair."""

    # The bytes of a file
    TRUNCATED = "truncated"
    ZERO_FILLED = "zero-filled"
    MALFORMED = "malformed"
    CHECKSUM = "checksum"
    NOT_A_CHECKPOINT = "not-a-checkpoint"
    UNSAFE_PICKLE = "unsafe-pickle"
    FOREIGN_CLASS = "foreign-class"
    LAMBDA_LAYER = "lambda-layer"
    CHANGED = "changed"
    # A save that did not finish
    ORPHAN_TEMP = "orphan-temp"
    TORN_SAVE = "torn-save"
    MISSING_STATE = "missing-state"
    # Tensors that do not match the model's options
    MISSING_PART = "missing-part"
    MISSING_TENSOR = "missing-tensor"
    UNKNOWN_TENSOR = "unknown-tensor"
    SHAPE_MISMATCH = "shape-mismatch"
    UNTRAINABLE = "untrainable"
    # The values
    NON_FINITE = "non-finite"
    ZERO_RUN = "zero-run"
    COLLAPSE = "collapse"
    # Training data, which `verify` does not read
    NOT_A_FACESET = "not-a-faceset"
    UNUSABLE_FACE = "unusable-face"

    def __repr__(self) -> str:
        return repr(self.value)  # to users' programs, a code is a plain string


class CkptError(Exception):
    """The base class of every error that ckpt raises on purpose."""


class InputError(CkptError):
    """Bad usage or unreadable input. Nothing was changed.

    Args:
        message: What is wrong.
        remedy: What to do about it, shown after `message`. Give it here, and not as part of `message`, wherever
            `verify` can turn the error into a finding: that is, while a model is built from its options.
    """

    def __init__(self, message: object = "", *details: object, remedy: str = "") -> None:
        super().__init__(f"{message} {remedy}" if remedy else message, *details)
        self.cause = str(message).removesuffix(".")
        self.remedy = remedy


class WorkError(CkptError):
    """A failure while working, such as a full disk. A stored model is left whole: either old or new."""


class DamageError(InputError):
    """Something is wrong with a stored file.

    Attributes:
        path: The file.
        code: The kind of damage, such as "truncated". These strings are stable, so programs can test for them.
        cause: What is wrong, as a clause without a full stop.
        remedy: What to do. By default it is to put back a backup, while the error's message first sends the user to
            `verify` and `repair`.
        tensor: The key of the damaged tensor, if the damage is confined to one.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        code: DamageCode,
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
        """Return a copy of this error with another remedy."""
        return DamageError(self.path, self.code, self.cause, remedy, tensor=self.tensor)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice closest to a mistyped `word`, or else lists all the choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1) or [each for each in choices if word in each.split("-")]
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


@contextmanager
def errors_about(path: str | PathLike[str]) -> Iterator[None]:
    """Put `path` in front of any `InputError` raised in this block, by code that does not know the file."""
    try:
        yield
    except DamageError:
        raise
    except InputError as error:
        message = str(error).removesuffix(f" {error.remedy}") if error.remedy else error
        raise InputError(f"{path}: {message}", remedy=error.remedy) from error
