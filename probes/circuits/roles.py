"""What a head does, tested with an ideal pattern in its place, and which heads back each other up."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import networkx
import torch
from torch import Tensor
from torch.nn.functional import pad

from probes.circuits.experiment import Experiment
from probes.circuits.graph import Gates
from probes.circuits.pairs import Pairs
from probes.circuits.parts import Heads
from probes.circuits.patterns import Attending, IdealPattern, rules
from probes.precision import widened

RESEMBLES, STANDS_IN, DIAGONAL = 0.5, 0.9, 0.75
SPARE, NEEDED = 0.05, 0.2
_MOST_TRIED, _FEWEST_TOKENS, _MOST_TOKENS = 3, 4, 100


def _attending(pairs: Pairs, node: int, everywhere: bool, patched: str = "") -> tuple[Attending, Tensor]:
    pattern, values = pairs.attention(node, patched)
    queries = pairs.real if everywhere else pairs.answering & pairs.real
    return Attending(widened(pattern), pairs.tokens, pairs.real, queries), values


def _joined(parts: Sequence[Attending]) -> Attending:
    length = max(x.tokens.shape[1] for x in parts)
    fields = zip(*((x.pattern, x.tokens, x.real, x.queries) for x in parts), strict=True)
    return Attending(
        *(torch.cat([pad(x, (0, length - x.shape[1]) * (x.ndim - 1)) for x in own]) for own in fields)
    )


def pattern_role(fitting: Experiment, testing: Experiment, node: int, kept: Gates) -> IdealPattern | None:
    """The closest ideal pattern that makes good nine tenths of what patching the head does to the output."""
    everywhere = fitting.graph.is_read_elsewhere(node, kept)
    seen, crossed = (
        _joined([_attending(x, node, everywhere, q)[0] for x in fitting.batches]) for q in ("", "q")
    )
    fitted = [(rule, seen.rest(rule.keys(seen))) for rule in rules(seen)]
    # On inputs that all repeat at one distance, only another input's queries tell induction from an offset.
    ideals = (
        (crossed if rule.by_position else seen, seen.evenly(rule.keys(seen), rest)) for rule, rest in fitted
    )
    matches = torch.stack([against.match(ideal) for against, ideal in ideals]).tolist()

    def distance(change: Callable[[Pairs], Tensor]) -> float:
        return testing.total("distance", testing.run(testing.graph.edges, {node: change}))

    def changed(rule: IdealPattern, rest: float, ablated: bool, pairs: Pairs) -> Tensor:
        own, values = _attending(pairs, node, everywhere)
        ideal = own.evenly(rule.keys(own), rest)
        z = pairs.z(node, of_source=True) if ablated else ideal.pattern.to(values) @ values
        return pairs.change(node, z.where(ideal.speaks[..., None], pairs.z(node)))

    # Matches that nearly tie keep their order.
    for number in sorted(range(len(fitted)), key=lambda n: 0.002 * n - matches[n])[:_MOST_TRIED]:
        if matches[number] < RESEMBLES:
            break
        ablated, idealised = (distance(partial(changed, *fitted[number], x)) for x in (True, False))
        # An ideal that speaks only where the head does not matter would stand in for anything.
        if idealised < (1 - STANDS_IN) * ablated and ablated >= distance(lambda x: 0 * x.change(node)) / 2:
            return fitted[number][0]
    return None


def table_role(experiment: Experiment, node: int) -> str:
    """A head copies if attending to a token raises that token's logit most, or suppresses if it lowers it."""
    pairs, parts = experiment.batches[0], []
    if not pairs.readout.by_row:
        return ""
    for own, values in (_attending(x, node, everywhere=False) for x in experiment.batches):
        weights = (own.pattern * own.queries[..., None]).sum(1, keepdim=True).mT
        parts.append((own.tokens.flatten(), torch.cat([weights, weights * values], 2).flatten(0, 1)))
    tokens, rows = (torch.cat(x).cpu() for x in zip(*parts, strict=True))
    tokens, kinds = tokens.unique(return_inverse=True)
    sums = rows.new_zeros(len(tokens), rows.shape[1]).index_add(0, kinds, rows)
    chosen = sums[:, 0].argsort(descending=True)[: min(_MOST_TOKENS, int((sums[:, 0] >= 0.5).sum()))]
    classes = chosen[(tokens[chosen] >= 0) & (tokens[chosen] < pairs.logits.shape[1])]
    if len(classes) < _FEWEST_TOKENS:
        return ""
    branch, head = pairs.locate(node)
    W_O = cast(Heads, pairs.parts[branch]).W_O[head]
    means = sums[classes, 1:] / sums[classes, :1]
    written = (means - means.mean(0)).to(W_O) @ W_O
    # The difference cancels the biases, and the final norm only scales each row.
    table = (pairs.readout(written)[0] - pairs.readout(-written)[0]).cpu()[:, tokens[classes]]
    for role, extreme in (("copies", table.argmax(1)), ("suppresses", table.argmin(1))):
        if (extreme == torch.arange(len(classes))).sum() >= DIAGONAL * len(chosen):
            return role
    return ""


def alternatives(experiment: Experiment, heads: Sequence[int]) -> list[list[int]]:
    """Groups of heads that back each other up, by mean ablation. `heads` has the least important first.

    Patching cannot show this: a patched head argues for the source's answer, so even a spare one matters.
    """
    length = max(pairs.real.shape[1] for pairs in experiment.batches)

    def mean(node: int) -> Tensor:
        rows = [pad(x.z(node), (0, 1), value=1) * x.real[..., None] for x in experiment.batches]
        sums = rows[0].new_zeros(length, rows[0].shape[2])
        for pairs, own in zip(experiment.batches, rows, strict=True):
            sums.index_add_(0, _places(pairs).flatten(), own.flatten(0, 1))
        return sums[:, :-1] / sums[:, -1:].clamp(min=1)

    def ablated(node: int, means: Tensor, pairs: Pairs) -> Tensor:
        return pairs.change(node, means[_places(pairs)])

    changes = {node: partial(ablated, node, mean(node)) for node in heads}
    at_stake = max(1, experiment.n_answers - experiment.total("answers", experiment.on_source))

    def lost(nodes: set[int]) -> float:
        logits = experiment.run(experiment.graph.edges, {node: changes[node] for node in nodes})
        return (experiment.n_answers - experiment.total("answers", logits)) / at_stake

    gone, last, links = set[int](), [], networkx.Graph()
    for node in (node for node in heads if lost({node}) <= SPARE):
        if lost(gone | {node}) <= SPARE:
            gone.add(node)
        else:
            last.append(node)
    for node in last:
        if (loss := lost(gone | {node})) >= NEEDED:
            links.add_edges_from((node, other) for other in gone if lost(gone - {other} | {node}) <= loss / 4)
    return sorted(sorted(group) for group in networkx.connected_components(links))


def _places(pairs: Pairs) -> Tensor:
    return (pairs.real.cumsum(1) - 1).clamp(min=0)
