"""The formula over role counts that stands in for the encoder and the attention.

A role is a token type in a segment, the stretch between two delimiters. Each role has a weight for each
region and a value. The formula mixes the values in proportion to count × weight, and reads the mix out.
"""

import itertools
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.counting.diagnosis.drift import ScoreTable
from workbench.counting.task import CLOSE, OPEN, TOKEN_NAMES, segments_of
from workbench.errors import InputError
from workbench.models.encoder_decoder import Decoder

TYPES = len(TOKEN_NAMES)
_TOKENS_AT_ONCE = 2**14


def roles_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    return segments_of(tokens) * TYPES + tokens


def powers(x: Float[Tensor, "*rows variable"], degree: int) -> Float[Tensor, "*rows term"]:
    """1, the variables, and their products up to a degree; lower degrees come first."""
    terms = {(): torch.ones_like(x[..., 0])}
    for size in range(1, degree + 1):
        for factors in itertools.combinations_with_replacement(range(x.shape[-1]), size):
            terms[factors] = terms[factors[:-1]] * x[..., factors[-1]]  # type: ignore[index]
    return torch.stack(list(terms.values()), -1)


@dataclass(frozen=True, eq=False)
class Mix:
    """The formula on some sequences: its logits, and each role's count and share of the mix."""

    logits: Float[Tensor, "batch region classes"]
    shares: Float[Tensor, "batch region role"]
    counts: Int[Tensor, "batch role"]


@dataclass(frozen=True, eq=False)
class Formula:
    """Each role's log-weight and value, as polynomials in the drift. At degree 0 they are constants.

    It holds copies of what it needs, and never touches the model again.
    """

    degree: int
    log_weights: Float[Tensor, "role term head region"]
    values: Float[Tensor, "role term head d_model"]
    centre: Float[Tensor, "role variable"]
    spread: Float[Tensor, "role variable"]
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
    def mix(self, tokens: Int[Tensor, "batch pos"]) -> Mix:
        parts = [self._mix(part) for part in tokens.split(max(1, _TOKENS_AT_ONCE // tokens.shape[1]))]
        return Mix(*map(torch.cat, zip(*parts, strict=True)))

    def terms(
        self, roles: Int[Tensor, "*rows"], drift: Float[Tensor, "*rows variable"]
    ) -> Float[Tensor, "*rows term"]:
        return powers((drift - self.centre[roles]) / self.spread[roles], self.degree)

    def _mix(self, tokens: Int[Tensor, "batch pos"]) -> tuple[Tensor, Tensor, Tensor]:
        roles, n_roles = roles_of(tokens), len(self.values)
        drift = self.table.drift(tokens) if self.degree else self.centre[roles]
        terms = self.terms(roles, drift)
        weights = (terms[..., None, None] * self.log_weights[roles]).sum(2).softmax(1)
        # Summing by role first leaves one value to look up for each role, and none for each token.
        by_token = terms[..., None, None] * weights[:, :, None]
        slots = (roles + n_roles * torch.arange(len(tokens))[:, None]).flatten()
        by_role = by_token.new_zeros(len(tokens) * n_roles, *by_token.shape[2:])
        by_role = by_role.index_add_(0, slots, by_token.flatten(0, 1)).unflatten(0, (-1, n_roles))
        mixed = torch.einsum("brthq,rthd->bqd", by_role, self.values)
        counts = slots.bincount(minlength=len(tokens) * n_roles).view(-1, n_roles)
        return self._read_out(mixed), by_role[:, :, 0].mean(2).mT, counts

    def _read_out(
        self, mixed: Float[Tensor, "batch region d_model"]
    ) -> Float[Tensor, "batch region classes"]:
        decoder, block = self.readout, self.readout.blocks[0]
        resid = block(decoder.W_E.expand_as(mixed), attn_out=mixed + block.attn.b_O)
        return decoder.unembed(decoder.ln_final(resid))

    def _checked(self, given: Tensor) -> Int[Tensor, "batch pos"]:
        cfg, regions = self.table.cfg, len(self.values) // TYPES // 2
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
