"""The transformer with one output per position."""

from typing import Literal

from torch import Tensor

from workbench.models.attention import KeyMask
from workbench.models.base import HookedModel, Weights
from workbench.models.layers import Unembed
from workbench.models.past import Past
from workbench.models.stack import Stack
from workbench.models.stack_config import StackConfig


class TransformerConfig(StackConfig):
    """Settings of a `HookedTransformer`."""

    kind: Literal["transformer"] = "transformer"

    def build(self, seed: int | None = None, weights: Weights | None = None) -> "HookedTransformer":
        return HookedTransformer(self, seed, weights)


class HookedTransformer(HookedModel, Stack):
    """A transformer with TransformerLens's classic hook and weight names.

    Weights are drawn from `seed` (or torch's global generator), unless `weights` gives them.
    """

    cfg: TransformerConfig

    def __init__(
        self, cfg: TransformerConfig, seed: int | None = None, weights: Weights | None = None
    ) -> None:
        super().__init__()
        self.add_layers(cfg)
        self.unembed = Unembed(cfg.d_model, cfg.d_vocab_out)
        self.finish(seed, weights)

    def forward(
        self,
        tokens: Tensor,
        mask: KeyMask = None,
        *,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        past: Past | None = None,
    ) -> Tensor:
        """Logits `[batch, pos, classes]`. `mask` is False on padding.

        As upstream, `start_at_layer` takes a residual stream in place of tokens, and `stop_at_layer`
        returns the one that enters that layer.
        """
        resid = self.residual(tokens, mask, start_at_layer, stop_at_layer, past)
        return resid if stop_at_layer is not None else self.unembed(self.ln_final(resid))

    @property
    def rewinds(self) -> bool:
        """Whether a past can be cut back to any earlier position."""
        return self.cfg.causal and self.cfg.window is None

    def new_cache(self) -> Past:
        """An empty past, for reading a sequence piece by piece."""
        return Past(self.cfg.window)
