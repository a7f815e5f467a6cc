"""Any measure over several runs and their checkpoints, and the step at which each property appears."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots
from torch import nn
from tqdm.auto import tqdm

from probes import Result, theme
from workbench.diagnosis.result import UNDETERMINED
from workbench.diagnosis.wording import listed, percent
from workbench.errors import InputError
from workbench.task import Task
from workbench.training.runs import Run

Measure = Callable[[nn.Module, Task], Any]
FULL, KEYS = "_full", ("run", "seed", "step", "length")
_LEAST_CHANGE, _MOST_PANELS = 0.1, 8


def onset(steps: pd.Series, values: pd.Series) -> int | None:
    """The step from which a number stays over half way to its last value, or a name stays at its last.

    "undetermined" in between does not count against a name: a curriculum's jumps cause such lapses.
    A number has none if it moves by under a tenth: of 1 if it is a share, and else of its size.
    """
    first, last = values.dropna().iloc[[0, -1]] if values.notna().any() else (None, None)
    if last is None or pd.isna(values.iloc[-1]):
        return None
    if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_bool_dtype(values):
        if last in (UNDETERMINED, False):
            return None
        reached = (values == last)[values != UNDETERMINED]
    elif abs(last - first) < _LEAST_CHANGE * (
        1 if values.dropna().between(0, 1).all() else values.abs().max()
    ):
        return None
    else:
        reached = (values - (first + last) / 2) * (last - first) >= 0
    return int(steps[reached[::-1].cummin()[::-1].idxmax()])


def follow(
    runs: Mapping[str, Run], measure: Measure, checkpoints: bool, at_full: bool = True
) -> pd.DataFrame:
    """A row per model, measured at the length that it was training on and, as `NAME_full`, at the task's."""
    models = [(name, *one) for name, run in runs.items() for one in models_of(name, run, checkpoints).items()]
    rows = []
    for name, step, model in tqdm(models, desc="comparing", unit="model", delay=1, leave=False):
        run = runs[name]
        length = run.length_at(step) if checkpoints else run.task.length
        here = measure(model, at_length(run.task, length))
        full = {}
        if checkpoints and at_full:
            full = here if length == run.task.length else measure(model, run.task)
        keys = dict(zip(KEYS, (name, run.record.seed, step, length), strict=True))
        rows.append(keys | here | {column + FULL: value for column, value in full.items()})
    return pd.DataFrame(rows)


def at_length(task: Task, length: int) -> Task:
    return task if length == task.length else task.vary(length=length)


def models_of(name: str, run: Run, checkpoints: bool) -> dict[int, nn.Module]:
    """By step. The run's own weights come last."""
    kept = run.checkpoints() if checkpoints else {}
    if checkpoints and not kept:
        raise InputError(
            f"{name} has no checkpoints: train it with --checkpoints 16, or the recipe's setting"
        )
    last = (
        int(run.metrics["step"].iloc[-1]) if len(run.metrics) else (run.record.recipe or {}).get("steps", 0)
    )
    return dict(sorted(({last: run.model} | kept).items()))


