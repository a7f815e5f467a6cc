"""The output as a sum over roles, and the two learned shapes that a cross-attention-only decoder balances."""

from dataclasses import dataclass, field
from typing import cast

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

import probes
from probes import theme
from workbench.counting.counting_heads import CountingHeads
from workbench.counting.instruments.regions import region_colour
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw, share
from workbench.counting.task import Counting
from workbench.errors import InputError
from workbench.models.encoder_decoder import EncoderDecoder

_LEAST_EXAMPLES = 5


def role_values(model: nn.Module, task: Counting, n: int = 256, seed: int = 0) -> probes.ValueDecomposition:
    """The logits as a sum over token types and each region's ones. `.error` is what the sum leaves out."""
    subject = counting_subject(model, task, decoder_only=False)
    heads = CountingHeads.of(subject, draw(subject, n, seed))
    return probes.value_decomposition(subject.model, heads.batch.tokens, heads.site, *heads.roles())


def is_cross_attention_only(model: EncoderDecoder) -> bool:
    return (model.cfg.decoder_d_mlp, model.cfg.decoder_layers, model.cfg.n_heads) == (0, 1, 1)


@dataclass(frozen=True, eq=False)
class TwoShapes(probes.Result):
    """The logits for a region with n ones, as (n·v₁ + v_bias) / (n·ρ + 1), where ρ is one 1's weight.

    The divisor sets the width of the softmax and cannot move its peak. `fit` gives, for each region on
    held-out sequences, how often that peak is n (`peak_at_count`) and is the model's answer (`agreement`).
    `outputs` holds the formula's distribution and the model's mean one for each n, `widths` their standard
    deviations, and `error` the relative error of the full sum over roles.
    """

    fit: pd.DataFrame
    error: float
    shapes: pd.DataFrame = field(repr=False)
    outputs: pd.DataFrame = field(repr=False)
    widths: pd.DataFrame = field(repr=False)

    @property
    def best_region(self) -> int:
        return int(self.fit.region[self.fit.agreement.idxmax()])

    @property
    def widening(self) -> float:
        """The model's width over the top third of the counts, divided by that over the bottom third."""
        by_count = self.widths.groupby("n").model.mean()
        third = max(1, len(by_count) // 3)
        return float(by_count.iloc[-third:].mean() / max(by_count.iloc[:third].mean(), 1e-30))

    def summary(self) -> str:
        return f"n·v₁ + v_bias peaks at the model's own answer in {self.fit.agreement.mean():.0%} of cases"

    def plot(self, region: int | None = None) -> go.Figure:
        """The formula's distribution beside the model's for a few n; by default where it fits best."""
        region = self._region(region)
        rows = self.outputs[self.outputs.region == region]
        counts = sorted(rows.n.unique())
        figure = go.Figure()
        for number, n in enumerate(counts[:: max(1, len(counts) // 5)]):
            likely = rows[["model", "formula"]].max(axis=1) > 1e-3
            near = rows[(rows.n == n) & (likely | ((rows.answer - n).abs() <= 1))]
            shared = {"x": near.answer, "showlegend": number == 0, "hovertext": f"n = {n}"}
            figure.add_bar(
                y=near.model, name="model", legendgroup="model", marker_color=theme.SKY, width=0.8, **shared
            )
            line = {"color": theme.colour("formula"), "width": 1.5}
            figure.add_scatter(
                y=near.formula,
                name="two shapes",
                legendgroup="formula",
                line=line,
                mode="lines+markers",
                **shared,
            )
            figure.add_annotation(x=n, y=1.06, text=f"n = {n}", showarrow=False)
        agreement = self.fit.set_index("region").agreement[region]
        title = f"In region {region}, two shapes give the model's answer {agreement:.0%} of the time"
        return theme.style(figure.update_layout(barmode="overlay"), title, "answer", "probability")

    def plot_shapes(self, region: int | None = None) -> go.Figure:
        region = self._region(region)
        rows = self.shapes[self.shapes.region == region]
        figure = go.Figure()
        for column, name, colour in (
            ("v_1", "v₁", theme.colour("1")),
            ("v_bias", "v_bias", theme.colour("BoS")),
        ):
            figure.add_scatter(x=rows.answer, y=rows[column], name=name, line_color=colour)
        ones, bias = (rows.answer[rows[column].idxmax()] for column in ("v_1", "v_bias"))
        title = (
            f"In region {region}, of the answers up to {rows.answer.max()} the value of a 1 favours {ones} "
            f"and the bias favours {bias}"
        )
        return theme.style(figure, title, "answer", "logit, less its mean")

    def plot_widths(self) -> go.Figure:
        """The width of the model's output in every region, and of the formula's where it fits best."""
        figure = go.Figure()
        for region, rows in self.widths.groupby("region"):
            figure.add_scatter(
                x=rows.n,
                y=rows.model,
                name=f"model, region {region}",
                mode="markers",
                marker_color=region_colour(region),
            )
        rows = self.widths[self.widths.region == self.best_region]
        line = {"color": theme.colour("formula"), "width": 1.5}
        figure.add_scatter(
            x=rows.n, y=rows.formula, name=f"two shapes, region {self.best_region}", mode="lines", line=line
        )
        by_count = self.widths.groupby("n").model.mean()
        title = (
            f"The output's standard deviation is {by_count.iloc[0]:.2f} at n = {by_count.index[0]} "
            f"and {by_count.iloc[-1]:.2f} at n = {by_count.index[-1]}"
        )
        return theme.style(figure, title, "true count n", "standard deviation of the output")

    def _region(self, region: int | None) -> int:
        if region is not None and region not in set(self.fit.region):
            raise InputError(f"there is no region {region}; choose from 1 to {self.fit.region.max()}")
        return self.best_region if region is None else region


def two_shapes(model: nn.Module, task: Counting, n: int = 1024, seed: int = 0) -> TwoShapes:
    """Average the value of a counted 1, and of all else, on half of the sequences, and test on the rest."""
    subject = counting_subject(model, task, decoder_only=False)
    if not is_cross_attention_only(cast(EncoderDecoder, subject.model)):
        raise InputError("two shapes describe a decoder that is one head of cross-attention, with no MLP")
    values, targets = role_values(model, task, n, seed), draw(subject, n, seed).targets
    half = len(targets) // 2
    # Answers that no sequence comes near were never trained, and would swamp the picture.
    answers = torch.arange(min(values.logits.shape[-1], int(targets.max()) + 2))
    fit, shapes, outputs, widths = [], [], [], []
    for region in range(1, task.regions + 1):
        counts = targets[:, region - 1]
        v_one, v_bias, rho = _shapes(values, region, counts, slice(half))
        counts, logits = counts[half:], values.logits[half:, region - 1]
        rebuilt = (counts[:, None] * v_one + v_bias) / (counts[:, None] * rho + 1)
        peak = rebuilt.argmax(-1)
        fit.append((region, rho, share(peak == counts), share(peak == logits.argmax(-1))))
        centred = {name: (v[answers] - v[answers].mean()) for name, v in (("v_1", v_one), ("v_bias", v_bias))}
        shapes.append(_frame(region=region, answer=answers, **centred))
        for count in (counts.bincount() >= _LEAST_EXAMPLES).nonzero()[:, 0].tolist():
            real, formula = (x[counts == count].softmax(-1) for x in (logits, rebuilt))
            both = {"model": real.mean(0)[answers], "formula": formula[0, answers]}
            outputs.append(_frame(region=region, n=count, answer=answers, **both))
            widths.append((region, count, _width(real), _width(formula)))
    if not outputs:
        raise InputError(
            f"{len(targets)} sequences are too few: no count occurs {_LEAST_EXAMPLES} times in half"
        )
    return TwoShapes(
        pd.DataFrame(fit, columns=["region", "rho", "peak_at_count", "agreement"]),
        values.error,
        pd.concat(shapes, ignore_index=True),
        pd.concat(outputs, ignore_index=True),
        pd.DataFrame(widths, columns=["region", "n", "model", "formula"]),
    )


def _shapes(
    values: probes.ValueDecomposition, region: int, counts: Int[Tensor, " batch"], rows: slice
) -> tuple[Float[Tensor, " classes"], Float[Tensor, " classes"], float]:
    """v₁, v_bias and ρ. Attention sums to one, so the logits' constant part folds into both shapes."""
    own = torch.tensor([role == f"1 in region {region}" for role in values.roles])
    attention, written = values.attention[rows, region - 1], values.contributions[rows, region - 1]
    constant = values.bypass[rows, region - 1].mean(0)
    on_ones, on_rest = attention[:, own].sum(1), attention[:, ~own].sum(1)
    rho = float(on_ones.sum() / (counts[rows] * on_rest).sum().clamp(min=1e-30))
    one, rest = (
        written[:, part].sum((0, 1)) / attention[:, part].sum().clamp(min=1e-30) for part in (own, ~own)
    )
    return rho * (one + constant), rest + constant, rho


def _width(probabilities: Float[Tensor, "batch classes"]) -> float:
    answers = torch.arange(probabilities.shape[1]).to(probabilities)
    deviation = answers - (probabilities @ answers)[:, None]
    return float((probabilities * deviation.square()).sum(1).sqrt().mean())


def _frame(**columns: Tensor | int) -> pd.DataFrame:
    return pd.DataFrame({name: x.numpy() if isinstance(x, Tensor) else x for name, x in columns.items()})
