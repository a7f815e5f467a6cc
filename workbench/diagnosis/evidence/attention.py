"""What each head attends to: the simple rule that holds the most of its attention, if any holds much."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from plotly.subplots import make_subplots
from torch import Tensor

from probes import theme
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.wording import listed, percent
from workbench.findings import Figure, Table
from workbench.subject import Subject
from workbench.task import UNSCORED

# A rule describes a head if it takes this much of the attention that even attention would leave elsewhere.
DESCRIBES, EVEN = 0.2, 0.85
SPREAD, NO_RULE = "all it can see, nearly evenly", "no simple rule"
_STREAM, _LONGEST, _ENTRIES, _MOST_DRAWN, _MOST_TOLD, _MOST_CELLS = 104, 1024, 2**21, 8, 4, 96
Pattern = Float[Tensor, "batch query key"]
Codes = Int[Tensor, "batch query key"]


@dataclass(frozen=True, eq=False)
class AttentionRules(Evidence):
    """One or two rules per head and set of `queries`: all positions, and those with an answer if fewer.

    `share` is the attention that falls where `attends_to` says, on sequences not used to choose the rule,
    and `even` is what even attention would put there. `patterns` holds each head's mean pattern.
    """

    name, title, order = "attention", "What the heads attend to", 40

    table: pd.DataFrame
    patterns: dict[str, Tensor] = field(repr=False)
    first_position: int = field(repr=False)

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        if not any(layer.heads for layer in subject.anatomy.layers):
            return "no softmax attention that can be read was found in the model"
        return f"attention is read up to {_LONGEST:,} positions" if subject.width > _LONGEST else None

    @classmethod
    def gather(cls, results: Results) -> Self:
        subject = results.subject
        n = subject.rows(0.1, subject.width * len(subject.anatomy.layers), least=16, most=512)
        batch = subject.sample(min(n, max(4, _ENTRIES // subject.width**2)), _STREAM)
        offset, real = subject.offset, subject.inside(batch).mask
        tokens = torch.nn.functional.pad(batch.tokens, (offset, 0), value=len(subject.task.vocab))
        real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real.bool()
        rules = _Rules(tokens.long(), real, [*subject.task.vocab], offset)
        scored, rows, patterns = batch.targets != UNSCORED, [], {}
        for layer in subject.anatomy.layers:
            if not layer.heads:
                continue
            queries = {"answers": scored} if layer.in_decoder else {"all": real}
            if not layer.in_decoder and scored.shape == batch.tokens.shape:
                answering = torch.nn.functional.pad(scored, (offset, 0))
                queries |= {"answers": answering} if answering.sum() < 0.8 * real.sum() else {}
            elif subject.has_class_token:
                queries |= {"answers": real.cumsum(1) * real == 1}
            heads = torch.cat([*subject.capture(batch, layer.heads, store=False).values()], 1).float()
            for number, pattern in enumerate(heads.unbind(1)):
                name, used = f"{layer.name}H{number}", next(iter(queries.values()))
                if pattern.shape[1:] != (used.shape[1], tokens.shape[1]):
                    raise ValueError(f"the attention of {layer.name} is not between the input's positions")
                patterns[name] = (pattern * used[..., None]).sum(0) / used.sum(0)[:, None].clamp(min=1)
                # The last layer's attention from other positions reaches no answer.
                for which, marked in [*queries.items()][-1 if layer is subject.anatomy.layers[-1] else 0 :]:
                    rows += [
                        (name, which, *rule) for rule in rules.describe(pattern, marked, layer.in_decoder)
                    ]
        table = pd.DataFrame(rows, columns=["head", "queries", "attends_to", "share", "even"])
        ablated = results.get("components")
        drops = {} if ablated is None else ablated.table.set_index("component")["drop"]
        matters = [] if ablated is None else ablated.table["component"][ablated.table["matters"]]
        return cls(
            table.assign(drop=table["head"].map(drops), matters=table["head"].isin(matters)),
            patterns,
            -offset,
        )

    def _ranked(self) -> list[str]:
        """The heads, with those that matter most first."""
        return list(self.table.sort_values("drop", ascending=False, kind="stable")["head"].unique())

    def summary(self) -> str:
        some_matter = self.table["matters"].any()
        table = self.table[(self.table["attends_to"] != NO_RULE) & (self.table["matters"] | ~some_matter)]
        table = table.drop_duplicates(["head", "attends_to"])
        told = [
            _sentence(head, table[table["head"] == head])
            for head in self._ranked()
            if head in table["head"].values
        ]
        whom = "the heads that matter" if some_matter else "any head"
        return " ".join(told[:_MOST_TOLD]) or f"No simple rule describes the attention of {whom}."

    def _drawn(self) -> dict[str, pd.DataFrame]:
        chosen = self._ranked()[:_MOST_DRAWN]
        return {name: self._coarse(pattern) for name, pattern in self.patterns.items() if name in chosen}

    def _coarse(self, pattern: Tensor) -> pd.DataFrame:
        """A long pattern in blocks, with its queries averaged and its keys summed."""
        first = self.first_position if pattern.shape[0] == pattern.shape[1] else 0
        steps = [-(-size // _MOST_CELLS) for size in pattern.shape]
        queries, keys = (
            np.arange(size) // step * step for size, step in zip(pattern.shape, steps, strict=True)
        )
        table = pd.DataFrame(pattern.numpy()).groupby(queries + first).mean()
        return table.T.groupby(keys + self.first_position).sum().T.astype(float).round(4)

    def plot(self) -> go.Figure:
        drawn = self._drawn()
        columns = len(drawn) if len(drawn) <= 4 else 3 if len(drawn) <= 6 else 4
        rows = -(-len(drawn) // columns)
        figure = make_subplots(rows, columns, subplot_titles=list(drawn), vertical_spacing=0.3 / rows)
        for number, grid in enumerate(drawn.values()):
            # The first queries of a causal model have few keys, and would wash out all the rest.
            scaled = grid.div(grid.max(axis=1).clip(lower=1e-9), axis=0).round(3)
            heatmap = go.Heatmap(z=scaled.values, x=grid.columns, y=grid.index, coloraxis="coloraxis")
            figure.add_trace(heatmap, number // columns + 1, number % columns + 1)
        bar = {"title": {"text": "share of the row's largest", "side": "right"}, "thickness": 12}
        figure.update_layout(
            coloraxis={"cmin": 0, "cmax": 1, "colorscale": theme.SEQUENTIAL, "colorbar": bar}
        )
        figure.update_yaxes(autorange="reversed", showgrid=False).update_annotations(font_size=13)
        if max(max(grid.shape) for grid in drawn.values()) <= 6:
            figure.update_xaxes(dtick=1).update_yaxes(dtick=1)
        title = "Where each head attends, on average"
        height = 130 + (190 if columns > 2 else 320) * rows
        return theme.style(figure, title, "key position", "query position", height=height)

    def items(self) -> Items:
        cells = pd.concat({name: grid.stack() for name, grid in self._drawn().items()})
        data = cells.rename_axis(["head", "query", "key"]).reset_index(name="attention")
        caption = (
            "Each row is one query position's attention, averaged over inputs. A line or a column is a head "
            "that goes by position; a wash is one that goes by content, or attends evenly."
        ) + f" The {_MOST_DRAWN} heads that matter most are drawn." * (len(self.patterns) > _MOST_DRAWN)
        table = self.table[self.table["head"].isin(self._ranked()[: 3 * _MOST_DRAWN])]
        shown = {
            "head": table["head"],
            "from": table["queries"].map({"all": "every position", "answers": "where it answers"}),
            "attends to": table["attends_to"],
            "share": table["share"].map(percent),
            "if even": table["even"].where(table["attends_to"] != SPREAD).map(percent),
            "needed": table["matters"].map({True: "yes", False: "no"}).where(table["drop"].notna(), ""),
        }
        rules = (
            "The rules tried are a fixed position, a fixed distance, the mirror position, one token, earlier "
            "copies of the query's token, the token after those, and even attention. A rule is chosen on "
            "half of the sequences and scored on the rest. It describes a pattern, and tests no mechanism."
        )
        return Figure("attention", self.plot(), data, caption), Table("heads", pd.DataFrame(shown), rules)


def _sentence(head: str, rows: pd.DataFrame) -> str:
    clauses = []
    for queries, rules in rows.groupby("queries", sort=False):
        places = [f"{rule.attends_to} ({rule.share:.0%})" for rule in rules.itertuples()]
        how = "nearly evenly" if SPREAD in rules["attends_to"].values else f"to {listed(places)}"
        clauses.append(how + " from where it answers" * (queries == "answers"))
    return f"{head} attends {', and '.join(clauses)}."


class _Rules:
    """A family of rules gives each query and key of a batch a code, or -1; a rule is one code."""

    def __init__(
        self,
        tokens: Int[Tensor, "batch key"],
        real: Bool[Tensor, "batch key"],
        vocab: Sequence[str],
        offset: int,
    ) -> None:
        self.tokens, self.real, self.vocab, self.offset = tokens, real, vocab, offset
        self.places = real.cumsum(1) - 1

    def describe(
        self, pattern: Pattern, queries: Bool[Tensor, "batch query"], cross: bool
    ) -> list[tuple[str, float, float]]:
        visible = self.real[:, None].expand_as(pattern)
        if not cross and not (pattern * queries[..., None]).triu(1).any():
            visible = visible.tril()
        # A query with one key to choose from says nothing.
        weight = (queries & (visible.sum(-1) > 1))[..., None]
        pattern, even = (
            pattern * visible * weight,
            visible * weight / visible.sum(-1, keepdim=True).clamp(min=1),
        )
        fit, use = slice(len(pattern) // 2), slice(len(pattern) // 2, None)
        total = even[use].sum().clamp(min=1)
        if (overlap := float(torch.minimum(pattern, even)[use].sum() / total)) >= EVEN:
            return [(SPREAD, overlap, 1.0)]
        found: list[tuple[str, float, float]] = []
        for _ in range(2):
            words, cells = self._best_rule((pattern - even)[fit], cross)
            share, expected = (float((x * cells)[use].sum() / total) for x in (pattern, even))
            if not share - expected >= DESCRIBES * (1 - expected) > 0:
                break
            found.append((words, share, expected))
            pattern, even = pattern * ~cells, even * ~cells
        return found or [(NO_RULE, np.nan, np.nan)]

    def _best_rule(self, excess: Pattern, cross: bool) -> tuple[str, Tensor]:
        """The rule whose cells hold the most of the first sequences' attention beyond even attention's."""
        options = []
        for codes, words in self._families(cross):
            gains = (codes[: len(excess)] + 1).expand_as(excess).flatten().bincount(excess.flatten(), 2)[1:]
            options.append((float(gains.max()), words(int(gains.argmax())), codes == gains.argmax()))
        # Of rules that nearly tie, the first is the plainest.
        most = max(gain for gain, _, _ in options)
        return next((words, cells) for gain, words, cells in options if gain >= most - 0.02 * abs(most))

    def _families(self, cross: bool) -> Iterator[tuple[Codes, Any]]:
        tokens, keys, length = self.tokens[:, None], self.places[:, None], self.tokens.shape[1]
        yield (
            tokens,
            lambda code: f"the token `{self.vocab[code]}`" if code < len(self.vocab) else "the prefix",
        )
        yield keys, lambda code: f"position {code - self.offset}"
        if cross:
            return
        back, before = keys.mT - keys, tokens.roll(1, -1).where(keys > 0, -1)
        yield back + length, lambda code: _distance(code - length)
        # Counted from each sequence's own end, so that the rule holds at every length.
        sums = keys.mT + keys - self.real.sum(1)[:, None, None] + length + 2
        yield sums, lambda code: _mirror(code - length - 1 - self.offset)
        yield ((tokens == tokens.mT) & (back > 0)).long() - 1, lambda _: "earlier copies of its own token"
        yield ((before == tokens.mT) & (back >= 0)).long() - 1, lambda _: "the token after a copy of its own"


def _distance(back: int) -> str:
    named = {0: "its own position", 1: "the previous position", -1: "the next position"}
    return named.get(back, f"the position {abs(back)} {'back' if back > 0 else 'ahead'}")


def _mirror(shift: int) -> str:
    if shift == 0:
        return "the mirror position"
    return f"the mirror position {'plus' if shift > 0 else 'minus'} {abs(shift)}"
