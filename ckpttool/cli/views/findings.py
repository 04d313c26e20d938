"""Findings, for people and as JSON. Scripts depend on the keys."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from rich.text import Text

from ckpttool.cli.terminal import out, text
from ckpttool.health.findings import Finding

_SHOWN_PER_FILE = 3


def print_findings(findings: list[Finding], *, remedies: bool = True) -> None:
    """Grouped by file and code. A remedy is not repeated for the next group."""
    groups: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.code, _file(finding)].append(finding)
    next_remedies = [*(group[0].damage.remedy for group in groups.values()), None][1:]
    for ((severity, code, file), group), next_remedy in zip(groups.items(), next_remedies, strict=True):
        style = "bold red" if group[0].is_error else "yellow"
        out.print(Text.assemble((f"{severity} {code}", style), "  ", text(file, "bold")), soft_wrap=True)
        lines = [finding.damage.cause for finding in group[:_SHOWN_PER_FILE]]
        if hidden := len(group) - len(lines):
            lines.append(f"and {hidden:,} more tensors, which --json lists")
        for line in lines:
            out.print(text(f"  {line}"), soft_wrap=True)
        if remedies and group[0].damage.remedy != next_remedy:
            out.print(text(group[0].damage.remedy, "cyan"), soft_wrap=True)


def tally(findings: list[Finding]) -> str:
    errors = sum(finding.is_error for finding in findings)
    counts = {"error": errors, "warning": len(findings) - errors}
    return " and ".join(f"{count:,} {word}{'s' * (count != 1)}" for word, count in counts.items() if count)


def finding_document(finding: Finding) -> dict[str, Any]:
    return {
        "severity": finding.severity,
        "code": finding.code,
        "file": _file(finding),
        "path": str(finding.damage.path),
        "tensor": finding.damage.tensor,
        "message": finding.damage.cause,
        "remedy": finding.damage.remedy,
    }


def _file(finding: Finding) -> str:
    return Path(finding.damage.path).name or str(finding.damage.path)
