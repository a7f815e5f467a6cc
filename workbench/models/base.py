"""What every model shares: a config, hook points, seeded weights and checked hook names."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from transformer_lens import ActivationCache, HookedRootModule
from transformer_lens.hook_points import HookPoint

from probes.hooks.feed import moved_together
from workbench.devices import resolve_device
from workbench.errors import InputError, unknown
from workbench.settings import Settings

Weights = Mapping[str, Tensor]
MAX_PARAMETERS = 400_000_000


class ModelConfig(Settings):
    """The settings that every architecture has."""

    kind: str
    d_vocab: PositiveInt
    d_vocab_out: PositiveInt = Field(default_factory=lambda given: given.get("d_vocab", 1))
    dtype: Literal["float32", "float64"] = "float32"
    """Precision of the weights."""
    device: str = Field(default="auto", exclude=True)

    @abstractmethod
    def build(self, seed: int | None = None, weights: Weights | None = None) -> "HookedModel":
        """A model with the given weights, or else random ones."""


class Site(HookPoint):
    """A hook point that says whether anything listens, so that models can skip what nobody looks at."""

    @property
    def hooked(self) -> bool:
        return has_hook(self)

    def forward(self, x: Tensor) -> Tensor:
        # A hook gets its own copy: it may edit in place, and what it keeps holds no larger tensor alive.
        return x.clone() if self.hooked else x

    def layer(self) -> int:
        # Upstream takes the second part of the name, which is wrong after `encoder.` or `decoder.`.
        return next(int(part) for part in self.name.split(".") if part.isdigit())


def has_hook(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def any_hooked(*modules: nn.Module) -> bool:
    """Whether a hook sits on any of these modules or inside them."""
    return any(has_hook(part) for module in modules for part in module.modules())


def under_vmap() -> bool:
    """Seeds trained together go through `vmap`, which cannot batch the fused kernels."""
    return torch._C._are_functorch_transforms_active()


def parameter(*shape: int) -> nn.Parameter:
    """A weight's shape alone. `HookedModel.finish` gives it memory and values."""
    return nn.Parameter(torch.empty(shape, device="meta"))


class Configured(nn.Module):
    """A module whose `cfg.device` and `cfg.dtype` follow `.to()`, as upstream's tools expect."""

    cfg: Any

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        weight = next(self.parameters())
        now = {"device": str(weight.device), "dtype": str(weight.dtype).removeprefix("torch.")}
        self.cfg = self.cfg.model_copy(update=now)
        return self


class HookedModel(HookedRootModule, Configured):
    """A TransformerLens root module. Subclasses set `cfg`, add their parts, then call `finish`."""

    hook_dict: dict[str, Any]
    setup: Callable[[], None]
    skips_padding = True
    """Tells `probes` that a masked sequence gives what it gives alone, wherever its padding is."""

    def finish(self, seed: int | None, weights: Weights | None) -> None:
        """Load or draw the weights, move to the config's device and name the hook points."""
        size = sum(weight.numel() for weight in self.parameters())
        if size > MAX_PARAMETERS:
            raise InputError(f"the model would have {size:,} parameters; the limit is {MAX_PARAMETERS:,}")
        dtype = getattr(torch, self.cfg.dtype)
        device = resolve_device(self.cfg.device, dtype)
        if weights is None and device.type == "meta":
            weights = self.state_dict()
        elif weights is None:
            generator = None if seed is None else torch.Generator().manual_seed(seed)
            weights = {name: self.initial(name, w.shape, generator) for name, w in self.named_parameters()}
        weights = moved_together(weights, device)
        try:
            self.load_state_dict(weights, assign=True)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()
            raise InputError(f"the weights do not fit the model's config: {cause:.200}") from None
        self.to(device, dtype)
        self.setup()

    def initial(self, name: str, shape: torch.Size, generator: torch.Generator | None) -> Tensor:
        """A weight's first value: zero for a bias, otherwise normal with variance 1 / fan-in."""
        leaf = name.rpartition(".")[2]
        if leaf.startswith("b"):
            return torch.zeros(shape)
        fan_in = {"W_E": shape[-1], "W_pos": shape[-1], "W_O": shape[:-1].numel()}.get(leaf, shape[-2])
        return torch.randn(shape, generator=generator) / fan_in**0.5

    def run_with_cache(
        self, *args: Any, names_filter: Any = None, **kwargs: Any
    ) -> tuple[Any, ActivationCache]:
        """Run the model and keep activations. `hook_result` is large, and kept only when a filter asks."""
        if names_filter is None:
            names_filter = [name for name in self.hook_dict if not name.endswith("hook_result")]
        names = self._site_names(names_filter)
        output, cache = super().run_with_cache(*args, names_filter=names, **kwargs)
        return output, ActivationCache(cache, self, has_batch_dim=not kwargs.get("remove_batch_dim", False))

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        self._site_names(name)
        super().add_hook(name, *args, **kwargs)

    def hooks(self, fwd_hooks: Any = (), bwd_hooks: Any = (), *args: Any, **kwargs: Any) -> Any:
        for name, _ in (*fwd_hooks, *bwd_hooks):
            self._site_names(name)
        return super().hooks(list(fwd_hooks), list(bwd_hooks), *args, **kwargs)

    def _site_names(self, wanted: Any) -> list[str]:
        """The hook names that a name, a list or a predicate stands for. Upstream lets a miss pass."""
        if callable(wanted):
            names = list(filter(wanted, self.hook_dict))
        else:
            names = [wanted] if isinstance(wanted, str) else list(wanted)
        if not names:
            raise InputError("the filter matches no hook name")
        for name in names:
            if name not in self.hook_dict:
                raise unknown("hook", name, self.hook_dict)
        return names
