"""The grouped bar chart that most of this study's results are drawn as."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from probes import theme


def accuracy_bars(
    table: pd.DataFrame, x: str, series: str, colours: Mapping[str, str] | None = None
) -> go.Figure:
    """A bar for each row's `accuracy`, with whiskers if the table has `low` and `high`."""
    figure, colours = go.Figure(), colours or {}
    spare = iter(colour for colour in theme.PALETTE if colour not in colours.values())
    for name, rows in table.groupby(series, sort=False):
        accuracy = rows["accuracy"]
        whiskers = None
        if "low" in rows:
            whiskers = {
                "array": rows["high"] - accuracy,
                "arrayminus": accuracy - rows["low"],
                "thickness": 1,
            }
        figure.add_bar(
            x=rows[x].map(theme.text),
            y=accuracy,
            name=theme.text(name),
            marker_color=colours.get(name) or next(spare),
            error_y=whiskers,
        )
    figure.update_xaxes(type="category").update_yaxes(range=[0, 1.04], tickformat=".0%")
    return figure.update_layout(showlegend=True)
