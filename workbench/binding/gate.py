"""W_hz rebuilt from fitted fillers and roles.

If W_hz finds the next role, it should read which roles are filled, whatever fills them. So each row is
made a combination of the fit's bias and of mean filler ⊗ role, for each role.
"""

import copy
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes import ROLE_SCHEMES, Result, theme
from workbench.binding.bars import accuracy_bars
from workbench.binding.splits import all_right
from workbench.binding.states import EncoderStates, Schemes, random_rotation
from workbench.errors import Unsupported
from workbench.models.gru import GRUEncoderDecoder
from workbench.task import Task, answers

CONTROLS = 3
_AS_GOOD = 0.05
# Roles that always occur together give the same direction, up to the fit's small ridge.
_NEGLIGIBLE = 1e-3


@dataclass(frozen=True, eq=False)
class RebuiltGate(Result):
    """Whole-sequence accuracy on test sequences with W_hz rebuilt from each scheme's `rank` directions.

    `control` is the mean over random rotations of those directions, with the coefficients fitted in the
    same way. `intact` is the model's own accuracy, and `removed` that with W_hz at zero.
    """

    table: pd.DataFrame
    intact: float
    removed: float

    def summary(self) -> str:
        near_best = self.table[self.table["accuracy"] >= self.table["accuracy"].max() - _AS_GOOD]
        best = near_best.loc[near_best["rank"].idxmin()]
        return (
            f"W_hz rebuilt from {best['rank']} directions of {best['scheme']} roles keeps "
            f"{best['accuracy']:.0%} of sequences right, and from random ones {best['control']:.0%}"
        )

    def plot(self) -> go.Figure:
        names = {"accuracy": "filler ⊗ role", "control": "random, of equal rank"}
        table = self.table.rename(columns=names)
        table["scheme"] += " (" + table["rank"].astype(str) + ")"
        table = table.melt("scheme", list(names.values()), "directions", "accuracy")
        figure = accuracy_bars(table, "scheme", "directions", {names["control"]: theme.GREY})
        figure.add_scatter(
            x=table["scheme"].map(theme.text), y=[self.removed] * len(table), name="W_hz at zero",
            mode="lines", line={"dash": "dash", "color": theme.INK, "width": 1.2},
        )  # fmt: skip
        return theme.style(figure, theme.text(self.summary()), "role scheme (rank)", "sequences right")


@torch.no_grad()
def rebuild_gate(model: nn.Module, task: Task, schemes: Schemes = ROLE_SCHEMES) -> RebuiltGate:
    """Replace the encoder's W_hz in a copy of the model, once for each scheme and control."""
    if not isinstance(model, GRUEncoderDecoder):
        raise Unsupported(f"this analysis needs a GRU encoder-decoder of ours, not a {type(model).__name__}")
    seen, edited = EncoderStates(model, task), copy.deepcopy(model)
    original = model.encoder.W_hz.cpu().double()
    # The gate reads every state but a sequence's last.
    read = seen.states[:, :-1][seen.mask[:, 1:] & ~seen.held_out[:, None]].double()
    moments = read.T @ read

    def accuracy(W_hz: Tensor) -> float:
        edited.encoder.W_hz.copy_(W_hz)
        return float(all_right(answers(edited, task, seen.test), seen.test).double().mean())

    rows = []
    for fit in seen.fits(schemes):
        basis = _span(torch.cat([fit.bindings.mean(0), fit.bias[None]]).double())
        turned = [basis @ random_rotation(basis, seed) for seed in range(CONTROLS)]
        ours, *controls = (
            accuracy(_nearest(original, directions, moments)) for directions in (basis, *turned)
        )
        rows.append(
            {"scheme": fit.scheme, "rank": len(basis), "accuracy": ours, "control": sum(controls) / CONTROLS}
        )
    return RebuiltGate(pd.DataFrame(rows), accuracy(original), accuracy(torch.zeros_like(original)))


def _span(vectors: Float[Tensor, "vector d"]) -> Float[Tensor, "rank d"]:
    _, sizes, directions = torch.linalg.svd(vectors, full_matrices=False)
    return directions[sizes > _NEGLIGIBLE * sizes[0]]


def _nearest(
    matrix: Float[Tensor, "d d"], basis: Float[Tensor, "rank d"], moments: Float[Tensor, "d d"]
) -> Float[Tensor, "d d"]:
    """The matrix with rows in the span of `basis` that acts most like `matrix` on states of these moments."""
    return matrix @ moments @ basis.T @ torch.linalg.pinv(basis @ moments @ basis.T, hermitian=True) @ basis
