"""A model's answers on fresh samples of each of its task's shifts."""

import math
from dataclasses import dataclass
from typing import Self

from probes.intervals import Estimate, proportion
from workbench.errors import InputError
from workbench.failures.trials import Trials
from workbench.models.fitting import longest_first, unreadable
from workbench.subject import Subject
from workbench.task import UNSCORED, Task, shifts_of

# Half the width of the interval that a measurement aims at.
PRECISION = 0.015
_STREAM, _FIRST_SHARE, _FURTHER_SHARE = 102, 0.4, 0.8


@dataclass(frozen=True, eq=False)
class Survey:
    """Each shift is in `trials`, or in `unread` with the reason that the model cannot be run on it."""

    tasks: dict[str, Task]
    trials: dict[str, Trials]
    unread: dict[str, str]

    @classmethod
    def of(cls, subject: Subject) -> Self:
        tasks, trials, unread = shifts_of(subject.task), {}, {}
        for name, task in tasks.items():
            if note := _why_unread(subject, task):
                unread[name] = note
            else:
                trials[name] = measured(subject, task, 1 / len(tasks))
        return cls(tasks, trials, unread)


def _why_unread(subject: Subject, task: Task) -> str | None:
    batch = longest_first(subject.sample(64, _STREAM, task))[:2]
    # The model is known to read the task's own length and tokens.
    is_alike = type(task) is type(subject.task) and tuple(task.vocab) == tuple(subject.task.vocab)
    if is_alike and batch.mask is None and batch.tokens.shape[1] == subject.width:
        return None
    return unreadable(subject.model, task, batch)


def accuracy_of(trials: Trials) -> Estimate:
    return proportion((trials.scored & ~trials.wrong).sum(1).numpy(), trials.scored.sum(1).numpy())


def measured(subject: Subject, task: Task, share: float) -> Trials:
    """A first sample, and a second if the accuracy is not yet precise and the budget allows."""
    width = subject.sample(2, _STREAM, task).tokens.shape[1]
    first = drawn(subject, task, subject.rows(_FIRST_SHARE * share, width, least=64, most=2048), _STREAM)
    _, low, high = accuracy_of(first)
    if not first.fails.any() or high - low <= 2 * PRECISION or task.rows_available():
        return first
    needed = math.ceil(len(first) * (((high - low) / 2 / PRECISION) ** 2 - 1))
    affordable = subject.rows(_FURTHER_SHARE * share, width, least=64, most=4096)
    return Trials.joined([first, drawn(subject, task, max(16, min(needed, affordable)), _STREAM + 2**10)])


def drawn(subject: Subject, task: Task, n: int, stream: int) -> Trials:
    """Of n sequences, those that have an answer."""
    batch = subject.sample(n, stream, task)
    if not (answered := (batch.targets != UNSCORED).any(1)).any():
        raise InputError(f"{type(task).__name__} scores nothing: every target in {n:,} sequences is -100")
    return Trials.of(subject, batch[answered], task)
