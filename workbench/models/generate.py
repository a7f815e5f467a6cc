"""Greedy decoding, in memory that is bounded by the attention window."""

import copy
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from workbench.errors import InputError
from workbench.models.base import Site
from workbench.models.ring import Ring
from workbench.models.transformer import HookedTransformer

__all__ = ["GENERATE", "Decoder", "generate", "stream", "with_window"]

GENERATE = -1
"""Marks a place in `given` that the model fills."""
_PIECE = 128


def generate(
    model: HookedTransformer,
    prompt: Tensor | Sequence[Any],
    steps: int | None = None,
    *,
    given: Tensor | Sequence[Any] | None = None,
    class_tokens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
) -> Int[Tensor, "batch new"]:
    """The tokens that follow `prompt` `[batch, pos]`, each the model's most likely one.

    Ask for a number of `steps`, or pass `given` `[batch, new]`, which comes back with each `GENERATE`
    filled in and its other tokens read as they stand. `class_tokens[c]` is the token that output class c
    is written as; by default c itself. `window` replaces the model's own. Hooks see each position once.
    """
    if (steps is None) == (given is None):
        raise InputError("generate takes either steps or given")
    if steps is not None and steps < 0:
        raise InputError(f"cannot generate {steps} tokens")
    columns = stream(model, prompt, given=given, class_tokens=class_tokens, window=window)
    return torch.stack(list(islice(columns, steps)), 1) if steps != 0 else model.to_tokens(prompt)[:, :0]


def stream(
    model: HookedTransformer,
    prompt: Tensor | Sequence[Any],
    *,
    given: Tensor | Sequence[Any] | None = None,
    class_tokens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
) -> Iterator[Int[Tensor, " batch"]]:
    """`generate`, a position at a time and keeping none of them. Without `given` it never ends."""
    decoder, prompt = Decoder(model, window), _checked(model, prompt, "prompt")
    cfg = model.cfg
    if class_tokens is not None:
        class_tokens = _checked(model, class_tokens, "class_tokens")[0]
        if len(class_tokens) != cfg.d_vocab_out:
            raise InputError(f"class_tokens needs {cfg.d_vocab_out} entries, not {len(class_tokens)}")
    elif cfg.d_vocab_out > cfg.d_vocab:
        raise InputError(
            f"the model has {cfg.d_vocab_out} classes and {cfg.d_vocab} tokens: pass class_tokens"
        )
    if given is not None:
        given = _checked(model, given, "given", lowest=GENERATE)
        if len(given) != len(prompt):
            raise InputError(f"the prompt has {len(prompt)} rows and given has {len(given)}")
    return _columns(decoder, prompt, given, class_tokens)


class Decoder:
    """Reads a sequence piece by piece, and keeps only the keys and values inside the window."""

    def __init__(self, model: HookedTransformer, window: int | None = None) -> None:
        if not isinstance(model, HookedTransformer) or not model.cfg.causal:
            raise InputError("only a causal HookedTransformer can generate")
        self.model = model if window is None else with_window(model, window)
        self._past = self.model.new_cache()
        self._ring: Ring | None = None
        self._hook_tables = [
            table for part in model.modules() for table in (part._forward_hooks, part._forward_pre_hooks)
        ]

    def read(self, tokens: Int[Tensor, "batch new"]) -> Float[Tensor, "batch classes"]:
        """The logits after the last of these tokens."""
        if tokens.shape[1] == 1 and not any(self._hook_tables):
            if self._ring is None and Ring.fits(self.model, self._past):
                self._ring = Ring(self.model, self._past)
            if self._ring is not None:
                return self._ring.step(tokens[:, 0])
        if self._ring is not None:
            self._past, self._ring = self._ring.past(), None
        # Scores take queries × keys of memory, so under a window a long prompt goes in by pieces.
        # Hooks get it whole, so that they can index its positions.
        whole = self.model.cfg.window is None or any(self._hook_tables)
        with torch.no_grad():
            for piece in [tokens] if whole else tokens.split(_PIECE, 1):
                logits: Tensor = self.model(piece, past=self._past)
        return logits[:, -1]


def with_window(model: HookedTransformer, window: int) -> HookedTransformer:
    """The same model under another window. It shares the original's weights and hooks."""
    cfg = model.cfg.replace(window=window)

    def view(module: nn.Module) -> Any:
        if isinstance(module, Site):
            return module
        twin: Any = copy.copy(module)
        twin._modules = {name: view(child) for name, child in module.named_children()}
        if hasattr(twin, "cfg"):
            twin.cfg = cfg
        return twin

    windowed: HookedTransformer = view(model)
    windowed.setup()
    return windowed


def _columns(
    decoder: Decoder, prompt: Tensor, given: Tensor | None, class_tokens: Tensor | None
) -> Iterator[Tensor]:
    plan: Any = repeat((None, True))
    if given is not None:
        plan = zip(given.unbind(1), (given == GENERATE).any(0).tolist(), strict=True)
    unread = [prompt]
    for column, is_open in plan:
        if is_open:
            chosen = decoder.read(unread[0] if len(unread) == 1 else torch.cat(unread, 1)).argmax(-1)
            chosen = chosen if class_tokens is None else class_tokens[chosen]
            column = chosen if column is None else torch.where(column == GENERATE, chosen, column)
            unread = []
        unread.append(column.unsqueeze(1))
        yield column


def _checked(model: HookedTransformer, tokens: Any, name: str, lowest: int = 0) -> Int[Tensor, "batch pos"]:
    checked = model.to_tokens(tokens)
    if checked.min() < lowest or checked.max() >= model.cfg.d_vocab:
        raise InputError(f"{name} has a token outside the model's vocabulary, 0 to {model.cfg.d_vocab - 1}")
    return checked
