"""One look for every figure: a Plotly template, colours safe for colour-blind readers, and safe labels."""

import html
import textwrap
import zlib
from collections.abc import Iterable

import plotly.graph_objects as go

__all__ = [
    "BLUE", "DIVERGING", "GREEN", "GREY", "INDIGO", "INK", "LIGHT_GREY", "OLIVE", "ORANGE", "PALETTE", "PINK",
    "SEQUENTIAL", "SKY", "TEMPLATE", "VERMILION", "WINE",
    "colour", "colours", "reference_line", "style", "text", "translucent",
]  # fmt: skip

# The palette of Okabe and Ito, then three colours of Paul Tol's muted scheme.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PINK, SKY, INDIGO, OLIVE, WINE = "#CC79A7", "#56B4E9", "#332288", "#999933", "#882255"
INK, GREY, LIGHT_GREY = "#222222", "#777777", "#BBBBBB"
PALETTE = (BLUE, VERMILION, GREEN, ORANGE, PINK, SKY, INDIGO, OLIVE, WINE)

SEQUENTIAL = [[0.0, "#FFFFFF"], [0.3, "#9ECAE9"], [0.7, BLUE], [1.0, "#08306B"]]
DIVERGING = [[0.0, VERMILION], [0.5, "#FFFFFF"], [1.0, BLUE]]

_TOKENS = {"0": SKY, "1": VERMILION, "[": GREEN, "]": PINK, "bos": INDIGO}
_MODELS = {"trained": BLUE, "constructed": GREEN, "untrained": ORANGE, "published": INK}
_MEASUREMENTS = {"model": BLUE, "probe": BLUE, "formula": VERMILION, "forecast": VERMILION}
_CONTROLS = {"chance": GREY, "control": GREY, "random": GREY, "majority": GREY, "shuffled": LIGHT_GREY}
_NAMED = _TOKENS | _MODELS | _MEASUREMENTS | _CONTROLS | {"token only": PINK, "position only": SKY}

_TITLE_WIDTH, _TITLE_LINE_HEIGHT = 76, 21
_AXIS = {
    "showline": True,
    "linecolor": GREY,
    "ticks": "outside",
    "tickcolor": GREY,
    "gridcolor": "#EEEEEE",
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 8},
}
_COLOUR_BAR = {"thickness": 12, "outlinewidth": 0, "title": {"side": "right"}}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Inter, Helvetica, Arial, sans-serif", "size": 13, "color": INK},
        "title": {"font": {"size": 16}, "x": 0.01, "xanchor": "left"},
        # That button would upload the figure's data to Plotly's servers.
        "modebar": {"remove": ["sendChartToCloud"]},
        "colorway": PALETTE,
        "colorscale": {"sequential": SEQUENTIAL, "diverging": DIVERGING},
        "coloraxis": {"colorbar": _COLOUR_BAR},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 60, "r": 20, "b": 50},
        "xaxis": _AXIS | {"showgrid": False},
        "yaxis": _AXIS,
    },
    data={"heatmap": [go.Heatmap(colorscale=SEQUENTIAL, colorbar=_COLOUR_BAR)]},
)


def text(value: object) -> str:
    """Escape a user's text, so that Plotly shows it as typed and not as markup or TeX."""
    escaped = html.escape(str(value), quote=False)
    return escaped.replace("$", "&#36;").replace("%{", "&#37;{")


def colour(name: object) -> str:
    """The colour of a token, model or control; the same name has the same colour in every figure."""
    key = str(name).lower().replace("-", " ").replace("_", " ")
    return _NAMED.get(key) or PALETTE[zlib.crc32(key.encode()) % len(PALETTE)]


def colours(names: Iterable[object]) -> dict[str, str]:
    """Colours for the series of one figure: each name's own, or a free one where two would clash."""
    labels = list(dict.fromkeys(str(name) for name in names))
    chosen: dict[str, str] = {}
    for label in sorted(labels, key=lambda label: label.lower() not in _NAMED):
        free = [option for option in (colour(label), *PALETTE) if option not in chosen.values()]
        chosen[label] = free[0] if free else colour(label)
    return {label: chosen[label] for label in labels}


def translucent(hex_colour: str, opacity: float = 0.2) -> str:
    """A see-through form of a colour, for confidence bands."""
    red, green, blue = bytes.fromhex(hex_colour.removeprefix("#"))
    return f"rgba({red},{green},{blue},{opacity})"


def style(
    figure: go.Figure, title: str, x: str | None = None, y: str | None = None, *, height: int | None = None
) -> go.Figure:
    """Apply the template, a wrapped title and axis labels, and return the figure.

    The title and labels are Plotly markup: pass any user's text in them through `text`.
    In a grid of subplots, `x` labels the bottom row and `y` the left column.
    """
    lines = [
        line
        for part in title.split("<br>")
        for line in textwrap.wrap(part, _TITLE_WIDTH, break_long_words=False, break_on_hyphens=False)
    ]
    figure.update_layout(
        template=TEMPLATE,
        title={"text": "<br>".join(lines), "yref": "container", "y": 1, "yanchor": "top", "pad": {"t": 24}},
        margin_t=48 + _TITLE_LINE_HEIGHT * len(lines),
        height=height or figure.layout.height or 400 + _TITLE_LINE_HEIGHT * len(lines),
    )
    if x is not None:
        for axis in figure.select_xaxes(lambda axis: _touches_the_edge(figure, axis.anchor, "y")):
            axis.title.text = x
    if y is not None:
        for axis in figure.select_yaxes(lambda axis: _touches_the_edge(figure, axis.anchor, "x")):
            axis.title.text = y
    return figure


def _touches_the_edge(figure: go.Figure, anchor: str | None, letter: str) -> bool:
    if anchor is None or anchor == "free":
        return True
    domain = figure.layout[f"{letter}axis{anchor[1:]}"].domain
    return domain is None or domain[0] < 1e-6


def reference_line(figure: go.Figure, y: float, label: str = "chance") -> go.Figure:
    """Draw a chance level or a control as a dashed, labelled horizontal line."""
    line = {"dash": "dash", "color": GREY, "width": 1.2}
    return figure.add_hline(y=y, line=line, annotation={"text": text(label), "font": {"color": GREY}})
