"""Edit inputs, a step at a time, towards a failure or towards the simplest form of one."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from workbench.failures.editing import Edits, chosen
from workbench.failures.trials import marked_first, real_tokens
from workbench.task import Batch

_PATIENCE = 16


def climb(
    edits: Edits, batch: Batch, margin: Callable[[Batch], Float[Tensor, " batch"]], rounds: int
) -> Batch:
    """Keep each random edit that does not raise an input's margin, until that is negative."""
    margins = margin(batch).clone()
    for _ in range(rounds):
        if not (margins >= 0).any():
            break
        edited, tried = edits.mutated(batch)
        if (tried := tried & (margins >= 0)).any():
            new = torch.full_like(margins, torch.inf).masked_scatter(tried, margin(edited[tried]))
            batch, margins = chosen(tried & (new <= margins), edited, batch), margins.minimum(new)
    return batch


def complexity(batch: Batch) -> Float[Tensor, " batch"]:
    """Orders inputs by length, then by how many different tokens they hold, then by the tokens' numbers."""
    real = real_tokens(batch)
    ordered = batch.tokens.long().where(real, -1).sort(1).values
    kinds = (ordered.diff(dim=1) != 0).sum(1) + (ordered[:, 0] >= 0)
    total = ordered.clamp(min=0).sum(1).double()
    return real.sum(1) * (real.sum(1) + 1) + kinds + total / (1 + total)


def shrink(edits: Edits, batch: Batch, holds: Callable[[Batch, Tensor], Tensor], runs: int) -> Batch:
    """Keep each random simplification after which `holds(inputs, their rows in the batch)` is still true."""
    n, idle = len(batch), 0
    # Few inputs leave room to try many edits of each at once.
    rows = torch.arange(n).repeat(max(2, min(256, runs // _PATIENCE) // n))
    for _ in range(2 * runs // len(rows)):
        edited, tried = _simplified(edits, batch[rows])
        scores = complexity(edited)
        if (tried := tried & (scores < complexity(batch)[rows])).any():
            tried = tried.masked_scatter(tried, holds(edited[tried], rows[tried]))
        best = scores.where(tried, torch.inf).view(-1, n).argmin(0) * n + torch.arange(n)
        batch, idle = chosen(tried[best], edited[best], batch), 0 if tried.any() else idle + 1
        if idle == _PATIENCE:
            break
    return batch


def _simplified(edits: Edits, batch: Batch) -> tuple[Batch, Bool[Tensor, " batch"]]:
    tokens, real, n = batch.tokens, real_tokens(batch), len(batch)
    here = edits.places(batch)
    old, run = tokens.gather(1, here), edits.run_from(here)
    plainest = edits.alphabet.byte().argmax(1).to(tokens)
    lower = (old * edits.chance(n, 1) ** 2).to(tokens)
    other = tokens.gather(1, edits.places(batch))
    twin = (edits.chance(*tokens.shape) + (real & (tokens == old)).scatter(1, here, False)).argmax(1, True)
    moves = [
        plainest.where(run & ~torch.isin(tokens, edits.markers), tokens),
        tokens.scatter(1, here, lower),
        tokens.scatter(1, here, lower).scatter(1, twin, lower),
        lower.where(tokens == old, tokens),
        other.where(tokens == old, tokens),
        tokens - ((tokens >= old) & (tokens > plainest) & ~torch.isin(tokens, edits.markers)).to(tokens),
    ]
    if batch.mask is None or len(edits.lengths) == 1:
        return edits.applied(batch, edits.any_of(moves), batch.mask)
    # A stretch is cut out, with or without its mirror image, and the rest closes up.
    mirrored = (real.cumsum(1) - 1).where(real, -1)
    mirror = (real.sum(1, keepdim=True) - 1 - mirrored).clamp(0, real.shape[1] - 1)
    cut = run | (run.gather(1, mirror) & (edits.chance(n, 1) < 0.3))
    kept = real & ~(cut & ~torch.isin(tokens, edits.markers))
    is_left_padded = not real_tokens(edits.samples)[:, 0].all()
    order = marked_first(~kept if is_left_padded else kept)
    cuts = edits.chance(n, 1) < 0.5
    tokens = tokens.gather(1, order).where(cuts, edits.any_of(moves))
    return edits.applied(batch, tokens, kept.gather(1, order).where(cuts, real))
