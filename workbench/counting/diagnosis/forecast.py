"""Forecast a model's accuracy under a shift, from the formula alone, and say why."""

import math
from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.intervals import Estimate
from workbench.counting.diagnosis.formula import TYPES, Formula, Mix
from workbench.counting.instruments.bias import BiasTokens, token_label
from workbench.counting.samples import share
from workbench.counting.task import ONE, Counting
from workbench.diagnosis.evidence.shifts import AGREES, measured_first, status_of
from workbench.diagnosis.wording import listed
from workbench.task import Batch

NOTABLE_DROP = 0.05
# The formula is fitted, scored, made to forecast and verified on four different samples.
FIT_SEED, SCORE_SEED, FORECAST_SEED, VERIFY_SEED = 0, 1, 2, 100
_RARE_QUANTILE = 0.995
_LEAST_SCALING = 0.02


def setting(changes: dict[str, Any]) -> str:
    """A shift in words, such as "3 regions"."""
    regions = "{} region" + "s" * (changes.get("regions") != 1)
    words = {"length": "length {}", "regions": regions, "density": "a density of {}"}
    return listed(
        [words.get(name, name + " = {}").format(value) for name, value in changes.items()] or ["no shift"]
    )


@dataclass(frozen=True, repr=False)
class Forecast:
    """`accuracy` is None if the model cannot read such inputs at all, and NaN if a forecast has no basis.

    The model is run when `measured` or `status` is first read, which printing does.
    """

    setting: str
    accuracy: float | None
    by_region: tuple[float, ...]
    reason: str
    measure: InitVar[Callable[[], Estimate] | None] = None

    def __post_init__(self, measure: Callable[[], Estimate] | None) -> None:
        object.__setattr__(self, "measure", measure)

    @cached_property
    def _measurement(self) -> Estimate | None:
        measure = vars(self)["measure"]
        return measure() if measure else None

    @property
    def measured(self) -> float:
        return self._measurement.value if self._measurement else math.nan

    @property
    def status(self) -> str:
        """agrees, contradicted or unchecked; empty if there is no forecast."""
        return "" if self.accuracy is None else status_of(self.accuracy, self._measurement)

    def __repr__(self) -> str:
        if self.accuracy is None or self._measurement is None:
            figure = f"{self.accuracy:.1%}, unchecked" if self.status else "no forecast"
            return f"With {self.setting}: {figure}; {self.reason}."
        told = {AGREES: "The formula's reason: ", "": "No forecast: "}.get(
            self.status, "The formula expected that "
        )
        return (
            f"With {self.setting}: {measured_first(self._measurement, self.accuracy)}. {told}{self.reason}."
        )


@dataclass(frozen=True, eq=False)
class FormulaRun:
    """The formula on a sample of one task."""

    counts: Int[Tensor, "batch region"]
    formula: Formula
    tokens: Int[Tensor, "batch pos"]

    @staticmethod
    def of(formula: Formula, task: Counting, batch: Batch) -> "FormulaRun":
        return FormulaRun(batch.targets[:, : task.regions], formula, batch.tokens)

    @cached_property
    def mix(self) -> Mix:
        return self.formula.mix(self.tokens)

    @property
    def answers(self) -> Int[Tensor, "batch region"]:
        return self.mix.logits[:, : self.counts.shape[1]].argmax(-1)

    def accuracy(self, region: int) -> float:
        return share((self.answers == self.counts)[:, region])

    def scale(self, region: int) -> float:
        """The answers, as a multiple of the true counts."""
        return max(1, int(self.answers[:, region].sum())) / max(1, int(self.counts[:, region].sum()))

    def role_weights(self, region: int) -> tuple[Float[Tensor, " role"], Float[Tensor, " role"]]:
        """In units of a counted 1: the weight of one token of each role, and of all its tokens together."""
        counted = counted_role(region)
        rows = self.mix.counts[:, counted] > 0
        shares, counts = self.mix.shares[rows, region], self.mix.counts[rows]
        unit = shares[:, counted] / counts[:, counted]
        total = shares.sum(0)
        return total / (unit @ counts.double()).clamp(min=1e-30), total / unit.sum().clamp(min=1e-30)

    def bias_weights(self, region: int) -> Float[Tensor, " type"]:
        """The weight of each token type, the counted ones aside."""
        together = self.role_weights(region)[1]
        together[counted_role(region)] = 0
        return together.view(-1, TYPES).sum(0)


