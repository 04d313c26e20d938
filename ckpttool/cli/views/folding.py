"""Numbered blocks that are alike, listed once: `layer.0.w` to `layer.5.w` become `layer.{0-5}.w`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TypeAlias

from ckpttool import limits

Row: TypeAlias = tuple[str, tuple[str, ...]]
"""A name, and the cells that describe it."""

_STEP = re.compile(r"[^./]*[./]")
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})([./])", re.DOTALL)


def folded(rows: Iterable[Row], depth: int = 0) -> list[Row]:
    inside: defaultdict[str, list[Row]] = defaultdict(list)
    for name, cells in rows:
        step = match[0] if depth < limits.NESTING and (match := _STEP.match(name)) else ""
        inside[step].append((name.removeprefix(step), cells))
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for step, members in inside.items():
        match = _NUMBERED.fullmatch(step)
        alike[(match[1], match[3], frozenset(members)) if match else step].append(step)
    return [
        (label + rest, cells)
        for steps in alike.values()
        for label in _labels(steps)
        for rest, cells in (folded(inside[steps[0]], depth + 1) if label else inside[""])
    ]


def _labels(steps: list[str]) -> list[str]:
    matches = [match for match in map(_NUMBERED.fullmatch, steps) if match]
    # A pair such as conv1 and conv2 is two layers, and no repeated block.
    if len(matches) < 2 or (len(matches) == 2 and matches[0][1]):
        return steps
    return [f"{matches[0][1]}{{{_ranges(sorted(int(match[2]) for match in matches))}}}{matches[0][3]}"]


def _ranges(numbers: Sequence[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
