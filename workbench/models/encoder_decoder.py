"""An encoder that reads the tokens, and a decoder that asks it a fixed list of questions."""

from typing import Literal

import torch
from jaxtyping import Float
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from transformer_lens import ActivationCache

from workbench.models.attention import KeyMask, Stream
from workbench.models.base import HookedModel, Weights
from workbench.models.layers import Unembed
from workbench.models.stack import Stack
from workbench.models.stack_config import StackConfig
from workbench.models.transformer import TransformerConfig


class EncoderDecoderConfig(StackConfig):
    """Settings of an `EncoderDecoder`. Those it shares with `TransformerConfig` describe the encoder."""

    kind: Literal["encoder-decoder"] = "encoder-decoder"
    n_prompts: PositiveInt
    """Length of the decoder's fixed prompt, and so the number of outputs."""
    decoder_layers: int = Field(default=1, ge=1, le=1024)
    """Number of decoder blocks."""
    decoder_d_mlp: NonNegativeInt = 0
    """Width of the decoder's MLPs. With 0 the decoder is cross-attention alone, and has no norm either."""

    def side(self, name: Literal["encoder", "decoder"]) -> TransformerConfig:
        """The settings of one stack."""
        shared = {field: getattr(self, field) for field in StackConfig.model_fields if field != "kind"}
        if name == "decoder":
            shared |= {
                "n_layers": self.decoder_layers,
                "d_mlp": self.decoder_d_mlp,
                "d_vocab": self.n_prompts,
            }
            shared |= {"positions": "none", "causal": False, "window": None}
            shared["norm"] = self.norm and self.decoder_d_mlp > 0
        return TransformerConfig(**shared)

    def build(self, seed: int | None = None, weights: Weights | None = None) -> "EncoderDecoder":
        return EncoderDecoder(self, seed, weights)


class Encoder(Stack):
    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.add_layers(cfg)

    def forward(self, tokens: Tensor, mask: KeyMask = None) -> Stream:
        return self.ln_final(self.residual(tokens, mask))


class Decoder(Stack):
    """Cross-attention blocks on the prompt 0, 1, 2... The prompt is fixed, so it needs no self-attention."""

    def __init__(self, cfg: TransformerConfig) -> None:
        super().__init__()
        self.add_layers(cfg, cross=True)
        self.unembed = Unembed(cfg.d_model, cfg.d_vocab_out)

    def forward(self, memory: Stream, mask: KeyMask = None) -> Float[Tensor, "batch prompt classes"]:
        mask = None if mask is None else mask.to(memory.device, torch.bool)
        resid = self.hook_embed(self.W_E.expand(len(memory), -1, -1))
        for block in self.blocks:
            resid = block(resid, mask, memory)
        return self.unembed(self.ln_final(resid))


class EncoderDecoder(HookedModel):
    """Hook and weight names are the classic ones, after `encoder.` or `decoder.`."""

    cfg: EncoderDecoderConfig

    def __init__(
        self, cfg: EncoderDecoderConfig, seed: int | None = None, weights: Weights | None = None
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.encoder, self.decoder = Encoder(cfg.side("encoder")), Decoder(cfg.side("decoder"))
        self.finish(seed, weights)

    def forward(self, tokens: Tensor, mask: KeyMask = None) -> Float[Tensor, "batch prompt classes"]:
        return self.decoder(self.encoder(tokens, mask), mask)

    def side_cache(self, cache: ActivationCache, side: Literal["encoder", "decoder"]) -> ActivationCache:
        """One stack's activations without their prefix, on which upstream's cache methods work."""
        prefix = f"{side}."
        own = {name.removeprefix(prefix): value for name, value in cache.items() if name.startswith(prefix)}
        return ActivationCache(own, getattr(self, side), has_batch_dim=cache.has_batch_dim)
