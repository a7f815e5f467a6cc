"""Audit the diagnosis on many trained models: forecast first, then measure."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

import probes
from probes import theme
from workbench.counting.diagnosis import examine_encoder_decoder
from workbench.counting.requirements import counting_subject
from workbench.task import accuracy
from workbench.training.runs import Run

DEVELOPMENT, HELD_OUT = "development", "held out"
LEAST_ACCURACY, LARGE_LOSS = 0.9, 0.2


def audit_run(run: Run) -> pd.DataFrame:
    """A row per shift. Odd seeds are held out, and a model under 90% gets one row with no forecast."""
    subject = counting_subject(run.model, run.task, decoder_only=False)
    model, task = run.model, subject.task
    score = accuracy(model, task)
    facts = {
        "run": run.name,
        "seed": run.record.seed,
        "half": HELD_OUT if (run.record.seed or 0) % 2 else DEVELOPMENT,
        "bos": task.bos,
        "positions": model.cfg.positions,
        "decoder_d_mlp": model.cfg.decoder_d_mlp,
        "accuracy": score,
    }
    if score < LEAST_ACCURACY:
        return pd.DataFrame([facts])
    diagnosis = examine_encoder_decoder(subject)
    shares = diagnosis.bias.table.groupby("token").share.mean()
    facts |= {
        "determined": diagnosis.doubt is None,
        "faithfulness": diagnosis.faithfulness.formula,
        "bias_share_zeros": shares["0"],
        "bias_share_brackets": shares["["] + shares["]"],
    }
    return pd.DataFrame([facts]).merge(diagnosis.verify(model), how="cross")


@dataclass(frozen=True, eq=False)
class Audit(probes.Result):
    """A row per model and shift. The scores are of the held-out half, undetermined models included."""

    table: pd.DataFrame

    @property
    def models(self) -> pd.DataFrame:
        return self.table.drop_duplicates("run")

    @property
    def held_out(self) -> pd.DataFrame:
        rows = self.table[(self.table.half == HELD_OUT) & (self.table.accuracy >= LEAST_ACCURACY)]
        return rows.astype({"determined": bool})

    @property
    def failing(self) -> int:
        """The held-out models that lose 20 points under some shift."""
        rows = self.held_out
        return int(rows.run[rows.accuracy - rows.measured >= LARGE_LOSS].nunique())

    @property
    def undetermined(self) -> float:
        return float(1 - self.held_out.drop_duplicates("run").determined.mean())

    @property
    def by_shift(self) -> pd.DataFrame:
        """Means over models, except `wrong` and `wrong_matched`, which pool their wrong answers."""
        rows = self.held_out
        rows = rows.assign(
            error=(rows.forecast - rows.measured).abs(),
            baseline_error=(rows.accuracy - rows.measured).abs(),
            matched=rows.wrong_matched.fillna(0) * rows.wrong,
        )
        groups = rows.groupby("shift", sort=False)
        means = groups[["agreement", "agreement_without_drift", "measured", "error", "baseline_error"]].mean()
        return means.assign(
            models=groups.size(),
            wrong=groups.wrong.sum(),
            wrong_matched=groups.matched.sum() / groups.wrong.sum(),
        )

    def summary(self) -> str:
        errors = self.by_shift.mean()
        return (
            f"On {self.held_out.run.nunique()} held-out models the forecast is off by "
            f"{100 * errors.error:.1f} points; assuming that accuracy holds is off by "
            f"{100 * errors.baseline_error:.1f}"
        )

    def plot(self) -> go.Figure:
        """Forecast against measured accuracy, a panel per shift."""
        shifts = list(self.by_shift.index)
        titles = [name.replace("_", " ") for name in shifts]
        figure = make_subplots(
            2, 3, subplot_titles=titles, shared_yaxes=True, vertical_spacing=0.17, horizontal_spacing=0.04
        )
        for number, name in enumerate(shifts):
            rows = self.held_out[self.held_out["shift"] == name]
            panel = {"row": number // 3 + 1, "col": number % 3 + 1}
            line = {"color": theme.LIGHT_GREY, "width": 1}
            figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", line=line, showlegend=False, **panel)
            for column, label, marker in (
                ("accuracy", "accuracy holds", {"color": theme.GREY, "symbol": "x-thin-open"}),
                ("forecast", "forecast", {"color": theme.colour("forecast"), "size": 7}),
            ):
                look = {"name": label, "legendgroup": label, "showlegend": number == 0, "marker": marker}
                figure.add_scatter(
                    x=rows.measured,
                    y=rows[column],
                    mode="markers",
                    hovertext=rows.run.map(theme.text),
                    **look,
                    **panel,
                )
        axis = {"range": [0, 1.05], "tickformat": ".0%", "dtick": 0.25}
        figure.update_xaxes(axis).update_yaxes(axis).update_annotations(font_size=13)
        figure.update_layout(legend={"x": 0.75, "y": 0.25})
        return theme.style(figure, self.summary(), "measured accuracy", "predicted accuracy", height=620)
