"""Question 2: does training work with limited supervision?"""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.automata.chapter.recorded import COLOURS, add_published, add_seeds, recorded, scale
from workbench.automata.diagnosis.figures import LEGEND_BELOW, SHARE_AXIS
from workbench.automata.loading import load
from workbench.findings import Check, Figure, Finding, Section, Table

# Liu et al.: the median accuracy on S5, by the probability that a label is shown.
PUBLISHED = {1: 0.99, 1 / 2: 0.98, 1 / 4: 0.88, 1 / 8: 0.13, 1 / 16: 0.07}
ASKED = {"output": "top of the stack", "wall": "at a wall?", "start": "is it zero?", "first": "first entry"}


def supervision_section() -> Section:
    sweep, runs = recorded("supervision")
    runs = runs.assign(
        model=runs["case"].str.contains("recurrent").map({True: "recurrent", False: "transformer"})
    )
    sparse, indirect = (runs[runs["case"].str.startswith(case)] for case in ("sparse", "indirect"))
    indirect = indirect.assign(label=indirect["automaton"] + ": " + indirect["labels"].map(ASKED))
    best = indirect[indirect["model"] == "transformer"].groupby("label", sort=False)["accuracy"].max()
    medians = sparse.pivot_table(
        index="label_probability", columns="model", values="accuracy", aggfunc="median"
    )
    fewest, drop = medians.iloc[0], medians["transformer"].iloc[-1] - medians["transformer"].iloc[0]
    where = f"from all labels to 1 in {1 / medians.index[0]:.0f}"
    seeds = indirect.groupby(["label", "model"], sort=False)["accuracy"].agg(
        lambda a: ", ".join(f"{x:.1%}" for x in a)
    )
    return Section(
        "Question 2: limited supervision",
        (
            f"{scale(sweep)} The paper uses S5 at length 100 where this uses {sparse['automaton'].iloc[0]}, "
            "and an LSTM where this uses a GRU. Runs with fewer labels get no more steps.",
            Finding(
                "A transformer learns from labels that are only a function of the state.",
                tuple(Check(f"Best run on {label}", value, "≥", 0.99) for label, value in best.items()),
                published="99.7% or more on each",
            ),
            Table(
                "indirect-labels",
                seeds.unstack(sort=False).reset_index(),
                "Each seed's accuracy.",
                sweep.command,
            ),
            Finding(
                "Sparse labels hurt a transformer, and not a recurrent model.",
                (
                    Check(f"Fall in the transformer's median, {where}", drop, "≥", 0.1),
                    Check(
                        "The recurrent model's median with the fewest labels", fewest["recurrent"], "≥", 0.99
                    ),
                ),
                published="from 99% to 7%; the LSTM stays at 100%",
            ),
            Figure(
                "sparse-labels",
                _sparse_figure(sparse, fewest),
                sparse[["model", "automaton", "label_probability", "seed", "accuracy", "mechanism"]],
                "Dots are seeds and lines are medians. Scoring uses every position.",
                sweep.command,
            ),
        ),
    )


def _sparse_figure(runs: pd.DataFrame, fewest: pd.Series) -> go.Figure:
    figure = make_subplots(1, 1)
    for model, rows in runs.groupby("model", sort=False):
        table = rows.pivot(index="seed", columns="label_probability", values="accuracy")
        add_seeds(figure, table.columns, table, model, COLOURS[model], 1, 1)
    add_published(figure, PUBLISHED, "the paper's transformer, on S5", 1, 1)
    ticks = {"tickvals": list(PUBLISHED), "ticktext": [f"1/{1 / p:.0f}" if p < 1 else "1" for p in PUBLISHED]}
    figure.update_xaxes(type="log", autorange="reversed", **ticks).update_yaxes(**SHARE_AXIS)
    theme.reference_line(
        figure.update_layout(legend=LEGEND_BELOW), 1 / load(runs["automaton"].iloc[0]).n_states
    )
    title = (
        f"With the fewest labels the transformer gets {fewest['transformer']:.0%}, and the GRU "
        f"{fewest['recurrent']:.0%}"
    )
    return theme.style(figure, title, "probability that a label is shown", "accuracy")
