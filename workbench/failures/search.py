"""Look for failures: sample from a task and its shifts, then climb from the nearest misses."""

from dataclasses import dataclass
from typing import Self

import torch

from workbench.errors import InputError
from workbench.failures.climbing import climb
from workbench.failures.editing import Edits
from workbench.failures.trials import Trials, joined
from workbench.models.fitting import longest_first, unreadable
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task, shifts_of

NO_SHIFT = "no shift"
# Shares of the subject's budget.
_OWN_SAMPLES, _SHIFTED_SAMPLES, _CLIMBING = 2.0, 0.6, 0.6
_STREAM, _ENOUGH_FAILURES, _MOST_SAMPLES, _MOST_CHAINS, _MOST_ROUNDS = 130, 600, 2**17, 256, 200


@dataclass(frozen=True, eq=False)
class Searched:
    """What was tried on one distribution. `sampled` are independent draws, and `edited` are not."""

    name: str
    sampled: Trials
    edited: Trials
    edits: Edits | None
    is_exhaustive: bool = False

    @classmethod
    def of(cls, subject: Subject, name: str, task: Task, share: float, climbing: float, stream: int) -> Self:
        sampled, edits = _sampled(subject, task, share, stream), Edits.of(subject, task, stream)
        width = sampled.batch.tokens.shape[1]
        if edits is None or not climbing:
            return cls(name, sampled, sampled[:0], edits)
        if (everything := edits.everything(subject.rows(climbing, width, 0, _MOST_SAMPLES))) is not None:
            return cls(name, sampled, Trials.of(subject, everything, task), edits, is_exhaustive=True)
        if sampled.fails.sum() >= _MOST_CHAINS or width != len(edits.alphabet):
            return cls(name, sampled, sampled[:0], edits)
        runs = subject.rows(climbing, width, least=256, most=_MOST_CHAINS * _MOST_ROUNDS)
        chains = max(16, min(_MOST_CHAINS, runs // (3 * width)))
        starts = sampled[~sampled.fails].weakest(chains)
        if not len(starts):
            return cls(name, sampled, starts, edits)
        ends = climb(edits, starts.batch, lambda x: Trials.of(subject, x, task).margins, runs // chains)
        return cls(name, sampled, Trials.of(subject, ends, task), edits)

    @property
    def failures(self) -> Trials:
        return Trials.joined([part[part.fails] for part in (self.sampled, self.edited)]).distinct()


def readable_shifts(subject: Subject) -> dict[str, Task]:
    return {
        name: task
        for name, task in shifts_of(subject.task).items()
        if not unreadable(subject.model, task, longest_first(subject.sample(64, _STREAM, task))[:2])
    }


def search(subject: Subject, stream: int = 0, shifted: bool = True) -> list[Searched]:
    """The task's own distribution comes first."""
    own = Searched.of(subject, NO_SHIFT, subject.task, _OWN_SAMPLES, _CLIMBING, stream)
    shifts = readable_shifts(subject) if shifted else {}
    shares = (_SHIFTED_SAMPLES / max(1, len(shifts)), _CLIMBING / 2 / max(1, len(shifts)))
    return [own, *(Searched.of(subject, name, task, *shares, stream) for name, task in shifts.items())]


def hard_inputs(subject: Subject, n: int, stream: int, shifted: bool = False) -> Batch:
    """Up to n allowed inputs that the model gets wrong or nearly wrong, with each distribution in turn."""
    found = [Trials.joined([one.sampled, one.edited]).weakest(n) for one in search(subject, stream, shifted)]
    passes = torch.cat([~one.fails for one in found])
    turns = torch.cat([torch.arange(len(one)) for one in found]) + n * passes
    return joined([one.batch for one in found])[turns.argsort(stable=True)[:n]]


def _sampled(subject: Subject, task: Task, share: float, stream: int) -> Trials:
    """Larger and larger samples, until the budget is spent or enough of them fail."""
    width = subject.sample(2, _STREAM, task).tokens.shape[1]
    most, parts = subject.rows(share, width, least=64, most=_MOST_SAMPLES), list[Trials]()
    while (drawn := sum(map(len, parts))) < most and sum(p.fails.sum() for p in parts) < _ENOUGH_FAILURES:
        # Each draw of a fixed data set shuffles it anew, so a second one would repeat rows of the first.
        n = most if task.rows_available() else min(max(2048, drawn), most - drawn)
        batch = subject.sample(n, _STREAM + 2**10 * (len(parts) + 2**5 * stream), task)
        parts.append(Trials.of(subject, batch, task))
    sampled = Trials.joined(parts)
    if not sampled.scored.any():
        raise InputError(f"{type(task).__name__} scores nothing: every target in {drawn:,} sequences is -100")
    return sampled[(sampled.batch.targets != UNSCORED).any(1)]
