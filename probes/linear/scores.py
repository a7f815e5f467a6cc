"""Score fits on the held-out rows, and score the controls that see no activations at all."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes import intervals
from probes.intervals import Estimate
from probes.linear import data
from probes.linear.data import Target, read_rows
from probes.linear.fits import Fit
from probes.precision import precise


class _Tally:
    """Adds up, for each test sequence, the hits or the squared errors of predictions of one target."""

    def __init__(self, target: Target, n_sequences: int) -> None:
        self.target = target
        self.totals, self.sizes = precise(target.test.new_zeros(2, n_sequences))
        self.centre = target.test.mean(0) if target.classes is None else None

    def add(self, place: slice, sequences: Int[Tensor, " row"], predictions: Tensor) -> None:
        truth = self.target.test[place]
        if self.centre is None:
            total = precise(predictions == truth)
            size = torch.ones_like(total)
        else:
            total, size = (precise(truth - guess).square().sum(1) for guess in (predictions, self.centre))
        self.totals.scatter_add_(0, sequences.to(total.device), total)
        self.sizes.scatter_add_(0, sequences.to(total.device), size)

    def estimate(self) -> Estimate:
        """Accuracy, or R² with the outputs weighted by their variance."""
        totals, sizes = self.totals.cpu().numpy(), self.sizes.cpu().numpy()
        tested = (sizes > 0) | (totals > 0)
        if self.centre is None:
            return intervals.proportion(totals[tested], sizes[tested])
        unexplained = intervals.ratio(totals[tested], sizes[tested])
        return Estimate(
            1 - unexplained.value, 1 - unexplained.high, float(np.minimum(1, 1 - unexplained.low))
        )


def score_fits(
    activations: Float[Tensor, "sequence pos ..."],
    rows: Int[Tensor, " row"],
    targets: Sequence[Target],
    fits: Sequence[Fit],
    name: str,
) -> list[Estimate]:
    """Score every fit in one pass over the test rows."""
    n_sequences, length = activations.shape[:2]
    weight, bias = torch.cat([fit.weight for fit in fits]), torch.cat([fit.bias for fit in fits])
    tallies = [_Tally(target, n_sequences) for target in targets]
    witness = weight.new_zeros(())
    for place, x in read_rows(activations, rows, len(weight)):
        outputs = torch.addmm(bias, x, weight.T)
        # Turns NaN with any activation that is not finite, which argmax would hide.
        witness += (outputs[:, 0] * 0).sum()
        sequences = (rows[place] // length).long()
        for tally, own in zip(tallies, outputs.split([len(fit.bias) for fit in fits], 1), strict=True):
            tally.add(place, sequences, own if tally.target.classes is None else own.max(1).indices)
    if witness.isnan():
        raise ValueError(f"{name} hold NaN or infinite values")
    return [tally.estimate() for tally in tallies]


def score_lookup(
    key_of: Callable[[Tensor], Tensor],
    n_keys: int,
    train: Tensor,
    test: Tensor,
    target: Target,
    grid: torch.Size,
) -> Estimate:
    """Score the best guess from a key alone, such as the token: its commonest class, or its mean.

    A key that no training row has gets the guess for all rows together.
    """
    labels = zip(train.split(data.LABEL_PIECE), target.train.split(data.LABEL_PIECE), strict=True)
    pieces = ((key_of(rows).long(), values) for rows, values in labels)
    guesses = (_means if target.classes is None else _commonest)(pieces, n_keys, target)
    tally = _Tally(target, grid[0])
    for start in range(0, len(test), data.LABEL_PIECE):
        place = slice(start, start + data.LABEL_PIECE)
        tally.add(place, (test[place] // grid[1]).long(), guesses.index_select(0, key_of(test[place])))
    return tally.estimate()


def _means(
    pieces: Iterable[tuple[Tensor, Tensor]], n_keys: int, target: Target
) -> Float[Tensor, "key output"]:
    origin = target.train[0]
    sums, counts = origin.new_zeros(n_keys, target.width), origin.new_zeros(n_keys, 1)
    for keys, values in pieces:
        sums += torch.zeros_like(sums).index_add_(0, keys, values - origin)
        counts += keys.bincount(minlength=n_keys)[:, None]
    return origin + torch.where(counts > 0, sums / counts, sums.sum(0) / counts.sum())


def _commonest(pieces: Iterable[tuple[Tensor, Tensor]], n_keys: int, target: Target) -> Int[Tensor, " key"]:
    """Counts only the pairs that occur: a table of all would be vocabulary × classes."""
    width = target.width
    pairs, counts = data.counted((keys * width + values for keys, values in pieces), n_keys * width)
    keys, classes = pairs // width, pairs % width
    overall = counts.new_zeros(width).index_add_(0, classes, counts).argmax()
    # One number ranks by count, and then prefers the lower class.
    best = counts.new_zeros(n_keys).scatter_reduce_(0, keys, counts * width + (width - 1 - classes), "amax")
    return torch.where(best > 0, width - 1 - best % width, overall)
