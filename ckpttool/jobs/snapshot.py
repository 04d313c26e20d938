"""`ckpt snapshot`: adding a verified copy of a model to its history."""

import logging
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

from ckpttool.errors import InputError
from ckpttool.progress import OnProgress, ProgressCounter
from ckpttool.store import (
    AnyPath,
    BusyError,
    Entry,
    EntryDraft,
    Location,
    TrainingProgress,
    check_label,
    draft_copy,
    find_checkpoint,
    locked_transaction,
    request_snapshot,
    takes_requests,
)
from ckpttool.verification.checks import CheckResult, check_checkpoint
from ckpttool.verification.entries import short_description

log = logging.getLogger(__name__)


def snapshot(
    path: AnyPath,
    *,
    model: str | None = None,
    label: str | None = None,
    on_progress: OnProgress | None = None,
) -> Entry:
    """Verify a model, and copy it into its history.

    If ckpt is training the model, that run is asked to save after its current step and to copy the save, and this waits
    for it. The run's own `Observer` cannot call this.

    Args:
        path: The model.
        model: The name of one of several models in a folder.
        label: A name by which to restore the snapshot. `prune` never drops a labelled one.
        on_progress: Called with the bytes done and the total.

    Returns:
        The new entry.

    Raises:
        InputError: If the model is damaged, read-only or saved again meanwhile, or the label is not allowed.
        WorkError: If writing the copy fails, or the run holds its saves back because the model may be collapsing.
    """
    if label is not None:
        check_label(label)
    location = find_checkpoint(path, model, purpose="history")
    try:
        return _copy_files(location, label, on_progress)
    except BusyError:
        if not takes_requests(location):
            raise
    return request_snapshot(location, label) or _copy_files(location, label, on_progress)


def _copy_files(location: Location, label: str | None, on_progress: OnProgress | None) -> Entry:
    with locked_transaction(location):
        if not (stamps := location.stamps()):
            raise InputError(f"{location.path}: the model's files are gone. `ckpt restore` brings them back.")
        draft, checked = _copy_and_check(location, on_progress)
        if location.stamps() != stamps:
            raise InputError(f"{location.path}: the model was saved meanwhile, so nothing was kept. Try again.")
        for finding in checked.findings:
            if finding.is_error:
                raise InputError(f"No snapshot was taken of a damaged model. {finding.damage}") from finding.damage
            log.warning("%s.", short_description(finding))
        return draft.commit("snapshot", TrainingProgress.of(checked.checkpoint), label=label)


def _copy_and_check(location: Location, on_progress: OnProgress | None) -> tuple[EntryDraft, CheckResult]:
    """Copy and verify the model at the same time, since the copy mostly waits for the disk."""
    progress = ProgressCounter(on_progress, sum(size for size, _ in location.stamps().values()))
    is_abandoned = threading.Event()

    def stop_if_abandoned(_done: int, _total: int) -> None:
        if is_abandoned.is_set():
            raise CancelledError

    with ThreadPoolExecutor(1, "check") as background:
        checking = background.submit(check_checkpoint, location, stop_if_abandoned)
        try:
            return draft_copy(location, progress.add), checking.result()
        finally:
            is_abandoned.set()
