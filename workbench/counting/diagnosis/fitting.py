"""Fit the formula to what the decoder sees on in-distribution sequences.

To learn how a role drifts, the encoder's attention on the zeros and the ones is turned up and down, which
is what other counts would do to it. No sequence from outside the distribution is used.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

import probes
from probes.hooks.feed import moved_together
from probes.hooks.running import evaluating
from workbench.counting.diagnosis.drift import Grid, ScoreTable
from workbench.counting.diagnosis.formula import TYPES, Formula, roles_of
from workbench.counting.encoder_output import decode, encode
from workbench.counting.task import ONE, ZERO, Counting
from workbench.models.attention import project
from workbench.models.encoder_decoder import Decoder, EncoderDecoder
from workbench.subject import Subject
from workbench.task import Batch

ENCODER_SCORES = "encoder.blocks.0.attn.hook_attn_scores"
SIZES = ((3, 3), (6, 4), (12, 7), (20, 11))
# In logs: both kinds of bit are scaled by up to 1.8 either way, and their ratio by up to 3.
_DILUTION, _IMBALANCE = 0.6, 0.55
# Where position also sets the dilution, wide scaling leads to states that no sequence has.
_REACH = {"rotary": 0.5, "learned": 0.0, "sinusoidal": 0.0}
_SMOOTHING, _RIDGE = 1e-5, 1e-9
# A variable that hardly moves must not be stretched into one that seems to matter.
_LEAST_RANGE = 1e-3
# A role that training never shows gets no weight.
_UNSEEN = -1e4
_TOLERANCE = 0.005
_SCORES_AT_ONCE = 2**21


@dataclass(frozen=True, eq=False)
class _Observed:
    """The encoder's output on some sequences, with its attention on each token type scaled."""

    tokens: Int[Tensor, "batch pos"]
    scaling: Float[Tensor, "batch type"]
    memory: Float[Tensor, "batch pos d_model"]


