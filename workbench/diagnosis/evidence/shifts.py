"""Accuracy on each of the task's shifts, measured, beside a study's forecast where there is one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from probes.intervals import Estimate
from probes.result import error_bars
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.guessing import blind_guesses
from workbench.diagnosis.scoring import Scored
from workbench.diagnosis.wording import listed, percent
from workbench.failures.survey import Survey
from workbench.findings import Figure, Table
from workbench.subject import Subject
from workbench.task import Task, shifts_of

NOTABLE_DROP = 0.02
AGREES, CONTRADICTED, UNCHECKED = "agrees", "contradicted", "unchecked"
_CLOSE, _TOLERATED, _WIDE = 0.03, 0.05, 0.05


def status_of(forecast: float, measured: Estimate | None) -> str:
    """A forecast agrees if it is within 3 points of the measurement, and within 5 of its whole interval."""
    if math.isnan(forecast):
        return ""
    if measured is None:
        return UNCHECKED
    if abs(forecast - measured.value) > _CLOSE:
        return UNCHECKED if measured.low <= forecast <= measured.high else CONTRADICTED
    return AGREES if max(forecast - measured.low, measured.high - forecast) <= _TOLERATED else UNCHECKED


def measured_first(measured: Estimate, forecast: float) -> str:
    """Such as "81.0% (the forecast, 100.0%, is contradicted)"."""
    told, status = percent(measured.value), status_of(forecast, measured)
    if measured.high - measured.low > _WIDE:
        told += f", between {measured.low:.0%} and {measured.high:.0%}"
    return f"{told} (the forecast, {forecast:.1%}, {'is ' * (status != AGREES)}{status})" if status else told


@dataclass(frozen=True, eq=False)
class Shifts(Evidence):
    """`measured` has an interval from `low` to `high`. Where it is NaN, `note` says why.

    `status` says whether the forecast agrees with it, is contradicted, or is unchecked for want of inputs.
    """

    name, title, order = "shifts", "Out of distribution", 20

    table: pd.DataFrame
    unshifted: float

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        if shifts_of(subject.task):
            return None
        if subject.task.rows_available():
            return "a fixed data set has no variants; diagnose the model on another file to test it there"
        return "the task has no variants; define `shifts()` on it to test the model on other inputs"

    @classmethod
    def gather(cls, results: Results) -> Self:
        return cls.of(results.survey, results.forecast, results["accuracy"].accuracy)

    @classmethod
    def of(cls, survey: Survey, forecast_on: Callable[[str, Task], float], unshifted: float) -> Self:
        rows = []
        for name, task in survey.tasks.items():
            row = {"shift": name, "forecast": math.nan, "status": "", "note": survey.unread.get(name)}
            if trials := survey.trials.get(name):
                truth = trials.batch.targets.long().numpy()
                scored, forecast = (
                    Scored(truth, trials.answers.numpy(), blind_guesses(truth)),
                    forecast_on(name, task),
                )
                measured = scored.share(scored.answers)
                row |= dict(zip(("measured", "low", "high"), measured, strict=True))
                row |= {"whole": scored.whole_share(scored.answers), "guess": scored.share(scored.guesses)[0]}
                row |= {"forecast": forecast, "status": status_of(forecast, measured)}
            rows.append(row)
        columns = ["shift", "measured", "forecast", "status", "low", "high", "whole", "guess", "note"]
        return cls(pd.DataFrame(rows, columns=columns), unshifted)

    def summary(self) -> str:
        read = self.table.dropna(subset="measured")
        if read.empty:
            return f"It cannot read any of the task's shifts ({listed(self.table['shift'], 4)})."
        worst = read.loc[read["measured"].idxmin()]
        lowest = f"{percent(worst['measured'])} (`{worst['shift']}`)"
        told = f"On shifted inputs, its accuracy falls as low as {lowest}."
        if worst["measured"] > self.unshifted - NOTABLE_DROP or worst["high"] >= self.unshifted:
            told = (
                f"It does no worse on the shifted inputs that it can read; the lowest accuracy is {lowest}."
            )
        if wrong := int((read["status"] == CONTRADICTED).sum()):
            told += f" The measurements contradict {wrong} of the {read['forecast'].count()} forecasts."
        return told

    def notable(self, most: int = 3) -> list[int]:
        """The rows of the shifts that cost accuracy or contradict their forecast, the worst first."""
        table = self.table.sort_values("measured")
        is_notable = (table["measured"] <= self.unshifted - NOTABLE_DROP) | (table["status"] == CONTRADICTED)
        return list(table.index[is_notable][:most])

    def worst(self) -> list[str]:
        return [self.lines()[row] for row in self.notable()]

    def lines(self) -> list[str]:
        return [
            f"{x.shift}: {_not_run(x.note)}"
            if math.isnan(x.measured)
            else f"{x.shift}: {measured_first(Estimate(x.measured, x.low, x.high), x.forecast)}"
            for x in self.table.itertuples()
        ]

    def plot(self) -> go.Figure:
        table = self.table.dropna(subset="measured")
        names, figure = table["shift"].map(theme.text), go.Figure()
        bars = {"error_y": error_bars(table, "measured"), "marker_color": theme.BLUE}
        figure.add_bar(x=names, y=table["measured"], name="measured", width=min(0.6, len(table) / 6), **bars)
        series = [("best guess", table["guess"], theme.LIGHT_GREY, "circle")]
        for status, symbol in ((AGREES, "circle"), (CONTRADICTED, "x"), (UNCHECKED, "diamond")):
            shown = table["forecast"].where(table["status"] == status)
            series.append((f"forecast, {status}", shown, theme.colour("forecast"), symbol))
        for name, values, colour, symbol in series:
            if values.notna().any():
                marker = {"color": colour, "symbol": symbol, "size": 11, "line": {"width": 1}}
                figure.add_scatter(x=names, y=values, name=name, mode="markers", marker=marker)
        theme.reference_line(figure, self.unshifted, "no shift")
        lowest = table.nsmallest(1, "measured").itertuples()
        title = next(
            (f"Accuracy is lowest on {x.shift}, at {percent(x.measured)}" for x in lowest), "No shift was run"
        )
        figure.update_yaxes(tickformat=".0%", range=[0, 1.08])
        figure.update_xaxes(type="category", range=[-0.5, len(table) - 0.5])
        return theme.style(figure, theme.text(title), "shift", "accuracy")

    def items(self) -> Items:
        caption = "A shift is a variant of the task. The model was run on fresh sequences of each."
        if self.table["forecast"].notna().any():
            caption += " Each forecast was made without running it there. A cross is over 3 points off."
        unread = self.table[self.table["measured"].isna()]
        notes = pd.DataFrame({"shift": unread["shift"], "why": unread["note"].map(_not_run)})
        figure = [Figure("shifts", self.plot(), self.table, caption)] if len(unread) < len(self.table) else []
        return *figure, *([Table("unread-shifts", notes, "Shifts that were not run.")] if len(unread) else [])


def _not_run(note: str) -> str:
    """The cause, without the remedy: nobody asked for this shift."""
    raises = note.startswith("the model cannot be run")
    return f"not run, as {'the model raises an error on it' if raises else note.partition(': ')[0]}"
