"""Rerun only the part of a forward pass that a patch can reach, on models that allow it."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, default_batch_size
from probes.hooks.sites import find_site, find_sites
from probes.storage.fingerprint import has_user_hooks

_RESIDUAL = re.compile(r"blocks\.(\d+)\.hook_resid_(pre|post)")
_IN_BLOCK = re.compile(r"blocks\.(\d+)\..*hook_\w+")


class KeyValueCache(Protocol):
    """Each layer's keys and values, `[batch, pos, head, d_head]`, for the positions that have been read."""

    layers: dict[int, tuple[Tensor, Tensor]]

    def before(self, position: int) -> Self: ...


@runtime_checkable
class Resumable(Protocol):
    """A transformer with TransformerLens's hook names that can start at a later layer or position."""

    hook_dict: Mapping[str, Any]

    @property
    def rewinds(self) -> bool:
        """Whether it is causal, and its past keeps every position."""

    def new_cache(self) -> KeyValueCache: ...

    def __call__(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        start_at_layer: int | None = None,
        past: KeyValueCache | None = None,
    ) -> Tensor: ...


def can_resume(model: Any, feed: Feed) -> bool:
    """A user's hook might need the whole pass."""
    return not feed.keywords and not has_user_hooks(model) and isinstance(model, Resumable)


def block_of(site: str) -> int | None:
    match = _IN_BLOCK.fullmatch(site)
    return int(match[1]) if match else None


def layer_fed_by(site: str) -> int | None:
    """The layer whose whole input this site is, if it is the residual stream between blocks."""
    match = _RESIDUAL.fullmatch(site)
    return int(match[1]) + (match[2] == "post") if match else None


def block_inputs(model: Any, feed: Feed, sites: Sequence[str]) -> dict[str, Tensor]:
    """The residual stream that enters the block of each site that is in one."""
    entries = {
        site: f"blocks.{block_of(site)}.hook_resid_pre" for site in sites if block_of(site) is not None
    }
    recorded = Recorder(model, find_sites(model, entries.values()))(feed) if entries else {}
    return {site: recorded[entry] for site, entry in entries.items()}


def can_skip_positions(model: Any, feed: Feed, sites: Sequence[str]) -> bool:
    causal = can_resume(model, feed) and model.rewinds
    return causal and feed.mask is None and all(layer_fed_by(site) is not None for site in sites)


class PatchReplayer:
    """One causal forward pass, to be run again from each position with a patch at each site.

    Reruns share passes: a few neighbouring positions go side by side, and each site's join the batch when
    the pass reaches its layer. The model must be `Resumable`.
    """

    def __init__(
        self, model: Any, feed: Feed, sites: Sequence[str], positions: Sequence[int], batch_size: int | None
    ) -> None:
        self.model, self.positions, self.past = model, positions, model.new_cache()
        layers = {site: layer_fed_by(site) or 0 for site in sites}
        self.layers = dict(sorted(layers.items(), key=lambda item: item[1]))
        room = 2 * (batch_size or default_batch_size(model, feed.length)) // (len(feed) * len(sites))
        # Neighbours all start from the first of them, which wastes work; a GPU minds launches more.
        self.together = max(1, min(room, len(positions), 4 if feed.main.is_cpu else room))
        self.streams: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for site in sites:
                stack.enter_context(find_site(model, site).attached(partial(self.streams.setdefault, site)))
            self.logits: Tensor = model(feed.main, past=self.past)
        for layer, cached in self.past.layers.items():
            copies = self.together * sum(start <= layer for start in layers.values())
            self.past.layers[layer] = tuple(x.repeat(copies, 1, 1, 1) for x in cached)

    def rerun(
        self, values: Mapping[str, Tensor], last_only: bool
    ) -> Generator[tuple[str, Tensor], None, None]:
        """Each site with the final stretch of logits that its patch can change, position by position."""
        start = min(self.layers.values())
        joining: dict[int, list[Tensor]] = {}

        def join(layer: int, stream: Tensor) -> Tensor:
            return torch.cat([stream, *(x[:, -stream.shape[1] :] for x in joining[layer])])

        with ExitStack() as stack:
            if last_only:
                stack.enter_context(_last_output_only(self.model))
            for layer in set(self.layers.values()) - {start}:
                site = find_site(self.model, f"blocks.{layer - 1}.hook_resid_post")
                stack.enter_context(site.attached(partial(join, layer)))
            for first in range(0, len(self.positions), self.together):
                group = self.positions[first : first + self.together]
                joining.clear()
                for name, layer in self.layers.items():
                    copies = self.streams[name][:, group[0] :].repeat(self.together, 1, 1, 1)
                    for copy, position in zip(copies, group, strict=False):
                        copy[:, position - group[0]] = values[name][:, position]
                    joining.setdefault(layer, []).append(copies.flatten(0, 1))
                with torch.inference_mode():
                    past = self.past.before(group[0])
                    logits = self.model(torch.cat(joining[start]), start_at_layer=start, past=past)
                by_site = logits.unflatten(0, (len(self.layers), self.together, -1))
                for name, own in zip(self.layers, by_site, strict=True):
                    yield from ((name, later) for later in own[: len(group)])


@contextmanager
def _last_output_only(model: Any) -> Iterator[None]:
    """Make the last block ask its one last query, and carry only that position on to the logits."""
    last = f"blocks.{max(block_of(name) or 0 for name in model.hook_dict)}."
    with ExitStack() as stack:
        for choices in (("attn.hook_rot_q", "attn.hook_q"), ("hook_resid_mid", "hook_resid_post")):
            name = next(last + choice for choice in choices if last + choice in model.hook_dict)
            stack.enter_context(find_site(model, name).attached(lambda activation: activation[:, -1:]))
        yield
