"""The full check of a stored checkpoint. It reads every tensor once, and changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.formats.summary import Summary
from ckpttool.health.findings import Finding, fit_findings
from ckpttool.health.remedies import with_remedies
from ckpttool.health.scan import OnProgress, Scan, scan_parts, scan_tensor
from ckpttool.health.values import loss_findings, tensor_findings
from ckpttool.store.digests import Digest
from ckpttool.store.discovery import DATA, SUMMARY
from ckpttool.store.location import STATE, Location, Reading
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.notes import Notes
from ckpttool.tensor import Tensor


@dataclass(frozen=True)
class Examination:
    """The findings, and what they were drawn from. `checkpoint` has what could be read."""

    location: Location
    checkpoint: Checkpoint
    findings: list[Finding]
    scans: dict[str, dict[str, Scan]]
    summary: Summary

    def is_sound(self, part: str) -> bool:
        """Whether a part, or `STATE`, is there and undamaged."""
        is_there = part == STATE or part in self.checkpoint.parts
        return is_there and not any(finding.part == part and finding.spoils_part for finding in self.findings)


def findings_of(location: Location, on_progress: OnProgress | None = None) -> list[Finding]:
    """All that is wrong, errors first. `on_progress` gets the bytes done and the total."""
    return examine(location, on_progress).findings


def examine(location: Location, on_progress: OnProgress | None = None) -> Examination:
    try:
        reading = location.read()
    except DamageError as error:
        reading = Reading(Checkpoint({}), {STATE: error})
    checkpoint = reading.checkpoint
    findings = [Finding("error", damage, part) for part, damage in reading.damage.items()]
    summary, notes, state_path = Summary(), Notes(), location.path
    if isinstance(location, ModelFolder) and location.site.stem:
        summary, state_path = location.read_summary(), location.site.path(DATA)
        try:
            notes = location.read_notes()
        except DamageError as error:
            findings.append(Finding("warning", error))
        findings += _save_findings(location, checkpoint, summary)
    # Once DeepFaceLab has trained the model further, the digests describe an earlier state.
    recorded = notes.digests if (checkpoint.iteration or summary.iteration) in (None, notes.iteration) else {}

    options = summary.options if STATE in reading.damage else checkpoint.options
    if options or STATE not in reading.damage:
        is_export = _is_weights_only(location, checkpoint, recorded)
        findings += [
            finding
            for finding in fit_findings(location, replace(checkpoint, options=options))
            if finding.part not in reading.damage and not (is_export and _is_missing_optimizer(finding))
        ]
    scans = scan_parts(checkpoint.parts, on_progress)
    for name, part in checkpoint.parts.items():
        findings += tensor_findings(part, part.path or location.part_path(name), scans[name], recorded.get(name, {}))
    findings += _unreadable([checkpoint.options, checkpoint.previews, checkpoint.extras])
    findings += loss_findings(checkpoint, state_path)
    if isinstance(location, ModelFolder):
        findings = _with_temporaries(location, findings)
    findings.sort(key=lambda finding: not finding.is_error)
    return Examination(location, checkpoint, with_remedies(location, checkpoint, findings), scans, summary)


def _save_findings(folder: ModelFolder, checkpoint: Checkpoint, summary: Summary) -> Iterator[Finding]:
    if checkpoint.iteration == 0:
        cause = "its iteration is 0, at which DeepFaceLab takes the model for new and overwrites the weights"
        yield Finding("error", DamageError(folder.site.path(DATA), "missing-state", cause), STATE)
    elif checkpoint.iteration and (summary.iteration or 0) > checkpoint.iteration:
        cause = (
            f"the save of iteration {summary.iteration:,} did not finish, "
            f"so some files may be of that iteration and the others of {checkpoint.iteration:,}"
        )
        yield Finding("warning", DamageError(folder.site.path(SUMMARY), "torn-save", cause))


def _is_weights_only(location: Location, checkpoint: Checkpoint, recorded: dict[str, dict[str, Digest]]) -> bool:
    """Whether the model was written without optimizers, rather than having lost them."""
    if any(part.role == "optimizer" for part in checkpoint.parts.values()):
        return False
    return location.format != "leras" or recorded.keys() == checkpoint.parts.keys()


def _is_missing_optimizer(finding: Finding) -> bool:
    return finding.code == "missing-part" and not finding.is_missing_network


def _unreadable(value: object) -> Iterator[Finding]:
    """Of the arrays that belong to no part, such as the preview batch."""
    if isinstance(value, Tensor) and (failure := scan_tensor(value, lambda _nbytes: None).failure):
        yield Finding("error", failure, STATE)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _unreadable(item)


def _with_temporaries(folder: ModelFolder, findings: list[Finding]) -> list[Finding]:
    """Where a `.tmp` explains why a file is missing, that is the one finding."""
    for part, path in folder.temporaries().items():
        if path.with_suffix("").name in {live.name for live in folder.files().values()}:
            cause = "a save stopped before this file could replace the old one"
            findings = [*findings, Finding("warning", DamageError(path, "orphan-temp", cause), part)]
        else:
            cause = "a save stopped after deleting the old file and before renaming this one"
            others = [finding for finding in findings if finding.part != part]
            findings = [*others, Finding("error", DamageError(path, "orphan-temp", cause), part)]
    return findings
