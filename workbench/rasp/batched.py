"""Run a program on a whole batch of tensors, through its tables."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from workbench.rasp.graph import Aggregate, Attend, Op
from workbench.rasp.language import indices, tokens
from workbench.rasp.layout import Head
from workbench.rasp.tables import UNDEFINED, Tables
from workbench.rasp.values import identity, is_number, mean, numbering

Codes = Int[Tensor, "batch pos"]
SMALLEST_GAP = 1e-13


@dataclass(frozen=True)
class BatchValues:
    """Each variable's codes (-1 where it is undefined, and on padding), and each selector's matrix."""

    codes: dict[Op, Codes]
    selected: dict[Op, Bool[Tensor, "batch query key"]]


class Batched:
    def __init__(self, tables: Tables) -> None:
        self.tables, self.layout, self.causal = tables, tables.layout, tables.causal
        self._arrays: dict[Any, np.ndarray] = {**tables.selected, **tables.maps}  # type: ignore[dict-item]
        for op in self.layout.variables:
            if isinstance(op, Aggregate):
                self._arrays |= {(op, name): array for name, array in self._mean_tables(op).items()}
        self._on_device: dict[torch.device, dict[Any, Tensor]] = {}

    def __call__(
        self, symbols: Codes, mask: Bool[Tensor, "batch pos"], given: Mapping[Op, Codes] | None = None
    ) -> BatchValues:
        """Trace token numbers, without BoS. `given` overrides some variables, for counterfactuals."""
        device, given = symbols.device, given or {}
        if device.type == "mps":  # It has no float64.
            trace = self(symbols.cpu(), mask.cpu(), {op: codes.cpu() for op, codes in given.items()})
            return BatchValues(
                *({op: x.to(device) for op, x in part.items()} for part in (trace.codes, trace.selected))
            )
        if device not in self._on_device:
            self._on_device[device] = {key: torch.tensor(x, device=device) for key, x in self._arrays.items()}
        arrays, places = self._on_device[device], torch.arange(symbols.shape[1], device=device)
        visible = mask[:, None, :] & (places <= places[:, None]) if self.causal else mask[:, None, :]
        codes: dict[Op, Tensor] = {tokens: symbols, indices: places.expand_as(symbols)}
        matrices: dict[Op, Tensor] = {}
        for op in self.layout.variables:
            if isinstance(op, Attend):
                selected = visible
                for clause in self.layout.clauses[op]:
                    rows = arrays[clause][codes[clause.queries]]
                    keys = codes[clause.keys].clamp(min=0)[:, None, :].expand(-1, len(places), -1)
                    selected = selected & rows.gather(2, keys)
                matrices[op] = selected
                found = (
                    self._mean(op, selected, codes, arrays) if isinstance(op, Aggregate) else selected.sum(-1)
                )
                broken = torch.stack([codes[each] < 0 for each in self.layout.operands(op)]).any(0)
                codes[op] = found.masked_fill((broken & mask).any(1, keepdim=True), UNDEFINED)
            elif op.inputs:
                sources = [codes[source] for source in self.layout.sources[op]]
                codes[op] = arrays[op][tuple(sources)].masked_fill(
                    torch.stack(sources).amin(0) < 0, UNDEFINED
                )
            codes[op] = given.get(op, codes[op]).masked_fill(~mask, UNDEFINED)
        return BatchValues(codes, matrices)

    def _mean_tables(self, op: Aggregate) -> dict[str, np.ndarray]:
        inputs, code_of = self.tables.values[op.values], numbering(self.tables.values[op])
        means = self.tables.means[op] or (0,)
        points = np.array(means, dtype=float)
        if self.tables.widest[op] > 1 and (np.diff(points) < SMALLEST_GAP * np.abs(points).max()).any():
            raise self.tables.refusal(op, "two of its means are too close to tell apart in double precision")
        return {
            "number": np.array([float(value) if is_number(value) else np.nan for value in inputs]),
            "alone": np.array([code_of[identity(mean([value]))] for value in inputs]),
            "midpoints": (points[1:] + points[:-1]) / 2,
            "nearest": np.array([code_of.get(identity(value), UNDEFINED) for value in means]),
            "default": np.array(code_of[identity(op.default)]),
        }

    def _mean(
        self, op: Aggregate, selected: Tensor, codes: dict[Op, Codes], arrays: dict[Any, Tensor]
    ) -> Codes:
        values, width = codes[op.values][:, None, :], selected.sum(-1)
        # A value that is no number is NaN here, and so spoils any mean that it enters.
        means = arrays[op, "number"][values].where(selected, 0).sum(-1) / width
        nearest = arrays[op, "nearest"][torch.bucketize(means.nan_to_num(), arrays[op, "midpoints"])]
        highest = values.where(selected, UNDEFINED).amax(-1)
        agree = ((values == highest[..., None]) | ~selected).all(-1)
        found = arrays[op, "alone"][highest].where(agree, nearest.masked_fill(means.isnan(), UNDEFINED))
        return found.where(width > 0, arrays[op, "default"])


def ideal_pattern(head: Head, selected: Bool[Tensor, "batch pos pos"]) -> Float[Tensor, "batch query key"]:
    """The attention that a head of the program calls for, with BoS as key 0. BoS has no row."""
    empty = ~selected.any(-1, keepdim=True)
    weights = torch.cat([empty | head.counts, selected], -1).float()
    return weights / weights.sum(-1, keepdim=True)
