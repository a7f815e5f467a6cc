"""What probing returns: one probe with its controls, or a table of many."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor

from probes import theme
from probes.intervals import Estimate
from probes.result import Result, error_bars

CONTROLS = ("majority", "shuffled", "token_only", "position_only", "untrained")
_AXIS = {"accuracy": "held-out accuracy", "r2": "held-out R²"}


def _shown(score: float, metric: str) -> str:
    return f"{score:.1%} accuracy" if metric == "accuracy" else f"R² = {score:z.3f}"


@dataclass(frozen=True, eq=False)
class Probe(Result):
    """A fitted linear probe. `score` is the accuracy or R² on held-out sequences, with a 95% `interval`.

    `weight` has one row for each of `classes`, or for each regression target. `estimates` holds the
    probe's and each control's score with its interval.
    """

    metric: str
    estimates: Mapping[str, Estimate]
    weight: Float[Tensor, "output features"]
    bias: Float[Tensor, " output"] = field(repr=False)
    classes: Int[Tensor, " output"] | None = field(repr=False)
    n_train: int
    n_test: int
    converged: bool

    @property
    def score(self) -> float:
        return self.estimates["probe"].value

    @property
    def interval(self) -> tuple[float, float]:
        return self.estimates["probe"][1:]

    @property
    def controls(self) -> dict[str, float]:
        return {name: estimate.value for name, estimate in self.estimates.items() if name != "probe"}

    @property
    def accuracy(self) -> float:
        if self.classes is None:
            raise AttributeError("a regression probe has no accuracy; use .r2, or give integer labels")
        return self.score

    @property
    def r2(self) -> float:
        if self.classes is not None:
            raise AttributeError("a classifier has no R²; use .accuracy, or pass regression=True")
        return self.score

    @property
    def table(self) -> pd.DataFrame:
        rows = [(name, *estimate) for name, estimate in self.estimates.items()]
        return pd.DataFrame(rows, columns=["source", "score", "low", "high"])

    @property
    def directions(self) -> Float[Tensor, "rank features"]:
        """An orthonormal basis of the subspace that the probe reads."""
        rows = self.weight if self.classes is None else self.weight - self.weight.mean(0)
        _, values, basis = torch.linalg.svd(rows, full_matrices=False)
        return basis[values > 1e-4 * values[0]][: len(rows) - (self.classes is not None)]

    def outputs(self, activations: Float[Tensor, "... features"]) -> Float[Tensor, "... output"]:
        """The probe's score for each class, or its regression outputs."""
        if activations.shape[-1] != self.weight.shape[1]:
            width = self.weight.shape[1]
            raise ValueError(f"the probe reads {width} features, but got shape {list(activations.shape)}")
        return activations.to(self.weight) @ self.weight.T + self.bias

    def predict(self, activations: Float[Tensor, "... features"]) -> Tensor:
        """The label that the probe reads from each activation."""
        outputs = self.outputs(activations)
        return outputs.squeeze(-1) if self.classes is None else self.classes[outputs.argmax(-1)]

    def summary(self) -> str:
        best = max(self.controls, key=self.controls.__getitem__)
        return (
            f"A linear probe reaches {_shown(self.score, self.metric)} on held-out sequences; "
            f"the best control ({best.replace('_', ' ')}) reaches {_shown(self.controls[best], self.metric)}"
        )

    def _shown_fields(self) -> dict[str, object]:
        return {"table": self.table, "n_train": self.n_train, "n_test": self.n_test}

    def plot(self) -> go.Figure:
        table = self.table
        bars = go.Bar(
            x=table.source.str.replace("_", " "),
            y=table.score,
            error_y=error_bars(table),
            marker_color=[theme.colour(name) for name in table.source],
        )
        return theme.style(go.Figure(bars), self.summary(), "probe and controls", _AXIS[self.metric])


@dataclass(frozen=True, eq=False)
class ProbeTable(Result):
    """Probes for many sites and labels.

    `table` has a row per probe: site, label, (position,) metric, score, its interval from low to high,
    and a column per control. `result[site, label]` or `result[site, label, position]` is the `Probe`.
    """

    table: pd.DataFrame
    probes: Mapping[tuple, Probe] = field(repr=False)

    def __getitem__(self, key: tuple) -> Probe:
        return self.probes[key]

    def summary(self) -> str:
        label = self.table.label.iloc[0]
        rows = self.table[self.table.label == label]
        means = rows.groupby("site", sort=False)[["score", *(c for c in CONTROLS if c in rows)]].mean()
        site = means.score.fillna(float("-inf")).idxmax()
        control = means.drop(columns="score").loc[site].max()
        score, control = (_shown(value, rows.metric.iloc[0]) for value in (means.score[site], control))
        where = "every site" if len(means) > 1 and means.score.nunique() == 1 else site
        others = self.table.label.nunique() - 1
        return (
            f"The best probe for {label!r} reaches {score}, at {where}; its best control reaches {control}"
            + f" (the table has {others} more label{'s' * (others > 1)})" * (others > 0)
        )

    def plot(self) -> go.Figure:
        """A panel per label: the score by site beside the controls, or by position with a line per site."""
        labels = list(self.table.label.unique())
        titles = [theme.text(label) for label in labels] if len(labels) > 1 else None
        figure = make_subplots(rows=len(labels), shared_xaxes=True, subplot_titles=titles)
        by_position = "position" in self.table
        for row, label in enumerate(labels, 1):
            rows = self.table[self.table.label == label]
            for trace in _by_position(rows) if by_position else _by_site(rows):
                figure.add_trace(trace.update(legendgroup=trace.name, showlegend=row == 1), row=row, col=1)
            figure.update_yaxes(title_text=_AXIS[rows.metric.iloc[0]], row=row, col=1)
        x = "position" if by_position else "site"
        return theme.style(figure, theme.text(self.summary()), x, height=220 + 220 * len(labels))


def _control_line(x: object, y: object, name: str) -> go.Scatter:
    line = {"color": theme.colour(name), "dash": "dash", "width": 1.5}
    return go.Scatter(x=x, y=y, name=name.replace("_", " "), line=line, marker_size=4)


def _by_site(rows: pd.DataFrame) -> list[go.Scatter]:
    x = rows.site.map(theme.text)
    probe = go.Scatter(x=x, y=rows.score, error_y=error_bars(rows), name="probe", line_color=theme.BLUE)
    return [probe, *(_control_line(x, rows[name], name) for name in CONTROLS if name in rows)]


def _by_position(rows: pd.DataFrame) -> list[go.Scatter]:
    colours = theme.colours(rows.site)
    lines = [
        go.Scatter(x=own.position, y=own.score, name=theme.text(site), line_color=colours[site])
        for site, own in rows.groupby("site", sort=False)
    ]
    best = rows.groupby("position")[[name for name in CONTROLS if name in rows]].max().max(axis=1)
    return [*lines, _control_line(best.index, best, "control").update(name="best control")]
