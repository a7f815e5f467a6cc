"""Edits within a subspace, each beside random edits of the same rank."""

import functools
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes.causal.effects import Condition, Effect, compare
from probes.causal.interventions import Change, Editor, Units, paired, unit_numbers
from probes.causal.scoring import Metric, Output, Scoring, targets_of
from probes.hooks.positions import Positions
from probes.hooks.running import Feed, Inputs, as_tensor, evaluating


def random_subspace(rank: int, width: int, seed: int = 0) -> Float[Tensor, "rank width"]:
    """An orthonormal basis of a uniformly random subspace, in double precision."""
    if not 0 <= rank <= width:
        raise ValueError(f"a subspace of rank {rank} does not fit in {width} dimensions")
    # The offset keeps a control apart from directions that the user drew with the same seed.
    generator = torch.Generator().manual_seed(seed + 0x5EED)
    basis, triangle = torch.linalg.qr(torch.randn(width, rank, generator=generator, dtype=torch.float64))
    return (basis * triangle.diagonal().sign()).T


def control_seeds(seed: int, n_controls: int) -> range:
    if n_controls < 1:
        raise ValueError(f"n_controls must be at least 1, not {n_controls}")
    return range(seed * n_controls, (seed + 1) * n_controls)


def shift_within(region: Tensor, step: Callable[[Tensor, slice], Tensor]) -> Change:
    """The change that adds `step(features, positions)` in a region; heads count as one feature axis."""

    def change(activation: Tensor, at: slice) -> Tensor:
        moved = activation + step(activation.flatten(2), at).reshape(activation.shape)
        return torch.where(region[:, at], moved, activation)

    return change


def _orthonormal(directions: Tensor, width: int, site: str) -> Float[Tensor, "rank width"]:
    directions = torch.atleast_2d(as_tensor(directions, "directions"))
    if directions.ndim != 2 or directions.shape[1] != width:
        raise ValueError(f"directions has shape {list(directions.shape)}, but {site!r} needs [rank, {width}]")
    if not (directions.isfinite().all() and directions.any()):
        raise ValueError("the directions are empty, all zero or hold NaN")
    unit = nn.functional.normalize(directions.cpu().double(), dim=1, eps=1e-300)
    _, values, basis = torch.linalg.svd(unit, full_matrices=False)
    return basis[values > 1e-5 * values[0]]


def swap_subspace(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    site: str,
    directions: Float[Tensor, "rank features"],
    targets: Tensor | None = None,
    *,
    positions: Positions = None,
    output: Output = "edited",
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    n_controls: int = 3,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Run on `base`, with the part of a site that lies in the span of `directions` taken from `source`.

    `targets` are the answers that your hypothesis expects after the swap; by default, those that `source`
    brings, or else the model's answers on it. If the subspace carries the variable, `effect["edited"]` is
    high, while `effect["random"]`, the mean over `n_controls` random subspaces of the same rank, stays near
    `effect["intact"]`. See `ablate` for the rest.

    A probe's direction often moves nothing even where the model uses the variable: try `find_subspace`.
    """
    feed, donor = paired(model, base, source, mask)
    with evaluating(model):
        editor = Editor(model, site, feed)
        site = editor.only_site()
        example, region = editor.examples[site], editor.region(site, positions, None, feed)
        basis = _orthonormal(directions, example[0, 0].numel(), site)

        @functools.lru_cache(maxsize=1)
        def donated(start: int, stop: int) -> Tensor:
            return editor.record(donor[start:stop])[site].flatten(2)

        def swap(basis: Tensor) -> Condition:
            basis = basis.to(example)

            def changes(rows: slice) -> dict[str, Change]:
                theirs = donated(rows.start, rows.stop)
                return {site: shift_within(region[rows], lambda x, at: (theirs[:, at] - x) @ basis.T @ basis)}

            return changes

        controls = [
            swap(random_subspace(len(basis), basis.shape[1], s)) for s in control_seeds(seed, n_controls)
        ]
        targets = targets_of(source, targets)
        scoring = Scoring.of(editor, feed, {site: region}, targets, metric, output, batch_size, donor)
        conditions = {"edited": [swap(basis)], "random": controls}
        title = f"Swapping a subspace of rank {len(basis)}"
        return compare(editor, feed, conditions, scoring, batch_size, title)


def _only_for(shift: Tensor, editor: Editor, site: str, heads: Units, neurons: Units) -> Tensor:
    """A shift over all of a site's features, which is zero outside the chosen heads and neurons."""
    example = editor.examples[site][0, 0]
    chosen = torch.arange(example.numel()).view(example.shape)
    if heads is not None:
        chosen = chosen[unit_numbers(heads, editor.n_heads(site), "head", site)]
    if neurons is not None:
        chosen = chosen[..., unit_numbers(neurons, editor.n_neurons(site), "neuron", site)]
    chosen, shift = chosen.flatten().to(shift.device), torch.atleast_1d(shift)
    if shift.shape[-1] not in (1, len(chosen), example.numel()):
        wanted = f"1, {len(chosen)} or {example.numel()}"
        raise ValueError(f"shift has {shift.shape[-1]} features, and for this choice it needs {wanted}")
    whole = shift.new_zeros(*shift.shape[:-1], example.numel())
    whole[..., chosen] = shift if shift.shape[-1] in (1, len(chosen)) else shift[..., chosen]
    return whole


def steer(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    shift: Float[Tensor, "*batch_pos features"] | float,
    targets: Tensor | None = None,
    *,
    positions: Positions = None,
    heads: Units = None,
    neurons: Units = None,
    output: Output = "edited",
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    n_controls: int = 3,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Add `shift` to a site: one vector, `[batch, 1, features]`, or `[batch, pos, features]`.

    With `heads` or `neurons` only those move, and `shift` may be one number, or hold only their features.
    The control adds the same shifts after a random rotation, so it has their rank and, token by token,
    their size. `targets` are the answers expected after the edit. See `ablate` for the rest.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, site, feed)
        site = editor.only_site()
        example, region = editor.examples[site], editor.region(site, positions, None, feed)
        shape = (len(feed), example.shape[1], example[0, 0].numel())
        shift = as_tensor(shift, "shift").to(example)
        if heads is not None or neurons is not None:
            shift = _only_for(shift, editor, site, heads, neurons)
        lead = shift.shape[:-1]
        if shift.shape[-1:] != shape[2:] or lead not in ((), (shape[0], 1), (1, shape[1]), (1, 1), shape[:2]):
            raise ValueError(
                f"shift has shape {list(shift.shape)}, but {site!r} needs {list(shape)} or one vector"
            )

        if shift.ndim == 3 and shift.any(-1).sum(1).max() == 1 < shift.shape[1]:
            # A shift that is zero at all other positions is an edit at one.
            region = region & shift.any(-1)[(..., *[None] * (region.ndim - 2))]
        targets = targets_of(inputs, targets)
        scoring = Scoring.of(editor, feed, {site: region}, targets, metric, output, batch_size)

        def add(rotation: Tensor | None) -> Condition:
            def changes(rows: slice) -> dict[str, Change]:
                own = shift[rows] if lead[:1] == shape[:1] else shift
                own = (own if rotation is None else own @ rotation).expand(rows.stop - rows.start, *shape[1:])
                return {site: shift_within(region[rows], lambda _, at: own[:, at])}

            return changes

        rotations = [random_subspace(shape[2], shape[2], s) for s in control_seeds(seed, n_controls)]
        conditions = {"edited": [add(None)], "random": [add(rotation.to(example)) for rotation in rotations]}
        return compare(editor, feed, conditions, scoring, batch_size, "Steering")
