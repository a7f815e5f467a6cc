"""Match the heads of several runs by how they attend on the same inputs, whatever their numbers."""

from collections.abc import Mapping
from functools import cache

import pandas as pd
import torch
from jaxtyping import Float
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.functional import normalize

from workbench.diagnosis.comparison import at_length, models_of, onset
from workbench.diagnosis.evidence.attention import EVEN, AttentionRules
from workbench.diagnosis.gathering import Results
from workbench.subject import Subject
from workbench.task import UNSCORED, Task
from workbench.training.runs import Run

ALIKE = 0.5
_STREAM, _ENTRIES, _EFFORT = 107, 2**17, 0.1
COLUMNS = ["match", "run", "head", "similarity", "attends_to", "drop"]


def matched_heads(runs: Mapping[str, Run], checkpoints: bool) -> pd.DataFrame:
    """A row per head. A `match` is named after its first head, and `similarity` is to that one."""
    leaders: dict[str, Tensor] = {}
    rows = []
    for name, run in runs.items():
        subject: Subject = Subject.of(run.model, run.task, effort=_EFFORT)
        if (
            AttentionRules.missing(subject)
            or (found := Results(subject, lambda *_: 0).get("attention")) is None
        ):
            continue
        own, rules = _signatures(subject), found.table.groupby("head")
        alike = torch.tensor([[_similarity(x, y) for y in leaders.values()] for x in own.values()])
        pairs = dict(zip(*linear_sum_assignment(alike.where(alike >= ALIKE, 0), maximize=True), strict=True))
        formed = _formed(name, run, subject.model) if checkpoints else {}
        for number, (head, signature) in enumerate(own.items()):
            similarity = float(alike[number, pairs[number]]) if number in pairs else 0
            match = list(leaders)[pairs[number]] if similarity >= ALIKE else f"{head} of {name}"
            leaders.setdefault(match, signature)
            rule = rules.get_group(head)
            facts = (
                "; ".join(rule["attends_to"].unique()),
                rule["drop"].iloc[0],
                formed.get(head) if signature.any() else None,
            )
            rows.append((match, name, head, similarity if similarity >= ALIKE else 1.0, *facts))
    table = pd.DataFrame(rows, columns=[*COLUMNS, "formed"]).astype({"formed": "Int64", "drop": float})
    weight = table.groupby("match")["drop"].transform("sum")
    table = table.assign(weight=-weight).sort_values(["weight", "match"], kind="stable", ignore_index=True)
    return table[COLUMNS + ["formed"] * checkpoints]


def _signatures(subject: Subject) -> dict[str, Float[Tensor, " entry"]]:
    """Each head's attention less even attention, of length 1; zero for a head that attends evenly."""
    batch = subject.sample(max(4, min(128, _ENTRIES // subject.width**2)), _STREAM)
    signatures, real = {}, subject.inside(batch).mask
    for layer in subject.anatomy.layers:
        if not layer.heads:
            continue
        heads = torch.cat([*subject.capture(batch, layer.heads, store=False).values()], 1).float()
        if layer is subject.anatomy.layers[-1] and heads.shape[2] == batch.targets.shape[1]:
            # The last layer's attention from other positions reaches no answer.
            heads = heads * (batch.targets != UNSCORED)[:, None, :, None]
        visible = (heads.sum(-1, keepdim=True) > 0) & (True if real is None else real[:, None, None].bool())
        visible = visible.expand_as(heads)
        visible = visible if heads.triu(1).any() else visible.tril()
        even = visible / visible.sum(-1, keepdim=True).clamp(min=1)
        for number, (pattern, flat) in enumerate(zip(heads.unbind(1), even.unbind(1), strict=True)):
            is_even = torch.minimum(pattern, flat).sum() >= EVEN * flat.sum()
            signatures[f"{layer.name}H{number}"] = normalize((pattern - flat).flatten(), dim=0) * ~is_even
    return signatures


def _similarity(one: Tensor, other: Tensor) -> float:
    """The cosine. Two heads that attend evenly are alike."""
    return 0.0 if one.shape != other.shape else float(one @ other if one.any() or other.any() else 1)


def _formed(name: str, run: Run, final: nn.Module) -> dict[str, int | None]:
    @cache
    def at_the_end(length: int) -> tuple[Task, dict[str, Tensor]]:
        task = at_length(run.task, length)
        return task, _signatures(Subject.of(final, task))

    rows = {}
    for step, model in models_of(name, run, True).items():
        task, ends = at_the_end(run.length_at(step))
        rows[step] = {
            head: _similarity(x, ends[head]) for head, x in _signatures(Subject.of(model, task)).items()
        }
    table = pd.DataFrame(rows).T.clip(lower=0).rename_axis("step").reset_index()
    return {head: onset(table["step"], table[head]) for head in table.columns[1:]}
