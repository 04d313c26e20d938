"""How far apart two tensors are, in one streaming pass in float64."""

import math
from dataclasses import dataclass

import numpy as np

from ckpttool.arithmetic.pairing import in_step, wide_type
from ckpttool.tensor import Array, DType, Tensor

# OpenBLAS gives a product of over 10,000 values to threads that spin, which is many times slower beside a training run.
_ROW = 8192


@dataclass(frozen=True)
class Distance:
    """From a to b, over the places where both are finite. The sum of two is that of their values end to end."""

    differs: bool = False
    largest_difference: float = 0.0
    non_finite: int = 0
    """How many places differ because one side is NaN or infinite. The same NaN on both sides is no difference."""
    a_squared: float = 0.0
    b_squared: float = 0.0
    product: float = 0.0
    change_squared: float = 0.0

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            self.differs or other.differs,
            max(self.largest_difference, other.largest_difference),
            self.non_finite + other.non_finite,
            self.a_squared + other.a_squared,
            self.b_squared + other.b_squared,
            self.product + other.product,
            self.change_squared + other.change_squared,
        )

    @property
    def relative_l2(self) -> float:
        """‖b − a‖ / ‖a‖, which is infinite for any change from all zeros."""
        if not self.a_squared:
            return math.inf if self.change_squared else 0.0
        return math.sqrt(self.change_squared / self.a_squared)

    @property
    def cosine(self) -> float:
        """NaN if either side is all zeros."""
        are_equal = self.a_squared == self.b_squared  # then the roots would only add rounding
        lengths = self.a_squared if are_equal else math.sqrt(self.a_squared) * math.sqrt(self.b_squared)
        return float(np.clip(self.product / lengths, -1, 1)) if lengths else math.nan


@np.errstate(over="ignore", invalid="ignore")
def distance(a: Tensor, b: Tensor) -> Distance:
    wide = wide_type([a, b])
    return sum((_of_blocks(x, y, wide) for x, y in in_step([a, b])), Distance())


def _of_blocks(a: Array, b: Array, wide: DType) -> Distance:
    x = a.astype(wide)
    a_squared = _dot(x, x)
    if a.dtype == b.dtype and a[0] == b[0] and math.isfinite(a_squared) and np.array_equal(a, b):
        return Distance(a_squared=a_squared, b_squared=a_squared, product=a_squared)
    y = b.astype(wide)
    b_squared, non_finite = _dot(y, y), 0
    if not math.isfinite(a_squared + b_squared):
        is_finite = np.isfinite(x) & np.isfinite(y)
        non_finite = int(np.count_nonzero(~(is_finite | (x == y) | (np.isnan(x) & np.isnan(y)))))
        x, y = x[is_finite], y[is_finite]
        a_squared, b_squared = _dot(x, x), _dot(y, y)
    product = _dot(x, y)
    change = np.abs(np.subtract(y, x, out=y), out=x).real
    largest = float(change.max(initial=0))
    # Two large integers may be the same float64.
    are_integers = a.dtype.kind in "iu" and b.dtype.kind in "iu"
    differs = not np.array_equal(a, b) if are_integers else bool(largest or non_finite)
    return Distance(differs, largest, non_finite, a_squared, b_squared, product, _dot(change, change))


def _dot(x: Array, y: Array) -> float:
    whole = x.size - x.size % _ROW
    rows = x[:whole].conj().reshape(-1, 1, _ROW) @ y[:whole].reshape(-1, _ROW, 1)
    return float((rows.sum() + np.vdot(x[whole:], y[whole:])).real)
