"""Role schemes compared on a model of a binding task, by putting the fitted vectors back into it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

import probes
from probes import ROLE_SCHEMES, SchemeComparison, TensorProduct, compare_role_schemes
from probes.tensor_product.schemes import Roles
from workbench.binding.trial import Trial
from workbench.errors import InputError
from workbench.models.gru import GRUEncoderDecoder
from workbench.task import Task

Schemes = Iterable[Roles] | Mapping[str, Roles]


@dataclass(frozen=True)
class Bottleneck:
    """A site that all of a model's answer passes through, as one vector per sequence.

    That is a GRU's encoding, or a residual stream with its positions end to end and its padding zeroed.
    """

    model: nn.Module
    site: str

    @staticmethod
    def of(model: nn.Module, site: str | None = None) -> "Bottleneck":
        if site is not None:
            return Bottleneck(model, site)
        names = [name for name in probes.list_sites(model) if not name.startswith("decoder.")]
        usable = [name for name in names if name.endswith(("hook_encoding", "hook_out", "hook_resid_post"))]
        if not usable:
            raise InputError("the model has no encoding or residual stream to decompose; name a site")
        return Bottleneck(model, "hook_encoding" if "hook_encoding" in usable else usable[-1])

    def read(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch d"]:
        found = probes.capture(self.model, tokens, self.site, mask=mask, store=False)[self.site]
        if found.ndim > 2 and found.shape[:2] != tokens.shape:
            raise InputError(
                f"{self.site!r} has no vector for each position: its shape is {list(found.shape)}"
            )
        return found if found.ndim == 2 else (found.flatten(2) * mask[..., None]).flatten(1)

    @torch.no_grad()
    def logits(
        self,
        vectors: Float[Tensor, "batch d"],
        tokens: Int[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"],
    ) -> Float[Tensor, "batch out classes"]:
        """The model's output with `vectors` in place of its own."""
        if isinstance(self.model, GRUEncoderDecoder) and self.site == "hook_encoding":
            return self.model.decode(vectors, tokens.shape[1])

        def substitute(own: Tensor) -> Tensor:
            if own.numel() != vectors.numel():
                raise InputError(
                    f"{self.site!r} fires once per step; use every_state=True for a GRU's states"
                )
            return vectors.reshape(own.shape)

        with probes.edit(self.model, self.site, substitute):
            return self.model(tokens, mask=mask)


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
    `site` defaults to a GRU's encoding or a transformer's last residual stream. With `every_state`, one
    fit covers all of a GRU encoder's states, and each in turn is replaced before the encoder reads on.
    """
    if every_state and site:
        raise InputError("every_state reads the encoder's states, and takes no site")
    trial, bottleneck = Trial.of(model, task), Bottleneck.of(model, site)

    def substitute(fitted: Tensor, rows: Tensor) -> Tensor:
        test = trial[rows]
        if every_state:
            return test.right_from_each(fitted, test.mask)
        return test.right(bottleneck.logits(fitted, test.tokens, test.mask))

    vectors = trial.states if every_state else bottleneck.read(trial.tokens, trial.mask)
    return compare_role_schemes(
        vectors,
        trial.tokens,
        schemes,
        mask=trial.mask,
        held_out=trial.held_out,
        substitute=substitute,
        d_role=d_role,
    )


def fit_states(trial: Trial, schemes: Schemes) -> tuple[TensorProduct, ...]:
    """Each scheme's fit to all of a GRU encoder's states."""
    return compare_role_schemes(
        trial.states, trial.tokens, schemes, mask=trial.mask, held_out=trial.held_out
    ).fits
