"""Role schemes side by side, and the rule that picks one."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from probes.result import Result
from probes.tensor_product.representation import TensorProduct

LEAST_EXPLAINED = 0.1
AS_GOOD = 0.99


@dataclass(frozen=True, eq=False)
class SchemeComparison(Result):
    """A row of `table` for each fit. `comparison[name]` is that scheme's widest fit.

    `best` has the fewest parameters among the fits that explain 99% as much held-out variance as
    any does. It is None if none explains a tenth.
    """

    table: pd.DataFrame
    best: TensorProduct | None
    fits: tuple[TensorProduct, ...] = field(repr=False)

    @staticmethod
    def of(fits: Sequence[TensorProduct]) -> "SchemeComparison":
        columns = ["scheme", "d_role", "n_parameters", "error", "substitution_accuracy"]
        table = pd.DataFrame([{name: getattr(fit, name) for name in columns} for fit in fits])
        enough = max(LEAST_EXPLAINED, AS_GOOD * (1 - table["error"].min()))
        good = [fit for fit in fits if 1 - fit.error >= enough]
        best = min(good, key=lambda fit: (fit.n_parameters, fit.error), default=None)
        return SchemeComparison(table.dropna(axis="columns", how="all"), best, tuple(fits))

    def __getitem__(self, scheme: str) -> TensorProduct:
        widest = {fit.scheme: fit for fit in self.fits}
        if scheme not in widest:
            raise ValueError(f"{scheme!r} was not compared; choose from: {', '.join(widest)}")
        return widest[scheme]

    def summary(self) -> str:
        if self.best is None:
            return f"No role scheme explains {LEAST_EXPLAINED:.0%} of the held-out variance"
        return f"The simplest good fit: {self.best.summary()}"

    def plot(self) -> go.Figure:
        """Variance explained and substitution accuracy, for each fit."""
        table = self.table
        names = table["scheme"].map(theme.text)
        if names.duplicated().any():
            names += ", width " + table["d_role"].astype(str)
        hover = [f"{size:,} parameters" for size in table["n_parameters"]]
        figure = go.Figure(go.Bar(x=names, y=1 - table["error"], name="variance explained", hovertext=hover))
        if "substitution_accuracy" in table:
            figure.add_bar(x=names, y=table["substitution_accuracy"], name="substitution accuracy")
        figure.update_layout(showlegend=True, yaxis_tickformat=".0%", xaxis_type="category")
        theme.reference_line(figure, 0, "the mean vector")
        return theme.style(figure, theme.text(self.summary()), "role scheme", "on held-out sequences")
