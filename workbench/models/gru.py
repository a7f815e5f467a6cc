"""Recurrent models whose gates and states are hook points, so that an edit changes every later step."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from transformer_lens import ActivationCache

from workbench.errors import InputError
from workbench.models.base import HookedModel, ModelConfig, Site, Weights, parameter, under_vmap
from workbench.models.layers import Embed, Unembed
from workbench.models.positions import takes_a_place
from workbench.models.stack import entering

State = Float[Tensor, "batch d_model"]
States = Float[Tensor, "batch pos d_model"]
Mask = Bool[Tensor, "batch pos"] | None
# An input to the update gate at which its sigmoid is exactly one.
_HOLD = 1e4


class RecurrentConfig(ModelConfig):
    """Settings that both recurrent models have."""

    d_model: PositiveInt
    """Width of the state."""
    d_embed: PositiveInt = Field(default_factory=lambda given: given.get("d_model", 1))
    """Width of a GRU's token embedding; d_model unless given."""


class GRUConfig(RecurrentConfig):
    """Settings of a `HookedGRU`."""

    kind: Literal["gru"] = "gru"
    n_layers: int = Field(default=1, ge=1, le=1024)
    """Number of layers."""

    def build(self, seed: int | None = None, weights: Weights | None = None) -> "HookedGRU":
        return HookedGRU(self, seed, weights)


class GRUEncoderDecoderConfig(RecurrentConfig):
    """Settings of a `GRUEncoderDecoder`."""

    kind: Literal["gru-encoder-decoder"] = "gru-encoder-decoder"

    def build(self, seed: int | None = None, weights: Weights | None = None) -> "GRUEncoderDecoder":
        return GRUEncoderDecoder(self, seed, weights)


class StepSite(Site):
    """A hook point inside the recurrence. It fires once per step, and `position` says which."""

    position = 0
    fires_each_step = True


class GRULayer(nn.Module):
    """`torch.nn.GRU`'s equations and weight layout: the rows are those of r, then z, then n.

    `hook_reset` (r), `hook_update` (z), `hook_candidate` (n) and `hook_state` (h) fire once per step.
    `hook_out` holds all the states, and an edit to it reaches only what reads the layer.
    """

    def __init__(self, d_in: int, d_model: int) -> None:
        super().__init__()
        self.W_ih, self.W_hh = parameter(3 * d_model, d_in), parameter(3 * d_model, d_model)
        self.b_ih, self.b_hh = parameter(3 * d_model), parameter(3 * d_model)
        self.hook_reset, self.hook_update, self.hook_candidate = StepSite(), StepSite(), StepSite()
        self.hook_state, self.hook_out = StepSite(), Site()

    @property
    def W_hz(self) -> Float[Tensor, "d_model d_model"]:
        """The rows of `W_hh` through which the update gate reads the state."""
        return self.W_hh.chunk(3)[1]

    def forward(
        self, x: Float[Tensor, "batch pos d_in"], state: State | None = None, mask: Mask = None
    ) -> States:
        """The state after each input. Where `mask` is False, the state is carried over unchanged."""
        state = x.new_zeros(len(x), self.W_hh.shape[1]) if state is None else state
        unroll = under_vmap() or any(site.hooked for site in self._steps())
        return self.hook_out((self._unrolled if unroll else self._fused)(x, state, mask))

    def _steps(self) -> tuple[StepSite, ...]:
        return self.hook_reset, self.hook_update, self.hook_candidate, self.hook_state

    def _unrolled(self, x: Float[Tensor, "batch pos d_in"], state: State, mask: Mask) -> States:
        states = []
        for position, from_input in enumerate(F.linear(x, self.W_ih, self.b_ih).unbind(1)):
            for site in self._steps():
                site.position = position
            x_r, x_z, x_n = from_input.chunk(3, -1)
            h_r, h_z, h_n = F.linear(state, self.W_hh, self.b_hh).chunk(3, -1)
            reset, update = self.hook_reset((x_r + h_r).sigmoid()), self.hook_update((x_z + h_z).sigmoid())
            candidate = self.hook_candidate((x_n + reset * h_n).tanh())
            new = candidate + update * (state - candidate)
            state = self.hook_state(new if mask is None else new.where(mask[:, position, None], state))
            states.append(state)
        return torch.stack(states, 1)

    def _fused(self, x: Float[Tensor, "batch pos d_in"], state: State, mask: Mask) -> States:
        weights: list[Tensor] = [self.W_ih, self.W_hh, self.b_ih, self.b_hh]
        if mask is not None:
            # Padding is one more input, which holds the update gate shut. Packing would make shapes vary.
            width = state.shape[1]
            hold = F.pad(self.W_ih.new_full((width, 1), _HOLD), (0, 0, width, width))
            x, weights[0] = (
                torch.cat([x, (~mask[..., None]).to(x.dtype)], -1),
                torch.cat([self.W_ih, hold], 1),
            )
        if x.is_cuda:
            # `torch.gru` would go to cuDNN, which rounds to TF32: adding a hook would then move the logits.
            return torch.stack([state := torch.gru_cell(step, state, *weights) for step in x.unbind(1)], 1)
        return torch.gru(
            x, state[None].contiguous(), weights, has_biases=True, num_layers=1, dropout=0.0,
            train=torch.is_grad_enabled(), bidirectional=False, batch_first=True,
        )[0]  # fmt: skip


