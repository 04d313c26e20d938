"""The full check of a stored checkpoint: its files, its structure, every tensor's values, and its loss history."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ckpttool.checkpoint import Checkpoint, Part
from ckpttool.errors import DamageCode, DamageError
from ckpttool.families.dfl.inference import INCONCLUSIVE_OPTIONS, infer_options
from ckpttool.families.registry import known_family
from ckpttool.formats.leras import LERAS
from ckpttool.formats.leras.file_names import SUMMARY
from ckpttool.formats.leras.summary import Summary
from ckpttool.formats.safetensors import SAFETENSORS
from ckpttool.formats.signatures import is_pickle, is_safetensors, require_content, unrecognised
from ckpttool.formats.source import Source, holding_files
from ckpttool.models.fit import missing_tensors
from ckpttool.progress import OnProgress
from ckpttool.store import STATE, Digest, Location, ReadResult, SaveInfo, altered_keys, read_consistently
from ckpttool.tensor import Tensor
from ckpttool.verification.collapse import find_collapse, last_iteration
from ckpttool.verification.findings import Finding, fit_findings, import_findings, lost_part
from ckpttool.verification.remedies import with_remedies
from ckpttool.verification.scan import Scan, scan_parts, scan_tensor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckResult:
    """The findings of a full check, and the evidence from which a repair can be planned.

    Attributes:
        checkpoint: As much as could be read.
        scans: What reading each tensor showed, by part and key.
        summary: The model's text summary, which is empty if there is none.
        recorded: The digests that ckpt recorded when it saved this iteration, by part and key.
    """

    location: Location
    checkpoint: Checkpoint
    findings: list[Finding]
    scans: dict[str, dict[str, Scan]]
    summary: Summary
    recorded: dict[str, dict[str, Digest]]

    def is_intact(self, part: str) -> bool:
        """Return whether a part, or `STATE`, is present and undamaged."""
        is_there = part == STATE or part in self.checkpoint.parts
        return is_there and not any(finding.part == part and finding.spoils_part for finding in self.findings)

    def digests(self, part: str) -> dict[str, Digest]:
        """Return the digests of a part's tensors as they are now, by key."""
        return {key: scan.digest for key, scan in self.scans[part].items()}


def findings_of(location: Location, on_progress: OnProgress | None = None) -> list[Finding]:
    """Return everything that is wrong with a checkpoint, errors first."""
    return check_checkpoint(location, on_progress).findings


def read_undamaged(location: Location, on_progress: OnProgress | None, *, reads_optimizers: bool = True) -> Checkpoint:
    """Read a checkpoint as `verify` does. Raise the first damage to its values, and warn of a collapse or torn save."""
    checked = check_checkpoint(location, on_progress, reads_optimizers=reads_optimizers)
    for finding in checked.findings:
        if finding.spoils_part:
            raise finding.damage
        if finding.is_damage:
            log.warning("%s", finding.damage)
    return checked.checkpoint


@holding_files()
def check_checkpoint(
    location: Location, on_progress: OnProgress | None = None, *, reads_optimizers: bool = True
) -> CheckResult:
    """Read a checkpoint in full, each tensor once, and return all that is wrong with it. Damage is never raised.

    Without `reads_optimizers`, only the structure of the optimizers is checked, and `scans` lacks them.
    """
    stored, summary, info, findings, temporaries = read_consistently(location.prefix, lambda: _read_structure(location))
    checkpoint = stored.checkpoint
    # Once DeepFaceLab has trained the model further, the digests describe an earlier state.
    recorded = info.digests if (checkpoint.iteration or summary.iteration) in (None, info.iteration) else {}

    options = summary.options if STATE in stored.damage else checkpoint.options
    if STATE not in stored.damage or _has_all_shape_options(options, checkpoint):
        is_export = _is_weights_only(location, checkpoint, recorded)
        findings += [
            finding
            for finding in fit_findings(location, replace(checkpoint, options=options))
            if finding.part not in stored.damage and not (is_export and _is_missing_optimizer(finding))
        ]
    findings += import_findings(location, checkpoint)
    findings += _missing_by_digests(location, checkpoint, recorded, {finding.part for finding in findings})
    scanned = {name: part for name, part in checkpoint.parts.items() if reads_optimizers or part.role == "weights"}
    scans = scan_parts(replace(checkpoint, parts=scanned), on_progress)
    for name, part in scanned.items():
        findings += _tensor_findings(part, part.path or location.part_path(name), scans[name], recorded.get(name, {}))
    findings += _extra_array_findings([checkpoint.options, checkpoint.previews, checkpoint.extras, checkpoint.unused])
    findings += _loss_findings(checkpoint, location.state_path)
    if location.has_file_per_part:
        findings = _with_temporaries(location, findings, temporaries)
    findings.sort(key=lambda finding: not finding.is_error)
    return CheckResult(location, checkpoint, with_remedies(location, checkpoint, findings), scans, summary, recorded)


