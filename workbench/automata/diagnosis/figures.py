"""The figures of a diagnosis."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme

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
    "flat": "One layer carries the first symbols to the end, as in a constant-depth shortcut",
    "scan": "The first symbols reach further with each layer, as in a parallel scan",
    "mixed": "Parts of the state are computed by different algorithms",
    "sequential": "The first symbols advance a few positions a layer, step by step",
}
CAPTIONS = {
    "prefixes": "We take two inputs that differ only in their first symbols, and patch the start of one's "
    "residual stream into the other. The solid line is how many positions must be patched, after each layer, "
    "to change the last answer: how far those symbols have reached. Compare its shape with the grey lines. A "
    "shortcut jumps, at any one layer, while a scan climbs over several.",
    "middle": "We patch one middle position, at every layer, from an input with the same symbol there but "
    "another state. If the model carries its state step by step, all later answers follow the patch. A "
    "shortcut reads the earlier symbols again, and ignores it.",
    "accuracy": "Solid lines are the model's accuracy, and dotted ones the best guess from the position and "
    "the latest symbol. Where a solid line sinks to its dotted one, the model has lost track.",
    "probes": "Ridge probes, scored on held-out sequences. White is the better of the untrained copy's "
    "score and the majority class, and dark blue is perfect. The CSV has any label past the sixth.",
    "heads": "Orange is the accuracy without the head, and blue that with an ideal pattern in place of its "
    "own. A head's role is the ideal nearest to its pattern, and is confirmed if orange is low and blue is "
    "high. A counter's ideal keeps the head's own weight on each symbol. A head near no ideal, or one that "
    "does not matter, has no blue bar.",
    "forecast": "Bars are measured. Each forecast was made from the training distribution alone: from errors "
    "and near misses for other probabilities, and by a rule for the mechanism for longer inputs.",
}
_MOST_PANELS = 6


def prefixes(parts: pd.DataFrame, mechanism: str) -> go.Figure:
    figure, traced = go.Figure(), parts.dropna(subset="leaps")
    depths, end = np.arange(len(traced["spans"].iloc[0]), dtype=float), traced["window"].max()
    ideals = {
        "a constant-depth shortcut": (np.where(depths > 0, end, 1), "dot"),
        "an exact parallel scan": (2**depths, "dash"),
        "one step a layer": (depths + 1, "dashdot"),
    }
    for part, colour in zip(traced.itertuples(), theme.PALETTE, strict=False):
        name = "this model" if len(traced) == 1 else theme.text(part.part)
        figure.add_scatter(y=part.spans, name=name, line={"color": colour, "width": 3}, mode="lines+markers")
    for name, (reach, dash) in ideals.items():
        line = {"dash": dash, "color": theme.GREY, "width": 1.5}
        figure.add_scatter(y=np.minimum(reach, end), name=name, mode="lines", line=line)
    figure.update_xaxes(dtick=1).update_yaxes(rangemode="tozero").update_layout(legend=LEGEND_BELOW)
    title = _SPREADS.get(mechanism, "Patching does not tell a scan from a constant-depth shortcut here")
    return theme.style(figure, title, "layers passed", "position reached (median)")


def middle(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    for (part, rows), colour in zip(table.groupby("part", sort=False), theme.PALETTE, strict=False):
        for (patched, later), dash in zip(rows.groupby("patched"), ("solid", "dot"), strict=True):
            name, line = f"{theme.text(part)}, patched at {patched}", {"color": colour, "dash": dash}
            figure.add_scatter(
                x=later["position"], y=later["followed"] / later["expected"], name=name, line=line
            )
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW, showlegend=True)
    share = table["followed"].sum() / table["expected"].sum()
    title = f"Patching one middle position decides {share:.0%} of later answers"
    theme.reference_line(figure, 0, "a shortcut")
    theme.reference_line(figure.update_yaxes(range=[-0.02, 1.1]), 1, "step by step")
    return theme.style(figure, title, "position", "answers that follow the patch")


def accuracy(table: pd.DataFrame) -> go.Figure:
    figure, ends = go.Figure(), []
    for (view, rows), colour in zip(table.groupby("view", sort=False), theme.PALETTE, strict=False):
        figure.add_scatter(x=rows["position"], y=rows["accuracy"], name=view, line_color=colour, mode="lines")
        line = {"dash": "dot", "color": colour, "width": 1.2}
        figure.add_scatter(
            x=rows["position"], y=rows["guess"], name=f"{view}, guessed", line=line, mode="lines"
        )
        ends.append(f"the {view} {rows['accuracy'].iloc[-1]:.0%}")
    figure.update_yaxes(**SHARE_AXIS).update_layout(legend=LEGEND_BELOW)
    title = f"At the last position the model gets {' and '.join(ends)} right"
    return theme.style(figure, title, "position", "accuracy")


def probes(table: pd.DataFrame) -> go.Figure:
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


def heads(table: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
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


VIEWS: dict[str, Callable[[pd.DataFrame], go.Figure]] = {
    draw.__name__: draw for draw in (middle, accuracy, probes, heads)
}
