"""How a variable is written in the residual stream."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.models.affine import Affine
from workbench.rasp.tables import UNDEFINED

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class ValueCode:
    """Value c is written by opening the gate `gate_of[c]`, and setting the scalar to `point_of[c]`.

    A one-hot code is all gates, and a number is one gate and a scalar. A mean that may instead be a default
    such as None has both. A variable is undefined where no gate is fully open, or its scalar is under
    `floor`.
    """

    encoding: str
    gates: Affine
    gate_of: np.ndarray
    scalar: Affine
    point_of: np.ndarray
    gate_error: float = 0.0
    """A bound on the rounding error, summed over the gates."""
    scalar_error: float = 0.0
    shortfall: float = 1.0
    """The least by which a gate that is not fully open falls short of 1."""
    floor: float = -np.inf

    @property
    def reach(self) -> float:
        return float(np.abs(self.point_of).max())

    def read(self, resid: Float[Tensor, "batch pos d_model"]) -> Int[Tensor, "batch pos"]:
        """The code of the value at each position, or -1."""
        share, gate = _apply(self.gates, resid).max(-1)
        scalar = _apply(self.scalar, resid)
        distance = (scalar - torch.from_numpy(self.point_of)).abs()
        nearest = distance.where(gate[..., None] == torch.from_numpy(self.gate_of), torch.inf).argmin(-1)
        return nearest.where((share > 1 - self.shortfall / 2) & (scalar[..., 0] > self.floor), UNDEFINED)


def _apply(vector: Affine, resid: Tensor) -> Tensor:
    start = vector.bias.expand(*resid.shape[:-1], -1)
    return sum((resid[..., source.span] @ matrix for source, matrix in vector.terms.items()), start)
