"""Line up the activations of padded sequences, whichever side the padding is on."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from probes.causal.interventions import Editor
from probes.hooks.positions import along, take
from probes.hooks.running import Feed


@dataclass(frozen=True)
class PaddedAxes:
    """The mask of each padded axis of a site: its positions and, in attention, its keys."""

    masks: dict[int, Bool[Tensor, "batch pos"]]
    ones: Bool[Tensor, "batch pos ..."]

    @classmethod
    def of(cls, editor: Editor, site: str, feed: Feed) -> "PaddedAxes":
        masks = {1: editor.positions(site, None, feed)}
        if editor.sites[site].is_attention:
            keys = editor.feed_at(site, feed, keys=True)
            if keys is not None and keys.mask is not None:
                masks[3] = keys.mask
        ones = torch.ones_like(editor.region(site, None, None, feed))
        return cls({axis: mask for axis, mask in masks.items() if not mask.all()}, ones)

    def real(self, rows: slice | Tensor) -> Tensor:
        """Mark what is not padding, in a shape that broadcasts against the activation."""
        real = self.ones[rows]
        for axis, mask in self.masks.items():
            real = real & along(mask[rows], real, axis)
        return real

    def packed(self, activation: Tensor, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The activation and its real entries, with each sequence's tokens moved to the front."""
        real = self.real(rows)
        for axis, mask in self.masks.items():
            order = (~mask[rows]).int().argsort(dim=1, stable=True)
            activation, real = take(activation, order, axis), take(real, order, axis)
        return activation, real

    def unpacked(self, values: Tensor, rows: slice) -> Tensor:
        """Packed values, moved to where these sequences have their tokens."""
        for axis, mask in self.masks.items():
            values = take(values, (mask[rows].cumsum(1) - 1).clamp(min=0), axis)
        return values
