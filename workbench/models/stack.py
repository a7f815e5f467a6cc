"""A stack of blocks on one residual stream: a whole transformer, an encoder or a decoder."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens import FactoredMatrix

from probes.hooks.calling import may_rehearse
from probes.hooks.limits import require_tokens
from workbench.errors import InputError
from workbench.models.attention import CrossAttention, KeyMask, SelfAttention, Stream
from workbench.models.base import Configured, Site, any_hooked
from workbench.models.layers import Block, Embed, PosEmbed, Unembed, norm
from workbench.models.past import Past
from workbench.models.positions import places, sinusoidal
from workbench.models.stack_config import StackConfig
from workbench.models.token_types import by_token_type, sees_types_alone


def _stacked(part: str, name: str) -> property:
    def weights(self: "Stack") -> Tensor:
        return torch.stack([getattr(getattr(block, part), name) for block in self.blocks])

    return property(weights, doc=f"Every layer's `{part}.{name}`, copied into one tensor, layer first.")


class Stack(Configured):
    cfg: StackConfig
    unembed: Unembed

    def add_layers(self, cfg: StackConfig, cross: bool = False) -> None:
        self.cfg = cfg
        self.subspaces: dict[str, slice] = {}
        """Where each named variable lives in the residual stream. Only hand-built models have any."""
        self.embed, self.hook_embed = Embed(cfg.d_vocab, cfg.d_model), Site()
        if cfg.positions == "learned":
            self.pos_embed = PosEmbed(cfg.n_ctx, cfg.d_model)
        if cfg.positions in ("learned", "sinusoidal"):
            self.hook_pos_embed = Site()
        layers = [
            CrossAttention(cfg) if cross else SelfAttention(cfg, layer) for layer in range(cfg.n_layers)
        ]
        self.blocks: Any = nn.ModuleList(Block(cfg, attn) for attn in layers)
        self.ln_final = norm(cfg)

    def residual(
        self,
        inputs: Tensor,
        mask: KeyMask = None,
        start_at_layer: int | None = None,
        stop_at_layer: int | None = None,
        past: Past | None = None,
    ) -> Stream:
        """Run self-attention blocks on tokens, or on a residual stream if `start_at_layer` is given."""
        if past is not None and (mask is not None or not self.cfg.causal):
            raise InputError("only a causal model can continue from a past, and it takes no mask then")
        # What follows a past is the model's own token, or one that `generate` has checked.
        if start_at_layer is None and (past is None or not past.position):
            inputs = entering(self, inputs)
        device = self.W_E.device
        inputs, mask = inputs.to(device), None if mask is None else mask.to(device, torch.bool)
        blocks = list(self.blocks)[start_at_layer:stop_at_layer]
        resid = inputs
        if start_at_layer is None:
            tokens = as_tokens(inputs)
            if mask is not None and mask.shape not in (tokens.shape, tokens[:1].shape):
                raise InputError(
                    f"the mask has shape {list(mask.shape)}, and the tokens {list(tokens.shape)}"
                )
            plain = mask is None and past is None and not any_hooked(self.embed, self.hook_embed)
            if blocks and plain and sees_types_alone(self.cfg, blocks[0]):
                resid = by_token_type(blocks.pop(0), self.embed, tokens)
            else:
                resid = self._embed(tokens, 0 if past is None else past.position, mask)
        for block in blocks:
            resid = block(resid, mask, past)
        if past is not None:
            past.position += resid.shape[1]
        return resid

    def _embed(self, tokens: Int[Tensor, "batch pos"], start: int, mask: KeyMask) -> Stream:
        resid, stop = self.hook_embed(self.embed(tokens)), start + tokens.shape[1]
        if self.cfg.positions == "learned":
            code = self.pos_embed(start, stop, mask)
        elif self.cfg.positions == "sinusoidal":
            at = torch.arange(start, stop, device=resid.device) if mask is None else places(mask)
            code = sinusoidal(at, self.cfg.d_model, resid.dtype)
        else:
            return resid
        return resid + self.hook_pos_embed(code.expand_as(resid))

    # The rest is what TransformerLens's cache and analysis tools ask of a model.
    @property
    def W_E(self) -> Float[Tensor, "vocab d_model"]:
        return self.embed.W_E

    @property
    def W_U(self) -> Float[Tensor, "d_model classes"]:
        return self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, " classes"]:
        return self.unembed.b_U

    W_Q, W_K, W_V, W_O = (_stacked("attn", f"W_{letter}") for letter in "QKVO")
    b_Q, b_K, b_V, b_O = (_stacked("attn", f"b_{letter}") for letter in "QKVO")
    W_in, W_out, b_in, b_out = (_stacked("mlp", name) for name in ("W_in", "W_out", "b_in", "b_out"))

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"]:
        if self.cfg.positions != "sinusoidal":
            return self.pos_embed.W_pos
        places = torch.arange(self.cfg.n_ctx, device=self.W_E.device)
        return sinusoidal(places, self.cfg.d_model, self.W_E.dtype)

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    def tokens_to_residual_directions(self, tokens: int | Tensor) -> Float[Tensor, "... d_model"]:
        """The direction that raises each given output class."""
        classes = torch.as_tensor(tokens, device=self.W_U.device)
        return self.W_U.T[classes.reshape(()) if classes.numel() == 1 else classes]

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, " d_model"]:
        """The sum of the output biases before a layer, or before its MLP."""
        biases = [block.attn.b_O for block in self.blocks[: layer + mlp_input]]
        if include_mlp_biases and not self.cfg.attn_only:
            biases += [block.mlp.b_out for block in self.blocks[:layer]]
        return sum(biases, torch.zeros_like(self.W_E[0]))

    def to_tokens(self, tokens: Any, **_: Any) -> Int[Tensor, "batch pos"]:
        """Token numbers as a batch. These models have no tokenizer: `task.encode` reads text."""
        return as_tokens(torch.as_tensor(tokens, device=self.W_E.device))


def entering(model: Any, tokens: Tensor) -> Int[Tensor, "batch pos"]:
    """Tokens for a direct call. On a GPU, one outside the vocabulary is an assert that needs a restart."""
    tokens = as_tokens(tokens)
    if not model.embed.W_E.is_cpu and may_rehearse(model):
        require_tokens(tokens, len(model.embed.W_E), InputError)
    return tokens


def as_tokens(tokens: Tensor) -> Int[Tensor, "batch pos"]:
    if tokens.is_floating_point() or tokens.ndim not in (1, 2) or tokens.numel() == 0:
        raise InputError(
            f"tokens must be integers of shape [batch, pos], not {tokens.dtype} {list(tokens.shape)}"
        )
    return (tokens if tokens.ndim == 2 else tokens[None]).long()
