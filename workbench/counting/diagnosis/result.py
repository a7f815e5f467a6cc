"""What `diagnose` returns."""

import math
import textwrap
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, cast

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes import theme
from workbench import diagnosis
from workbench.counting.diagnosis.forecast import (
    FORECAST_SEED,
    NOTABLE_DROP,
    VERIFY_SEED,
    Forecast,
    Outcome,
    explain,
    setting,
)
from workbench.counting.diagnosis.formula import Formula
from workbench.counting.diagnosis.wording import LINE, formula_text, role_table
from workbench.counting.instruments.bias import BiasTokens
from workbench.counting.requirements import counting_subject, require_plain_counts
from workbench.counting.samples import share, shift_sample
from workbench.counting.task import Counting
from workbench.errors import InputError
from workbench.task import Task
from workbench.threads import free_threads


@dataclass(frozen=True)
class Faithfulness:
    """How often each predictor gives the model's own answer, on in-distribution sequences not used to fit."""

    formula: float
    without_drift: float
    true_count: float
    """The baseline, which is the model's accuracy."""


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(diagnosis.Diagnosis):
    """A counting model's mechanism, a formula that stands in for it, and the failures that this predicts.

    `mechanism` is a few sentences, or "undetermined"; `doubt` then says why, and the forecasts are guesses.
    """

    mechanism: str = field()
    doubt: str | None
    faithfulness: Faithfulness
    bias: BiasTokens
    task: Counting
    _formula: Formula = field(repr=False)
    _without_drift: Formula = field(repr=False)
    _trained: Outcome = field(repr=False)

    @property
    def accuracy(self) -> float:  # type: ignore[override]
        return self.faithfulness.true_count

    @property
    def reason(self) -> str:  # type: ignore[override]
        return f"No algorithm is named, because {self.doubt}." if self.doubt else self._faithfulness_text

    def predict(
        self, tokens: Int[Tensor, "*batch pos"], mask: Bool[Tensor, "*batch pos"] | None = None
    ) -> Int[Tensor, "batch region"]:
        """The classes that the model is expected to output, right or wrong. The model is not run."""
        return self._formula.predict(tokens, mask)

    def forecast(self, **changes: Any) -> Forecast:
        """The accuracy expected on `task.vary(**changes)`, with its reason. The model is not run."""
        return self._forecast(self.task.vary(**changes))

    @free_threads()
    def _forecast(self, shifted: Task) -> Forecast:
        subject, cfg = self.results.subject, self._formula.table.cfg
        shifted = require_plain_counts(subject, shifted)
        changes = {name: value for name, value in shifted if value != getattr(self.task, name, None)}
        if shifted.regions > self.task.regions:
            raise InputError(f"the formula was fitted on {self.task.regions} regions, and covers no more")
        if cfg.positions == "learned" and shifted.length + shifted.bos > cfg.n_ctx:
            reason = f"the model learned {cfg.n_ctx} positions, and cannot read a longer input"
            return Forecast(setting(changes), None, (), reason)
        batch = shift_sample(subject, shifted, FORECAST_SEED)
        outcome, plain = (Outcome.of(one, shifted, batch) for one in (self._formula, self._without_drift))
        return explain(changes, self._trained, outcome, plain, self.bias)

    @cached_property
    def forecasts(self) -> dict[str, Forecast]:
        """The forecast for each of the task's `shifts()`; with no accuracy, if it is beyond the formula."""
        forecasts = {}
        for name, shifted in self.task.shifts().items():
            try:
                forecasts[name] = self._forecast(shifted)
            except InputError as error:
                forecasts[name] = Forecast(name, None, (), str(error))
        return forecasts

    def _forecast_on(self, name: str, task: Task) -> float:
        accuracy = None if self.doubt else self.forecasts[name].accuracy
        return math.nan if accuracy is None else accuracy

    @free_threads()
    def verify(self, model: nn.Module) -> pd.DataFrame:
        """Run the model on fresh shifted sequences, and compare: a row per shift that it can read.

        `agreement` is how often `predict` gives the model's answer, and `wrong_matched` the same over its
        `wrong` answers. Giving the true count would score `measured` on the first, and zero on the second.
        """
        ours, rows = self.results.subject, []
        subject = replace(
            counting_subject(model, self.task, decoder_only=False), seed=ours.seed, effort=ours.effort
        )
        for name, shifted in self.task.shifts().items():
            if self.forecasts[name].accuracy is None:
                continue
            task = cast(Counting, shifted)
            batch = shift_sample(subject, task, VERIFY_SEED)
            real, expected, plain = (
                classes[:, : task.regions]
                for classes in (
                    subject.answers(batch, task),
                    self.predict(batch.tokens),
                    self._without_drift.predict(batch.tokens),
                )
            )
            wrong = real != batch.targets[:, : task.regions]
            rows.append(
                {
                    "shift": name,
                    "forecast": self.forecasts[name].accuracy,
                    "measured": share(~wrong),
                    "agreement": share(expected == real),
                    "agreement_without_drift": share(plain == real),
                    "wrong": int(wrong.sum()),
                    "wrong_matched": share((expected == real)[wrong]),
                }
            )
        return pd.DataFrame(rows)

    @property
    def weights(self) -> pd.DataFrame:
        """For each region and role: the weight of one token against a counted 1, and the role's share."""
        return role_table(self._trained)

    @property
    def formula(self) -> str:
        """The formula as text, with the terms that carry 2% or more of a region's mix."""
        return formula_text(self._formula, self.weights)

    @property
    def table(self) -> pd.DataFrame:
        """The forecasts, a row per shift."""
        rows = [(name, f.setting, f.accuracy, f.reason) for name, f in self.forecasts.items()]
        return pd.DataFrame(rows, columns=["shift", "setting", "accuracy", "reason"]).astype(
            {"accuracy": float}
        )

    def summary(self) -> str:
        return f"The mechanism is {diagnosis.UNDETERMINED}: {self.doubt}." if self.doubt else self.mechanism

    @property
    def _faithfulness_text(self) -> str:
        fit = self.faithfulness
        return (
            f"In distribution the formula gives the model's own answer {fit.formula:.1%} of the time "
            f"({fit.without_drift:.1%} with constant weights and values); giving the true count scores "
            f"{fit.true_count:.1%}."
        )

    def _study_text(self) -> str:
        parts = [textwrap.fill(part, LINE) for part in (self.summary(), self._faithfulness_text)]
        if self.doubt:
            return "\n\n".join(parts)
        forecasts = ["Forecast accuracy"]
        for name, forecast in self.forecasts.items():
            start = f"  {name:<14}{'none' if forecast.accuracy is None else f'{forecast.accuracy:.1%}':>6}  "
            forecasts.append(
                textwrap.fill(forecast.reason, LINE, initial_indent=start, subsequent_indent=" " * len(start))
            )
        return "\n\n".join([parts[0], self.formula, parts[1], "\n".join(forecasts)])

    def _study_json(self) -> dict[str, Any]:
        return {
            "study": "counting",
            "doubt": self.doubt,
            "faithfulness": asdict(self.faithfulness),
            "bias_tokens": {str(region): shares for region, shares in self.bias.by_region.items()},
            "formula": self.formula,
            "drift_table": list(self._formula.grid.size),
            "forecasts": {
                name: asdict(forecast) | {"by_region": list(forecast.by_region)}
                for name, forecast in self.forecasts.items()
            },
        }

    def plot(self) -> go.Figure:
        """Forecast accuracy under each shift, overall and by region, beside the in-distribution accuracy."""
        known = {name: f for name, f in self.forecasts.items() if f.accuracy is not None}
        if not known:
            return self.bias.plot()
        accuracies = {f.setting: f.accuracy or 0.0 for f in known.values()}
        figure = go.Figure()
        figure.add_bar(
            x=list(accuracies),
            y=list(accuracies.values()),
            name="forecast",
            marker_color=theme.colour("forecast"),
        )
        points = [
            (f.setting, score, f"region {r}")
            for f in known.values()
            for r, score in enumerate(f.by_region, 1)
        ]
        x, y, text = zip(*points, strict=True)
        figure.add_scatter(
            x=x, y=y, hovertext=text, mode="markers", name="one region", marker_color=theme.INK
        )
        usual = self.faithfulness.true_count
        theme.reference_line(figure, usual, "in distribution").update_yaxes(tickformat=".0%", range=[0, 1.08])
        worst = min(accuracies, key=accuracies.__getitem__)
        title = f"The model should fall to {accuracies[worst]:.0%} with {worst}"
        if accuracies[worst] > usual - NOTABLE_DROP:
            title = f"The model should keep {accuracies[worst]:.0%} or more under every shift"
        if self.doubt:
            title = "The mechanism is undetermined: these are guesses"
        return theme.style(figure, title, "shift", "accuracy")
