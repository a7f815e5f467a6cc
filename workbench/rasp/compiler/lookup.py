"""Any table as one layer of ReLU units.

Each combination of open gates has a staircase along the scalars, with a step wherever the entry changes.
Combinations that differ only in an input which the entry does not depend on share their staircase.
A step is ReLU(a) − ReLU(a − 1), which is flat on both sides, so errors in the inputs are not passed on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.models.affine import Affine, concat
from workbench.rasp.compiler.codes import EPSILON, ValueCode
from workbench.rasp.tables import UNDEFINED

# The inputs nearest to a step give a = −0.5 and a = 1.5. Half of that slack is held in reserve.
TOLERANCE = 0.25
ANY_GATE = -1


@dataclass(frozen=True, eq=False)
class Staircases:
    """A row per step, from the entry `before` to `after`. A staircase starts from -1, which is nothing."""

    inputs: Sequence[ValueCode]
    scales: np.ndarray
    gates: np.ndarray
    threshold: np.ndarray
    gain: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def __len__(self) -> int:
        return len(self.gain)

    @property
    def _height(self) -> np.ndarray:
        """A bound on each step's `a`, whatever the gates."""
        reach = self.scales @ [code.reach for code in self.inputs]
        return self.gain * (reach + np.abs(self.threshold)) + 2

    @property
    def _rounding(self) -> np.ndarray:
        return 4 * EPSILON * self._height * (3 + sum(1 / code.shortfall for code in self.inputs))

    @property
    def is_exact(self) -> bool:
        """Whether every input stays on the flat of every step."""
        scalars = self.scales @ [code.scalar_error for code in self.inputs]
        gates = sum(code.gate_error / code.shortfall for code in self.inputs)
        return bool((self.gain * scalars + self._height * gates + self._rounding < TOLERANCE).all())

    def error(self, rises: np.ndarray) -> float:
        """The rounding error of the output, given each step's size. One staircase is active at a time."""
        staircase = np.unique(self.gates, axis=0, return_inverse=True)[1].reshape(-1)
        return float(np.bincount(staircase, self._rounding * rises).max())

    def units(self, real: Affine) -> Affine:
        """The pre-activations: `a` and `a − 1` for each step in turn. All are negative where `real` is 0."""
        height = self._height
        offset = np.where(self.gain > 0, 0.5 - self.gain * self.threshold, 1.5) - height
        vectors, weights = [real], [height[None]]
        for code, scale, gate in zip(self.inputs, self.scales, self.gates.T, strict=True):
            accepted = (np.arange(code.gates.width)[:, None] == gate) | (gate == ANY_GATE)
            offset -= height / code.shortfall
            vectors += [code.gates, code.scalar]
            weights += [accepted * height / code.shortfall, scale * self.gain[None]]
        pairs = np.concatenate(weights).repeat(2, axis=1)
        return concat(*vectors) @ pairs + np.stack([offset, offset - 1], 1).reshape(-1)


def staircases(inputs: Sequence[ValueCode], table: np.ndarray) -> Staircases:
    """The steps for a table with an axis per input. Several orders of the scalars are tried."""
    scalars = [number for number, code in enumerate(inputs) if np.ptp(code.point_of) > 0]
    orders = [scalars[start:] + scalars[:start] for start in range(max(1, len(scalars)))]
    gates = _gates(inputs, table)
    return min((_steps(inputs, table, gates, _scales(inputs, order)) for order in orders), key=len)


def _gates(inputs: Sequence[ValueCode], table: np.ndarray) -> np.ndarray:
    """The gate of each input that each entry needs, as `[input, entry]`: any, where it changes nothing.

    `where(c, a, b)` then takes a step for each a and each b, and not for each pair of them.
    """
    gates = np.stack(
        [code.gate_of[values] for code, values in zip(inputs, np.indices(table.shape), strict=True)]
    )
    along_stairs = tuple(axis for axis, code in enumerate(inputs) if np.ptp(code.point_of) > 0)
    # One merge can block another, so the inputs with most values go first.
    for axis, code in sorted(enumerate(inputs), key=lambda pair: -len(pair[1].gate_of)):
        # Only a whole gate counts for one: a head's shares may be open together.
        if axis not in along_stairs and code.shortfall == 1:
            # Entries merge only if they have merged alike so far, so that each stays in one staircase.
            compared = np.stack([table, *np.delete(gates, axis, 0)])
            alike = (
                (compared == compared.take([0], axis + 1)).all(0).all((axis, *along_stairs), keepdims=True)
            )
            gates[axis] = np.where(alike, ANY_GATE, gates[axis])
    return gates.reshape(table.ndim, -1)


def _scales(inputs: Sequence[ValueCode], order: Sequence[int]) -> np.ndarray:
    """Weights that merge the scalars into one, as the digits of a number."""
    scales, span = np.zeros(len(inputs)), 0.0
    for number in order:
        points = np.unique(inputs[number].point_of)
        scales[number] = (span + 1) / np.diff(points).min()
        span += scales[number] * np.ptp(points)
    return scales


def _steps(
    inputs: Sequence[ValueCode], table: np.ndarray, gates: np.ndarray, scales: np.ndarray
) -> Staircases:
    cases = list(zip(inputs, np.indices(table.shape).reshape(table.ndim, -1), strict=True))
    points = scales @ np.stack([code.point_of[values] for code, values in cases])
    order = np.lexsort([points, *gates])
    gates, points, after = gates.T[order], points[order], table.reshape(-1)[order]
    starts = np.r_[True, (gates[1:] != gates[:-1]).any(1)]
    before, previous = np.where(starts, UNDEFINED, np.roll(after, 1)), np.roll(points, 1)
    # Points that coincide get a gain that `is_exact` rejects.
    gain = np.where(starts, 0, 2 / np.maximum(points - previous, EPSILON))
    columns = gates, (points + previous) / 2, gain, before, after
    return Staircases(inputs, scales, *(column[before != after] for column in columns))
