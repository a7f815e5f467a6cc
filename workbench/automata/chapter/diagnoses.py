"""The report's sections on diagnosis: its calibration, the shipped models, the forecast, and a user's run."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import nn

from probes import theme
from workbench.automata.chapter import claims
from workbench.automata.chapter.recorded import QUESTIONS, recorded
from workbench.automata.diagnosis import Diagnosis, examine
from workbench.automata.diagnosis.examination import audit
from workbench.automata.diagnosis.extraction import extract
from workbench.automata.diagnosis.figures import CAPTIONS, LEGEND_BELOW, MECHANISM_COLOURS
from workbench.automata.experiments.calibration import read_calibration
from workbench.automata.task import Simulation
from workbench.errors import InputError
from workbench.findings import Figure, Listing, Section, Table
from workbench.subject import Subject
from workbench.training.runs import load_run

SHIPPED = (
    "parity-100", "grid9-100", "flipflop-100", "d8-32", "a5-16", "s3-stuck",
    "parity-gru", "parity-scratchpad",
)  # fmt: skip
_EXAMPLES = {
    "a5-16": ("prefixes", "has 4 layers, and composes 16 permutations from the group A5"),
    "parity-100": ("prefixes", "has 2 layers, and gives the parity of 100 bits"),
    "parity-gru": ("middle", "is a recurrent network for parity"),
    "s3-stuck": ("accuracy", "has 1 layer, too few to compose permutations of three items"),
}
_SHOWN = [
    ("d8-32", "probes"),
    ("parity-100", "heads"),
    ("parity-100", "forecast"),
]
_EFFORT, _LEARNED = 0.25, 0.9
_AUDIT = ["accuracy", "skewed_accuracy", "skewed_forecast", "forecast_error", "unchanged_error"]


class _Shipped(NamedTuple):
    subject: Subject
    found: Diagnosis
    n_layers: int
    accuracy: float | None


@cache
def _shipped(name: str) -> _Shipped:
    run = load_run(name, Simulation)
    subject: Subject[Simulation] = Subject.of(run.model, run.task, effort=_EFFORT)
    found = examine(subject, with_shifts=name == "parity-100")
    return _Shipped(subject, found, run.record.model["n_layers"], run.record.accuracy)


def _shipped_audit(name: str) -> dict[str, object]:
    subject, found, *_ = _shipped(name)
    row = {"sweep": "shipped", "run": name, "accuracy": found.accuracy, "mechanism": found.mechanism}
    return (
        row
        if found.mechanism == "sequential"
        else row | audit(subject, found.forecast.extrapolation, found.accuracy)
    )


def examples_section() -> Section:
    items: list[str | Figure] = [
        "An automaton reads symbols and moves between states, and the model must name the state after each "
        "symbol. For parity, `1 0 1 1` has the answers 1, 1, 0, 1. Here are four trained models, and the "
        "four algorithms that we find."
    ]
    for name, (view, what) in _EXAMPLES.items():
        found = _shipped(name).found
        items += [f"`{name}` {what}. It is `{found.mechanism}`: {found.reason}.", _figure(found, view, name)]
    return Section("Which algorithm did each model learn?", tuple(items))


def diagnosis_section() -> Section:
    known, command = read_calibration()
    return Section(
        "Can the diagnosis be trusted?",
        (
            "We test it on models whose algorithm is known, most of them hand-built. Beside the four "
            "names above, `mixed` means that parts of the state use different algorithms, and `undetermined` "
            "that the evidence names none.",
            claims.diagnosis_is_right(known),
            Figure(
                "calibration",
                _confusion(known),
                known,
                "Right names lie on the diagonal. The models are constructions with their residual stream "
                "rotated at random, alone, side by side or on a quotient; trained GRUs; and untrained "
                "models, for which undetermined is right.",
                command,
            ),
            Table(
                "shipped-diagnoses",
                pd.DataFrame(map(_row, SHIPPED)),
                "The shipped models. L* is an algorithm that learns an automaton from a model's answers, and "
                "agreement is the share of its answers at full length that this gives too. The last column "
                "is the length of the shortest input on which it or a search found a wrong one.",
            ),
            *(_figure(_shipped(name).found, view, name) for name, view in _SHOWN),
        ),
    )


def forecast_section() -> Section:
    sweeps = {question: recorded(question) for question in QUESTIONS}
    runs = pd.concat([table.assign(sweep=question) for question, (_, table) in sweeps.items()])
    runs = runs[~runs["case"].str.contains("recurrent")]
    # The forecast was designed on four trained models, and a5-16 is one of them.
    runs = pd.concat([runs, pd.DataFrame(_shipped_audit(name) for name in SHIPPED if name != "a5-16")])
    # Step-by-step models hardly ever fail, and forecasting that would flatter the method.
    runs = runs[(runs["accuracy"] >= _LEARNED) & (runs["mechanism"] != "sequential")]
    runs = runs[["sweep", "run", *_AUDIT]].dropna()
    error, unchanged = runs[["forecast_error", "unchanged_error"]].mean()
    better = (runs["forecast_error"] < runs["unchanged_error"]).sum()
    return Section(
        "Forecasting failure",
        (
            "A model errs, or nearly errs, where the symbol counts are ones that training rarely met. The "
            "forecast fits that trend on the training distribution and extends it. It never runs the model "
            f"on a shifted input. It does better than expecting no change on {better} of {len(runs)} models.",
            claims.forecast_is_useful(runs),
            Figure(
                "forecast-audit",
                _forecasts(runs, error, unchanged),
                runs,
                "Points near the dashed line are good forecasts. They are every transformer of the sweeps "
                f"below, and every shipped one but `a5-16`, that reached {_LEARNED:.0%} and is not "
                "sequential. A point is the mean over shifts that give one symbol a probability of 0.05, "
                "0.25, 0.75 or 0.95. The errors in the title are taken shift by shift. None of these runs "
                "was used to design the forecast. The shipped runs' points were computed for this report.",
                " && ".join(str(sweep.command) for sweep, _ in sweeps.values()),
            ),
        ),
    )


def run_sections(model: nn.Module, task: Simulation, found: Diagnosis) -> tuple[Section, ...]:
    """All the evidence on one run."""
    figures = [_figure(found, view) for view in found.views()]
    sections = [Section("Diagnosis", (*figures[:1], Listing(str(found)), *figures[1:]))]
    try:
        extracted = extract(model, task)
    except InputError as error:
        return (*sections, Section("What it computes", (f"No automaton was extracted: {error}.",)))
    return (*sections, Section("What it computes", (extracted.summary(),)))


def _figure(found: Diagnosis, view: str, name: str = "") -> Figure:
    caption = f"`{name}`. {CAPTIONS[view]}" if name else CAPTIONS[view]
    views = found.views() if view == "forecast" else found.evidence_views()
    return Figure(f"{name}-{view}".strip("-"), found.plot(view), views[view], caption)


def _row(name: str) -> dict[str, object]:
    subject, found, n_layers, accuracy = _shipped(name)
    extracted = extract(subject.model, subject.task, rounds=2, effort=_EFFORT / 2)
    roles = found.heads.loc[found.heads["confirmed"].astype(bool), "role"].unique()
    return {
        "run": name,
        "layers": n_layers,
        "accuracy": f"{accuracy:.2%}",
        "diagnosis": found.mechanism,
        "confirmed heads": ", ".join(roles) or "none",
        "L* states": f"{extracted.automaton.n_states}{' (the target)' * extracted.equivalent}",
        "agreement": f"{extracted.agreement:.1%}",
        "shortest failure": len(extracted.counterexample or ()) or "none found",
    }


def _forecasts(runs: pd.DataFrame, error: float, unchanged: float) -> go.Figure:
    ends = [runs[["skewed_accuracy", "skewed_forecast"]].min(axis=None) - 0.02, 1]
    line = {"dash": "dash", "color": theme.GREY}
    figure = go.Figure(go.Scatter(x=ends, y=ends, mode="lines", name="perfect", line=line))
    points = {"x": runs["skewed_accuracy"], "text": runs["run"], "mode": "markers", "opacity": 0.75}
    for column, name, colour in (
        ("accuracy", "expecting no change", "control"),
        ("skewed_forecast", "forecast", "forecast"),
    ):
        figure.add_scatter(y=runs[column], name=name, marker_color=theme.colour(colour), **points)
    figure.update_xaxes(tickformat=".0%").update_yaxes(tickformat=".0%").update_layout(legend=LEGEND_BELOW)
    title = (
        f"The forecast is off by {100 * error:.1f} points on average, and expecting no change by "
        f"{100 * unchanged:.1f}"
    )
    return theme.style(figure, title, "accuracy under the shifts", "expected accuracy")


def _confusion(known: pd.DataFrame) -> go.Figure:
    names = list(MECHANISM_COLOURS)
    counts = pd.crosstab(known["truth"], known["diagnosis"]).reindex(index=names, columns=names, fill_value=0)
    shares = counts.div(counts.sum(axis=1), axis=0).to_numpy()
    heatmap = go.Heatmap(
        z=shares, x=names, y=names, text=counts.to_numpy(), texttemplate="%{text}", showscale=False
    )
    figure = go.Figure(heatmap).update_yaxes(autorange="reversed", showgrid=False)
    title = f"{np.trace(counts)} of {len(known)} models of known mechanism are named rightly"
    return theme.style(figure, title, "diagnosis", "known mechanism")
