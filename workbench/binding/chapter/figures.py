"""Drawing several results side by side."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme

_SHORT_NAMES = {"recursive-left-to-right": "recursive l-to-r", "recursive-right-to-left": "recursive r-to-l"}
SCHEME_COLOURS = {
    "left-to-right": theme.SKY,
    "right-to-left": theme.VERMILION,
    "bidirectional": theme.INDIGO,
    "bag-of-words": theme.GREY,
}
PUBLISHED = {"symbol": "diamond", "size": 9, "color": theme.INK, "line": {"color": "white", "width": 1}}
_COLUMNS = 2


def stacked(tables: Mapping[Any, pd.DataFrame], key: str) -> pd.DataFrame:
    """Tables end to end, with a first column that says which each row is from."""
    return pd.concat(tables, names=[key]).reset_index(key).reset_index(drop=True)


def by_scheme(table: pd.DataFrame, key: str = "task") -> pd.Series:
    return table.set_index([key, "scheme"])["substitution_accuracy"]


def beside_published(table: pd.DataFrame, title: str) -> go.Figure:
    """A panel for each task, with our substitution accuracies as bars and the published ones as marks."""
    panels = dict(list(table.groupby("task", sort=False)))
    rows = -(-len(panels) // _COLUMNS)
    figure = make_subplots(
        rows, _COLUMNS, subplot_titles=list(panels), shared_yaxes=True, vertical_spacing=0.24 / rows
    )
    for number, panel in enumerate(panels.values()):
        shared = {"y": panel["scheme"].replace(_SHORT_NAMES), "showlegend": number == 0}
        shared |= {"row": number // _COLUMNS + 1, "col": number % _COLUMNS + 1}
        figure.add_bar(
            x=panel["substitution_accuracy"],
            orientation="h",
            name="measured",
            marker_color=theme.BLUE,
            **shared,
        )
        figure.add_scatter(x=panel["published"], mode="markers", name="published", marker=PUBLISHED, **shared)
    figure.update_xaxes(range=[-0.02, 1.03], tickformat=".0%", showgrid=True)
    figure.update_yaxes(autorange="reversed", showgrid=False).update_annotations(font_size=14)
    return theme.style(figure, title, "substitution accuracy", "role scheme", height=130 + 260 * rows)
