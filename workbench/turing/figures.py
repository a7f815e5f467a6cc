"""The chapter's plots, each from one of the experiments' tables."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from probes import theme
from workbench.turing.experiments import SITES

_BELOW = {"orientation": "h", "y": -0.2}


def attention(pattern: Float[Tensor, "query key"], window: int, share: float) -> go.Figure:
    figure = go.Figure(go.Heatmap(z=pattern.numpy(), zmin=0, zmax=1, colorbar_title_text="attention"))
    edge = {"color": theme.GREY, "dash": "dash", "width": 1}
    figure.add_scatter(
        x=[0, len(pattern) - 1], y=[0, len(pattern) - 1], mode="lines", line=edge, name="newest token"
    )
    figure.update_yaxes(autorange="reversed", showgrid=False, scaleanchor="x", constrain="domain")
    figure.update_xaxes(constrain="domain")
    figure.update_layout(showlegend=True, legend={"x": 0.55, "y": 0.98})
    title = f"The head puts {share:.0%} of its attention on the oldest token, {window - 1} places back"
    return theme.style(figure, title, "key position", "query position", height=480)


def probe_scores(table: pd.DataFrame) -> go.Figure:
    labels = list(table.label.unique())
    figure = make_subplots(
        cols=len(labels), shared_yaxes=True, subplot_titles=labels, horizontal_spacing=0.03
    )
    for column, label in enumerate(labels, 1):
        rows = table[table.label == label]
        x, common = (
            rows.site.map(SITES).str.replace(r" (\w+)$", r"<br>\1", regex=True),
            {"showlegend": column == 1},
        )
        errors = {"array": rows.high - rows.score, "arrayminus": rows.score - rows.low, "thickness": 1.2}
        traces = [go.Bar(x=x, y=rows.score, error_y=errors, name="probe", marker_color=theme.BLUE, **common)]
        for control, dash in (("token_only", "solid"), ("untrained", "dot"), ("majority", "dash")):
            line = {"color": theme.colour(control), "dash": dash}
            traces.append(
                go.Scatter(x=x, y=rows[control], name=control.replace("_", " "), line=line, **common)
            )
        figure.add_traces(traces, rows=1, cols=column)
    figure.update_yaxes(range=[0, 1.05], tickformat=".0%")
    figure.update_layout(legend=_BELOW | {"y": -0.28})
    exact = table[table.score >= 0.99].groupby("label", sort=False).site.first().map(SITES)
    title = "Probes first read " + ", ".join(f"the {label} {site}" for label, site in exact.items())
    return theme.style(figure, title, "residual stream", "held-out accuracy")


def sizes(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    series = {
        "weight_bits": ("bits in the weights", theme.GREEN),
        "parameters": ("parameters", theme.BLUE),
        "window_bits": ("bits in the window's tokens", theme.ORANGE),
    }
    for column, (name, colour) in series.items():
        figure.add_scatter(x=table.input_length, y=table[column], name=name, line_color=colour)
    figure.update_xaxes(type="log", tickvals=table.input_length, tickformat=",")
    figure.update_yaxes(type="log", dtick=1)
    figure.update_layout(legend=_BELOW)
    counts, lengths = " or ".join(f"{n:,}" for n in table.parameters.unique()), table.input_length
    title = f"The same {counts} parameters serve inputs of {lengths.min():,} to {lengths.max():,} bits"
    return theme.style(figure, title, "input length (cells)", "size")


def cost(table: pd.DataFrame) -> go.Figure:
    figure, colours, slopes = go.Figure(), theme.colours(table.machine), []
    for name, rows in table.groupby("machine", sort=False):
        figure.add_scatter(x=rows.space, y=rows.tokens_per_step, name=name, line_color=colours[name])
        slopes.append(np.polyfit(rows.space, rows.tokens_per_step, 1)[0])
    spaces, line = sorted(set(table.space)), {"color": theme.GREY, "dash": "dash"}
    figure.add_scatter(x=spaces, y=spaces, name="every move to the left", mode="lines", line=line)
    figure.update_layout(legend=_BELOW)
    title = f"A step costs {min(slopes):.2f} to {max(slopes):.2f} more tokens for each cell of space"
    return theme.style(figure, title, "space s (cells, and tokens in the window)", "tokens per step")


def softness(table: pd.DataFrame) -> go.Figure:
    figure, proven = go.Figure(), table[table.guaranteed > 0]
    figure.add_scatter(x=table.score, y=table.measured, name="measured", line_color=theme.GREEN)
    line = {"color": theme.GREY, "dash": "dash"}
    figure.add_scatter(x=proven.score, y=proven.guaranteed, name="guaranteed for any run", line=line)
    figure.update_yaxes(type="log", dtick=1)
    figure.update_xaxes(dtick=1)
    figure.update_layout(legend=_BELOW)
    growth = np.exp(np.polyfit(table.score, np.log(table.measured), 1)[0])
    title = f"Each unit of score makes the widest exact window {growth:.1f} times as wide"
    return theme.style(figure, title, "score of the oldest token", "widest exact window (tokens)")
