"""Findings about how a model's last save went, from the files that stand beside its weights."""

from collections.abc import Iterator

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats.detect import require_content
from ckpttool.formats.source import Source
from ckpttool.formats.summary import Summary
from ckpttool.health.findings import Finding
from ckpttool.store.discovery import DATA, SUMMARY
from ckpttool.store.location import STATE
from ckpttool.store.model_folder import ModelFolder


def save_findings(folder: ModelFolder, checkpoint: Checkpoint, summary: Summary) -> Iterator[Finding]:
    if checkpoint.iteration == 0:
        cause = "its iteration is 0, at which DeepFaceLab takes the model for new and overwrites the weights"
        yield Finding("error", DamageError(folder.site.path(DATA), "missing-state", cause), STATE)
    elif checkpoint.iteration and (summary.iteration or 0) > checkpoint.iteration:
        cause = (
            f"the save of iteration {summary.iteration:,} did not finish, "
            f"so some files may be of that iteration and the others of {checkpoint.iteration:,}"
        )
        yield Finding("warning", DamageError(folder.site.path(SUMMARY), "torn-save", cause))
    # Forks write summaries in their own layouts and languages, so only one without any text is at fault.
    if summary == Summary() and (path := folder.files().get(SUMMARY)):
        try:
            require_content(Source.at(path))
        except DamageError as error:
            yield Finding("warning", error)


def temporary_findings(folder: ModelFolder) -> Iterator[Finding]:
    live = {path.name for path in folder.files().values()}
    for part, path in folder.temporaries().items():
        if path.stem in live:
            cause = "a save stopped before this file could replace the old one"
            yield Finding("warning", DamageError(path, "orphan-temp", cause), part)
        else:
            cause = "a save stopped after deleting the old file and before renaming this one"
            yield Finding("error", DamageError(path, "orphan-temp", cause), part)


def explained(folder: ModelFolder, findings: list[Finding], temporaries: list[Finding]) -> list[Finding]:
    """Add the `temporary_findings`. Where another file explains why one is missing, that is the one finding."""
    not_renamed = {finding.part for finding in temporaries if finding.is_error}
    return [_in_keras_form(folder, each) or each for each in findings if each.part not in not_renamed] + temporaries


def _in_keras_form(folder: ModelFolder, finding: Finding) -> Finding | None:
    if finding.is_missing_network and (path := folder.part_path(str(finding.part)).with_suffix(".h5")).is_file():
        try:
            require_content(Source.at(path))
        except DamageError as error:
            return Finding("error", error, finding.part)
    return None
