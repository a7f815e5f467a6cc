"""Score the edges, and cut as many as the model's answers allow."""

from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from probes.causal.scoring import Metric
from probes.circuits.experiment import Experiment
from probes.circuits.graph import Gates
from probes.circuits.pairs import Pairs, Seen
from probes.circuits.parts import MLP
from probes.hooks.running import moved, with_progress
from probes.precision import widened

Scores = Float[np.ndarray, "input receiver sender"]
Kept = Bool[np.ndarray, "*item"]
# Shares of the way from source to base at which a gradient is taken. KL has none at the base itself.
_WAY = (0.1, 0.3, 0.5, 0.7, 0.9)
_STRONG, _NEURON_TRIALS = 0.05, 64


def smooth(metric: Metric) -> Metric:
    """What ranks edges: a count of answers has no gradient, and too many ties."""
    return "kl" if metric in ("agreement", "accuracy") else metric


def cut_alone(experiment: Experiment, edges: Gates, metric: Metric) -> Scores:
    """How far the metric falls when each edge is the only one that is cut."""
    everything, falls = experiment.graph.edges, []
    for number, pairs in enumerate(experiment.batches):
        intact, totals = pairs.run(everything), []
        for edge in with_progress(list(zip(*edges.nonzero(), strict=True)), "cutting edges"):
            gates = everything.copy()
            gates[edge] = False
            totals.append(experiment.measure(metric, number, pairs.run(gates, since=intact).logits).sum())
        falls.append(experiment.measure(metric, number, intact.logits).sum() - torch.stack(totals))
    scores = np.zeros(edges.shape)
    scores[edges] = torch.stack(falls).sum(0).cpu().numpy()
    return scores


def integrated_gradients(experiment: Experiment, edges: Gates, metric: Metric) -> tuple[Scores, Scores]:
    """EAP-IG (Hanna et al. 2024): a sender's change times the mean gradient at its receiver's input.

    Then the same without each pair's sign: an edge that helps some pairs and hurts others is still needed.
    """
    graph = experiment.graph
    scores = widened(experiment.batches[0].logits.new_zeros(2, *edges.shape))
    for number, pairs in enumerate(with_progress(experiment.batches, "ranking edges")):
        sums: list[Tensor] = []
        for share in _WAY:
            embeddings = {node: partial(_scaled, node, share) for node in range(graph.branches[0].start)}
            seen: Seen = []
            with torch.enable_grad():
                logits = pairs.run(graph.edges, embeddings, seen=seen).logits
                found = _gradients(experiment.measure(metric, number, logits).sum(), [x for _, x in seen])
            sums = list(map(torch.add, sums, found)) if sums else found
        changes = torch.stack([pairs.change(node) for node in range(len(graph.names) - 1)])
        for (receivers, _), gradient in zip(seen, sums, strict=True):
            (_, first), (which, last) = receivers[0], receivers[-1]
            at = slice(None) if gradient.shape[1:] == changes.shape[1:] else pairs.window
            own = torch.einsum("rbpd,sbpd->brs", widened(gradient), widened(changes[:first, :, at]))
            own = torch.stack([own.sum(0), own.abs().sum(0)]).unflatten(1, (which + 1, -1))
            scores[:, : which + 1, first : last + 1, :first] += own / len(_WAY)
    return tuple(np.where(edges, scores.cpu().double().numpy(), 0))


def _scaled(node: int, share: float, pairs: Pairs) -> Tensor:
    return (share * pairs.change(node)).requires_grad_()


