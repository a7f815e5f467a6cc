"""The figures of a diagnosis."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme

if TYPE_CHECKING:
    from workbench.automata.diagnosis.result import Diagnosis

MECHANISM_COLOURS = {
    "flat": theme.BLUE,
    "scan": theme.VERMILION,
    "sequential": theme.GREEN,
    "quotient": theme.ORANGE,
    "mixed": theme.PINK,
    "undetermined": theme.LIGHT_GREY,
}
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom"}
SHARE_AXIS = {"tickformat": ".0%", "range": [-0.02, 1.04]}
_SPREADS = {
    "flat": "One layer carries a difference across most of the window",
    "scan": "The span that holds a difference grows with depth",
    "mixed": "Parts of the state travel by different means",
    "sequential": "No layer carries a difference across most of the window",
}
CAPTIONS = {
    "prefixes": "Two inputs differ only in their opening. The stream at a prefix of positions is copied "
    "from one into the other, and the line is the shortest prefix that brings the last answer with it. "
    "The window is the length of these inputs, which may be less than the task's.",
    "middle": "One position is copied, at every layer, from an input with the same symbol there but "
    "another state.",
    "accuracy": "Dotted lines are the best guess from the position and the latest symbol alone.",
    "probes": "Ridge probes, scored on held-out sequences. White is the better of the untrained copy's "
    "score and the majority class, and dark blue is perfect. The CSV has any label past the sixth.",
    "heads": "A head's role is the ideal pattern nearest to its own. The role is confirmed if ablating the "
    "head hurts, and that pattern can stand in for it. A counter's ideal keeps the head's own weight on "
    "each symbol. A head near no ideal, or one that does not matter, has no blue bar.",
    "forecast": "Bars are measured. Each forecast was made from the training distribution alone: from errors "
    "and near misses for other probabilities, and by a rule for the mechanism for longer inputs.",
}
_MOST_PANELS = 6


def prefixes(diagnosis: "Diagnosis") -> go.Figure:
    figure, traced = go.Figure(), diagnosis.parts.dropna(subset="leaps")
    for part, colour in zip(traced.itertuples(), theme.PALETTE, strict=False):
        figure.add_scatter(y=part.spans, name=theme.text(part.part), line_color=colour, mode="lines+markers")
    doubling = np.minimum(2 ** np.arange(len(traced["spans"].iloc[0]), dtype=float), traced["window"].max())
    figure.add_scatter(
        y=doubling, name="an exact scan", mode="lines", line={"dash": "dash", "color": theme.GREY}
    )
    figure.update_xaxes(dtick=1).update_yaxes(rangemode="tozero").update_layout(legend=LEGEND_BELOW)
    title = _SPREADS.get(
        diagnosis.mechanism, "Prefix patching does not tell a scan from a flat shortcut here"
    )
    return theme.style(figure, title, "layers passed", "shortest restoring prefix (median)")


def middle(diagnosis: "Diagnosis") -> go.Figure:
    table, figure = diagnosis.middle_patching, go.Figure()
    for (part, rows), colour in zip(table.groupby("part", sort=False), theme.PALETTE, strict=False):
        for (patched, later), dash in zip(rows.groupby("patched"), ("solid", "dot"), strict=True):
            name, line = f"{theme.text(part)}, patched at {patched}", {"color": colour, "dash": dash}
            figure.add_scatter(x=later["position"], y=later["do"] / later["should"], name=name, line=line)
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW, showlegend=True)
    share = table["do"].sum() / table["should"].sum()
    title = f"Patching one middle position decides {share:.0%} of later answers"
    theme.reference_line(figure, 0, "no patch")
    return theme.style(figure, title, "position", "answers that follow the patch")


def accuracy(diagnosis: "Diagnosis") -> go.Figure:
    figure, ends = go.Figure(), []
    for (view, rows), colour in zip(
        diagnosis.by_position.groupby("view", sort=False), theme.PALETTE, strict=False
    ):
        figure.add_scatter(x=rows["position"], y=rows["accuracy"], name=view, line_color=colour, mode="lines")
        line = {"dash": "dot", "color": colour, "width": 1.2}
        figure.add_scatter(
            x=rows["position"], y=rows["guess"], name=f"{view}, guessed", line=line, mode="lines"
        )
        ends.append(f"the {view} {rows['accuracy'].iloc[-1]:.0%}")
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW)
    title = f"At the last position the model gets {' and '.join(ends)} right"
    return theme.style(figure, title, "position", "accuracy")


def probes(diagnosis: "Diagnosis") -> go.Figure:
    table = diagnosis.probes
    labels = list(table["label"].unique())[:_MOST_PANELS]
    columns = 2 if len(labels) == 4 else min(3, len(labels))
    rows = -(-len(labels) // columns)
    figure = make_subplots(
        rows, columns, subplot_titles=[theme.text(label) for label in labels], vertical_spacing=0.3 / rows
    )
    # Scores are measured from the untrained copy's, so that white means that nothing was learned.
    control = table[["untrained", "majority"]].max(axis=1).clip(0, 0.999)
    table = table.assign(gain=((table["score"] - control) / (1 - control)).clip(0, 1))
    for number, label in enumerate(labels):
        grid = table[table["label"] == label].pivot(index="depth", columns="position", values="gain")
        heatmap = go.Heatmap(
            z=grid.values.round(3), x=grid.columns.astype(str), y=grid.index, coloraxis="coloraxis"
        )
        figure.add_trace(heatmap, number // columns + 1, number % columns + 1)
    bar = {"title": {"text": "gain over controls", "side": "right"}, "tickformat": ".0%", "thickness": 12}
    figure.update_layout(coloraxis={"cmin": 0, "cmax": 1, "colorscale": theme.SEQUENTIAL, "colorbar": bar})
    figure.update_yaxes(dtick=1 + table["depth"].max() // 8).update_xaxes(type="category")
    last = table[(table["label"] == labels[0]) & (table["position"] == table["position"].max())]
    best = last.loc[last["score"].fillna(-np.inf).idxmax()]
    score = f"{best.score:.0%} accuracy" if best.metric == "accuracy" else f"R² = {best.score:.2f}"
    title = f"At the last position, the best linear probe reads the {theme.text(labels[0])} with {score}"
    figure.update_annotations(font_size=13)
    return theme.style(figure, title, "position", "layers passed", height=160 + 210 * rows)


def heads(diagnosis: "Diagnosis") -> go.Figure:
    table, figure = diagnosis.heads, go.Figure()
    roles = table["role"].replace(["dispensable", "other"], "")
    names = [
        "<br>".join([f"L{h.layer}H{h.head}", *role.split(" ", 1)])
        for h, role in zip(table.itertuples(), roles, strict=True)
    ]
    figure.add_bar(x=names, y=table["ablated"], name="mean-ablated", marker_color=theme.VERMILION)
    figure.add_bar(
        x=names, y=table["idealised"], name="with its role's ideal pattern", marker_color=theme.BLUE
    )
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW)
    matter, confirmed = (table["role"] != "dispensable").sum(), table["confirmed"].sum()
    title = f"{matter} of {len(table)} heads matter, and an ideal pattern can stand in for {confirmed}"
    return theme.style(
        theme.reference_line(figure, table["intact"].iloc[0], "intact"), title, "head", "accuracy"
    )


VIEWS: dict[str, Callable[["Diagnosis"], go.Figure]] = {
    draw.__name__: draw for draw in (prefixes, middle, accuracy, probes, heads)
}
