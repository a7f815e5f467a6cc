"""Drift: how the token counts before a token change what the encoder makes of it.

The first encoder layer gives each pair of token types a score. A token's state therefore depends on the
score-weighted counts of the types before it: mostly on how far the bits have diluted the delimiters.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.counting.task import CLOSE, ONE, OPEN, ZERO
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
        """What the drift depends on. Unless distance matters, a role fixes the mix of the other tokens."""
        bits = ("how much of the encoder's attention goes to `0` and `1`", "how much of that goes to `1`")
        if self.cfg.positions in ("rotary", "alibi"):
            return (*bits, "how much of the rest goes to `[`", "how much to `]`")
        return bits if self.cfg.positions == "none" and self.cfg.window is None else (*bits, "the position")

    def drift(
        self, tokens: Int[Tensor, "batch pos"], scaling: Float[Tensor, "batch type"] | None = None
    ) -> Float[Tensor, "batch pos variable"]:
        shares = self.shares(tokens, scaling)
        bits, rest = (part.sum(-1).clamp(min=1e-300) for part in (shares[..., :OPEN], shares[..., OPEN:]))
        columns = [bits, shares[..., ONE] / bits]
        if len(self.variables) == 4:
            columns += [shares[..., OPEN] / rest, shares[..., CLOSE] / rest]
        elif len(self.variables) == 3:
            columns.append((torch.arange(tokens.shape[1]).double() / self.cfg.n_ctx).expand_as(bits))
        return torch.stack(columns, -1)

    def shares(
        self, tokens: Int[Tensor, "batch pos"], scaling: Float[Tensor, "batch type"] | None = None
    ) -> Float[Tensor, "batch pos type"]:
        """Each type's share of the weighted counts that a token can see, averaged over heads.

        `scaling` multiplies each sequence's counts.
        """
        behind, ahead = self._weights(tokens.shape[1])
        counts = _weighted_counts(tokens, behind)
        if not self.cfg.causal:
            counts = counts + _weighted_counts(tokens.flip(1), ahead, itself=False).flip(1)
        if scaling is not None:
            counts = counts * scaling[:, None, None]
        return (counts / counts.sum(-1, keepdim=True).clamp(min=1e-300)).mean(2)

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
    own = mean.flatten(0, 1).index_select(0, (tokens * len(place) + place).flatten())
    counts = (is_type.cumsum(1) - skip * is_type.long())[:, :, None] * own.unflatten(0, tokens.shape)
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


@dataclass(frozen=True, eq=False)
class Grid:
    """Where each role's tables lie: one table over the first drift variable and each other one.

    Between knots, and beyond them, a table is linear. A size of 1 × 1 is a constant.
    """

    size: tuple[int, int]
    low: Float[Tensor, "role variable"]
    high: Float[Tensor, "role variable"]

    @property
    def is_constant(self) -> bool:
        return self.size == (1, 1)

    @property
    def tables(self) -> int:
        return 1 if self.is_constant else self.low.shape[1] - 1

    @property
    def entries(self) -> int:
        """Of one role."""
        return self.tables * self.size[0] * self.size[1]

    def interpolate(
        self, roles: Int[Tensor, " token"], drift: Float[Tensor, "token variable"]
    ) -> tuple[Int[Tensor, "token corner"], Float[Tensor, "token corner"]]:
        """The entries that each token reads, numbered through all roles, and how much of each."""
        if self.is_constant:
            return roles[:, None], drift.new_ones(len(roles), 1)
        along, across = self.size
        steps = torch.tensor([along - 1] + [across - 1] * self.tables)
        low, per_unit = (x.index_select(0, roles) for x in (self.low, steps / (self.high - self.low)))
        place = (drift - low) * per_unit
        knot = place.floor().clamp(min=0).minimum(steps - 1)
        parts = torch.stack([1 - (place - knot), place - knot], -1)
        first = (torch.arange(self.tables) * along + knot[:, :1].long()) * across + knot[:, 1:].long()
        entries = (roles[:, None] * self.entries + first)[..., None] + torch.tensor(
            [0, 1, across, across + 1]
        )
        return entries.flatten(1), (parts[:, :1, :, None] * parts[:, 1:, None]).flatten(1)
