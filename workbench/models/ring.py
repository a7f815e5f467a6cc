"""One decoding step over a full window, in few tensor operations.

For a small model the cost of a token is the number of calls, not the arithmetic. So this evaluates the
weights without modules or hook points, and overwrites the oldest key in place of moving the others.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from workbench.models import positions
from workbench.models.layers import EPSILON
from workbench.models.past import Past
from workbench.models.transformer import HookedTransformer


class Ring:
    """Continues from a `Past` whose window is full. Position p is kept in slot (p - start) mod window."""

    def __init__(self, model: HookedTransformer, past: Past) -> None:
        self.window, self.start, self.position = past.window or 1, past.position, past.position
        with torch.inference_mode():
            self.layers = [_Layer(block, *past.layers[number]) for number, block in enumerate(model.blocks)]
        self.W_E, self.W_U, self.b_U = model.W_E.detach(), model.W_U.detach(), model.b_U.detach()
        self.norm = _norm if model.cfg.norm else _unchanged

    @staticmethod
    def fits(model: HookedTransformer, past: Past) -> bool:
        """Whether the window is full, and positions enter through the distance to a key alone."""
        full = past.window is not None and past.position >= past.window
        return full and model.cfg.positions in ("none", "alibi", "window")

    def step(self, tokens: Int[Tensor, " batch"]) -> Float[Tensor, "batch classes"]:
        slot = (self.position - self.start) % self.window
        self.position += 1
        # The logits are made outside this block, so that the caller gets an ordinary tensor.
        with torch.inference_mode():
            resid = self.W_E.index_select(0, tokens)
            for layer in self.layers:
                resid = layer.step(resid, slot)
        return torch.addmm(self.b_U, self.norm(resid), self.W_U)

    def past(self) -> Past:
        """The same keys and values, for the model's own forward pass to continue from."""
        slot = (self.position - self.start) % self.window
        return Past(
            self.window, self.position, {n: layer.in_order(slot) for n, layer in enumerate(self.layers)}
        )


class _Layer:
    def __init__(self, block: Any, keys: Tensor, values: Tensor) -> None:
        attn, cfg = block.attn, block.attn.cfg
        self.batch, self.window, self.n_heads = len(keys), keys.shape[1] + 1, cfg.n_heads
        self.scale, self.norm = 1 / cfg.attn_scale, _norm if cfg.norm else _unchanged
        self.W_QKV = torch.cat([attn.W_Q, attn.W_K, attn.W_V], -1).detach().transpose(0, 1).flatten(1)
        self.b_QKV = torch.cat([attn.b_Q, attn.b_K, attn.b_V], -1).detach().flatten()
        self.W_O, self.b_O = attn.W_O.detach().flatten(0, 1), attn.b_O.detach()
        self.mlp: tuple[Any, ...] | None = None
        if not block.attn_only:
            mlp = block.mlp
            self.mlp = (mlp.act_fn, *(w.detach() for w in (mlp.W_in, mlp.b_in, mlp.W_out, mlp.b_out)))

        # Slots go last, where the CPU can vectorise over them. Slot 0 is left for the next token.
        self.memory = F.pad(
            torch.cat([keys, values], -1).permute(0, 2, 3, 1).flatten(0, 1), (1, 0)
        ).contiguous()
        self.keys, self.values = self.memory[:, : cfg.d_head], self.memory[:, cfg.d_head :].mT
        self.projected = keys.new_empty(self.batch, len(self.b_QKV))
        by_head = self.projected.view(-1, 3 * cfg.d_head)
        self.query, self.entry = by_head[:, None, : cfg.d_head], by_head[:, cfg.d_head :]

        # Two turns of the ring, so that each slot's view of the position scores is a slice.
        distance = -torch.arange(2 * self.window, device=keys.device)[None] % self.window
        if cfg.positions == "alibi":
            scores = positions.alibi(distance, cfg.n_heads, cfg.alibi_slope, keys.dtype)
        elif cfg.positions == "window":
            scores = attn.b_window.detach()[:, positions.window_role(distance, self.window)]
        else:
            scores = keys.new_zeros(cfg.n_heads, *distance.shape)
        self.position_scores = scores.repeat(self.batch, 1, 1)

    def step(self, resid: Float[Tensor, "batch d_model"], slot: int) -> Float[Tensor, "batch d_model"]:
        torch.addmm(self.b_QKV, self.norm(resid), self.W_QKV, out=self.projected)
        self.memory.select(2, slot).copy_(self.entry)
        by_position = self.position_scores.narrow(2, self.window - slot, self.window)
        pattern = torch.baddbmm(by_position, self.query, self.keys, alpha=self.scale).softmax(-1)
        z = torch.bmm(pattern, self.values).view(self.batch, -1)
        resid = torch.addmm(self.b_O, z, self.W_O).add_(resid)
        if self.mlp is None:
            return resid
        act_fn, W_in, b_in, W_out, b_out = self.mlp
        return torch.addmm(b_out, act_fn(torch.addmm(b_in, self.norm(resid), W_in)), W_out).add_(resid)

    def in_order(self, next_slot: int) -> tuple[Tensor, Tensor]:
        """The keys and values that the next token may see, oldest first."""
        kept = self.memory.roll(-next_slot, 2)[:, :, 1:].unflatten(0, (self.batch, self.n_heads))
        keys, values = kept.permute(0, 3, 1, 2).chunk(2, -1)
        return keys, values


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPSILON)


def _unchanged(x: Tensor) -> Tensor:
    return x
