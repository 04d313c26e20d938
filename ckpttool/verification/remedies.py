"""Choosing the advice for each finding, as a command that the user can paste."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace

from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageCode
from ckpttool.families.registry import known_family
from ckpttool.store import STATE, Entry, Location, list_entries
from ckpttool.verification.collapse import find_collapse
from ckpttool.verification.findings import FOREIGN, Finding

# These keep their own remedies: fetch the real file, wait for the writer, use the program that made the model.
_NOT_FOR_REPAIR = (*FOREIGN, DamageCode.FOREIGN_CLASS, DamageCode.CHANGED, DamageCode.UNTRAINABLE)


def with_remedies(location: Location, checkpoint: Checkpoint, findings: list[Finding]) -> list[Finding]:
    """Give each finding of a full check the remedy that fits this checkpoint and its history."""
    return _replace_remedies(findings, lambda finding: _remedy(location.whole_model(), checkpoint, finding))


def with_verify_as_remedy(location: Location, findings: list[Finding]) -> list[Finding]:
    """Point errors to `verify`, for a command that has read only the structure and may have missed other damage."""

    def remedy(finding: Finding) -> str:
        if not finding.is_error or finding.code in _NOT_FOR_REPAIR:
            return finding.damage.remedy
        return f"{_caution(finding)}Run `{command_line('verify', location)}` to see all that is wrong and what helps."

    return _replace_remedies(findings, remedy)


def furthest_first(location: Location) -> list[Entry]:
    """Return the history's entries, unverified, by falling iteration and then newest first."""
    return sorted(list_entries(location), key=lambda entry: -(entry.iteration or 0))


def command_line(command: str, location: Location, *arguments: str) -> str:
    """Return the `ckpt` command line that acts on exactly this checkpoint, quoted for the system's shell."""
    path, model = str(location.path), []
    if location.needs_model_flag:
        stem = location.full_name
        model = [f"--model={stem}"] if stem.startswith("-") else ["--model", stem]
    words = ["ckpt", command, f".{os.sep}{path}" if path.startswith("-") else path, *model, *arguments]
    return " ".join(map(quoted, words))


def _replace_remedies(findings: list[Finding], remedy: Callable[[Finding], str]) -> list[Finding]:
    """Apply `remedy` once for each kind of finding: there may be thousands, and each call lists the folder."""
    kinds = [(finding.severity, finding.code, finding.part, finding.damage.remedy) for finding in findings]
    remedies = {kind: remedy(finding) for kind, finding in dict(zip(kinds, findings, strict=True)).items()}
    return [
        replace(finding, damage=finding.damage.with_remedy(remedies[kind]))
        for kind, finding in zip(kinds, findings, strict=True)
    ]


def _remedy(location: Location, checkpoint: Checkpoint, finding: Finding) -> str:
    if finding.code in _NOT_FOR_REPAIR or location.format.write is None:
        return finding.damage.remedy
    if finding.code == DamageCode.UNKNOWN_TENSOR or (finding.code, finding.part) == (DamageCode.NON_FINITE, STATE):
        return f"If the previews look right, no harm is done. `{command_line('log', location)}` lists older saves."
    if location.is_in_history:
        return "This is a kept copy, which is best left as it is. Choose another from `ckpt log`."
    if location.is_in_zip:
        return "Unpack the zip, and run `ckpt repair` on the folder. If the zip is at fault, fetch it again."
    if finding.code == DamageCode.COLLAPSE:
        return _after_collapse(location, checkpoint)
    repair = f"`{command_line('repair', location)}`"
    if finding.code == DamageCode.MISSING_PART and not finding.is_error:
        reinit = command_line("edit", location, "--reinit", str(finding.part))
        if known_family(checkpoint.family) is None:
            return f"`{reinit} --family MODULE:CLASS` starts it afresh, unless {repair} finds it in a copy."
        return f"If you deleted it on purpose, DeepFaceLab or `{reinit}` starts it afresh. If not, run {repair}."
    if location.has_file_per_part or checkpoint.family or list_entries(location):
        return f"{_caution(finding)}Run {repair}."
    return finding.damage.remedy


def _caution(finding: Finding) -> str:
    """Return a warning against DeepFaceLab, which silently reinitialises a missing file or a model at iteration 0."""
    is_absent = finding.is_error and finding.code in (
        DamageCode.MISSING_STATE,
        DamageCode.MISSING_PART,
        DamageCode.ORPHAN_TEMP,
    )
    return "Do not start DeepFaceLab, which would overwrite what is left. " if is_absent else ""


def _after_collapse(location: Location, checkpoint: Checkpoint) -> str:
    """Return the remedy for a collapse: the last entry from before it, if there is one."""
    collapse = find_collapse(checkpoint)
    assert collapse
    for entry in furthest_first(location):
        if entry.iteration and entry.iteration <= collapse.last_good:
            last = f"The last copy from before is {entry.id}, of iteration {entry.iteration:,}"
            return f"{last}. To go back, run `{command_line('repair', location)}`."
    clip = command_line("edit", location, "--set", "clipnorm=1")
    return f"No copy from before is kept here. Put back one of your own; `{clip}` makes another collapse less likely."


def quoted(word: str) -> str:
    """Return a word as it must be typed in the system's shell."""
    if os.name != "nt":
        return shlex.quote(word)
    return word if shlex.quote(word.replace("\\", "/")) == word.replace("\\", "/") else f'"{word}"'
