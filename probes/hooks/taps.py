"""Sites inside attention that has no hook points, found by watching a module's torch calls.

Attention is a call of `scaled_dot_product_attention`, or a softmax whose result multiplies a batch of values
by `matmul`, `bmm` or `einsum`. Every site has TransformerLens's layout, so that instruments read both.
"""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

TAPS = (":scores", ":pattern", ":v", ":z")
_SOFTMAX = (functional.softmax, torch.softmax, Tensor.softmax, torch.special.softmax)
_MATMUL = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)


@dataclass(eq=False)
class _Listener:
    """A function at one of `TAPS`, in the attention of a module's call that has this `number`, or in all."""

    where: str
    number: int | None
    function: Callable[[Tensor], Tensor | None]
    finished: int = 0
    entering: torch.Size | None = None
    tap: "_Tap | None" = None

    def start(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.stop()
        self.finished = 0
        self.entering = next((x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        running = (mode for mode in _get_current_function_mode_stack() if isinstance(mode, _Tap))
        self.tap = next(running, None) or _Tap().__enter__()
        self.tap.listeners.append(self)

    def stop(self, *_: Any) -> None:
        tap, self.tap = self.tap, None
        if tap is not None:
            tap.listeners.remove(self)
            if not tap.listeners:
                tap.__exit__(None, None, None)


class _Tap(TorchFunctionMode):
    """One mode serves all listeners, so that none takes another's work for the model's."""

    def __init__(self) -> None:
        super().__init__()
        self.listeners: list[_Listener] = []
        # The scores of the last softmax, and whether it was visited as a pattern already.
        self.scores: Tensor | None = None
        self.visited = False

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
        if func in _SOFTMAX and args and args[0].ndim in (3, 4):
            self.scores, shape = args[0], args[0].shape
            on_last = (args[1] if len(args) > 1 else kwargs.get("dim")) in (-1, 3)
            # In any other layout, only the product with the values tells which axis is which.
            self.visited = len(shape) == 4 and on_last and (shape[2] == shape[3] or shape[1] != shape[3])
            if self.visited:
                return self._visit(":pattern", func(self._visit(":scores", args[0]), *args[1:], **kwargs))
        elif self.scores is not None and (product := _as_attention(func, args, self.scores)):
            return self._attend(*product)
        return func(*args, **kwargs)

    def _attend(self, weights: Tensor, values: Tensor, axes: list[str]) -> Tensor:
        """The product, where `axes` spells each factor and the result in the letters b, h, q, k and d."""
        scores, self.scores = self.scores, None
        assert scores is not None
        of_weights, of_values, of_result = axes
        merged = "h" not in of_weights
        pattern, values = _arranged(weights, of_weights, "bhqk"), _arranged(values, of_values, "bhkd")
        if merged:
            size = len(scores) if scores.ndim == 4 else self._batch_size(pattern)
            pattern, values = (x[:, 0].unflatten(0, (size, -1)) for x in (pattern, values))
        if not self.visited:
            scores = _arranged(scores.reshape(weights.shape), of_weights, "bhqk").reshape(pattern.shape)
            if (edited := self._visit(":scores", scores)) is not scores:
                # Keep what the model did after its softmax, such as dropout.
                before = scores.softmax(-1)
                pattern = (edited.softmax(-1) * (pattern / before).where(before > 0, 1)).to(pattern)
            pattern = self._visit(":pattern", pattern)
        values = self._visit(":v", values.transpose(1, 2)).transpose(1, 2)
        z = self._visit(":z", (pattern @ values).transpose(1, 2)).transpose(1, 2)
        for listener in self.listeners:
            listener.finished += 1
        z = z.flatten(0, 1) if merged else z
        return _arranged(z, "bqd" if merged else "bhqd", of_result).contiguous()

    def _batch_size(self, pattern: Tensor) -> int:
        """The sequences in a pattern that may hold each one's heads as further rows."""
        entering, n_queries = self.listeners[-1].entering or pattern.shape, pattern.shape[2]
        time_major = len(entering) > 1 and entering[0] == n_queries != entering[1] and len(entering) == 3
        size = entering[time_major]
        return size if len(pattern) % size == 0 else len(pattern)

    def _visit(self, where: str, activation: Tensor) -> Tensor:
        for listener in self.listeners:
            if listener.where == where and listener.number in (None, listener.finished):
                activation = activation if (edited := listener.function(activation)) is None else edited
        return activation


def _arranged(x: Tensor, axes: str, wanted: str) -> Tensor:
    """Reorder named axes, and add those that are missing."""
    missing = "".join(axis for axis in wanted if axis not in axes)
    return x[(..., *[None] * len(missing))].permute([(axes + missing).index(axis) for axis in wanted])


def _as_attention(func: Any, args: Any, scores: Tensor) -> tuple[Tensor, Tensor, list[str]] | None:
    """The weights, the values and their axes, if this call mixes values by the softmax of `scores`."""
    if func in _MATMUL and len(args) == 2:
        weights, values = args
        # A model may drop a key that only soaks up attention.
        fits = weights.numel() == scores.numel() or (
            scores.ndim == 4 and weights.shape[:3] == scores.shape[:3]
        )
        if fits and weights.ndim == values.ndim in (3, 4):
            return weights, values, [("b", "bh")[weights.ndim - 3] + axes for axes in ("qk", "kd", "qd")]
    elif func is torch.einsum and isinstance(args[0], str) and args[0].count(",") == 1 and "->" in args[0]:
        factors = list(args[1] if len(args) == 2 else args[1:])
        leading = "01"[: scores.ndim - len(args[0].partition(",")[0].replace(" ", "").replace("...", ""))]
        *terms, result = args[0].replace(" ", "").replace("...", leading).replace("->", ",").split(",")
        for order in (1, -1):
            (weights, values), (mixing, mixed) = factors[::order], terms[::order]
            shared = [axis for axis in mixing if axis in mixed and axis in result]
            own = [axis for axis in mixing if axis not in mixed and axis in result]
            summed = [axis for axis in mixing if axis in mixed and axis not in result]
            width = [axis for axis in mixed if axis not in mixing and axis in result]
            counts = len(shared + own) + 1 == len(mixing) == weights.ndim, len(mixed) == len(shared) + 2
            if weights.shape == scores.shape and shared and own and summed and width and all(counts):
                letters = "bqkd" if weights.ndim == 3 else "bhqkd"
                spelling = str.maketrans("".join(shared + own + summed + width), letters)
                return weights, values, [term.translate(spelling) for term in (mixing, mixed, result)]
    return None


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
def tapped(
    module: nn.Module, where: str, function: Callable[[Tensor], Tensor | None], number: int | None = None
) -> Iterator[None]:
    """Call `function` at one of `TAPS` in all of a module's attention, or in that of one `number`."""
    listener = _Listener(where, number, function)
    try:
        with (
            module.register_forward_pre_hook(listener.start, with_kwargs=True),
            module.register_forward_hook(listener.stop, always_call=True),
        ):
            yield
    finally:
        listener.stop()
