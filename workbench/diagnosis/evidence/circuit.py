"""How the heads and MLPs are wired: the fewest edges that keep the model's answers."""

from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import torch

import probes
from probes.circuits.finding import FEWEST_TRIALS
from workbench.diagnosis.evidence.components import for_the_layers
from workbench.diagnosis.gathering import Evidence, Items, Results, plain
from workbench.errors import Unsupported
from workbench.findings import Figure, Table
from workbench.subject import Subject
from workbench.task import Batch

_STREAM, _SHARE, _FEWEST_PAIRS, _MOST_PAIRS, _POOL = 109, 0.6, 32, 512, 4
# What the tests of a circuit cost beside its search, in trials.
_TESTS = 40


@dataclass(frozen=True, eq=False)
class Circuit(probes.Circuit, Evidence):
    """`probes.find_circuit` on pairs of the task's inputs that have the same length."""

    name, title, order = "circuit", "The circuit", 45

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        if subject.anatomy.recurrent or not any(layer.heads for layer in subject.anatomy.layers):
            return "a circuit is found among a transformer's heads, and none were found in the model"
        if _passes(subject) < _FEWEST_PAIRS * FEWEST_TRIALS:
            return "the model is too large for a quick search; raise effort, or call probes.find_circuit"
        return None

    @classmethod
    def gather(cls, results: Results) -> Self:
        subject = results.subject
        heads = sum(layer.n_heads for layer in subject.anatomy.layers)
        # About as many passes over all pairs as there are edges: each trial runs half of them, in part.
        n = subject.rows(_SHARE, subject.width * (1.5 * heads**2 + _TESTS), _FEWEST_PAIRS, _MOST_PAIRS)
        base, source = _pairs(subject, n)
        trials = max(FEWEST_TRIALS, 4 * _passes(subject) // n)
        inputs = for_the_layers(subject, base), subject.inside(source)
        return cls(
            **vars(probes.find_circuit(subject.anatomy.model, *inputs, trials=trials, seed=subject.seed))
        )

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"edges": plain(self.kept)}

    def items(self) -> Items:
        if self.absent:
            return ()
        graph = (
            "An edge runs from what one part writes to what a later part reads. A cut edge carries what it "
            "carries on another input of the same length, so edges from the position code are never drawn, "
            "needed or not. A line is wider the more is lost when it alone is cut. A head has a role if "
            "that role's ideal pattern can stand in for its own."
        )
        direct = "What each part adds directly to the model's answer, over its answer on the other input."
        controls = "Faithfulness is 1 where the KL divergence from the model is 0, and 0 with every edge cut."
        shown = self.table.map(lambda x: f"{round(x, 3) + 0:.3f}" if isinstance(x, float) else x)
        shown.columns = shown.columns.str.replace("_", " ")
        return (
            Figure("circuit", self.plot(), self.kept, graph),
            Table("faithfulness", shown, controls),
            Figure("attribution", self.plot("attribution"), self.nodes, direct),
        )


def _passes(subject: Subject) -> int:
    """How many sequences the search may run."""
    return subject.rows(_SHARE, subject.width, least=0, most=10**9)


def _pairs(subject: Subject, n: int) -> tuple[Batch, Batch]:
    """Each input with the next one that has the same padding."""
    pool = subject.sample(min(_POOL * n, subject.task.rows_available() or _POOL * n), _STREAM)
    kinds = torch.zeros(len(pool)) if pool.mask is None else pool.mask.unique(dim=0, return_inverse=True)[1]
    rows = pd.Series(range(len(pool)))
    partners = rows.groupby(kinds.numpy()).shift(-1).dropna().astype(int)[:n]
    if len(partners) < 2:
        raise Unsupported("a circuit needs pairs of inputs that have the same length, and too few were drawn")
    return pool[torch.tensor(partners.index)], pool[torch.tensor(partners.to_numpy())]