@dataclass(frozen=True, eq=False)
class Comparison(Result):
    """`table` has a row per run and step. A measure is taken at `length`, the one being trained on.

    With checkpoints, `NAME_full` is the same measure at the task's full length. In `heads`, those with the
    same `match` attend alike in different runs, and `formed` is the onset of a head's final pattern.
    """

    table: pd.DataFrame
    heads: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def measures(self) -> list[str]:
        plain = [name for name in self.table if name not in KEYS]
        return [name for name in plain if not (name.endswith(FULL) and name.removesuffix(FULL) in plain)]

    @property
    def _has_checkpoints(self) -> bool:
        return bool(self.table["run"].duplicated().any())

    @property
    def onsets(self) -> pd.DataFrame:
        """A row per run and measure: its last `value`, and the `step` at which it appears, if it does.

        A number appears once it stays over half way from its first value to its last, and a name once no
        other follows it. `step_full` goes by the full length, and so often dates the curriculum.
        """
        rows = [
            (run, name, own[name].iloc[-1], *(onset(own["step"], own[x]) for x in (name, name + FULL)))
            for run, own in self.table.groupby("run", sort=False)
            for name in (self.measures if self._has_checkpoints else ())
        ]
        table = pd.DataFrame(rows, columns=["run", "measure", "value", "step", "step_full"])
        return table.astype({"step": "Int64", "step_full": "Int64"})

    def summary(self) -> str:
        last, onsets = self.table.drop_duplicates("run", keep="last"), self.onsets.dropna(subset="step")
        count = f"{len(last)} runs" if len(last) > 1 else "1 run"
        told = [
            f"In {count}, accuracy is {_span(last['accuracy'], percent)}"
            + " at the end" * self._has_checkpoints
        ]
        if "mechanism" in last:
            names = last["mechanism"].value_counts()
            told += ["the mechanism is " + listed(f"{name} in {n}" for name, n in names.items())]
        for name, own in list(onsets.groupby("measure", sort=False))[:3]:
            some = f" (in {len(own)} of them)" * (len(own) < len(last))
            told.append(f"the onset of {name} is at step {_span(own['step'], '{:,}'.format)}{some}")
        return "; ".join(told)

    def _shown_fields(self) -> dict[str, object]:
        tables = {"onsets": self.onsets, "table": self.table, "heads": self.heads}
        return {name: table for name, table in tables.items() if len(table)}

    def plot(self) -> go.Figure:
        """A panel per measure, and one for the curriculum."""
        table, over_steps = self.table, self._has_checkpoints
        grows = table["length"].nunique() > 1
        panels = self.measures[:_MOST_PANELS] + ["length"] * grows
        figure = make_subplots(len(panels), shared_xaxes=True, vertical_spacing=0.15 / len(panels))
        colours, steps = theme.colours(table["run"]), np.unique(table["step"])
        # Geometric steps need a logarithmic axis, on which step 0 stands a little before the next.
        is_log = over_steps and len(steps) > 3 and steps[-1] > 30 * steps[1]
        floor = steps[1] / 2.5 if is_log else 0
        for row, name in enumerate(panels, 1):
            is_name = not pd.api.types.is_numeric_dtype(table[name])
            for run, own in table.groupby("run", sort=False):
                x = own["step"].clip(lower=floor) if over_steps else own["run"].map(theme.text)
                for column, dash in ((name, "solid"), (name + FULL, "dot"))[
                    : 1 + (grows and name != "length")
                ]:
                    line = {"color": colours[run], "dash": dash, "width": 1.6}
                    figure.add_scatter(
                        x=x, y=own[column].map(theme.text, na_action="ignore") if is_name else own[column],
                        name=theme.text(run), legendgroup=run, showlegend=over_steps and column == panels[0],
                        mode="lines+markers" if dash == "solid" else "lines", row=row, col=1,
                        marker_size=4 if over_steps else 10, line=line,
                    )  # fmt: skip
            label = "training length" if name == "length" else theme.text(name)
            figure.update_yaxes(title_text=label, type="category" if is_name else None, row=row, col=1)
        for dash, label in (("solid", "at the training length"), ("dot", "at full length")) if grows else ():
            figure.add_scatter(
                x=[None], y=[None], name=label, mode="lines", line={"color": theme.GREY, "dash": dash}
            )
        if is_log:
            ticks = [10**n for n in range(math.ceil(math.log10(steps[1])), int(math.log10(steps[-1])) + 1)]
            ticks = sorted(
                {
                    *ticks,
                    *(int(step) for step in steps[[1, -1]] if min(abs(np.log(step / np.array(ticks)))) > 0.6),
                }
            )
            figure.update_xaxes(
                type="log", tickvals=[floor, *ticks], ticktext=["0", *(f"{n:,}" for n in ticks)]
            )
        figure.update_yaxes(tickformat=".0%", row=1, col=1)
        theme.style(figure, theme.text(self.summary()), height=190 + 140 * len(panels))
        return figure.update_xaxes(
            title_text="training step" if over_steps else "run", row=len(panels), col=1
        )


def _span(values: pd.Series, shown: Callable[[Any], str]) -> str:
    return " to ".join(dict.fromkeys(shown(value) for value in (values.min(), values.max())))
