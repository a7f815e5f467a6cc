"""The positions that a user picks, and what a capture keeps of each site by them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from probes.hooks.positions import Positions, as_index, take
from probes.hooks.running import Feed, as_tensor
from probes.linear.padding import Origin


def require_unambiguous(positions: Positions, feed: Feed, name: str = "positions") -> None:
    """Refuse what may be one index for each sequence, since a flat list means the same ones for all."""
    if positions is None or isinstance(positions, slice) or len(feed) == 1:
        return
    index = as_tensor(positions, name)
    as_marks = index.shape == (len(feed), feed.length) and feed.length > 2 and index.dtype != torch.bool
    if as_marks and index.equal(index.clamp(0, 1)):
        raise ValueError(f"{name} holds a 0 or 1 for each token, but integers are indices; mark by booleans")
    if index.shape != (len(feed),) or index.dtype == torch.bool:
        return
    if not isinstance(positions, Sequence) or len(index.unique()) < len(index):
        raise ValueError(
            f"{name} is ambiguous, with {len(feed)} indices for as many sequences: pass "
            f"{name}[:, None] for one in each, or a list without repeats for the same ones in all"
        )


class Selection:
    """The positions to keep. `feeds` holds each site's own tokens and mask, once the site has fired."""

    def __init__(self, positions: Positions, feed: Feed) -> None:
        require_unambiguous(positions, feed)
        self.positions, self.feed = positions, feed
        self.feeds: dict[str, Feed | None] = {}
        self._indices: dict[tuple[int, int], Tensor] = {}

    def take(self, values: Tensor, axis: int, rows: slice, own: Feed | None) -> Tensor:
        if self.positions is None:
            return values
        key = id(own), values.shape[axis]
        if key not in self._indices:
            self._indices[key] = as_index(self.positions, own or self.feed, key[1], own is not None)
        if isinstance(self.positions, slice):
            return values[(slice(None),) * axis + (self.positions,)]
        taken = take(values, self._indices[key][rows], axis)
        return taken if as_tensor(self.positions, "positions").ndim else taken.squeeze(axis)

    def origin(self, own: Feed | None) -> Origin:
        """The mask and tokens at the positions that are kept."""
        if own is None:
            return Origin(None, None)
        is_tokens = own.main.ndim == 2 and not own.main.is_floating_point()
        whole = own.mask, own.main if is_tokens else None
        return Origin(*(None if x is None else self.take(x, 1, slice(None), own) for x in whole))
