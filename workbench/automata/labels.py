"""What a task asks about the state: the state itself, or a function of it."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxtyping import Bool

from workbench.automata.automaton import Automaton
from workbench.errors import InputError, unknown


def walls(automaton: Automaton) -> Bool[np.ndarray, " state"]:
    """The states that some symbol both leads into and does not leave, like the ends of a corridor."""
    moves, states = automaton.moves, np.arange(automaton.n_states)
    arrivals = np.stack([np.bincount(column, minlength=len(states)) for column in moves.T], 1)
    return ((moves == states[:, None]) & (arrivals > 1)).any(1)


def _outputs(automaton: Automaton) -> Sequence[Hashable]:
    if automaton.outputs is None:
        raise InputError(f"{automaton.name} has no outputs to use as labels")
    return automaton.outputs


def _accepting(automaton: Automaton) -> Sequence[Hashable]:
    if automaton.accepting is None:
        raise InputError(f"{automaton.name} has no accepting states to use as labels")
    return np.isin(np.arange(automaton.n_states), automaton.accepting).tolist()


_FUNCTIONS: dict[str, Callable[[Automaton], Sequence[Hashable]]] = {
    "state": lambda automaton: range(automaton.n_states),
    "output": _outputs,
    "accepting": _accepting,
    "start": lambda automaton: [state == automaton.start for state in range(automaton.n_states)],
    "wall": lambda automaton: walls(automaton).tolist(),
    "first": lambda automaton: [name[:1] for name in automaton.states],
}


def class_of_state(automaton: Automaton, labels: str | tuple[int, ...]) -> tuple[int, ...]:
    """Each state's output class. A named function's values are numbered in sorted order."""
    if isinstance(labels, str):
        if labels not in _FUNCTIONS:
            raise unknown("labels", labels, _FUNCTIONS)
        classes = tuple(np.unique(np.array(_FUNCTIONS[labels](automaton)), return_inverse=True)[1].tolist())
    elif len(labels) != automaton.n_states or not all(0 <= c < automaton.n_states for c in labels):
        size = automaton.n_states
        raise InputError(f"labels must give each of the {size} states a class from 0 to {size - 1}")
    else:
        classes = labels
    if len(set(classes)) == 1 < automaton.n_states:
        raise InputError(f"the labels {labels!r:.60} are the same for every state of {automaton.name}")
    return classes
