"""Rerun only the part of a forward pass that a patch can reach, on models that allow it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, device_of
from probes.hooks.sites import find_site, find_sites
from probes.storage.fingerprint import has_user_hooks

_RESIDUAL = re.compile(r"blocks\.(\d+)\.hook_resid_(pre|post)")
_IN_BLOCK = re.compile(r"blocks\.(\d+)\..*hook_\w+")


def can_resume(model: Any, feed: Feed) -> bool:
    """Whether the model takes `start_at_layer` and a past. A user's hook might need the whole pass."""
    return hasattr(model, "new_cache") and not feed.keywords and not has_user_hooks(model)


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
    causal = can_resume(model, feed) and model.cfg.causal and model.cfg.window is None
    return causal and feed.mask is None and all(layer_fed_by(site) is not None for site in sites)


class Rewinder:
    """One causal forward pass, which can be run again from any layer and position."""

    def __init__(self, model: Any, feed: Feed, sites: Sequence[str]) -> None:
        self.model, self.past = model, model.new_cache()
        self.streams: dict[str, Tensor] = {}
        with ExitStack() as stack:
            for name in sites:
                stack.enter_context(find_site(model, name).attached(self._keeper(name)))
            model(feed.main.to(device_of(model)), past=self.past)

    def _keeper(self, name: str) -> Any:
        return lambda stream: self.streams.setdefault(name, stream)

    def rerun(self, site: str, position: int, value: Tensor) -> Tensor:
        """The logits from `position` on, with the stream at that one position replaced by `value`."""
        stream = self.streams[site][:, position:].clone()
        stream[:, 0] = value
        return self.model(stream, start_at_layer=layer_fed_by(site), past=self.past.before(position))


@contextmanager
def last_output_only(model: Any) -> Iterator[None]:
    """Make the last block ask its one last query, and carry only that position on to the logits."""
    last = f"blocks.{model.cfg.n_layers - 1}."
    with ExitStack() as stack:
        for choices in (("attn.hook_rot_q", "attn.hook_q"), ("hook_resid_mid", "hook_resid_post")):
            name = next(last + choice for choice in choices if last + choice in model.hook_dict)
            stack.enter_context(find_site(model, name).attached(lambda activation: activation[:, -1:]))
        yield
