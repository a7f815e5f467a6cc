"""One forward pass that records some sites, batch first, and stops after the last of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from probes.hooks.limits import require_fit
from probes.hooks.padding import Sides, by_padding, sees_padding, spread, stripped, unmasked
from probes.hooks.positions import feed_at
from probes.hooks.running import Feed, forward
from probes.hooks.sites import Site, never_fired


class _Finished(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own fallbacks might swallow."""


class Recorder:
    """Records the same sites for batch after batch, and learns their layouts. Call it under `evaluating`."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self.model, self.sites = model, list(sites)
        self.time_major: dict[str, bool] = {}
        # Sites with a row for each token, and those without positions, which may fire once a step.
        self.flat: set[str] = set()
        self.stepwise: set[str] = set()
        self._padded: dict[str, Tensor] = {}

    def __call__(self, feed: Feed) -> dict[str, Tensor]:
        require_fit(self.model, feed)
        if not sees_padding(self.model, feed):
            return self._record(feed)
        self._padded = self._padded or self._record(unmasked(feed[:1]))

        def alone(part: Feed) -> dict[str, Tensor]:
            recorded = self._record(stripped(part))
            for site in self.sites:
                like = self._padded[site.name]
                recorded[site.name] = spread(
                    recorded[site.name], like.shape, part, self.sides(site, part, like)
                )
            return recorded

        return by_padding(feed, alone)

    def sides(self, site: Site, feed: Feed, like: Tensor) -> Sides:
        return lambda axis: feed_at(self.model, site, like, feed, keys=site.is_attention and axis == 3)

    def _record(self, feed: Feed) -> dict[str, Tensor]:
        raw = self._raw(feed)
        for site in self.sites:
            if site.name not in self.time_major:
                self.time_major[site.name] = self._is_time_major(site, raw[site.name], feed)
        return {name: self.batch_first(name, activation, feed) for name, activation in raw.items()}

    def _raw(self, feed: Feed) -> dict[str, Tensor]:
        calls: dict[str, list[Tensor]] = {}

        def record(site: Site, activation: Tensor) -> None:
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
        return {site.name: _join(site, calls[site.name]) for site in self.sites}

    def _classify(self, site: Site, activation: Tensor, feed: Feed) -> None:
        size, length = len(feed), feed.length
        if activation.ndim == 2 and len(activation) != size and len(activation) in (length, size * length):
            self.flat.add(site.name)
        elif length > 1 and (activation.ndim == 2 or activation.shape[:-1] == (size, 1)):
            self.stepwise.add(site.name)

    def _is_time_major(self, site: Site, activation: Tensor, feed: Feed) -> bool:
        size, length = len(feed), feed.length
        if site.name in self.flat:
            # Two copies of a sequence tell whether the rows go by position first.
            twice = self._raw(feed[torch.zeros(2, dtype=torch.long, device=feed.main.device)])[
                site.name
            ].float()
            if len(twice) != 2 * length:
                return False
            return bool((twice[::2] - twice[1::2]).norm() < (twice[:length] - twice[length:]).norm())
        swapped = activation.ndim > 2 and activation.shape[:2] == (length, size) and site.may_be_time_major
        return swapped and (getattr(site.module, "batch_first", None) is False or size != length)

    def batch_first(self, name: str, activation: Tensor, feed: Feed) -> Tensor:
        size = len(feed)
        if name in self.flat:
            activation = activation.unflatten(
                0, (feed.length, -1) if self.time_major[name] else (-1, feed.length)
            )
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


def _join(site: Site, steps: list[Tensor]) -> Tensor:
    if (len(steps) == 1 and not site.fires_each_step) or any(step.shape != steps[0].shape for step in steps):
        return steps[0]
    return torch.stack(steps, 1) if steps[0].ndim == 2 else torch.cat(steps, 1)
