"""Name the cause when an input is outside a model's vocabulary or past its context."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from probes.hooks.calling import call, evaluating, may_rehearse, rehearsal
from probes.hooks.feed import Feed, device_of, moved
from probes.hooks.padding import unmasked


class _CheckedLookups(TorchFunctionMode):
    """On a GPU, a row outside a table is an assert that only a restart clears.

    Inside this block such a row is moved into the table, and the block ends with the CPU's `IndexError`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._strayed: list[Tensor] = []

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            args = (self._within(args[1], args[0], 0), *args[1:])
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[0].ndim:
            args = (args[0], self._within(args[0], args[1], -len(args[0])))
        return func(*args, **kwargs or {})

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)
        if raised[0] is None and self._strayed and torch.stack(self._strayed).any():
            raise IndexError("index out of range in an embedding")

    def _within(self, table: Tensor, rows: Tensor, lowest: int) -> Tensor:
        if table.is_cpu or table.is_meta or rows.dtype not in (torch.int32, torch.int64):
            return rows
        inside = rows.clamp(lowest, len(table) - 1)
        self._strayed.append(moved((inside != rows).any(), table.device))
        return inside


def require_fit(model: nn.Module, feed: Feed, error: type[ValueError] = ValueError) -> None:
    """Refuse tokens that would fail in a way that cannot be explained afterwards, as they do on a GPU."""
    feed, key = feed.whole, ("fits", id(model))
    if key in feed.known or not _is_tokens(feed) or not may_rehearse(model):
        return
    if size := _stated_vocabulary(model):
        require_tokens(feed.main, size, error)
    if _may_assert(model) and (cause := _misfit(model, feed)):
        raise error(cause)
    feed.known[key] = True


def require_tokens(tokens: Tensor, size: int, error: type[ValueError]) -> None:
    if not 0 <= (token := _extreme(tokens)) < size:
        raise error(_outside(token, size))


@contextmanager
def guarded(model: nn.Module, feed: Feed, error: type[ValueError]) -> Iterator[None]:
    """`require_fit`, for a block that may give the model something other than the feed as it stands."""
    if _may_assert(model):
        with explained(model, feed), _CheckedLookups():
            yield
    else:
        if device_of(model).type != "cpu":
            require_fit(model, feed, error)
        yield


def _stated_vocabulary(model: nn.Module) -> int:
    return max(getattr(getattr(model, "cfg", None), "d_vocab", 0), 0) if hasattr(model, "hook_dict") else 0


def _may_assert(model: nn.Module) -> bool:
    """Whether the model is off the CPU, with tables whose sizes only running it can show."""
    has_tables = any(isinstance(module, nn.Embedding) for module in model.modules())
    return device_of(model).type != "cpu" and (has_tables or not _stated_vocabulary(model))


@contextmanager
def explained(model: nn.Module, feed: Feed) -> Iterator[None]:
    """Turn the error that such an input causes inside the model into one line."""
    try:
        yield
    except (IndexError, RuntimeError, AssertionError) as error:
        if _is_tokens(feed) and may_rehearse(model) and (cause := _misfit(model, feed)):
            raise ValueError(cause) from error
        raise


def _is_tokens(feed: Feed) -> bool:
    return feed.main.ndim == 2 and not feed.main.is_floating_point() and not feed.main.is_meta


def _extreme(tokens: Tensor) -> int:
    lowest, highest = torch.stack([tokens.min(), tokens.max()]).tolist()
    return int(lowest if lowest < 0 else highest)


def _outside(token: int, size: int) -> str:
    return f"token {token} is outside the model's vocabulary, 0 to {size - 1}; check the numbering"


def _misfit(model: nn.Module, feed: Feed) -> str | None:
    """Try the model on the largest token and on fewer positions, since it may not state its limits."""
    row, token = unmasked(feed[:1]), _extreme(feed.main)

    def fails(token: int, length: int) -> bool:
        keywords = {
            name: x[:, :length] if x.shape == row.main.shape else x for name, x in row.keywords.items()
        }
        main = torch.full_like(row.main[:, :length], token)
        keywords = {name: main if x is row.main or name == "input_ids" else x for name, x in keywords.items()}
        with suppress(Exception), _CheckedLookups(), evaluating(model), rehearsal():
            call(model, Feed(main, None, keywords))
            return False
        return True

    # Some models give their padding token, often 0 or 1, no position.
    plain = next((plain for plain in (2, 0) if not fails(plain, 1) or not fails(plain, feed.length)), None)
    if plain is None:
        return None
    if fails(plain, feed.length):
        limit = bisect.bisect(range(1, feed.length), False, key=lambda length: fails(plain, length))
        cause = f"the input has {feed.length} positions, and the model takes at most {limit}; shorten it"
        # One position may pass by broadcasting, in a model that takes only one length.
        return cause if limit > 1 else None
    if fails(token, feed.length):
        return _outside(
            token, bisect.bisect(range(2**24), False, key=lambda other: fails(other, feed.length))
        )
    return None
