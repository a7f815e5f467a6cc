"""Fit linear probes on some sequences, and score them and their controls on the others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from probes.hooks.feed import as_mask
from probes.hooks.positions import take
from probes.intervals import Estimate
from probes.linear import data
from probes.linear.data import Target
from probes.linear.fits import fit
from probes.linear.padding import Origin, first_tokens, origin_of, refuse_unmarked
from probes.linear.results import Probe, ProbeTable
from probes.linear.scores import score_fits, score_lookup


def linear_probe(
    activations: Float[Tensor, "sequence ..."],
    labels: Tensor,
    *,
    mask: Tensor | None = None,
    tokens: Tensor | None = None,
    untrained: Tensor | None = None,
    method: str = "ridge",
    alpha: float | None = None,
    standardize: bool = False,
    regression: bool | None = None,
    held_out: float | Tensor = 0.25,
    shuffled: bool = True,
    seed: int = 0,
) -> Probe:
    """Fit a linear probe, and score it on held-out sequences beside its controls.

    Args:
        activations: `[sequence, pos, features]` or `[sequence, features]`, on any device or memory-mapped.
        labels: `[sequence, pos]` or `[sequence]`. Integers are classes. Floats, which may have one
            more axis, make it a regression. In both, -100 is left out.
        mask: true at the tokens to use. The padding of a tensor from `capture` is left out anyway.
        tokens: the input tokens, which add the token-only control.
        untrained: the same site's activations in `untrained_copy(model)`, which add that control.
        method: "ridge" takes one pass over the data. "logistic" takes many, and is the better
            classifier where three or more classes lie along a line.
        alpha: the L2 penalty, as in scikit-learn's `Ridge`; for logistic probes it is 1 / C.
            By default the features' median variance, so that their scale does not matter.
        standardize: penalise as if every feature had unit variance.
        regression: True to regress on integer labels.
        held_out: the fraction of sequences to score on, or a boolean for each sequence.
        shuffled: False to skip the shuffled-label control.
    """
    if isinstance(activations, Mapping):
        raise ValueError("linear_probe takes one site's tensor, such as acts[site]; probe_all takes many")
    return probe_all(
        {"": activations},
        {"": labels},
        mask=mask,
        tokens=tokens,
        untrained=None if untrained is None else {"": untrained},
        method=method,
        alpha=alpha,
        standardize=standardize,
        regression=regression,
        held_out=held_out,
        shuffled=shuffled,
        seed=seed,
    )["", ""]


def probe_all(
    activations: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    *,
    mask: Tensor | None = None,
    tokens: Tensor | None = None,
    untrained: Mapping[str, Tensor] | None = None,
    by_position: bool = False,
    method: str = "ridge",
    alpha: float | None = None,
    standardize: bool = False,
    regression: bool | None = None,
    held_out: float | Tensor = 0.25,
    shuffled: bool = True,
    seed: int = 0,
) -> ProbeTable:
    """Probe every site for every label, on one split. The result's `.table` is a tidy DataFrame.

    The result of `capture` brings each site's padding mask and tokens. With `by_position`, each position,
    counted from a sequence's first real token, gets a probe of its own. See `linear_probe` for the rest.
    """
    if not (isinstance(activations, Mapping) and activations and isinstance(labels, Mapping) and labels):
        raise ValueError("probe_all needs a non-empty mapping of sites and one of labels, each by name")
    site, first = next(iter(activations.items()))
    first = data.as_activations(first, _named("activations", site))
    grid, device = first.shape[:2], first.device
    sites = {site: _on_grid(x, first, _named("activations", site)) for site, x in activations.items()}
    copies = {}
    if untrained is not None:
        if missing := [site for site in sites if site not in untrained]:
            raise ValueError(f"the untrained activations lack the site {missing[0]!r}")
        copies = {
            site: _on_grid(untrained[site], first, _named("untrained activations", site)) for site in sites
        }

    mask = None if mask is None else data.per_token(as_mask(mask), grid, "the mask").to(device)
    checked = {
        label: data.placed(data.per_token(values, grid, _named("labels", label), vectors=True), device)
        for label, values in labels.items()
    }
    is_test = data.held_out_sequences(grid[0], held_out, seed).to(device)[:, None]
    options = {"method": method, "alpha": alpha, "standardize": standardize}

    found: dict[tuple, Probe] = {}
    for origin, own in _by_origin(activations, grid):
        real = torch.ones(grid, dtype=torch.bool, device=device)
        if origin and origin.mask is not None:
            real = origin.mask.reshape(grid).bool().to(device)
        known = origin.tokens if origin and tokens is None else tokens
        known = None if known is None else data.per_token(known, grid, "the tokens").to(device)
        usable = real if mask is None else real & mask
        starts = (
            first_tokens(sites[own[0]], usable) if origin is None else real.byte().argmax(1, keepdim=True)
        )
        for valid, group in _sharing_rows(checked, usable):
            if origin is None and mask is None:
                for site in own:
                    refuse_unmarked(activations[site], valid, _named("activations", site))
            whole = _Problem.of(group, valid, is_test, regression)
            whole.require_variety()
            for position in range(grid[1]) if by_position else [None]:
                problem, at = whole, partial(_at, starts, position)
                if position is not None:
                    here = at(valid) & (starts + position < grid[1])
                    if not ((here & is_test).any() and (here & ~is_test).any()):
                        continue
                    column = {label: at(values) for label, values in group.items()}
                    problem = _Problem.of(column, here, is_test, regression)
                baselines = problem.baselines(None if known is None else at(known), starts[:, 0])
                decoys = [target.shuffled(seed) for target in problem.targets.values()] if shuffled else []
                for site in own:
                    x, copy = at(sites[site]), at(copies[site]) if copies else None
                    for label, probe in problem.solve(site, x, copy, decoys, baselines, options):
                        found[(site, label) if position is None else (site, label, position)] = probe
    return _tabulate(found, list(sites), list(labels))


def _at(starts: Tensor, position: int | None, values: Tensor) -> Tensor:
    return values if position is None else take(values, (starts + position).clamp(max=values.shape[1] - 1))


def _named(what: str, name: str) -> str:
    return f"the {what} {name!r}" if name else f"the {what}"


def _on_grid(activations: Tensor, first: Tensor, name: str) -> Tensor:
    """Checked activations, with the sequences, positions and device of the first site's."""
    activations = data.as_activations(activations, name)
    found, wanted = list(activations.shape[:2]), list(first.shape[:2])
    if found != wanted:
        raise ValueError(f"{name} have {found} sequences and positions, not {wanted}")
    return activations.to(first.device)


