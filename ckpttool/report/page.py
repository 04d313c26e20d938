"""Filling in the templates."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC
from hashlib import sha256
from importlib import resources
from pathlib import Path

from rich.filesize import decimal

import ckpttool
from ckpttool.checkpoint import Checkpoint
from ckpttool.health.findings import Finding, grouped, tally
from ckpttool.report import curves, histograms
from ckpttool.report.privacy import without_folders
from ckpttool.store.catalog import Entry
from ckpttool.text import printable

_CHARACTERS = 400


@dataclass(frozen=True)
class Subject:
    """What a page is about. `checkpoint` has what could be read."""

    path: Path
    format: str | None
    """As a reader should see it."""
    checkpoint: Checkpoint
    findings: list[Finding]
    non_finite: Mapping[str, int] = field(default_factory=dict)
    """By part."""
    optimizers: Mapping[str, object] = field(default_factory=dict)
    """By part, each with its `rules`, `step` and `has_averages`."""
    weights: Sequence[histograms.PartValues] = ()
    history: Sequence[Entry] = ()
    pictures: Sequence[str] = ()
    ref: str | None = None
    """Which entry of the history of `path` is shown, if not its present state."""


def render(subject: Subject) -> str:
    import jinja2  # no other command needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": lambda number: "unknown" if number is None else f"{number:,}",
        "figure": _figure,
        "size": decimal,
        "private": lambda value: without_folders(str(value)),
        "local": lambda text: without_folders(text, subject.path),
    }
    environment.globals |= {"GRID": curves.GRID, "BINS": histograms.BINS, "HEIGHT": histograms.HEIGHT}
    style = (resources.files(__package__) / "templates" / "page.css").read_text("utf-8")
    return environment.get_template("page.html").render(
        vars(subject),
        file_name=subject.path.name or subject.path.resolve().name,
        groups=grouped(subject.findings),
        tally=tally(subject.findings),
        curves=curves.loss_curves(subject.checkpoint),
        style=style,
        style_digest=b64encode(sha256(style.encode()).digest()).decode(),
        SHOWN_PARTS=histograms.SHOWN_PARTS,
        UTC=UTC,
        version=ckpttool.__version__,
    )


def _figure(number: float | None, digits: int = 3) -> str:
    return "–" if number is None else f"{number:.{digits}g}"


def _shown(value: object) -> object:
    """Every value passes here before it is escaped, so that no file can make a page long or reverse its text."""
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    return printable(text[:_CHARACTERS]) + "…" * (len(text) > _CHARACTERS)
