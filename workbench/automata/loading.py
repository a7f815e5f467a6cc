"""Find an automaton by its name or its file."""

from pathlib import Path

from workbench.automata.automaton import Automaton
from workbench.automata.catalogue import EXAMPLES, by_name
from workbench.errors import unknown


def load(source: str | Path, start: int | str | None = None) -> Automaton:
    """An automaton of the catalogue, such as "S5". `start` overrides the start state."""
    automaton = by_name(str(source))
    if automaton is None:
        raise unknown("automaton", source, EXAMPLES)
    return automaton if start is None else automaton.starting_at(start)
