"""A circuit as a graph with layers as rows, and its direct effects on the logits."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from probes import theme

MOST_EDGES, _MOST_BARS = 50, 24
_INPUTS = {
    "q": ("into a query", theme.VERMILION, -1),
    "k": ("into a key", theme.GREEN, 0),
    "v": ("into a value", theme.BLUE, 1),
    "": ("into an MLP or the logits", theme.GREY, 0),
}
# In pixels, which are also the units of the axes. `_BOX` and `_HALF` are half a node's width and height.
_ROW, _COLUMN, _BOX, _HALF = 104, 164, 60, 19
Groups = Sequence[Sequence[str]]


def _placed(nodes: pd.DataFrame, edges: pd.DataFrame, alternatives: Groups) -> pd.DataFrame:
    """The drawn nodes, each with its `row` label and its centre."""
    shown = {*edges["sender"], *edges["receiver"]}
    shown.update(*(group for group in alternatives if shown.intersection(group)))
    nodes = nodes[nodes["node"].isin(shown)].set_index("node")
    rows = nodes.index.str.replace(r"^L(\d+)H\d+$", r"layer \1 heads", regex=True)
    rows = rows.str.replace(r"^L(\d+)MLP$", r"layer \1 MLP", regex=True)
    nodes = nodes.assign(
        row=rows.str.replace("^(embed|pos)$", "input", regex=True).str.replace("logits", "output")
    )
    across = nodes.groupby("row").cumcount() - (nodes.groupby("row")["kept"].transform("size") - 1) / 2
    return nodes.assign(x=across * _COLUMN, y=pd.factorize(nodes["row"])[0] * _ROW)


def _route(start: np.ndarray, end: np.ndarray, taken: list[tuple[float, float, float]]) -> np.ndarray:
    """A smooth line that passes the rows between its ends in the nearest free lane, and takes it."""
    rows, points = np.arange(start[1] - _HALF + _ROW, end[1], _ROW), [start, end]
    if len(rows):
        lanes = sorted(range(-1400, 1401, 7), key=lambda x: abs(x - start[0]) / 2 + abs(x - end[0]))
        near = [(x, half) for x, y, half in taken if rows[0] <= y <= rows[-1]]
        lane = next(lane for lane in lanes if all(abs(lane - x) > half for x, half in near))
        taken += [(lane, y, 1) for y in rows]
        points[1:1] = np.array([[lane, rows[0] - _HALF], [lane, rows[-1] + _HALF]])
    t = np.linspace(0, 1, 17)[:, None]
    return np.vstack([a + (b - a) * np.hstack([(3 - 2 * t) * t**2, t]) for a, b in pairwise(points)])


def graph(nodes: pd.DataFrame, kept: pd.DataFrame, alternatives: Groups, headline: str) -> go.Figure:
    edges, figure = kept[:MOST_EDGES], go.Figure()
    title = headline + f". Its {MOST_EDGES} strongest are drawn" * (len(kept) > MOST_EDGES)
    figure.update_xaxes(visible=False).update_yaxes(showgrid=False, showline=False, ticks="", tickvals=[])
    if edges.empty:
        return theme.style(figure, title, height=160)
    nodes, arcs = _placed(nodes, edges, alternatives), list[np.ndarray]()
    centres, strongest = nodes[["x", "y"]], edges["score"].abs().max() or 1
    taken = [(x, y, _BOX + 8.0) for x, y in centres.to_numpy()]
    for edge in edges.itertuples():
        name, colour, port = _INPUTS[edge.input]
        start, end = (centres.loc[node].to_numpy() for node in (edge.sender, edge.receiver))
        start, end = start + np.array([0, _HALF]), end + np.array([34 * port, -_HALF])
        arcs.append(arc := _route(start, end, taken))
        figure.add_scatter(
            x=arc[:, 0].round(1), y=arc[:, 1].round(1), mode="lines", opacity=0.85, name=name,
            legendgroup=name, legendrank=[*_INPUTS].index(edge.input),
            showlegend=all(trace.name != name for trace in figure.data),
            line={"color": colour, "width": 0.8 + 3.2 * (abs(edge.score) / strongest) ** 0.5},
            hovertemplate=f"{edge.sender} → {edge.receiver} {edge.input}: {edge.score:.3g}<extra></extra>",
        )  # fmt: skip
    for node in nodes.itertuples():
        others = [x for group in alternatives if node.Index in group for x in group if x != node.Index]
        label = f"<b>{node.Index}</b>" + f" <i>or {'/'.join(others[:2])}</i>" * bool(others)
        role = node.role + f": {node.detail}" * (node.role == "fixed offset")
        figure.add_shape(
            type="rect", x0=node.x - _BOX, x1=node.x + _BOX, y0=node.y - _HALF, y1=node.y + _HALF,
            fillcolor="#EAF3FA" if node.row.endswith("heads") else "#F3F3F3", opacity=1,
            line={"color": theme.INK, "width": 1, "dash": "solid" if node.kept else "dot"},
        )  # fmt: skip
        text = label + f"<br>{role}" * bool(role)
        figure.add_annotation(x=node.x, y=node.y, text=text, showarrow=False, font_size=11)
    rows, top = nodes.drop_duplicates("row"), nodes["y"].max()
    reach = max(280, nodes["x"].max() + _BOX + 10, np.abs(np.vstack(arcs)[:, 0]).max() + 10)
    figure.update_yaxes(tickvals=rows["y"], ticktext=rows["row"], range=[-_HALF - 4, top + _HALF + 4])
    legend = {"orientation": "h", "y": 0, "yanchor": "top", "itemsizing": "constant"}
    figure.update_layout(xaxis_range=[-reach, reach], width=2 * reach + 130, legend=legend, showlegend=True)
    return theme.style(figure, title, height=int(0.85 * top) + 190)


def attribution(nodes: pd.DataFrame) -> go.Figure:
    top = nodes.loc[nodes["logit"].idxmax()]
    title = (
        f"{top['node']} writes {top['logit'] / nodes['logit'].sum():.0%} of the change in the answer's logit"
    )
    nodes, figure = nodes.loc[nodes["logit"].abs().nlargest(_MOST_BARS).index].sort_index(), go.Figure()
    for kept, name, colour in ((True, "in the circuit", theme.BLUE), (False, "outside it", theme.LIGHT_GREY)):
        own = nodes[nodes["kept"] == kept]
        figure.add_bar(x=own["node"], y=own["logit"], name=name, marker_color=colour)
    figure.update_layout(barmode="relative").update_xaxes(categoryorder="array", categoryarray=nodes["node"])
    return theme.style(figure, title, "part of the model", "direct effect on the logit difference")
