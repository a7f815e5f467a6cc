"""The named relations between a key and a query that a table is compared with."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.decompiler.code import INDICES, ONE, TOKENS, Template

Grid = Float[Tensor, "key query"]
Relation = tuple[Template, Bool[Tensor, "key query"]]
Labels = Sequence[str | int]
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_PERIODS, _MOST_LISTED = range(2, 7), 3


def relations(key: str, query: str, labels: Labels, flow: Grid) -> Iterator[Relation]:
    """Those that suit these two inputs. `flow` is the attention on each pair, and sets any parameter."""
    k, q = torch.arange(flow.shape[0])[:, None], torch.arange(flow.shape[1])[None]
    if query == ONE:
        ranked = flow[:, 0].argsort(descending=True, stable=True)[: min(_MOST_LISTED, len(labels) - 1)]
        for chosen in (ranked[: n + 1].sort().values for n in range(len(ranked))):
            listed = ", ".join(repr(labels[axis]) for axis in chosen.tolist())
            yield Template("marked", f"k in {{{listed}}}", len(chosen)), torch.isin(k, chosen)
    if key != query:
        return
    yield Template("same", "=="), k == q
    yield Template("other", "!="), k != q
    values = _values(labels)[:, None] if key == TOKENS else k
    words = ("earlier", "later") if key == INDICES else ("smaller", "larger")
    for symbol, compare in _ORDERS.items():
        yield Template(words[symbol[0] == ">"], symbol), compare(values, values.T)
    if key == INDICES:
        if step := _commonest(k - q, flow):
            word = {-1: "previous", 1: "next"}.get(step, "shifted")
            yield Template(word, f"k == q {'+-'[step < 0]} {abs(step)}", 1), k - q == step
        yield Template("mirror", f"k == {(total := _commonest(k + q, flow))} - q", 1), k + q == total
        for period in _PERIODS:
            rest = _commonest((q - k) % period, flow)
            yield Template("periodic", f"(q - k) % {period} == {rest}", 2), (q - k) % period == rest


def exceptions(holds: Bool[Tensor, "key query"], flow: Grid) -> list[tuple[int, int]]:
    """The pairs outside a relation that take most of their query's attention."""
    return [(key, query) for key, query in ((flow > flow.sum(0) / 2) & ~holds).nonzero().tolist()]


def excepted(relation: Relation, labels: Labels, flow: Grid) -> Relation | None:
    """The relation with its exceptions, if there are a few."""
    rule, holds = relation
    if not 0 < len(pairs := exceptions(holds, flow)) <= _MOST_LISTED or holds.shape[1] == 1:
        return None
    holds, spelt = holds.clone(), f"k {rule.text} q" if len(rule.text) <= 2 else rule.text
    for key, query in pairs:
        holds[:, query] = torch.arange(len(holds)) == key
        spelt = f"k == {labels[key]!r} if q == {labels[query]!r} else {spelt}"
    return replace(rule, text=spelt, numbers=rule.numbers + 2 * len(pairs)), holds


def _commonest(values: Tensor, flow: Grid) -> int:
    return int(torch.bincount((values - values.min()).flatten(), flow.flatten()).argmax() + values.min())


def _values(names: Labels) -> Float[Tensor, " token"]:
    """Tokens that are numbers compare as numbers. If none is, they compare in the vocabulary's order."""

    def value(name: str | int) -> float:
        try:
            return float(name)
        except ValueError:
            return math.nan

    values = torch.tensor([value(name) for name in names])
    return values if values.isfinite().any() else torch.arange(float(len(names)))
