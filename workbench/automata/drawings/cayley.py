"""A semigroup's multiplication table as a picture."""

import plotly.graph_objects as go

from probes import theme
from workbench.automata.algebra.analysis import Algebra


def cayley_figure(algebra: Algebra) -> go.Figure:
    """Each element has a shade, which the first row or column of a group's table shows."""
    table = algebra.cayley_table().map(theme.text)
    names, size = [theme.text(name) for name in table.index], len(table)
    heatmap = go.Heatmap(
        z=algebra.semigroup.cayley_table(),
        text=table.to_numpy(),
        texttemplate="%{text}" if size <= 12 else None,
        hovertemplate="%{text}<extra></extra>",
        showscale=False,
    )
    ticks = {"tickvals": list(range(size)), "ticktext": names} if size <= 24 else {}
    figure = go.Figure(heatmap).update_xaxes(constrain="domain", **ticks)
    figure.update_yaxes(autorange="reversed", scaleanchor="x", showgrid=False, **ticks)
    order = "commute" if algebra.commutative else "do not commute"
    title = f"The {size} elements of {theme.text(algebra.automaton.name)} {order}"
    return theme.style(figure, title, "second factor", "first factor", height=520)
