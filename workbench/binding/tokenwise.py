"""Each position's own vector as a single binding, token ⊗ role, for a model of any task."""

from collections.abc import Mapping

import torch
from jaxtyping import Int
from torch import Tensor, nn

from probes import SchemeComparison, compare_role_schemes
from workbench.binding.bottleneck import Bottleneck
from workbench.binding.splits import real
from workbench.errors import InputError
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

_HELD_OUT_ONE_IN = 4


def decompose_tokens(
    model: nn.Module, task: Task, batch: Batch, site: str, roles: Mapping[str, Int[Tensor, "batch pos"]]
) -> SchemeComparison:
    """Compare ways of giving each token a role, such as `{"region": batch.latents["region"]}`.

    Every fourth sequence is held out. Substitution accuracy is the share of its outputs that are right
    when the vector at every position of `site` is replaced by the fitted one.
    """
    batch = batch.to("cpu")
    for name, labels in roles.items():
        if labels.shape != batch.tokens.shape:
            shapes = f"{list(labels.shape)}, and the tokens {list(batch.tokens.shape)}"
            raise InputError(f"the roles {name!r} have shape {shapes}")
    stream, mask = Bottleneck.at(Subject.of(model, task), site), real(batch)
    vectors = stream.by_position(batch)
    held_out = torch.arange(len(batch)) % _HELD_OUT_ONE_IN == _HELD_OUT_ONE_IN - 1
    test = batch[held_out]

    def substitute(fitted: Tensor, _: Tensor) -> Tensor:
        given = stream.answers(
            test, vectors[held_out].masked_scatter(real(test)[..., None], fitted).flatten(1)
        )
        return (given == test.targets)[test.targets != UNSCORED]

    return compare_role_schemes(
        vectors[mask],
        batch.tokens[mask][:, None],
        {name: labels.cpu()[mask][:, None] for name, labels in roles.items()},
        held_out=held_out[:, None].expand_as(mask)[mask],
        substitute=substitute,
    )
