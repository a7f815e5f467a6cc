"""A model's answers on a sample, beside the right ones and the best blind guess."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from probes.intervals import Estimate, proportion, ratio
from workbench.diagnosis.guessing import Grid, blind_guesses
from workbench.errors import InputError
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task
from workbench.threads import free_threads

_STREAM, _GLANCE = 106, 128


@dataclass(frozen=True, eq=False)
class Scored:
    truth: Grid
    answers: Grid
    guesses: Grid

    @classmethod
    def of(cls, subject: Subject, batch: Batch, task: Task | None = None) -> "Scored":
        truth = batch.targets.long().numpy()
        if (truth == UNSCORED).all():
            name = type(task or subject.task).__name__
            raise InputError(f"{name} scores nothing: every target in {len(truth):,} sequences is -100")
        return cls(truth, subject.answers(batch, task).numpy(), blind_guesses(truth))

    @property
    def counted(self) -> Bool[np.ndarray, "batch out"]:
        return self.truth != UNSCORED  # type: ignore[no-any-return]

    def share(self, given: Grid, where: np.ndarray | bool = True) -> Estimate:
        """How often `given` is right, among the scored outputs that `where` marks."""
        counted = self.counted & where
        return proportion(((given == self.truth) & counted).sum(1), counted.sum(1))

    @property
    def lead(self) -> Estimate:
        """How much more often the model is right than the guess."""
        right, guessed = self.answers == self.truth, self.guesses == self.truth
        return ratio(right.sum(1) - guessed.sum(1), self.counted.sum(1))

    def whole_share(self, given: Grid) -> float:
        """The share of sequences, among those with an answer, that `given` gets entirely right."""
        return float(((given == self.truth) | ~self.counted).all(1)[self.counted.any(1)].mean())


@free_threads()
def clearly_learned(subject: Subject) -> bool:
    """Whether a few sequences already show the model to be far ahead of guessing."""
    batch = subject.sample(subject.rows(0.01, subject.width, least=32, most=_GLANCE), _STREAM)
    return bool((batch.targets != UNSCORED).any()) and Scored.of(subject, batch).lead.low > 0.25
