"""What a choice of positions means at a site, in sequences that may be padded."""

from collections.abc import Sequence

import torch
from jaxtyping import Int
from torch import Tensor, nn

from probes.hooks.running import Feed, as_tensor, moved
from probes.hooks.sites import Site

Positions = int | slice | Sequence[int] | Tensor | None


def follows_the_input(model: nn.Module, site: Site, activation: Tensor, feed: Feed) -> bool:
    """Whether a site's positions are the input's, and not those of a decoder's prompt."""
    in_decoder = "decoder" in site.name.split(".") and any(
        hasattr(owner, "encoder") for owner in (model, getattr(model, "base_model", None))
    )
    axis = site.position_axis
    return not in_decoder and activation.ndim > max(axis, 2) and activation.shape[axis] == feed.length


def as_index(positions: Positions, feed: Feed, length: int, aligned: bool) -> Int[Tensor, "batch k"]:
    """Each sequence's chosen positions among `length`, counted from 0, on the device of the inputs.

    Where the positions are `aligned` with the input's, negative ones count from the last real token.
    """
    if positions is None or isinstance(positions, slice):
        chosen = range(length)[positions or slice(None)]
        if not chosen:
            raise ValueError(f"{positions} selects none of the {length} positions")
        positions = chosen
    index = as_tensor(positions, "positions").to(feed.main.device)
    whole_numbers = not index.is_floating_point() and index.dtype != torch.bool
    if index.numel() == 0 or not whole_numbers or index.shape[:-1] not in ((), (len(feed),)):
        raise ValueError(f"positions must be an int, a slice, a list of ints or a [{len(feed)}, k] tensor")
    lowest = int(index.min())
    for bound in (lowest, int(index.max())):
        if not -length <= bound < length:
            raise ValueError(f"position {bound} is outside the {length} positions")
    index = torch.atleast_2d(index).long().expand(len(feed), -1)
    if lowest >= 0:
        return index
    index = index.where(index >= 0, index + (feed.ends if aligned else length))
    if (too_short := (index < 0).any(1)).any():
        raise ValueError(f"sequence {int(too_short.nonzero()[0])} is too short to have a position {lowest}")
    return index


def along(values: Tensor, activation: Tensor, axis: int) -> Tensor:
    """Reshape `[batch, pos]` values to broadcast against an activation whose positions are on `axis`."""
    shape = [1] * activation.ndim
    shape[0], shape[axis] = values.shape
    return values.reshape(shape)


def take(activation: Tensor, index: Int[Tensor, "batch k"], axis: int = 1) -> Tensor:
    """Each sequence's own positions of an activation."""
    return activation.take_along_dim(along(moved(index, activation.device), activation, axis), axis)
