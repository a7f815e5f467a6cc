"""The formula over role counts that stands in for the encoder and the attention.

A role is a token type in a segment, the stretch between two delimiters. Each role has a weight for each
region and a value. The formula mixes the values in proportion to count × weight, and reads the mix out.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag

from probes import attention_by_role
from workbench.counting.diagnosis.drift import Grid, ScoreTable
from workbench.counting.task import CLOSE, OPEN, TOKEN_NAMES, segments_of
from workbench.errors import InputError
from workbench.models.encoder_decoder import Decoder

TYPES = len(TOKEN_NAMES)
_TOKENS_AT_ONCE = 2**14


def roles_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    return segments_of(tokens) * TYPES + tokens


@dataclass(frozen=True, eq=False)
class Mix:
    """The formula on some sequences: its logits, and each role's count and share of the mix."""

    logits: Float[Tensor, "batch region classes"]
    shares: Float[Tensor, "batch region role"]
    counts: Int[Tensor, "batch role"]


@dataclass(frozen=True, eq=False)
class Formula:
    """Each role's log-weight and value: constants, or small tables over the drift.

    It holds copies of what it needs, and never touches the model again.
    """

    log_weights: Float[Tensor, "entry head region"]
    values: Float[Tensor, "entry head d_model"]
    grid: Grid
    table: ScoreTable
    readout: Decoder
    """Only the part after the attention is used."""

    def predict(
        self, tokens: Int[Tensor, "*batch pos"], mask: Bool[Tensor, "*batch pos"] | None = None
    ) -> Int[Tensor, "batch region"]:
        """The classes that the model should output. `mask` is False on the padding at the right."""
        given = torch.as_tensor(tokens)
        rows = self._checked(given)
        real = torch.ones_like(rows) if mask is None else torch.atleast_2d(torch.as_tensor(mask)).cpu()
        lengths = real.sum(-1)
        if real.shape != rows.shape or not torch.equal(
            real.bool(), torch.arange(rows.shape[1]) < lengths.clamp(min=1)[:, None]
        ):
            raise InputError(
                "the mask must have the tokens' shape, and be False only on padding at the right"
            )
        answers = rows.new_empty(len(rows), self.log_weights.shape[-1])
        for length in lengths.unique().tolist():
            answers[lengths == length] = self.mix(rows[lengths == length, :length]).logits.argmax(-1)
        return answers.to(given.device)

    @torch.no_grad()
    def mix(
        self, tokens: Int[Tensor, "batch pos"], scaling: Float[Tensor, "batch type"] | None = None
    ) -> Mix:
        """`scaling` multiplies the counts behind the drift."""
        rows = torch.arange(len(tokens)).split(max(1, _TOKENS_AT_ONCE // tokens.shape[1]))
        parts = [self._mix(tokens[some], None if scaling is None else scaling[some]) for some in rows]
        return Mix(*map(torch.cat, zip(*parts, strict=True)))

    def _mix(self, tokens: Int[Tensor, "batch pos"], scaling: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        roles, n_roles = roles_of(tokens), len(self.grid.low)
        counts = roles.new_zeros(len(roles), n_roles).scatter_add_(1, roles, torch.ones_like(roles))
        if self.grid.is_constant:
            shares = (counts.double().log()[..., None, None] + self.log_weights).softmax(1)
            mixed = torch.einsum("brhq,rhd->bqd", shares, self.values)
            return self._read_out(mixed), shares.mean(2).mT, counts
        entries, parts = self.grid.interpolate(
            roles.flatten(), self.table.drift(tokens, scaling).flatten(0, 1)
        )
        log_weights, values = (
            embedding_bag(entries, x.flatten(1), per_sample_weights=parts, mode="sum").view(
                *roles.shape, *x.shape[1:]
            )
            for x in (self.log_weights, self.values)
        )
        weights = log_weights.softmax(1)
        shares = attention_by_role(weights.permute(0, 2, 3, 1), roles, n_roles).mean(1)
        return self._read_out(torch.einsum("bthq,bthd->bqd", weights, values)), shares, counts

    def _read_out(
        self, mixed: Float[Tensor, "batch region d_model"]
    ) -> Float[Tensor, "batch region classes"]:
        decoder, block = self.readout, self.readout.blocks[0]
        resid = block(decoder.W_E.expand_as(mixed), attn_out=mixed + block.attn.b_O)
        return decoder.unembed(decoder.ln_final(resid))

    def _checked(self, given: Tensor) -> Int[Tensor, "batch pos"]:
        cfg, regions = self.table.cfg, len(self.grid.low) // TYPES // 2
        if given.is_floating_point() or given.ndim not in (1, 2) or not given.numel():
            raise InputError(
                f"tokens must be integers of shape [batch, pos], not {given.dtype} {list(given.shape)}"
            )
        tokens = torch.atleast_2d(given).cpu().long()
        if tokens.min() < 0 or tokens.max() >= cfg.d_vocab:
            raise InputError(f"a token is outside the model's vocabulary, 0 to {cfg.d_vocab - 1}")
        if cfg.positions == "learned" and tokens.shape[1] > cfg.n_ctx:
            raise InputError(
                f"the input has {tokens.shape[1]} positions, and the model learned only {cfg.n_ctx}"
            )
        depth = ((tokens == OPEN).long() - (tokens == CLOSE).long()).cumsum(1)
        if depth.min() < 0 or depth.max() > 1 or depth[:, -1].any():
            raise InputError("the formula covers sequences whose brackets are balanced and not nested")
        if (tokens == OPEN).sum(1).max() > regions:
            raise InputError(f"the formula was fitted on {regions} regions, and covers no more")
        is_bos = tokens == TOKEN_NAMES.index("BoS")
        if cfg.d_vocab == TYPES and (is_bos[:, 1:].any() or not is_bos[:, 0].all()):
            raise InputError(
                "each sequence must start with BoS, and hold no other; `task.encode` sees to that"
            )
        return tokens
