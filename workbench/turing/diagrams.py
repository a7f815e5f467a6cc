"""The tape through time, beside the tokens that carry it."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.turing.encoding import FREE
from workbench.turing.machine import Configuration, TuringMachine

_COLUMNS = ["panel", "row", "column", "symbol", "dot"]
_AXES = {"tape": ("tape cell", "step"), "tokens": ("place in the queue", "turn of the queue")}
_QUIET = {FREE: "#FFFFFF", "table": "#F3EEDD", "lit table": theme.INDIGO}


def space_time(configurations: Sequence[Configuration]) -> pd.DataFrame:
    rows = []
    for step, now in enumerate(configurations):
        cells = {now.head: FREE} | dict(enumerate(now.cells, now.left))
        rows += [("tape", step, position, symbol, position == now.head) for position, symbol in cells.items()]
    return pd.DataFrame(rows, columns=_COLUMNS)


def folded(symbols: Sequence[str], is_step: Sequence[bool], turn: int, first: int) -> pd.DataFrame:
    """The tokens in lines of `turn`, with columns numbered from `first` and token 0 in column 0."""
    rows = [
        ("tokens", place // turn, place % turn + first, symbol, dot)
        for place, (symbol, dot) in enumerate(zip(symbols, is_step, strict=True), -first)
    ]
    return pd.DataFrame(rows, columns=_COLUMNS)


def side_by_side(cells: pd.DataFrame, machine: TuringMachine, title: str) -> go.Figure:
    colours = _colours(machine, set(cells.symbol))
    levels = {symbol: level for level, symbol in enumerate(colours)}
    scale = [
        [(n + edge) / len(colours), colour] for n, colour in enumerate(colours.values()) for edge in (0, 1)
    ]
    figure = make_subplots(cols=2, horizontal_spacing=0.1, subplot_titles=["Turing machine", "Token stream"])
    for column, (panel, (x, y)) in enumerate(_AXES.items(), 1):
        part = cells[cells.panel == panel]
        grid = part.assign(level=part.symbol.map(levels)).pivot(index="row", columns="column", values="level")
        heatmap = go.Heatmap(z=grid.to_numpy("float32"), x=grid.columns, y=grid.index, colorscale=scale)
        heatmap.update(zmin=-0.5, zmax=len(colours) - 0.5, showscale=False, hoverinfo="x+y")
        dots = go.Scatter(
            x=part.column[part["dot"]], y=part.row[part["dot"]], mode="markers", hoverinfo="skip"
        )
        dots.update(
            marker={"color": theme.INK, "size": 4}, name="head, or a step's token", showlegend=column == 1
        )
        figure.add_traces([heatmap, dots], rows=1, cols=column)
        # Markers would otherwise pad the axes away from the cells.
        left, right, last = part.column.min() - 0.5, part.column.max() + 0.5, part.row.max() + 0.5
        figure.update_xaxes(title_text=x, range=[left, right], col=column)
        figure.update_yaxes(title_text=y, range=[last, -0.5], showgrid=False, col=column)
    for symbol, colour in colours.items():
        name = {FREE: "unused", machine.blank: f"{symbol} (blank)"}.get(symbol, symbol)
        marker = {"color": colour, "symbol": "square", "size": 11, "line": {"color": theme.GREY, "width": 1}}
        figure.add_scatter(x=[None], y=[None], mode="markers", marker=marker, name=theme.text(name))
    figure.update_layout(
        legend={"orientation": "h", "y": -0.12, "itemclick": False, "itemdoubleclick": False}
    )
    return theme.style(figure, theme.text(title), height=600)


def _colours(machine: TuringMachine, shown: set[str]) -> dict[str, str]:
    colours = {machine.blank: "#DDDDDD"} | theme.colours(machine.symbols[1:]) | _QUIET
    return {symbol: colour for symbol, colour in colours.items() if symbol in shown}
