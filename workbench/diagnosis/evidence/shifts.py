"""Accuracy on each of the task's shifts, measured, beside a study's forecast where there is one."""

import math
from dataclasses import dataclass
from typing import Self

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from probes.result import error_bars
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.scoring import Scored
from workbench.diagnosis.wording import listed, percent
from workbench.findings import Figure, Table
from workbench.models.fitting import longest_first, unreadable
from workbench.subject import Subject
from workbench.task import shifts_of

NOTABLE_DROP = 0.02
_STREAM = 102


@dataclass(frozen=True, eq=False)
class Shifts(Evidence):
    """`measured` has an interval from `low` to `high`. Where it is NaN, `note` says why."""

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
        subject, shifts, rows = results.subject, shifts_of(results.subject.task), []
        for name, task in shifts.items():
            width = subject.sample(2, _STREAM, task).tokens.shape[1]
            n = subject.rows(0.4 / len(shifts), width, least=64, most=2048)
            batch = subject.sample(n, _STREAM, task)
            note = unreadable(subject.model, task, longest_first(batch)[:2])
            row = {"shift": name, "forecast": math.nan, "note": note}
            if note is None:
                row["forecast"] = results.forecast(name, task)
                scored = Scored.of(subject, batch, task)
                row |= dict(zip(("measured", "low", "high"), scored.share(scored.answers), strict=True))
                row |= {"whole": scored.whole_share(scored.answers), "guess": scored.share(scored.guesses)[0]}
            rows.append(row)
        columns = ["shift", "measured", "forecast", "low", "high", "whole", "guess", "note"]
        return cls(pd.DataFrame(rows, columns=columns), results["accuracy"].accuracy)

    def summary(self) -> str:
        read = self.table.dropna(subset="measured")
        if read.empty:
            return f"It cannot read any of the task's shifts ({listed(self.table['shift'], 4)})."
        worst = read.loc[read["measured"].idxmin()]
        lowest = f"{percent(worst['measured'])} (`{worst['shift']}`)"
        if worst["measured"] > self.unshifted - NOTABLE_DROP or worst["high"] >= self.unshifted:
            return (
                f"It does no worse on the shifted inputs that it can read; the lowest accuracy is {lowest}."
            )
        return f"On shifted inputs, its accuracy falls as low as {lowest}."

    def lines(self) -> list[str]:
        return [
            f"{row.shift}: {percent(row.measured) or _not_run(row.note)}" for row in self.table.itertuples()
        ]

    def plot(self) -> go.Figure:
        table = self.table.dropna(subset="measured")
        names, figure = table["shift"].map(theme.text), go.Figure()
        bars = {"error_y": error_bars(table, "measured"), "marker_color": theme.BLUE}
        figure.add_bar(x=names, y=table["measured"], name="measured", width=min(0.6, len(table) / 6), **bars)
        for column, name, colour in (
            ("guess", "best guess", theme.LIGHT_GREY),
            ("forecast", "forecast", None),
        ):
            if table[column].notna().any():
                marker = {"color": colour or theme.colour(name), "size": 11, "line": {"width": 1}}
                figure.add_scatter(x=names, y=table[column], name=name, mode="markers", marker=marker)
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
            caption += " Each forecast was made without running it there."
        unread = self.table[self.table["measured"].isna()]
        notes = pd.DataFrame({"shift": unread["shift"], "why": unread["note"].map(_not_run)})
        figure = [Figure("shifts", self.plot(), self.table, caption)] if len(unread) < len(self.table) else []
        return *figure, *([Table("unread-shifts", notes, "Shifts that were not run.")] if len(unread) else [])


def _not_run(note: str) -> str:
    """The cause, without the remedy: nobody asked for this shift."""
    raises = note.startswith("the model cannot be run")
    return f"not run, as {'the model raises an error on it' if raises else note.partition(': ')[0]}"
