"""The automaton that a network really computes, by L* (Weiss et al. 2018), and where it goes wrong."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from aalpy.base import SUL, Oracle
from aalpy.learning_algs import run_Lstar
from torch import nn

from probes import Result
from probes.hooks.feed import moved_together
from workbench.automata.automaton import Automaton, from_table
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.forecast import skewed
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.sampling import Sequences, walk
from workbench.automata.task import Simulation
from workbench.errors import InputError
from workbench.subject import Subject
from workbench.training.modules import copied, own_config

Word = tuple[int, ...]
MAX_TRANSITIONS = 20_000
_SPARE_QUERIES = 500


@dataclass(frozen=True, eq=False)
class Extraction(Result):
    """`automaton` is a Moore machine whose outputs are the network's classes: what it computes, not how."""

    automaton: Automaton
    agreement: float
    """The share of the network's answers, on fresh sequences, that the automaton gives too."""
    converged: bool
    """Whether L* ran out of counterexamples, and not of rounds or queries."""
    equivalent: bool
    """Whether the automaton gives the target's answer to every input."""
    counterexample: Word | None
    """The shortest input found whose last answer the network gets wrong, as symbol numbers."""
    exhausted: int
    """Every input up to this length was tried."""
    task: Simulation = field(repr=False)

    def summary(self) -> str:
        size, which = self.automaton.n_states, "the target" if self.equivalent else "not the target"
        found = f"L* finds {size} states ({which}), which give {self.agreement:.1%} of the answers"
        if self.counterexample is None:
            return f"{found}. No wrong answer was found, and there is none up to length {self.exhausted}."
        word = " ".join(self.task.automaton.symbols[symbol] for symbol in self.counterexample)
        return f"{found}. The shortest input found that it gets wrong: {word}"

    def plot(self) -> go.Figure:
        return self.automaton.plot()


