"""What a capture keeps of each site, by the positions that a user picks."""

import torch
from torch import Tensor

from probes.hooks.positions import Positions, along, listed, resolved, take
from probes.hooks.running import Feed, as_tensor, moved
from probes.linear.padding import Origin


class KeptPositions:
    """The positions to keep. `feeds` holds each site's own tokens and mask, once the site has fired."""

    def __init__(self, positions: Positions, feed: Feed) -> None:
        self.positions, self.feed = resolved(positions, feed), feed
        self.feeds: dict[str, Feed | None] = {}
        self._indices: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._marked = isinstance(self.positions, Tensor) and self.positions.dtype == torch.bool
        # An int, or a flat index for each sequence, leaves no axis of positions.
        self.drops_axis = False
        if isinstance(self.positions, Tensor) and not self._marked:
            self.drops_axis = self.positions.ndim == 0 or as_tensor(positions, "").ndim < self.positions.ndim

    def take(self, values: Tensor, axis: int, rows: slice, own: Feed | None) -> Tensor:
        if self.positions is None:
            return values
        key = id(own), values.shape[axis]
        if key not in self._indices:
            self._indices[key] = listed(self.positions, own or self.feed, key[1], own is not None)
        if isinstance(self.positions, slice):
            return values[(slice(None),) * axis + (self.positions,)]
        index, counts = self._indices[key]
        taken = take(values, index[rows], axis)
        if self._marked:
            return taken.masked_fill(along(moved(~counts[rows], taken.device), taken, axis), 0)
        return taken.squeeze(axis) if self.drops_axis else taken

    def origin(self, own: Feed | None) -> Origin:
        """The mask and tokens at the positions that are kept."""
        if own is None:
            return Origin(None, None)
        is_tokens = own.main.ndim == 2 and not own.main.is_floating_point()
        mask = own.mask
        if mask is None and self._marked:
            mask = own.main.new_ones(len(own), own.length, dtype=torch.bool)
        whole = mask, own.main if is_tokens else None
        return Origin(*(None if x is None else self.take(x, 1, slice(None), own) for x in whole))
