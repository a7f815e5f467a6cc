"""Name the cause when an input is outside a model's vocabulary or past its context."""

import bisect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from probes.hooks.calling import call, evaluating, may_rehearse, rehearsal
from probes.hooks.feed import Feed, device_of
from probes.hooks.padding import unmasked


def require_fit(model: nn.Module, feed: Feed) -> None:
    """Refuse tokens that would fail in a way that cannot be explained afterwards, as they do on a GPU."""
    feed, key = feed.whole, ("fits", id(model))
    if key in feed.known or not _is_tokens(feed) or not may_rehearse(model):
        return
    size = getattr(getattr(model, "cfg", None), "d_vocab", 0) if hasattr(model, "hook_dict") else 0
    if size > 0 and not 0 <= (token := _extreme(feed.main)) < size:
        raise ValueError(_outside(token, size))
    has_tables = any(isinstance(module, nn.Embedding) for module in model.modules())
    if has_tables and device_of(model).type != "cpu" and (cause := _misfit(model, feed)):
        raise ValueError(cause)
    feed.known[key] = True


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
        with suppress(Exception), ExitStack() as stack, evaluating(model), rehearsal():
            for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
                stack.enter_context(table.register_forward_pre_hook(_within_table))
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


def _within_table(table: Any, args: Any) -> None:
    # A subclass may take something other than rows, such as the tokens whose positions it numbers.
    if (
        type(table).forward is nn.Embedding.forward
        and args
        and not 0 <= _extreme(args[0]) < table.num_embeddings
    ):
        raise IndexError
