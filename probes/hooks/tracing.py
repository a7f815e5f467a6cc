"""Follow the values that a forward pass computes from its input, including those that no module returns."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from probes.hooks import calling
from probes.hooks.running import Feed, logits_of

# Frames that only pass a call along, and so do not say where in the model it was made.
_PLUMBING = ("probes.hooks", "torch.overrides", "torch.nn.functional", "torch._tensor", "torch.functional")
Visit = Callable[["Call", Tensor, Sequence[Any]], Tensor | None]


@dataclass(frozen=True)
class Call:
    """One output of a torch call. `place` is the same on every pass; `count` says which time this is."""

    function: str
    place: Hashable
    count: int


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that depends on the input. `parents` are earlier values, by their number in the trace."""

    call: Call
    shape: torch.Size
    is_float: bool
    parents: tuple[int, ...]
    module: str
    """The innermost module that was running."""


class Watching(TorchFunctionMode):
    """Shows `visit` each tensor that a torch call returns. What it gives back, unless None, replaces it."""

    def __init__(self, model: nn.Module, visit: Visit, functions: frozenset[str] | None = None) -> None:
        super().__init__()
        self.visit, self.functions = visit, functions
        self.paths = {id(module): path for path, module in model.named_modules()}
        self.counts: Counter[Hashable] = Counter()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "").strip("_")
        if self.functions is not None and name not in self.functions:
            return result
        frame: Any = sys._getframe(1)
        while frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            frame = frame.f_back
        line = (
            frame.f_code,
            _span(frame.f_code, frame.f_lasti),
            self.paths.get(id(frame.f_locals.get("self"))),
        )
        # Writing into a slice returns nothing, and changes the tensor.
        outputs, structure = tree_flatten(args[0] if name == "setitem" else result)
        replaced = False
        for index, output in enumerate(outputs):
            if isinstance(output, Tensor):
                place = *line, name, index
                edited = self.visit(Call(name, place, self.counts[place]), output, (args, kwargs))
                self.counts[place] += 1
                if edited is None or edited is output:
                    continue
                if args and output is args[0]:
                    # The call worked in place, so the model may read on without taking its result.
                    output.copy_(edited)
                else:
                    outputs[index], replaced = edited, True
        return tree_unflatten(outputs, structure) if replaced else result


@lru_cache(maxsize=4096)
def _span(code: CodeType, offset: int) -> tuple[int | None, ...]:
    """Where an instruction is in the source. Its offset alone moves as Python specialises the code."""
    return next(islice(code.co_positions(), offset // 2, None))


def trace(model: nn.Module, feed: Feed) -> list[Value]:
    """The values on a path from the input to the logits, in order. Call it under `evaluating`."""
    with torch.inference_mode(False):
        feed = replace(feed, main=feed.main.clone())
    source = Value(Call("input", None, 0), feed.main.shape, feed.main.is_floating_point(), (), "")
    values, running = [source], [""]
    # Each tensor is kept, so that no other can take its id.
    known: dict[int, tuple[int, Tensor, int]] = {id(feed.main): (0, feed.main, feed.main._version)}

    def note(call: Call, output: Tensor, arguments: Sequence[Any]) -> None:
        # `expand_as` and its like take only a shape or a type from their second tensor.
        read = tree_flatten(arguments)[0][
            : 1 if call.function.endswith("_as") or call.function == "to" else None
        ]
        parents = tuple(dict.fromkeys(known[id(x)][0] for x in read if id(x) in known))
        # A padding mask made from the tokens is no path for their content, and nor is a tensor of zeros.
        borrows_shape = call.function.endswith("_like") or call.function.startswith("new_")
        # A call such as `.to` may hand back its argument, which the model still holds under its old name.
        untouched = id(output) in known and known[id(output)][2] == output._version
        if parents and output.dtype != torch.bool and not borrows_shape and not untouched:
            known[id(output)] = len(values), output, output._version
            values.append(Value(call, output.shape, output.is_floating_point(), parents, running[-1]))

    def enter(path: str, *_: Any) -> None:
        running.append(path)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(enter, path)))
                stack.enter_context(module.register_forward_hook(leave))
        with torch.inference_mode(False), torch.no_grad(), Watching(model, note):
            logits = logits_of(calling.call(model, feed))
    return _leading_to(values, known[id(logits)][0]) if id(logits) in known else []


def _leading_to(values: list[Value], last: int) -> list[Value]:
    kept = {last}
    for number in range(last, 0, -1):
        if number in kept:
            kept.update(values[number].parents)
    renumbered = {old: new for new, old in enumerate(sorted(kept))}
    return [
        replace(v, parents=tuple(renumbered[p] for p in v.parents))
        for v in (values[old] for old in renumbered)
    ]


def bottlenecks(values: Sequence[Value]) -> Iterator[int]:
    """The values that every path from the input to the logits goes through, last first."""
    earliest = len(values) - 1
    for number in reversed(range(len(values))):
        if number == earliest:
            yield number
        earliest = min((earliest, *values[number].parents))


@dataclass(frozen=True)
class Opening:
    """Where an inner value is to be shown: at one call, or at every `period` calls from that one on."""

    call: Call
    period: int = 0
    time_major: bool = False

    def matches(self, call: Call) -> bool:
        since = call.count - self.call.count
        return call.place == self.call.place and (since % self.period if self.period else since) == 0


class Opened(nn.Module):
    """A model, as `model`, with some inner values passed through submodules, which makes them sites.

    If the model puts tokens of its own before its input, this takes that many `added` placeholders first, so
    that the input, the sites and the logits all have the same positions.
    """

    def __init__(self, model: nn.Module, openings: Mapping[str, Opening], added: int = 0) -> None:
        super().__init__()
        self.model, self.openings, self.added = model, dict(openings), added
        for name in openings:
            self.add_module(name, nn.Identity())

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Any:
        hooked = [name for name in self.openings if self.get_submodule(name)._forward_hooks]

        def show(call: Call, value: Tensor, _: Any) -> Tensor:
            for name in hooked:
                if (opening := self.openings[name]).matches(call):
                    axis = int(opening.time_major)
                    value = self.get_submodule(name)(value.transpose(0, axis)).transpose(0, axis)
            return value

        functions = frozenset(self.openings[name].call.function for name in hooked)
        with ExitStack() as stack:
            if hooked:
                stack.enter_context(Watching(self.model, show, functions))
            feed = Feed(tokens[:, self.added :], None if mask is None else mask[:, self.added :], {})
            output = calling.call(self.model, feed)
        if self.added and (logits := logits_of(output)).shape[1:-1] == (feed.length,):
            return nn.functional.pad(logits, (0, 0, self.added, 0))
        return output
