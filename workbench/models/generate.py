"""Greedy decoding, in memory that is bounded by the attention window."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, repeat
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from probes.hooks.limits import require_fit
from probes.hooks.running import Feed, Tokens, device_of, evaluating, forward, logits_of
from workbench.errors import InputError
from workbench.models.base import HookedModel, Site
from workbench.models.gru import HookedGRU
from workbench.models.ring import Ring
from workbench.models.stack import as_tokens
from workbench.models.transformer import HookedTransformer

__all__ = ["GENERATE", "Decoder", "generate", "stream", "with_window"]

GENERATE = -1
"""Marks a place in `given` that the model fills."""
_PIECE = 128
# From a sequence's next tokens to the logits after them.
Reader = Callable[[Tensor], Tensor]


def generate(
    model: nn.Module,
    prompt: Tensor | Sequence[Any] | Tokens,
    steps: int | None = None,
    *,
    given: Tensor | Sequence[Any] | None = None,
    class_tokens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
) -> Int[Tensor, "batch new"]:
    """The tokens that follow `prompt` `[batch, pos]`, each the model's most likely one.

    Ask for a number of `steps`, or pass `given` `[batch, new]`, which comes back with each `GENERATE`
    filled in and its other tokens read as they stand. `class_tokens[c]` is the token that output class c
    is written as; by default c itself. `window` replaces the model's own. Hooks see each position once.

    The prompt may be a `Batch`, or have a `mask` that is False on padding: each row continues as it would
    alone. Any model other than a `HookedTransformer` reads the whole sequence again for each new token.
    """
    if (steps is None) == (given is None):
        raise InputError("generate takes either steps or given")
    if steps is not None and steps < 0:
        raise InputError(f"cannot generate {steps} tokens")
    columns = stream(model, prompt, given=given, class_tokens=class_tokens, window=window, mask=mask)
    if steps == 0:
        return _prompt(model, prompt, mask).main[:, :0]
    return torch.stack(list(islice(columns, steps)), 1)


def stream(
    model: nn.Module,
    prompt: Tensor | Sequence[Any] | Tokens,
    *,
    given: Tensor | Sequence[Any] | None = None,
    class_tokens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
) -> Iterator[Int[Tensor, " batch"]]:
    """`generate`, a position at a time and keeping none of them. Without `given` it never ends."""
    first, feed = _reader(model, window), _prompt(model, prompt, mask)
    cfg: Any = model.cfg if isinstance(model, HookedModel) else None
    if class_tokens is not None:
        class_tokens = _checked(model, class_tokens, "class_tokens")[0]
        if cfg and len(class_tokens) != cfg.d_vocab_out:
            raise InputError(f"class_tokens needs {cfg.d_vocab_out} entries, not {len(class_tokens)}")
    elif cfg and cfg.d_vocab_out > cfg.d_vocab:
        raise InputError(
            f"the model has {cfg.d_vocab_out} classes and {cfg.d_vocab} tokens: pass class_tokens"
        )
    if given is not None:
        given = _checked(model, given, "given", lowest=GENERATE)
        if len(given) != len(feed):
            raise InputError(f"the prompt has {len(feed)} rows and given has {len(given)}")
    if feed.mask is None:
        return _columns(first, feed.main, given, class_tokens)
    # Prompts of each length go together, so that no window or past ever holds padding.
    lengths, order = feed.mask.sum(1).sort(stable=True)
    if not lengths[0]:
        raise InputError("a prompt is all padding; the mask must be true at its real tokens")
    streams = [
        _columns(
            _reader(model, window),
            feed.main[rows][feed.mask[rows]].view(len(rows), -1),
            given if given is None else given[rows],
            class_tokens,
        )
        for rows in order.split(lengths.unique_consecutive(return_counts=True)[1].tolist())
    ]
    back = order.argsort()
    return (torch.cat(parts)[back] for parts in zip(*streams, strict=True))


def _prompt(model: nn.Module, prompt: Any, mask: Tensor | None) -> Feed:
    if isinstance(prompt, Tokens | Mapping):
        feed = Feed.of(prompt, mask)
        prompt, mask = feed.main, feed.mask
    return Feed.of(_checked(model, prompt, "prompt"), mask)


def _reader(model: nn.Module, window: int | None) -> Reader:
    if isinstance(model, HookedModel) and not isinstance(model, HookedGRU):
        return Decoder(model, window).read  # type: ignore[arg-type]
    if window is not None:
        raise InputError("only a HookedTransformer can take another window")
    pieces = []

    def read_again(tokens: Tensor) -> Tensor:
        pieces.append(tokens)
        with evaluating(model):
            logits = logits_of(forward(model, feed := Feed.of(torch.cat(pieces, 1))))
        if logits.shape[:-1] != feed.main.shape:
            raise InputError(
                f"generating needs logits at each position, and the model gives {list(logits.shape)}"
            )
        return logits[:, -1]

    return read_again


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
    read: Reader, prompt: Tensor, given: Tensor | None, class_tokens: Tensor | None
) -> Iterator[Tensor]:
    plan: Any = repeat((None, True))
    if given is not None:
        plan = zip(given.unbind(1), (given == GENERATE).any(0).tolist(), strict=True)
    unread = [prompt]
    for column, is_open in plan:
        if is_open:
            chosen = read(unread[0] if len(unread) == 1 else torch.cat(unread, 1)).argmax(-1)
            chosen = chosen if class_tokens is None else class_tokens[chosen]
            column = chosen if column is None else torch.where(column == GENERATE, chosen, column)
            unread = []
        unread.append(column.unsqueeze(1))
        yield column


def _checked(model: nn.Module, tokens: Any, name: str, lowest: int = 0) -> Int[Tensor, "batch pos"]:
    if isinstance(tokens, list) and len({len(row) for row in tokens if isinstance(row, list)}) > 1:
        raise InputError(f"the rows of {name} differ in length: pad them, and pass mask= as well")
    checked = as_tokens(torch.as_tensor(tokens, device=device_of(model)))
    if not isinstance(model, HookedModel):
        require_fit(model, Feed.of(checked.where(checked != lowest, 0).reshape(-1, 1)), InputError)
    elif ((checked < lowest) | (checked >= model.cfg.d_vocab)).any():
        raise InputError(f"{name} has a token outside the model's vocabulary, 0 to {model.cfg.d_vocab - 1}")
    return checked
