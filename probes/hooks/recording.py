"""One forward pass that records some sites, batch first, and stops after the last of them."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from probes.hooks.running import Feed, forward
from probes.hooks.sites import Site, never_fired


class _Finished(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own fallbacks might swallow."""


def is_step(activation: Tensor, feed: Feed) -> bool:
    """Whether an activation lacks the input's positions, as one step of a recurrence does."""
    one_position = activation.ndim == 3 and activation.shape[:2] == (len(feed), 1)
    return feed.length > 1 and (activation.ndim == 2 or one_position)


class Recorder:
    """Records the same sites for batch after batch. Call it under `evaluating`."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self.model, self.sites = model, list(sites)
        self.time_major: dict[str, bool] = {}

    def __call__(self, feed: Feed) -> dict[str, Tensor]:
        calls: dict[str, list[Tensor]] = {}
        stepwise: set[str] = set()

        def record(name: str, activation: Tensor) -> None:
            if is_step(activation, feed):
                stepwise.add(name)
            elif name in calls:
                return
            calls.setdefault(name, [])
            if len(calls) == len(self.sites) and not stepwise:
                calls[name].append(activation)
                raise _Finished
            # Later layers may work in place.
            calls[name].append(activation.clone())

        with ExitStack() as stack, suppress(_Finished):
            for site in self.sites:
                stack.enter_context(site.attached(partial(record, site.name)))
            forward(self.model, feed)

        for site in self.sites:
            if site.name not in calls and (not site.from_pattern or not calls):
                raise never_fired(site.name)
        self.sites = [site for site in self.sites if site.name in calls]
        return {site.name: self._batch_first(site, _join(calls[site.name]), feed) for site in self.sites}

    def _batch_first(self, site: Site, activation: Tensor, feed: Feed) -> Tensor:
        size = len(feed)
        if site.name not in self.time_major:
            swapped = activation.shape[:2] == (feed.length, size) and site.may_be_time_major
            declared = getattr(site.module, "batch_first", None) is False
            self.time_major[site.name] = swapped and (declared or size != feed.length)
        if self.time_major[site.name]:
            return activation.transpose(0, 1)
        if activation.shape[:1] == (1,):
            return activation.expand(size, *activation.shape[1:])
        if activation.shape[:1] != (size,):
            shape = list(activation.shape)
            raise ValueError(f"site {site.name!r} has no batch axis: its shape is {shape} for {size} inputs")
        return activation


def _join(steps: list[Tensor]) -> Tensor:
    if len(steps) == 1 or any(step.shape != steps[0].shape for step in steps):
        return steps[0]
    return torch.stack(steps, 1) if steps[0].ndim == 2 else torch.cat(steps, 1)
