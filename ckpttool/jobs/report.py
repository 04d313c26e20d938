"""`ckpt report`: gathering the facts about a checkpoint, and writing them as a web page. `report/` draws it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError, InputError
from ckpttool.formats.registry import format_title
from ckpttool.formats.source import holding_files, read_errors
from ckpttool.jobs.inspect import optimizer_summary
from ckpttool.jobs.log import history
from ckpttool.jobs.opening import find_source
from ckpttool.jobs.saving import check_output
from ckpttool.progress import OnProgress
from ckpttool.report.histograms import SHOWN_PARTS, weight_values
from ckpttool.report.page import Subject, preview_strips, render
from ckpttool.store import AnyPath, Location, find_checkpoint, split_reference, write_atomically
from ckpttool.verification.checks import check_checkpoint
from ckpttool.verification.findings import Finding

_ENDINGS = (".html", ".htm")


@dataclass(frozen=True)
class Report:
    """What `write_report` wrote.

    Attributes:
        path: The page.
        nbytes: Its size.
        findings: What is wrong with the checkpoint, as from `verify`. The page shows these too.
    """

    path: Path
    nbytes: int
    findings: list[Finding]


@holding_files()
def write_report(
    path: AnyPath,
    output: AnyPath,
    *,
    model: str | None = None,
    previews: bool = False,
    force: bool = False,
    on_progress: OnProgress | None = None,
) -> Report:
    """Write one self-contained HTML page about a checkpoint, even a damaged one.

    Args:
        path: As in `open_checkpoint`.
        output: The page to write. Its name must end in .html.
        model: The name of one of several models in a folder.
        previews: Include the training pictures that are stored in the model.
        force: Replace an existing page. A checkpoint is never replaced.
        on_progress: Called with the bytes done and the total.

    Returns:
        The page's path and size, and the checkpoint's findings.

    Raises:
        InputError: If the path leads to no checkpoint or to several, or `output` is not a place for a new page.
        WorkError: If the disk is full.
    """
    path, output = Path(path), Path(output)
    _check_page(output, path, force)
    try:
        location = find_source(path, model, may_be_damaged=True)
    except DamageError as error:
        subject = Subject(path, None, Checkpoint({}), [Finding("error", error)])
    else:
        subject = _subject(location, previews, on_progress)
    base, ref = split_reference(path) or (path, None)
    if ref:
        subject = replace(subject, path=base, ref=ref)
    with suppress(DamageError):
        subject = replace(subject, history=history(base, model=model))
    page = render(subject).encode()
    write_atomically(output, page)
    return Report(output, len(page), subject.findings)


def _subject(location: Location, previews: bool, on_progress: OnProgress | None) -> Subject:
    """Read a checkpoint in full, and collect what the page shows of it."""
    checked = check_checkpoint(location, on_progress)
    checkpoint, scans, summary = checked.checkpoint, checked.scans, checked.summary
    if checkpoint.iteration is None and not checkpoint.options:
        checkpoint = replace(checkpoint, iteration=summary.iteration, options=summary.options)
    parts = list(checkpoint.parts.values())[:SHOWN_PARTS]
    return Subject(
        location.path,
        format_title(location.format.name),
        checkpoint,
        checked.findings,
        non_finite={part.name: sum(scan.non_finite for scan in scans[part.name].values()) for part in parts},
        optimizers={part.name: optimizer_summary(checkpoint, part) for part in parts if part.role == "optimizer"},
        weights=weight_values([part for part in parts if part.role == "weights"], scans, on_progress),
        pictures=preview_strips(checkpoint.previews) if previews else [],
    )


def _check_page(output: Path, source: Path, force: bool) -> None:
    """Refuse an output that could replace a checkpoint. No model's file ends in .html, but a renamed one may."""
    with read_errors(output):
        if output.suffix.lower() not in _ENDINGS or output.is_dir():
            raise InputError(f"{output}: the report is a web page. Give a file name that ends in .html.")
        if output.exists() and _is_checkpoint(output):
            raise InputError(f"{output}: this is a checkpoint, which a report never replaces. Choose another name.")
    check_output(output, [source], force)


def _is_checkpoint(path: Path) -> bool:
    with suppress(InputError):
        return bool(find_checkpoint(path))
    return False