def _read_structure(location: Location) -> tuple[ReadResult, Summary, SaveInfo, list[Finding], list[Finding]]:
    """Read all that must come from the same save. The lists are the findings about files, and about `.tmp` files."""
    stored, summary, info = _read(location), Summary(), SaveInfo()
    findings = [Finding("error", damage, part) for part, damage in stored.damage.items()]
    if location.has_file_per_part and location.prefix.stem:
        summary = location.read_summary()
        try:
            info = location.read_save_info()
        except DamageError as error:
            findings.append(Finding("warning", error))
        findings += _save_findings(location, stored.checkpoint, summary)
    return stored, summary, info, findings, list(_temporary_findings(location))


def _read(location: Location) -> ReadResult:
    """Read the structure. If none of it can be read, report that as damage to `STATE`."""
    try:
        if not (files := location.files()):
            raise DamageError(location.path, DamageCode.MISSING_PART, "the model's files are gone")
        if location.format is SAFETENSORS:
            # Such a file may have been found by its name alone. If it is something else, say what.
            for source in (Source.at(path) for path in files.values() if path.suffix.lower() in SAFETENSORS.endings):
                if not (is_safetensors(source) or is_pickle(source)):
                    raise unrecognised(source)
        return location.read()
    except DamageError as error:
        return ReadResult(Checkpoint({}), {STATE: error})


def _has_all_shape_options(options: dict[str, Any], checkpoint: Checkpoint) -> bool:
    """Return whether options from a summary, which may be cut short, include all that the shapes depend on."""
    shown = infer_options(checkpoint.family, checkpoint.parts).options.keys() - INCONCLUSIVE_OPTIONS
    return bool(options) and options.keys() >= shown


def _missing_by_digests(
    location: Location, checkpoint: Checkpoint, recorded: dict[str, dict[str, Digest]], reported: set[str | None]
) -> Iterator[Finding]:
    """Yield the parts and tensors that a custom model lacks. Its class is unknown, but the digests list them."""
    if known_family(checkpoint.family):
        return
    for name, digests in recorded.items():
        part, path = checkpoint.parts.get(name), location.part_path(name)
        if name in reported:
            continue
        if part is None:
            yield lost_part(path, name, digests)
        elif lost := [key for key in digests if key not in part.tensors]:
            yield Finding("error", missing_tensors(path, name, lost), name)


def _is_weights_only(location: Location, checkpoint: Checkpoint, recorded: dict[str, dict[str, Digest]]) -> bool:
    """Return whether the model was written without optimizers, as opposed to having lost them."""
    if any(part.role == "optimizer" for part in checkpoint.parts.values()):
        return False
    return location.format is not LERAS or recorded.keys() == checkpoint.parts.keys()


def _is_missing_optimizer(finding: Finding) -> bool:
    return finding.code == DamageCode.MISSING_PART and not finding.is_missing_network


def _extra_array_findings(value: object) -> Iterator[Finding]:
    """Yield the read errors of the arrays that belong to no part, such as the preview batch."""
    if isinstance(value, Tensor) and (failure := scan_tensor(value).failure):
        yield Finding("error", failure, STATE)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _extra_array_findings(item)


def _save_findings(folder: Location, checkpoint: Checkpoint, summary: Summary) -> Iterator[Finding]:
    """Yield what a model folder's iteration and summary show: a save that did not finish, or a blank file."""
    if checkpoint.iteration == 0:
        cause = "its iteration is 0, at which DeepFaceLab takes the model for new and overwrites the weights"
        yield Finding("error", DamageError(folder.state_path, DamageCode.MISSING_STATE, cause), STATE)
    elif checkpoint.iteration and (summary.iteration or 0) > checkpoint.iteration:
        cause = (
            f"the save of iteration {summary.iteration:,} did not finish, "
            f"so some files may be of that iteration and the others of {checkpoint.iteration:,}"
        )
        yield Finding("warning", DamageError(folder.prefix.path(SUMMARY), DamageCode.TORN_SAVE, cause))
    # Forks write summaries in their own layouts and languages, so only one without any text is at fault.
    if summary == Summary() and (path := folder.files().get(SUMMARY)):
        try:
            require_content(Source.at(path))
        except DamageError as error:
            yield Finding("warning", error)


