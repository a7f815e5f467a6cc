"""Capture activations from any torch model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from probes.hooks.feed import moved_together
from probes.hooks.positions import Positions, along, feed_at
from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, Inputs, batches, device_of, evaluating, moved, with_progress
from probes.hooks.sites import NamedSite, find_sites
from probes.linear.padding import ORIGINS
from probes.selection import KeptPositions
from probes.storage.fingerprint import digest_of, fingerprint
from probes.storage.mapped import release
from probes.storage.reach import reachable
from probes.storage.store import Part, Store

_CHECKED_ROWS = 4


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Mapping[str, Tensor]):
    """A mapping from site to tensor, batch first, with the mask and tokens of the positions kept.

    These are the decoder's if every site with positions is in one, and else the input's.
    """

    tensors: Mapping[str, Tensor]
    mask: Bool[Tensor, "batch ..."] | None = None
    tokens: Tensor | None = None
    from_store: bool = False

    def __getitem__(self, site: str) -> Tensor:
        if site not in self.tensors:
            raise KeyError(f"{site!r} was not captured; these were: {', '.join(self.tensors)}")
        return self.tensors[site]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __repr__(self) -> str:
        lines = [f"  {site}: {list(x.shape)} {x.dtype} on {x.device}" for site, x in self.items()]
        return "\n".join(["Activations(", *lines, ")"])


def capture(
    model: nn.Module,
    inputs: Inputs,
    sites: str | Iterable[str],
    *,
    mask: Tensor | None = None,
    positions: Positions = None,
    batch_size: int | None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    store: Store | bool = True,
    key: str | None = None,
    progress: bool = True,
) -> Activations:
    """Run `model` on `inputs` in batches, and return the activations at `sites`.

    The model runs in eval mode and stops after the last site. Its hooks, mode and device stay as
    they were. A site that fires once per time step gives its steps stacked as positions; any other
    module that runs twice gives its first call.

    Args:
        inputs: a tensor, or keyword tensors such as a Hugging Face tokenizer returns.
        sites: hook names, module paths, or patterns such as `"blocks.*.hook_resid_post"`.
        mask: true at real tokens. The model gets it as `attention_mask`, `src_key_padding_mask` or
            `mask`, if it takes one of those. Activations at padding are zero.
        positions: the positions to keep: an int or one index a sequence, which drop the axis; a slice,
            a list or a `[batch, k]` tensor; or booleans, or the name of a boolean latent of the batch. Marked
            positions are moved to the front, and the result's `mask` says how many each sequence has.
            With a mask, negative numbers (not slices) count back from each sequence's last real token.
        dtype: the type to store, if not the model's.
        device: where to keep the result, if not with the model. Beyond the store's budget the
            tensors are memory-mapped files.
        store: a `Store`, True for the default one, or False to compute afresh and keep nothing.
            An entry is served only if its checksum holds, the model's attributes and code are as they
            were, and a few sequences that are run again give exactly what they gave.
        key: names the code and settings of a model that has no known config, so that it can be cached.
        progress: False to show no progress bar.
    """
    found = find_sites(model, sites)
    feed = Feed.of(inputs, mask, model)
    selection = KeptPositions(positions, feed)
    target = device_of(model) if device is None else torch.device(device)
    keeper = store if isinstance(store, Store) else Store()

    stream = functools.partial(_stream, model, feed, found, selection, dtype)
    slices = batches(model, feed, batch_size)

    tensors, digest, seal = None, None, ""
    if store is not False:
        chosen = selection.positions if isinstance(positions, str) else positions
        request = [feed.main, feed.mask, feed.keywords, [site.name for site in found], chosen, dtype]
        digest = fingerprint(model, request, key)
    with evaluating(model):
        if digest:
            seal = _seal(model, stream, len(feed))
            tensors = keeper.read(digest, target, seal, lambda old: _agree(old, stream(slices), slices))
        from_store = tensors is not None
        if tensors is None:
            parts = stream(with_progress(slices, "capture", progress))
            tensors = keeper.collect(parts, len(feed), target, digest, type(model).__name__, seal)

    feeds = {site: selection.feeds[site] for site in tensors}
    origins = {id(own): selection.origin(own) for own in feeds.values()}
    for site, own in feeds.items():
        ORIGINS[tensors[site]] = origins[id(own)]
    known = [own for own in feeds.values() if own is not None]
    shown = feed if not known or any(own is feed for own in known) else known[0]
    return Activations(tensors, *selection.origin(shown), from_store=from_store)


def _seal(model: nn.Module, stream: Callable[[list[slice]], Iterator[Part]], n_rows: int) -> str:
    """A digest of what a key cannot see.

    The model's state shows a change that touches few sequences, and the rerun one that hides in a library.
    """
    state = digest_of(list(reachable(model)))
    rows = torch.linspace(0, n_rows - 1, _CHECKED_ROWS, dtype=torch.float64).long().unique().tolist()
    return digest_of([state, *map(digest_of, stream([slice(row, row + 1) for row in rows]))])


def _agree(stored: Part, parts: Iterator[Part], slices: list[slice]) -> bool:
    for rows, part in zip(slices, parts, strict=True):
        if list(part) != list(stored):
            return False
        for site, fresh in part.items():
            old = stored[site][rows]
            if (old.shape, old.dtype) != (fresh.shape, fresh.dtype) or not old.allclose(
                fresh.cpu(), atol=1e-6
            ):
                return False
            release(stored[site])
    return True


def _stream(
    model: nn.Module,
    feed: Feed,
    sites: list[NamedSite],
    selection: KeptPositions,
    dtype: torch.dtype | None,
    slices: Iterable[slice],
) -> Iterator[dict[str, Tensor]]:
    recorder, device = Recorder(model, sites), device_of(model)
    peaks: dict[str, Tensor] = {}
    for rows in slices:
        part = feed[rows].to(device)
        recorded = recorder(part)
        for site in recorder.sites:
            activation, axis = recorded[site.name], site.position_axis
            if site.name not in selection.feeds:
                selection.feeds[site.name] = feed_at(model, site, activation, feed)
            own = selection.feeds[site.name]
            if own is not None and own.mask is not None:
                real = moved(own.mask[rows], activation.device)
                activation = activation.where(along(real, activation, axis), 0)
            if selection.positions is not None:
                if activation.ndim <= max(axis, 2):
                    raise ValueError(f"site {site.name!r} has no positions to choose from")
                activation = selection.take(activation, axis, rows, own)
            recorded[site.name] = activation = activation.to(dtype or activation.dtype)
            # A maximum carries NaN along, and can wait on the device until the end.
            peak = activation.amax()
            peaks[site.name] = torch.maximum(peaks.get(site.name, peak), peak)
        yield recorded
    peaks = {name: peak for name, peak in peaks.items() if not peak.is_meta}
    for name, peak in moved_together(peaks, torch.device("cpu")).items():
        if peak.isnan() or peak == torch.inf:
            raise ValueError(f"the activations at {name!r} hold NaN or overflow {peak.dtype}")
