"""Questions 3 and 4: are shortcuts brittle, and can a transformer be guided away from them?"""

from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.automata.chapter import claims
from workbench.automata.chapter.recorded import (
    COLOURS,
    LENGTH_COLUMNS,
    SKEW_COLUMNS,
    add_published,
    add_seeds,
    recorded,
    scale,
)
from workbench.automata.diagnosis.figures import LEGEND_BELOW, SHARE_AXIS
from workbench.automata.loading import load
from workbench.automata.task import Simulation
from workbench.findings import Figure, Section, Table
from workbench.task import accuracy
from workbench.training.runs import load_run

# Liu et al.: parity trained at length 40, by Pr(1). The figures are approximate.
PUBLISHED = {0.05: 0.82, 0.25: 0.95, 0.5: 1.0, 0.75: 0.97, 0.95: 0.85}
GUIDES = {"neither": theme.BLUE, "recency bias": theme.SKY, "scratchpad": theme.ORANGE, "both": theme.GREEN}
_SCORES = list(SKEW_COLUMNS | LENGTH_COLUMNS)
_CAPTION = "Dots are seeds and lines are medians. On a longer input, every position is scored."


def brittleness_section() -> Section:
    sweep, runs = recorded("brittleness")
    parity = runs[runs["automaton"] == "parity"]
    medians = parity.groupby("case")[_SCORES].median()
    ours, recurrent = medians.loc["transformer"], medians.loc["recurrent"]
    skewed = ours[list(SKEW_COLUMNS)].min()
    title = (
        f"On skewed parity the transformer falls to {skewed:.0%}, and at four times the length to "
        f"{ours['accuracy_x4']:.0%}. The GRU's lowest is {recurrent.min():.1%}"
    )
    return Section(
        "Are shortcuts brittle?",
        (
            f"{scale(sweep)} The paper trains at length 40, with far wider models. Positions here are "
            "sinusoidal, since learned ones cannot read a longer input at all. A run's fall is its accuracy "
            "as trained less that under the worst shift. The checks take the median over seeds.",
            claims.shortcuts_break(parity),
            claims.recurrence_holds(parity),
            Figure(
                "brittleness",
                _shift_figure(runs, COLOURS, title),
                runs[["case", "automaton", "seed", *_SCORES, "mechanism"]],
                _CAPTION,
                sweep.command,
            ),
        ),
    )


def lowest_medians(runs: pd.DataFrame) -> pd.Series:
    """Each case's median over seeds, under the shift that is worst for it."""
    return runs.groupby("case", sort=False)[_SCORES].median().min(axis=1)


def guiding_section() -> Section:
    sweep, runs = recorded("guiding")
    worst = lowest_medians(runs)
    shipped = load_run("parity-scratchpad", Simulation)
    shifts: list[dict[str, Any]] = [
        {"length": 4 * shipped.task.length},
        {"probabilities": [0.95, 0.05]},
        {"probabilities": [0.05, 0.95]},
    ]
    usual = accuracy(shipped.model, shipped.task, n=200)
    held = min(accuracy(shipped.model, shipped.task.vary(**shift), n=200) for shift in shifts)
    names = runs.groupby("case", sort=False)["mechanism"].agg(", ".join)
    table = pd.DataFrame({"lowest median": worst.map("{:.1%}".format), "diagnosis by seed": names})
    title = "The lowest accuracy under any shift is " + ", ".join(
        f"{x:.0%} with {case}" for case, x in worst.items()
    )
    return Section(
        "Can training be guided away from shortcuts?",
        (
            f"{scale(sweep)} With a scratchpad, each symbol is followed by its state as a token, and at "
            "test time the model writes those itself. The recency bias is ALiBi, in place of sinusoidal "
            "positions. Alone it has a handicap: with no absolute position, a run of equal symbols at the "
            "start cannot be counted.",
            claims.guidance_works(runs, usual - held),
            claims.stepwise_models_hold(runs),
            "With a scratchpad alone the positions are sinusoidal, so a longer input puts the model at "
            "positions that it was never trained on.",
            Figure(
                "guiding",
                _shift_figure(runs.assign(automaton="parity"), GUIDES, title),
                runs[["case", "seed", *_SCORES, "mechanism"]],
                _CAPTION,
                sweep.command,
            ),
            Table(
                "guiding-diagnoses",
                table.rename_axis("guide").reset_index(),
                "What each guide led to.",
                sweep.command,
            ),
        ),
    )


def _shift_figure(runs: pd.DataFrame, colours: dict[str, str], title: str) -> go.Figure:
    """A row per automaton: skewed probabilities on the left, longer inputs on the right."""
    names = list(runs["automaton"].unique())
    figure = make_subplots(len(names), 2, shared_yaxes=True, horizontal_spacing=0.04, vertical_spacing=0.06)
    for (name, case), rows in runs.groupby(["automaton", "case"], sort=False):
        for column, axis in enumerate((SKEW_COLUMNS, LENGTH_COLUMNS), 1):
            add_seeds(
                figure,
                list(axis.values()),
                rows[list(axis)],
                case,
                colours[case],
                names.index(name) + 1,
                column,
            )
    add_published(figure, PUBLISHED, "the paper's plain transformer", names.index("parity") + 1, 1)
    for row, name in enumerate(names, 1):
        line = {"dash": "dot", "color": theme.GREY, "width": 1}
        note = {"text": "chance", "font": {"color": theme.GREY}}
        figure.add_hline(
            y=1 / load(name).n_states,
            line=line,
            annotation=note,
            annotation_position="bottom left",
            row=row,
            col="all",
        )
        figure.update_yaxes(title=f"accuracy on {name}", row=row, col=1)
    for column, (axis, label) in enumerate(
        [(SKEW_COLUMNS, "Pr(1)"), (LENGTH_COLUMNS, "length / training length")], 1
    ):
        figure.update_xaxes(tickvals=list(axis.values()), col=column).update_xaxes(
            title=label, row=len(names), col=column
        )
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW)
    return theme.style(figure, title, height=240 + 200 * len(names))
