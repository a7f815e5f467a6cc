"""One forward pass that records some sites, batch first, and stops after the last of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from probes.hooks.calling import may_rehearse
from probes.hooks.limits import require_fit
from probes.hooks.padding import Sides, by_padding, sees_padding, spread, stripped, try_sites, unmasked
from probes.hooks.positions import feed_at, growing_axes
from probes.hooks.running import Feed, forward
from probes.hooks.sites import NamedSite, never_fired
from probes.hooks.taps import TAPS


class _Finished(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own fallbacks might swallow."""


def _alike(x: Tensor, y: Tensor) -> bool:
    x, y = (one.float().nan_to_num(0, 0, 0).clamp(-1e3, 1e3) for one in (x, y))
    return bool((x - y).norm() <= 0.05 * x.norm())


class Recorder:
    """Records the same sites for batch after batch, and learns their layouts. Call it under `evaluating`."""

    def __init__(self, model: nn.Module, sites: Sequence[NamedSite]) -> None:
        self.model, self.sites = model, list(sites)
        self._names = tuple(site.name for site in sites)
        self.time_major: dict[str, bool] = {}
        # Sites with a row for each token, and those without positions, which may fire once a step.
        self.flat: set[str] = set()
        self.stepwise: set[str] = set()
        self._padded: dict[str, Tensor] = {}

    def sees_padding(self, feed: Feed) -> bool:
        """Whether padding would change the model's output or these sites."""
        try_sites(self.model, feed, self._names, self._record)
        return sees_padding(self.model, feed)

    def __call__(self, feed: Feed) -> dict[str, Tensor]:
        require_fit(self.model, feed)
        self._require_batch_before_heads(feed.whole)
        if not self.sees_padding(feed):
            return self._record(feed)
        self._padded = self._padded or self._record(unmasked(feed[:1]))

        def alone(part: Feed) -> dict[str, Tensor]:
            recorded = self._record(stripped(part))
            for site in self.sites:
                x, like = recorded[site.name], self._padded[site.name]
                recorded[site.name] = spread(x, like.shape, part, self.sides(site, part, like))
            return recorded

        return by_padding(feed, alone)

    def _require_batch_before_heads(self, whole: Feed) -> None:
        """Shapes cannot tell `[heads × batch]` from `[batch × heads]`, but two copies of a sequence can."""
        inner, key = [s for s in self.sites if s.option in TAPS], ("heads", id(self.model), self._names)
        if not inner or len(whole) < 2 or key in whole.known or not may_rehearse(self.model):
            return
        mixed, recorder = [], Recorder(self.model, inner)
        # Any other fault will show in the real pass, and so would a hook that needs the whole batch.
        with suppress(Exception):
            rows = torch.tensor([0, *[len(whole) - 1] * (1 + (len(whole) == 3)), 0], device=whole.main.device)
            seen = recorder._record(whole[rows])
            differing = [name for name, x in seen.items() if not _alike(x[0], x[-1])]
            # Copies differ under a hook that adds noise too, but then so do two passes.
            again = recorder._record(whole[rows]) if differing else {}
            mixed = [name for name in differing if again[name].equal(seen[name])]
        if mixed:
            raise ValueError(
                f"site {mixed[0]!r} stacks its heads before its sequences, so they cannot be told apart: "
                "give the attention the layout [batch, head, query, key], or pass one sequence at a time"
            )
        whole.known[key] = True

    def sides(self, site: NamedSite, feed: Feed, like: Tensor) -> Sides:
        return lambda axis: feed_at(self.model, site, like, feed, keys=site.is_attention and axis == 3)

    def _record(self, feed: Feed) -> dict[str, Tensor]:
        if not self.time_major and len(feed) > 1 and any(site.may_be_time_major for site in self.sites):
            # With one sequence, no other axis can pass for the batch's.
            self._record(feed[:1])
        raw = self._raw(feed)
        for number, site in enumerate(self.sites):
            if site.name not in self.time_major:
                self.time_major[site.name] = self._is_time_major(site, raw[site.name], feed)
                # A convolution has its channels before its positions, and some modules their heads.
                later = site.may_be_time_major and feed.length in raw[site.name].shape[2:]
                if later and (axis := min(growing_axes(self.model, site, feed), default=1)) > 1:
                    self.sites[number] = replace(site, found_axis=axis)
                    self.stepwise.discard(site.name)
        return {name: self.batch_first(name, activation, feed) for name, activation in raw.items()}

    def _raw(self, feed: Feed) -> dict[str, Tensor]:
        calls: dict[str, list[Tensor]] = {}

        def record(site: NamedSite, activation: Tensor) -> None:
            name = site.name
            if name not in calls and name not in self.time_major:
                self._classify(site, activation, feed)
            if name in calls and name not in self.stepwise:
                return
            calls.setdefault(name, [])
            if len(calls) == len(self.sites) and not self.stepwise:
                calls[name].append(activation)
                raise _Finished
            # Later layers may work in place.
            calls[name].append(activation.clone())

        with ExitStack() as stack, suppress(_Finished):
            for site in self.sites:
                stack.enter_context(site.attached(partial(record, site)))
            forward(self.model, feed)

        for site in self.sites:
            if site.name not in calls and (not site.from_pattern or not calls):
                raise never_fired(site.name)
        self.sites = [site for site in self.sites if site.name in calls]
        return {site.name: self._join(site, calls[site.name], feed) for site in self.sites}

    def _classify(self, site: NamedSite, activation: Tensor, feed: Feed) -> None:
        size, length = len(feed), feed.length
        if activation.ndim == 2 and len(activation) != size and len(activation) in (length, size * length):
            self.flat.add(site.name)
        elif length > 1 and (activation.ndim == 2 or activation.shape[:-1] == (size, 1)):
            self.stepwise.add(site.name)

    def _is_time_major(self, site: NamedSite, activation: Tensor, feed: Feed) -> bool:
        if site.name in self.flat:
            # Two copies of a sequence tell whether the rows go by position first.
            twice = feed[torch.zeros(2, dtype=torch.long, device=feed.main.device)]
            rows, length = self._raw(twice)[site.name].float(), feed.length
            if len(rows) != 2 * length:
                return False
            return bool((rows[::2] - rows[1::2]).norm() < (rows[:length] - rows[length:]).norm())
        return site.may_be_time_major and activation.ndim > 2 and len(activation) > activation.shape[1] == 1

    def _one_step(self, name: str, x: Tensor, feed: Feed) -> Tensor:
        """A lone position of a time-major module, whose layout one sequence could not show, batch first."""
        lone = (name in self.stepwise or feed.length == 1) and x.shape[:-1] == (1, len(feed))
        return x.transpose(0, 1) if lone and not self.time_major.get(name) else x

    def _join(self, site: NamedSite, steps: list[Tensor], feed: Feed) -> Tensor:
        if (len(steps) == 1 and not site.fires_each_step) or any(x.shape != steps[0].shape for x in steps):
            return steps[0]
        steps = [self._one_step(site.name, x, feed) for x in steps]
        return torch.stack(steps, 1) if steps[0].ndim == 2 else torch.cat(steps, 1)

    def batch_first(self, name: str, activation: Tensor, feed: Feed) -> Tensor:
        size, activation = len(feed), self._one_step(name, activation, feed)
        if name in self.flat:
            grid = (feed.length, -1) if self.time_major[name] else (-1, feed.length)
            activation = activation.unflatten(0, grid)
        if self.time_major[name]:
            activation = activation.transpose(0, 1)
        if activation.shape[:1] == (1,):
            return activation.expand(size, *activation.shape[1:])
        if activation.shape[:1] != (size,):
            shape = list(activation.shape)
            raise ValueError(f"site {name!r} has no batch axis: its shape is {shape} for {size} inputs")
        return activation

    def as_it_came(self, name: str, edited: Tensor, activation: Tensor) -> Tensor:
        """The reverse of `batch_first`. What all sequences shared comes back with a row for each."""
        edited = edited.transpose(0, 1) if self.time_major[name] else edited
        same_size = edited.numel() == activation.numel()
        return (edited.reshape(activation.shape) if same_size else edited).contiguous()
