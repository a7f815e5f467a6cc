"""What a model will answer under other probabilities and lengths, from its recorded answers on the like."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes import Result
from workbench.automata.diagnosis.error_curve import ErrorCurve
from workbench.automata.diagnosis.extrapolation import Extrapolation
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.task import Simulation
from workbench.diagnosis.evidence.shifts import Shifts
from workbench.diagnosis.guessing import commonest
from workbench.errors import InputError
from workbench.failures.features import Features
from workbench.failures.predictor import Predictor
from workbench.failures.survey import Survey, accuracy_of, measured
from workbench.failures.trials import marked_first, widened
from workbench.task import UNSCORED, Batch

_FORECAST_TOKENS, _OWN_SHARE = 2**16, 0.25


def _standard_shifts(task: Simulation) -> dict[str, Simulation]:
    """Not a subclass's own, which a forecast may know nothing about."""
    return cast(dict[str, Simulation], Simulation.shifts(task))


def skewed(task: Simulation) -> dict[str, Simulation]:
    """The shifts that keep the length."""
    return {name: one for name, one in _standard_shifts(task).items() if one.length == task.length}


@dataclass(frozen=True, eq=False)
class ShiftForecast(Result):
    """It holds the model's answers on the task's shifts, and no model. `shifts` tests the `extrapolation`."""

    task: Simulation = field(repr=False)
    extrapolation: Extrapolation = field(repr=False)
    survey: Survey = field(repr=False)
    predictor: Predictor = field(repr=False)
    longest: float = field(repr=False)

    @classmethod
    def of(cls, subject: Simulator, extrapolation: Extrapolation, survey: Survey) -> "ShiftForecast":
        task = subject.task
        # A subclass's own shifts may change the right answers.
        alike = [x for x in survey.trials.values() if extrapolation.covers(x.task)]
        predictor = Predictor.of(subject, [measured(subject, task, _OWN_SHARE), *alike], Features.of(subject))
        return cls(task, extrapolation, survey, predictor, np.floor(subject.longest / task.stride))

    def accuracy(self, task: Simulation) -> float:
        """The accuracy to expect on a variant from `task.vary`. If it is NaN, `why_not` has the reason."""
        if (task.automaton, task.classes) != (self.task.automaton, self.task.classes):
            raise InputError(
                "a forecast holds for other probabilities and lengths, not for another automaton or labels"
            )
        self._require_readable(task.length)
        if self.why_not(task):
            return math.nan
        for trials in (self.predictor.recorded[0], *self.survey.trials.values()):
            if trials.task == task:
                return accuracy_of(trials).value
        batch = task.sample(max(64, _FORECAST_TOKENS // task.length), device="cpu")
        return 1 - float(self.predictor.chances(batch).mean())

    def why_not(self, task: Simulation) -> str | None:
        """Why there is no basis for a forecast on a variant of the task, or None if there is."""
        checked = self.predictor.longest // self.task.stride
        remedy = "measure this variant with wb.accuracy"
        if task.length > checked:
            return f"the model was checked up to length {checked}; {remedy}"
        if task.length > self.task.length and task.symbol_probabilities != self.task.symbol_probabilities:
            return f"longer inputs and other probabilities were each measured alone; {remedy}"
        return None

    def chances(self, symbols: Int[Tensor, "batch pos"]) -> Float[np.ndarray, "batch pos"]:
        """The chance that each answer is wrong; NaN past the longest input that was checked."""
        self._require_readable(symbols.shape[1])
        chances = self.predictor.chances(self._labelled(symbols)).view(symbols.shape).numpy()
        chances[:, self.predictor.longest // self.task.stride :] = np.nan
        return chances

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Tensor | None = None
    ) -> Int[Tensor, "batch pos"]:
        """The model's likeliest answers, wrong ones included."""
        tokens, stride = torch.atleast_2d(torch.as_tensor(tokens)), self.task.stride
        real = (
            torch.ones_like(tokens).bool() if mask is None else mask.to(tokens.device).bool().view_as(tokens)
        )
        real_first = marked_first(real)
        self._require_readable(math.ceil((width := int(real.sum(1).max())) / stride))
        symbols, kept = (x.gather(1, real_first)[:, :width:stride].cpu() for x in (tokens * real, real))
        answers = self.predictor.answers(self._labelled(symbols, kept))[:, ::stride].repeat_interleave(
            stride, 1
        )
        answers = widened(answers, tokens.shape[1], UNSCORED).to(tokens.device)
        return answers.scatter(1, real_first, answers).where(real, UNSCORED)

    @property
    def risk(self) -> ErrorCurve:
        return self.extrapolation.risk

    @property
    def beyond(self) -> float | None:
        return self.extrapolation.beyond

    @property
    def mistakes(self) -> Int[np.ndarray, " class"]:
        """The commonest wrong answer for each right one, on the task's own inputs."""
        size = self.task.n_classes
        return commonest(*self._wrong_answers, default=(np.arange(size) + 1) % size)

    @property
    def repeats(self) -> Float[np.ndarray, " class"]:
        """The share of the wrong answers that it accounts for."""
        (truths, answers), classes = self._wrong_answers, range(self.task.n_classes)
        return np.array(
            pd.Series(answers == self.mistakes[truths])
            .groupby(truths)
            .mean()
            .reindex(classes, fill_value=1.0)
        )

    @property
    def _wrong_answers(self) -> tuple[np.ndarray, np.ndarray]:
        own = self.predictor.recorded[0]
        return own.batch.targets[own.wrong].numpy(), own.answers[own.wrong].numpy()

    @cached_property
    def shifts(self) -> Shifts:
        unshifted = self.accuracy(self.task)
        return Shifts.of(self.survey, lambda _, task: self.extrapolation.accuracy(task), unshifted)

    @cached_property
    def table(self) -> pd.DataFrame:
        """The `accuracy` on some standard shifts. Learned positions make a longer input unreadable."""
        shifts = {"as trained": self.task, **_standard_shifts(self.task)}
        rows = [
            (name, self.accuracy(task) if (readable := task.length <= self.longest) else math.nan, readable)
            for name, task in shifts.items()
        ]
        tested = self.shifts.table[["shift", "forecast", "status"]].rename(
            columns={"forecast": "extrapolated"}
        )
        return pd.DataFrame(rows, columns=["shift", "accuracy", "readable"]).merge(tested, how="left")

    def summary(self) -> str:
        worst = self.table.loc[self.table["accuracy"].idxmin()]
        if worst["accuracy"] >= 0.995:
            return "No shift that was tried breaks the model"
        return f"The lowest accuracy is {worst['accuracy']:.0%} ({worst['shift']})"

    def plot(self) -> go.Figure:
        return self.shifts.plot()

    def _labelled(self, symbols: Int[Tensor, "batch pos"], mask: Tensor | None = None) -> Batch:
        return self.task._annotated(self.task.label(symbols.cpu().long(), mask))

    def _require_readable(self, length: int) -> None:
        if length > self.longest:
            raise InputError(f"the input has {length} symbols, and the model reads {self.longest:.0f}")
