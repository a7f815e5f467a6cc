"""Find out whether padding changes what a model computes, and run it without the padding if so."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from probes.hooks.calling import call, evaluating, insists_on_mask, logits_of, may_rehearse, rehearsal
from probes.hooks.feed import Feed

# For an axis, the side that it belongs to, where an encoder's and a decoder's are equally long.
Sides = Callable[[int], Feed | None]
Recording = Callable[[Feed], Mapping[str, Tensor]]
_MOST_TRIED = 7


def sees_padding(model: nn.Module, feed: Feed) -> bool:
    """Whether a padded sequence would get something else than it gets alone.

    A model may promise that it would not, by `skips_padding = True`. Any other is tried on the sequences
    with the most padding, once for each set of inputs.
    """
    if not _may_differ(model, feed):
        return False
    whole, key = feed.whole, ("sees padding", id(model))
    if key not in whole.known:
        with evaluating(model), rehearsal():
            whole.known[key] = not all(_as_alone(model, copies) for copies in _most_padded(whole))
    return bool(whole.known[key])


def try_sites(model: nn.Module, feed: Feed, names: Hashable, record: Recording) -> None:
    """Make `sees_padding` true if padding shows at some sites only, as in a last state that nothing reads."""
    whole, key = feed.whole, ("tried", id(model), names)
    if key in whole.known or not _may_differ(model, feed) or sees_padding(model, feed):
        return
    whole.known[key] = True
    # A model of one length fails here, and any other fault will show in the real pass.
    with suppress(Exception):
        for copies in _most_padded(whole):
            padded, alone = record(copies), record(stripped(copies))
            if not all(_same(padded[name], x, copies, False) for name, x in alone.items()):
                whole.known["sees padding", id(model)] = True
                return


def _may_differ(model: nn.Module, feed: Feed) -> bool:
    return bool(_masks(feed)) and not getattr(model, "skips_padding", False) and may_rehearse(model)


def _masks(feed: Feed) -> list[Tensor]:
    return [side.mask for side in (feed, feed.decoder) if side is not None and side.mask is not None]


def _most_padded(feed: Feed) -> Iterator[Feed]:
    """A few sequences with the same padding, in a number that lets no mask pass for a `[pos, pos]` one."""
    rows = set()
    for mask in _masks(feed):
        after = mask.flip(1).cumsum(1) == 0
        counts = torch.stack([after, ~mask & ~after]).sum(2) * mask.any(1)
        rows |= set(counts.argmax(1)[counts.any(1)].tolist())
    masks = torch.cat(_masks(feed), 1).to(feed.main.device)
    size = min(_MOST_TRIED, max(2, len(masks)))
    turns = torch.arange(size + (size == feed.length), device=masks.device) % len(masks)
    for row in rows or {0}:
        # One sequence may give the same output by chance, where outputs take few values.
        alike = (masks == masks[row]).all(1)
        tried = (~alike).byte().argsort(stable=True)[turns]
        yield feed[tried.where(alike[tried], row)]


def _as_alone(model: nn.Module, feed: Feed) -> bool:
    padded, alone = _trace(model, feed), _trace(model, stripped(feed))
    if padded is None:
        # Its `mask` means something else. If it fails without one too, the real pass will say why.
        return alone is None
    if alone is not None:
        same = all(_same(padded[part], x, feed, part is model) for part, x in alone.items() if part in padded)
        if same or not insists_on_mask(model):
            return same
    # There is no sure way to run it alone, so other tokens under the mask must at least change nothing.
    if _reads_padding(model, feed, padded[model]):
        raise ValueError(
            "padding changes this model's output, and it cannot run without; let its forward take "
            "`mask=None`, true at real tokens, or pass no mask if it should read the padding"
        )
    return alone is None


def _reads_padding(model: nn.Module, feed: Feed, output: Tensor) -> bool:
    if feed.mask is None:
        return False
    mirrored = feed.whole.main.max() + feed.whole.main.min() - feed.main
    other = feed.main.where(feed.mask[(..., *[None] * (feed.main.ndim - 2))], mirrored)
    changed = _trace(model, Feed(other, feed.mask, feed.keywords))
    real = feed.mask.to(output.device) if output.shape[:2] == feed.mask.shape else ...
    return changed is not None and not _same(output[real], changed[model][real], feed, True)


def _trace(model: nn.Module, feed: Feed) -> dict[nn.Module, Tensor] | None:
    """The outputs of the model and its main parts, where a fault shows that is faint in the logits."""
    seen: dict[nn.Module, Tensor] = {}

    def keep(part: nn.Module, _: Any, output: Any) -> None:
        with suppress(ValueError):
            seen.setdefault(part, logits_of(output).clone())

    stacks = (stack for stack in model.modules() if isinstance(stack, nn.ModuleList | nn.Sequential))
    parts = {*model.children(), *(block for stack in stacks for block in stack)}
    with ExitStack() as hooks, suppress(Exception):
        for part in parts:
            if not isinstance(part, torch.jit.ScriptModule):
                hooks.enter_context(part.register_forward_hook(keep))
        output = logits_of(call(model, feed))
        return seen | {model: output}
    return None


def _same(padded: Tensor, alone: Tensor, feed: Feed, essential: bool) -> bool:
    try:
        padded = gathered(padded, alone.shape, feed)
    except ValueError:
        return not essential
    if not alone.is_floating_point():
        return not essential or padded.equal(alone)
    tolerance = max(5e-5, 4 * torch.finfo(alone.dtype).eps)
    gap, size = (x.float().nan_to_num(posinf=0, neginf=0).norm(dim=-1) for x in (padded - alone, alone))
    return bool((gap <= tolerance * (size + size.median())).all())


def padding_of(feed: Feed) -> Bool[Tensor, "batch pos"]:
    """The input's mask beside the decoder's."""
    return torch.cat(_masks(feed), 1).cpu()


def unmasked(feed: Feed) -> Feed:
    return Feed(
        feed.main, None, {name: x for name, x in feed.keywords.items() if "attention_mask" not in name}
    )


def stripped(feed: Feed) -> Feed:
    """Sequences that all have the same padding, without it."""

    def real(x: Tensor, side: Feed | None) -> Tensor:
        if side is None or side.mask is None or x.shape[:2] != side.mask.shape:
            return x
        if not (kept := x[:, side.mask[0]]).numel():
            raise ValueError("a sequence is all padding; the mask must be true at its real tokens")
        return kept

    keywords = {
        name: real(x, feed.decoder if name.startswith(("decoder_", "labels")) and feed.decoder else feed)
        for name, x in unmasked(feed).keywords.items()
    }
    return Feed(real(feed.main, feed), None, keywords)


def by_padding(feed: Feed, run: Recording) -> dict[str, Tensor]:
    """Run each group of sequences that have the same padding, and put the results back in order."""
    _, groups, sizes = padding_of(feed).unique(dim=0, return_inverse=True, return_counts=True)
    order = groups.argsort(stable=True)
    parts = [run(feed[rows]) for rows in order.to(feed.main.device).split(sizes.tolist())]
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return {name: x[order.argsort().to(x.device)] for name, x in joined.items()}


def output_shape(model: nn.Module, feed: Feed) -> torch.Size:
    """The shape of the logits for one sequence of the padded length."""
    known, key = feed.whole.known, ("output shape", id(model))
    if key not in known:
        with evaluating(model), rehearsal():
            known[key] = logits_of(call(model, unmasked(feed[:1]))).shape
    return torch.Size(known[key])


def _places(short: Sequence[int], full: Sequence[int], feed: Feed, sides: Sides | None) -> dict[int, Tensor]:
    """For each axis that is shorter without the padding, where its entries lie with it."""
    places = {}
    for axis, (n_real, size) in enumerate(zip(short, full, strict=True)):
        if n_real != size:
            masks = [
                x.mask[0] for x in (sides and sides(axis), feed, feed.decoder) if x and x.mask is not None
            ]
            fitting = [mask for mask in masks if len(mask) <= size and (~mask).sum() == size - n_real]
            if not fitting:
                raise ValueError(
                    f"cannot line up a shape of {list(short)} with the padded {list(full)}; "
                    "run sequences of one length at a time, without a mask"
                )
            # Positions that the model adds, such as a start token, come first.
            mask = max(fitting, key=len)
            places[axis] = torch.cat([mask.new_ones(size - len(mask)), mask]).nonzero()[:, 0]
    return places


def spread(x: Tensor, shape: Sequence[int], feed: Feed, sides: Sides | None = None) -> Tensor:
    """Give what was computed without padding the padded `shape`, whose batch size is ignored, with zeros."""
    # A lone position may have lost its axis.
    x = x if x.ndim == len(shape) else x.unsqueeze(1)
    for axis, index in _places(x.shape, (len(x), *shape[1:]), feed, sides).items():
        x = x.new_zeros(*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]).index_copy(
            axis, index.to(x.device), x
        )
    return x


def gathered(x: Tensor, shape: Sequence[int], feed: Feed, sides: Sides | None = None) -> Tensor:
    """The reverse of `spread`."""
    for axis, index in _places(shape, x.shape, feed, sides).items():
        x = x.index_select(axis, index.to(x.device))
    return x
