"""A contact sheet: square pictures in a grid, with a heading over each column and a label beside each row."""

from collections.abc import Sequence

import cv2
import numpy as np

from ckpttool.tensor import Array
from ckpttool.text import printable

_SMALLEST_CELL = 128  # a heading needs this much room
_WIDEST_LABEL = 200
_GAP, _LINE = 4, 17
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
_PAPER, _INK = 32, (235, 235, 235)


def labelled_sheet(
    columns: Sequence[Sequence[Array]], headings: Sequence[Sequence[str]], labels: Sequence[str]
) -> Array:
    """Lay pictures out on one 8-bit BGR sheet. All are enlarged to the largest, without smoothing.

    Args:
        columns: Each column's pictures from the top: square, grey or BGR, with values in [0, 1].
        headings: The lines of text over each column.
        labels: The text beside each row. Text that is too wide loses its middle.
    """
    cell = max(_SMALLEST_CELL, *(len(column[0]) for column in columns))
    label_width, step = min(_WIDEST_LABEL, max(_width(printable(label)) for label in labels)), cell + _GAP
    left, top = label_width + 3 * _GAP, _LINE * max(map(len, headings)) + 2 * _GAP
    sheet = np.full((top + step * len(labels), left + step * len(columns), 3), _PAPER, np.uint8)
    for row, label in enumerate(labels):
        _write(sheet, label, _GAP, top + row * step + (cell + _LINE) // 2, label_width)
    for x, column, heading in zip(range(left, sheet.shape[1], step), columns, headings, strict=True):
        for number, line in enumerate(heading, 1):
            _write(sheet, line, x, number * _LINE, cell - _GAP)
        for y, picture in zip(range(top, len(sheet), step), column, strict=True):
            enlarged = cv2.resize(_to_8_bits(picture), (cell, cell), interpolation=cv2.INTER_NEAREST_EXACT)
            sheet[y : y + cell, x : x + cell] = np.atleast_3d(enlarged)
    return sheet


def to_png(picture: Array) -> bytes:
    """Encode a grey or BGR picture, which has 8 bits or values in [0, 1]."""
    return cv2.imencode(".png", _to_8_bits(picture))[1].tobytes()


def _to_8_bits(picture: Array) -> Array:
    return picture if picture.dtype == np.uint8 else (np.nan_to_num(picture).clip(0, 1) * 255).round().astype(np.uint8)


def _write(sheet: Array, text: str, x: int, baseline: int, width: int) -> None:
    """Draw text within `width`. Paths and file names differ most at their ends, so those are kept."""
    whole = printable(text)
    kept = range(min(len(whole), width), 0, -1)
    forms = (whole, *(f"{whole[: count // 3]}...{whole[count // 3 - count :]}" for count in kept))
    fitting = next((form for form in forms if _width(form) <= width), "")
    cv2.putText(sheet, fitting, (x, baseline), _FONT, _FONT_SCALE, _INK, 1, cv2.LINE_AA)


def _width(text: str) -> int:
    return int(cv2.getTextSize(text, _FONT, _FONT_SCALE, 1)[0][0])
