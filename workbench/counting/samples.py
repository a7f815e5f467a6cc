"""The sequences that the instruments and the diagnosis draw. A seed gives the same ones on any device."""

from torch import Tensor

from workbench.subject import Subject
from workbench.task import Batch, Task

_TOKENS_PER_SHIFT = 2**19


def draw(subject: Subject, n: int, stream: int) -> Batch:
    """n sequences, or fewer if they are long."""
    return subject.sample(min(n, max(32, n * 512 // subject.task.length)), stream)


def shift_sample(subject: Subject, task: Task, stream: int) -> Batch:
    usual = min(2000, max(128, _TOKENS_PER_SHIFT // task.length))
    return subject.sample(max(64, round(usual * subject.effort)), stream, task)


def share(hits: Tensor) -> float:
    """The mean of some booleans; NaN if there are none."""
    return float(hits.double().mean())
