"""The chance of a wrong answer, as a function of the position and of how unusual the symbol counts are."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import brentq, minimize
from scipy.special import expit

Symbols = Int[np.ndarray, "batch pos"]
Features = Float[np.ndarray, "batch pos feature"]

_MOST_SYMBOLS, _WINDOW, _MOST_ROWS, _PENALTY = 6, 8, 12_000, 1.0
# A model that is out of its depth still does a little better than a blind guess.
_LOST = 0.8


@dataclass(frozen=True, eq=False)
class ErrorCurve:
    """A logistic curve that levels off at `ceiling`, the error rate of a model that is lost."""

    counted: Int[np.ndarray, " symbol"]
    mean: Float[np.ndarray, "pos count"]
    deviation: Float[np.ndarray, "pos count"]
    weights: Float[np.ndarray, " feature"]
    bias: float
    ceiling: float

    @classmethod
    def fit(
        cls, symbols: Symbols, margins: Float[np.ndarray, "batch pos"], blind_error: float
    ) -> "ErrorCurve":
        """A margin is the right answer's lead in logits.

        A good model makes too few errors to show a trend, so its near misses give the slopes.
        """
        counted = np.argsort(-np.bincount(symbols.ravel()), kind="stable")
        counted = counted[: 1 if len(counted) <= 2 else _MOST_SYMBOLS]
        counts = _counts(symbols, counted)
        mean, deviation = counts.mean(0), counts.std(0).clip(min=0.3)
        x = _features(counts, mean, deviation).reshape(margins.size, -1)
        wrong = margins.ravel() <= 0
        near = wrong | (margins.ravel() < np.median(margins) / 4 * (wrong.mean() < 0.02))
        ceiling = min(max(_LOST * blind_error, 1.02 * (margins <= 0).mean(0).max()), 1)
        if not near.any():
            return cls(counted, mean, deviation, np.zeros(x.shape[1]), -np.inf, ceiling)
        weights = _slopes(x, near, ceiling if near.sum() == wrong.sum() else 1)
        scores = x @ weights
        # Half an error is added, since none in a sample does not mean none at all.
        rate = min((wrong.sum() + 0.5) / len(x) / ceiling, 0.999)
        bias = brentq(lambda b: expit(scores + b).mean() - rate, -scores.max() - 30, -scores.min() + 30)
        return cls(counted, mean, deviation, weights, bias, ceiling)

    def __call__(self, symbols: Symbols) -> Float[np.ndarray, "batch pos"]:
        """For inputs no longer than those it was fitted to."""
        size = symbols.shape[1]
        x = _features(_counts(symbols, self.counted), self.mean[:size], self.deviation[:size])
        return np.asarray(self.ceiling * expit(x @ self.weights + self.bias))


def _counts(symbols: Symbols, counted: np.ndarray) -> Float[np.ndarray, "batch pos count"]:
    """Each symbol's count so far, and in the latest few places."""
    totals = (symbols[..., None] == counted).cumsum(1, dtype=np.float32)
    earlier = np.pad(totals, ((0, 0), (_WINDOW, 0), (0, 0)))[:, : symbols.shape[1]]
    return np.concatenate([totals, totals - earlier], -1)


def _features(counts: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> Features:
    z = (counts - mean) / deviation
    places = np.broadcast_to(np.arange(1, z.shape[1] + 1, dtype=np.float32)[:, None], (*z.shape[:2], 1))
    # Half the square is about minus the log of how often training met a count. A model may fail on one side.
    rarity = np.square(np.concatenate([z.clip(min=0), z.clip(max=0)], -1)) / 2
    return np.concatenate([rarity, np.log(places), np.sqrt(places)], -1)


def _slopes(x: Float[np.ndarray, "row feature"], marked: np.ndarray, ceiling: float) -> np.ndarray:
    """Maximum likelihood, on a thinned sample that keeps the rarer outcome whole."""
    rows = [np.flatnonzero(marked == side) for side in (False, True)]
    kept = [np.random.default_rng(0).permutation(r)[:_MOST_ROWS] for r in rows]
    weight = np.concatenate(
        [np.full(len(k), len(r) / max(len(k), 1)) for r, k in zip(rows, kept, strict=True)]
    )
    chosen = np.concatenate(kept)
    design, y = np.column_stack([x[chosen] - x.mean(0), np.ones(len(chosen))]), marked[chosen]
    penalty, scale = np.append(np.full(x.shape[1], _PENALTY), 0), marked.sum()

    def loss(w: np.ndarray) -> tuple[float, np.ndarray]:
        s = expit(design @ w).clip(1e-12, 1 - 1e-9)
        likelihood = np.where(y, ceiling * s, 1 - ceiling * s)
        slope = np.where(y, s - 1, ceiling * s * (1 - s) / likelihood)
        total = penalty @ w**2 / 2 - weight @ np.log(likelihood)
        return total / scale, (design.T @ (weight * slope) + penalty * w) / scale

    start = np.append(np.zeros(x.shape[1]), np.log(marked.mean()))
    return np.asarray(minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 100}).x[:-1])
