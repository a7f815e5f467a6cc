"""A semigroup's multiplication table as a picture."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from probes import theme


def cayley_figure(name: str, named: pd.DataFrame, numbered: np.ndarray) -> go.Figure:
    """Each element has a shade, which the first row or column of a group's table shows."""
    table = named.map(theme.text)
    names, size = list(map(theme.text, table.index)), len(table)
    heatmap = go.Heatmap(
        z=numbered,
        text=table.to_numpy(),
        texttemplate="%{text}" if size <= 12 else None,
        hovertemplate="%{text}<extra></extra>",
        showscale=False,
    )
    ticks = {"tickvals": list(range(size)), "ticktext": names} if size <= 24 else {}
    figure = go.Figure(heatmap).update_xaxes(constrain="domain", **ticks)
    figure.update_yaxes(autorange="reversed", scaleanchor="x", showgrid=False, **ticks)
    order = "commute" if (numbered == numbered.T).all() else "do not commute"
    title = f"The {size} elements of {theme.text(name)} {order}"
    return theme.style(figure, title, "second factor", "first factor", height=520)