def _gradients(total: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    if not total.requires_grad:
        raise ValueError("the metric has no gradient, and a model this large is ranked by one; use 'kl'")
    return list(torch.autograd.grad(total, inputs, materialize_grads=True))


def pruned(
    kept: Kept,
    scores: Float[np.ndarray, "*item"],
    holds: Callable[[Kept], bool],
    trials: float,
    tidy: Callable[[Kept], Kept] = np.copy,
) -> Kept:
    """Cut items in blocks, the weakest first, and halve a block that cannot go. Stop after `trials` tests.

    Given enough of them, no single item can be cut from what is left. Strong items go only one at a time,
    since two cuts can hide each other.
    """
    order, tried, before = np.argsort(np.abs(scores), axis=None, kind="stable"), {kept.tobytes()}, None
    while before is not kept:
        left = order[kept.flat[order]]
        # After the first round little can go, so blocks would only cost trials.
        singly = (np.abs(scores.flat[left]) > _STRONG) | (before is not None)
        before, blocks = kept, [*left[singly][::-1, None], left[~singly]]
        while blocks and len(tried) <= trials:
            block, fewer = blocks.pop(), kept.copy()
            fewer.flat[block] = False
            if (fewer := tidy(fewer)).tobytes() not in tried:
                tried.add(fewer.tobytes())
                kept = fewer if holds(fewer) else kept
            if len(block) > 1 and kept.flat[block].any():
                blocks += reversed(np.array_split(block, 2))
    return kept


def fewest_edges(
    experiment: Experiment, edges: Gates, scores: Scores, metric: Metric, keep: float, trials: float
) -> Gates:
    full, empty = (experiment.total(metric, x) for x in (experiment.on_base, experiment.on_source))
    matching = _matching_heads(experiment)

    def tidy(gates: Gates) -> Gates:
        gates = experiment.graph.trimmed(gates)
        blind = [node for node in matching if gates[..., node].any() and not gates[:2, node].any(1).all()]
        gates[..., blind] = False
        return tidy(gates) if blind else gates

    def holds(gates: Gates) -> bool:
        total, upsets = experiment.scores([metric, "upsets"], experiment.run(gates)).sum(1)
        # A circuit that overshoots has lost the parts that hold the answer back.
        close = abs(total - full) <= _slack(keep) * abs(full - empty)
        # A confident model's KL on the source is so large that a small share of it hides many answers.
        if close := close and (metric != "kl" or upsets <= (1 - keep) * experiment.n_answers):
            experiment.settle()
        return bool(close)

    return pruned(experiment.graph.trimmed(edges), scores, holds, trials, tidy)


def _matching_heads(experiment: Experiment) -> list[int]:
    """Those that match queries to keys, and find the same positions on base and source.

    With its queries and keys both cut, such a head would borrow the source's pattern and seem to work.
    """
    pairs, heads, found = experiment.batches[0], experiment.graph.heads, []
    for node in heads:
        real, *patched = (pairs.attention(node, inputs)[0] for inputs in ("", "q", "k", "qk"))
        read = experiment.graph.is_read_elsewhere(node, experiment.graph.edges)
        queries = pairs.real & (pairs.answering | read)
        shifts = torch.stack([(widened(x - real).abs().sum(2) * queries).sum() / 2 for x in patched])
        found.append(shifts[:2].min() > 2 * shifts[2] + 0.1 * queries.sum())
    return [node for node, matches in zip(heads, torch.stack(found).tolist(), strict=True) if matches]


def _slack(keep: float) -> float:
    """Rounding alone must not keep every edge."""
    return max(1 - keep, 1e-6)


def fewest_neurons(
    experiment: Experiment, node: int, metric: Metric, keep: float
) -> tuple[Float[np.ndarray, " neuron"], Kept]:
    """Each neuron's share of an MLP's effect, by integrated gradients, and the fewest that keep it."""
    edges, like = experiment.graph.edges, experiment.batches[0].streams[0]
    branch = experiment.batches[0].locate(node)[0]

    def written(gates: Tensor, pairs: Pairs) -> Tensor:
        mlp = cast(MLP, pairs.parts[branch])
        ours, theirs = (mlp.neurons(streams[branch])[0] for streams in (pairs.streams, pairs.source_streams))
        return mlp.write(theirs + gates * (ours - theirs))[0] - mlp.write(theirs)[0]

    def total(kept: Kept) -> float:
        gates = moved(torch.from_numpy(kept).to(like.dtype), like.device)
        return experiment.total(metric, experiment.run(edges, {node: partial(written, gates)}))

    width = cast(MLP, experiment.batches[0].parts[branch]).write.shapes[0][-1]
    scores = widened(like.new_zeros(width))
    for number, pairs in enumerate(experiment.batches):
        for share in _WAY:
            with torch.enable_grad():
                gates = like.new_full([width], share).requires_grad_()
                logits = pairs.run(edges, {node: partial(written, gates)}).logits
                scores += _gradients(experiment.measure(smooth(metric), number, logits).sum(), [gates])[0]
    shares, every = (scores / scores.sum()).nan_to_num(0, 0, 0).cpu().double().numpy(), np.ones(width, bool)
    full, empty = total(every), total(~every)
    experiment.settle()
    kept = pruned(
        every, shares, lambda x: abs(total(x) - full) <= _slack(keep) * abs(full - empty), _NEURON_TRIALS
    )
    return shares, kept


def attribution(experiment: Experiment) -> Float[np.ndarray, " node"]:
    """What each node adds directly to the logit of the base's answer, less that of the source's.

    The gradient is integrated through the final norm, so the nodes add up to the whole change in it.
    """
    nodes, totals, counts = range(len(experiment.graph.names) - 1), [], []
    for pairs, theirs in zip(experiment.batches, experiment.on_source, strict=True):
        answers = torch.stack([pairs.logits.argmax(1), theirs.argmax(1)], 1)
        start, end = (streams[-1][:, pairs.window] for streams in (pairs.source_streams, pairs.streams))
        gradient = torch.zeros_like(start)
        for share in _WAY:
            with torch.enable_grad():
                both = pairs.read_out(final := start.lerp(end, share).requires_grad_()).gather(1, answers)
                gradient += _gradients((both[:, 0] - both[:, 1]).sum(), [final])[0] / len(_WAY)
        totals.append(
            torch.stack([widened(pairs.change(n)[:, pairs.window] * gradient).sum() for n in nodes])
        )
        counts.append((answers[:, 0] != answers[:, 1]).sum())
    return np.append((torch.stack(totals).sum(0) / sum(counts)).cpu().double().numpy(), np.nan)
