"""Attention, by routes that compute the same thing: explicit, fused and by thirds."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from workbench.models import positions
from workbench.models.base import Site, parameter, under_vmap
from workbench.models.causal_thirds import causal_by_thirds, thirds_are_faster
from workbench.models.past import Past
from workbench.models.stack_config import StackConfig

Stream = Float[Tensor, "batch pos d_model"]
Heads = Float[Tensor, "batch pos head d_head"]
KeyMask = Bool[Tensor, "#batch key"] | None


class Attention(nn.Module):
    """The classic weights and hook points."""

    def __init__(self, cfg: StackConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.W_Q, self.W_K, self.W_V = (parameter(cfg.n_heads, cfg.d_model, cfg.d_head) for _ in range(3))
        self.b_Q, self.b_K, self.b_V = (parameter(cfg.n_heads, cfg.d_head) for _ in range(3))
        self.W_O, self.b_O = parameter(cfg.n_heads, cfg.d_head, cfg.d_model), parameter(cfg.d_model)
        self.hook_q, self.hook_k, self.hook_v = Site(), Site(), Site()
        self.hook_attn_scores, self.hook_pattern = Site(), Site()
        self.hook_z, self.hook_result = Site(), Site()

    def _pattern(
        self, scores: Float[Tensor, "batch head query key"]
    ) -> Float[Tensor, "batch head query key"]:
        if not self.hook_attn_scores.hooked:
            return self.hook_pattern(scores.softmax(-1))
        scores = self.hook_attn_scores(scores)
        # A hook may hide every key from a query, which then attends to nothing, as it does upstream.
        blind = scores.isneginf().all(-1, keepdim=True)
        return self.hook_pattern(scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0))

    def output(self, z: Heads) -> Stream:
        z = self.hook_z(z)
        if self.hook_result.hooked:
            return self.hook_result(torch.einsum("bphd,hdm->bphm", z, self.W_O)).sum(2) + self.b_O
        return F.linear(z.flatten(2), self.W_O.flatten(0, 1).T, self.b_O)


def project(
    x: Float[Tensor, "*rows d_model"],
    W: Float[Tensor, "head d_model d_head"],
    b: Float[Tensor, "head d_head"],
) -> Float[Tensor, "*rows head d_head"]:
    """All heads' queries, keys or values in one matrix product."""
    return F.linear(x, W.transpose(1, 2).flatten(0, 1), b.flatten()).unflatten(-1, b.shape)


class SelfAttention(Attention):
    def __init__(self, cfg: StackConfig, layer: int) -> None:
        super().__init__(cfg)
        self.layer = layer
        if cfg.positions == "rotary":
            self.hook_rot_q, self.hook_rot_k = Site(), Site()
        if cfg.positions == "window":
            self.b_window = parameter(cfg.n_heads, 3)

    def forward(self, x: Stream, mask: KeyMask = None, past: Past | None = None) -> Stream:
        q, k, v = self.queries_keys_values(x)
        q, k, v = self.hook_q(q), self.hook_k(k), self.hook_v(v)
        if self.cfg.positions == "rotary":
            start = 0 if past is None else past.position
            q = self.hook_rot_q(positions.rotate(q, start, mask))
            k = self.hook_rot_k(positions.rotate(k, start, mask))
        if past is not None:
            k, v = past.extend(self.layer, k, v)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

        scale = 1 / self.cfg.attn_scale
        if self.hook_attn_scores.hooked or self.hook_pattern.hooked or under_vmap():
            z = self._pattern((q * scale) @ k.mT + self._bias(q, k, mask)) @ v
        elif (
            mask is None and self.cfg.window is None and self.cfg.positions != "alibi" and q.shape == k.shape
        ):
            if self.cfg.causal and thirds_are_faster(q):
                z = causal_by_thirds(q, k, v, scale)
            else:
                z = F.scaled_dot_product_attention(q, k, v, is_causal=self.cfg.causal, scale=scale)
        else:
            z = F.scaled_dot_product_attention(q, k, v, attn_mask=self._bias(q, k, mask), scale=scale)
        return self.output(z.transpose(1, 2))

    def queries_keys_values(self, x: Float[Tensor, "*rows d_model"]) -> tuple[Tensor, ...]:
        """All three in one matrix product, before their hooks."""
        W, b = torch.cat([self.W_Q, self.W_K, self.W_V]), torch.cat([self.b_Q, self.b_K, self.b_V])
        return project(x, W, b).chunk(3, -2)

    def _bias(self, q: Tensor, k: Tensor, mask: KeyMask) -> Float[Tensor, "_batch _head query key"]:
        """What position adds to the scores: -inf on keys that a query may not see."""
        cfg, keys = self.cfg, torch.arange(k.shape[2], device=q.device)
        distance: Int[Tensor, "_batch query key"] = (keys[-q.shape[2] :, None] - keys)[None]
        visible = distance >= 0 if cfg.causal else torch.ones_like(distance, dtype=torch.bool)
        if mask is not None:
            # Padding sees itself, so that no row of the softmax is empty.
            visible = visible & (mask[:, None] | (distance == 0))
            if cfg.window is not None or cfg.positions == "alibi":
                places = positions.places(mask)
                distance = places[:, :, None] - places[:, None]
        if cfg.window is not None:
            visible = visible & (distance.abs() < cfg.window)
        if cfg.positions == "alibi":
            bias = positions.alibi(distance, cfg.n_heads, cfg.alibi_slope, q.dtype)
        elif cfg.positions == "window" and cfg.window is not None:
            bias = self.b_window[:, positions.window_role(distance, cfg.window)].transpose(0, 1).to(q.dtype)
        else:
            bias = torch.zeros(1, 1, 1, 1, dtype=q.dtype, device=q.device)
        return torch.where(visible[:, None], bias, -torch.inf)


class CrossAttention(Attention):
    def forward(self, x: Stream, mask: KeyMask, memory: Float[Tensor, "batch key d_model"]) -> Stream:
        q = self.hook_q(project(x, self.W_Q, self.b_Q)) / self.cfg.attn_scale
        # Queries are few and keys are many, so W_K and W_V act on the queries' side unless a hook looks.
        if self.hook_k.hooked:
            scores = torch.einsum("bqhd,bkhd->bhqk", q, self.hook_k(project(memory, self.W_K, self.b_K)))
        else:
            scores = torch.einsum("bhqm,bkm->bhqk", torch.einsum("bqhd,hmd->bhqm", q, self.W_K), memory)
            scores = scores + torch.einsum("bqhd,hd->bhq", q, self.b_K)[..., None]
        pattern = self._pattern(
            scores if mask is None else scores.masked_fill(~mask[:, None, None], -torch.inf)
        )
        if self.hook_v.hooked:
            z = torch.einsum("bhqk,bkhd->bqhd", pattern, self.hook_v(project(memory, self.W_V, self.b_V)))
        else:
            z = torch.einsum("bhqm,hmd->bqhd", torch.einsum("bhqk,bkm->bhqm", pattern, memory), self.W_V)
            # An edited pattern need not sum to one.
            z = z + pattern.sum(-1).mT[..., None] * self.b_V
        return self.output(z)
