"""Greedy decoding, in memory that is bounded by the attention window."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, repeat, zip_longest
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from probes.hooks.calling import rehearsal
from probes.hooks.limits import require_fit
from probes.hooks.padding import stripped
from probes.hooks.running import Feed, Tokens, device_of, evaluating, forward, logits_of
from probes.hooks.sites import is_edited
from workbench.errors import InputError
from workbench.models.base import HookedModel, Site
from workbench.models.gru import HookedGRU
from workbench.models.ring import Ring
from workbench.models.stack import as_tokens
from workbench.models.transformer import HookedTransformer
from workbench.task import UNSCORED, Batch, prompts_of, scored_targets

__all__ = ["GENERATE", "PiecewiseReader", "generate", "stream", "with_window"]

GENERATE = -1
"""Marks a place in `given` that the model fills."""
_PIECE, _MOST_STEPS = 128, 1024
# From a sequence's next tokens to the logits after them.
Reader = Callable[[Tensor], Tensor]


def generate(
    model: nn.Module,
    prompt: Tensor | Sequence[Any] | Tokens,
    steps: int | None = None,
    *,
    stop: int | Sequence[int] | None = None,
    given: Tensor | Sequence[Any] | None = None,
    class_tokens: Tensor | Sequence[int] | None = None,
    window: int | None = None,
    mask: Tensor | None = None,
) -> Int[Tensor, "batch new"]:
    """The tokens that follow `prompt` `[batch, pos]`, each the model's most likely one.

    Ask for a number of `steps`, for a `stop` token, or both; or pass `given` `[batch, new]`, which comes back
    with each `GENERATE` filled in and its other tokens read as they stand. `class_tokens[c]` is the token
    that output class c is written as; by default c itself. `window` replaces the model's own.

    With `stop`, a row ends at that token, where the model's context is full, or after 1,024 tokens if no
    `steps` are given. The rest of the row holds -100, which `task.decode` leaves out.

    The prompt may be a `Batch`, or have a `mask` that is False on padding: each row continues as it would
    alone. A `Batch` that holds its answers is cut back to its prompts, and by default each gets as many
    tokens as its answer has.

    Inside `probes.edit`, and for any model other than a `HookedTransformer`, the whole sequence is read again
    for each new token, so positions count from the prompt's first. Otherwise hooks see each position once.
    """
    if isinstance(prompt, Batch) and mask is None and given is None:
        mask = prompts_of(prompt, None if class_tokens is None else torch.as_tensor(class_tokens).flatten())
        if mask is not None and steps is None and stop is None:
            return _as_long_as_the_answers(model, prompt, mask, class_tokens, window)
    if (steps is None and stop is None) == (given is None):
        raise InputError("generate takes either steps or given; a stop token may join or replace steps")
    if steps is not None and steps < 0:
        raise InputError(f"cannot generate {steps} tokens")
    if isinstance(stop, str):
        raise InputError(f"stop is a token's number, such as task.vocab.index({stop!r})")
    stops = None if stop is None else torch.as_tensor(stop, device=device_of(model)).flatten()
    columns = _stream(model, prompt, given, class_tokens, window, mask, stops)
    if steps == 0:
        return _prompt(model, prompt, mask).main[:, :0]
    return torch.stack(list(islice(columns, steps or (None if stop is None else _MOST_STEPS))), 1)


def _as_long_as_the_answers(
    model: nn.Module, batch: Batch, prompts: Tensor, class_tokens: Any, window: int | None
) -> Tensor:
    sizes = (scored_targets(batch) != UNSCORED).sum(1, keepdim=True).to(device_of(model))
    sizes = sizes.where(sizes > 0, sizes.max())
    # No token is a stop, but a long prompt may fill the context before another's long answer is done.
    never = torch.zeros_like(sizes[0, :0])
    columns = _stream(model, batch, None, class_tokens, window, prompts, never)
    new = torch.stack(list(islice(columns, int(sizes.max()))), 1)
    return new.where(torch.arange(new.shape[1], device=new.device) < sizes, UNSCORED)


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
    return _stream(model, prompt, given, class_tokens, window, mask, None)


def _stream(
    model: nn.Module, prompt: Any, given: Any, class_tokens: Any, window: int | None, mask: Any, stops: Any
) -> Iterator[Tensor]:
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
    n_classes = cfg.d_vocab_out if cfg else _classes_of(model, feed)
    written = range(n_classes) if class_tokens is None else class_tokens.tolist()
    if n_classes and stops is not None and (stray := [x for x in stops.tolist() if x not in written]):
        raise InputError(f"the stop token {stray[0]} is not one of the {n_classes} that the model can write")

    def columns(read: Reader, tokens: Tensor, given: Tensor | None) -> Iterator[Tensor]:
        endless = _columns(read, tokens, given, class_tokens)
        return endless if stops is None else _until(stops, endless, model, tokens)

    if feed.mask is None:
        return columns(first, feed.main, given)
    # Prompts of each length go together, so that no window or past ever holds padding.
    lengths, order = feed.mask.sum(1).sort(stable=True)
    if not lengths[0]:
        raise InputError("a prompt is all padding; the mask must be true at its real tokens")
    groups = order.split(lengths.unique_consecutive(return_counts=True)[1].tolist())
    streams = [
        columns(
            _reader(model, window),
            feed.main[rows][feed.mask[rows]].view(len(rows), -1),
            given if given is None else given[rows],
        )
        for rows in groups
    ]
    back, ended = order.argsort(), [torch.full_like(rows, UNSCORED) for rows in groups]
    return (
        torch.cat([end if part is None else part for part, end in zip(parts, ended, strict=True)])[back]
        for parts in zip_longest(*streams)
    )


def _until(stops: Tensor, columns: Iterator[Tensor], model: nn.Module, prompt: Tensor) -> Iterator[Tensor]:
    """The columns, until every row has stopped or the model can read no more."""
    ended, length = torch.zeros_like(prompt[:, 0], dtype=torch.bool), prompt.shape[1]
    while not ended.all():
        try:
            column = next(columns)
        except (ValueError, RuntimeError, IndexError, AssertionError):
            # A user's edit may have raised, so try the length alone.
            if length == prompt.shape[1] or _reads(model, prompt[:1, -1:].expand(1, length)):
                raise
            return
        yield column.masked_fill(ended, UNSCORED)
        ended, length = ended | (column[:, None] == stops).any(1), length + 1


def _reads(model: nn.Module, tokens: Tensor) -> bool:
    with suppress(Exception), evaluating(model), rehearsal():
        forward(model, Feed.of(tokens.contiguous()))
        return True
    return False


def _classes_of(model: nn.Module, feed: Feed) -> int:
    """How many logits the model gives. 0 if it fails, which the real pass will report."""
    try:
        with evaluating(model), rehearsal():
            tokens = stripped(feed[:1]).main.repeat(2, 1)
            first, second = logits_of(forward(model, Feed.of(tokens))).float()
    except Exception:
        return 0
    if (first - second).abs().max() > 0.02 * first.abs().max():
        raise InputError("the model mixes sequences, as if it read [pos, batch]: transpose inside it")
    return first.shape[-1]


def _prompt(model: nn.Module, prompt: Any, mask: Tensor | None) -> Feed:
    if isinstance(prompt, Tokens | Mapping):
        feed = Feed.of(prompt, mask)
        prompt, mask = feed.main, feed.mask
    return Feed.of(_checked(model, prompt, "prompt"), mask)


def _reader(model: nn.Module, window: int | None) -> Reader:
    if isinstance(model, HookedModel) and not isinstance(model, HookedGRU):
        decoder = PiecewiseReader(model, window)  # type: ignore[arg-type]
        if not is_edited(model):
            return decoder.read
        model = decoder.model
    elif window is not None:
        raise InputError("only a HookedTransformer can take another window")
    pieces = []

    def read_again(tokens: Tensor) -> Tensor:
        pieces.append(tokens)
        with evaluating(model):
            logits = logits_of(forward(model, feed := Feed.of(torch.cat(pieces, 1))))
        # nanoGPT gives only the last position's logits.
        if logits.shape[:-1] not in (feed.main.shape, (len(feed), 1)):
            raise InputError(
                f"generating needs logits at each position, and the model gives {list(logits.shape)}"
            )
        return logits[:, -1]

    return read_again


class PiecewiseReader:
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
    if isinstance(tokens, Sequence) and any(isinstance(row, str) for row in tokens):
        raise InputError(f"{name} must be token numbers, and not text: pass task.encode(texts)")
    if isinstance(tokens, list) and len({len(row) for row in tokens if isinstance(row, list)}) > 1:
        raise InputError(f"the rows of {name} differ in length: pad them, and pass mask= as well")
    checked = as_tokens(torch.as_tensor(tokens, device=device_of(model)))
    if not isinstance(model, HookedModel):
        require_fit(model, Feed.of(checked.where(checked != lowest, 0).reshape(-1, 1)), InputError)
    elif ((checked < lowest) | (checked >= model.cfg.d_vocab)).any():
        raise InputError(f"{name} has a token outside the model's vocabulary, 0 to {model.cfg.d_vocab - 1}")
    return checked
