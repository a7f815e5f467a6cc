"""A model's inputs with their padding mask, in one form whatever form the user gave."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn


@runtime_checkable
class Tokens(Protocol):
    """A batch that brings its own padding mask."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def mask(self) -> Tensor | None: ...


Inputs = Tensor | Tokens | Mapping[str, Tensor]
# The label, target or role of a token that is left out.
IGNORE = -100


@dataclass(frozen=True)
class Feed:
    """A model's inputs, checked and sliceable by sequence. The main tensor is passed by position."""

    main: Tensor
    mask: Bool[Tensor, "batch pos"] | None
    keywords: Mapping[str, Tensor]
    origin: "Feed | None" = field(default=None, repr=False, compare=False)
    source_mask: Bool[Tensor, "batch pos"] | None = None
    """For a base, the mask of the source that it is patched from, if that is another."""
    latents: tuple[Mapping[str, Tensor], ...] = field(default=(), repr=False, compare=False)
    """The variables that a batch brought, and those of its source. A slice has none."""
    known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """What has been found out about running a model on these inputs, so that no batch finds it out again."""

    @classmethod
    def of(cls, inputs: Any, mask: Any = None, model: nn.Module | None = None) -> "Feed":
        """Accept a tensor, an array, a batch, or keyword tensors such as a tokenizer returns."""
        latents = (getattr(inputs, "latents", {}),)
        if not isinstance(inputs, Mapping) and isinstance(inputs, Tokens):
            inputs, mask = inputs.tokens, inputs.mask if mask is None else mask
        if isinstance(inputs, Mapping) and inputs:
            keywords = {name: as_tensor(value, name) for name, value in inputs.items()}
            mask = keywords.get("attention_mask", keywords.get("mask")) if mask is None else mask
            keywords = {name: x for name, x in keywords.items() if name not in ("attention_mask", "mask")}
            # Torch's masks are true at padding. Beside more inputs, one may be any of theirs.
            for name in keywords.keys() & {"src_key_padding_mask", "key_padding_mask"}:
                if mask is None and len(keywords) == 2:
                    mask = keywords.pop(name) == 0
            main = keywords.get("input_ids", next(iter(keywords.values())))
            keywords = {
                name: x.expand(len(main), *x.shape[1:]) if x.ndim > 1 and len(x) == 1 < len(main) else x
                for name, x in keywords.items()
            }
            if model is not None and "labels" in keywords and keywords["labels"].ndim == 2:
                keywords |= _decoder_inputs(model, keywords["labels"]) | keywords
        else:
            keywords, main = {}, as_tensor(inputs, "the input")
        if main.numel() == 0 or main.ndim == 0:
            raise ValueError(f"the input is empty: its shape is {list(main.shape)}")
        if main.ndim == 1:
            raise ValueError(f"the input needs a batch axis, but its shape is {list(main.shape)}")
        if mask is not None:
            mask = as_mask(mask).to(main.device)
            if mask.shape != main.shape[:2]:
                raise ValueError(f"the mask has shape {list(mask.shape)}, not {list(main.shape[:2])}")
        return cls(main, mask, keywords, latents=latents)

    @classmethod
    def beside(cls, model: nn.Module, inputs: Any, mask: Any = None) -> "Feed":
        """The inputs on the model's device, so that no batch waits for a copy."""
        return cls.of(inputs, mask, model).to(device_of(model))

    def __len__(self) -> int:
        return len(self.main)

    @property
    def length(self) -> int:
        """The number of positions; 1 if the input is a batch of plain feature vectors."""
        return 1 if self.main.ndim == 2 and self.main.is_floating_point() else self.main.shape[1]

    @property
    def ends(self) -> Int[Tensor, "batch 1"]:
        """The position after each sequence's last real token."""
        places = torch.arange(1, self.length + 1, device=self.main.device).expand(len(self), -1)
        return (places if self.mask is None else places * self.mask).amax(1, keepdim=True)

    @property
    def whole(self) -> "Feed":
        """The inputs that these were cut from."""
        return self if self.origin is None else self.origin

    @property
    def decoder(self) -> "Feed | None":
        """The decoder's own tokens and mask, where they were given."""
        tokens, mask = (self.keywords.get(f"decoder_{name}") for name in ("input_ids", "attention_mask"))
        return None if tokens is None else Feed(tokens, None if mask is None else mask.bool(), {})

    def __getitem__(self, rows: slice | Tensor) -> "Feed":
        return self._mapped(lambda x: x[rows])

    def to(self, device: torch.device) -> "Feed":
        return self._mapped(lambda x: moved(x, device), self.latents)

    def _mapped(self, function: Callable[[Tensor], Tensor], latents: Any = ()) -> "Feed":
        mask, source_mask = (None if x is None else function(x) for x in (self.mask, self.source_mask))
        keywords = {name: function(value) for name, value in self.keywords.items()}
        return Feed(function(self.main), mask, keywords, self.whole, source_mask, latents)


def _decoder_inputs(model: nn.Module, labels: Tensor) -> dict[str, Tensor]:
    """The tokens that a Hugging Face encoder-decoder makes of its labels, whose last -100s are padding."""
    for module in model.modules():
        if shift := getattr(module, "prepare_decoder_input_ids_from_labels", None):
            real = (labels != IGNORE).flip(1).cumsum(1).flip(1) > 0
            return {"decoder_input_ids": shift(labels), "decoder_attention_mask": real.long()}
    return {}


def as_mask(value: Any) -> Tensor:
    mask = as_tensor(value, "the mask")
    if mask.is_floating_point() and (mask < 0).any():
        raise ValueError("the mask must be true at real tokens, and this one is additive; pass mask == 0")
    return mask.bool()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device; to a CUDA device, without waiting for the work queued there."""
    return _fit_for(device, tensor).to(device, non_blocking=device.type == "cuda")


def moved_together(tensors: Mapping[Any, Tensor], device: torch.device) -> dict[Any, Tensor]:
    """`moved` for each of these, in one copy where each would wait for the device."""
    sources = {x.device.type for x in tensors.values()}
    plain = not any(x.requires_grad or x.is_sparse for x in tensors.values())
    if not plain or (*sources, device.type) not in (("cpu", "mps"), ("mps", "cpu"), ("cuda", "cpu")):
        return {name: moved(x, device) for name, x in tensors.items()}
    fit = {name: _fit_for(device, x) for name, x in tensors.items()}
    rows = [x.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for x in fit.values()]
    parts = zip(fit.items(), torch.cat(rows).to(device).split(list(map(len, rows))), strict=True)
    return {name: part.clone().view(x.dtype).view(x.shape) for (name, x), part in parts}


def _fit_for(device: torch.device, tensor: Tensor) -> Tensor:
    return tensor.float() if device.type == "mps" and tensor.dtype == torch.float64 else tensor


def as_tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    try:
        return torch.tensor(value.to_numpy() if hasattr(value, "to_numpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{what} must be a tensor or a rectangular array of numbers ({error})") from None


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not {type(model).__name__}")


def device_of(model: nn.Module) -> torch.device:
    require_module(model)
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device
