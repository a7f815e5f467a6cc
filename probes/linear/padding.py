"""Keep a capture's padding out of a probe, also when the probe gets one site's bare tensor."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from probes.linear import data

# Narrower activations, such as a count, are all zero too often for that to mean padding.
_WIDE = 8
_EXAMINED = 64


class Origin(NamedTuple):
    """The mask and tokens at a captured tensor's positions."""

    mask: Tensor | None
    tokens: Tensor | None


ORIGINS = WeakIdKeyDictionary()


def origin_of(activations: Any) -> Origin | None:
    if not isinstance(activations, Tensor):
        return None
    if activations in ORIGINS or activations._base is None:
        return ORIGINS.get(activations)
    whole = ORIGINS.get(activations._base)
    # Of a slice, all that is known is that a capture without padding gives it none.
    return Origin(None, None) if whole and whole.mask is None else None


def first_tokens(
    activations: Float[Tensor, "sequence pos ..."], mask: Bool[Tensor, "sequence pos"]
) -> Int[Tensor, "sequence 1"]:
    """Where each sequence starts. A mask that leaves out more than zeros picks tokens, and moves none."""
    is_padding = not activations[~mask[:, 0], 0].any()
    return mask.byte().argmax(1, keepdim=True) * is_padding


def refuse_unmarked(given: Any, used: Bool[Tensor, "sequence pos"], name: str) -> None:
    """A copy of a capture has lost its mask, but its padding still shows as zeros at some sequences' ends."""
    activations, whole = data.as_activations(given, name).to(used.device), getattr(given, "_base", None)
    # With one position there are no ends to go by, unless it is known to be cut from a capture.
    is_cut = isinstance(whole, Tensor) and whole in ORIGINS
    if activations[0, 0].numel() < _WIDE or (activations.shape[1] == 1 and not is_cut):
        return
    for end in (0, -1):
        rows = torch.arange(len(used), device=used.device) * used.shape[1] + end % used.shape[1]
        blank = torch.cat([~x.any(1) for _, x in data.read_rows(activations, rows)])
        if not (blank & used[:, end]).any() or blank.all():
            continue
        if _is_one_run(activations[blank.nonzero()[:_EXAMINED, 0]].flatten(2).ne(0).any(2)):
            raise ValueError(
                f"{name} are zero at the ends of some sequences, as padding is; "
                "pass mask=, true at every token to use, or capture each last token by positions=-1"
            )


def _is_one_run(marks: Bool[Tensor, "sequence pos"]) -> bool:
    """Whether no sequence has a gap between its marked tokens."""
    return bool((marks[:, 0] + (marks[:, 1:] & ~marks[:, :-1]).sum(1) <= 1).all())
