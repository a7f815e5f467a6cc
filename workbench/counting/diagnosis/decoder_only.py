"""The diagnosis of a model that answers inside its input: causal tests of its attention, and no forecast."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import plotly.graph_objects as go
import torch

from workbench import diagnosis
from workbench.counting.counting_heads import CountingHeads
from workbench.counting.instruments.bias import BiasTokens, find_bias_tokens
from workbench.counting.samples import share
from workbench.counting.task import ONE, OPEN, Counting
from workbench.diagnosis.printing import Brief
from workbench.diagnosis.wording import listed
from workbench.errors import InputError
from workbench.subject import Subject

LEAST_FOLLOWED = 0.8
# A token is only weighed against the ones if more attention on it lowers the answers.
_LEAST_LEVERAGE = 0.1
NO_FORECAST = (
    "there is no forecast for a decoder-only model: the formula needs one fixed query for each region, "
    "and here the queries change with the input"
)
_STREAM, _PASSES = 3, 40


@dataclass(frozen=True, eq=False, repr=False)
class DecoderOnlyDiagnosis(diagnosis.Diagnosis):
    """`mechanism` is a few sentences, or "undetermined", and `doubt` then says why.

    `followed` is how often an answer falls by exactly one when a single counted 1 is hidden from `heads`.
    `control` is the same for an earlier 1 that is not in the region.
    """

    heads: tuple[str, ...]
    followed: float
    control: float
    bias: BiasTokens

    @property
    def doubt(self) -> str | None:
        if self.warning:
            return "the model does not count"
        if not self.followed - self.control >= LEAST_FOLLOWED:
            return "hiding a counted 1 does not reliably take one from the answer, or hiding any 1 does"
        table = self.bias.table
        leverage = (table.leverage * table.is_bias).groupby(table.region).sum()
        if missing := leverage.index[leverage < _LEAST_LEVERAGE].tolist():
            return (
                f"ablation confirms no bias token in region {missing[0]}, so it may be counted some other way"
            )
        return None

    @property
    def mechanism(self) -> str:  # type: ignore[override]
        if self.doubt:
            return diagnosis.UNDETERMINED
        leaning = self.bias.in_words()
        return (
            f"From each answering position, {listed(self.heads)} attend{'s' * (len(self.heads) == 1)} to the "
            "ones inside the region and to some other tokens, its bias tokens, and the count is read from "
            f"the balance between the two. {leaning[0].upper()}{leaning[1:]}."
        )

    @property
    def reason(self) -> str:  # type: ignore[override]
        return f"No algorithm is named, because {self.doubt}." if self.doubt else self._evidence

    @property
    def _evidence(self) -> str:
        return (
            f"Hiding one of a region's ones from {listed(self.heads)} lowers its answer by exactly one in "
            f"{self.followed:.0%} of cases; hiding a 1 before the region does so in {self.control:.0%}. "
            f"{self.bias.summary()}."
        )

    def summary(self) -> str:
        return f"The mechanism is {diagnosis.UNDETERMINED}: {self.doubt}." if self.doubt else self.mechanism

    def plot(self) -> go.Figure:
        return self.bias.plot()

    def forecast(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{NO_FORECAST}; `shifts` has the measured accuracies")

    verify = forecast

    def _study_brief(self) -> Brief:
        evidence = [self._evidence, self.results["accuracy"].summary(), f"T{NO_FORECAST[1:]}."]
        return Brief(self.summary(), evidence)

    def _study_json(self) -> dict[str, Any]:
        return {
            "study": "counting",
            "doubt": self.doubt,
            "heads": list(self.heads),
            "followed": self.followed,
            "control": self.control,
            "bias_tokens": {str(region): shares for region, shares in self.bias.by_region.items()},
            "forecasts": {},
            "no_forecast": NO_FORECAST,
        }


def examine_decoder_only(subject: Subject[Counting]) -> DecoderOnlyDiagnosis:
    batch = subject.sample(subject.rows(1 / _PASSES, subject.width, least=128, most=512), _STREAM)
    heads, generator = CountingHeads.of(subject, batch), torch.Generator().manual_seed(subject.seed)
    intact = heads.answers()

    def lowered(candidates: torch.Tensor) -> float:
        """How often hiding one of the candidates, drawn at random, takes one from the answer."""
        chosen = (torch.rand(candidates.shape, generator=generator) + candidates).argmax(2, keepdim=True)
        shift = torch.zeros(candidates.shape).scatter(2, chosen, -math.inf).where(candidates, 0)
        hits = (heads.answers(shift) == intact - 1)[candidates.any(2)]
        return share(hits) if len(hits) else 0.0

    opened = (heads.keys == OPEN).cumsum(1)[:, None]
    earlier = (heads.keys == ONE)[:, None] & (opened <= torch.arange(subject.task.regions)[:, None])
    names = tuple(f"{heads.layer}H{head}" for head in heads.heads or ())
    return DecoderOnlyDiagnosis(
        names, lowered(heads.counted), lowered(earlier), find_bias_tokens(heads), subject=subject
    )
