"""What a look found, as tables, as HTML for a notebook, and as a figure."""

import base64
import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from PIL import Image, ImageColor
from plotly.subplots import make_subplots
from torch import Tensor

from probes import Result, theme
from workbench.pages.rendering import TEMPLATES

_MOST_LABELLED, _THUMBNAIL, _MOST_DRAWN = 72, 240, 16


@dataclass(frozen=True, eq=False)
class Look(Result):
    """`answers` has a row per output with a target: the classes by number and by name.

    `text` is what the model read. `completion` is what it writes after the prompt, left to itself; `answers`
    follows `text`. `neurons` has each layer's most active units, and `lens` the logit lens's top class.
    """

    text: str
    answers: pd.DataFrame
    neurons: pd.DataFrame
    lens: pd.DataFrame
    completion: str | None
    ablated: tuple[str, ...] = field(repr=False)
    tokens: tuple[str, ...] = field(repr=False)
    attention: dict[str, Float[Tensor, "query key"]] = field(repr=False)

    def summary(self) -> str:
        scored = self.answers.dropna(subset="target")
        right = int((scored["target"] == scored["predicted"]).sum())
        score = (
            f"gets {right} of {len(scored)} answers right"
            if len(scored) > 1
            else "is right"
            if right
            else "is wrong"
        )
        told = [f"writes {self.completion!r}"] * (self.completion is not None) + [score] * bool(len(scored))
        who = f"Without {', '.join(self.ablated)}, the model" if self.ablated else "The model"
        return f"{who} {', and '.join(told) or 'is not scored, as the task cannot `label` this input'}"

    def part(self, name: str, *arguments: Any) -> str:
        """One part of the HTML: "answers", "neurons", "lens", or "head" with a head's name."""
        return str(getattr(TEMPLATES.get_template("look.html").module, name)(self, *arguments))

    def _repr_html_(self) -> str:
        return self.part("whole")

    def queries(self, head: str) -> list[str]:
        n = len(self.attention[head])
        is_input = n == len(self.tokens) and not head.startswith("decoder")
        return list(self.tokens) if is_input else [str(number) for number in range(n)]

    def picture(self, head: str) -> dict[str, Any]:
        """A head's pattern as an image with a pixel for each query and key, and the size to show it at."""
        pattern = self.attention[head].numpy()
        scaled = pattern / pattern.max(1, keepdims=True).clip(min=1e-9)
        image = Image.fromarray((255 * np.nan_to_num(scaled)).astype(np.uint8))
        stops: Any = theme.SEQUENTIAL
        places, colours = (
            [stop[0] for stop in stops],
            np.array([ImageColor.getrgb(stop[1]) for stop in stops]),
        )
        palette = [np.interp(np.linspace(0, 1, 256), places, channel) for channel in colours.T]
        image.putpalette(np.stack(palette, 1).astype(np.uint8).tobytes())
        image.save(file := io.BytesIO(), "PNG")
        keys, is_labelled = pattern.shape[1], pattern.shape[1] <= _MOST_LABELLED
        cell = max(9, min(16, _THUMBNAIL // keys)) if is_labelled else _THUMBNAIL / keys
        return {
            "source": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
            "cell": cell,
            "row": max(cell, 14) if len(pattern) <= 8 else cell,
            "is_labelled": is_labelled,
        }

    def plot(self, heads: list[str] | None = None) -> go.Figure:
        """The attention of some heads; by default the first sixteen. Without any, the answers."""
        names = list(self.attention)[:_MOST_DRAWN] if heads is None else heads
        if unknown := [name for name in names if name not in self.attention]:
            raise ValueError(f"there is no head {unknown[0]!r}; choose from: {', '.join(self.attention)}")
        if not names:
            text = self.answers["predicted_name"].map(theme.text)
            figure = go.Figure(go.Bar(x=self.answers["position"], y=self.answers["probability"], text=text))
            return theme.style(figure, theme.text(self.summary()), "position", "probability of its answer")
        columns = min(len(names), 2 if len(names) <= 4 or len(self.tokens) > 12 else 4)
        rows = -(-len(names) // columns)
        figure = make_subplots(rows, columns, subplot_titles=names, vertical_spacing=0.3 / rows)
        for number, name in enumerate(names):
            at = {"row": number // columns + 1, "col": number % columns + 1}
            figure.add_heatmap(z=self.attention[name].numpy(), name=name, coloraxis="coloraxis", **at)
            for update, labels in (
                (figure.update_xaxes, self.tokens),
                (figure.update_yaxes, self.queries(name)),
            ):
                if len(labels) <= 24:
                    text = [theme.text(label) for label in labels]
                    upright = {"tickangle": 0} if max(map(len, labels)) <= 2 else {}
                    update(
                        tickvals=list(range(len(text))),
                        ticktext=text,
                        tickfont_size=11,
                        ticks="",
                        **upright,
                        **at,
                    )
        figure.update_coloraxes(
            colorscale=theme.SEQUENTIAL, cmin=0, colorbar={"title": "attention", "thickness": 12}
        )
        figure.update_yaxes(autorange="reversed", showgrid=False).update_annotations(font_size=13)
        height = 130 + rows * (190 if columns > 2 else 250)
        return theme.style(figure, theme.text(self.summary()), "key", "query", height=height)
