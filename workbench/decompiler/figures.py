"""A program's tables as heat maps, and its ladder as a curve."""

import math
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.decompiler.code import DISTANCE, LOGITS, ONE
from workbench.decompiler.printing import ProgramText, percent
from workbench.errors import unknown

_MOST_DRAWN, _COLUMNS, _MOST_TICKS = 9, 3, 12


def ladder(table: pd.DataFrame, row: int) -> go.Figure:
    figure, terms, agreement = go.Figure(), table.terms[row], table.agreement[row]
    lines = {"agreement": "agreement on whole sequences", "mistakes_matched": "mistakes matched"}
    for (column, name), colour in zip(lines.items(), theme.PALETTE, strict=False):
        if table[column].notna().any():
            figure.add_scatter(x=table.terms, y=table[column], name=name, line_color=colour)
    ring = {"symbol": "circle-open", "size": 16, "color": theme.INK}
    figure.add_scatter(x=[terms], y=[agreement], mode="markers", marker=ring, name="this program")
    title = f"A program of {terms:,} terms matches the model on {percent(agreement)} of sequences"
    theme.style(figure, title, "terms in the program", "share, on fresh inputs")
    ticks = [n * 10**power for power in range(7) for n in (1, 3)]
    figure.update_xaxes(type="log", tickvals=ticks).update_yaxes(range=[-0.03, 1.05], tickformat=".0%")
    return figure.update_layout(legend={"orientation": "h", "y": -0.22})


def heat_maps(listing: ProgramText, what: str) -> go.Figure:
    tables = _chosen(listing, what)
    columns, rows = min(_COLUMNS, len(tables)), math.ceil(len(tables) / _COLUMNS)
    reach = {name: table.abs().max().max() for name, table in tables.items()}
    titles = [
        f"{name} in {listing.names[listing.tables[name][0]]}, up to {reach[name]:.2g}" for name in tables
    ]
    gaps = {"horizontal_spacing": 0.1, "vertical_spacing": 0.36 / rows}
    figure = make_subplots(rows, columns, subplot_titles=titles, **gaps).update_annotations(font_size=12)
    for number, (name, table) in enumerate(tables.items()):
        at = {"row": number // columns + 1, "col": number % columns + 1}
        figure.add_heatmap(z=table.to_numpy(), name=name, showscale=len(tables) == 1, **at)
        figure.update_xaxes(**_axis(table.columns), **at)
        figure.update_yaxes(**_axis(table.index), autorange="reversed", showgrid=False, **at)
    title = f"Tables without a name ({len(tables)} of {len(listing.tables)}): blue is high, orange is low"
    middle = None if listing.code.of_kind("lookup") else 0
    figure.update_traces(colorscale=theme.DIVERGING, zmid=middle)
    return theme.style(figure, title, height=130 + (290 if columns > 1 else 400) * rows)


def entries(listing: ProgramText, what: str) -> pd.DataFrame:
    """The numbers that `heat_maps` draws."""
    tables = {
        name: x.rename_axis(index="row", columns="column").stack()
        for name, x in _chosen(listing, what).items()
    }
    return pd.concat(tables, names=["table"]).rename("value").reset_index()


def _chosen(listing: ProgramText, what: str) -> dict[str, pd.DataFrame]:
    """Those whose axes have names come first, and the inputs to maps and scales last."""
    if what != "tables" and what not in listing.tables:
        raise unknown("table", what, ["tables", "ladder", *listing.tables])

    def rank(name: str) -> tuple[bool, bool, bool]:
        line, term = listing.tables[name]
        axes = (listing.frame.labels(listing.code.origin(read)) for read in term.reads if read != ONE)
        kind = listing.code.lines[line].kind
        return kind in ("map", "scale"), not all(axes), kind != "select"

    names = sorted(listing.tables, key=rank)[:_MOST_DRAWN] if what == "tables" else [what]
    return {name: _table(listing, name) for name in listing.tables if name in names}


def _table(listing: ProgramText, name: str) -> pd.DataFrame:
    line, term = listing.tables[name]
    values, frame = listing.shown(term).double().reshape(len(listing.shown(term)), -1), listing.frame
    sides = [(listing.names[read], frame.labels(listing.code.origin(read))) for read in term.reads]
    if len(sides) == 2:
        # Softmax ignores what a query adds to all its keys, unless each key is then divided by its scale.
        values = values - values.mean(0) * listing.code.is_histogram(term.reads[0])
        sides = [
            (f"{role}: {text}", labels) for role, (text, labels) in zip(("key", "query"), sides, strict=True)
        ]
    elif term.reads == (DISTANCE,):
        sides = [("q - k", range(-(len(values) // 2), len(values) // 2 + 1)), ("score", range(1))]
    elif listing.code.lines[line].kind == "lookup":
        values, sides = (
            values.where(values.new_ones(values.shape).tril(1) > 0, math.nan),
            [*sides, ("count", ())],
        )
    else:
        sides.append(("class", frame.classes) if line == LOGITS else ("unit", ()))
    axes = (
        pd.Index(labels or range(n), name=text) for (text, labels), n in zip(sides, values.shape, strict=True)
    )
    return pd.DataFrame(values.numpy(), *axes)


def _axis(labels: pd.Index) -> dict[str, Any]:
    ticks = list(range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS)))
    title = {"text": labels.name, "font_size": 11, "standoff": 4}
    texts = [theme.text(labels[n]) for n in ticks]
    return {"title": title, "tickvals": ticks, "ticktext": texts, "tickfont_size": 10}


def sizes(table: pd.DataFrame) -> go.Figure:
    """Each recorded model's terms, before and after."""
    table, figure = table.sort_values("terms", ascending=False), go.Figure()
    figure.add_scatter(x=table.unpruned, y=table.model, name="whole model", marker_color=theme.LIGHT_GREY)
    colours = {"fully named": theme.GREEN, "with tables": theme.BLUE, "none short": theme.VERMILION}
    for outcome, part in table.groupby("outcome"):
        figure.add_scatter(x=part.terms, y=part.model, name=outcome, marker_color=colours[outcome])
    title = f"{(table.outcome != 'none short').sum()} of {len(table)} models have a short program"
    figure.update_traces(mode="markers", marker_size=9).update_xaxes(type="log", dtick=1).update_yaxes(
        dtick=1
    )
    return theme.style(figure, title, "terms", height=150 + 19 * len(table))