def counted_role(region: int) -> int:
    """The role of the ones inside a region, which is numbered from 0."""
    return (2 * region + 1) * TYPES + ONE


def explain(
    changes: dict[str, Any],
    trained: FormulaRun,
    shifted: FormulaRun,
    without_drift: FormulaRun,
    bias: BiasTokens,
) -> Forecast:
    """The formula's accuracy under a shift, and what goes wrong in each region that loses five points."""
    regions = range(shifted.counts.shape[1])
    by_region = tuple(shifted.accuracy(region) for region in regions)
    groups: dict[tuple[str, str], dict[int, str]] = {}
    for region in regions:
        if by_region[region] < trained.accuracy(region) - NOTABLE_DROP:
            cause, effect = _cause(region, trained, shifted, without_drift, bias)
            groups.setdefault((cause, effect), {})[region + 1] = f"{abs(shifted.scale(region) - 1):.0%}"
    reasons = []
    for (cause, effect), sizes in groups.items():
        noun, ending, owner = ("regions", "", "their") if len(sizes) > 1 else ("region", "s", "its")
        size = listed(set(sizes.values()) if len(set(sizes.values())) == 1 else sizes.values())
        reasons.append(
            f"{noun} {listed(sizes)} {cause.format(s=ending)}, so with {setting(changes)} "
            f"{owner} {effect.format(size=size)}"
        )
    reason = "; ".join(reasons) or _why_it_holds(changes, trained, shifted, bias)
    return Forecast(setting(changes), sum(by_region) / len(by_region), by_region, reason)


def _cause(
    region: int, trained: FormulaRun, shifted: FormulaRun, without_drift: FormulaRun, bias: BiasTokens
) -> tuple[str, str]:
    """What goes wrong in a region, and what that does to its counts, as templates."""
    counts = shifted.counts[:, region]
    rare = int(trained.counts.double().quantile(_RARE_QUANTILE))
    if share(counts[shifted.answers[:, region] != counts] > rare) > 0.5:
        return f"rarely held more than {rare} ones in training", "larger counts are misread"
    error = math.log(shifted.scale(region))
    if abs(error) < _LEAST_SCALING:
        return "lose{s} precision", "counts scatter to both sides"
    effect = "counts come out {size} too " + ("high" if error > 0 else "low")
    if sources := bias.indirect.get(region + 1):
        return "read{s} the count from " + token_label(next(iter(sources))), effect
    rows = bias.table[bias.table.region == region + 1]
    growth = (shifted.bias_weights(region) + 1e-9) / (trained.bias_weights(region) + 1e-9)
    # A bias that grows by a factor g, with leverage l, divides the counts by g to the power l.
    explained = -torch.tensor(rows.leverage.to_numpy()) * growth[: len(rows)].log() / error
    if explained.max() >= 1 / 3:
        return "lean{s} on " + token_label(rows.token.iloc[int(explained.argmax())]), effect
    if math.log(without_drift.scale(region)) / error < 1 / 2:
        return "use{s} keys and values that change with the token counts", effect
    return "lean{s} on several roles whose balance changes", effect


def _why_it_holds(changes: dict[str, Any], trained: FormulaRun, shifted: FormulaRun, bias: BiasTokens) -> str:
    verdict = f"no region loses {NOTABLE_DROP * 100:.0f} points with {setting(changes)}"
    biased = [region for region in range(shifted.counts.shape[1]) if bias.by_region[region + 1]]
    growth = [
        float(shifted.bias_weights(region).sum() / trained.bias_weights(region).sum()) for region in biased
    ]
    if not growth or not all(0 < factor < math.inf for factor in growth):
        return verdict
    moved = max(abs(factor - 1) for factor in growth)
    change = "under 1%" if moved < 0.01 else f"{moved:.0%} at most"
    return f"{verdict}; a bias changes in weight by {change}"
