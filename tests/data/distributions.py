"""Checks of what many random draws look like together."""

from collections import Counter

import numpy as np
import pytest


def draws(function, *arguments, count=1000):
    random = np.random.default_rng(0)
    return np.array([function(*arguments, random) for _ in range(count)])


def assert_uniform(values, low, high, rounding=0):
    assert low - rounding <= values.min() and values.max() <= high + rounding
    shares = np.linspace(0, 1, 11)
    assert np.quantile(values, shares) == pytest.approx(low + shares * (high - low), abs=0.04 * (high - low))


def assert_shares(outcomes, expected):
    """Exactly these outcomes occur, each within four standard errors of its share."""
    counts = Counter(outcomes)
    assert counts.keys() == expected.keys()
    for outcome, share in expected.items():
        mean = share * counts.total()
        assert counts[outcome] == pytest.approx(mean, abs=4 * np.sqrt(mean * (1 - share)))
