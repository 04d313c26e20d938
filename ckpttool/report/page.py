"""Rendering the report's HTML from the templates, with the user's folders hidden and any pictures embedded."""

import os
import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from hashlib import sha256
from importlib import resources
from itertools import islice
from pathlib import Path

import numpy as np
from rich.filesize import decimal

import ckpttool
from ckpttool.checkpoint import Checkpoint
from ckpttool.errors import DamageError
from ckpttool.report import curves, histograms
from ckpttool.store import Entry
from ckpttool.tensor import Array, Tensor
from ckpttool.text import printable
from ckpttool.verification.findings import Finding, grouped, tally

_MAX_CHARACTERS = 400  # of any one value on the page

# The folders of an absolute path: from a root, drive, network share or home folder up to the last separator.
# It does not match a URL's path, `a/b` or `a / b`.
_FOLDERS = re.compile(
    r"""(?<![\w/\\.~*<-])
        (?:file:/+|[A-Za-z]:[/\\]|\\\\|~\w*[/\\]|/(?![/\s]))
        (?:(?:[^/\\"'`<>\n]|'(?=\w)){0,255}[/\\])+""",
    re.VERBOSE,
)
_QUOTED_APOSTROPHE = "'\"'\"'"  # an apostrophe inside a quoted shell argument

_MAX_STRIPS = 8
_SAMPLES_PER_STRIP = 4
_THUMBNAIL_SIDE = 160
_CHANNELS = (1, 3)


@dataclass(frozen=True)
class Subject:
    """Everything that a report shows. The templates get each attribute as a variable.

    Attributes:
        path: The path of the checkpoint.
        format: The format's name for display, if known.
        checkpoint: As much of the checkpoint as could be read.
        findings: What `verify` found.
        non_finite: The number of NaN and infinite values, by part.
        optimizers: A summary of each optimizer, with `rules`, `step` and `has_averages`, by part.
        weights: The statistics and histograms of each network.
        history: The entries of the model's history.
        pictures: The result of `preview_strips`, if the user asked for pictures.
        ref: The history entry that is shown, or None for the model's current state.
    """

    path: Path
    format: str | None
    checkpoint: Checkpoint
    findings: list[Finding]
    non_finite: Mapping[str, int] = field(default_factory=dict)
    optimizers: Mapping[str, object] = field(default_factory=dict)
    weights: Sequence[histograms.PartValues] = ()
    history: Sequence[Entry] = ()
    pictures: Sequence[str] = ()
    ref: str | None = None


def render(subject: Subject) -> str:
    """Return the report as HTML."""
    import jinja2  # imported here, as no other command needs it

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_sanitize,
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
    style = report_style()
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


def report_style() -> str:
    """Return the report's style sheet, on which the page of a run builds."""
    return (resources.files(__package__) / "templates" / "page.css").read_text("utf-8")


def _figure(number: float | None, digits: int = 3) -> str:
    return "–" if number is None else f"{number:.{digits}g}"


def _sanitize(value: object) -> object:
    """Truncate a value and escape its control characters. Jinja calls this on every value before HTML escaping.

    So text from a file can neither bloat the page nor reverse the direction of writing.
    """
    if hasattr(value, "__html__"):
        return value
    text = str(value)
    return printable(text[:_MAX_CHARACTERS]) + "…" * (len(text) > _MAX_CHARACTERS)


def without_folders(text: str, model: Path | None = None) -> str:
    """Remove the folders from the paths in `text`, so that a shared report does not reveal them.

    Paths in the folder that holds `model` become relative to it. Other absolute paths keep only their last component.
    """
    for folder in (model.parent, model.resolve().parent) if model else ():
        text = _relative_to(folder, text) if folder.name else text
    return _FOLDERS.sub("…/", text)


def _relative_to(folder: Path, text: str) -> str:
    """Make the paths in `text` relative to `folder`.

    A path to the folder itself becomes the folder's name, since it stands for the model when one of its files was
    given.
    """
    spelling = re.escape(str(folder)).replace("'", f"(?:{_QUOTED_APOSTROPHE}|')")
    pattern = rf"""(?<![^\s"'`]){spelling}(?:({re.escape(os.sep)})|(?=[\s"'`]))"""
    return re.sub(pattern, lambda match: "" if match[1] else folder.name, text)


def preview_strips(previews: object) -> list[str]:
    """Return a base64 JPEG for each array of pictures in the preview batch, with its first samples side by side."""
    return list(map(_jpeg_strip, islice(_picture_batches(previews), _MAX_STRIPS)))


def _picture_batches(value: object) -> Iterator[Array]:
    """Yield the first samples of each array of pictures, channel-last.

    DeepFaceLab stores them channel-first or channel-last, depending on the device that trained.
    """
    if isinstance(value, list | tuple):
        for item in value:
            yield from _picture_batches(item)
    elif isinstance(value, Tensor) and value.is_float and value.size and len(value.shape) == 4:
        with suppress(DamageError):  # the findings already report it
            if value.shape[3] in _CHANNELS:
                yield value.read()[:_SAMPLES_PER_STRIP]
            elif value.shape[1] in _CHANNELS:
                yield value.read()[:_SAMPLES_PER_STRIP].transpose(0, 2, 3, 1)


def _jpeg_strip(batch: Array) -> str:
    import cv2  # imported here, as it is slow

    pixels = (np.nan_to_num(np.hstack(list(batch)).astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
    resized = cv2.resize(pixels, (_THUMBNAIL_SIDE * len(batch), _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
    return b64encode(cv2.imencode(".jpg", resized)[1].tobytes()).decode()
