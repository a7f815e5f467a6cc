"""95% confidence intervals that treat the sequence, not the token, as the unit of sampling."""

import math
from typing import NamedTuple

import numpy as np

_Z = 1.959964


class Estimate(NamedTuple):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


def _ratio_and_variance(totals: np.ndarray, sizes: np.ndarray) -> tuple[float, float]:
    value = float(totals.sum() / sizes.sum())
    n = np.count_nonzero(sizes)
    if n < 2:
        return value, math.inf
    return value, float(np.square(totals - value * sizes).sum() / sizes.sum() ** 2 * n / (n - 1))


def ratio(totals: np.ndarray, sizes: np.ndarray) -> Estimate:
    """The ratio of two sums over sequences, with the delta method's interval."""
    if not sizes.any():
        return Estimate(math.nan, math.nan, math.nan)
    value, variance = _ratio_and_variance(totals, sizes)
    return Estimate(value, value - _Z * math.sqrt(variance), value + _Z * math.sqrt(variance))


def proportion(hits: np.ndarray, sizes: np.ndarray) -> Estimate:
    """Wilson's interval, at the sample size that the spread between sequences shows to be effective."""
    if not sizes.any():
        return Estimate(math.nan, math.nan, math.nan)
    value, variance = _ratio_and_variance(hits, sizes)
    n = float(np.count_nonzero(sizes))
    if 0 < value < 1:
        n = max(1.0, min(value * (1 - value) / max(variance, 1e-300), float(sizes.sum())))
    centre = (value + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * math.sqrt(value * (1 - value) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Estimate(value, min(value, max(0.0, centre - half)), max(value, min(1.0, centre + half)))
