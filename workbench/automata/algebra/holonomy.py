"""Find a Krohn–Rhodes cascade by the holonomy decomposition (Zeiger 1967; Eilenberg 1976).

The cascade narrows down a set that holds the state: from all states, height by height, to a single one.
At each height it picks a tile of the current set. A token either carries the old set onto the new one,
and so permutes the tiles, or lands inside one tile, and so resets the choice.

Counters multiply up the permutations, with a level for each step of the group's derived series. Call
their product the frame. A reset cannot clear the counters, so a memory cell stores the new tile with the
frame undone, and the tile at any later time is the cell's value moved by the frame.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool

from workbench.automata.algebra.cascade import KEEP, Cascade, Level, Step, Values
from workbench.automata.algebra.groups import Group, Permutation, inverse
from workbench.automata.algebra.semigroup import TooLarge
from workbench.automata.algebra.skeleton import Family, Skeleton
from workbench.automata.automaton import Automaton, require_automaton
from workbench.errors import InputError

MAX_TRANSITIONS = 300_000

Context = tuple[int, tuple[Values, ...]]
"""A set of the skeleton, and the counters of the present height so far."""


def cascade(automaton: Automaton) -> Cascade:
    """Decompose a solvable automaton into counters and memory cells. Any other is refused.

    >>> cascade(load("S4"))
    Cascade('S4': counter mod 2 → counter mod 3 → counters mod 2, 2)
    """
    require_automaton(automaton)
    return _decompose(automaton)


@lru_cache(maxsize=8)
def _decompose(automaton: Automaton) -> Cascade:
    moves, reachable = automaton.moves, _reachable(automaton)
    if not reachable.all():
        # Solvability is judged on all the states, as `analyse` judges it.
        _holonomy_groups(Skeleton(moves, np.ones_like(reachable)), automaton.name)
    skeleton = Skeleton(moves, reachable)
    groups = _holonomy_groups(skeleton, automaton.name)
    draft = _Draft((skeleton.top, ()), automaton.n_symbols)
    for height in range(int(skeleton.heights[skeleton.top]), 0, -1):
        present = {skeleton.family[s] for (s, _), _, _ in draft.steps if skeleton.heights[s] == height}
        if present:
            _Height(skeleton, {family: groups[family] for family in present}).add_to(draft, automaton.start)
    return Cascade(automaton, draft.numbered())


def _reachable(automaton: Automaton) -> Bool[np.ndarray, " state"]:
    queue, seen = [automaton.start], {automaton.start}
    for state in queue:
        queue += (new := set(automaton.table[state]) - seen)
        seen |= new
    return np.isin(np.arange(automaton.n_states), queue)


def _holonomy_groups(skeleton: Skeleton, name: str) -> dict[Family, Group]:
    groups = {}
    for family in skeleton.families:
        try:
            groups[family] = group = family.holonomy_group()
        except TooLarge:
            raise TooLarge(f"{name} contains a group past the limit on a semigroup's size") from None
        if not group.solvable:
            raise InputError(
                f"{name} is not solvable, so it has no cascade of counters and memory cells: "
                f"it contains {group.obstacle()}"
            )
    return groups


class _Draft:
    """The levels so far, and every step that their last context can take."""

    def __init__(self, start: Context, n_symbols: int) -> None:
        self.start, self.n_symbols = start, n_symbols
        self.steps: set[Step] = {(start, token, start) for token in range(n_symbols)}
        self.levels: list[Level] = []
        self.n_transitions = 0

    def add(
        self,
        kind: Literal["counter", "memory"],
        sizes: Values,
        start: Values,
        given: Callable[[Context, int, Context], Values],
        output: Callable[[Context, Values], Context],
    ) -> None:
        outputs = {(self.start, start): output(self.start, start)}
        level = Level(kind, sizes, start, self.start, {s: given(*s) for s in sorted(self.steps)}, outputs)
        self.start, self.steps = outputs[self.start, start], set()
        for (before, token, after), old, new in level.transitions():
            self.n_transitions += 1
            if self.n_transitions > MAX_TRANSITIONS:
                raise TooLarge(f"the cascade would have more than {MAX_TRANSITIONS:,} transitions, the limit")
            if (after, new) not in outputs:
                outputs[after, new] = output(after, new)
            self.steps.add((outputs[before, old], token, outputs[after, new]))
        if any(state != start for _, state in outputs):
            self.levels.append(level)
        elif self.levels:
            # A level that never moves, such as the cell of a group, which has no resets, is only a renaming.
            last = self.levels.pop()
            self.levels.append(replace(last, outputs={k: outputs[v, start] for k, v in last.outputs.items()}))

    def numbered(self) -> tuple[Level, ...]:
        """The levels with numbers for their contexts. The last contexts are single states."""
        if not self.levels:
            idle = {(0, token, 0): KEEP for token in range(self.n_symbols)}
            return (Level("memory", (1,), (0,), 0, idle, {(0, (0,)): self.start[0]}),)
        levels, number = [], {self.levels[0].start_context: 0}
        for level in self.levels:
            contexts: list[Any] = sorted(set(level.outputs.values()))
            onward = {c: c[0] if level is self.levels[-1] else n for n, c in enumerate(contexts)}
            inputs = {(number[a], token, number[b]): given for (a, token, b), given in level.inputs.items()}
            outputs = {(number[c], state): onward[out] for (c, state), out in level.outputs.items()}
            levels.append(
                replace(level, start_context=number[level.start_context], inputs=inputs, outputs=outputs)
            )
            number = onward
        return tuple(levels)


class _Height:
    """The levels that pick a tile for every set of one height. Lower sets pass through them unchanged.

    Only one family is current at a time, and entering one is a reset, so all share the same counters.
    """

    def __init__(self, skeleton: Skeleton, groups: dict[Family, Group]) -> None:
        self.skeleton, self.groups = skeleton, groups
        self.factors = {f: [g.abelianisation for g in group.series[:-1]] for f, group in groups.items()}
        self.frame = cache(self._frame)

    def add_to(self, draft: _Draft, start_state: int) -> None:
        for factors in zip_longest(*self.factors.values()):
            moduli = zip_longest(*(factor.moduli for factor in factors if factor), fillvalue=1)
            self._add_counters(draft, tuple(math.lcm(*shared) for shared in moduli))
        size = max(group.elements.shape[1] for group in self.groups.values())
        start = self._stored(start_state, draft.start)
        draft.add("memory", (size,), start, self._written, self._tile)

    def _add_counters(self, draft: _Draft, sizes: Values) -> None:
        def added(before: Context, token: int, after: Context) -> Values:
            shuffle, depth = self._shuffle(before, token, after), len(before[1])
            factors = self.factors[self.skeleton.family[before[0]]] if shuffle is not None else []
            if shuffle is None or depth >= len(factors):
                return (0,) * len(sizes)
            # What the earlier counters do not account for lies in this step of the derived series.
            digits = factors[depth].coordinates(inverse(self.frame(after))[shuffle[self.frame(before)]])
            return digits + (0,) * (len(sizes) - len(digits))

        draft.add("counter", sizes, (0,) * len(sizes), added, lambda c, state: (c[0], (*c[1], state)))

    def _family(self, context: Context) -> Family | None:
        family = self.skeleton.family.get(context[0])
        return family if family in self.groups else None

    def _shuffle(self, before: Context, token: int, after: Context) -> Permutation | None:
        family = self._family(before)
        if family is None or self.skeleton.images[before[0], token] != after[0]:
            return None
        return family.shuffles.get((before[0], token))

    def _frame(self, context: Context) -> Permutation:
        family = self.skeleton.family[context[0]]
        frame = self.groups[family].identity
        for factor, digits in zip(self.factors[family], context[1], strict=False):
            frame = frame[factor.representative(digits[: len(factor.moduli)])]
        return frame

    def _stored(self, inner: int, context: Context) -> Values:
        """The cell's value that stands for a tile around the set `inner`."""
        if self._family(context) is None:
            return (0,)
        return (int(inverse(self.frame(context))[self.skeleton.tile_around(inner, context[0])]),)

    def _written(self, before: Context, token: int, after: Context) -> Values:
        if self._shuffle(before, token, after) is not None:
            return KEEP
        return self._stored(int(self.skeleton.images[before[0], token]), after)

    def _tile(self, context: Context, state: Values) -> Context:
        if (family := self._family(context)) is None:
            return context[0], ()
        return int(family.tiles[context[0]][self.frame(context)[state[0]]]), ()
