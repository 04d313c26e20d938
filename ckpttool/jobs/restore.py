"""`ckpt restore`: putting back an earlier state from a model's history."""

import logging
from dataclasses import dataclass
from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.store import LAST_GOOD, AnyPath, Entry, Location, find_checkpoint, find_entry, history_with, open_writer
from ckpttool.verification.entries import entry_findings, is_healthy, short_description

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restoration:
    """What `restore` did.

    Attributes:
        path: The model.
        source: The entry that was put back.
        kept: The id of the new entry with the state that was replaced, if there was one. Restoring it undoes this.
    """

    path: Path
    source: Entry
    kept: str | None


def restore(path: AnyPath, ref: str | int, *, model: str | None = None, force: bool = False) -> Restoration:
    """Replace a model's files with those of an entry of its history, byte for byte and atomically.

    Args:
        path: The model. Its own files may be damaged or gone.
        ref: The entry's id, label or iteration, or "last-good" for the newest healthy one.
        model: The name of one of several models in a folder.
        force: Restore the entry even if it is damaged.

    Returns:
        The entry, and the id under which the replaced files are kept.

    Raises:
        InputError: If there is no such entry, it is damaged, or another command is writing. Nothing is changed.
        WorkError: If writing fails. The model is wholly old or wholly new, and the message says which.
    """
    location = history_with(find_checkpoint(path, model, purpose="history"), str(ref))
    with open_writer(location.including_temporaries(), overwrite=True, keep=True, salvage=True) as writer:
        entry = find_entry(location, str(ref), is_healthy)
        if ref != LAST_GOOD:  # finding that one has verified it already
            _verify(location, entry, force)
        writer.restore(entry)
    return Restoration(location.path, entry, writer.kept)


def _verify(location: Location, entry: Entry, force: bool) -> None:
    """Refuse a damaged entry unless `force` is set, and log whatever else is wrong with it."""
    if not entry.location.files():
        raise InputError(f"{entry.path}: {entry.id} holds no files of this model. Choose another from `ckpt log`.")
    for finding in entry_findings(entry):
        if finding.is_error and not force:
            raise InputError(
                f"{location.path}: {entry.id} is damaged ({short_description(finding)}), so nothing was changed. "
                f"Restore {LAST_GOOD} instead, or add --force to have it as it is."
            )
        log.warning("%s.", short_description(finding))
