"""Where the encoder and the decoder look: by role over many sequences, and token by token on one."""

from dataclasses import dataclass, field, replace

import pandas as pd
import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import nn

import probes
from probes import theme
from workbench.counting.counting_heads import CountingHeads
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw
from workbench.counting.task import Counting
from workbench.errors import InputError
from workbench.task import UNSCORED

_PATTERN_ENTRIES, _TO_FIND_HEADS = 2**24, 128


@dataclass(frozen=True, eq=False)
class AttentionProfile(probes.Result):
    """Mean attention by role, averaged over heads, beside what uniform attention would give.

    In `encoder` the queries are the ones of each region, and in `decoder` the prompts. `per_token` is the
    attention on a single token of the role. In a decoder-only model, `encoder` is the first layer, and
    `decoder` is the counting heads at the answering positions.
    """

    encoder: pd.DataFrame
    decoder: pd.DataFrame

    @property
    def _last_region(self) -> pd.Series:
        """Its ones have seen every kind of token."""
        return self.encoder[self.encoder.region == self.encoder.region.max()].set_index("role").per_token

    @property
    def delimiter_preference(self) -> float:
        """The encoder's attention on one delimiter, over that on one bit."""
        seen = self._last_region
        return _ratio(seen[seen.index.isin(["[", "]"])].mean(), seen[seen.index.isin(["0", "1"])].mean())

    @property
    def delimiter_imbalance(self) -> float:
        """The encoder's attention on the kind of bracket that it prefers, over that on the other kind."""
        brackets = self._last_region[["[", "]"]]
        return _ratio(brackets.max(), brackets.min())

    @property
    def focus(self) -> float:
        """Of the decoder's attention on ones, the share on those of the region asked about."""
        return self._focus("attention")

    @property
    def uniform_focus(self) -> float:
        return self._focus("uniform")

    def _focus(self, column: str) -> float:
        ones = self.decoder[self.decoder.role.str.startswith("1")]
        own = ones.role == "1 in region " + ones.region.astype(str)
        return _ratio(ones[column][own].sum(), ones[column].sum())

    def summary(self) -> str:
        return (
            f"Of the decoder's attention on ones, {self.focus:.0%} is in the region asked about "
            f"(uniform attention: {self.uniform_focus:.0%})"
        )

    def plot(self) -> go.Figure:
        """The decoder's attention."""
        grid = self.decoder.pivot_table("attention", "region", "role", sort=False)
        grid.index = [f"region {region}" for region in grid.index]
        grid.loc["uniform"] = self.decoder.groupby("role").uniform.mean()
        heatmap = go.Heatmap(
            z=grid.to_numpy(),
            x=grid.columns.str.replace(" region", "<br>region"),
            y=grid.index,
            zmin=0,
            zmax=1,
            texttemplate="%{z:.2f}",
        )
        figure = go.Figure(heatmap.update(colorbar_title="attention")).update_xaxes(type="category")
        figure.update_yaxes(autorange="reversed", showgrid=False)
        return theme.style(figure, self.summary(), "role of the key", "prompt", height=230 + 30 * len(grid))

    def plot_encoder(self) -> go.Figure:
        """The encoder's attention on each token type, as a multiple of the uniform share."""
        figure = go.Figure()
        for role, rows in self.encoder.groupby("role", sort=False):
            figure.add_bar(
                x=rows.region, y=rows.attention / rows.uniform, name=role, marker_color=theme.colour(role)
            )
        theme.reference_line(figure, 1, "uniform").update_xaxes(type="category")
        # The bits' bars come first and are short, which leaves room for the label.
        figure.update_annotations(x=0, xanchor="left")
        preference = self.delimiter_preference
        how = "and on no bit" if preference > 1e6 else f"{preference:.3g} times as much as to a bit"
        title = f"The encoder attends to a delimiter {how}"
        return theme.style(figure, title, "region of the attending 1", "attention ÷ uniform attention")


def _ratio(above: float, below: float) -> float:
    return float(above) / max(float(below), 1e-30)


