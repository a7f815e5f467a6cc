"""Drift: how the token counts before a token change what the encoder makes of it.

The first encoder layer gives each pair of token types a score. A token's state therefore depends on the
score-weighted counts of the types before it, and these few numbers are all that the formula needs.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.counting.task import ONE, ZERO
from workbench.models import positions
from workbench.models.attention import project
from workbench.models.config import EncoderDecoderConfig
from workbench.models.encoder_decoder import EncoderDecoder


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The first encoder layer's score for each pair of token types, read from its weights."""

    queries: Float[Tensor, "type head d_head"]
    keys: Float[Tensor, "type head d_head"]
    cfg: EncoderDecoderConfig

    @staticmethod
    @torch.no_grad()
    def of(model: EncoderDecoder) -> "ScoreTable":
        encoder, block = model.encoder, model.encoder.blocks[0]
        types = encoder.W_E
        if model.cfg.positions == "learned":
            types = types + encoder.pos_embed.W_pos.mean(0)
        types, attn = block.ln1(types), block.attn
        queries, keys = project(types, attn.W_Q, attn.b_Q), project(types, attn.W_K, attn.b_K)
        return ScoreTable(queries.cpu().double(), keys.cpu().double(), model.cfg)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the drift variables. Unless distance matters, a role fixes the brackets' part."""
        bits = ("share of 0", "share of 1")
        if self.cfg.positions in ("rotary", "alibi"):
            return (*bits, "share of [", "share of ]")
        return bits if self.cfg.positions == "none" and self.cfg.window is None else (*bits, "position")

    def drift(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos variable"]:
        """Each type's share of the weighted counts that a token can see, averaged over heads."""
        length = tokens.shape[1]
        behind, ahead = self._weights(length)
        counts = _weighted_counts(tokens, behind)
        if not self.cfg.causal:
            counts = counts + _weighted_counts(tokens.flip(1), ahead, itself=False).flip(1)
        shares = (counts / counts.sum(-1, keepdim=True).clamp(min=1e-300)).mean(2)
        columns = {f"share of {name}": shares[..., token] for token, name in enumerate("01[]")}
        columns["position"] = (torch.arange(length).double() / self.cfg.n_ctx).expand_as(tokens)
        return torch.stack([columns[name] for name in self.variables], -1)

    def _weights(self, length: int) -> Float[Tensor, "2 query distance head key"]:
        """exp(score) for a key so many places behind, and ahead."""
        cfg, distance = self.cfg, torch.arange(length)
        queries, keys = (x[:, None].expand(-1, length, -1, -1) for x in (self.queries, self.keys))
        pairs = [(queries, keys)] * 2
        if cfg.positions == "rotary":
            pairs = [(positions.rotate(queries, 0), keys), (queries, positions.rotate(keys, 0))]
        scores = torch.stack([torch.einsum("qthd,kthd->qthk", *pair) for pair in pairs]) / cfg.attn_scale
        if cfg.positions == "alibi":
            scores += positions.alibi(distance[None], cfg.n_heads, cfg.alibi_slope, scores.dtype).permute(
                2, 0, 1
            )
        scores[:, :, cfg.window or length :] = -torch.inf
        return (scores - scores.amax((0, 2, 4), keepdim=True)).exp()


def _weighted_counts(
    tokens: Int[Tensor, "batch pos"], weights: Float[Tensor, "query distance head key"], itself: bool = True
) -> Float[Tensor, "batch pos head key"]:
    """Bits enter by their number alone, at their mean weight; the few other tokens, by their distance."""
    place, skip = torch.arange(tokens.shape[1]), int(not itself)
    mean = weights.cumsum(1) / (place + 1)[:, None, None]
    is_type = tokens[..., None] == torch.arange(len(weights))
    counts = (is_type.cumsum(1) - skip * is_type.long())[:, :, None] * mean[tokens, place]
    if torch.allclose(weights, weights[:, :1], atol=0):
        return counts
    for token in set(range(len(weights))) - {ZERO, ONE}:
        counts[..., token] = 0
        present, where = is_type[..., token].long().topk(int(is_type[..., token].sum(1).max()))
        for exists, source in zip(present.T, where.T, strict=True):
            distance = place - source[:, None]
            seen = (distance >= skip) & exists.bool()[:, None]
            counts[..., token] += weights[..., token][tokens, distance.clamp(min=0)] * seen[..., None]
    return counts