def _by_origin(activations: Mapping[str, Tensor], grid: torch.Size) -> list[tuple[Origin | None, list[str]]]:
    """Group the sites by the mask and tokens that came with them: a decoder's are not its encoder's."""
    groups: dict[tuple, tuple[Origin | None, list[str]]] = {}
    for site, x in activations.items():
        origin = origin_of(x)
        if hasattr(activations, "tokens"):
            origin = origin or Origin(getattr(activations, "mask", None), activations.tokens)
        elif origin:
            origin = Origin(origin.mask, None)
        if origin:
            origin = Origin(*(x if x is not None and x.numel() == grid.numel() else None for x in origin))
        groups.setdefault(tuple(map(id, origin or ())), (origin, []))[1].append(site)
    return list(groups.values())


def _sharing_rows(labels: dict[str, Tensor], usable: Tensor) -> list[tuple[Tensor, dict[str, Tensor]]]:
    """Group the labels that are defined on the same tokens, since those share one Gram matrix."""
    groups: list[tuple[Tensor, dict[str, Tensor]]] = []
    for label, values in labels.items():
        valid = data.labelled(values, usable)
        group = next((group for rows, group in groups if rows is valid or rows.equal(valid)), None)
        if group is None:
            groups.append((valid, group := {}))
        group[label] = values
    return groups


