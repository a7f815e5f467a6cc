"""Which heads attend as the program's selectors do."""

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.models.transformer import HookedTransformer
from workbench.rasp.diagnosis.subject import Subject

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


def match_heads(subject: Subject) -> pd.DataFrame:
    """A row for each pair of a program's head and a model's. A selector takes its variables' names."""
    model, layout, real = subject.model, subject.layout, subject.real
    patterns, blind = _patterns(subject, model), _patterns(subject, subject.untrained)
    visible = real[:, None, None, :].expand(-1, -1, real.shape[1], -1).float()
    uniform = visible.tril() if model.cfg.causal else visible
    rows = []
    for head in layout.heads:
        selected = subject.trace.selected[head.ops[0]] & real[:, :, None]
        if not selected.any():
            continue
        name = ", ".join(layout.names[op] for op in head.ops)
        controls = float(overlap(uniform, selected)), float(overlap(blind, selected).max())
        for number, score in enumerate(overlap(patterns, selected).tolist()):
            rows.append(
                (name, head.layer, *divmod(number, model.cfg.n_heads), score, *controls, score >= MATCH)
            )
    return pd.DataFrame(rows, columns=COLUMNS)


def _patterns(subject: Subject, model: HookedTransformer) -> Float[Tensor, "batch head query key"]:
    """All layers' heads. BoS is left out: how much attention rests there is the model's own business."""
    sites = [f"blocks.{layer}.attn.hook_pattern" for layer in range(model.cfg.n_layers)]
    return torch.cat(list(subject.capture(model, sites).values()), 1)[:, :, 1:, 1:].float()