@torch.no_grad()
def fit_formulas(subject: Subject[Counting], batch: Batch) -> tuple[Formula, Formula]:
    """The smallest formula that follows the model about as well as any, and the one without drift."""
    model, task, tokens = cast(EncoderDecoder, subject.model), subject.task, batch.tokens
    weights = moved_together(copy.deepcopy(model.state_dict()), torch.device("cpu"))
    decoder = model.cfg.replace(device="cpu", dtype="float64").build(weights=weights).decoder.eval()
    table, generator = ScoreTable.of(model), torch.Generator().manual_seed(subject.seed)
    few, many = tokens[: len(tokens) // 8], tokens[len(tokens) // 8 :]
    plain = _Observed(many, torch.ones(len(many), len(task.vocab)), encode(subject, batch[len(few) :]))
    choosing = _observe(model, few, generator)
    real = decode(subject, choosing.memory).double().softmax(-1)

    def error(formula: Formula) -> float:
        """The mean total variation between the formula's output and the model's."""
        difference = formula.mix(few, choosing.scaling).logits[:, : task.regions].softmax(-1) - real
        return float(difference.abs().sum(-1).mean() / 2)

    constant = next(_fit([(1, 1)], plain, table, decoder, task))
    errors = {constant: error(constant)}
    if errors[constant] > _TOLERANCE:
        for formula in _fit(SIZES, _observe(model, many, generator), table, decoder, task):
            errors[formula] = error(formula)
            if errors[formula] <= _TOLERANCE:
                break
    return next(one for one in errors if errors[one] <= min(errors.values()) + _TOLERANCE), constant


def _observe(
    model: EncoderDecoder, tokens: Int[Tensor, "batch pos"], generator: torch.Generator
) -> _Observed:
    dilution, imbalance, coin = torch.rand(3, len(tokens), generator=generator) * 2 - 1
    dilution, imbalance = _DILUTION * dilution, _IMBALANCE * imbalance * (coin > 0)
    shifts = torch.zeros(len(tokens), model.cfg.d_vocab)
    shifts[:, ZERO], shifts[:, ONE] = dilution + imbalance, dilution - imbalance
    shifts *= _REACH.get(model.cfg.positions, 1)

    def scaled(tokens: Tensor, shift: Tensor) -> Tensor:
        with (
            evaluating(model),
            probes.edit(model, ENCODER_SCORES, lambda scores: scores.add_(shift[:, None, None].to(scores))),
        ):
            return model.encoder(tokens).cpu()

    rows = max(1, _SCORES_AT_ONCE // tokens.shape[1] ** 2)
    parts = map(scaled, tokens.split(rows), shifts.gather(1, tokens).split(rows))
    return _Observed(tokens, shifts.exp(), torch.cat(list(parts)))


def _fit(
    sizes: Sequence[tuple[int, int]], seen: _Observed, table: ScoreTable, decoder: Decoder, task: Counting
) -> Iterator[Formula]:
    """Keys and values are linear in the encoder's output, so it is that which is fitted, role by role."""
    n_roles, roles = TYPES * (2 * task.regions + 1), roles_of(seen.tokens).flatten()
    drift = torch.zeros(len(roles), len(table.variables), dtype=torch.float64)
    if max(sizes) > (1, 1):
        drift = torch.cat(list(map(table.drift, seen.tokens.split(64), seen.scaling.split(64)))).flatten(0, 1)
    members = {role: (roles == role).nonzero()[:, 0] for role in roles.unique().tolist()}
    low, high = torch.zeros(2, n_roles, drift.shape[1], dtype=torch.float64)
    centred = {}
    for role, rows in members.items():
        low[role], high[role] = torch.from_numpy(np.quantile(drift[rows].numpy(), [0.002, 0.998], axis=0))
        memory = seen.memory.flatten(0, 1).index_select(0, rows).double()
        centred[role] = (mean := memory.mean(0)), memory.sub_(mean)

    for size in sizes:
        grid = Grid(size, low, high.maximum(low + _LEAST_RANGE))
        state = torch.zeros(n_roles, grid.entries, seen.memory.shape[-1], dtype=torch.float64)
        penalty = _penalty(grid)
        for role, rows in members.items():
            entries, parts = grid.interpolate(torch.full_like(rows, role), drift.index_select(0, rows))
            mean, deviations = centred[role]
            state[role] = mean / grid.tables + _least_squares(
                entries - role * grid.entries, parts, deviations, penalty
            )
        log_weights, values = _keys_and_values(decoder, state, grid.tables)
        log_weights[[role for role in range(n_roles) if role not in members]] = _UNSEEN
        yield Formula(log_weights.flatten(0, 1), values.flatten(0, 1), grid, table, decoder)


def _penalty(grid: Grid) -> Float[Tensor, "entry entry"]:
    """Bends cost a little, so a table runs on straight where there are no data."""
    along, across = (torch.eye(size, dtype=torch.float64) for size in grid.size)
    bends = torch.cat([torch.kron(along.diff(2, 0), across), torch.kron(along, across.diff(2, 0))])
    one = _SMOOTHING * bends.T @ bends + _RIDGE * torch.eye(bends.shape[1])
    return torch.block_diag(*[one] * grid.tables)


def _least_squares(
    entries: Int[Tensor, "token corner"],
    parts: Float[Tensor, "token corner"],
    targets: Float[Tensor, "token d_model"],
    penalty: Float[Tensor, "entry entry"],
) -> Float[Tensor, "entry d_model"]:
    size, moments = len(penalty), targets.new_zeros(len(penalty), targets.shape[1])
    pairs, products = entries[:, :, None] * size + entries[:, None], parts[:, :, None] * parts[:, None]
    gram = pairs.flatten().bincount(products.flatten(), size**2).view(size, size)
    for entry, part in zip(entries.T, parts.T, strict=True):
        moments.index_add_(0, entry, part[:, None] * targets)
    return torch.linalg.solve(gram / len(entries) + penalty, moments / len(entries))


def _keys_and_values(
    decoder: Decoder, state: Float[Tensor, "role entry d_model"], tables: int
) -> tuple[Float[Tensor, "role entry head region"], Float[Tensor, "role entry head d_model"]]:
    block = decoder.blocks[0]
    attn = block.attn
    queries = project(block.ln1(decoder.W_E), attn.W_Q, attn.b_Q) / decoder.cfg.attn_scale
    # The keys' bias adds the same to every score, and drops out. The tables share the values' bias.
    log_weights = torch.einsum("rem,hmd,qhd->rehq", state, attn.W_K, queries)
    values = project(state, attn.W_V, attn.b_V / tables)
    return log_weights, torch.einsum("rehd,hdm->rehm", values, attn.W_O)
