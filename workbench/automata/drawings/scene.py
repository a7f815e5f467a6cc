"""A diagram in pixels, with y downwards. Notebooks show it as SVG, and reports as a Plotly figure."""

import html
import re
from dataclasses import dataclass, field

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from probes import theme

FONT_SIZE, LETTER_WIDTH = 13, 7.2
Points = Float[np.ndarray, "point 2"]


@dataclass
class Scene:
    """`title` and all labels are plain text."""

    title: str
    lines: list[tuple[Points, str, str | None]] = field(default_factory=list)
    labels: list[tuple[float, float, str, str]] = field(default_factory=list)

    def line(self, points: Points, colour: str = theme.INK, fill: str | None = None) -> None:
        self.lines.append((points, colour, fill))

    def arrow(self, points: Points, colour: str = theme.INK) -> None:
        along = (points[-1] - points[-2]) / np.linalg.norm(points[-1] - points[-2])
        base, across = points[-1] - 9 * along, 3.5 * np.array([-along[1], along[0]])
        self.line(points, colour)
        self.line(np.array([points[-1], base + across, base - across, points[-1]]), colour, colour)

    def label(self, x: float, y: float, text: str, colour: str = theme.INK) -> None:
        self.labels.append((x, y, text, colour))

    def svg(self) -> str:
        (left, top), (right, bottom) = self._bounds()
        width, height = max(right - left, len(self.title) * LETTER_WIDTH + 20), bottom - top + 28
        parts = [f'<rect x="{left:.0f}" y="{top - 28:.0f}" width="100%" height="100%" fill="white"/>']
        parts.append(f'<text x="{left + 6:.0f}" y="{top - 10:.0f}">{_escaped(self.title)}</text>')
        for points, colour, fill in self.lines:
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
            parts.append(f'<polyline points="{path}" stroke="{colour}" fill="{fill or "none"}"/>')
        for x, y, text, colour in self.labels:
            place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="middle" dominant-baseline="central"'
            parts.append(f'<text {place} fill="{colour}">{_escaped(text)}</text>')
        box = f'viewBox="{left:.0f} {top - 28:.0f} {width:.0f} {height:.0f}" width="{width:.0f}"'
        style = f'font-family="Helvetica, Arial, sans-serif" font-size="{FONT_SIZE}" stroke-width="1.3"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {box} height="{height:.0f}" {style}>'
        return opening + "".join(parts) + "</svg>"

    def figure(self) -> go.Figure:
        figure = go.Figure()
        for colour, fill in dict.fromkeys((colour, fill) for _, colour, fill in self.lines):
            alike = [np.vstack([p, [np.nan] * 2]) for p, *style in self.lines if style == [colour, fill]]
            x, y = np.vstack(alike).round(1).T
            filling = {"fill": "toself", "fillcolor": fill} if fill else {}
            figure.add_scatter(x=x, y=y, mode="lines", line={"color": colour, "width": 1.3}, **filling)
        xs, ys, texts, colours = zip(*self.labels, strict=True)
        figure.add_scatter(x=xs, y=ys, mode="text", text=list(map(theme.text, texts)), textfont_color=colours)
        figure.update_traces(hoverinfo="skip", showlegend=False)
        (left, top), (right, bottom) = self._bounds()
        theme.style(figure, theme.text(self.title))
        figure.update_xaxes(visible=False, range=[left, right])
        figure.update_yaxes(visible=False, range=[bottom, top], scaleanchor="x")
        height = max(160, figure.layout.margin.t + bottom - top + 10)
        return figure.update_layout(height=height, margin={"l": 10, "r": 10, "b": 10})

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        ends = [
            (x + side * len(text) * LETTER_WIDTH / 2, y) for x, y, text, _ in self.labels for side in (-1, 1)
        ]
        points = np.vstack([*(points for points, _, _ in self.lines), ends])
        return points.min(0) - 14, points.max(0) + 14


def shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 1] + "…"


def _escaped(text: str) -> str:
    # XML has no way to write most control characters.
    return html.escape(re.sub(r"[\x00-\x1f]", " ", text))
