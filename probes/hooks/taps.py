"""Sites inside an attention module that has no hook points, found by watching its torch calls.

This serves Hugging Face models, fused or eager, `nn.MultiheadAttention`, and any module that calls
`scaled_dot_product_attention` or multiplies a softmax by its values.
"""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

TAPS = (":scores", ":pattern", ":v", ":z")
_SOFTMAX = (functional.softmax, torch.softmax, Tensor.softmax)
_MATMUL = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class _Tap(TorchFunctionMode):
    def __init__(self, where: str, function: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self.where, self.function = where, function
        self.after_softmax = self.active = False

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            with self:
                return _explicit_attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            with torch._C.DisableTorchFunction():
                weights = func(*args, **kwargs)[1] if kwargs["need_weights"] else None
            with self:
                return _opened(func)(*args, **kwargs | {"need_weights": False})[0], weights
        if func in _SOFTMAX and args and args[0].ndim == 4:
            self.after_softmax = True
            return self._visit(":pattern", func(self._visit(":scores", args[0]), *args[1:], **kwargs))
        if func in _MATMUL and self.after_softmax:
            self.after_softmax = False
            # TransformerLens's layout, [batch, pos, head, d_head], so that every instrument reads both.
            values = self._visit(":v", args[1].transpose(1, 2)).transpose(1, 2)
            return self._visit(":z", func(args[0], values).transpose(1, 2)).transpose(1, 2)
        return func(*args, **kwargs)

    def _visit(self, where: str, activation: Tensor) -> Tensor:
        edited = self.function(activation) if where == self.where else None
        return activation if edited is None else edited

    def start(self, *_: Any) -> None:
        self.after_softmax, self.active = False, True
        self.__enter__()

    def stop(self, *_: Any) -> None:
        if self.active:
            self.active = False
            self.__exit__(None, None, None)


def _opened(function: Any) -> Any:
    """A copy of a torch function that runs its body, where the original hands itself to the mode whole."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def _explicit_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    # Not minus infinity, which would turn a padding token's empty row into NaN.
    hidden = torch.finfo(scores.dtype).min
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), hidden)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, hidden)
    elif attn_mask is not None:
        scores = (scores + attn_mask).clamp(min=hidden)
    return functional.dropout(scores.softmax(-1), dropout_p) @ value


@contextmanager
def tapped(module: nn.Module, where: str, function: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Call `function` at one of `TAPS` whenever `module` runs."""
    tap = _Tap(where, function)
    # The newest mode sees a call's arguments first and its result last; older functions must go first.
    on_arguments = where in (":scores", ":v")
    try:
        with (
            module.register_forward_pre_hook(tap.start, prepend=on_arguments),
            module.register_forward_hook(tap.stop, always_call=True),
        ):
            yield
    finally:
        tap.stop()
