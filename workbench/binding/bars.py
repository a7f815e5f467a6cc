"""The grouped bar chart that most of this study's results are drawn as."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from probes import theme
from probes.result import error_bars


def accuracy_bars(
    table: pd.DataFrame, x: str, series: str, colours: Mapping[str, str] | None = None
) -> go.Figure:
    """A bar for each row's `accuracy`, with whiskers if the table has `low` and `high`."""
    figure, colours = go.Figure(), colours or {}
    spare = iter(colour for colour in theme.PALETTE if colour not in colours.values())
    for name, rows in table.groupby(series, sort=False):
        figure.add_bar(
            x=rows[x].map(theme.text),
            y=rows["accuracy"],
            name=theme.text(name),
            marker_color=colours.get(name) or next(spare),
            error_y=error_bars(rows, "accuracy") if "low" in rows else None,
        )
    figure.update_xaxes(type="category").update_yaxes(range=[0, 1.04], tickformat=".0%")
    return figure.update_layout(showlegend=True)
