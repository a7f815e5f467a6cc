"""The chapter's figures. Each takes the table that it draws."""

from collections.abc import Mapping, Sequence

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from workbench.rasp.diagnosis.heads import MATCH
from workbench.rasp.diagnosis.swaps import FOLLOWED
from workbench.rasp.display import draw_matrix

SIZES = {"program size": theme.BLUE, "a head fewer": theme.ORANGE, "a layer fewer": theme.VERMILION}


def verdicts(table: pd.DataFrame, title: str) -> go.Figure:
    """Models by programs, shaded by the share of tests passed."""
    cells = go.Heatmap(
        x=table.program,
        y=table.model,
        z=table.passed / table.tests,
        text=[f"{'accepted<br>' * row.accepted}{row.passed} of {row.tests}" for row in table.itertuples()],
        texttemplate="%{text}",
        zmin=0,
        zmax=1,
        xgap=2,
        ygap=2,
        colorbar={"title": "tests passed", "tickformat": ".0%"},
    )
    figure = go.Figure(cells).update_yaxes(autorange="reversed", showgrid=False)
    return theme.style(figure, title, "program under test", "model")


def accuracy_by_size(table: pd.DataFrame, title: str) -> go.Figure:
    """Every run's accuracy beside the published one, with the commonest answer's share as a floor."""
    figure = make_subplots(
        cols=2, shared_yaxes=True, subplot_titles=["measured", "published"], horizontal_spacing=0.07
    )
    programs = {name: place for place, name in enumerate(table.program.unique())}
    for offset, (case, colour) in zip((-0.22, 0, 0.22), SIZES.items(), strict=True):
        rows = table[table.case == case]
        points = {
            "y": rows.program.map(programs) + offset,
            "mode": "markers",
            "name": case,
            "legendgroup": case,
        }
        marker = {"color": colour, "size": 10}
        figure.add_scatter(x=rows.accuracy, marker=marker, **points, row=1, col=1)
        figure.add_scatter(x=rows.published, marker=marker, showlegend=False, **points, row=1, col=2)
    floor = table.drop_duplicates("program")
    tick = {"symbol": "line-ns", "size": 22, "line": {"width": 2, "color": theme.GREY}}
    figure.add_scatter(
        x=floor.majority,
        y=floor.program.map(programs),
        mode="markers",
        marker=tick,
        name="commonest answer",
        row=1,
        col=1,
    )
    figure.update_xaxes(tickformat=".0%", range=[0, 1.04], showgrid=True).update_annotations(font_size=13)
    figure.update_yaxes(tickvals=list(programs.values()), ticktext=list(programs), autorange="reversed")
    return theme.style(figure, title, "accuracy per token", "task", height=460)


def resemblance(table: pd.DataFrame, title: str) -> go.Figure:
    """Attention overlap and swaps, without and with supervision, beside their controls."""
    panels = {
        "attention overlap with the selectors": ("overlap", ["overlap_uniform", "overlap_untrained"], MATCH),
        "swaps followed": ("swaps_followed", ["swaps_random"], FOLLOWED),
    }
    figure = make_subplots(cols=2, shared_yaxes=True, horizontal_spacing=0.07)
    for column, (label, (score, controls, bar)) in enumerate(panels.items(), 1):
        control = table.groupby("program", sort=False)[controls].max().max(axis=1)
        by_case = table.set_index(["case", "program"])[score]
        series = [
            ("trained", by_case.loc["program size"], theme.BLUE, "circle"),
            ("supervised", by_case.loc["supervised"], theme.PINK, "square"),
            ("best control", control, theme.GREY, "diamond-open"),
        ]
        for name, scores, colour, symbol in series:
            marker = {"color": colour, "symbol": symbol, "size": 10}
            points = go.Scatter(
                x=scores, y=scores.index, name=name, mode="markers", marker=marker, legendgroup=name
            )
            figure.add_trace(points.update(showlegend=column == 1), row=1, col=column)
        figure.add_vline(bar, line={"dash": "dash", "width": 1, "color": theme.INK}, col=column)
        figure.update_xaxes(title_text=label, range=[-0.04, 1.04], showgrid=True, col=column)
    return theme.style(figure.update_yaxes(autorange="reversed"), title, y="task")


def patterns(matrices: Mapping[str, Sequence[Sequence[float]]], text: str, title: str) -> go.Figure:
    """Attention matrices side by side, whose first key is BoS."""
    figure = make_subplots(cols=len(matrices), subplot_titles=list(matrices))
    for column, matrix in enumerate(matrices.values(), 1):
        draw_matrix(figure, matrix, list(text), ["BoS", *text], 1, column)
    figure.update_traces(showscale=True, colorbar_title="attention", col=len(matrices))
    return theme.style(figure.update_annotations(font_size=13), title, y="query", height=360)
