"""Run any model the same way: in eval mode, on its own device, in batches, with its kind of mask."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from tqdm.auto import tqdm


@runtime_checkable
class Tokens(Protocol):
    """A batch that brings its own padding mask."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def mask(self) -> Tensor | None: ...


Inputs = Tensor | Tokens | Mapping[str, Tensor]
Item = TypeVar("Item")
# The label, target or role of a token that is left out.
IGNORE = -100
# The names under which models take a padding mask, and its form there. A bare `mask` may mean another thing.
_MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    "attention_mask": Tensor.long,
    "src_key_padding_mask": Tensor.logical_not,
    "key_padding_mask": Tensor.logical_not,
    "mask": Tensor.bool,
}
_rehearsing = ContextVar("rehearsing", default=False)


@dataclass(frozen=True)
class Feed:
    """A model's inputs, checked and sliceable by sequence. The main tensor is passed by position."""

    main: Tensor
    mask: Bool[Tensor, "batch pos"] | None
    keywords: Mapping[str, Tensor]

    @classmethod
    def of(cls, inputs: Any, mask: Any = None) -> "Feed":
        """Accept a tensor, an array, a batch, or keyword tensors such as a tokenizer returns."""
        if not isinstance(inputs, Mapping) and isinstance(inputs, Tokens):
            inputs, mask = inputs.tokens, inputs.mask if mask is None else mask
        if isinstance(inputs, Mapping) and inputs:
            keywords = {name: as_tensor(value, name) for name, value in inputs.items()}
            mask = keywords.get("attention_mask", keywords.get("mask")) if mask is None else mask
            keywords = {name: x for name, x in keywords.items() if name not in ("attention_mask", "mask")}
            main = keywords.get("input_ids", next(iter(keywords.values())))
        else:
            keywords, main = {}, as_tensor(inputs, "the input")
        if main.numel() == 0 or main.ndim == 0:
            raise ValueError(f"the input is empty: its shape is {list(main.shape)}")
        if main.ndim == 1:
            raise ValueError(f"the input needs a batch axis, but its shape is {list(main.shape)}")
        if mask is not None:
            mask = as_tensor(mask, "the mask").to(main.device, torch.bool)
            if mask.shape != main.shape[:2]:
                raise ValueError(f"the mask has shape {list(mask.shape)}, not {list(main.shape[:2])}")
        return cls(main, mask, keywords)

    @classmethod
    def beside(cls, model: nn.Module, inputs: Any, mask: Any = None) -> "Feed":
        """The inputs on the model's device, so that no batch waits for a copy."""
        return cls.of(inputs, mask).to(device_of(model))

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
    def decoder(self) -> "Feed | None":
        """The decoder's own tokens and mask, where they were given."""
        tokens, mask = (self.keywords.get(f"decoder_{name}") for name in ("input_ids", "attention_mask"))
        return None if tokens is None else Feed(tokens, None if mask is None else mask.bool(), {})

    def __getitem__(self, rows: slice | Tensor) -> "Feed":
        keywords = {name: value[rows] for name, value in self.keywords.items()}
        return Feed(self.main[rows], None if self.mask is None else self.mask[rows], keywords)

    def to(self, device: torch.device) -> "Feed":
        keywords = {name: moved(value, device) for name, value in self.keywords.items()}
        return Feed(
            moved(self.main, device), None if self.mask is None else moved(self.mask, device), keywords
        )


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device; to a CUDA device, without waiting for the work queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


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


def all_modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, with those of a model that a TransformerBridge keeps out of torch's sight."""
    wrapped = getattr(model, "original_model", None)
    return [*model.modules(), *(wrapped.modules() if isinstance(wrapped, nn.Module) else ())]


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Run plain Python on one device: a compiled graph skips new hooks, and DataParallel splits the batch."""
    with ExitStack() as stack:
        # Nothing is compiled unless this has been imported, which takes seconds.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if isinstance(module, nn.DataParallel):
                stack.callback(setattr, module, "device_ids", module.device_ids)
                module.device_ids = []
        yield


@contextmanager
def evaluating(model: nn.Module, gradients: bool = False) -> Iterator[None]:
    """Eval mode, by default without gradients; afterwards each submodule is back in the mode that it had."""
    require_module(model)
    # cuDNN cannot go backward through a recurrent module in eval mode.
    recurrent = gradients and any(isinstance(module, nn.RNNBase) for module in model.modules())
    training = [module for module in all_modules(model) if module.training]
    fast_path, cudnn = torch.backends.mha.get_fastpath_enabled(), torch.backends.cudnn.enabled
    try:
        for module in training:
            module.training = False
        # On its fast path, nn.TransformerEncoder hands nested tensors to the hooks.
        torch.backends.mha.set_fastpath_enabled(False)
        torch.backends.cudnn.enabled = cudnn and not recurrent
        with torch.set_grad_enabled(gradients), uncompiled(model):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.cudnn.enabled = cudnn
        for module in training:
            module.training = True


@contextmanager
def rehearsal() -> Iterator[None]:
    """Mark passes that only find out how a model behaves. No function on a site sees them."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def is_rehearsal() -> bool:
    return _rehearsing.get()


