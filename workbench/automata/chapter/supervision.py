"""Question 2: does training work with limited supervision?"""

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.automata.chapter import claims
from workbench.automata.chapter.recorded import COLOURS, add_published, add_seeds, recorded, scale
from workbench.automata.diagnosis.figures import LEGEND_BELOW, SHARE_AXIS
from workbench.automata.loading import load
from workbench.findings import Figure, Section, Table

# Liu et al.: the median accuracy on S5, by the probability that a label is shown.
PUBLISHED = {1: 0.99, 1 / 2: 0.98, 1 / 4: 0.88, 1 / 8: 0.13, 1 / 16: 0.07}
ASKED = {"output": "top of the stack", "wall": "at a wall?", "start": "is it zero?", "first": "first entry"}


def supervision_section() -> Section:
    sweep, runs = recorded("supervision")
    runs = runs.assign(
        model=runs["case"].str.contains("recurrent").map({True: "recurrent", False: "transformer"})
    )
    sparse, indirect = (runs[runs["case"].str.startswith(case)] for case in ("sparse", "indirect"))
    indirect = indirect.assign(label=indirect["automaton"] + " (" + indirect["labels"].map(ASKED) + ")")
    best = indirect[indirect["model"] == "transformer"].groupby("label", sort=False)["accuracy"].max()
    medians = sparse.pivot_table(
        index="label_probability", columns="model", values="accuracy", aggfunc="median"
    )
    seeds = indirect.groupby(["label", "model"], sort=False)["accuracy"].agg(
        lambda a: ", ".join(f"{x:.1%}" for x in a)
    )
    return Section(
        "Can it learn from indirect or sparse labels?",
        (
            f"{scale(sweep)} The paper uses S5 at length 100 where this uses {sparse['automaton'].iloc[0]}, "
            "and an LSTM where this uses a GRU. Runs with fewer labels get no more steps.",
            claims.indirect_labels_suffice(best),
            Table(
                "indirect-labels",
                seeds.unstack(sort=False).reset_index(),
                "Each seed's accuracy.",
                sweep.command,
            ),
            claims.sparse_labels_hurt(medians),
            claims.recurrence_needs_few_labels(medians),
            Figure(
                "sparse-labels",
                _sparse_figure(sparse, medians.iloc[0]),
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
