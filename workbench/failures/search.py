"""Look for failures: sample from a task and its shifts, then climb from the nearest misses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from workbench.failures.climbing import climb
from workbench.failures.editing import Edits
from workbench.failures.survey import Survey, drawn
from workbench.failures.trials import Trials, joined
from workbench.subject import Subject
from workbench.task import Batch

NO_SHIFT = "no shift"
# Shares of the subject's budget.
_SAMPLING, _CLIMBING, _CLIMBING_IN_SHIFTS = 0.7, 0.25, 0.1
_STREAM, _ENOUGH_FAILURES, _MOST_SAMPLES, _MOST_CHAINS = 130, 400, 2**17, 128
_FEWEST_ROUNDS, _MOST_ROUNDS = 100, 200


@dataclass(frozen=True, eq=False)
class Searched:
    """What was tried on one distribution. `sampled` are independent draws, and `edited` are not."""

    name: str
    sampled: Trials
    edited: Trials
    edits: Edits | None
    is_exhaustive: bool = False

    @classmethod
    def of(cls, subject: Subject, name: str, sampled: Trials, share: float, stream: int) -> Self:
        task, width = sampled.task, sampled.batch.tokens.shape[1]
        if (edits := Edits.of(subject, task, stream)) is None:
            return cls(name, sampled, sampled[:0], edits)
        if (everything := edits.everything(subject.rows(share, width, 0, _MOST_SAMPLES))) is not None:
            return cls(name, sampled, Trials.of(subject, everything, task), edits, is_exhaustive=True)
        runs = subject.rows(share, width, least=128, most=_MOST_CHAINS * _MOST_ROUNDS)
        chains = max(16, min(_MOST_CHAINS, runs // max(3 * width, _FEWEST_ROUNDS)))
        starts = sampled[~sampled.fails].weakest(chains)
        if sampled.fails.sum() >= chains or not len(starts) or width != len(edits.alphabet):
            return cls(name, sampled, sampled[:0], edits)
        ends = climb(edits, starts.batch, lambda x: Trials.of(subject, x, task).margins, runs // chains)
        return cls(name, sampled, Trials.of(subject, ends, task), edits)

    @property
    def found_by_editing(self) -> int:
        return len(self.failures) - len(self.sampled[self.sampled.fails].distinct())

    @cached_property
    def failures(self) -> Trials:
        return Trials.joined([part[part.fails] for part in (self.sampled, self.edited)]).distinct()


def search(subject: Subject, survey: Survey | None, stream: int = 0) -> list[Searched]:
    """The task's own distribution comes first."""
    shifts = survey.trials if survey else {}
    return [
        Searched.of(subject, NO_SHIFT, _sampled(subject, stream), _CLIMBING, stream),
        *(Searched.of(subject, *one, _CLIMBING_IN_SHIFTS / len(shifts), stream) for one in shifts.items()),
    ]


def hard_inputs(subject: Subject, n: int, stream: int, shifted: bool = False) -> Batch:
    """Up to n allowed inputs that the model gets wrong or nearly wrong, with each distribution in turn."""
    # Another seed, so that each stream has shifted samples of its own.
    other = replace(subject, seed=(subject.seed + 7919 * (stream + 1)) % 2**32)
    searched = search(subject, Survey.of(other) if shifted else None, stream)
    found = [Trials.joined([one.sampled, one.edited]).weakest(n) for one in searched]
    passes = torch.cat([~one.fails for one in found])
    turns = torch.cat([torch.arange(len(one)) for one in found]) + n * passes
    return joined([one.batch for one in found])[turns.argsort(stable=True)[:n]]


def _sampled(subject: Subject, stream: int) -> Trials:
    """Larger and larger samples, until the budget is spent or enough of them fail."""
    most, parts, count = subject.rows(_SAMPLING, subject.width, 64, _MOST_SAMPLES), list[Trials](), 0
    while count < most and sum(part.fails.sum() for part in parts) < _ENOUGH_FAILURES:
        # Each draw of a fixed data set shuffles it anew, so a second one would repeat rows of the first.
        n = most if subject.task.rows_available() else min(max(1024, count), most - count)
        parts.append(drawn(subject, subject.task, n, _STREAM + 2**10 * (len(parts) + 2**5 * stream)))
        count += n
    return Trials.joined(parts)
