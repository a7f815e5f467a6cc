"""The shape of the code for a number: a line, circles of some frequencies, or neither."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor
from torch.nn.functional import normalize, pad

from probes import theme
from probes.hooks.feed import as_mask
from probes.linear import data
from probes.linear.padding import origin_of, refuse_unmarked
from probes.result import Result

Code = Float[Tensor, "value features"]
Shape = Literal["line", "circles", "unstructured"]
_COLUMNS = ["plane", "value", "x", "y"]
_ENOUGH, _LISTED, _ROUND, _SURE = 0.5, 0.05, 0.6, 0.995
_RANDOM_CODES, _BINS, _MOST_VALUES, _MOST_DRAWN = 1000, 32, 2048, 7


@dataclass(frozen=True, eq=False)
class CodeGeometry(Result):
    """How the mean vectors of a number's values are arranged. At frequency k, v has the angle 2πkv / period.

    `explained` is the share of the variance between the means that the shape accounts for. `table` has that
    share for each frequency, and `points` each value's coordinates in the planes that are drawn.
    """

    shape: Shape
    frequencies: tuple[int, ...]
    period: float
    explained: float
    table: pd.DataFrame
    points: pd.DataFrame = field(repr=False)

    def summary(self) -> str:
        values = f"The {self.points['value'].nunique()} values"
        share = f"{self.explained:.0%} of their variance"
        if self.shape == "unstructured":
            return f"{values} fit neither a line nor circles clearly better than a random code does"
        if self.shape == "line":
            return f"{values} lie on a line, which explains {share}"
        circles = "circles with the frequencies" if self.frequencies[1:] else "a circle with the frequency"
        numbers = ", ".join(map(str, self.frequencies))
        return f"{values} lie on {circles} {numbers} (period {self.period:g}), explaining {share}"

    def plot(self) -> go.Figure:
        planes = list(self.points.groupby("plane", sort=False))[:_MOST_DRAWN]
        columns = min(4 if len(planes) > 5 else 3, len(planes) + 1)
        rows, titles = len(planes) // columns + 1, ["", *(name for name, _ in planes)]
        figure = make_subplots(rows, columns, subplot_titles=titles, horizontal_spacing=0.07)
        colours = np.where(self.table["frequency"].isin(self.frequencies), theme.BLUE, theme.LIGHT_GREY)
        figure.add_bar(x=self.table["frequency"], y=self.table["share"], marker_color=colours, row=1, col=1)
        theme.reference_line(figure, 1 / len(self.table), "")
        figure.update_xaxes(title_text="frequency", dtick=1 if len(self.table) < 9 else None, row=1, col=1)
        figure.update_yaxes(title_text="share of variance (dashed: even)", tickformat=".0%", row=1, col=1)
        for number, (_, points) in enumerate(planes, 1):
            at, few = {"row": number // columns + 1, "col": number % columns + 1}, len(points) <= 24
            figure.add_scatter(
                x=points["x"], y=points["y"], text=points["value"].map("{:g}".format), cliponaxis=False,
                marker={"color": points["value"], "coloraxis": "coloraxis", "size": 7},
                mode="markers" + "+text" * few, textposition="middle right", **at,
            )  # fmt: skip
            figure.update_yaxes(scaleanchor=f"x{number + 1}", **at)
        scale = {"colorscale": "Viridis", "colorbar": {"title": "value", "thickness": 12}}
        figure.update_layout(showlegend=False, coloraxis=scale).update_annotations(font_size=13)
        return theme.style(figure, self.summary(), height=150 + 270 * rows).update_layout(margin_t=115)


def code_geometry(
    vectors: Tensor, values: Tensor, *, period: float | None = None, mask: Tensor | None = None
) -> CodeGeometry:
    """Say whether the mean vectors of a number's values lie on a line, on circles, or on neither.

    The arguments are those of `linear_probe`; an embedding table with `torch.arange` will do. A shape must
    explain half the variance between the means, and more than in 99.5% of random codes with the same
    covariance. `period` is by default the range of the values plus one step: 59 for 0 to 58.
    """
    levels, code = _means(vectors, values, mask)
    if period is not None and not period > 0:
        raise ValueError(f"period must be positive, not {period}")
    step = float(levels.diff().median())
    period = period or float(levels[-1] - levels[0]) + step
    frequencies = torch.arange(1, max(1, min(round(period / step) // 2, len(levels))) + 1)
    angles = 2 * math.pi / period * frequencies[:, None] * (levels - levels[0])
    waves, ramp = _basis(torch.stack([angles.cos(), angles.sin()], 2)), _basis(levels[None, :, None])

    scales, generator = torch.linalg.svdvals(code)[:16].float(), torch.Generator().manual_seed(0)
    on_lines, on_circles = [], []
    for _ in range(_RANDOM_CODES // 50):
        random = torch.randn(50, len(levels), len(scales), generator=generator) * scales
        random = random - random.mean(1, keepdim=True)
        on_lines.append(_shares(ramp, random))
        on_circles.append(_round_shares(waves, random).sort(descending=True).values.cumsum(1))
    line, spectrum = float(_shares(ramp, code[None])), _shares(waves, code[None])[0]
    chosen = _circles(spectrum, _round_shares(waves, code[None])[0], torch.cat(on_circles).quantile(_SURE, 0))
    circles = float(_shares(_basis(torch.cat(list(waves[chosen]), 1)[None]), code[None])) if chosen else 0.0

    shape: Shape = "unstructured"
    explained, planes = 0.0, {"first two principal components": _widest(code, 2)}
    if line >= _ENOUGH and line > torch.cat(on_lines).quantile(_SURE):
        along = normalize((levels - levels.mean())[None] @ code)
        plane = torch.cat([along, _widest(code - code @ along.T @ along, 1)])
        shape, explained, planes = "line", line, {"along the line, and the widest direction across it": plane}
    elif circles >= _ENOUGH and waves[chosen, :, 1].any():
        shape, explained = "circles", circles
        planes = {f"frequency {n + 1}": _widest(waves[n].T @ code, 2) for n in chosen}
    points = {name: torch.column_stack([levels, code @ plane.T]).tolist() for name, plane in planes.items()}
    rows = [(name, *point) for name, own in points.items() for point in own]
    table = pd.DataFrame({"frequency": frequencies.numpy(), "share": spectrum.numpy()})
    found = tuple(n + 1 for n in chosen if shape == "circles")
    return CodeGeometry(shape, found, period, explained, table, pd.DataFrame(rows, columns=_COLUMNS))


def _means(vectors: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Float[Tensor, " value"], Code]:
    """The values that occur and their centred mean vectors. Very many values are put in bins."""
    origin, activations = origin_of(vectors), data.as_activations(vectors, "the vectors")
    grid = activations.shape[:2]
    values = data.per_token(values, grid, "the values").cpu().double()
    usable = data.labelled(values, torch.ones(grid, dtype=torch.bool))
    for given in (mask, origin and origin.mask):
        usable = usable if given is None else usable & data.per_token(as_mask(given), grid, "the mask").cpu()
    if origin is None and mask is None:
        refuse_unmarked(vectors, usable, "the vectors")
    values, rows = values[usable], data.row_numbers(usable).to(activations.device)
    levels, bins = values.unique(return_inverse=True)
    if len(levels) < 3:
        raise ValueError(f"a shape needs three or more different values, and there are {len(levels)}")
    if len(levels) > (_MOST_VALUES if levels.equal(levels.round()) else 4 * _BINS):
        bins = bins * _BINS // len(levels)
    counts = bins.bincount()
    sums = torch.zeros(len(counts), activations[0, 0].numel(), dtype=torch.float64)
    for place, piece in data.read_rows(activations, rows):
        sums.index_add_(0, bins[place], piece.cpu().double())
    if not (sums.isfinite().all() and levels.isfinite().all()):
        raise ValueError("the vectors or the values hold NaN or infinities; leave those out with mask=")
    means = sums / counts[:, None]
    code = pad(means - means.mean(0), (0, int(means.shape[1] == 1)))
    # Rounding alone has a shape too.
    return bins.bincount(values) / counts, code * (code.norm() > 1e-6 * means.norm())


def _basis(shapes: Float[Tensor, "shape value wave"]) -> Float[Tensor, "shape value wave"]:
    """Orthonormal columns for each shape's centred waves, and zeros for a wave that adds nothing."""
    columns, sizes, _ = torch.linalg.svd(shapes - shapes.mean(1, keepdim=True), full_matrices=False)
    return columns * (sizes > 1e-6)[:, None]


