"""Where a model will fail, judged from its answers on its own distribution alone."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes import Result, theme
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.risk import Risk
from workbench.automata.diagnosis.tracking import Record
from workbench.automata.sampling import Sequences, draw_runs
from workbench.automata.task import Simulation
from workbench.diagnosis.guessing import commonest
from workbench.errors import InputError
from workbench.task import UNSCORED

_FORECAST_TOKENS = 2**14


def _standard_shifts(task: Simulation) -> dict[str, Simulation]:
    """Not a subclass's own, which a forecast may know nothing about."""
    return cast(dict[str, Simulation], Simulation.shifts(task))


def skewed(task: Simulation) -> dict[str, Simulation]:
    """The shifts that keep the length."""
    return {
        name: shifted for name, shifted in _standard_shifts(task).items() if shifted.length == task.length
    }


def _holds_at_any_length(subject: Simulator, mechanism: str) -> bool:
    """One step's rule does, and so does a look at the latest write, unless they lean on absolute positions.

    A counter's sums and a scan's depth are tied to the length.
    """
    moves = subject.task.automaton.moves
    only_writes = ((moves == moves[0]).all(0) | (np.arange(len(moves)) == moves.T).all(1)).all()
    local = mechanism == "sequential" or (mechanism == "flat" and only_writes)
    return bool(local) and not _knows_absolute_positions(subject)


def _knows_absolute_positions(subject: Simulator) -> bool:
    """Whether one token's embedding changes along the input. A model with none to read is taken to."""
    if not subject.anatomy.streams:
        return True
    site, same = subject.anatomy.streams[0][1], subject.task.label(torch.zeros(1, subject.task.length).long())
    embedded = subject.capture(same, site, store=False)[site][0, subject.offset :: subject.task.stride]
    return not embedded.allclose(embedded[0])


@dataclass(frozen=True, eq=False)
class Forecast(Result):
    """Errors seen on the training distribution, extrapolated to others. It holds no model, and runs none."""

    task: Simulation = field(repr=False)
    risk: Risk = field(repr=False)
    mistakes: Int[np.ndarray, " class"] = field(repr=False)
    """The commonest wrong answer for each right one."""
    repeats: Float[np.ndarray, " class"] = field(repr=False)
    """The share of the wrong answers that it accounts for."""
    beyond: float | None = field(repr=False)
    """The chance of an error past the task's length; None if the model carries on as before."""
    longest: float = field(repr=False)

    @classmethod
    def of(cls, subject: Simulator, record: Record, mechanism: str) -> "Forecast":
        task, size = subject.task, subject.task.n_classes
        blind = 1 - float((record.guesses(np.arange(size)) == record.truth)[:, task.length // 2 :].mean())
        wrong = record.truth != record.answers
        truths, answers = record.truth[wrong], record.answers[wrong]
        mistakes = commonest(truths, answers, default=(np.arange(size) + 1) % size)
        errors = np.bincount(truths, minlength=size)
        usual = np.bincount(truths, answers == mistakes[truths], size)
        repeats = np.divide(usual, errors, out=np.ones(size), where=errors > 0)
        beyond = None if _holds_at_any_length(subject, mechanism) else blind
        risk = Risk.fit(record.symbols.numpy(), record.margins, blind)
        return cls(task, risk, mistakes, repeats, beyond, np.floor(subject.longest / task.stride))

    def chances(self, symbols: Sequences) -> Float[np.ndarray, "batch pos"]:
        """The chance that each answer is wrong."""
        if symbols.shape[1] > self.longest:
            raise InputError(
                f"the input has {symbols.shape[1]} symbols, and the model reads {self.longest:.0f}"
            )
        seen = self.risk(symbols[:, : self.task.length].cpu().numpy())
        extra = np.full((len(seen), symbols.shape[1] - seen.shape[1]), self.beyond or 0.0)
        return np.concatenate([seen, np.maximum(extra, seen[:, -1:])], 1)

    def accuracy(self, task: Simulation) -> float:
        """The accuracy to expect on a variant of the task, from `task.vary`."""
        if (task.automaton, task.classes) != (self.task.automaton, self.task.classes):
            raise InputError(
                "a forecast holds for other probabilities and lengths, not for another automaton or labels"
            )
        n, generator = max(8, _FORECAST_TOKENS // task.length), torch.Generator().manual_seed(0)
        symbols = draw_runs(task.automaton, task.symbol_probabilities, n, task.length, generator)[0]
        return 1 - float(self.chances(symbols).mean())

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Tensor | None = None
    ) -> Int[Tensor, "batch pos"]:
        """The model's likeliest answers: the right one, or its usual mistake where that is likelier."""
        tokens, stride = torch.atleast_2d(torch.as_tensor(tokens)), self.task.stride
        if mask is not None:
            real = mask.to(tokens.device, torch.bool).view_as(tokens)
            real_first = (~real).byte().argsort(dim=1, stable=True)
            expected = self.predict(tokens.where(real, 0).gather(1, real_first))
            return expected.scatter(1, real_first, expected).where(real, UNSCORED)
        symbols = tokens[:, ::stride].cpu()
        truth, wrong = self.task.label(symbols).targets[:, ::stride].numpy(), self.chances(symbols)
        expected_classes = np.where(wrong * self.repeats[truth] > 1 - wrong, self.mistakes[truth], truth)
        return tokens.new_tensor(expected_classes).repeat_interleave(stride, 1)[:, : tokens.shape[1]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """The forecast for some standard shifts. Learned positions make a longer input unreadable."""
        shifts = {"as trained": self.task, **_standard_shifts(self.task)}
        rows = [
            (name, self.accuracy(task) if (readable := task.length <= self.longest) else np.nan, readable)
            for name, task in shifts.items()
        ]
        return pd.DataFrame(rows, columns=["shift", "accuracy", "readable"])

    def summary(self) -> str:
        worst = self.table.loc[self.table["accuracy"].idxmin()]
        if worst["accuracy"] >= 0.995:
            return "No shift that the model can read is forecast to break it"
        return f"The lowest accuracy forecast is {worst['accuracy']:.0%} ({worst['shift']})"

    def plot(self) -> go.Figure:
        table = self.table[self.table["readable"]]
        names = [theme.text(name) for name in table["shift"]]
        figure = go.Figure(go.Bar(x=names, y=table["accuracy"], marker_color=theme.colour("forecast")))
        theme.reference_line(figure.update_yaxes(tickformat=".0%"), table["accuracy"].iloc[0], "as trained")
        return theme.style(figure, theme.text(self.summary()), "input distribution", "forecast accuracy")
