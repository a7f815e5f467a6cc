"""Read and change sites in one layout, `[batch, pos, ...]`, whatever the model and however it steps."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from probes.hooks.positions import Positions, as_index, follows_the_input
from probes.hooks.recording import Recorder, is_step
from probes.hooks.running import Feed, as_tensor, forward, logits_of
from probes.hooks.sites import editable_sites, find_sites

# Gets an activation and the positions that it covers: all of them, or one step of a recurrence.
Change = Callable[[Tensor, slice], Tensor]


class Editor:
    """The sites of one experiment. Use it under `evaluating`."""

    def __init__(
        self, model: nn.Module, sites: str | Iterable[str], feed: Feed, *, only_reads: bool = False
    ) -> None:
        found = (find_sites if only_reads else editable_sites)(model, sites)
        self.model, self._recorder = model, Recorder(model, found)
        pilot = self._recorder(feed[:1])
        self.sites = {site.name: site for site in self._recorder.sites}
        self.examples = {name: self._standard(name, activation) for name, activation in pilot.items()}
        self.aligned = {
            name: follows_the_input(model, self.sites[name], x, feed) for name, x in pilot.items()
        }

    def only_site(self) -> str:
        if len(self.sites) > 1:
            raise ValueError(f"one site is needed here, but {len(self.sites)} match")
        return next(iter(self.sites))

    def _standard(self, name: str, activation: Tensor) -> Tensor:
        if activation.ndim <= 2:
            return activation.reshape(len(activation), 1, -1)
        return activation.movedim(self.sites[name].position_axis, 1)

    def record(self, feed: Feed) -> dict[str, Tensor]:
        return {name: self._standard(name, activation) for name, activation in self._recorder(feed).items()}

    def run(self, feed: Feed, changes: Mapping[str, Change], call: Callable[[], Any] | None = None) -> Tensor:
        """The model's logits under the changes. `call` stands in for the plain forward pass."""
        with ExitStack() as stack:
            for name, change in changes.items():
                stack.enter_context(self.sites[name].attached(self._adapted(name, change, feed)))
            return logits_of(call() if call else forward(self.model, feed))

    def observe(self, feed: Feed) -> tuple[dict[str, Tensor], Tensor]:
        """The activations and the logits of one whole pass."""
        steps: dict[str, list[Tensor]] = {name: [] for name in self.sites}

        def keep(name: str, activation: Tensor, _: slice) -> Tensor:
            steps[name].append(activation.clone())
            return activation

        logits = self.run(feed, {name: partial(keep, name) for name in self.sites})
        return {name: torch.cat(parts, 1) for name, parts in steps.items()}, logits

    def _adapted(self, name: str, change: Change, feed: Feed) -> Callable[[Tensor], Tensor | None]:
        calls = itertools.count()
        time_major, axis = self._recorder.time_major[name], self.sites[name].position_axis

        def apply(activation: Tensor) -> Tensor | None:
            call = next(calls)
            stepwise = is_step(activation, feed) and self.examples[name].shape[1] > 1
            if call and not stepwise:
                return None
            x = activation.transpose(0, 1) if time_major else activation
            x = x.expand(len(feed), *x.shape[1:])
            edited = change(self._standard(name, x), slice(call, call + 1) if stepwise else slice(None))
            edited = (edited.reshape(x.shape) if x.ndim <= 2 else edited.movedim(1, axis)).to(x.dtype)
            return (edited.transpose(0, 1) if time_major else edited).contiguous()

        return apply

    def positions(self, name: str, positions: Positions, feed: Feed) -> Bool[Tensor, "batch pos"]:
        """Mark the chosen positions of a site, leaving out padding."""
        example = self.examples[name]
        grid = (len(feed), example.shape[1])
        real = torch.ones(grid, dtype=torch.bool, device=example.device)
        if feed.mask is not None and self.aligned[name]:
            real = feed.mask.to(example.device)
        if positions is None:
            return real
        if (
            not isinstance(positions, slice)
            and (marks := as_tensor(positions, "positions")).dtype == torch.bool
        ):
            if marks.shape not in (grid, grid[1:]):
                raise ValueError(f"positions has shape {list(marks.shape)}, but {name!r} needs {list(grid)}")
            return real & marks.to(real.device)
        index = as_index(positions, feed, grid[1], self.aligned[name]).to(real.device)
        return real & torch.zeros_like(real).scatter_(1, index, True)

    def n_heads(self, name: str) -> int:
        if self.examples[name].ndim != 4:
            raise ValueError(
                f"{name!r} has no head axis; use a site such as hook_z, or 'path.to.attention:z'"
            )
        return self.examples[name].shape[2]

    def region(
        self, name: str, positions: Positions, heads: int | Sequence[int] | None, feed: Feed
    ) -> Tensor:
        """Mark positions and heads, in a shape that broadcasts against the site's activation."""
        example = self.examples[name]
        chosen = self.positions(name, positions, feed)[(..., *[None] * (example.ndim - 2))]
        if heads is None:
            return chosen
        index, n_heads = as_tensor(heads, "heads").to(example.device), self.n_heads(name)
        if not index.numel() or index.is_floating_point() or index.min() < -n_heads or index.max() >= n_heads:
            raise ValueError(f"heads must be one or more whole numbers from {-n_heads} to {n_heads - 1}")
        return chosen & torch.isin(torch.arange(n_heads, device=example.device), index % n_heads)[:, None]


def overwrite(region: Tensor, values: Tensor) -> Change:
    """The change that writes `values`, which may be shared by all sequences, into a region."""
    return lambda activation, at: torch.where(region[:, at], values[:, at], activation)


def paired(model: nn.Module, base: Any, source: Any, mask: Tensor | None) -> tuple[Feed, Feed]:
    """Two sets of inputs whose positions line up."""
    feeds = Feed.beside(model, base, mask), Feed.beside(model, source, mask)
    if feeds[0].main.shape != feeds[1].main.shape:
        shapes = " and ".join(str(list(feed.main.shape)) for feed in feeds)
        raise ValueError(f"base and source must have the same shape, not {shapes}")
    if any(feed.mask is not None for feed in feeds) and not feeds[0].ends.equal(feeds[1].ends):
        raise ValueError("each base must end at the same position as its source; pad them on the left")
    # One mask cannot tell that a source is longer than its base, but real tokens under the padding can.
    shared, differs = None if mask is None else feeds[0].mask, feeds[0].main != feeds[1].main
    if shared is not None and differs[~shared].any():
        raise ValueError("base and source differ where the mask says padding, so one mask cannot fit both")
    return feeds
