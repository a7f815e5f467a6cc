"""The sections on forecasting: one model's diagnosis, three models side by side, and the audit."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.counting.audit import HELD_OUT, LEAST_ACCURACY, Audit
from workbench.counting.chapter import claims
from workbench.counting.diagnosis import Diagnosis, examine_encoder_decoder
from workbench.counting.diagnosis.wording import region_lines
from workbench.counting.recorded import Recorded
from workbench.counting.requirements import counting_subject
from workbench.findings import Figure, Listing, Section, Table
from workbench.training.runs import Run

_AGREEMENTS = {
    "agreement": "formula gives the model's answer",
    "agreement_without_drift": "with constant weights",
    "measured": "true count does",
    "wrong_matched": "formula gives its wrong answers",
}


def forecast_section(diagnosis: Diagnosis, verified: pd.DataFrame) -> Section:
    fit = diagnosis.faithfulness
    opening = (
        "If the account above is complete, counting tokens is enough to know the model's answer. A role is a "
        "token type between two given delimiters. We give each role a weight and a value, then count the "
        "roles in a new input and apply the model's read-out. The weights and values change with how "
        "much of the encoder's attention goes to `0` and `1` rather than to brackets. That correction is a "
        "table, fitted on in-distribution sequences while we scale that attention."
    )
    faithful = (
        f"On fresh in-distribution sequences the formula gives the model's own answer {fit.formula:.1%} of "
        f"the time, or {fit.without_drift:.1%} with constant weights. Giving the true count scores "
        f"{fit.true_count:.1%}."
    )
    if diagnosis.doubt or verified.empty:
        return Section("No forecast", (opening, faithful, diagnosis.summary()))
    rows = verified.set_index("shift")
    agreements = _agreements(rows)
    agreements.insert(0, "shift", [diagnosis.forecasts[name].setting for name in rows.index])
    errors = rows.assign(
        error=(rows.forecast - rows.measured).abs(), baseline_error=(fit.true_count - rows.measured).abs()
    )
    return Section(
        "A formula that predicts the mistakes",
        (
            opening,
            Listing(diagnosis.formula),
            faithful + " Applied to shifted inputs, which the model has not been run on, it forecasts this.",
            Table("forecasts", _reasons(diagnosis), "Each forecast, with the reason that the formula gives."),
            Figure(
                "forecast-and-measured",
                diagnosis.results["shifts"].plot(),
                diagnosis.shifts,
                "A good forecast sits on top of its bar. The forecasts were made first. The model was then "
                "run on other sequences.",
            ),
            Table(
                "agreement",
                agreements,
                "Answer by answer, on a further sample. Giving the true count matches no wrong answer.",
            ),
            claims.mistakes_are_predicted("this model", errors),
        ),
    )


def _percent(value: float) -> str:
    return "none" if pd.isna(value) else f"{value:.1%}"


def _agreements(scores: pd.DataFrame) -> pd.DataFrame:
    return scores[list(_AGREEMENTS)].map(_percent).rename(columns=_AGREEMENTS)


def _reasons(diagnosis: Diagnosis) -> pd.DataFrame:
    table = diagnosis.table
    accuracy = table.accuracy.map(_percent)
    return pd.DataFrame({"shift": table.setting, "forecast": accuracy, "reason": table.reason})


def side_by_side_section(runs: Sequence[Run], audit: Audit) -> Section:
    diagnoses = {run.name: examine_encoder_decoder(counting_subject(run.model, run.task)) for run in runs}
    table = pd.concat([diagnoses[run.name].verify(run.model).assign(model=run.name) for run in runs])
    usual = pd.Series({name: one.faithfulness.true_count for name, one in diagnoses.items()})
    origins = [
        (run.name, _percent(usual[run.name]), diagnoses[run.name].bias.in_words(), run.record.note)
        for run in runs
    ]
    audited = audit.table.dropna(subset="measured")
    return Section(
        "Equal accuracy, different failures",
        (
            "Training never changes the number of regions, and ends at one length, so any of several counts "
            "can serve as the constant. Accuracy cannot tell which a model took, and the choice decides "
            "where it fails.",
            Table(
                "three-models",
                pd.DataFrame(origins, columns=["model", "accuracy", "bias tokens", "how it was obtained"]),
                "Three shipped models at length 64, with cross-attention-only decoders. They were picked to "
                "differ.",
            ),
            Figure(
                "three-failures",
                _side_by_side_figure(diagnoses, table, usual),
                table,
                "Top: each region's attention outside its own ones. Bottom: accuracy under each shift, with "
                "the forecast marked; the dashed line is accuracy in distribution.",
            ),
            "The type of token is not the whole story. A region that leans on its own bracket is safe, "
            "while one that leans on all the brackets is not, so the share on brackets says little alone. "
            "The formulas, which tell one bracket from another, show the difference.",
            Listing(
                "\n".join(
                    line for name, one in diagnoses.items() for line in (name, *region_lines(one.weights))
                )
            ),
            "Three models that were picked to differ cannot test the link, so we test it on the "
            f"{audited.run.nunique()} models that the audit below diagnoses.",
            claims.bias_decides_failures(audited),
        ),
    )


def _side_by_side_figure(diagnoses: dict[str, Diagnosis], table: pd.DataFrame, usual: pd.Series) -> go.Figure:
    figure = make_subplots(
        2,
        len(diagnoses),
        subplot_titles=list(diagnoses),
        shared_yaxes=True,
        vertical_spacing=0.16,
        horizontal_spacing=0.03,
    )
    for column, (name, diagnosis) in enumerate(diagnoses.items(), 1):
        for token, rows in diagnosis.bias.table.groupby("token", sort=False):
            label = "other 1s" if token == "1" else token
            look = {"name": label, "legendgroup": label, "marker_color": theme.colour(token)}
            listed = any(trace.name == label for trace in figure.data)
            figure.add_bar(x=rows.region, y=rows.share, showlegend=not listed, row=1, col=column, **look)
        rows = table[table.model == name]
        shared = {
            "x": rows["shift"].str.replace("_", " "),
            "showlegend": column == 1,
            "row": 2,
            "col": column,
        }
        figure.add_bar(
            y=rows.measured,
            name="measured",
            legendgroup="measured",
            marker_color=theme.colour("model"),
            **shared,
        )
        marker = {
            "color": theme.ORANGE,
            "symbol": "diamond",
            "size": 9,
            "line": {"color": theme.INK, "width": 1},
        }
        figure.add_scatter(
            y=rows.forecast, name="forecast", legendgroup="forecast", mode="markers", marker=marker, **shared
        )
        figure.add_hline(
            usual[name], line={"dash": "dash", "color": theme.GREY, "width": 1}, row=2, col=column
        )
    figure.update_layout(barmode="stack", legend_traceorder="normal").update_annotations(font_size=13)
    figure.update_yaxes(tickformat=".0%", range=[0, 1.06]).update_xaxes(type="category")
    worst = table.measured.min()
    title = (
        f"All three score {usual.min():.1%} or more in distribution, and as little as {worst:.0%} outside it"
    )
    theme.style(figure, title, "shift", "accuracy", height=640).update_xaxes(title_text="region", row=1)
    return figure.update_yaxes(title_text="share of the bias", row=1, col=1)


def audit_section(recorded: Recorded) -> Section:
    audit = Audit(recorded.table)
    models, scores = audit.models, audit.by_shift
    held_out, weak = models[models.half == HELD_OUT], models.accuracy < LEAST_ACCURACY
    table, rows = _agreements(scores), audit.held_out
    worst = rows.loc[(rows.forecast - rows.measured).abs().idxmax()]
    table.insert(0, "models", scores.models)
    table.insert(0, "shift", scores.index.str.replace("_", " "))
    return Section(
        "An audit of the forecasts",
        (
            f"The audit has {len(models)} models at length 64, which differ in seed, BoS, position code and "
            f"decoder. The method was fixed without a look at the {len(held_out)} with odd seeds, and is "
            f"scored on those. Only models under {LEAST_ACCURACY:.0%} in distribution are left out: "
            f"{weak.sum()} in all, and {weak[held_out.index].sum()} of the held-out ones. Under some shift "
            f"{audit.failing} held-out models lose 20 points, and {audit.undetermined:.0%} are "
            "left undetermined. Learned positions cannot read a longer input.",
            Figure(
                "audit",
                audit.plot(),
                recorded.table,
                "A point per held-out model; a perfect forecast lies on the diagonal. Crosses are the "
                "baseline that assumes in-distribution accuracy holds.",
                recorded.command,
            ),
            f"The worst forecast is {worst.forecast:.0%} against a measured {worst.measured:.0%}, for a "
            f"model with `{worst.positions}` positions under the shift `{worst['shift']}`.",
            Table(
                "audit-agreement",
                table,
                "Held-out models, answer by answer. The last column pools their wrong answers.",
                recorded.command,
            ),
            claims.mistakes_are_predicted("models that the method was not developed on", scores),
        ),
    )
