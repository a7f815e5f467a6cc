"""A recurrent encoder's state after each digit, which the causal experiments start from."""

from collections.abc import Iterable, Mapping

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from probes import TensorProduct, compare_role_schemes
from probes.tensor_product.schemes import Roles
from workbench.binding.bottleneck import Bottleneck
from workbench.binding.splits import all_right, binding_subject, fit_and_test, real
from workbench.task import Batch, Task

Schemes = Iterable[Roles] | Mapping[str, Roles]


class EncoderStates:
    """`states` are those of all of `batch`, and `final` the last ones of its held-out part, `test`."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        self.subject = binding_subject(model, task)
        self.batch, self.held_out = fit_and_test(self.subject)
        self.encoder = Bottleneck.of(self.subject, stepwise=True)
        self.mask, self.states = real(self.batch), self.encoder.by_position(self.batch)
        self.test = self.batch[self.held_out]
        self.final = self.states[self.held_out, real(self.test).sum(1) - 1]

    def fits(self, schemes: Schemes) -> tuple[TensorProduct, ...]:
        """Each scheme's fit to all the states."""
        return compare_role_schemes(
            self.states, self.batch.tokens, schemes, mask=self.mask, held_out=self.held_out
        ).fits

    def right_from(
        self, batch: Batch, states: Float[Tensor, "batch d"], position: Tensor | int | None = None
    ) -> Bool[Tensor, " batch"]:
        """Which sequences come out right if these are the states at a position: by default, the last."""
        return all_right(self.encoder.answers(batch, states, position), batch)


def random_rotation(like: Float[Tensor, "*rows d"], seed: int) -> Float[Tensor, "d d"]:
    """A control keeps the sizes of some vectors and the angles between them, and turns them with this."""
    width, generator = like.shape[-1], torch.Generator().manual_seed(seed)
    return nn.init.orthogonal_(torch.empty(width, width), generator=generator).to(like)
