"""`find_circuit`: search on half of the pairs, then test what was found on the other half."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from probes import intervals
from probes.causal.interventions import Editor, paired
from probes.causal.scoring import Metric, Scoring, metric_name, targets_of
from probes.circuits import roles, search
from probes.circuits.experiment import METRICS, Experiment
from probes.circuits.graph import INPUTS, Gates, Graph
from probes.circuits.pairs import output_shape, replaying
from probes.circuits.result import Circuit
from probes.hooks.positions import Positions
from probes.hooks.running import IGNORE, Inputs, as_tensor, evaluating, moved

MOST_EXACT, FEWEST_TRIALS = 2000, 16
# Weights times trials, for a model with too many edges to cut each one.
_WORK = 2.5e9
_RANDOM_CIRCUITS, _ROLE_TOKENS = 5, 4096


@replaying()
def find_circuit(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    targets: Tensor | None = None,
    keep: float = 0.99,
    metric: Metric = "kl",
    *,
    output: Positions = None,
    mask: Tensor | None = None,
    trials: int | None = None,
    seed: int = 0,
) -> Circuit:
    """The fewest edges found that keep the model's answers on `base`, while all others carry `source`.

    Args:
        targets: the right answers on `base`, by default those that it brings. Outputs with -100 are not
            scored, and one target for each sequence is for its last token. A model that does no better than
            guessing them has no circuit. Without targets, every output is scored.
        keep: the faithfulness to reach, where 0 is the metric with every edge cut and 1 with none.
        metric: "kl" from the model's own output, with which that share of its answers must stay too,
            near-ties aside; "agreement", the share of sequences on which they all do; "accuracy"; "loss"; or
            `metric(logits, targets)`, one number per sequence.
        output: score only these positions, such as -1. A function as the metric gets zeros at the others.
        trials: how many circuits the search may run. With fewer than three for each edge, edges are ranked
            by EAP-IG. By default there is no limit up to 2,000 edges, and beyond that it falls with size.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, not {keep}")
    if not callable(metric) and metric not in METRICS:
        raise ValueError(f"metric must be one of {', '.join(METRICS)}, or a function, not {metric!r}")
    if trials is not None and trials < 1:
        raise ValueError(f"trials must be at least 1, not {trials}")
    targets = targets_of(base, targets)
    halves = partial(_halves, model, base, source, targets, metric, output, mask, seed)
    fitting, testing = halves()
    graph, varying = fitting.graph, fitting.varying() | testing.varying()
    opened = partial(_neurons, halves, metric, keep)
    describe = partial(Circuit, metric=metric_name(metric) if callable(metric) else metric, opened=opened)

    guessing = varying.any() and targets is not None and not callable(metric) and _guessing(fitting, testing)
    if guessing:
        edges = _edges(graph, np.full(varying.shape, np.nan), varying & False, varying)
        return describe(edges, _nodes(graph, edges), math.nan, _controls([]), method="", absent=guessing)
    for half in (fitting, testing):
        if half.total("answers", half.on_source) == half.n_answers:
            raise ValueError(
                "the model gives the same answers on base and source, so no edge can be seen to matter; "
                "choose sources whose answers differ, in enough pairs to search on some and test on others"
            )
        if half.total(metric, half.on_source) == half.total(metric, half.on_base):
            raise ValueError("the metric is the same on base and source, so no edge can be seen to matter")

    size = sum(weight.numel() for weight in model.parameters())
    affordable = min(max(_WORK // size, FEWEST_TRIALS), 1000)
    limit = trials or (math.inf if varying.sum() <= MOST_EXACT else affordable)
    exact, ranking = limit >= 3 * varying.sum(), search.smooth(metric)
    if exact:
        scores = sizes = search.cut_alone(fitting, varying, ranking)
    else:
        scores, sizes = search.integrated_gradients(fitting, varying, ranking)
    gap = fitting.total(ranking, fitting.on_base) - fitting.total(ranking, fitting.on_source)
    scores, kept = scores / gap, search.fewest_edges(fitting, varying, sizes / gap, metric, keep, limit)

    edges, table = _edges(graph, scores, kept, varying), _tested(testing, kept, varying, metric, seed)
    nodes = _nodes(graph, edges).assign(logit=search.attribution(testing))
    groups = _name_heads(nodes, fitting, testing, kept, varying, limit)
    method, faithfulness = "exact cuts" if exact else "EAP-IG", float(table["faithfulness"][0])
    return describe(edges, nodes, faithfulness, table, method=method, alternatives=groups)


def _name_heads(
    nodes: pd.DataFrame, fitting: Experiment, testing: Experiment, kept: Gates, varying: Gates, trials: float
) -> tuple[tuple[str, ...], ...]:
    """Fill in the roles, and return the groups of alternatives."""
    graph = fitting.graph
    heads = [n for n in nodes["score"].argsort(kind="stable") if n in graph.heads and varying[..., n].any()]
    thorough = trials >= 4 * len(heads)
    fitting, testing = (half.first(_ROLE_TOKENS if thorough else 1) for half in (fitting, testing))
    testing.run(graph.edges)
    testing.settle()
    groups = [x for x in roles.alternatives(testing, heads if thorough else []) if nodes["kept"][x].any()]
    named = [node for node in heads if nodes["kept"][node] or any(node in group for group in groups)]
    for node in named[-int(min(trials, len(named))) :]:
        rule = roles.pattern_role(fitting, testing, node, kept if nodes["kept"][node] else graph.edges)
        writes = roles.table_role(testing, node) if kept[0, -1, node] else ""
        nodes.loc[node, ["role", "detail", "writes"]] = (*(rule[:2] if rule else (writes, "")), writes)
    return tuple(tuple(graph.names[node] for node in group) for group in groups)


def _halves(
    model: nn.Module, base: Any, source: Any, targets: Any, metric: Metric, output: Any, mask: Any, seed: int
) -> tuple[Experiment, Experiment]:
    feed, donor = paired(model, base, source, mask)
    if targets is None and metric in ("accuracy", "loss"):
        raise ValueError(f"the metric {metric!r} needs targets; 'agreement' and 'kl' do not")
    with evaluating(model):
        editor, shape = Editor(model, ":input", feed, only_reads=True), output_shape(model, feed)
        classes = None if targets is None or callable(metric) else as_tensor(targets, "targets")
        if classes is not None and (classes.ndim, len(shape)) == (1, 2):
            classes, output = classes[:, None].expand(-1, shape[0]), -1 if output is None else output
        given = marks = Scoring.of(editor, feed, {}, classes, "accuracy", output, None).targets
        if callable(metric) and targets is not None:
            given = Scoring.of(editor, feed, {}, targets, metric, None, None).targets
    marks = marks.reshape(len(feed), -1)
    rows = (marks != IGNORE).any(1).nonzero()[:, 0].cpu()
    if len(rows) < 2:
        raise ValueError("a circuit is found on some pairs and tested on others, so it needs at least two")
    order = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
    found: list[Experiment] = []
    for half in (moved(x.sort().values, marks.device) for x in order.tensor_split(2)):
        found.append(Experiment(model, (feed[half], donor[half]), marks[half], given[half], shape, *found))
    return found[0], found[1]


def _guessing(*halves: Experiment) -> str:
    """The reason for no circuit, if the model neither halves a guess's errors nor clearly beats its loss."""
    targets = torch.cat([half.targets[half.targets != IGNORE] for half in halves]).cpu()
    shares = targets.bincount() / len(targets)
    totals = sum(half.scores(["accuracy", "loss"], half.on_base).sum(1) for half in halves)
    (accuracy, likelihood), guess = np.divide(totals, len(targets)), float(shares.max())
    # Bases may all have one answer, and their sources another.
    blind = min(guess, sum(half.total("accuracy", half.on_source) for half in halves) / len(targets))
    if 1 - accuracy <= (1 - blind) / 2 or -likelihood < 0.9 * float(torch.special.entr(shares).sum()):
        return ""
    return f"the model gets {accuracy:.0%} of the answers right, and the commonest one would get {guess:.0%}"


def _edges(graph: Graph, scores: search.Scores, kept: Gates, varying: Gates) -> pd.DataFrame:
    receivers, inputs, senders = graph.edges.transpose(1, 0, 2).nonzero()
    names, at = np.array(graph.names), (inputs, receivers, senders)
    letters = np.where(np.isin(receivers, graph.heads), np.array(INPUTS)[inputs], "")
    table = pd.DataFrame({"sender": names[senders], "receiver": names[receivers], "input": letters})
    table = table.assign(score=scores[at], kept=kept[at], constant=~varying[at])
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)


def _nodes(graph: Graph, edges: pd.DataFrame) -> pd.DataFrame:
    ends, names = edges.melt(["score", "kept"], ["sender", "receiver"]), pd.Index(graph.names, name="node")
    totals = ends[["kept", "score"]].abs().groupby(ends["value"]).agg({"kept": "any", "score": "sum"})
    table = totals.reindex(names).assign(role="", detail="", writes="", logit=math.nan).reset_index()
    return table[["node", "role", "kept", "score", "logit", "detail", "writes"]]


def _controls(rows: list[tuple[Any, ...]]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["condition", "edges", "faithfulness", "low", "high", "same_answers"])


def _tested(testing: Experiment, kept: Gates, varying: Gates, metric: Metric, seed: int) -> pd.DataFrame:
    conditions = [("circuit", kept), ("without the circuit", varying & ~kept)]
    random = np.random.default_rng(seed)
    for _ in range(_RANDOM_CIRCUITS):
        gates = np.zeros_like(kept)
        gates[varying] = random.permutation(kept[varying])
        conditions.append(("random circuit", gates))
    full, empty = (testing.scores([metric], logits)[0] for logits in (testing.on_base, testing.on_source))
    rows = []
    for name, gates in conditions:
        own, same = testing.scores([metric, "answers"], testing.run(testing.graph.trimmed(gates)))
        faithfulness = intervals.ratio(own - empty, full - empty)
        rows.append((name, gates.sum(), *faithfulness, same.sum() / testing.n_answers))
    return _controls(rows)


@replaying()
def _neurons(
    halves: Callable[[], tuple[Experiment, ...]], metric: Metric, keep: float, name: str
) -> pd.DataFrame:
    fitting = halves()[0]
    scores, kept = search.fewest_neurons(fitting, fitting.graph.number(name), metric, keep)
    table = pd.DataFrame({"neuron": range(len(kept)), "score": scores, "kept": kept})
    return table.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)
