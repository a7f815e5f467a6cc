"""What a choice of positions means at a site, in sequences that may be padded."""

import re
from collections.abc import Sequence
from contextlib import suppress

import torch
from jaxtyping import Int
from torch import Tensor, nn

from probes.hooks.calling import call, evaluating
from probes.hooks.feed import Feed, as_tensor, moved
from probes.hooks.padding import stripped
from probes.hooks.sites import Site

Positions = int | slice | Sequence[int] | Tensor | None
_CROSS = re.compile(r"cross|encdec|encoder_attn|multihead_attn", re.IGNORECASE)
_OF_KEYS = re.compile(r"(:v\d*|hook_[kv]|\.[kv](_proj)?|\.key|\.value)(:input)?$")


def feed_at(model: nn.Module, site: Site, activation: Tensor, feed: Feed, keys: bool = False) -> Feed | None:
    """The tokens (`.main`) and `.mask` that belong to a site's positions: the input's, or a decoder's own.

    None if the site has no positions, or others, such as a fixed prompt's. `activation` is the site's, batch
    first. In an attention pattern the positions are the queries, unless `keys` asks for those.
    """
    axis = 3 if keys else site.position_axis
    if activation.ndim <= max(site.position_axis, 2):
        return None
    length, path = activation.shape[axis], re.split(r"[.:\[]", site.name)
    owner = model.get_submodule(".".join(path[: path.index("decoder")])) if "decoder" in path else None
    # With one input, a module of that name may be a head that reads the encoder token by token.
    may_be_head = len(feed.keywords) < 2 and length == feed.length and not site.is_hook_point
    in_step = getattr(owner, "decodes_in_step", False)
    if hasattr(owner, "encoder") and not (in_step or (may_be_head and _grows(model, site, feed))):
        own, of_keys = feed.decoder, keys or _OF_KEYS.search(site.name)
        # A decoder with no tokens of its own has only the encoder's to attend to.
        if not (of_keys and (own is None or own.length != length or _CROSS.search(site.name))):
            return own if own is not None and own.length == length else None
    longer = feed.length < length == activation.shape[site.position_axis]
    if longer and feed.mask is not None and _grows(model, site, feed):
        # Positions that the model adds, such as a start token, come first.
        added = (length - feed.length, 0)
        tokens = nn.functional.pad(feed.main.movedim(1, -1), added, value=-1).movedim(-1, 1)
        return Feed(tokens, nn.functional.pad(feed.mask, added, value=True), {})
    return feed if length == feed.length else None


def growing_axes(model: nn.Module, site: Site, feed: Feed) -> list[int]:
    """The axes of a site that lose an entry when the input loses a position. Its steps count as axis 1."""
    known, key = feed.whole.known, ("grows", site.name)
    if key not in known:
        row, known[key], calls = feed[:1], [], list[list[torch.Size]]()
        places = torch.arange(feed.length, device=feed.main.device)[None]
        with suppress(Exception), evaluating(model), site.attached(lambda x: calls[-1].append(x.shape)):
            for start in (0, 1):
                calls.append([])
                call(model, stripped(Feed(row.main, places >= start, row.keywords)))
            sizes = zip(calls[0][0], calls[1][0], strict=True)
            shrunk = [axis for axis, (whole, shorter) in enumerate(sizes) if whole == shorter + 1]
            known[key] = [1] if len(calls[0]) == len(calls[1]) + 1 else shrunk
    return list(known[key])


def _grows(model: nn.Module, site: Site, feed: Feed) -> bool:
    # A time-major site has its positions on axis 0.
    return bool({0, site.position_axis} & set(growing_axes(model, site, feed)))


def as_index(positions: Positions, feed: Feed, length: int, aligned: bool) -> Int[Tensor, "batch k"]:
    """Each sequence's chosen positions among `length`, counted from 0, on the device of the inputs.

    Where the positions are `aligned` with the input's, negative ones count from the last real token.
    """
    if positions is None or isinstance(positions, slice):
        chosen = range(length)[positions or slice(None)]
        if not chosen:
            raise ValueError(f"{positions} selects none of the {length} positions")
        positions = chosen
    index = as_tensor(positions, "positions").cpu()
    whole_numbers = not index.is_floating_point() and index.dtype != torch.bool
    if index.numel() == 0 or not whole_numbers or index.shape[:-1] not in ((), (len(feed),)):
        raise ValueError(f"positions must be an int, a slice, a list of ints or a [{len(feed)}, k] tensor")
    lowest = int(index.min())
    for bound in (lowest, int(index.max())):
        if not -length <= bound < length:
            raise ValueError(f"position {bound} is outside the {length} positions")
    index = moved(torch.atleast_2d(index).long(), feed.main.device).expand(len(feed), -1)
    if lowest >= 0:
        return index
    real = (
        feed.mask
        if aligned and feed.mask is not None
        else index.new_ones(len(feed), length, dtype=torch.bool)
    )
    if (too_short := real.sum(1) < -lowest).any():
        raise ValueError(f"sequence {int(too_short.nonzero()[0])} is too short to have a position {lowest}")
    real_last = real.byte().argsort(dim=1, stable=True)
    index = index.where(index >= 0, real_last.gather(1, index % length))
    return index


def along(values: Tensor, activation: Tensor, axis: int) -> Tensor:
    """Reshape `[batch, pos]` values to broadcast against an activation whose positions are on `axis`."""
    shape = [1] * activation.ndim
    shape[0], shape[axis] = values.shape
    return values.reshape(shape)


def take(activation: Tensor, index: Int[Tensor, "batch k"], axis: int = 1) -> Tensor:
    """Each sequence's own positions of an activation."""
    return activation.take_along_dim(along(moved(index, activation.device), activation, axis), axis)
