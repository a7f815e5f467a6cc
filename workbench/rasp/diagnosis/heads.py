"""Which heads attend as the program's selectors do."""

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.rasp.diagnosis.sites import TransformerSites
from workbench.rasp.diagnosis.tracing import TracedSample

MATCH = 0.8
COLUMNS = ["selector", "program_layer", "layer", "head", "overlap", "uniform", "untrained", "passed"]


def overlap(
    pattern: Float[Tensor, "batch head query key"], selected: Bool[Tensor, "batch query key"]
) -> Float[Tensor, " head"]:
    """The attention that each head shares with an even spread over the selected keys: 1 − total variation.

    It is a mean over the rows that select something. The pattern is renormalised over the keys given.
    """
    ideal = selected / selected.sum(-1, keepdim=True).clamp(min=1)
    actual = pattern / pattern.sum(-1, keepdim=True).clamp(min=1e-12)
    return torch.minimum(actual, ideal[:, None]).sum((0, 2, 3)) / selected.any(-1).sum()


def match_heads(sites: TransformerSites, sample: TracedSample) -> pd.DataFrame:
    """A row for each pair of a program's head and a model's. A selector takes its variables' names."""
    layout, real, first = sample.layout, sample.real, sites.subject.offset + 1
    captured = [sites.capture(sample.batch, sites.patterns, untrained) for untrained in (False, True)]
    heads = [(layer, head) for layer, x in enumerate(captured[0].values()) for head in range(x.shape[1])]
    # BoS is left out: how much attention rests there is the model's own business.
    patterns, blind = (torch.cat(list(each.values()), 1)[:, :, first:, first:].float() for each in captured)
    visible = real[:, None, None, :].expand(-1, -1, real.shape[1], -1).float()
    # Trained heads may choose not to look ahead. Untrained ones avoid it only under a causal mask.
    uniform = visible if blind.triu(1).any() else visible.tril()
    rows = []
    for head in layout.heads:
        selected = sample.trace.selected[head.ops[0]] & real[:, :, None]
        if not selected.any():
            continue
        name = ", ".join(layout.names[op] for op in head.ops)
        controls = float(overlap(uniform, selected)), float(overlap(blind, selected).max())
        for place, score in zip(heads, overlap(patterns, selected).tolist(), strict=True):
            rows.append((name, head.layer, *place, score, *controls, score >= MATCH))
    return pd.DataFrame(rows, columns=COLUMNS)
