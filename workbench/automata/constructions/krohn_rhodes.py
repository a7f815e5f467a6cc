"""A solvable automaton at a depth that does not depend on the length, compiled from its cascade.

Level k takes two layers. In layer 2k a head gathers the level's inputs, uniformly for counters and from
the latest write for a memory cell, and the MLP turns that into the level's state. In layer 2k + 1 a head
fetches the previous position, and the MLP looks up the next level's context and input.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Int

from workbench.automata.algebra.cascade import KEEP, Cascade, Level, Values
from workbench.automata.algebra.holonomy import cascade
from workbench.automata.automaton import Automaton
from workbench.automata.constructions.circuits import (
    SHARPNESS,
    Positions,
    bits,
    clear,
    look_up,
    n_bits,
    require_room,
)
from workbench.models.affine import Affine, concat
from workbench.models.builder import Builder
from workbench.models.transformer import HookedTransformer

# The largest running total that float32 thresholds still decode with a wide margin.
_FLOAT32_TOTAL = 1024


def krohn_rhodes(automaton: Automaton, length: int, device: str) -> HookedTransformer:
    """Subspaces: `level K part P` is one-hot from layer 2K on, and `state` after the last layer."""
    return _Compiler(cascade(automaton), length).build(device)


def _input_code(level: Level, given: Values) -> list[int]:
    """An input as the stream holds it. All zeros adds nothing or writes 0, and so needs no MLP unit."""
    if level.kind == "counter":
        return [
            added if 2 * added <= size else added - size
            for added, size in zip(given, level.sizes, strict=True)
        ]
    # A position that keeps carries the start value, which the head returns until something is written.
    value = (level.start if given == KEEP else given)[0]
    return [int(given == KEEP), *bits(value, n_bits(level.n_states)).tolist()]


def _residues(modulus: int, totals: Int[np.ndarray, " total"]) -> np.ndarray:
    return np.asarray(totals[:, None] % modulus == np.arange(modulus))


def _state_code(level: Level, state: Values) -> list[int]:
    return [bit for value, size in zip(state, level.sizes, strict=True) for bit in bits(value, n_bits(size))]


class _Compiler:
    """Contexts and tokens are held as bits, and all levels reuse the same scratch subspaces."""

    def __init__(self, parts: Cascade, length: int) -> None:
        self.automaton, self.levels, self.length = parts.automaton, parts.levels, length
        self.inputs = [
            {given: _input_code(level, given) for given in set(level.inputs.values())}
            for level in self.levels
        ]
        self.context_width = n_bits(2 + max(context for level in self.levels for context, _ in level.outputs))
        self.token_width = max(1, n_bits(self.automaton.n_symbols))
        self.input_width = max(len(code) for codes in self.inputs for code in codes.values())
        self.state_width = max(len(_state_code(level, level.start)) for level in self.levels)
        self.rules = [self._rules(number) for number in range(len(self.levels) - 1)]
        reach = max(abs(total) for number in range(len(self.levels)) for total in self._totals(number).flat)
        self.dtype = "float32" if reach <= _FLOAT32_TOTAL else "float64"
        self._require_room()

        self.b = b = Builder(self.automaton.n_symbols, length)
        self.positions = Positions(b)
        self.token = b.store("token", b.token(bits(np.arange(self.automaton.n_symbols), self.token_width)))
        self.context = b.subspace("context", self.context_width)
        self.input, self.gathered = (b.subspace(name, self.input_width) for name in ("input", "gathered"))
        self.previous = b.subspace("previous", self.context_width + self.state_width)

    def build(self, device: str) -> HookedTransformer:
        b, first = self.b, self.levels[0]
        codes = [self.inputs[0][first.inputs[0, token, 0]] for token in range(b.d_vocab)]
        b.write(self.input[: len(codes[0])], b.token(codes))
        state = self._update(0)
        for number in range(len(self.levels) - 1):
            self._hand_on(number, state)
            state = self._update(number + 1)
        last = len(self.levels) - 1
        answers = np.eye(self.automaton.n_states)[list(self.levels[last].outputs.values())]
        answer = b.store("state", self._by_output(last, state, answers))
        return b.build(answer * SHARPNESS, dtype=self.dtype, device=device)

    def _update(self, number: int) -> Affine:
        """Layer 2k: store the level's state, one-hot, and return it as bits."""
        b, level, layer = self.b, self.levels[number], 2 * number
        if level.kind == "counter":
            b.write(self.gathered, b.attend(layer, query=0, key=0, value=self.input))
            totals = self._totals(number).tolist()
            parts = [
                self.positions.of_total(layer, self.gathered[part], low, high, partial(_residues, size))
                for part, (size, (low, high)) in enumerate(zip(level.sizes, totals, strict=True))
            ]
        else:
            b.write(self.gathered, self.positions.latest(layer, -1, self.input[0], self.input))
            values = bits(np.arange(level.n_states), self.input_width)
            parts = [look_up(b, layer, concat(self.gathered[1:], 0), values, np.eye(level.n_states))]
        clear(b, layer, self.gathered)
        stored = [b.store(f"level {number} part {part}", one_hot) for part, one_hot in enumerate(parts)]
        return concat([], *(p @ bits(np.arange(p.width), n_bits(p.width)) for p in stored if p.width > 1))

    def _hand_on(self, number: int, state: Affine) -> None:
        """Layer 2k + 1: replace the context and the input by the next level's."""
        b, level, layer, first = self.b, self.levels[number], 2 * number + 1, self.positions.first
        previous = self.previous[: self.context_width + state.width]
        b.write(previous, self.positions.back(layer, 1, concat(self.context, state), first))
        contexts = bits(list(level.outputs.values()), self.context_width)
        b.write(self.context, self._by_output(number, state, contexts))

        opening, later = self.rules[number]
        self._write_input(
            layer,
            concat(first, self.token),
            ([1, *self._token(token)] for token in opening),
            opening.values(),
        )
        keys = (
            [0, *self._context(before), *_state_code(level, old), *self._token(token), *self._context(after)]
            for (before, token, after), old in later
        )
        self._write_input(layer, concat(first, previous, self.token, self.context), keys, later.values())
        for register in (self.context, self.input, self.previous):
            clear(b, layer, register)

    def _write_input(self, layer: int, code: Affine, keys: Iterable[Any], inputs: Iterable[Any]) -> None:
        if rows := list(inputs):
            self.b.write(self.input[: len(rows[0])], look_up(self.b, layer, code, list(keys), rows))

    def _by_output(self, number: int, state: Affine, rows: np.ndarray) -> Affine:
        """The row that belongs to the level's present context and state."""
        level = self.levels[number]
        keys = [[*self._context(context), *_state_code(level, values)] for context, values in level.outputs]
        return look_up(self.b, 2 * number + 1, concat(self.context, state), keys, rows)

    def _rules(self, number: int) -> tuple[dict[int, list[int]], dict[Any, list[int]]]:
        """The next level's non-zero inputs: by token at the first position, and by transition after it."""
        level, following = self.levels[number : number + 2]
        opening, later = {}, {}
        for step, old, new in level.transitions():
            before, token, after = step
            given = following.inputs[level.outputs[before, old], token, level.outputs[after, new]]
            if any(code := self.inputs[number + 1][given]):
                later[step, old] = code
                at_start = (before, old) == (level.start_context, level.start)
                if at_start and after == self._opening(number, token):
                    opening[token] = code
        return opening, later

    def _opening(self, number: int, token: int) -> int:
        """A level's context after a first token. The start context alone may allow several."""
        context = 0
        for level in self.levels[:number]:
            state = level.after(level.start, level.inputs[level.start_context, token, context])
            context = level.outputs[context, state]
        return context

    def _totals(self, number: int) -> Int[np.ndarray, "part 2"]:
        """The lowest and highest running total of each counter."""
        codes = np.array(list(self.inputs[number].values())) * (self.levels[number].kind == "counter")
        return np.stack([codes.min(0, initial=0), codes.max(0, initial=0)], 1) * self.length

    def _require_room(self) -> None:
        scratch = 2 * (self.context_width + self.input_width) + self.state_width + self.token_width
        rules = [sum(map(len, rules)) for rules in self.rules] + [0]
        thresholds = max(
            max(
                len(level.outputs) + rules[number], level.n_states, int(np.ptp(self._totals(number), 1).sum())
            )
            for number, level in enumerate(self.levels)
        )
        d_model = scratch + sum(sum(level.sizes) for level in self.levels) + self.automaton.n_states
        what = f"the cascade of {self.automaton.name} at length {self.length}"
        require_room(what, 2 * len(self.levels), d_model, scratch, 2 * (thresholds + scratch), self.dtype)

    def _context(self, context: int) -> list[int]:
        return list(bits(context, self.context_width))

    def _token(self, token: int) -> list[int]:
        return list(bits(token, self.token_width))
