"""The full check of a stored checkpoint. It reads every tensor once, and changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.families.inference import infer_options
from ckpttool.families.registry import known_family
from ckpttool.formats.detect import detect
from ckpttool.formats.source import Source, holding_files
from ckpttool.formats.summary import Summary
from ckpttool.health.findings import Finding, fit_findings, lost_part
from ckpttool.health.fit import missing_tensors
from ckpttool.health.remedies import with_remedies
from ckpttool.health.saves import explained, save_findings, temporary_findings
from ckpttool.health.scan import OnProgress, Scan, scan_parts, scan_tensor
from ckpttool.health.values import loss_findings, tensor_findings
from ckpttool.store.consistency import undisturbed
from ckpttool.store.digests import Digest
from ckpttool.store.discovery import DATA
from ckpttool.store.location import STATE, Location, Reading
from ckpttool.store.model_folder import ModelFolder
from ckpttool.store.notes import Notes
from ckpttool.store.shards import WHOLE
from ckpttool.tensor import Tensor


@dataclass(frozen=True)
class Examination:
    """The findings, and what they were drawn from. `checkpoint` has what could be read."""

    location: Location
    checkpoint: Checkpoint
    findings: list[Finding]
    scans: dict[str, dict[str, Scan]]
    summary: Summary
    recorded: dict[str, dict[str, Digest]]
    """The digests that ckpt noted when it saved this iteration, by part and key."""

    def is_sound(self, part: str) -> bool:
        """Whether a part, or `STATE`, is there and undamaged."""
        is_there = part == STATE or part in self.checkpoint.parts
        return is_there and not any(finding.part == part and finding.spoils_part for finding in self.findings)

    def digests(self, part: str) -> dict[str, Digest]:
        return {key: scan.digest for key, scan in self.scans[part].items()}


def findings_of(location: Location, on_progress: OnProgress | None = None) -> list[Finding]:
    """All that is wrong, errors first. `on_progress` gets the bytes done and the total."""
    return examine(location, on_progress).findings


@holding_files()
def examine(location: Location, on_progress: OnProgress | None = None) -> Examination:
    reading, summary, notes, findings, leftovers = undisturbed(location.site, lambda: _read_structure(location))
    checkpoint = reading.checkpoint
    is_model_folder = isinstance(location, ModelFolder) and location.site.stem
    state_path = location.site.path(DATA) if is_model_folder else location.path
    # Once DeepFaceLab has trained the model further, the digests describe an earlier state.
    recorded = notes.digests if (checkpoint.iteration or summary.iteration) in (None, notes.iteration) else {}

    options = summary.options if STATE in reading.damage else checkpoint.options
    if STATE not in reading.damage or _are_complete(options, checkpoint):
        is_export = _is_weights_only(location, checkpoint, recorded)
        findings += [
            finding
            for finding in fit_findings(location, replace(checkpoint, options=options))
            if finding.part not in reading.damage and not (is_export and _is_missing_optimizer(finding))
        ]
    findings += _absences(location, checkpoint, recorded, {finding.part for finding in findings})
    scans = scan_parts(checkpoint, on_progress)
    for name, part in checkpoint.parts.items():
        findings += tensor_findings(part, part.path or location.part_path(name), scans[name], recorded.get(name, {}))
    findings += _unreadable([checkpoint.options, checkpoint.previews, checkpoint.extras])
    findings += loss_findings(checkpoint, state_path)
    if isinstance(location, ModelFolder):
        findings = explained(location, findings, leftovers)
    findings.sort(key=lambda finding: not finding.is_error)
    return Examination(location, checkpoint, with_remedies(location, checkpoint, findings), scans, summary, recorded)


def _read_structure(location: Location) -> tuple[Reading, Summary, Notes, list[Finding], list[Finding]]:
    """Read all that must be of one save. The lists are the findings about the files, and about `.tmp` files."""
    reading, summary, notes = _read(location), Summary(), Notes()
    findings = [Finding("error", damage, part) for part, damage in reading.damage.items()]
    if not isinstance(location, ModelFolder):
        return reading, summary, notes, findings, []
    if location.site.stem:
        summary = location.read_summary()
        try:
            notes = location.read_notes()
        except DamageError as error:
            findings.append(Finding("warning", error))
        findings += save_findings(location, reading.checkpoint, summary)
    return reading, summary, notes, findings, list(temporary_findings(location))


def _read(location: Location) -> Reading:
    try:
        if not (files := location.files()):
            raise DamageError(location.path, "missing-part", "the model's files are gone")
        for path in files.values() if location.format == "safetensors" else ():
            if path.suffix.lower() == WHOLE:
                detect(Source.at(path))  # says what a file is that only its name made one of these
        return location.read()
    except DamageError as error:
        return Reading(Checkpoint({}), {STATE: error})


def _are_complete(options: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """Whether a summary, which may be cut short, tells all that the shapes depend on."""
    shown = infer_options(checkpoint.family, checkpoint.parts).options.keys() - {"adabelief", "gan_dims"}
    return bool(options) and options.keys() >= shown


def _absences(
    location: Location, checkpoint: Checkpoint, recorded: dict[str, dict[str, Digest]], named: set[str | None]
) -> Iterator[Finding]:
    """What a user's own model lacks. Its class is not at hand, but the digests list what was saved."""
    for name, digests in recorded.items() if known_family(checkpoint.family) is None else ():
        part, path = checkpoint.parts.get(name), location.part_path(name)
        if name in named:
            continue
        if part is None:
            yield lost_part(path, name, digests)
        elif lost := [key for key in digests if key not in part.tensors]:
            yield Finding("error", missing_tensors(path, name, lost), name)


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
