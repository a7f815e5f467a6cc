"""What a choice of positions means at a site, in sequences that may be padded."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes.hooks.calling import call, evaluating
from probes.hooks.feed import IGNORE, Feed, as_tensor, moved
from probes.hooks.padding import stripped
from probes.hooks.sites import NamedSite

Positions = int | slice | Sequence[int] | Tensor | str | None
"""An index, a slice, a list, one index a sequence, booleans `[batch, pos]`, or a boolean latent's name."""
_CROSS = re.compile(r"cross|encdec|encoder_attn|multihead_attn", re.IGNORECASE)
_OF_KEYS = re.compile(r"(:v\d*|hook_[kv]|\.[kv](_proj)?|\.key|\.value)(:input)?$")


def feed_at(
    model: nn.Module, site: NamedSite, activation: Tensor, feed: Feed, keys: bool = False
) -> Feed | None:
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
    if hasattr(owner, "encoder") and not (in_step or (may_be_head and grows(model, site, feed))):
        own, of_keys = feed.decoder, keys or _OF_KEYS.search(site.name)
        # A decoder with no tokens of its own has only the encoder's to attend to.
        if not (of_keys and (own is None or own.length != length or _CROSS.search(site.name))):
            return own if own is not None and own.length == length else None
    longer = feed.length < length == activation.shape[site.position_axis]
    if longer and feed.mask is not None and grows(model, site, feed):
        # Positions that the model adds, such as a start token, come first.
        added = (length - feed.length, 0)
        tokens = nn.functional.pad(feed.main.movedim(1, -1), added, value=-1).movedim(-1, 1)
        return Feed(tokens, nn.functional.pad(feed.mask, added, value=True), {})
    return feed if length == feed.length else None


def growing_axes(model: nn.Module, site: NamedSite, feed: Feed) -> list[int]:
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


def grows(model: nn.Module, site: NamedSite, feed: Feed) -> bool:
    # A time-major site has its positions on axis 0.
    return bool({0, site.position_axis} & set(growing_axes(model, site, feed)))


def named(name: str, feed: Feed) -> Bool[Tensor, "batch pos"]:
    """The positions that a boolean latent of the batch marks."""
    own, *others = feed.latents or ({},)
    if name not in own:
        nearest = difflib.get_close_matches(name, own, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(own)}"
        bare = "pass a batch from a task whose `annotate` gives it, and not only the tokens"
        raise ValueError(f"the inputs have no latent {name!r}; {hint if own else bare}")
    values = as_tensor(own[name], f"the latent {name!r}")
    if values.ndim != 2 or not ((values == 0) | (values == 1) | (values == IGNORE)).all():
        raise ValueError(
            f"the latent {name!r} is not true or false at each token; pass booleans, "
            f"such as batch.latents[{name!r}] == 1"
        )
    if any(name in theirs and not theirs[name].to(values).equal(values) for theirs in others):
        raise ValueError(
            f"{name!r} marks other positions in the source than in the base: make each source by "
            f"editing its base, or pass base.latents[{name!r}] to use the base's positions in both"
        )
    return values == 1


def resolved(positions: Positions, feed: Feed, name: str = "positions") -> Positions:
    """A name as booleans, and one index a sequence as `[batch, 1]`. Refuses what has two readings."""
    if isinstance(positions, str):
        return named(positions, feed)
    if positions is None or isinstance(positions, slice):
        return positions
    index = as_tensor(positions, name)
    if index.dtype == torch.bool or len(feed) == 1:
        return index
    if index.shape == (len(feed), feed.length) and feed.length > 2 and index.equal(index.clamp(0, 1)):
        raise ValueError(f"{name} holds a 0 or 1 for each token, but integers are indices; mark by booleans")
    if index.shape != (len(feed),) or (isinstance(positions, Sequence) and len(index.unique()) == len(index)):
        return index
    # A set of positions to share is written in order, and without repeats.
    if index.diff().sign().sum().abs() == len(index) - 1:
        raise ValueError(
            f"{name} is ambiguous, with {len(feed)} indices in order for as many sequences: pass "
            f"{name}[:, None] for one in each, or a list for the same ones in all"
        )
    return index[:, None]


def as_marks(
    positions: Positions, feed: Feed, length: int, aligned: bool, name: str = "positions"
) -> Bool[Tensor, "batch pos"]:
    """`resolved` positions as booleans, on the device of the inputs. See `as_index`."""
    marks = torch.zeros(len(feed), length, dtype=torch.bool, device=feed.main.device)
    if not isinstance(positions, Tensor) or positions.dtype != torch.bool:
        return marks.scatter_(1, as_index(positions, feed, length, aligned), True)
    if positions.shape not in (marks.shape, marks.shape[1:]):
        raise ValueError(f"{name} has shape {list(positions.shape)}, and must have {list(marks.shape)}")
    return marks | moved(positions, marks.device)


def listed(positions: Positions, feed: Feed, length: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """`as_index` for booleans too, and which entries count: some sequences may have fewer marks."""
    if not isinstance(positions, Tensor) or positions.dtype != torch.bool:
        index = as_index(positions, feed, length, aligned)
        return index, torch.ones_like(index, dtype=torch.bool)
    marks = as_marks(positions, feed, length, aligned)
    marks = marks & feed.mask if aligned and feed.mask is not None else marks
    if not (most := int(marks.sum(1).max())):
        raise ValueError("positions marks no real token")
    index = (~marks).byte().argsort(dim=1, stable=True)[:, :most]
    return index, marks.gather(1, index)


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
        raise ValueError(
            f"positions must be an int, a slice, a list of ints, a [{len(feed)}, k] tensor, booleans, "
            "or the name of a boolean latent"
        )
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
    return index.where(index >= 0, real_last.gather(1, index % length))


def along(values: Tensor, activation: Tensor, axis: int) -> Tensor:
    """Reshape `[batch, pos]` values to broadcast against an activation whose positions are on `axis`."""
    shape = [1] * activation.ndim
    shape[0], shape[axis] = values.shape
    return values.reshape(shape)


def take(activation: Tensor, index: Int[Tensor, "batch k"], axis: int = 1) -> Tensor:
    """Each sequence's own positions of an activation."""
    return activation.take_along_dim(along(moved(index, activation.device), activation, axis), axis)
