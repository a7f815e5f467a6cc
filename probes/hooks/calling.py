"""One call of any model: its mode, the arguments that it takes, and the logits in what it returns."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from probes.hooks.feed import Feed, device_of, require_module

# The names under which models take a padding mask, and its form there. A bare `mask` may mean another thing.
_MASKS: dict[str, Callable[[Tensor], Tensor]] = {
    "attention_mask": Tensor.long,
    "src_key_padding_mask": Tensor.logical_not,
    "key_padding_mask": Tensor.logical_not,
    "mask": Tensor.bool,
}
_rehearsing = ContextVar("rehearsing", default=False)
_calling = ContextVar("calling", default=False)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """The model's modules, with those of a model that a TransformerBridge keeps out of torch's sight."""
    wrapped = getattr(model, "original_model", None)
    return [*model.modules(), *(wrapped.modules() if isinstance(wrapped, nn.Module) else ())]


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """Run plain Python on one device: a compiled graph skips new hooks, and DataParallel splits the batch."""
    require_module(model)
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
    # cuDNN rounds a recurrent module to TF32, and cannot go backward through one in eval mode.
    recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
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
    with _raised(_rehearsing):
        yield


@contextmanager
def _raised(flag: ContextVar[bool]) -> Iterator[None]:
    token = flag.set(True)
    try:
        yield
    finally:
        flag.reset(token)


def is_rehearsal() -> bool:
    return _rehearsing.get()


def may_rehearse(model: nn.Module) -> bool:
    """Whether values can be read here, and this is not a wrapper's own call of the model inside it."""
    return not _calling.get() and _can_read(device_of(model))


def _can_read(device: torch.device) -> bool:
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return not (capturing or device.type == "meta" or torch._C._are_functorch_transforms_active())


def insists_on_mask(model: nn.Module) -> bool:
    """Whether `forward` has a `mask` with no default. What it means by one cannot be told from the name."""
    accepted = _accepted(model)
    return _mask_name(accepted) == "mask" and accepted["mask"].default is inspect.Parameter.empty


def _mask_name(accepted: Mapping[str, inspect.Parameter]) -> str | None:
    return next((name for name in _MASKS if name in accepted), None)


@functools.lru_cache(maxsize=256)
def _parameters(kind: type) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]


def _accepted(model: nn.Module) -> dict[str, inspect.Parameter]:
    """The arguments of `forward`. A wrapper with `**kwargs` and no mask has those of what it wraps."""
    if isinstance(model, torch.jit.ScriptModule):
        return {}
    if (compiled := model._modules.get("_orig_mod")) is not None:
        return _accepted(compiled)
    kind: type = type(model)
    own = dict(inspect.signature(model.forward).parameters if "forward" in vars(model) else _parameters(kind))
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
    if name := _mask_name(accepted):
        if feed.mask is not None:
            keywords[name] = _MASKS[name](feed.mask)
        elif accepted[name].default is inspect.Parameter.empty or (
            name == "attention_mask" and is_rehearsal()
        ):
            # Hugging Face warns of made-up tokens that look like padding.
            keywords[name] = _MASKS[name](feed.main.new_ones(feed.main.shape[:2], dtype=torch.bool))
    mask = feed.mask if "position_ids" in accepted and "position_ids" not in keywords else None
    # With padding on the right, the model's own numbering is right, and it may not start from 0.
    if mask is not None and _can_read(mask.device) and (mask[:, 1:] > mask[:, :-1]).any():
        keywords["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    if "use_cache" in accepted:
        keywords["use_cache"] = False
    with _raised(_calling):
        if not feed.keywords:
            return model(feed.main, **keywords)
        if "input_ids" in keywords and "input_ids" not in accepted:
            return model(keywords.pop("input_ids"), **keywords)
        return model(**keywords)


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
