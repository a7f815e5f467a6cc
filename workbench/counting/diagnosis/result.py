"""What `diagnose` returns."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, cast

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes.intervals import Estimate
from workbench import diagnosis
from workbench.counting.diagnosis.forecast import (
    FORECAST_SEED,
    VERIFY_SEED,
    Forecast,
    FormulaRun,
    explain,
    setting,
)
from workbench.counting.diagnosis.formula import Formula
from workbench.counting.diagnosis.wording import formula_text, role_table
from workbench.counting.instruments.bias import BiasTokens
from workbench.counting.requirements import counting_subject, require_plain_counts
from workbench.counting.samples import share, shift_sample
from workbench.counting.task import Counting
from workbench.diagnosis.evidence.shifts import CONTRADICTED, UNCHECKED
from workbench.diagnosis.gathering import plain
from workbench.diagnosis.printing import Brief
from workbench.errors import InputError
from workbench.failures.survey import accuracy_of, measured
from workbench.findings import Figure
from workbench.task import Task
from workbench.threads import free_threads

_BIAS = "A bias token is one of steady number, such as `]`, against which the ones are weighed."
_FURTHEST = 2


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

    `mechanism` is a few sentences, or "undetermined"; `doubt` then says why, and the forecasts are NaN.
    """

    mechanism: str = field()
    doubt: str | None
    faithfulness: Faithfulness
    bias: BiasTokens
    task: Counting
    _formula: Formula = field(repr=False)
    _without_drift: Formula = field(repr=False)
    _trained: FormulaRun = field(repr=False)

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
        """The accuracy expected on `task.vary(**changes)`, with its reason. The formula alone gives it."""
        return self._forecast(self.task.vary(**changes))

    def _forecast(self, shifted: Task) -> Forecast:
        checked = max(task.length for task in (self.task, *self.task.shifts().values()))
        found = self._by_formula(shifted)
        if found.accuracy is None:
            return found
        if self.doubt:
            found = Forecast(found.setting, math.nan, (), "the mechanism is undetermined")
        elif shifted.length > _FURTHEST * checked:
            reason = f"the formula is checked up to length {checked}, and trusted to {_FURTHEST} times that"
            found = Forecast(found.setting, math.nan, (), reason)
        return replace(found, measure=partial(self._measured, shifted))

    @free_threads()
    def _measured(self, shifted: Task) -> Estimate:
        name = next((name for name, task in self.task.shifts().items() if task == shifted), "")
        surveyed = self.results.survey.trials.get(name) if name else None
        return accuracy_of(surveyed or measured(self.results.subject.as_it_was(), shifted, share=0.5))

    @free_threads()
    def _by_formula(self, shifted: Task) -> Forecast:
        subject, cfg = self.results.subject, self._formula.table.cfg
        shifted = require_plain_counts(subject, shifted)
        changes = {name: value for name, value in shifted if value != getattr(self.task, name, None)}
        if shifted.regions > self.task.regions:
            raise InputError(f"the formula was fitted on {self.task.regions} regions, and covers no more")
        if cfg.positions == "learned" and shifted.length + shifted.bos > cfg.n_ctx:
            reason = f"the model learned {cfg.n_ctx} positions, and cannot read a longer input"
            return Forecast(setting(changes), None, (), reason)
        batch = shift_sample(subject, shifted, FORECAST_SEED)
        outcome, constant = (
            FormulaRun.of(one, shifted, batch) for one in (self._formula, self._without_drift)
        )
        return explain(changes, self._trained, outcome, constant, self.bias)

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
        accuracy = self.forecasts[name].accuracy
        return math.nan if accuracy is None else accuracy

    @free_threads()
    def verify(self, model: nn.Module) -> pd.DataFrame:
        """Run the model on fresh shifted sequences, and compare: a row per shift that it can read.

        `agreement` is how often `predict` gives the model's answer, and `wrong_matched` the same over its
        `wrong` answers. Giving the true count would score `measured` on the first, and zero on the second.
        `forecast` is the formula's figure, even if the mechanism is undetermined.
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
            real, expected, constant = (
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
                    "forecast": (self._by_formula(task) if self.doubt else self.forecasts[name]).accuracy,
                    "measured": share(~wrong),
                    "agreement": share(expected == real),
                    "agreement_without_drift": share(constant == real),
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
        """A row per shift: the `measured` accuracy, and the forecast `accuracy` with its `status`."""
        columns = ["setting", "accuracy", "reason", "measured", "status"]
        rows = [(name, *(getattr(one, x) for x in columns)) for name, one in self.forecasts.items()]
        return pd.DataFrame(rows, columns=["shift", *columns]).astype({"accuracy": float})

    def summary(self) -> str:
        return f"The mechanism is {diagnosis.UNDETERMINED}: {self.doubt}." if self.doubt else self.mechanism

    @property
    def _faithfulness_text(self) -> str:
        fit = self.faithfulness
        constant = f" ({fit.without_drift:.1%} without the fitted tables)" * (
            not self._formula.grid.is_constant
        )
        return (
            f"On fresh inputs the formula gives the model's own answer {fit.formula:.1%} of the time"
            f"{constant}. The model's accuracy is {fit.true_count:.1%}."
        )

    def _study_brief(self) -> Brief:
        evidence = [self._faithfulness_text, *([] if self.doubt else [_BIAS, self.formula])]
        if (shifts := self.results.get("shifts")) is None:
            return Brief(self.summary(), evidence)
        forecasts, lines = list(self.forecasts.values()), shifts.lines()
        told = [str(forecasts[row]) if forecasts[row].status else lines[row] for row in shifts.notable()]
        return Brief(self.summary(), evidence, [shifts.summary(), *told])

    def _study_figures(self) -> tuple[Figure, ...]:
        caption = "A bias token is one that a region's ones are weighed against. Larger shares matter more."
        return (Figure("bias-tokens", self.bias.plot(), self.bias.table, caption),)

    def _study_json(self) -> dict[str, Any]:
        return {
            "study": "counting",
            "doubt": self.doubt,
            "faithfulness": asdict(self.faithfulness),
            "bias_tokens": {str(region): shares for region, shares in self.bias.by_region.items()},
            "formula": self.formula,
            "drift_table": list(self._formula.grid.size),
            "forecasts": {name: _forecast_json(forecast) for name, forecast in self.forecasts.items()},
        }

    def plot(self) -> go.Figure:
        """The measured accuracy under each shift, beside its forecast."""
        shifts = self.results.get("shifts")
        if not shifts or shifts.table["measured"].isna().all():
            return self.bias.plot()
        title = "The mechanism is undetermined, so there are measurements and no forecasts"
        return shifts.plot().update_layout(title_text=title) if self.doubt else shifts.plot()


def _forecast_json(forecast: Forecast) -> dict[str, Any]:
    reason = str(forecast) if forecast.status in (CONTRADICTED, UNCHECKED) else forecast.reason
    facts = {"accuracy": plain(forecast.accuracy), "by_region": list(forecast.by_region), "reason": reason}
    return asdict(forecast) | facts
