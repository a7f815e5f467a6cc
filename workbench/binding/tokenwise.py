"""Each position's own vector as a single binding, token ⊗ role, for a model of any task."""

from collections.abc import Mapping

import torch
from jaxtyping import Int
from torch import Tensor, nn

import probes
from probes import SchemeComparison, compare_role_schemes
from workbench.errors import InputError
from workbench.task import UNSCORED, Batch, Task

_HELD_OUT_ONE_IN = 4


def decompose_tokens(
    model: nn.Module, task: Task, batch: Batch, site: str, roles: Mapping[str, Int[Tensor, "batch pos"]]
) -> SchemeComparison:
    """Compare ways of giving each token a role, such as `{"region": batch.latents["region"]}`.

    Every fourth sequence is held out. Substitution accuracy is the share of its outputs that are right
    when the vector at every position of `site` is replaced by the fitted one.
    """
    batch = batch.to(next(model.parameters()).device)
    for name, labels in roles.items():
        if labels.shape != batch.tokens.shape:
            shapes = f"{list(labels.shape)}, and the tokens {list(batch.tokens.shape)}"
            raise InputError(f"the roles {name!r} have shape {shapes}")
    vectors = probes.capture(model, batch.tokens, site, mask=batch.mask, store=False)[site]
    if vectors.ndim != 3 or vectors.shape[:2] != batch.tokens.shape:
        raise InputError(f"{site!r} has no vector for each token: its shape is {list(vectors.shape)}")
    real = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
    held_out = torch.arange(len(batch), device=real.device) % _HELD_OUT_ONE_IN == _HELD_OUT_ONE_IN - 1
    test = batch[held_out]

    def substitute(fitted: Tensor, _: Tensor) -> Tensor:
        with probes.edit(model, site, lambda own: own.masked_scatter(real[held_out, :, None], fitted)):
            return (task.answer(model, test) == test.targets)[test.targets != UNSCORED]

    return compare_role_schemes(
        vectors[real],
        batch.tokens[real][:, None],
        {name: labels.to(real.device)[real][:, None] for name, labels in roles.items()},
        held_out=held_out[:, None].expand_as(real)[real],
        substitute=substitute,
    )
