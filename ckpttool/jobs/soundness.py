"""Whether a state is one to go back to."""

from collections.abc import Iterator
from pathlib import Path

from ckpttool.errors import DamageError, InputError
from ckpttool.health.findings import Finding
from ckpttool.health.verification import Examination, examine, findings_of
from ckpttool.store.catalog import Entry
from ckpttool.store.record import Progress, read_record

# Of the warnings, these mean lost training. The others are things that users do on purpose, or leftovers.
_HARMFUL = ("collapse", "torn-save", "zero-run")


def harm_in(examination: Examination) -> list[Finding]:
    """The findings that make a state unhealthy. A NaN among the losses counts only if it is among the latest."""
    is_still_non_finite = Progress.of(examination.checkpoint).loss is None
    codes = (*_HARMFUL, "non-finite") if is_still_non_finite else _HARMFUL
    return [finding for finding in examination.findings if finding.is_error or finding.code in codes]


def entry_findings(entry: Entry) -> list[Finding]:
    """All that is wrong with an entry, errors first."""
    return [*_changes(entry), *findings_of(entry.location)]


def is_healthy(entry: Entry) -> bool:
    try:
        return bool(entry.location.files()) and not any(_changes(entry)) and not harm_in(examine(entry.location))
    except InputError:
        return False


def in_short(finding: Finding) -> str:
    return f"{Path(finding.damage.path).name}: {finding.damage.cause}"


def _changes(entry: Entry) -> Iterator[Finding]:
    record = read_record(entry.path)
    for suffix, receipt in record.files.items() if record else ():
        if not receipt.matches(path := entry.location.site.path(suffix)):
            cause = "the file has changed since it was kept" if path.exists() else "the file is missing"
            yield Finding("error", DamageError(path, "checksum", cause))