def attention_profile(model: nn.Module, task: Counting, n: int = 512, seed: int = 0) -> AttentionProfile:
    """Average the first encoder and decoder layers' attention by the role of the key."""
    subject = counting_subject(model, task)
    heads = CountingHeads.of(subject, draw(subject, n, seed))
    inputs, keys, opened = subject.inside(heads.batch), heads.keys, subject.anatomy.model
    few = slice(max(8, _PATTERN_ENTRIES // keys.shape[1] ** 2))
    first = next(iter(subject.anatomy.patterns.values()))
    encoder = probes.role_attention(
        opened, inputs[few], first, keys[few], heads.types, query_roles=heads.region_of_ones[few]
    )
    asking = torch.full((len(keys), task.max_regions if heads.in_decoder else keys.shape[1]), UNSCORED)
    asking.scatter_(1, heads.queries(heads.batch), torch.arange(1, task.regions + 1).expand(len(keys), -1))
    decoder = probes.role_attention(opened, inputs, heads.site, *heads.roles(), query_roles=asking).table
    decoder = decoder if heads.heads is None else decoder[decoder["head"].isin(heads.heads)]
    return AttentionProfile(_over_heads(encoder.table), _over_heads(decoder))


def _over_heads(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(region=table["query"].astype(int))
    return (
        table.groupby(["region", "role"], sort=False)[["attention", "uniform", "per_token"]]
        .mean()
        .reset_index()
    )


@dataclass(frozen=True, eq=False)
class SequenceAttention(probes.Result):
    """Attention over one sequence: a row per query and position, and the model's answers."""

    answers: tuple[int, ...]
    counts: tuple[int, ...]
    table: pd.DataFrame = field(repr=False)

    def summary(self) -> str:
        given, counts = (", ".join(map(str, numbers)) for numbers in (self.answers, self.counts))
        return f"On this sequence the model answers {given}; the counts are {counts}"

    def plot(self) -> go.Figure:
        """A row per query. Each token is a stem in its type's colour, and the regions are shaded."""
        queries = list(self.table["query"].unique())
        figure = make_subplots(
            len(queries), shared_xaxes=True, subplot_titles=queries, vertical_spacing=0.3 / len(queries)
        )
        first = self.table[self.table["query"] == queries[0]]
        spans = list(zip(first.position[first.token == "["], first.position[first.token == "]"], strict=True))
        colours = theme.colours(first.token)
        for row, query in enumerate(queries, 1):
            for token, rows in self.table[self.table["query"] == query].groupby("token"):
                colour = colours[token]
                look = {"name": token, "legendgroup": token, "marker_color": colour, "row": row, "col": 1}
                figure.add_bar(
                    x=rows.position,
                    y=rows.attention,
                    width=0.8,
                    marker_line_width=0,
                    showlegend=row == 1,
                    **look,
                )
                if token not in ("0", "1"):
                    figure.add_scatter(
                        x=rows.position, y=rows.attention, mode="markers", showlegend=False, **look
                    )
        for start, stop in spans:
            figure.add_vrect(start, stop, fillcolor=theme.GREY, opacity=0.12, line_width=0, layer="below")
        figure.update_layout(barmode="overlay").update_annotations(font_size=12, x=0, xanchor="left")
        figure.update_yaxes(rangemode="tozero", nticks=3)
        if len(first) <= 80:
            figure.update_xaxes(
                tickvals=first.position,
                ticktext=first.token.replace("BoS", "▸"),
                tickangle=0,
                tickfont_size=10,
                ticks="",
            )
        theme.style(figure, self.summary(), "position (regions shaded)", height=150 + 100 * len(queries))
        return figure.update_yaxes(title_text="attention", row=len(queries) // 2 + 1)


def sequence_attention(
    model: nn.Module, task: Counting, text: str | None = None, seed: int = 0
) -> SequenceAttention:
    """The attention on a typed sequence, or on a sampled one whose regions all hold some ones.

    The encoder's row is the attention from the last 1 that lies in a region.
    """
    subject = counting_subject(model, task)
    task, heads = subject.task, CountingHeads.of(subject, draw(subject, _TO_FIND_HEADS, seed))
    if text is None:
        candidates = replace(heads, batch=draw(subject, 16, seed))
        best = int(candidates.counts.amin(1).argmax())
        batch = candidates.batch[best : best + 1]
    else:
        batch = task.encode([text], device="cpu")
    if not (asked := batch.targets != UNSCORED).any():
        raise InputError("the sequence has no region to count in")
    heads = replace(heads, batch=batch)
    reader, asker = ("encoder", "decoder") if heads.in_decoder else ("first layer", heads.layer)
    patterns = {}
    if len(ones := (heads.region_of_ones[0] != UNSCORED).nonzero()):
        place, first = int(ones[-1]), next(iter(subject.anatomy.patterns.values()))
        pattern = subject.capture(batch, first, store=False)[first]
        patterns[f"{reader}, from the 1 at position {place - subject.offset}"] = pattern[0, :, place].double()
    for region, rows in enumerate(heads.pattern(batch)[0].transpose(0, 1), 1):
        patterns[f"{asker}, asked about region {region}"] = rows
    keys = pd.DataFrame(
        {
            "position": range(-subject.offset, batch.tokens.shape[1]),
            "token": [heads.types[key] for key in heads.keys[0]],
        }
    )
    parts = [keys.assign(query=query, attention=rows.mean(0).numpy()) for query, rows in patterns.items()]
    return SequenceAttention(
        tuple(subject.answers(batch)[asked].tolist()),
        tuple(batch.targets[asked].tolist()),
        pd.concat(parts, ignore_index=True),
    )
