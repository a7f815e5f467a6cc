"""Keys and values of positions that a causal model has already read."""

from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from workbench.errors import InputError


@dataclass
class Past:
    """Pass one as `model(tokens, past=past)`: the tokens continue those read before, and are added to it."""

    window: int | None = None
    position: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def extend(
        self,
        layer: int,
        keys: Float[Tensor, "batch new head d_head"],
        values: Float[Tensor, "batch new head d_head"],
    ) -> tuple[Float[Tensor, "batch key head d_head"], Float[Tensor, "batch key head d_head"]]:
        """Add a layer's new keys and values, and return all that the new queries may see."""
        if layer in self.layers:
            old_keys, old_values = self.layers[layer]
            keys, values = torch.cat([old_keys, keys], 1), torch.cat([old_values, values], 1)
        first = 0 if self.window is None else max(0, keys.shape[1] - self.window + 1)
        self.layers[layer] = keys[:, first:], values[:, first:]
        return keys, values

    def before(self, position: int) -> "Past":
        """A new past that ends just before `position`, from which to run again."""
        if self.window is not None and self.position >= self.window:
            raise InputError("cannot rewind: keys that left the window are gone")
        layers = {layer: (k[:, :position], v[:, :position]) for layer, (k, v) in self.layers.items()}
        return Past(self.window, position, layers)
