"""Causal attention by plain matrix products, for training on short sequences on several CPU threads.

There the fused kernel gains little from a second thread. Each third of the queries meets only the keys
up to its own end, which saves a third of the work. The gradient is written out, since autograd would
fill and add a whole tensor for every slice.
"""

from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd.function import once_differentiable

ByHead = Float[Tensor, "batch head pos d_head"]
LONGEST = 128


def thirds_are_faster(q: ByHead) -> bool:
    return q.requires_grad and q.is_cpu and 3 <= q.shape[2] <= LONGEST and torch.get_num_threads() > 1


def causal_by_thirds(q: ByHead, k: ByHead, v: ByHead, scale: float) -> ByHead:
    z: Tensor = _Thirds.apply(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), scale)
    return z.unflatten(0, q.shape[:2])


def _spans(length: int) -> list[tuple[int, int]]:
    return list(pairwise(length * third // 3 for third in range(4)))


class _Thirds(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        length = q.shape[1]
        future, patterns = q.new_full((length, length), -torch.inf).triu(1), []
        for start, stop in _spans(length):
            scores = torch.baddbmm(future[start:stop, :stop], q[:, start:stop], k[:, :stop].mT, alpha=scale)
            patterns.append(torch.softmax(scores, -1, out=scores))
        z = torch.cat([pattern @ v[:, : pattern.shape[2]] for pattern in patterns], 1)
        ctx.save_for_backward(q, k, v, z, *patterns)
        ctx.scale = scale
        return z

    @staticmethod
    @once_differentiable
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, d_z: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, z, *patterns = ctx.saved_tensors
        # The pattern's mean of d_z·v, which softmax's gradient subtracts, is d_z·z.
        mean = (d_z * z).sum(-1, keepdim=True)
        d_q, d_k, d_v = [], None, None
        for (start, stop), pattern in zip(_spans(q.shape[1])[::-1], patterns[::-1], strict=True):
            rows = slice(start, stop)
            d_scores = torch.baddbmm(
                mean[:, rows], d_z[:, rows], v[:, :stop].mT, beta=-ctx.scale, alpha=ctx.scale
            ).mul_(pattern)
            d_q.append(d_scores @ k[:, :stop])
            d_k, d_v = _added(d_k, d_scores.mT @ q[:, rows]), _added(d_v, pattern.mT @ d_z[:, rows])
        return torch.cat(d_q[::-1], 1), d_k, d_v, None


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    """The last third comes first, and covers every key."""
    if total is None:
        return part
    total[:, : part.shape[1]] += part
    return total
