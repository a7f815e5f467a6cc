"""Quotients of an automaton: ways to forget part of the state and still know how the rest moves."""

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from workbench.automata.automaton import Automaton, from_table
from workbench.errors import InputError


def abelian_classes(automaton: Automaton) -> Int[np.ndarray, " state"]:
    """Each state's class in the largest quotient in which the order of tokens does not matter.

    For a group these are the cosets of the commutator subgroup, such as a permutation's sign.
    """
    moves, classes = automaton.moves, np.arange(automaton.n_states)
    for token in range(automaton.n_symbols):
        rows = moves[np.unique(classes, return_index=True)[1]]
        classes = congruence(moves, moves[rows[:, token]], moves[rows, token], classes)
    return classes


def congruence(
    moves: Int[np.ndarray, "state symbol"],
    these: np.ndarray,
    those: np.ndarray,
    classes: Int[np.ndarray, " state"] | None = None,
) -> Int[np.ndarray, " state"]:
    """The finest classes that tokens respect and that join each of `these` states to its one of `those`.

    They are numbered in order of their first state, and are no finer than `classes`, if given.
    """
    merged = np.arange(len(moves)) if classes is None else classes
    while (apart := merged[these] != merged[those]).any():
        edges = merged[these][apart], merged[those][apart]
        graph = coo_array((np.ones(len(edges[0])), edges), shape=(merged.max() + 1,) * 2)
        merged = connected_components(graph, directed=False)[1].astype(np.int64)[merged]
        these, those = moves, moves[np.unique(merged, return_index=True)[1][merged]]
    return merged


def quotient(automaton: Automaton, classes: Int[np.ndarray, " state"]) -> Automaton:
    """The automaton whose states are the given classes, each named after its first state."""
    _, firsts, classes = np.unique(classes, return_index=True, return_inverse=True)
    table = classes[automaton.moves]
    if (table != table[firsts[classes]]).any():
        raise InputError("the classes are not a quotient: some token sends one class into two")
    return from_table(
        table[firsts],
        int(classes[automaton.start]),
        states=[automaton.states[first] for first in firsts],
        symbols=automaton.symbols,
        probabilities=automaton.probabilities,
        name=f"quotient of {automaton.name}",
    )
