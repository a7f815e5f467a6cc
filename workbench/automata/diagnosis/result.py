"""The diagnosis of a model on an automaton, as tables."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from workbench import diagnosis
from workbench.automata.diagnosis import figures
from workbench.automata.diagnosis.forecast import ShiftForecast
from workbench.automata.diagnosis.verdict import Mechanism
from workbench.diagnosis.gathering import Results, plain
from workbench.diagnosis.printing import Brief
from workbench.diagnosis.wording import listed
from workbench.errors import InputError, unknown
from workbench.findings import Figure
from workbench.task import Task

_TABLES = ("parts", "by_position", "prefix_patching", "middle_patching", "probes", "shuffling", "heads")


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(diagnosis.Diagnosis):
    """The algorithm that a model uses, why we think so, and where it should fail. Positions count from 1."""

    mechanism: Mechanism = field()
    reason: str = field(repr=False)
    accuracy: float = field()
    quotient: tuple[int, ...] | None = field(repr=False)
    """Each state's class, if the model tracks only a quotient."""
    parts: pd.DataFrame
    """For each part of the state, such as a permutation's sign, the algorithm that computes it."""
    by_position: pd.DataFrame = field(repr=False)
    prefix_patching: pd.DataFrame = field(repr=False)
    middle_patching: pd.DataFrame = field(repr=False)
    probes: pd.DataFrame = field(repr=False)
    shuffling: pd.DataFrame
    heads: pd.DataFrame
    forecast: ShiftForecast

    def summary(self) -> str:
        return f"{self.mechanism}: {self.reason}"

    def predict(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """The classes that the model is expected to output, lined up with a batch's targets."""
        return self.forecast.predict(tokens, mask)

    def views(self) -> dict[str, pd.DataFrame]:
        """The figures that `plot` can draw for this model, each with its numbers."""
        shifts = self.forecast.table
        return self.evidence_views() | ({"forecast": shifts} if len(shifts) else {})

    def evidence_views(self) -> dict[str, pd.DataFrame]:
        """Those but the forecast, whose table takes seconds to compute."""
        middle = self.middle_patching.drop(columns=["should", "do"], errors="ignore")
        tables = {"prefixes": self.prefix_patching, "middle": middle}
        if self.mechanism == "sequential":
            tables = dict(reversed(tables.items()))
        tables |= {"accuracy": self.by_position, "probes": self.probes, "heads": self.heads}
        return {name: table for name, table in tables.items() if len(table)}

    def plot(self, view: str | None = None) -> go.Figure:
        """The deciding evidence, or a view: prefixes, middle, accuracy, probes, heads or forecast."""
        views = self.evidence_views()
        view = view or next(iter(views))
        if view == "forecast":
            return self.forecast.plot()
        if view not in ("prefixes", *figures.VIEWS):
            raise unknown("view", view, [*views, "forecast"])
        if view not in views:
            raise InputError(f"this diagnosis has no evidence on {view!r}; it has: {', '.join(views)}")
        if view == "prefixes":
            return figures.prefixes(self.parts, self.mechanism)
        return figures.VIEWS[view](views[view])

    @cached_property
    def results(self) -> Results:
        results = super().results
        results.survey = self.forecast.survey
        return results

    def _forecast_on(self, name: str, task: Task) -> float:
        return self.forecast.extrapolation.accuracy(task)

    def _study_figures(self) -> tuple[Figure, ...]:
        shown = ("prefixes", "middle", "heads", *["accuracy"] * (self.mechanism == "quotient"))
        views = {view: table for view, table in self.evidence_views().items() if view in shown}
        return tuple(
            Figure(f"automaton-{view}", self.plot(view), table, figures.CAPTIONS[view])
            for view, table in views.items()
        )

    def _study_json(self) -> dict[str, Any]:
        tables = {name: getattr(self, name) for name in _TABLES} | {"forecast": self.forecast.table}
        return {"quotient": self.quotient and list(self.quotient)} | {
            name: plain(x) for name, x in tables.items()
        }

    def _study_brief(self) -> Brief:
        evidence = [f"The model is right {self.accuracy:.2%} of the time."]
        if self.mechanism in ("mixed", "undetermined"):
            evidence += [
                f"For {p.part}{f' (states grouped as {p.classes})' * bool(p.classes)}: {p.evidence}."
                for p in self.parts.drop_duplicates("mechanism").itertuples()
            ]
        evidence += [
            f"Shuffling the earlier symbols changes {row.model_changes:.0%} of its last answers, and "
            f"{row.truth_changes:.0%} of the right ones."
            for row in self.shuffling[:1].itertuples()
        ]
        needed = self.heads[self.heads["role"] != "dispensable"].sort_values("ablated")
        heads = [
            f"L{h.layer}H{h.head} ({f'{h.role}; ' * bool(h.confirmed)}{h.ablated:.0%})"
            for h in needed.itertuples()
        ]
        if heads:
            evidence.append(f"The heads that it needs, with the accuracy without each: {listed(heads, 4)}.")
        last = self.probes[self.probes["position"] == self.probes["position"].max()].dropna(subset="score")
        if len(last):
            best = last.loc[last["score"][last["label"] == last["label"].iloc[0]].round(2).idxmax()]
            evidence.append(
                f"At the last position, a linear probe for the {best.label} scores {best.score:.2f} at depth "
                f"{best.depth}, and {best.untrained:.2f} in an untrained copy."
            )
        return Brief(f"{self.summary()}.", evidence)
