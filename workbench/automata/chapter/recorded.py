"""What the sections on the four questions share: their recorded sweeps, and one way to draw seeds."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from workbench.training.sweeps.results import Sweep, read_sweep

QUESTIONS = ("depth", "supervision", "brittleness", "guiding")
COLOURS = {"transformer": theme.BLUE, "recurrent": theme.GREEN}
SKEW_COLUMNS: dict[str, float] = {
    "accuracy_p05": 0.05,
    "accuracy_p25": 0.25,
    "accuracy": 0.5,
    "accuracy_p75": 0.75,
    "accuracy_p95": 0.95,
}
LENGTH_COLUMNS: dict[str, float] = {"accuracy": 1, "accuracy_x2": 2, "accuracy_x4": 4}


def recorded(question: str) -> tuple[Sweep, pd.DataFrame]:
    """A question's sweep, and its finished runs."""
    sweep = read_sweep(f"automata-{question}")
    return sweep, sweep.table[sweep.table["status"] == "finished"]


def scale(sweep: Sweep) -> str:
    """How large the runs were, in words."""
    length, table = sweep.length, sweep.table
    steps = " or ".join(f"{n:,.0f}" for n in sorted(table["steps"].dropna().unique()))
    missing = (table["status"] != "finished").sum()
    note = f" {missing} of the {len(table)} runs did not finish." if missing else ""
    return (
        f"Inputs have length {length}. Each setting has {table['seed'].nunique()} seeds, trained for {steps} "
        f"steps on {sweep.hardware}.{note}"
    )


def add_seeds(
    figure: go.Figure, x: Sequence[float], runs: pd.DataFrame, name: str, colour: str, row: int, column: int
) -> None:
    """A line through the medians and a dot per seed. `runs` has a row per seed and a column per x."""
    new = all(trace.name != name for trace in figure.data)
    shared = {"name": name, "legendgroup": name, "row": row, "col": column}
    figure.add_scatter(x=list(x), y=runs.median(), mode="lines", line_color=colour, showlegend=new, **shared)
    dots = {"color": colour, "size": 6, "opacity": 0.6}
    figure.add_scatter(
        x=list(x) * len(runs),
        y=runs.to_numpy().ravel(),
        mode="markers",
        marker=dots,
        showlegend=False,
        **shared,
    )


def add_published(figure: go.Figure, points: dict[float, float], name: str, row: int, column: int) -> None:
    style = {"line": {"color": theme.colour("published"), "dash": "dash", "width": 1.2}, "marker_symbol": "x"}
    figure.add_scatter(x=list(points), y=list(points.values()), name=name, row=row, col=column, **style)
