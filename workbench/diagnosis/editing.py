"""A subject's answers with other values at some of its sites."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from probes.causal.interventions import Editor, overwrite
from probes.hooks.running import Feed, batches, evaluating, moved
from workbench.subject import Subject
from workbench.task import Batch


def answers_with(
    subject: Subject,
    batch: Batch,
    sites: Sequence[str],
    values: Float[Tensor, "batch pos d"],
    where: Bool[Tensor, "batch pos"] | None = None,
) -> Int[Tensor, "batch out"]:
    """`values` holds the sites side by side, at their last positions; a site without any counts as one."""
    # A model that must run without its padding takes one length at a time.
    order = torch.arange(len(batch)) if batch.mask is None else batch.mask.sum(1).argsort(stable=True)
    where = torch.ones(values.shape[:2], dtype=torch.bool) if where is None else where
    model, inside = subject.anatomy.model, subject.inside(batch[order]).to(subject.device)
    feed, given = Feed.of(inside), []
    with evaluating(model):
        editor = Editor(model, sites, feed)
        examples = [editor.examples[site] for site in sites]
        prefix = examples[0].shape[1] - values.shape[1]
        values = moved(pad(values[order], (0, 0, prefix, 0)), subject.device)
        parts = values.split([x[0, 0].numel() for x in examples], -1)
        parts = tuple(part.to(x).unflatten(-1, x.shape[2:]) for part, x in zip(parts, examples, strict=True))
        region = moved(pad(where[order], (prefix, 0)), subject.device)[(..., *[None] * (parts[0].ndim - 2))]
        for rows in batches(model, feed, None):
            changes = {site: overwrite(region[rows], x[rows]) for site, x in zip(sites, parts, strict=True)}
            given.append(editor.run(feed[rows], changes, partial(subject.task.answer, model, inside[rows])))
    return torch.cat(given).cpu()[order.argsort(), -batch.targets.shape[1] :]