def extract(
    model: nn.Module, task: Simulation, *, rounds: int = 4, seed: int = 0, effort: float = 1.0
) -> Extraction:
    """Learn an automaton from a network's answers on inputs up to the task's length.

    A network need not be regular, so L* stops after `rounds` hypotheses, and the most faithful one is kept.
    """
    subject, target = in_symbols.checked(Subject.of(model, task, seed, effort)), task.automaton
    if rounds < 1:
        raise InputError(f"rounds must be 1 or more, not {rounds}")
    if target.n_states * target.n_symbols > MAX_TRANSITIONS:
        raise InputError(
            f"L* asks about each transition in turn, and the limit is {MAX_TRANSITIONS:,} of them"
        )
    n = in_symbols.rows(subject, 0.1, task.length, least=16, most=1024)
    network, sample, fresh = (
        _Network(_on_cpu(subject)),
        in_symbols.draw(subject, n, stream=6),
        in_symbols.draw(subject, n, stream=7),
    )
    teacher = _Teacher(network, sample)
    with suppress(_Spent):
        run_Lstar(
            list(range(target.n_symbols)), network, teacher, "moore",
            max_learning_rounds=rounds, cache_and_non_det_check=False, print_level=0,
        )  # fmt: skip
    best = max(teacher.hypotheses, key=lambda h: (_outputs(h, sample) == teacher.answers).sum())
    agreement = float((_outputs(best, fresh) == in_symbols.answers(subject, fresh)).float().mean())
    difference, every = _difference(best, task), _every_word(subject)
    pools = [every, sample]
    pools += [
        in_symbols.draw(replace(subject, task=shift), n // 4, stream=9) for shift in skewed(task).values()
    ]
    pools.append(torch.arange(target.n_symbols)[:, None].expand(-1, task.length))
    pools += [torch.tensor([difference])] if difference and len(difference) <= task.length else []
    shortest = _shortest_failure(subject, pools)
    return Extraction(best, agreement, teacher.satisfied, difference is None, shortest, every.shape[1], task)


def _on_cpu(subject: Simulator) -> Simulator:
    """L* asks about one input at a time, and would wait for a GPU after each."""
    if subject.device.type == "cpu":
        return subject
    if config := own_config(subject.model):
        weights = moved_together(subject.model.state_dict(), torch.device("cpu"))
        return replace(subject, model=config.replace(device="cpu").build(weights=weights))
    # A user's module, or a hook, may hold tensors that cannot leave the GPU.
    with suppress(InputError):
        return Subject.of(copied(subject.model).cpu(), subject.task, subject.seed, subject.effort)
    return subject


class _Spent(Exception):
    """L* has asked too much, or for an input longer than the network was made for."""


class _Network(SUL):
    def __init__(self, subject: Simulator) -> None:
        super().__init__()
        self.subject, self.word = subject, ()
        self.known: dict[Word, list[int]] = {(): [subject.task.classes[subject.task.automaton.start]]}
        self.allowance: float = np.inf

    def query(self, word: Word) -> list[int]:
        word, length = tuple(word), self.subject.task.length
        if word not in self.known:
            if self.allowance < np.inf and (len(self.known) > self.allowance or len(word) > length):
                raise _Spent
            # Until there is a first hypothesis to fall back on, an overlong input keeps its last answer.
            answers = _answers(self.subject, torch.tensor([word[:length]]))[0].tolist()
            self.known[word] = answers + answers[-1:] * (len(word) - length)
        return list(self.known[word])

    def pre(self) -> None:
        self.word = ()

    def post(self) -> None:
        """A query leaves nothing behind."""

    def step(self, letter: int | None) -> int:
        self.word += () if letter is None else (letter,)  # type: ignore[assignment]
        return self.query(self.word)[-1]


class _Teacher(Oracle):
    """Answers a hypothesis with the shortest prefix, in one sample, on which the network disagrees."""

    def __init__(self, network: _Network, sample: Sequences) -> None:
        super().__init__(list(range(network.subject.task.automaton.n_symbols)), network)
        self.sample, self.answers = sample, in_symbols.answers(network.subject, sample)
        self.hypotheses: list[Automaton] = []
        self.satisfied = False

    def find_cex(self, hypothesis: Any) -> Word | None:
        states = hypothesis.states
        number = {state: index for index, state in enumerate(states)}
        self.hypotheses.append(
            from_table(
                [[number[state.transitions[symbol]] for symbol in self.alphabet] for state in states],
                number[hypothesis.initial_state],
                symbols=self.sul.subject.task.automaton.symbols,
                outputs=[str(state.output) for state in states],
                name="extracted",
            )
        )
        self.sul.allowance = min(self.sul.allowance, 3 * len(self.sul.known) + _SPARE_QUERIES)
        word = _shortest_marked(self.sample, _outputs(self.hypotheses[-1], self.sample) != self.answers)
        self.satisfied = word is None
        return word


def _answers(subject: Simulator, symbols: Sequences) -> Sequences:
    """The network's answers. Past an illegal move, which it never saw, the target's stand in."""
    target, answers = subject.task.automaton, in_symbols.answers(subject, symbols)
    if target.legal_only and target.sink is not None:
        return answers.where(walk(target, symbols) != target.sink, in_symbols.truth(subject, symbols))
    return answers


def _outputs(machine: Automaton, symbols: Sequences) -> Sequences:
    return torch.tensor([int(output) for output in machine.outputs or ()])[walk(machine, symbols)]


def _shortest_marked(symbols: Sequences, marked: torch.Tensor) -> Word | None:
    if not marked.any():
        return None
    place, row = marked.T.nonzero()[0]
    return tuple(symbols[row, : place + 1].tolist())


def _difference(machine: Automaton, task: Simulation) -> Word | None:
    """The shortest input that the extracted automaton and the target answer differently."""
    target, classes, outputs = task.automaton, task.classes, machine.outputs or ()
    waiting: deque[tuple[int, int, Word]] = deque([(machine.start, target.start, ())])
    seen, legal = {(machine.start, target.start)}, target.legal
    while waiting:
        ours, theirs, word = waiting.popleft()
        if int(outputs[ours]) != classes[theirs]:
            return word
        for symbol, pair in enumerate(zip(machine.table[ours], target.table[theirs], strict=True)):
            if legal[theirs, symbol] and pair not in seen:
                seen.add(pair)
                waiting.append((*pair, (*word, symbol)))
    return None


def _every_word(subject: Simulator) -> Sequences:
    base, length = subject.task.automaton.n_symbols, 1
    while length < subject.task.length and base ** (length + 1) <= in_symbols.rows(
        subject, 0.2, length + 1, 16, 4096
    ):
        length += 1
    return torch.tensor(list(product(range(base), repeat=length)))


def _shortest_failure(subject: Simulator, pools: list[Sequences]) -> Word | None:
    """The shortest failure in the pools, then shortened for as long as leaving out a symbol keeps it one."""

    def search(symbols: Sequences) -> Word | None:
        return _shortest_marked(symbols, _answers(subject, symbols) != in_symbols.truth(subject, symbols))

    word = min(filter(None, map(search, pools)), key=len, default=None)
    while word and len(word) > 1:
        shorter = search(torch.tensor([word[:gap] + word[gap + 1 :] for gap in range(len(word))]))
        if shorter is None:
            break
        word = shorter
    return word
