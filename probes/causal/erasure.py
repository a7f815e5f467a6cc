"""LEACE: remove all that a linear probe could read of a concept, and see whether the model needed it."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes.causal.effects import Condition, Effect, compare
from probes.causal.interventions import Editor
from probes.causal.scoring import Metric, Output, Scoring, targets_of
from probes.causal.subspaces import control_seeds, random_subspace, shift_within
from probes.hooks.feed import as_mask
from probes.hooks.positions import Positions
from probes.hooks.running import Feed, Inputs, batches, evaluating
from probes.linear import data
from probes.linear.padding import origin_of, refuse_unmarked
from probes.precision import precise, widened

with warnings.catch_warnings():
    # concept-erasure scripts a helper that is not used here, and torch deprecates scripting.
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    from concept_erasure import LeaceEraser, LeaceFitter


def fit_eraser(
    activations: Float[Tensor, "sequence ..."], labels: Tensor, *, mask: Tensor | None = None
) -> LeaceEraser:
    """Fit concept-erasure's LEACE on training activations; call the result on any others to erase.

    Shapes and labels are those of `linear_probe`. The eraser's rank is `len(eraser.proj_right)`.
    """
    origin, whole = origin_of(activations), activations
    activations = data.as_activations(activations, "the activations")
    usable = torch.ones(activations.shape[:2], dtype=torch.bool, device=activations.device)
    for given in (mask, origin and origin.mask):
        if given is not None:
            usable &= data.per_token(as_mask(given), usable.shape, "the mask").to(usable)
    labels, chosen = _labelled(labels, usable)
    if origin is None and mask is None:
        refuse_unmarked(whole, chosen, "the activations")
    rows, concept = _concept(labels, chosen)
    pieces = data.read_rows(activations, rows, concept.width)
    return _fit(((x, concept.train[place]) for place, x in pieces), concept)


def _labelled(labels: Any, usable: Tensor) -> tuple[Tensor, Tensor]:
    """The checked labels, and the usable tokens that have one."""
    labels = data.placed(data.per_token(labels, usable.shape, "the labels", vectors=True), usable.device)
    return labels, data.labelled(labels, usable)


def _concept(labels: Tensor, chosen: Tensor) -> tuple[Tensor, data.Target]:
    rows = data.row_numbers(chosen)
    if len(rows) < 2:
        raise ValueError("the labels are empty: all are masked or -100")
    concept = data.Target.of(labels, rows, rows[:1], "the labels", labels.is_floating_point())
    if concept.is_constant:
        raise ValueError("the labels have only one class or value, so there is nothing to erase")
    return rows, concept


def _fit(pieces: Iterable[tuple[Tensor, Tensor]], concept: data.Target) -> LeaceEraser:
    fitter = None
    spread = concept.train.std(0).clamp(min=1e-30) if concept.classes is None else None
    for x, z in pieces:
        like, x = x[:0], precise(x)
        # The default tolerance drops rare classes. Shrinkage would send part of the edit along directions
        # that the activations never take, and the trace constraint would raise the rank.
        fitter = fitter or LeaceFitter(
            x.shape[1],
            concept.width,
            device=x.device,
            dtype=x.dtype,
            svd_tol=1e-6,
            shrinkage=False,
            constrain_cov_trace=False,
        )
        z = z / spread if spread is not None else z[:, None] == torch.arange(concept.width, device=z.device)
        fitter.update(x, z.to(x.device).to(x.dtype))
    if fitter is None or not fitter.sigma_xx.isfinite().all():
        raise ValueError("the activations hold NaN or infinite values")
    # Directions that vary by rounding alone would be blown up by the whitening.
    floor = (100 * torch.finfo(like.dtype).eps) ** 2 * (
        fitter.sigma_xx.trace() + fitter.mean_x.square().sum()
    )
    fitter.sigma_xx_.diagonal().add_(floor * fitter.n / fitter.x_dim)
    eraser = fitter.eraser
    used = eraser.proj_right.any(1)
    parts = eraser.proj_left[:, used], eraser.proj_right[used], eraser.bias
    return LeaceEraser(*(part.to(like.dtype).to(like.device) for part in parts))


def erase(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    labels: Tensor,
    targets: Tensor | None = None,
    *,
    positions: Positions = None,
    output: Output = "edited",
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    held_out: float | Tensor = 0.5,
    n_controls: int = 3,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Erase a concept from a site with LEACE, and score the model on held-out sequences.

    The eraser is fitted on the other sequences, and acts wherever `labels` is not -100. The control,
    `effect["random"]`, takes a random subspace of the same rank to its mean. See `ablate` for the rest.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, site, feed)
        site = editor.only_site()
        labels, chosen = _labelled(labels, editor.positions(site, positions, feed))
        is_test = data.held_out_sequences(len(feed), held_out, seed).cpu()
        if is_test.all() or not is_test.any():
            raise ValueError("held_out must leave sequences both to fit on and to score on")
        train, test = feed[~is_test], feed[is_test]
        region, targets = editor.region(site, chosen, None, feed), targets_of(inputs, targets)
        scoring = Scoring.of(editor, feed, {site: region}, targets, metric, output, batch_size)[is_test]
        rows, concept = _concept(labels[~is_test], chosen[~is_test])

        def pieces() -> Iterable[tuple[Tensor, Tensor]]:
            slices, length = batches(model, train, batch_size), chosen.shape[1]
            ends = torch.searchsorted(
                rows.cpu(), torch.tensor([part.stop * length for part in slices])
            ).tolist()
            for part, start, end in zip(slices, [0, *ends], ends, strict=False):
                if start < end:
                    x = editor.record(train[part])[site].flatten(2).flatten(0, 1)
                    x = x.index_select(0, rows[start:end] - part.start * length)
                    yield widened(x), concept.train[start:end]

        eraser = _fit(pieces(), concept)
        region = region[is_test]

        def remove(write: Tensor, read: Tensor) -> Condition:
            return lambda part: {
                site: shift_within(region[part], lambda x, _: (eraser.bias - x) @ read.T @ write)
            }

        rank, width = eraser.proj_right.shape
        bases = [random_subspace(rank, width, s).to(eraser.bias) for s in control_seeds(seed, n_controls)]
        conditions = {
            "edited": [remove(eraser.proj_left.T, eraser.proj_right)],
            "random": [remove(basis, basis) for basis in bases],
        }
        return compare(editor, test, conditions, scoring, batch_size, f"Erasing rank {rank} with LEACE")
