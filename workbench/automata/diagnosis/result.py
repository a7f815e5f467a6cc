"""The diagnosis of a model on an automaton, as tables."""

import textwrap
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from workbench import diagnosis
from workbench.automata.diagnosis import figures
from workbench.automata.diagnosis.forecast import Forecast
from workbench.automata.diagnosis.verdict import Mechanism
from workbench.diagnosis.gathering import Results, plain
from workbench.errors import InputError, unknown
from workbench.findings import Figure
from workbench.task import Task

_TABLES = ("parts", "by_position", "prefix_patching", "middle_patching", "probes", "shuffling", "heads")
_WIDTH = 96


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(diagnosis.Diagnosis):
    """The algorithm that a model uses, why we think so, and where it should fail. Positions count from 1."""

    mechanism: Mechanism = field()
    reason: str = field(repr=False)
    accuracy: float = field()
    quotient: tuple[int, ...] | None = field(repr=False)
    """Each state's class, if the model tracks only a quotient."""
    parts: pd.DataFrame
    """For each kind of difference between states, how it travels through the model."""
    by_position: pd.DataFrame = field(repr=False)
    prefix_patching: pd.DataFrame = field(repr=False)
    middle_patching: pd.DataFrame = field(repr=False)
    probes: pd.DataFrame = field(repr=False)
    shuffling: pd.DataFrame
    heads: pd.DataFrame
    forecast: Forecast

    def summary(self) -> str:
        return f"{self.mechanism}: {self.reason}"

    def predict(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """The classes that the model is expected to output, lined up with a batch's targets."""
        return self.forecast.predict(tokens, mask)

    def views(self) -> dict[str, pd.DataFrame]:
        """The figures that `plot` can draw for this model, each with its numbers."""
        tables = {"prefixes": self.prefix_patching, "middle": self.middle_patching}
        if self.mechanism == "sequential":
            tables = dict(reversed(tables.items()))
        tables |= {"accuracy": self.by_position, "probes": self.probes, "heads": self.heads}
        return {
            name: table for name, table in (tables | {"forecast": self.forecast.table}).items() if len(table)
        }

    def plot(self, view: str | None = None) -> go.Figure:
        """The deciding evidence, or a view: prefixes, middle, accuracy, probes, heads or forecast."""
        views = self.views()
        view = view or next(iter(views))
        if view == "forecast":
            return self.forecast.plot()
        if view not in figures.VIEWS:
            raise unknown("view", view, views)
        if view not in views:
            raise InputError(f"this diagnosis has no evidence on {view!r}; it has: {', '.join(views)}")
        return figures.VIEWS[view](self)

    @cached_property
    def results(self) -> Results:
        results = super().results
        results.survey = self.forecast.survey
        return results

    def _forecast_on(self, name: str, task: Task) -> float:
        return self.forecast.extrapolation.accuracy(task)

    def _study_figures(self) -> tuple[Figure, ...]:
        views = {
            view: table for view, table in self.views().items() if view in ("prefixes", "middle", "heads")
        }
        return tuple(
            Figure(f"automaton-{view}", self.plot(view), table, figures.CAPTIONS[view])
            for view, table in views.items()
        )

    def _study_json(self) -> dict[str, Any]:
        tables = {name: getattr(self, name) for name in _TABLES} | {"forecast": self.forecast.table}
        return {"quotient": self.quotient and list(self.quotient)} | {
            name: plain(x) for name, x in tables.items()
        }

    def _study_text(self) -> str:
        blocks = {
            "Patching": [f"{p.part}: {p.mechanism} ({p.evidence})" for p in self.parts.itertuples()],
            "The quotients. A difference within one is between two states of one class": [
                f"{p.part.removeprefix('the state within ')}: {p.classes}"
                for p in self.parts.itertuples()
                if p.classes
            ],
            "Best probes at the last position": self._probe_lines(),
            "Shuffling the symbols before the last": [
                f"{row.view}: {row.model_changes:.0%} of answers change, and {row.truth_changes:.0%} should"
                for row in self.shuffling.itertuples()
            ],
            "Heads that matter": [
                f"L{h.layer}H{h.head}: {h.role}{', confirmed' * h.confirmed} ({h.ablated:.0%} without it)"
                for h in self.heads[self.heads["role"] != "dispensable"].itertuples()
            ],
            "Measured accuracy under shifts": self.forecast.shifts.lines(),
        }
        lines = [textwrap.fill(self.summary(), _WIDTH), f"Accuracy: {self.accuracy:.2%}"]
        indented = textwrap.TextWrapper(_WIDTH, initial_indent="  ", subsequent_indent="    ")
        for title, items in blocks.items():
            lines += ["", title, *map(indented.fill, items)] if items else []
        return "\n".join(lines)

    def _probe_lines(self) -> list[str]:
        last, lines = self.probes[self.probes["position"] == self.probes["position"].max()], []
        for label, rows in last.dropna(subset="score").groupby("label", sort=False):
            row = rows.loc[rows["score"].round(2).idxmax()]
            lines.append(
                f"{label}: {row.metric} {row.score:.2f} at depth {row.depth} (untrained: {row.untrained:.2f})"
            )
        return lines
