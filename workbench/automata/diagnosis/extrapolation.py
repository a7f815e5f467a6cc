"""The accuracy to expect under a shift, judged from a model's answers on its own distribution alone."""

import math
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np
import torch

from workbench.automata.diagnosis.error_curve import ErrorCurve
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.tracking import SampledAnswers
from workbench.automata.sampling import draw_runs
from workbench.automata.task import Simulation
from workbench.task import Task

_FORECAST_TOKENS = 2**14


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
class Extrapolation:
    """Errors seen on the training distribution, extended to others."""

    task: Simulation
    risk: ErrorCurve
    beyond: float | None
    """The chance of an error past the task's length; None if the model carries on as before."""

    @classmethod
    def of(cls, subject: Simulator, record: SampledAnswers, mechanism: str) -> "Extrapolation":
        task = subject.task
        guesses = record.guesses(np.arange(task.n_classes))
        blind = 1 - float((guesses == record.truth)[:, task.length // 2 :].mean())
        risk = ErrorCurve.fit(record.symbols.numpy(), record.margins, blind)
        return cls(task, risk, None if _holds_at_any_length(subject, mechanism) else blind)

    def covers(self, task: Task) -> TypeGuard[Simulation]:
        """Whether only the probabilities and the length differ."""
        own = self.task
        return type(task) is type(own) and own == task.replace(
            length=own.length, probabilities=own.probabilities
        )

    def accuracy(self, task: Task) -> float:
        """NaN for a task that it does not cover."""
        if not self.covers(task):
            return math.nan
        n, generator = max(8, _FORECAST_TOKENS // task.length), torch.Generator().manual_seed(0)
        symbols = draw_runs(task.automaton, task.symbol_probabilities, n, task.length, generator)[0]
        seen = self.risk(symbols[:, : self.task.length].numpy())
        extra = np.full((n, task.length - seen.shape[1]), self.beyond or 0.0)
        return 1 - float(np.concatenate([seen, np.maximum(extra, seen[:, -1:])], 1).mean())