def _temporary_findings(folder: Location) -> Iterator[Finding]:
    """Yield a finding for each `.tmp` file that an interrupted save by DeepFaceLab left."""
    live = {path.name for path in folder.files().values()}
    for part, path in folder.temporaries().items():
        if path.stem in live:
            cause = "a save stopped before this file could replace the old one"
            yield Finding("warning", DamageError(path, DamageCode.ORPHAN_TEMP, cause), part)
        else:
            cause = "a save stopped after deleting the old file and before renaming this one"
            yield Finding("error", DamageError(path, DamageCode.ORPHAN_TEMP, cause), part)


def _with_temporaries(folder: Location, findings: list[Finding], temporaries: list[Finding]) -> list[Finding]:
    """Add the findings about `.tmp` files. If such a file explains why a part is missing, report only that."""
    not_renamed = {finding.part for finding in temporaries if finding.is_error}
    return [_as_keras_file(folder, each) or each for each in findings if each.part not in not_renamed] + temporaries


def _as_keras_file(folder: Location, finding: Finding) -> Finding | None:
    """Return a better finding for a missing network, if DeepFaceLab 1's .h5 file stands in its place."""
    if finding.is_missing_network and (path := folder.part_path(str(finding.part)).with_suffix(".h5")).is_file():
        try:
            require_content(Source.at(path))
        except DamageError as error:
            return Finding("error", error, finding.part)
    return None


def _tensor_findings(
    part: Part, path: Path, scans: Mapping[str, Scan], recorded: Mapping[str, Digest]
) -> Iterator[Finding]:
    """Yield what the scans of a part's tensors show: read errors, wrong digests, NaN, and runs of zeros."""
    altered = set(altered_keys(recorded, {key: scan.digest for key, scan in scans.items()}))
    for key, scan in scans.items():
        label = key if path.stem.endswith(part.name) else f"{part.name}/{key}"
        if failure := scan.failure:
            damage = DamageError(failure.path, failure.code, failure.cause, failure.remedy, tensor=key)
            yield Finding("error", damage, part.name)
        elif key in altered:
            cause = f"{label} has changed since it was saved (its digest differs)"
            yield Finding("error", DamageError(path, DamageCode.CHECKSUM, cause, tensor=key), part.name)
        if scan.is_diverged:
            cause = f"{label} holds NaN or infinity in {scan.non_finite:,} of {part.tensors[key].size:,} values"
            yield Finding("error", DamageError(path, DamageCode.NON_FINITE, cause, tensor=key), part.name)
        if scan.lost_bytes:
            cause = f"{label} has {scan.lost_bytes:,} bytes of zeros in a row, as a lost disk block leaves"
            yield Finding("warning", DamageError(path, DamageCode.ZERO_RUN, cause, tensor=key), part.name)


def _loss_findings(checkpoint: Checkpoint, path: Path) -> Iterator[Finding]:
    """Yield what the loss history shows: a NaN, and a collapse."""
    if first := _first_non_finite(checkpoint):
        cause = f"the loss was NaN or infinite at iteration {first:,}"
        yield Finding("warning", DamageError(path, DamageCode.NON_FINITE, cause), STATE)
    if collapse := find_collapse(checkpoint):
        cause = str(collapse) if collapse.symptom else f"{collapse}, and stayed there"
        yield Finding("warning", DamageError(path, DamageCode.COLLAPSE, cause), STATE)


def _first_non_finite(checkpoint: Checkpoint) -> int | None:
    """Return the first iteration whose loss is NaN or infinite."""
    history = checkpoint.loss_history
    iteration = last_iteration(checkpoint) - len(history) + 1
    for block in history.blocks():
        if not (finite := np.isfinite(block)).all():
            return max(1, iteration + int(finite.all(axis=1).argmin()))
        iteration += len(block)
    return None
