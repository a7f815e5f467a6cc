"""Pairs of inputs that differ only in their first few symbols, and still differ in their last answer."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from jaxtyping import Int

from workbench.automata.algebra.quotients import congruence
from workbench.automata.diagnosis import in_symbols
from workbench.automata.diagnosis.in_symbols import Simulator
from workbench.automata.diagnosis.tracking import Classes
from workbench.automata.sampling import Sequences, symbol_odds, walk

WINDOWS = (128, 64, 32, 16, 8, 4)
MOST_KINDS, FEWEST_PAIRS = 4, 8
_LONGEST_OPENING, _OPENINGS_TRIED, _WALKERS = 4, 48, 512

Openings = Int[np.ndarray, "pair 2 opening"]


@dataclass(frozen=True, eq=False)
class InputPairs:
    """One kind of difference: `untouched` is the finest quotient on which the two openings act alike."""

    base: Sequences
    source: Sequences
    opening: int
    untouched: Classes

    @property
    def window(self) -> int:
        return self.base.shape[1]


def answered_pairs(subject: Simulator) -> list[InputPairs]:
    """For each kind of difference, pairs that the model answers rightly, in the longest window that has some.

    Windows are powers of two, where a scan's spans double cleanly.
    """
    windows = [w for w in WINDOWS if w <= subject.task.length]
    kinds = _kinds(subject, min(_LONGEST_OPENING, subject.task.length // 4))
    # A cascade of memory cells hands a difference down whenever a cell is written, which on random input
    # looks like growing spans. On input that repeats, a write comes at once or never.
    moves = subject.task.automaton.moves
    styles = (False,) if (np.arange(len(moves)) == np.sort(moves, 0).T).all() else (True, False)
    random, found = np.random.default_rng(subject.seed), []
    for untouched, openings in kinds:
        opening = openings.shape[-1]
        for window, repeating in product([w for w in windows if w >= 4 * opening], styles):
            # Each pair is later patched at a dozen places in each layer.
            cost = window * (6 * len(subject.anatomy.state_sites) + 12) * min(len(kinds), MOST_KINDS)
            wanted = in_symbols.rows(subject, 0.3, cost, least=FEWEST_PAIRS, most=96)
            both = _answered(subject, _continued(subject, openings, window, repeating, random)[: 2 * wanted])
            if len(both) >= max(FEWEST_PAIRS, wanted / 2):
                found.append(InputPairs(both[:wanted, 0], both[:wanted, 1], opening, untouched))
                break
        if len(found) == MOST_KINDS:
            break
    return found


def _answered(subject: Simulator, both: Int[torch.Tensor, "pair 2 pos"]) -> Int[torch.Tensor, "right 2 pos"]:
    if not len(both):
        return both
    flat = both.flatten(0, 1)
    return both[
        (in_symbols.answers(subject, flat) == in_symbols.truth(subject, flat))[:, -1].view(-1, 2).all(1)
    ]


def _kinds(subject: Simulator, longest: int) -> list[tuple[Classes, Openings]]:
    """The shortest openings of each kind. Those that disturb the least come first, to isolate a part."""
    automaton, moves = subject.task.automaton, subject.task.automaton.moves
    kinds: dict[bytes, tuple[Classes, list[np.ndarray]]] = {}
    for size in range(1, longest + 1):
        words = in_symbols.draw(subject, 512, stream=2, length=size)
        ends = walk(automaton, words)[:, -1].view(-1, 2)
        pairs = words.view(-1, 2, size)[ends[:, 0] != ends[:, 1]].numpy()
        first = np.sort(np.unique(pairs, axis=0, return_index=True)[1])
        for pair in pairs[first[:_OPENINGS_TRIED]]:
            images = np.arange(automaton.n_states)[:, None]
            for symbols in pair.T:
                images = moves[images, symbols]
            untouched = congruence(moves, *images.T)
            members = kinds.setdefault(untouched.tobytes(), (untouched, []))[1]
            if not members or members[0].shape == pair.shape:
                members.append(pair)
    ordered = sorted(kinds.values(), key=lambda kind: (kind[1][0].shape[1], -kind[0].max()))
    return [(untouched, np.stack(members)) for untouched, members in ordered[: 3 * MOST_KINDS]]


def _continued(
    subject: Simulator, openings: Openings, window: int, repeating: bool, random: np.random.Generator
) -> Int[torch.Tensor, "pair 2 pos"]:
    """Give both openings one continuation that keeps them apart, where resets would soon erase them.

    With `repeating`, a pair makes the same choice whenever it is in the same state, and falls into a cycle.
    """
    task, moves = subject.task, subject.task.automaton.moves
    odds, classes = symbol_odds(task.automaton, task.symbol_probabilities), np.array(task.classes)
    opening = openings.shape[-1]
    words = np.zeros((_WALKERS, 2, window), dtype=np.int64)
    words[..., :opening] = openings[random.integers(len(openings), size=_WALKERS)]
    states = task.automaton.run(words[..., :opening])[..., -1]
    habits = random.random((_WALKERS, len(moves)))
    for place in range(opening, window):
        after = moves[states] if place < window - 1 else classes[moves[states]]
        weights = odds[states].min(1) * (after[:, 0] != after[:, 1])
        alive = weights.any(1)
        if not alive.any():
            return torch.from_numpy(words[:0])
        # A pair with no way on is replaced by a copy of one that has.
        rows = np.where(alive, np.arange(_WALKERS), random.choice(np.flatnonzero(alive), _WALKERS))
        words, states, habits, totals = words[rows], states[rows], habits[rows], weights[rows].cumsum(1)
        chance = np.take_along_axis(habits, states[:, :1], 1) if repeating else random.random((_WALKERS, 1))
        symbols = (chance >= totals / totals[:, -1:]).sum(1, keepdims=True)
        words[..., place], states = symbols, moves[states, symbols]
    return torch.from_numpy(words)
