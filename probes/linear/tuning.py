"""Tuning curves: each unit's mean activation at each value of a variable, and how much that explains."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.hooks.running import IGNORE, as_tensor
from probes.linear.data import held_out_sequences

# A variable explains a unit if it closes this much of the gap between its best shuffled copy and 1.
_EXPLAINS, _LEAST_LEAD, _NEAR_TIE = 0.5, 0.05, 0.01
_SHUFFLES, _MOST_VALUES, _BINS, _MOST_PARTS = 5, 256, 24, 16


def variables_of(
    labels: Any,
    latents: Mapping[str, Tensor],
    tokens: Tensor | None,
    real: Bool[Tensor, "batch pos"],
    added: int,
) -> dict[str, Tensor]:
    """One number for each token, by name. A variable of several numbers is split into its parts.

    One that is given for the input's tokens is undefined at the `added` positions before them.
    """
    given = {"label": labels} if labels is not None and not isinstance(labels, Mapping) else labels
    plain = {"position": real.cumsum(1) - 1} | ({} if tokens is None else {"token": tokens})
    variables = {}
    for name, values in ({**latents, **plain, **latents} if given is None else given).items():
        values = as_tensor(values, f"the labels {name!r}").cpu()
        values = values.reshape(-1, 1).expand(real.shape) if values.shape == real.shape[:1] else values
        if added and values.shape[:2] == real[:, added:].shape:
            values = torch.cat([torch.full_like(values[:, :1].double(), IGNORE)] * added + [values], 1)
        if values.shape == real.shape:
            variables[name] = values
        elif values.shape[:-1] == real.shape and values.shape[2] <= _MOST_PARTS:
            variables |= {f"{name}[{n}]": part for n, part in enumerate(values.unbind(2))}
        elif given is not None:
            wanted = f"{list(real.shape)} or [{len(real)}]"
            raise ValueError(
                f"the labels {name!r} have shape {list(values.shape)}, and the site needs {wanted}"
            )
    return variables


def explain(
    activations: Float[Tensor, "batch pos unit"],
    variables: Mapping[str, Tensor],
    chosen: Bool[Tensor, "batch pos"],
    places: Int[Tensor, "batch pos"],
    seed: int,
) -> tuple[dict[str, Any], pd.DataFrame]:
    """The columns `variable`, `explained`, `control` and `coverage`, and each unit's best curve."""
    width, generator = activations.shape[2], torch.Generator().manual_seed(seed)
    held_out = held_out_sequences(len(chosen), 0.5, seed)[:, None].expand_as(chosen)
    names, best = np.full(width, None), torch.full((5, width), -torch.inf, dtype=torch.float64)
    coded = {}
    for name, values in variables.items():
        valid = chosen & (values.double() != IGNORE) & values.double().isfinite()
        if held_out[valid].any() and not held_out[valid].all():
            coded[name] = valid, *_coded(values[valid].double())
    curves = {}
    # Of variables that nearly tie, the one with the fewest values says the most.
    for name, (valid, codes, levels) in sorted(coded.items(), key=lambda item: len(item[1][2])):
        if len(levels) < 2:
            continue
        x, test = activations[valid].double(), held_out[valid]
        varies = x.var(0) > 1e-3 * activations[chosen].var(0) + 1e-10 * x.mean(0).square()
        score = _r2(x, codes, test)
        copies = (_shuffled(codes, places[valid], generator) for _ in range(_SHUFFLES))
        control = torch.stack([_r2(x, copy, test) for copy in copies]).amax(0).clamp(min=0)
        clear = score - control >= (_EXPLAINS * (1 - control)).clamp(min=_LEAST_LEAD)
        coverage = torch.full_like(score, len(x) / int(chosen.sum()))
        merit = score * coverage + 2 * clear
        better = varies & (merit > best[0] + _NEAR_TIE)
        best = torch.stack([merit, score, control, coverage, clear]).where(better, best)
        names[better.numpy()] = name
        means = _means(x, codes)
        curves[name] = levels, means, _means((x - means[codes]).square(), codes).sqrt()
    rows = [
        (unit, name, *point)
        for unit, name in enumerate(names)
        if name is not None
        for point in zip(
            curves[name][0].tolist(), *(y[:, unit].tolist() for y in curves[name][1:]), strict=True
        )
    ]
    _, explained, control, coverage, clear = best.where(best.isfinite(), torch.nan).numpy()
    columns = {
        "variable": np.where(clear == 1, names, np.full(width, None)),
        "explained": explained,
        "control": control,
        "coverage": coverage,
    }
    return columns, pd.DataFrame(rows, columns=["neuron", "variable", "value", "mean", "spread"])


def _coded(values: Float[Tensor, " token"]) -> tuple[Int[Tensor, " token"], Float[Tensor, " level"]]:
    """Each value's level. Many different values are put in bins that hold equally many."""
    levels, codes = values.unique(return_inverse=True)
    if len(levels) <= (_MOST_VALUES if levels.equal(levels.round()) else _BINS):
        return codes, levels
    edges = values.sort().values[torch.arange(1, _BINS) * len(values) // _BINS]
    codes = torch.bucketize(values, edges).unique(return_inverse=True)[1]
    return codes, _means(values[:, None], codes)[:, 0]


def _means(x: Tensor, codes: Tensor, size: int | None = None) -> Float[Tensor, "level unit"]:
    counts = codes.bincount(minlength=size or 0)[:, None]
    return (x.new_zeros(len(counts), x.shape[1]).index_add_(0, codes, x) / counts).where(
        counts > 0, x.mean(0)
    )


def _r2(x: Float[Tensor, "token unit"], codes: Tensor, test: Tensor) -> Float[Tensor, " unit"]:
    guess, x = _means(x[~test], codes[~test], int(codes.max()) + 1)[codes[test]], x[test]
    total = (x - x.mean(0)).square().sum(0)
    return (1 - (x - guess).square().sum(0) / total).where(total > 0, 0)


def _shuffled(codes: Tensor, places: Tensor, generator: torch.Generator) -> Tensor:
    """The codes dealt to other sequences at the same position, so that position explains as much as before.

    If that changes nothing, the variable is one of position alone, and they are dealt to any token.
    """
    order = torch.randperm(len(codes), generator=generator)
    dealt = torch.empty_like(codes)
    dealt[places.argsort(stable=True)] = codes[order[places[order].argsort(stable=True)]]
    return codes[order] if dealt.equal(codes) else dealt
