"""Fit the formula to the keys and values that the decoder sees on in-distribution sequences."""

import math
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from workbench.counting.diagnosis.drift import ScoreTable
from workbench.counting.diagnosis.formula import TYPES, Formula, roles_of
from workbench.counting.reading import memory_site, record
from workbench.counting.task import Counting
from workbench.models.attention import project
from workbench.models.encoder_decoder import Decoder, EncoderDecoder

MAX_DEGREE = 3
_RIDGE = 1e-6
# A variable that hardly moves in training must not be blown up into one that seems to matter.
_LEAST_SPREAD = 1e-4
# A role that training never shows gets no weight.
_UNSEEN = -1e4


@torch.no_grad()
def fit_formulas(model: EncoderDecoder, task: Counting, tokens: Int[Tensor, "batch pos"]) -> list[Formula]:
    """A formula of each degree, from 0 up.

    Keys and values are linear in the encoder's output, so it is that output which is fitted, role by role.
    """
    weights = {name: weight.cpu().clone() for name, weight in model.state_dict().items()}
    decoder = model.cfg.replace(device="cpu", dtype="float64").build(weights=weights).decoder.eval()
    table, n_roles = ScoreTable.of(model), TYPES * (2 * task.regions + 1)
    roles, memory = roles_of(tokens).flatten(), record(model, tokens, memory_site(model)).flatten(0, 1)
    drift = torch.cat([table.drift(part) for part in tokens.split(64)]).flatten(0, 1)
    members = {role: (roles == role).nonzero()[:, 0] for role in roles.unique().tolist()}

    centre, spread = torch.zeros(2, n_roles, drift.shape[1], dtype=torch.float64)
    for role, rows in members.items():
        centre[role], spread[role] = drift[rows].mean(0), drift[rows].std(0, correction=0)
    blank = Formula(
        MAX_DEGREE,
        torch.zeros(0, 0, 0, 0),
        torch.zeros(0, 0, 0, 0),
        centre,
        spread.clamp(min=_LEAST_SPREAD),
        table,
        decoder,
    )

    sizes = [math.comb(drift.shape[1] + degree, degree) for degree in range(MAX_DEGREE + 1)]
    states = [torch.zeros(n_roles, size, memory.shape[1], dtype=torch.float64) for size in sizes]
    for role, rows in members.items():
        terms = blank.terms(roles[rows], drift[rows])
        gram, moments = terms.T @ terms / len(rows), terms.T @ memory[rows].double() / len(rows)
        gram += _RIDGE * torch.diag(torch.arange(len(gram)) > 0)
        for size, state in zip(sizes, states, strict=True):
            state[role] = torch.linalg.solve(gram[:size, :size], moments[:size])

    unseen = ~torch.isin(torch.arange(n_roles), roles.unique())
    formulas = []
    for degree, state in enumerate(states):
        log_weights, values = _keys_and_values(decoder, state)
        log_weights[unseen, 0] = _UNSEEN
        formulas.append(replace(blank, degree=degree, log_weights=log_weights, values=values))
    return formulas


def _keys_and_values(
    decoder: Decoder, state: Float[Tensor, "role term d_model"]
) -> tuple[Float[Tensor, "role term head region"], Float[Tensor, "role term head d_model"]]:
    block = decoder.blocks[0]
    attn = block.attn
    queries = project(block.ln1(decoder.W_E), attn.W_Q, attn.b_Q) / decoder.cfg.attn_scale
    # The keys' bias adds the same to every score, and drops out. The values' bias joins the constant term.
    log_weights = torch.einsum("rtm,hmd,qhd->rthq", state, attn.W_K, queries)
    values = torch.einsum("rtm,hmd->rthd", state, attn.W_V)
    values[:, 0] += attn.b_V
    return log_weights, torch.einsum("rthd,hdm->rthm", values, attn.W_O)


def simplest_faithful(
    formulas: list[Formula], tokens: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch region classes"]
) -> Formula:
    """The lowest degree whose output distributions are nearly as close to the model's as any."""
    real = logits.double().softmax(-1)
    errors = [
        float((formula.mix(tokens).logits[:, : real.shape[1]].softmax(-1) - real).abs().sum(-1).mean())
        for formula in formulas
    ]
    return next(f for f, error in zip(formulas, errors, strict=True) if error <= 1.25 * min(errors) + 1e-4)
