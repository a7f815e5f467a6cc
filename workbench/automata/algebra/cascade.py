"""A cascade of counters and memory cells, and how to run it.

Each level hands the next one a *context*: a number that sums up what the levels so far know about the
state. The first level's context is always 0, and what the last level hands on is the automaton's state.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Int

from workbench.automata.automaton import Automaton, as_tokens

if TYPE_CHECKING:
    import plotly.graph_objects as go

KEEP = (-1,)
Values = tuple[int, ...]
Step = tuple[Any, int, Any]
"""A context, a token, and the context after that token."""


@dataclass(frozen=True, eq=False, repr=False)
class Level:
    """Modular counters side by side, or one memory cell."""

    kind: Literal["counter", "memory"]
    sizes: Values
    """Each counter's modulus, or the number of values that the cell holds."""
    start: Values
    start_context: Hashable
    inputs: Mapping[Step, Values]
    """What a step adds to each counter, or writes to the cell; `KEEP` writes nothing."""
    outputs: Mapping[tuple[Any, Values], Any]
    """The context for the next level, from this level's context and state."""

    @property
    def n_states(self) -> int:
        return math.prod(self.sizes)

    def __repr__(self) -> str:
        if self.kind == "memory":
            return f"memory cell of {self.n_states} value{'s' * (self.n_states > 1)}"
        return f"counter{'s' * (len(self.sizes) > 1)} mod {', '.join(map(str, self.sizes))}"

    def after(self, state: Values, given: Values) -> Values:
        """The state after one input."""
        if self.kind == "memory":
            return state if given == KEEP else given
        return tuple(
            (value + added) % size for value, added, size in zip(state, given, self.sizes, strict=True)
        )

    def transitions(self) -> Iterator[tuple[Step, Values, Values]]:
        """Every step that can be reached from the start, with this level's state before and after it."""
        leaving = defaultdict(list)
        for step in self.inputs:
            leaving[step[0]].append(step)
        queue = [(self.start_context, self.start)]
        seen = set(queue)
        for context, state in queue:
            for step in leaving[context]:
                reached = step[2], self.after(state, self.inputs[step])
                yield step, state, reached[1]
                if reached not in seen:
                    seen.add(reached)
                    queue.append(reached)

    def run(self, given: Int[np.ndarray, "batch pos part"]) -> Int[np.ndarray, "batch pos part"]:
        """The states at all positions at once: a running sum, or the latest write."""
        if self.kind == "counter":
            return np.asarray((given.cumsum(1) + self.start) % self.sizes)
        places = np.arange(given.shape[1])[:, None]
        latest = np.maximum.accumulate(np.where(given == KEEP, -1, places), axis=1)
        return np.where(latest < 0, self.start, np.take_along_axis(given, latest, 1))


@dataclass(frozen=True, eq=False, repr=False)
class Cascade:
    """A Krohn–Rhodes cascade. A level's input depends on the token and on earlier levels, never on itself."""

    automaton: Automaton
    levels: tuple[Level, ...]

    @property
    def depth(self) -> int:
        """The layers of the transformer that is compiled from it: two per level, at any length."""
        return 2 * len(self.levels)

    @property
    def size(self) -> str:
        """Its levels and depth, in words."""
        return f"{len(self.levels)} level{'s' * (len(self.levels) > 1)}, compiled to {self.depth} layers"

    def run(self, tokens: Any) -> Int[np.ndarray, "*batch pos level"]:
        """Each level's state after each token. Counters side by side are the digits of one number."""
        return self._run(tokens)[0]

    def states(self, tokens: Any) -> Int[np.ndarray, "*batch pos"]:
        """The automaton's state after each token, computed by the levels alone."""
        return self._run(tokens)[1]

    def check(self) -> bool:
        """Whether the cascade agrees with the automaton on every input, of any length.

        This follows every step that each level can take, and does not sample.
        """
        start, steps = 0, {(0, token, 0) for token in range(self.automaton.n_symbols)}
        for level in self.levels:
            if level.start_context != start or not steps <= level.inputs.keys():
                return False
            out: Any = level.outputs.get
            steps = {(out((s[0], old)), s[1], out((s[2], new))) for s, old, new in level.transitions()}
            start = out((start, level.start))
        moves = {(q, token, to) for q, row in enumerate(self.automaton.table) for token, to in enumerate(row)}
        return start == self.automaton.start and steps <= moves

    @property
    def table(self) -> pd.DataFrame:
        """A row per level, with the layer after which the compiled transformer holds its state."""
        rows = [
            (number, repr(level), level.n_states, len(set(level.outputs.values())), 2 * number)
            for number, level in enumerate(self.levels)
        ]
        return pd.DataFrame(rows, columns=["level", "part", "states", "cases told apart", "layer"])

    def plot(self) -> "go.Figure":
        """Draw the levels."""
        from workbench.automata.drawings.levels import cascade_scene

        return cascade_scene(self.automaton.name, self.size, self.levels, self.table).figure()

    def _repr_svg_(self) -> str:
        from workbench.automata.drawings.levels import cascade_scene

        return cascade_scene(self.automaton.name, self.size, self.levels, self.table).svg()

    def __repr__(self) -> str:
        return f"Cascade({self.automaton.name!r}: {' → '.join(map(repr, self.levels))})"

    def _run(self, tokens: Any) -> tuple[np.ndarray, np.ndarray]:
        tokens = as_tokens(tokens, self.automaton.n_symbols)
        if tokens.size == 0:
            return np.zeros((*tokens.shape, len(self.levels)), dtype=np.int64), tokens
        rows = tokens.reshape(-1, tokens.shape[-1])
        context, states = np.zeros_like(rows), []
        for level in self.levels:
            before = np.insert(context[:, :-1], 0, np.array(level.start_context), axis=1)
            state = level.run(_look_up(level.inputs, np.stack([before, rows, context], -1)))
            outputs = {(known, *values): out for (known, values), out in level.outputs.items()}
            context = _look_up(outputs, np.concatenate([context[..., None], state], -1))
            states.append(np.ravel_multi_index(tuple(np.moveaxis(state, -1, 0)), level.sizes))
        return np.stack(states, -1).reshape(*tokens.shape, -1), context.reshape(tokens.shape)


def _look_up(table: Mapping[Any, Any], keys: Int[np.ndarray, "batch pos key"]) -> np.ndarray:
    flat = keys.reshape(-1, keys.shape[-1])
    codes = np.ravel_multi_index(tuple(flat.T), flat.max(0) + 1)
    _, firsts, where = np.unique(codes, return_index=True, return_inverse=True)
    return np.array([table[tuple(key)] for key in flat[firsts].tolist()])[where.reshape(keys.shape[:2])]