@dataclass(frozen=True)
class _Problem:
    """Labels that share their training and test rows."""

    grid: torch.Size
    train: Tensor
    test: Tensor
    targets: dict[str, Target]

    @classmethod
    def of(
        cls, labels: dict[str, Tensor], valid: Tensor, is_test: Tensor, regression: bool | None
    ) -> "_Problem":
        train, test = data.row_numbers(valid & ~is_test), data.row_numbers(valid & is_test)
        targets = {}
        for label, values in labels.items():
            name = _named("labels", label)
            if not len(train) or not len(test):
                side = "held-out" if len(train) else "training"
                raise ValueError(f"{name} are empty on the {side} sequences: all are masked or -100")
            if regression is False and values.is_floating_point():
                raise ValueError(f"{name} are floats, but classes must be integers")
            targets[label] = Target.of(values, train, test, name, regression or values.is_floating_point())
        return cls(valid.shape, train, test, targets)

    def require_variety(self) -> None:
        for label, target in self.targets.items():
            if target.is_constant:
                what = "value" if target.classes is None else f"class ({int(target.classes[0])})"
                raise ValueError(f"{_named('labels', label)} have only one {what} on the training sequences")

    def baselines(self, tokens: Tensor | None, starts: Tensor) -> dict[str, dict[str, Estimate]]:
        """The controls that need no activations, for each label."""
        keys: dict[str, tuple[Any, int]] = {"majority": (torch.zeros_like, 1)}
        if tokens is not None:
            flat = tokens.flatten()
            vocabulary = data.distinct(flat)
            keys["token_only"] = (lambda rows: data.encode(flat, rows, vocabulary), len(vocabulary))
        if (length := self.grid[1]) > 1:
            keys["position_only"] = (
                lambda rows: rows % length - starts.index_select(0, rows // length),
                length,
            )
        return {
            label: {
                name: score_lookup(*key, self.train, self.test, target, self.grid)
                for name, key in keys.items()
            }
            for label, target in self.targets.items()
        }

    def solve(
        self,
        site: str,
        activations: Tensor,
        untrained: Tensor | None,
        decoys: list[Target],
        baselines: dict[str, dict[str, Estimate]],
        options: dict[str, Any],
    ) -> Iterator[tuple[str, Probe]]:
        targets, name = list(self.targets.values()), _named("activations", site)
        fits = fit(activations, self.train, targets + decoys, name=name, **options)
        scores = score_fits(activations, self.test, targets + decoys, fits, name)
        controls = {"shuffled": scores[len(targets) :]} if decoys else {}
        if untrained is not None:
            name = _named("untrained activations", site)
            blind = fit(untrained, self.train, targets, name=name, **options)
            controls["untrained"] = score_fits(untrained, self.test, targets, blind, name)
        for number, (label, target) in enumerate(self.targets.items()):
            own = {control: estimates[number] for control, estimates in controls.items()}
            probe = Probe(
                metric="r2" if target.classes is None else "accuracy",
                estimates={"probe": scores[number], **baselines[label], **own},
                weight=fits[number].weight,
                bias=fits[number].bias,
                classes=target.classes,
                n_train=len(self.train),
                n_test=len(self.test),
                converged=fits[number].converged,
            )
            yield label, probe


def _tabulate(found: dict[tuple, Probe], sites: list[str], labels: list[str]) -> ProbeTable:
    rows = []
    for key in sorted(found, key=lambda key: (sites.index(key[0]), labels.index(key[1]), key[2:])):
        probe = found[key]
        score = dict(zip(("score", "low", "high"), probe.estimates["probe"], strict=True))
        where = dict(zip(("site", "label", "position"), key, strict=False))
        rows.append(where | {"metric": probe.metric} | score | probe.controls | {"n_test": probe.n_test})
    return ProbeTable(pd.DataFrame(rows), found)
