"""Question 1: does training find shortcuts, and which?"""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.automata.chapter import claims
from workbench.automata.chapter.recorded import recorded, scale
from workbench.automata.diagnosis.figures import LEGEND_BELOW, MECHANISM_COLOURS
from workbench.automata.task import Simulation
from workbench.findings import Figure, Section, Table

# Liu et al.: the best of 20 runs, at length 100 and width 512.
PUBLISHED = pd.DataFrame.from_dict(
    {
        "dyck": [99.3, 100, 100, 100, 100, 100, 100, 100, 100, 100],
        "grid9": [92.2, 100, 100, 100, 100, 100, 100, 100, 100, 100],
        "C2": [77.6, 99.8, 99.9, 100, 100, 99.5, 100, 99.7, 100, 100],
        "C3": [54.6, 94.6, 96.7, 99.4, 100, 100, 99.8, 100, 100, 100],
        "C2^3": [65.0, 77.9, 99.9, 97.9, 100, 99.8, 98.2, 99.9, 95.9, 80.6],
        "D6": [25.4, 27.2, 47.4, 75.2, 100, 100, 100, 100, 100, 100],
        "D8": [45.6, 98.0, 100, 100, 100, 100, 100, 100, 100, 100],
        "Q8": [31.6, 49.2, 59.6, 60.4, 73.5, 99.3, 100, 100, 100, 100],
        "A5": [12.5, 23.1, 32.5, 46.7, 71.2, 98.8, 100, 100, 100, 100],
        "S5": [7.9, 11.8, 14.6, 19.7, 26.0, 28.4, 32.8, 51.8, 97.2, 99.9],
    },
    orient="index",
    columns=[1, 2, 3, 4, 5, 6, 7, 8, 12, 16],
).div(100)


def depth_section() -> Section:
    sweep, runs = recorded("depth")
    best = runs.pivot_table(index="automaton", columns="n_layers", values="accuracy", aggfunc="max")
    best = best.reindex(PUBLISHED.index)
    published = PUBLISHED.reindex(columns=best.columns)
    common = _common_states(Simulation("S5", sweep.length // 2))
    data = runs[["automaton", "n_layers", "seed", "accuracy", "mechanism", "spans"]]
    both = pd.DataFrame({"best": best.stack(), "published": published.stack()})
    numbers = both.rename_axis(["automaton", "n_layers"])
    return Section(
        "Does training find shortcuts?",
        (
            f"{scale(sweep)} The last 40% of every run is at full length. The paper shows the best of 20 "
            "runs at length 100 and width 512, after 37,000 steps or more, so its figures are a guide to "
            "the pattern and not to the values. Groups are read as generators, and not as whole-group "
            "tokens.",
            "Short inputs make a large group easier than its algebra suggests, if its tokens spread slowly "
            f"over its states. Halfway through, nine inputs to S5 in ten are in {common} "
            "of its 120 states. So success on S5 here says nothing against the paper's lower bound. The next "
            "section uses tokens that mix at once.",
            claims.shortcuts_are_found(runs, sweep.length),
            claims.algebra_needs_depth(runs, common / 120),
            Table(
                "least-depth",
                _least_depths(runs),
                "The least sufficient depth: the fewest layers with which a run reaches 99%. Ours were "
                f"trained with {', '.join(map(str, best.columns))} layers. Families are small, so one "
                "automaton can decide their order.",
                sweep.command,
            ),
            Figure(
                "depth",
                _beside_paper(best, published),
                numbers.reset_index(),
                "Best accuracy over the seeds.",
                sweep.command,
            ),
            Figure(
                "algorithm-map",
                _algorithm_map(data),
                data,
                "A square per seed, with its accuracy in percent, rounded down. A run is undetermined if it "
                "tracks neither the state nor a quotient, or if its evidence falls between flat and scan. At "
                "so short a length those two lie close, and a name can change with the diagnosis's seed.",
                sweep.command,
            ),
        ),
    )


def _least_depths(runs: pd.DataFrame) -> pd.DataFrame:
    published = PUBLISHED.rename_axis(index="automaton", columns="n_layers").stack().rename("accuracy")
    ours, theirs = claims.least_depths(runs), claims.least_depths(published.reset_index())
    rows = [
        (
            family,
            ", ".join(f"{name}: {depth:.0f}" for name, depth in ours[names].dropna().items()),
            f"{ours[names].mean():.2f}",
            f"{theirs[names].mean():.2f}",
        )
        for family, names in claims.FAMILIES.items()
    ]
    return pd.DataFrame(rows, columns=["family", "layers", "mean", "the paper's mean"])


def _common_states(task: Simulation) -> int:
    """The fewest states in which 90% of the inputs end."""
    counts = task.sample(20_000, device="cpu").targets[:, -1].bincount().sort(descending=True).values
    return int((counts.cumsum(0) < 0.9 * counts.sum()).sum()) + 1


def _beside_paper(best: pd.DataFrame, published: pd.DataFrame) -> go.Figure:
    figure = make_subplots(
        1, 2, subplot_titles=["ours", "the paper's"], shared_yaxes=True, horizontal_spacing=0.03
    )
    for column, table in enumerate((best, published), 1):
        heatmap = go.Heatmap(
            z=table.to_numpy(), x=table.columns.astype(str), y=table.index, zmin=0, zmax=1,
            texttemplate="%{z:.1%}", showscale=False, xgap=2, ygap=2,
        )  # fmt: skip
        figure.add_trace(heatmap, 1, column)
    figure.update_xaxes(type="category").update_yaxes(autorange="reversed", showgrid=False)
    solved = (best.max(axis=1) >= 0.99).sum()
    title = (
        f"{solved} of the {len(best)} automata are learned to 99% with at most {best.columns.max()} layers"
    )
    return theme.style(figure.update_annotations(font_size=13), title, "layers", "automaton", height=480)


def _algorithm_map(runs: pd.DataFrame) -> go.Figure:
    depths, seeds = np.unique(runs["n_layers"]), runs["seed"].rank(method="dense")
    runs = runs.assign(
        x=depths.searchsorted(runs["n_layers"]) + (seeds - (seeds.max() + 1) / 2) * 0.5 / seeds.max()
    )
    figure = go.Figure()
    for mechanism, colour in MECHANISM_COLOURS.items():
        rows = runs[runs["mechanism"] == mechanism]
        ink = "white" if mechanism in ("flat", "scan", "sequential") else theme.INK
        figure.add_scatter(
            x=rows["x"], y=rows["automaton"], name=mechanism, mode="markers+text",
            text=np.floor(100 * rows["accuracy"]).astype(int), textfont={"size": 11, "color": ink},
            marker={"symbol": "square", "size": 28, "color": colour},
        )  # fmt: skip
    figure.update_xaxes(tickvals=list(range(len(depths))), ticktext=depths, range=[-0.5, len(depths) - 0.5])
    figure.update_yaxes(categoryorder="array", categoryarray=PUBLISHED.index[::-1], showgrid=False)
    counts = runs["mechanism"].value_counts().drop("undetermined", errors="ignore")
    title = f"Which algorithm appears where: {', '.join(f'{n} {name}' for name, n in counts.items())}"
    return theme.style(figure.update_layout(legend=LEGEND_BELOW), title, "layers", "automaton", height=560)
