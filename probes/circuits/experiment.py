"""Score a model on pairs of inputs, with some of its edges cut."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes.causal.scoring import Metric
from probes.circuits.graph import Gates
from probes.circuits.pairs import Logits, Overrides, Pairs, PatchedRun, in_batches
from probes.hooks.running import IGNORE, Feed
from probes.precision import widened

METRICS = ("kl", "agreement", "accuracy", "loss")
# Beyond this many entries, the nodes' outputs are computed again for each run and not kept.
_MOST_KEPT = 2**26


class Experiment:
    """`targets` is `[batch, out]`, with -100 where nothing is scored. A user's metric gets `given`."""

    def __init__(
        self,
        model: nn.Module,
        feeds: tuple[Feed, Feed],
        targets: Tensor,
        given: Tensor,
        shape: Sequence[int],
        like: "Experiment | None" = None,
    ) -> None:
        self.targets, self.given, self.shape = targets, given, shape
        made = list(in_batches(model, *feeds, targets != IGNORE, like.batches[0] if like else None))
        self.batches: list[Pairs] = [pairs for _, pairs in made]
        self.rows = [rows for rows, _ in made]
        self.graph = self.batches[0].graph
        self.keeps = sum(x.streams[0].numel() for x in self.batches) * len(self.graph.names) <= _MOST_KEPT
        self.since: list[PatchedRun | None] = [None] * len(self.batches)
        self._latest = self.since

    def first(self, n_tokens: int) -> "Experiment":
        """On as few batches as hold that many tokens."""
        part, n = (
            copy.copy(self),
            1 + int((np.cumsum([x.real.numel() for x in self.batches]) < n_tokens).sum()),
        )
        part.rows, part.batches, part.since = self.rows[:n], self.batches[:n], [None] * len(self.rows[:n])
        part.keeps = True
        vars(part).pop("on_source", None)
        return part

    def measure(self, metric: Metric, number: int, logits: Logits) -> Float[Tensor, " pair"]:
        """One batch's scores, each a sum over a sequence's answers.

        Beside `METRICS` there are "answers", how many are the intact model's; "upsets", how many it finds
        under half as likely as its own; and the total variation "distance" from its probabilities.
        """
        pairs, rows, n_outputs = self.batches[number], self.rows[number], self.targets.shape[1]
        if callable(metric):
            scores = metric(pairs.spread(logits, n_outputs).view(len(rows), *self.shape), self.given[rows])
            if not isinstance(scores, Tensor) or scores.shape != rows.shape:
                raise ValueError(f"the metric must return one number per sequence, of shape [{len(rows)}]")
            return widened(scores)
        logits, intact = widened(logits), widened(pairs.logits)
        if metric == "kl":
            wanted = intact.log_softmax(1)
            each = (wanted.exp() * (logits.log_softmax(1) - wanted)).sum(1)
        elif metric == "distance":
            each = (logits.softmax(1) - intact.softmax(1)).abs().sum(1) / 2
        elif metric == "upsets":
            each = ((intact.gather(1, logits.argmax(1, True))[:, 0] - intact.amax(1)).exp() < 0.5).to(logits)
        elif metric == "loss":
            each = logits.log_softmax(1).gather(1, self.targets[rows].flatten()[pairs.places, None])[:, 0]
        else:
            right = self.targets[rows].flatten()[pairs.places] if metric == "accuracy" else intact.argmax(1)
            each = (logits.argmax(1) == right).to(logits) - float(metric == "agreement")
        totals = pairs.spread(each, n_outputs).sum(1)
        return (totals == 0).to(totals) if metric == "agreement" else totals

    def scores(self, metrics: Sequence[Metric], logits: Sequence[Logits]) -> Float[np.ndarray, "metric pair"]:
        rows = [torch.cat([self.measure(metric, *each) for each in enumerate(logits)]) for metric in metrics]
        return torch.stack(rows).cpu().double().numpy()

    def run(self, gates: Gates, overrides: Overrides | None = None) -> list[Logits]:
        """It is quickest where little differs from the run before the last `settle`."""
        logits, self._latest = [], list[PatchedRun | None]()
        for pairs, since in zip(self.batches, self.since, strict=True):
            logits.append((run := pairs.run(gates, overrides, since)).logits)
            self._latest.append(run if self.keeps else None)
        return logits

    def settle(self) -> None:
        self.since = self._latest

    @property
    def on_base(self) -> list[Logits]:
        return [pairs.logits for pairs in self.batches]

    @cached_property
    def on_source(self) -> list[Logits]:
        return [pairs.run(np.zeros_like(self.graph.edges)).logits for pairs in self.batches]

    def total(self, metric: Metric, logits: Sequence[Logits]) -> float:
        return float(self.scores([metric], logits).sum())

    @property
    def n_answers(self) -> int:
        return sum(len(pairs.places) for pairs in self.batches)

    def varying(self) -> Gates:
        """The edges whose sender writes something else on some source than on its base."""
        nodes = range(len(self.graph.names) - 1)
        moved = [torch.stack([(x.change(n).any(2) & x.real).any() for n in nodes]) for x in self.batches]
        return self.graph.edges & np.append(torch.stack(moved).any(0).cpu().numpy(), False)
