"""Read and change sites in one layout, `[batch, pos, ...]`, whatever the model and however it steps."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes.hooks.padding import gathered, padding_of, sees_padding, spread, stripped
from probes.hooks.positions import Positions, as_marks, feed_at, grows, resolved
from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, as_tensor, forward, logits_of, moved
from probes.hooks.sites import editable_sites, find_sites

# Gets an activation and the positions that it covers: all of them, or one step of a recurrence.
Change = Callable[[Tensor, slice], Tensor]
Units = int | Sequence[int] | Tensor | None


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
        self._pilot = pilot
        base, source = feed.mask, feed.source_mask
        longer = base is not None and source is not None and (source > base).any()
        if longer and any(site.is_attention for site in self.sites.values()):
            raise ValueError("a longer source's pattern would attend to its base's padding; patch z instead")
        self.aligned = {name: self.feed_at(name, feed) is feed for name in pilot}

    def feed_at(self, name: str, feed: Feed, keys: bool = False) -> Feed | None:
        """The tokens and mask of a site's positions, or of a pattern's keys; see `positions.feed_at`."""
        return feed_at(self.model, self.sites[name], self._pilot[name], feed, keys)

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
        alone = bool(changes) and sees_padding(self.model, feed)
        if alone and len(padding_of(feed).unique(dim=0)) > 1:
            raise ValueError("padding changes this model's output; edit sequences of one length at a time")
        with ExitStack() as stack:
            for name, change in changes.items():
                stack.enter_context(self.sites[name].attached(self._adapted(name, change, feed, alone)))
            return logits_of(call() if call else forward(self.model, feed))

    def observe(self, feed: Feed) -> tuple[dict[str, Tensor], Tensor]:
        """The activations and the logits of one whole pass."""
        if self._recorder.sees_padding(feed):
            return self.record(feed), self.run(feed, {})
        steps: dict[str, list[Tensor]] = {name: [] for name in self.sites}

        def keep(name: str, activation: Tensor, _: slice) -> Tensor:
            steps[name].append(activation.clone())
            return activation

        logits = self.run(feed, {name: partial(keep, name) for name in self.sites})
        return {name: torch.cat(parts, 1) for name, parts in steps.items()}, logits

    def _adapted(
        self, name: str, change: Change, feed: Feed, alone: bool
    ) -> Callable[[Tensor], Tensor | None]:
        """`change` as the model calls it. If that runs `alone`, without padding, the padding is put back."""
        recorder, site, calls = self._recorder, self.sites[name], itertools.count()
        stepwise = name in recorder.stepwise and self.examples[name].shape[1] > 1
        seen, places = stripped(feed) if alone else feed, list(range(self.examples[name].shape[1]))
        if alone and stepwise and (own := self.feed_at(name, feed)) and own.mask is not None:
            places = own.mask[0].nonzero()[:, 0].tolist()

        def edit(x: Tensor, at: slice) -> Tensor:
            edited = change(self._standard(name, x), at).to(x.dtype)
            return edited.reshape(x.shape) if x.ndim <= 2 else edited.movedim(1, site.position_axis)

        def apply(activation: Tensor) -> Tensor | None:
            call = next(calls)
            if call and not stepwise:
                return None
            x = recorder.batch_first(name, activation, seen)
            if stepwise:
                edited = edit(x, slice(places[call], places[call] + 1))
            elif alone:
                sides = recorder.sides(site, feed, self._pilot[name])
                edited = edit(spread(x, self._pilot[name].shape, feed, sides), slice(None))
                edited = gathered(edited, x.shape, feed, sides)
            else:
                edited = edit(x, slice(None))
            return recorder.as_it_came(name, edited, activation)

        return apply

    def positions(self, name: str, positions: Positions, feed: Feed) -> Bool[Tensor, "batch pos"]:
        """Mark the chosen positions of a site, leaving out padding."""
        example = self.examples[name]
        grid = (len(feed), example.shape[1])
        real = torch.ones(grid, dtype=torch.bool, device=example.device)
        own = self.feed_at(name, feed)
        if own is not None and own.mask is not None:
            real = own.mask.to(example.device)
        if own is feed and feed.source_mask is not None:
            real = real & feed.source_mask.to(real.device)
        if positions is None:
            return real
        chosen = resolved(positions, feed)
        if isinstance(chosen, Tensor) and chosen.dtype == torch.bool and chosen.shape[-1:] == (feed.length,):
            chosen = nn.functional.pad(chosen, (self.added(name, feed), 0))
        return real & as_marks(chosen, own or feed, grid[1], own is not None).to(real.device)

    def added(self, name: str, feed: Feed) -> int:
        """How many positions of its own, such as a CLS token, the model has put before the input's."""
        extra = self.examples[name].shape[1] - feed.length
        return extra if extra > 0 and grows(self.model, self.sites[name], feed) else 0

    def n_heads(self, name: str) -> int:
        if self.examples[name].ndim != 4:
            raise ValueError(
                f"{name!r} has no head axis; use a site such as hook_z, or 'path.to.attention:z'"
            )
        return self.examples[name].shape[2]

    def region(
        self, name: str, positions: Positions, heads: Units, feed: Feed, neurons: Units = None
    ) -> Tensor:
        """Mark positions, heads and neurons, in a shape that broadcasts against the site's activation."""
        example = self.examples[name]
        chosen = self.positions(name, positions, feed)[(..., *[None] * (example.ndim - 2))]
        if heads is not None:
            size = self.n_heads(name)
            marks = torch.isin(torch.arange(size), unit_numbers(heads, size, "head", name))
            chosen = chosen & moved(marks, example.device)[:, None]
        if neurons is not None:
            size = self.n_neurons(name)
            marks = torch.isin(torch.arange(size), unit_numbers(neurons, size, "neuron", name))
            chosen = chosen & moved(marks, example.device)
        return chosen

    def n_neurons(self, name: str) -> int:
        if self.sites[name].is_attention:
            raise ValueError(f"{name!r} is attention and has no neurons; use a site such as mlp.hook_post")
        return self.examples[name].shape[-1]


def unit_numbers(given: Units, size: int, what: str, site: str) -> Int[Tensor, " unit"]:
    """Heads or neurons, counted from 0, on the CPU."""
    index = as_tensor(given, f"{what}s").cpu()
    rule = f"{what}s must be one or more whole numbers from {-size} to {size - 1}"
    if not index.numel() or index.ndim > 1 or index.is_floating_point() or index.dtype == torch.bool:
        raise ValueError(rule)
    if (outside := index[(index < -size) | (index >= size)]).numel():
        raise ValueError(f"{site!r} has no {what} {int(outside[0])}: {rule}")
    return index.flatten().long() % size


def overwrite(region: Tensor, values: Tensor) -> Change:
    """The change that writes `values`, which may be shared by all sequences, into a region."""
    return lambda activation, at: torch.where(region[:, at], values[:, at], activation)


def require_same_decoders(base: Feed, source: Feed) -> None:
    sides = [side for side in (base.decoder, source.decoder) if side is not None]
    real = [torch.ones_like(x.main, dtype=torch.bool) if x.mask is None else x.mask for x in sides]
    if real and not real[0].equal(real[-1]):
        raise ValueError("the decoder's inputs must have the same length and padding in base and source")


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
    real = [x.main.new_ones(len(x), x.length).bool() if x.mask is None else x.mask for x in feeds]
    # Where a source is padding it has nothing to give.
    source_mask = None if real[0].equal(real[1]) else real[1]
    return replace(feeds[0], source_mask=source_mask, latents=feeds[0].latents + feeds[1].latents), feeds[1]
