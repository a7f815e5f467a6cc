"""Random programs, and a census of how the compiler fares on them."""

import itertools
import operator
import random
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pandas as pd

from workbench.errors import InputError
from workbench.rasp.compiler.compiled import Compiled
from workbench.rasp.language import (
    PREDICATES,
    Selector,
    SOp,
    aggregate,
    indices,
    length,
    select,
    selector_width,
    tokens,
    where,
)
from workbench.rasp.tables import Refused, Tables
from workbench.rasp.values import identity

VOCABULARIES: tuple[Any, ...] = ("abc", (0, 1, 2), (-1.5, 0.1, 4))
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod)
LOGIC = (operator.and_, operator.or_, operator.xor)
UNARY: tuple[Callable[[Any], Any], ...] = (operator.neg, operator.invert, abs, round)
CONSTANTS = (-1, 0.3, 0.5, 1, 2, 3)


class Generator:
    """Draws programs that use every primitive between them. Some are undefined on some inputs."""

    def __init__(self, seed: int) -> None:
        self.draws = random.Random(seed)
        self.vocab = self.draws.choice(VOCABULARIES)
        self.causal = self.draws.random() < 0.3

    def program(self) -> SOp:
        """A program at least three operations deep."""
        return self.draws.choice([self.number, self.number, self.anything])(self.draws.randint(3, 4))

    def number(self, depth: int) -> SOp:
        pick = self.draws.choice
        if depth == 0:
            given = tokens.map(ord) - 97 if self.vocab == "abc" else tokens
            return pick([given, given, indices, length, tokens == pick(self.vocab)])
        deep = self.number(depth - 1)
        forms: list[Callable[[], SOp]] = [
            lambda: pick(ARITHMETIC)(deep, pick([self._shallow(depth), pick(CONSTANTS)])),
            lambda: pick([*PREDICATES.values(), *LOGIC])(deep, pick([self._shallow(depth), pick(CONSTANTS)])),
            lambda: pick(UNARY)(deep),
            lambda: where(deep > pick(CONSTANTS), self._shallow(depth), pick(CONSTANTS)),
            lambda: selector_width(self.selector(deep, depth)),
            lambda: aggregate(self.selector(deep, depth), self._shallow(depth), pick([0, *CONSTANTS])),
            lambda: aggregate(self.selector(self._shallow(depth), depth), deep, pick([0, *CONSTANTS])),
        ]
        return pick(forms)()

    def anything(self, depth: int) -> SOp:
        """Strings, None and numbers mixed. `repr` tells 1 from 1.0 and True."""
        pick, deep = self.draws.choice, self.number(depth - 1)
        values = pick([tokens, self._shallow(depth), where(self._shallow(depth) > 0, "yes", indices)])
        selector = pick([self.selector(deep, depth), select(indices, round(deep), "==")])
        found = aggregate(selector, values, pick([None, "-", 0, 1.0, False]))
        return pick([found, found.map(repr)])

    def selector(self, operand: SOp, depth: int) -> Selector:
        pick = self.draws.choice
        keys, queries = self.draws.sample([operand, self._shallow(depth)], 2)
        selector = select(keys, queries, pick(list(PREDICATES)))
        for _ in range(pick([0, 0, 1, 1, 2])):
            sides = pick([(tokens, tokens), (indices, indices), (self.number(0), self.number(0))])
            selector = pick([operator.and_, operator.or_])(selector, select(*sides, pick(list(PREDICATES))))
            selector = pick([selector, selector, ~selector])
        return selector

    def _shallow(self, depth: int) -> SOp:
        return self.number(self.draws.randrange(min(depth, 2)))


def outcome(run: Callable[..., list[Any]], *arguments: Any) -> list[Any] | None:
    """A run's values with their types, or None if the program is undefined there."""
    try:
        return [identity(value) for value in run(*arguments)]
    except InputError:
        return None


def _outcomes(compiled: Compiled, texts: list[Any], together: bool) -> list[list[Any] | None]:
    """One undefined input fails a whole batch, and then each runs alone."""
    with suppress(InputError):
        if together:
            return [[identity(value) for value in answer] for answer in compiled.run(texts)]
    return [outcome(compiled, text) for text in texts]


def census(seeds: range, max_length: int = 5, longer_inputs: int = 12) -> pd.DataFrame:
    """A row per program: its refusal, or how its model fares on all inputs to length 2 and some longer.

    It skips `compile`'s spot check, which would turn a wrong model into a refusal.
    """
    rows = []
    for seed in seeds:
        generator = Generator(seed)
        program, vocab, causal = generator.program(), generator.vocab, generator.causal
        draws = generator.draws
        texts: list[Any] = [text for n in (1, 2) for text in itertools.product(vocab, repeat=n)]
        texts += [draws.choices(vocab, k=draws.randint(3, max_length)) for _ in range(longer_inputs)]
        try:
            compiled = Compiled(Tables(program, vocab, max_length, causal), "cpu")
        except Refused as refusal:
            rows.append((seed, program.depth, str(refusal), 0, 0, 0))
            continue
        wanted = [outcome(program, text, causal) for text in texts]
        given = _outcomes(compiled, texts, None not in wanted)
        wrong = sum(got != right for got, right in zip(given, wanted, strict=True))
        rows.append((seed, program.depth, "", len(texts), wanted.count(None), wrong))
    return pd.DataFrame(rows, columns=["seed", "depth", "refusal", "inputs", "undefined", "disagreements"])
