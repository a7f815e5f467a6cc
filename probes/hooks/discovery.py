"""Find the modules that compute attention, by what they do and not by what they are called."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probes.hooks.calling import call, evaluating, rehearsal
from probes.hooks.feed import Feed
from probes.hooks.limits import explained, require_fit
from probes.hooks.padding import unmasked
from probes.hooks.taps import tapped

_FUSED = {"scaled_dot_product_attention", "multi_head_attention_forward"}


def attention_in(model: nn.Module, feed: Feed | None = None) -> dict[str, list[str]]:
    """The path of each module with attention of its own, and the number of each: `[""]` if it has only one.

    Without inputs, the model is tried on a few tokens. If it takes none, its code is read.
    """
    if feed is not None:
        require_fit(model, feed)
        with explained(model, feed):
            return _watched(model, unmasked(feed[:1]))
    for length in (3, 2):
        with suppress(Exception):
            return _watched(model, Feed.of(torch.zeros(1, length, dtype=torch.long)))
    found = [name for name, module in model.named_modules() if _mentions_attention(module)]
    return {name: [""] for name in found if not any(_inside(other, name) for other in found)}


def _inside(path: str, outer: str) -> bool:
    return path != outer and (not outer or path.startswith(f"{outer}."))


def _watched(model: nn.Module, feed: Feed) -> dict[str, list[str]]:
    # For each module's first call, the attention that it saw; a later call cannot be named.
    seen: dict[str, list[Tensor]] = {name: [] for name, _ in model.named_modules()}
    calls = dict.fromkeys(seen, 0)
    owners: dict[int, str] = {}
    everything = []

    def count(name: str, *_: Any) -> None:
        calls[name] += 1

    def note(name: str, z: Tensor) -> None:
        # Inner modules hear of it last. Keeping the tensor keeps its id its own.
        owners[id(z)] = name
        everything.append(z)
        if calls[name] == 1:
            seen[name].append(z)

    with ExitStack() as stack, evaluating(model), rehearsal():
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(count, name)))
                stack.enter_context(tapped(module, ":z", partial(note, name)))
        call(model, feed)
    own = {
        name: [str(n) for n, z in enumerate(all_z) if owners[id(z)] == name] for name, all_z in seen.items()
    }
    return {name: numbers if len(seen[name]) > 1 else [""] for name, numbers in own.items() if numbers}


def _mentions_attention(module: nn.Module) -> bool:
    words = set(_words(module, module.forward, set()))
    has_softmax = "softmax" in words or any(isinstance(child, nn.Softmax) for child in module.children())
    return has_softmax or bool(words & _FUSED) or "Attention" in type(module).__name__


def _words(module: nn.Module, function: Any, read: set[Any]) -> Iterator[str]:
    """The names in a function's code, and in that of the methods and neighbouring functions that it names."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(function) and function not in read:
        read.add(function)
        for name in function.__code__.co_names:
            yield name
            if not hasattr(nn.Module, name):
                yield from _words(module, getattr(type(module), name, function.__globals__.get(name)), read)