def _widest(rows: Tensor, n: int) -> Float[Tensor, "n features"]:
    return torch.linalg.svd(rows, full_matrices=False)[2][:n]


def _products(bases: Tensor, codes: Tensor) -> Float[Tensor, "code shape wave wave"]:
    parts = torch.einsum("svw,cvf->cswf", bases.to(codes), normalize(codes.flatten(1)).view_as(codes))
    return parts @ parts.mT


def _shares(bases: Tensor, codes: Float[Tensor, "code value features"]) -> Float[Tensor, "code shape"]:
    return _products(bases, codes).diagonal(dim1=2, dim2=3).sum(2)


def _round_shares(waves: Tensor, codes: Tensor) -> Float[Tensor, "code frequency"]:
    """`_shares` for a circle, less for an ellipse, and 0 for a wave in one dimension, as a line has."""
    a, b, _, d = _products(waves, codes).flatten(2).unbind(2)
    # At half the period there is only one wave, which counts beside a real circle.
    return torch.where(waves[:, :, 1].any(1), 2 * (a * d - b * b).clamp(min=0).sqrt(), a)


def _circles(spectrum: Tensor, round_shares: Tensor, by_chance: Tensor) -> list[int]:
    """The most of the strongest frequencies that stand out from the rest and beat chance, by their index."""
    shares, order = spectrum.sort(descending=True)
    # Several numbers of circles are tried, so each has to beat chance with room to spare.
    bar = by_chance + (1 - by_chance) / 4
    for n in range(int((shares[:-1] > (shares[0] / 3).clamp(max=_LISTED)).sum()), 0, -1):
        top = order[:n]
        if shares[n - 1] > 2 * shares[n:].mean() and round_shares[top].sum() > bar[n - 1]:
            return sorted(top[round_shares[top] > _ROUND * spectrum[top]].tolist())
    return []
