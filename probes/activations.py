"""Capture activations from any torch model."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from probes.hooks.positions import Positions, along, as_index, follows_the_input, take
from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, Inputs, as_tensor, batches, device_of, evaluating, with_progress
from probes.hooks.sites import Site, find_sites
from probes.storage.fingerprint import fingerprint
from probes.storage.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Activations(Mapping[str, Tensor]):
    """A mapping from site to tensor, batch first, with the mask and tokens of the positions kept."""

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
        positions: the positions to keep: a slice, a list, or a `[batch, k]` tensor. An int or a
            `[batch, 1]` tensor keeps one; the int also drops the axis. With a mask, negative
            numbers (not slices) count back from each sequence's last real token.
        dtype: the type to store, if not the model's.
        device: where to keep the result, if not with the model. Beyond the store's budget the
            tensors are memory-mapped files.
        store: a `Store`, True for the default one, or False to compute afresh and keep nothing.
        key: names the code and settings of a model that has no known config, so that it can be cached.
        progress: False to show no progress bar.
    """
    found = find_sites(model, sites)
    feed = Feed.of(inputs, mask)
    selection = _Selection(positions, feed)
    target = device_of(model) if device is None else torch.device(device)
    keeper = store if isinstance(store, Store) else Store()

    tensors, digest = None, None
    if store is not False:
        request = [feed.main, feed.mask, feed.keywords, [site.name for site in found], positions, dtype]
        digest = fingerprint(model, request, key)
        tensors = keeper.read(digest, target) if digest else None
    from_store = tensors is not None
    if tensors is None:
        slices = _unambiguous(batches(model, feed, batch_size), found, feed)
        with evaluating(model):
            stream = _stream(model, feed, found, selection, dtype, with_progress(slices, "capture", progress))
            tensors = keeper.collect(stream, len(feed), target, digest, type(model).__name__)

    everything = slice(None)
    is_tokens = feed.main.ndim == 2 and not feed.main.is_floating_point()
    return Activations(
        tensors,
        mask=None if feed.mask is None else selection.take(feed.mask, 1, everything),
        tokens=selection.take(feed.main, 1, everything) if is_tokens else None,
        from_store=from_store,
    )


def _unambiguous(slices: list[slice], sites: list[Site], feed: Feed) -> list[slice]:
    """A first batch with as many sequences as positions would hide which axis of a module is which."""
    first = slices[0]
    if first.stop == feed.length > 1 and any(site.may_be_time_major for site in sites):
        return [slice(0, first.stop - 1), slice(first.stop - 1, first.stop), *slices[1:]]
    return slices


def _stream(
    model: nn.Module,
    feed: Feed,
    sites: list[Site],
    selection: "_Selection",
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
            aligned = follows_the_input(model, site, activation, feed)
            if part.mask is not None and aligned:
                activation = activation.where(along(part.mask.to(activation.device), activation, axis), 0)
            if selection.positions is not None:
                if activation.ndim <= max(axis, 2):
                    raise ValueError(f"site {site.name!r} has no positions to choose from")
                activation = selection.take(activation, axis, rows, aligned)
            recorded[site.name] = activation = activation.to(dtype or activation.dtype)
            # A maximum carries NaN along, and can wait on the device until the end.
            peak = activation.amax()
            peaks[site.name] = torch.maximum(peaks.get(site.name, peak), peak)
        yield recorded
    for name, peak in peaks.items():
        if not peak.is_meta and (peak.isnan() or peak == torch.inf):
            raise ValueError(f"the activations at {name!r} hold NaN or overflow {peak.dtype}")


class _Selection:
    """The positions to keep."""

    def __init__(self, positions: Positions, feed: Feed) -> None:
        self.positions = positions
        # Sites may differ in length, which is known only once they have fired.
        self._index = functools.cache(functools.partial(as_index, positions, feed))

    def take(self, values: Tensor, axis: int, rows: slice, aligned: bool = True) -> Tensor:
        if self.positions is None:
            return values
        index = self._index(values.shape[axis], aligned)
        if isinstance(self.positions, slice):
            return values[(slice(None),) * axis + (self.positions,)]
        taken = take(values, index[rows], axis)
        return taken if as_tensor(self.positions, "positions").ndim else taken.squeeze(axis)