class RecurrentModel(HookedModel):
    """What both recurrent models share: the embedding, torch's initial weights, and hooks by step."""

    def __init__(self, cfg: RecurrentConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.embed, self.hook_embed = Embed(cfg.d_vocab, cfg.d_embed), Site()
        self.unembed = Unembed(cfg.d_model, cfg.d_vocab_out)

    def initial(self, name: str, shape: torch.Size, generator: torch.Generator | None) -> Tensor:
        if name.endswith("W_E"):
            return torch.randn(shape, generator=generator)
        return (2 * torch.rand(shape, generator=generator) - 1) / self.cfg.d_model**0.5

    @contextmanager
    def edit_step(self, site: str, position: int, function: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Inside a `with` block, replace a gate or state at one position by `function` of it."""
        if not isinstance(self.hook_dict[self._site_names(site)[0]], StepSite):
            raise InputError(f"{site!r} is outside the recurrence; edit a gate or a hook_state")
        reached = []

        def at_position(activation: Tensor, hook: StepSite) -> Tensor:
            if hook.position != position:
                return activation
            reached.append(position)
            return function(activation)

        with self.hooks([(site, at_position)]):
            yield
        if not reached:
            raise InputError(f"{site!r} never reached position {position}; positions count from 0")

    def run_with_cache(
        self, *args: Any, names_filter: Any = None, **kwargs: Any
    ) -> tuple[Any, ActivationCache]:
        """Run the model and keep activations, with the steps of the recurrence stacked as positions."""
        names = self._site_names(list(self.hook_dict) if names_filter is None else names_filter)
        stepwise = [name for name in names if isinstance(self.hook_dict[name], StepSite)]
        if stepwise and (kwargs.get("incl_bwd") or kwargs.get("pos_slice") is not None):
            raise InputError(f"{stepwise[0]!r} fires once per step, and takes neither incl_bwd nor pos_slice")
        steps: dict[str, list[Tensor]] = defaultdict(list)
        with self.hooks([(name, lambda x, hook: steps[hook.name].append(x.detach())) for name in stepwise]):
            output, cache = super().run_with_cache(*args, names_filter=names, **kwargs)
        for name, activations in steps.items():
            stacked = torch.stack(activations, 1).to(cache.cache_dict[name].device)
            cache.cache_dict[name] = stacked if cache.has_batch_dim else stacked[0]
        return output, cache

    def _inputs(self, tokens: Tensor, mask: Tensor | None) -> tuple[Float[Tensor, "batch pos d_embed"], Mask]:
        tokens = entering(self, tokens).to(self.embed.W_E.device)
        if mask is not None and mask.shape != tokens.shape:
            raise InputError(f"the mask has shape {list(mask.shape)}, and the tokens {list(tokens.shape)}")
        return self.hook_embed(self.embed(tokens)), None if mask is None else mask.to(
            tokens.device, torch.bool
        )


class HookedGRU(RecurrentModel):
    """A stack of GRU layers with one output per position. Its hook points are `layers.0.hook_state` etc."""

    cfg: GRUConfig

    def __init__(self, cfg: GRUConfig, seed: int | None = None, weights: Weights | None = None) -> None:
        super().__init__(cfg)
        widths = [cfg.d_embed] + [cfg.d_model] * (cfg.n_layers - 1)
        self.layers: Any = nn.ModuleList(GRULayer(d_in, cfg.d_model) for d_in in widths)
        self.finish(seed, weights)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Float[Tensor, "batch pos classes"]:
        x, mask = self._inputs(tokens, mask)
        for layer in self.layers:
            x = layer(x, mask=mask)
        return self.unembed(x)


class GRUEncoderDecoder(RecurrentModel):
    """The model of McCoy et al. (2019): a GRU reads the tokens, and another unrolls its last state.

    The decoder gets zero inputs, and takes as many steps as the input has positions. All that it
    knows passes through `hook_encoding`.
    """

    cfg: GRUEncoderDecoderConfig
    decodes_in_step = True
    """Tells `probes` that the decoder's positions are the input's, padding included."""

    def __init__(
        self, cfg: GRUEncoderDecoderConfig, seed: int | None = None, weights: Weights | None = None
    ) -> None:
        super().__init__(cfg)
        self.encoder, self.hook_encoding = GRULayer(cfg.d_embed, cfg.d_model), Site()
        self.decoder = GRULayer(1, cfg.d_model)
        self.finish(seed, weights)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Float[Tensor, "batch pos classes"]:
        states = self.states(tokens, mask)
        return self.decode(self.hook_encoding(states[:, -1]), states.shape[1], mask)

    def states(
        self, tokens: Int[Tensor, "..."], mask: Tensor | None = None, start: State | None = None
    ) -> States:
        """The encoder's state after each token, from `start` or zero. Padding repeats the state before it."""
        x, mask = self._inputs(tokens, mask)
        return self.encoder(x, start, mask)

    def decode(
        self, encoding: State, length: int, mask: Tensor | None = None
    ) -> Float[Tensor, "batch length classes"]:
        """The logits that the decoder reads out of any vector. It waits where the input is padded."""
        encoding = encoding.to(self.embed.W_E)
        steps = None if mask is None else takes_a_place(mask.to(encoding.device, torch.bool))
        return self.unembed(self.decoder(encoding.new_zeros(len(encoding), length, 1), encoding, steps))
