"""Whether a state is one to go back to."""

from pathlib import Path

from ckpttool.errors import InputError
from ckpttool.health.donors import changes_since_kept
from ckpttool.health.findings import Finding
from ckpttool.health.verification import Examination, examine, findings_of
from ckpttool.store.catalog import Entry
from ckpttool.store.record import Progress


def harm_in(examination: Examination) -> list[Finding]:
    """The findings that make a state unhealthy. A NaN among the losses counts only if it is among the latest."""
    is_still_non_finite = Progress.of(examination.checkpoint).loss is None
    findings = examination.findings
    return [each for each in findings if each.is_damage or (is_still_non_finite and each.code == "non-finite")]


def entry_findings(entry: Entry) -> list[Finding]:
    """All that is wrong with an entry, errors first."""
    return [*(Finding("error", damage) for damage in changes_since_kept(entry)), *findings_of(entry.location)]


def is_healthy(entry: Entry) -> bool:
    try:
        is_as_kept = bool(entry.location.files()) and not any(changes_since_kept(entry))
        return is_as_kept and not harm_in(examine(entry.location))
    except InputError:
        return False


def in_short(finding: Finding) -> str:
    return f"{Path(finding.damage.path).name}: {finding.damage.cause}"
