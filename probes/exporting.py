"""A figure as a file for a paper, with its numbers beside it."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

FORMATS = (".pdf", ".svg", ".png", ".html")
COLUMN_INCHES = 3.4
# At this many pixels of layout to the inch, the theme's text is 7 points high.
_PIXELS_PER_INCH, _PRINTED_DPI, _SCREEN_DPI, _TITLE_PIXELS = 132, 300, 96, 14


def csv_text(table: pd.DataFrame) -> str:
    """A table as CSV, with an apostrophe before any text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = table.select_dtypes(exclude=["number", "bool"]).columns
    table = table.copy()
    table[text] = table[text].astype(object).map(inert)
    return table.rename(columns=inert).to_csv(index=False, float_format="%.6g", lineterminator="\n")


def export(figure: go.Figure, table: pd.DataFrame | None, path: Path, inches: float) -> None:
    """Write the figure and `table`, or else the points that the figure draws."""
    kind, numbers = path.suffix.lower(), path.with_suffix(".csv")
    if kind not in FORMATS:
        raise ValueError(f"cannot export {path.name!r}: end its name with one of {', '.join(FORMATS)}")
    if not 1 <= inches <= 20:
        raise ValueError(f"width is in inches, from 1 to 20, and not {inches}")
    text = csv_text(points_of(figure) if table is None else table).encode()
    if (
        numbers.exists()
        and not path.exists()
        and numbers.read_bytes().splitlines()[:1] != text.splitlines()[:1]
    ):
        raise ValueError(f"the figure's numbers would replace {numbers}: choose another name")
    # A diagram that sets its own width is scaled, and not laid out again.
    figure = go.Figure(figure) if figure.layout.width else _fitted(figure, round(inches * _PIXELS_PER_INCH))
    page = {"include_plotlyjs": True, "config": {"displayModeBar": False}}
    content = figure.to_html(**page).encode() if kind == ".html" else _drawn(figure, kind[1:], inches)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    numbers.write_bytes(text)


def points_of(figure: go.Figure) -> pd.DataFrame:
    """A row for each point of a figure's lines and bars, and for each cell of its heat maps."""
    tables: list[pd.DataFrame] = []
    for trace in figure.data:
        x, y, z = (getattr(trace, axis, None) for axis in "xyz")
        if z is not None:
            grid = pd.DataFrame(np.asarray(z), y, x).rename_axis(index="y", columns="x")
            points = grid.stack().reset_index(name="z")
        else:
            given = {axis: list(values) for axis, values in (("x", x), ("y", y)) if values is not None}
            points = pd.DataFrame(given)
        tables.append(points.assign(series=trace.name or f"trace {len(tables)}"))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["x", "y", "series"])


def _fitted(figure: go.Figure, pixels: int) -> go.Figure:
    """A copy that is laid out for this width, with the legend under the plot."""
    figure, before = go.Figure(figure), figure.layout.title.text or ""
    lines = textwrap.wrap(before.replace("<br>", " "), int(pixels / 7.6), break_long_words=False)
    top = 40 + 18 * len(lines) + 14 * bool(figure.layout.annotations)
    height = figure.layout.height or 420
    title = {"text": "<br>".join(lines), "font_size": _TITLE_PIXELS, "pad_t": 18}
    legend = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0}
    size = {"width": pixels, "height": height - (figure.layout.margin.t or 70) + top}
    return figure.update_layout(title=title, legend=legend, margin_t=top, **size)


def _drawn(figure: go.Figure, kind: str, inches: float) -> bytes:
    try:
        import kaleido
        from kaleido.errors import ChromeNotFoundError
    except ImportError:
        raise ValueError(f"exporting {kind.upper()} needs Kaleido: run `pip install -U kaleido`") from None
    scale = (_PRINTED_DPI if kind == "png" else _SCREEN_DPI) * inches / figure.layout.width
    options = {"format": kind, "width": figure.layout.width, "height": figure.layout.height, "scale": scale}
    try:
        # MathJax would be fetched from the network, and no figure uses it.
        return bytes(kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False}))  # type: ignore[arg-type]
    except ChromeNotFoundError:
        raise ValueError(
            f"exporting {kind.upper()} needs Chrome or Chromium: run `plotly_get_chrome`"
        ) from None
