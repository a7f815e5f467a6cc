"""Bias tokens: what each region's count is measured against."""

import math
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import nn

import probes
from probes import theme
from workbench.counting.counting_heads import LEAST_DROP, CountingHeads
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw, share
from workbench.counting.task import Counting
from workbench.diagnosis.wording import listed

LEAST_SHARE = 0.1


def token_label(name: str) -> str:
    """A token type in a sentence. Ones can only be a bias where they are not being counted."""
    return {"1": "ones outside the region", "BoS": "BoS", "prefix": "the prefix"}.get(name, f"`{name}`")


@dataclass(frozen=True, eq=False)
class BiasTokens(probes.Result):
    """What the decoder, or a decoder-only model's counting heads, attend to besides the counted ones.

    `table` has a row per region and token type; the type "1" means ones outside that region.
    `share` is the type's part of the attention that the counted ones leave. `accuracy_hidden` is the
    region's accuracy with the type hidden from the decoder. `leverage` is how far the answers scale
    against the type's weight: 1 if doubling the weight halves them. A type `is_bias` if its share is 10%
    or more, and hiding it costs 20 points or more, as does hiding the counted ones. If the decoder can do
    without those, the type `is_source` instead: the encoder has written the count into it.
    """

    table: pd.DataFrame

    @property
    def dominant(self) -> str | None:
        """The bias token with the largest share over all regions, or None if there is none."""
        found = self.table[self.table.is_bias]
        return None if found.empty else str(found.groupby("token").share.sum().idxmax())

    @property
    def by_region(self) -> dict[int, dict[str, float]]:
        """Each region's bias tokens and their shares, largest first."""
        return self._shares("is_bias")

    @property
    def indirect(self) -> dict[int, dict[str, float]]:
        """The regions whose own ones the decoder does not need, with the tokens that it reads instead."""
        return {region: shares for region, shares in self._shares("is_source").items() if shares}

    def _shares(self, column: str) -> dict[int, dict[str, float]]:
        ranked = self.table.sort_values("share", ascending=False)
        return {
            int(region): dict(zip(rows.token[rows[column]], rows.share[rows[column]], strict=True))
            for region, rows in ranked.groupby("region")
        }

    def in_words(self) -> str:
        """For example "region 1 leans on BoS (100%); regions 2 and 3 lean on `]` (100%)"."""
        groups: dict[str, list[int]] = {}
        for region, shares in (self.by_region | self.indirect).items():
            tokens = listed(
                [f"{token_label(name)} ({part:.0%})" for name, part in shares.items()] or ["no token"]
            )
            verb = (
                "bypass{es} the counted ones, and read{s} the count from"
                if region in self.indirect
                else "lean{s} on"
            )
            groups.setdefault(f"{verb} {tokens}", []).append(region)
        return "; ".join(
            f"regions {listed(regions)} {text.format(s='', es='')}"
            if regions[1:]
            else f"region {regions[0]} {text.format(s='s', es='es')}"
            for text, regions in groups.items()
        )

    def summary(self) -> str:
        if self.dominant is None:
            why = "the decoder does not need the counted ones" if self.indirect else "ablation confirms none"
            return f"No token serves as a bias: {why}"
        name = token_label(self.dominant).replace("`", "'")
        rows = self.table[self.table.is_bias & (self.table.token == self.dominant)]
        return (
            f"The main bias is {name}: where it serves, hiding it "
            f"takes accuracy from {rows.accuracy.mean():.0%} to {rows.accuracy_hidden.mean():.0%}"
        )

    def plot(self) -> go.Figure:
        figure = make_subplots(1, 2, horizontal_spacing=0.12)
        colours = theme.colours(self.table.token)
        for token, rows in self.table.groupby("token", sort=False):
            name = "other 1s" if token == "1" else token
            look = {"x": rows.region, "name": name, "legendgroup": name, "marker_color": colours[token]}
            figure.add_bar(y=rows.share, row=1, col=1, **look)
            figure.add_bar(y=rows.accuracy - rows.accuracy_hidden, showlegend=False, row=1, col=2, **look)
        figure.update_xaxes(type="category").update_yaxes(tickformat=".0%", range=[0, 1.02])
        theme.style(figure, self.summary(), "region", "share of the attention not on counted ones")
        return figure.update_yaxes(title_text="accuracy lost when hidden (0 = no effect)", row=1, col=2)


def bias_tokens(model: nn.Module, task: Counting, n: int = 512, seed: int = 0) -> BiasTokens:
    """Find each region's bias tokens from the decoder's attention, and confirm them by hiding them.

    Softmax would cancel the count if the decoder attended to the counted ones alone.
    """
    subject = counting_subject(model, task)
    return find_bias_tokens(CountingHeads.of(subject, draw(subject, n, seed)))


def find_bias_tokens(heads: CountingHeads) -> BiasTokens:
    pattern = heads.pattern(heads.batch).mean(1)
    intact, blind = heads.answers() == heads.counts, heads.right_when_blind
    # Steps of many sizes, one half on average, even out the rounding of the answers.
    step = torch.linspace(0.1, 0.9, len(pattern))[:, None, None]
    rows = []
    for token, name in enumerate(heads.types):
        chosen = (heads.keys == token)[:, None] & ~heads.counted
        attention = (pattern * chosen).sum(2).mean(0)
        hidden, lighter, heavier = (
            heads.answers(torch.where(chosen, shift, 0.0)) for shift in (-math.inf, -step, step)
        )
        leverage = (lighter.sum(0).clamp(min=1) / heavier.sum(0).clamp(min=1)).log()
        rows += [
            {
                "region": region + 1,
                "token": name,
                "attention": float(attention[region]),
                "leverage": float(leverage[region]),
                "accuracy": share(intact[:, region]),
                "accuracy_hidden": share((hidden == heads.counts)[:, region]),
                "accuracy_counted_hidden": share(blind[:, region]),
            }
            for region in range(heads.subject.task.regions)
        ]
    table = pd.DataFrame(rows).sort_values("region", kind="stable", ignore_index=True)
    table.insert(3, "share", (table.attention / table.groupby("region").attention.transform("sum")).fillna(0))
    matters = (table.share >= LEAST_SHARE) & (table.accuracy - table.accuracy_hidden >= LEAST_DROP)
    counts_ones = table.accuracy - table.accuracy_counted_hidden >= LEAST_DROP
    return BiasTokens(table.assign(is_bias=matters & counts_ones, is_source=matters & ~counts_ones))
