"""Where a value lies along a chart's side, and which values get a label."""

import math
from dataclasses import dataclass

import numpy as np

from ckpttool.tensor import Array

LARGEST = 1e150
"""Values are clipped to this size, so that their differences and ratios stay finite."""

_MARGIN = 0.04
_LOGARITHMIC_RATIO = 8
_SHORT_LABEL = 5


@dataclass(frozen=True)
class Tick:
    percent: float
    label: str


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_logarithmic: bool = False

    @classmethod
    def around(cls, low: float, high: float) -> "Axis":
        """With a margin, and logarithmic where the high values would flatten the low ones."""
        if low > 1 / LARGEST and high > _LOGARITHMIC_RATIO * low:
            factor = (high / low) ** _MARGIN
            return cls(low / factor, high * factor, is_logarithmic=True)
        margin = max(_MARGIN * (high - low), 1e-2 * abs(high), 1e-12)
        return cls(low - margin, high + margin)

    def share(self, values: Array | float) -> Array:
        """0 at the low end and 1 at the high one."""
        scale = np.log if self.is_logarithmic else np.asarray
        return np.asarray((scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low)))

    def value_ticks(self) -> list[Tick]:
        """From the top down, as SVG counts."""
        values = self._powers(most=7) if self.is_logarithmic else self._multiples(most=6)
        return [Tick(100 - self.percent(value), f"{value:.6g}") for value in values]

    def iteration_ticks(self, most: int) -> list[Tick]:
        """Fewer where the labels are long, as they are for a short stretch of a long run."""
        unit, suffix = (1e6, "M") if self.high >= 1e6 else (1e3, "k") if self.high >= 1e4 else (1, "")
        values = (value for value in self._multiples(most) if value == round(value))
        ticks = [Tick(self.percent(value), f"{value / unit:,.15g}{suffix}") for value in values]
        return ticks[::2] if any(len(tick.label) > _SHORT_LABEL for tick in ticks) else ticks

    def percent(self, value: float) -> float:
        return round(100 * float(self.share(value)), 2)

    def _multiples(self, most: int) -> list[float]:
        least = (self.high - self.low) / most
        steps = (digit * 10.0 ** math.floor(math.log10(least)) for digit in (1, 2, 5, 10, 20))
        step = next(step for step in steps if step >= least)
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def _powers(self, most: int) -> list[float]:
        exponents = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            candidates = (digit * 10.0**exponent for exponent in exponents for digit in digits)
            if len(values := [value for value in candidates if self.low <= value <= self.high]) <= most:
                break
        return values[:: math.ceil(len(values) / most)]
