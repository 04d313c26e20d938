"""The kinds of value that rules and stages take. Each is a type, annotated with its parser."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Annotated, Any, TypeAlias

import numpy as np

from ckpttool.errors import InputError
from ckpttool.options import boolean, integer, number

Parser: TypeAlias = Callable[[Any], Any]


@dataclass(frozen=True)
class Checked:
    """A dataclass whose fields go through the parsers that their types carry."""

    def __post_init__(self) -> None:
        for name, parse in self.parsers().items():
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, parse(given))
            except ValueError as error:
                raise InputError(f"{name} is {given!r}, but must be {error}.") from error

    @classmethod
    def parsers(cls) -> dict[str, Parser]:
        return {field.name: getattr(field.type, "__metadata__", [_as_it_is])[0] for field in fields(cls)}


def _as_it_is(given: Any) -> Any:
    return given


def _number_where(allowed: str, holds: Callable[[float], bool]) -> Parser:
    def parse(given: Any) -> float:
        with suppress(ValueError):
            if holds(value := number(-math.inf)(given)):
                return value
        raise ValueError(allowed)

    return parse


def _epsilon(given: Any) -> Any:
    if given is None or str(given).lower() == "auto":
        return None
    return _number_where("a number above 0, or auto", lambda value: value > 0)(given)


def _rates(given: Any) -> float | list[float] | dict[str, float]:
    rate = number(0)
    with suppress(ValueError):
        match _structure(given):
            case Mapping() as by_name:
                return {str(name): rate(each) for name, each in by_name.items()}
            case list() | tuple() as in_order:
                return list(map(rate, in_order))
            case single:
                return rate(single)
    raise ValueError('a number of at least 0, or one for each weight: [0.1, 0.02] or {"net/bias": 0.1, ...}')


def _axes(given: Any) -> dict[str, list[int]]:
    with suppress(ValueError):
        match _structure(given):
            case None:
                return {}
            case Mapping() as by_name if all(isinstance(axes, list | tuple) for axes in by_name.values()):
                return {str(name): list(map(integer(-64, 63), axes)) for name, axes in by_name.items()}
    raise ValueError('a list of axes for each weight to clip: {"net/weight": [0], ...}')


def _structure(given: Any) -> Any:
    """A list or a map is typed as JSON."""
    if isinstance(given, str) and given.lstrip().startswith(("[", "{")):
        return json.loads(given)
    return given.tolist() if isinstance(given, np.ndarray) else given


Flag = Annotated[bool, boolean]
Steps = Annotated[int, integer(0)]
Limit = Annotated[float, number(0)]
Positive = Annotated[float, _number_where("a number above 0", lambda value: value > 0)]
Beta = Annotated[float, _number_where("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Epsilon = Annotated[float | None, _epsilon]
Rates = Annotated[float | list[float] | dict[str, float], _rates]
Axes = Annotated[dict[str, list[int]], _axes]
KeptShare = Annotated[
    float, _number_where("the share of steps to keep: above 0, and 1 for all", lambda value: 0 < value <= 1)
]
# Elsewhere weight decay is a small number such as 0.01. Taken as a multiplier, that would erase a model in one step.
Multiplier = Annotated[
    float, _number_where("a multiplier from 0.5 to 1, such as 0.9999; 1 is no decay", lambda value: 0.5 <= value <= 1)
]
