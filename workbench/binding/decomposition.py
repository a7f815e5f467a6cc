"""Role schemes compared on a model of a binding task, by putting the fitted vectors back into it."""

from collections.abc import Sequence

from torch import Tensor, nn

from probes import ROLE_SCHEMES, SchemeComparison, compare_role_schemes
from workbench.binding.bottleneck import Bottleneck
from workbench.binding.splits import all_right, binding_subject, fit_and_test, real
from workbench.binding.states import Schemes
from workbench.errors import InputError
from workbench.task import Task


def decompose(
    model: nn.Module,
    task: Task,
    schemes: Schemes = ROLE_SCHEMES,
    *,
    site: str | None = None,
    every_state: bool = False,
    d_role: int | Sequence[int] = 20,
) -> SchemeComparison:
    """Fit each scheme on 10,000 training sequences, and score it on 2,000 test ones.

    Substitution accuracy is the share of sequences that come out entirely right from the fitted vector.
    `site` defaults to a recurrent encoder's last state, or else the last residual stream. With
    `every_state`, one fit covers all the states, and each in turn is replaced before the encoder reads on.
    """
    if every_state and site:
        raise InputError("every_state reads the encoder's states, and takes no site")
    subject = binding_subject(model, task)
    bottleneck = Bottleneck.at(subject, site) if site else Bottleneck.of(subject, every_state)
    return compare_at(bottleneck, schemes, every_state, d_role)


def compare_at(
    bottleneck: Bottleneck, schemes: Schemes, every_state: bool = False, d_role: int | Sequence[int] = 20
) -> SchemeComparison:
    batch, held_out = fit_and_test(bottleneck.subject)

    def substitute(fitted: Tensor, rows: Tensor) -> Tensor:
        test, position = batch[rows], None
        if every_state:
            row, position = real(test).nonzero().T
            test, fitted = test[row], fitted[row, position]
        return all_right(bottleneck.answers(test, fitted, position), test)

    return compare_role_schemes(
        bottleneck.by_position(batch) if every_state else bottleneck.read(batch),
        batch.tokens,
        schemes,
        mask=batch.mask,
        held_out=held_out,
        substitute=substitute,
        d_role=d_role,
        seed=bottleneck.subject.seed,
    )