@functools.lru_cache(maxsize=256)
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]


def _accepted(model: nn.Module) -> dict[str, inspect.Parameter]:
    """The arguments of `forward`. A wrapper with `**kwargs` and no mask has those of what it wraps."""
    wrapped = model._modules.get("_orig_mod")
    if wrapped is not None:
        return _accepted(wrapped)
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    own = dict(
        inspect.signature(model.forward).parameters if "forward" in vars(model) else _parameters(type(model))
    )
    if own.keys() & _MASKS or not any(argument.kind is argument.VAR_KEYWORD for argument in own.values()):
        return own
    inner = next((found for child in model.children() if (found := _accepted(child)).keys() & _MASKS), {})
    # The tokens go to the wrapper's own first argument, if it names one.
    names_input = any(x.kind is x.POSITIONAL_OR_KEYWORD for name, x in own.items() if name != "self")
    passed_on = inner.keys() - ({"input_ids"} if names_input else set())
    return {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in passed_on
    } | own


def call(model: nn.Module, feed: Feed) -> Any:
    """Call the model once on its own device, passing the mask under the name that it takes, if any."""
    feed = feed.to(device_of(model))
    keywords: dict[str, Any] = dict(feed.keywords)
    accepted = _accepted(model)
    if name := next((name for name in _MASKS if name in accepted), None):
        if feed.mask is not None:
            keywords[name] = _MASKS[name](feed.mask)
        elif accepted[name].default is inspect.Parameter.empty:
            keywords[name] = _MASKS[name](feed.main.new_ones(feed.main.shape[:2], dtype=torch.bool))
    if "use_cache" in accepted:
        keywords["use_cache"] = False
    if not feed.keywords:
        return model(feed.main, **keywords)
    if "input_ids" in keywords and "input_ids" not in accepted:
        return model(keywords.pop("input_ids"), **keywords)
    return model(**keywords)


def forward(model: nn.Module, feed: Feed) -> Any:
    """The model's output, for `logits_of`."""
    return call(model, feed)


def logits_of(output: Any) -> Tensor:
    """The main tensor of a model's output: its `logits`, or else the first that is more than a loss."""
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    parts = (
        output.values() if isinstance(output, Mapping) else output if isinstance(output, tuple | list) else ()
    )
    for part in (named, *parts):
        if isinstance(part, Tensor) and part.ndim:
            return part
    raise ValueError(
        f"the model returns {type(output).__name__} with no logits; return a tensor, or one as .logits"
    )


def batches(model: nn.Module, feed: Feed, batch_size: int | None) -> list[slice]:
    """Cut the sequences into batches; by default, so that the widest activation stays near 100 MB."""
    if batch_size is None:
        batch_size = default_batch_size(model, feed.length)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    return [slice(start, min(start + batch_size, len(feed))) for start in range(0, len(feed), batch_size)]


def default_batch_size(model: nn.Module, length: int) -> int:
    widest = max([4 * length, *(max(weight.shape, default=1) for weight in model.parameters())])
    # A CPU is fastest on what fits its cache, and a GPU on few, large launches.
    tokens = min(2**12, 2**25 // widest) if device_of(model).type == "cpu" else min(2**18, 2**28 // widest)
    return max(1, tokens // length)


def with_progress(items: Sequence[Item], label: str, progress: bool = True) -> Iterator[Item]:
    """A progress bar that appears only once the work has taken a few seconds."""
    yield from tqdm(items, desc=label, delay=3, leave=False, disable=None if progress else True)
