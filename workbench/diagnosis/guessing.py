"""The baseline that a model must beat: the commonest answer, looked up from other sequences."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from workbench.task import UNSCORED

Grid = Int[np.ndarray, "batch out"]


def commonest(keys: np.ndarray, values: np.ndarray, default: np.ndarray) -> Int[np.ndarray, " key"]:
    """The value that each key has most often, or `default[key]` for a key that never occurs."""
    width, best = values.max(initial=0) + 1, default.copy()
    cells, counts = np.unique(keys * width + values, return_counts=True)
    cells = cells[counts.argsort()]
    best[cells // width] = cells % width
    return best


def best_guesses(truth: Grid, clues: Iterable[Grid]) -> Grid:
    """Guesses from the most telling of some clues. Each half of the sequences is guessed from the other."""
    half = len(truth) // 2
    folds = (slice(half, None), slice(half)), (slice(half), slice(half, None))

    def guesses(keys: Grid) -> Grid:
        unseen, known = np.zeros(keys.max() + 1, dtype=truth.dtype), truth != UNSCORED
        tables = [commonest(keys[fit][known[fit]], truth[fit][known[fit]], unseen) for fit, _ in folds]
        return np.concatenate([table[keys[use]] for table, (_, use) in zip(tables, folds, strict=True)])

    return max(map(guesses, clues), key=lambda guess: (guess == truth).sum())


def blind_guesses(truth: Grid) -> Grid:
    """What is best to say without reading the input: one class, or one class at each position."""
    places = np.broadcast_to(np.arange(truth.shape[1]), truth.shape)
    # Counted on this sample, so that no constant answer can beat it by luck.
    constant = np.full_like(truth, np.bincount(truth[truth != UNSCORED]).argmax())
    return max(constant, best_guesses(truth, [places]), key=lambda guess: (guess == truth).sum())
