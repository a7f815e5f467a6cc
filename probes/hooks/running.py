"""Run any model the same way: on its own device, in batches, and with no trace of the padding."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from probes.hooks.calling import all_modules, call, evaluating, logits_of
from probes.hooks.feed import IGNORE, Feed, Inputs, Tokens, as_tensor, device_of, moved, require_module
from probes.hooks.limits import explained, require_fit
from probes.hooks.padding import by_padding, output_shape, padding_of, sees_padding, spread, stripped

__all__ = [
    "IGNORE",
    "Feed",
    "Inputs",
    "Tokens",
    "all_modules",
    "as_tensor",
    "batches",
    "default_batch_size",
    "device_of",
    "evaluating",
    "forward",
    "logits_of",
    "moved",
    "require_module",
    "with_progress",
]

Item = TypeVar("Item")


def forward(model: nn.Module, feed: Feed) -> Any:
    """The model's output, for `logits_of`. A padded sequence gets what it would get alone.

    If padding would change that, sequences of each length run without theirs, and the output is the logits.
    """
    with explained(model, feed):
        if not sees_padding(model, feed):
            return call(model, feed)
        shape = output_shape(model, feed)

        def alone(part: Feed) -> dict[str, torch.Tensor]:
            return {
                "logits": spread(logits_of(call(model, stripped(part))), shape, part, lambda _: part.decoder)
            }

        return by_padding(feed, alone)["logits"]


def batches(model: nn.Module, feed: Feed, batch_size: int | None) -> list[slice]:
    """Cut the sequences into batches; by default, so that the widest activation stays near 100 MB.

    For a model that has to run without padding, a batch also ends where the padding changes.
    """
    require_fit(model, feed)
    if batch_size is None:
        batch_size = default_batch_size(model, feed.length)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    cuts = {*range(0, len(feed), batch_size), len(feed)}
    if sees_padding(model, feed):
        cuts.update(padding_of(feed).unique_consecutive(dim=0, return_counts=True)[1].cumsum(0).tolist())
    return [slice(start, stop) for start, stop in itertools.pairwise(sorted(cuts))]


def default_batch_size(model: nn.Module, length: int) -> int:
    widest = max([4 * length, *(max(weight.shape, default=1) for weight in model.parameters())])
    # A CPU is fastest on what fits its cache, and a GPU on few, large launches.
    tokens = min(2**12, 2**25 // widest) if device_of(model).type == "cpu" else min(2**18, 2**28 // widest)
    return max(1, tokens // length)


def with_progress(items: Sequence[Item], label: str, progress: bool = True) -> Iterator[Item]:
    """A progress bar that appears only once the work has taken a few seconds."""
    yield from tqdm(items, desc=label, delay=3, leave=False, disable=None if progress else True)
