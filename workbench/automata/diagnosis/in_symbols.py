"""A subject seen in symbols and on the CPU, so that a scratchpad's extra tokens stay out of sight."""

import torch
from torch import Tensor

from workbench.automata.sampling import Sequences, walk
from workbench.automata.task import Simulation
from workbench.errors import InputError, Unsupported
from workbench.models.fitting import unreadable
from workbench.subject import Subject

Simulator = Subject[Simulation]
_CHECKED = 64


def checked(subject: Subject) -> Simulator:
    """The study reasons from the automaton's table, so the task's own methods must agree with it."""
    task = subject.task
    if not isinstance(task, Simulation):
        raise InputError(f"this diagnosis needs a Simulation task, not {type(task).__name__}")
    drawn = task.draw(_CHECKED, torch.Generator().manual_seed(0))
    symbols = drawn.tokens[:, :: task.stride]
    plain = symbols.shape[1] == task.length and symbols.max() < task.automaton.n_symbols
    if not plain or (drawn.mask is not None and not drawn.mask.all()):
        raise Unsupported(f"{type(task).__name__} draws more than {task.length} of its automaton's symbols")
    expected = torch.tensor(task.classes)[walk(task.automaton, symbols)]
    if not all(batch.targets[:, :: task.stride].equal(expected) for batch in (drawn, task.label(symbols))):
        raise Unsupported(
            f"the targets of {type(task).__name__} are not its automaton's labels, one a symbol"
        )
    if task.length > 1 and unreadable(subject.model, task, task.label(symbols[:2, :-1])):
        raise Unsupported("the automata study patches shorter inputs, and the model reads only one length")
    return subject


def rows(subject: Simulator, share: float, length: float, least: int, most: int) -> int:
    """How many sequences of this many symbols a share of the budget pays for."""
    return subject.rows(share, length * subject.task.stride, least, most)


def draw(subject: Simulator, n: int, stream: int, length: int | None = None) -> Sequences:
    task = subject.task if length is None else subject.task.vary(length=length)
    return task.draw(n, torch.Generator().manual_seed(subject.seed_for(stream))).tokens[:, :: task.stride]


def truth(subject: Simulator, symbols: Sequences) -> Sequences:
    return subject.task.label(symbols).targets[:, :: subject.task.stride]


def answers(subject: Simulator, symbols: Sequences) -> Sequences:
    return subject.answers(subject.task.label(symbols))[:, :: subject.task.stride]


def tokens(subject: Simulator, symbols: Sequences) -> Tensor:
    """What the model's layers read, on its device: the symbols, with a true scratchpad if it has one."""
    return subject.inside(subject.task.label(symbols)).tokens.to(subject.device)
