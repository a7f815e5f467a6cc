"""Every value that each operation can take on a vocabulary, and the operations as tables over those values.

The sets may hold values that no input produces, and never lack one that some input does. Where a set grows
large and the inputs are few, it is narrowed by running them all.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.rasp.graph import Aggregate, Attend, Comparison, Map, Op, combine
from workbench.rasp.interpreter import Evaluation
from workbench.rasp.language import indices, tokens
from workbench.rasp.layout import Clause, Layout
from workbench.rasp.values import (
    distinct,
    identity,
    is_number,
    mean,
    numbering,
    plain,
    possible_means,
    rounded,
    vocabulary,
)

MAX_VALUES = 10_000
MAX_COMPARED_VALUES = 1024
MAX_CASES = 100_000
MAX_LENGTH = 512
LARGEST_NUMBER = 1e100
FEW_INPUTS = 6000
LONGEST_TRIED = 12
FOLDED_CASES = 20_000
UNDEFINED = -1


class Refused(InputError):
    """A program has no exact tables or weights. The message names the operation and the reason."""


class Tables:
    """A value's code is its place in `values[op]`, and -1 where the operation raises an error.

    `maps[op]` holds a map's codes, with an axis for each of `layout.sources[op]`. `selected[clause]` is
    `[query code, key code]`. `widest[op]` bounds how many positions a row selects, and `means[op]` holds
    those values of an aggregate that averaging can give. Maps that read one another share a table, and so
    a layer, while it has at most `folded_cases` entries.
    """

    def __init__(
        self,
        program: Op,
        vocab: Iterable[Any],
        max_length: int,
        causal: bool,
        folded_cases: int = FOLDED_CASES,
    ) -> None:
        if not isinstance(program, Op):
            raise InputError(f"a RASP program is needed, not a {type(program).__name__}")
        if not isinstance(max_length, int | np.integer) or not 1 <= max_length <= MAX_LENGTH:
            raise InputError(
                f"max_length must be a whole number from 1 to {MAX_LENGTH}, not {max_length!r:.40}"
            )
        self.layout, self.vocab, self.max_length = (
            Layout(program, (tokens, indices)),
            vocabulary(vocab),
            int(max_length),
        )
        self.causal, self.folded_cases = causal, folded_cases
        self.values: dict[Op, tuple[Any, ...]] = {tokens: self.vocab, indices: tuple(range(max_length))}
        self.maps: dict[Op, np.ndarray] = {}
        self.selected: dict[Clause, np.ndarray] = {}
        self.widest: dict[Op, int] = {}
        self.means: dict[Op, tuple[int | float, ...]] = {}
        for op in self.layout.order:
            if isinstance(op, Map):
                self._tabulate(op)
            elif isinstance(op, Attend):
                self._attend(op)

    @property
    def classes(self) -> tuple[Any, ...]:
        return self.values[self.layout.program]

    def refusal(self, op: Op, reason: str) -> Refused:
        return Refused(f"{self.layout.describe(op)} is refused: {reason}")

    def _too_many_values(self, op: Op) -> Refused:
        return self.refusal(op, f"it can take more than {MAX_VALUES:,} values, which is the limit")

    def _distinct(self, op: Op, values: Iterable[Any]) -> tuple[Any, ...]:
        try:
            return distinct(values)
        except TypeError as error:
            raise self.refusal(op, f"its values must be numbers, strings or tuples ({error})") from None

    def _set_values(self, op: Op, values: Iterable[Any]) -> None:
        self.values[op] = self._distinct(op, values)
        if len(self.values[op]) > MAX_VALUES:
            raise self._too_many_values(op)

    @cached_property
    def _every_input(self) -> list[Evaluation]:
        """Empty unless they are few."""
        lengths = range(1, self.max_length + 1)
        if self.max_length > LONGEST_TRIED or sum(len(self.vocab) ** n for n in lengths) > FEW_INPUTS:
            return []
        texts = (text for n in lengths for text in itertools.product(self.vocab, repeat=n))
        return [Evaluation(text, self.causal) for text in texts]

    def _occurring(self, op: Op) -> dict[Hashable, Any]:
        found: dict[Hashable, Any] = {}
        for evaluation in self._every_input:
            with suppress(InputError):
                found |= {identity(value): value for value in evaluation.values(op)}
        return found

    def _cases(self, ops: Iterable[Op]) -> int:
        return math.prod(len(self.values[op]) for op in dict.fromkeys(ops))

    def _tabulate(self, op: Map) -> None:
        layout = self.layout
        if self._cases(layout.sources[op]) > max(self.folded_cases, self._cases(op.inputs)):
            layout.delay(op)
        sources = layout.sources[op]
        if (cases := self._cases(sources)) > MAX_CASES:
            raise self.refusal(
                op, f"its inputs have {cases:,} combinations of values; the limit is {MAX_CASES:,}"
            )
        shape = [len(self.values[source]) for source in sources]
        grid = dict(zip(sources, np.indices(shape), strict=True))
        columns = [
            self.maps[each][tuple(grid[source] for source in layout.sources[each])]
            if layout.folded(each, op)
            else grid[each]
            for each in op.inputs
        ]
        rows, places = np.unique(np.stack(columns, -1).reshape(cases, -1), axis=0, return_inverse=True)
        results, failure = {}, None
        for number, row in enumerate(rows.tolist()):
            if UNDEFINED not in row:
                arguments = (self.values[each][code] for each, code in zip(op.inputs, row, strict=True))
                try:
                    results[number] = plain(op.function(*arguments))
                except Exception as error:
                    # No input need lead here, so this is a hole in the table and not yet a refusal.
                    failure = error
        if not results:
            raise self.refusal(op, f"it fails on every value ({failure})")
        if len(self._distinct(op, results.values())) > MAX_COMPARED_VALUES and (seen := self._occurring(op)):
            results = {number: value for number, value in results.items() if identity(value) in seen}
        self._set_values(op, results.values())
        code_of, codes = numbering(self.values[op]), np.full(len(rows), UNDEFINED)
        codes[list(results)] = [code_of[identity(value)] for value in results.values()]
        self.maps[op] = codes[places].reshape(shape)

    def _attend(self, op: Attend) -> None:
        self.widest[op] = self.max_length
        for clause in self.layout.clauses[op]:
            self.selected[clause] = self._select(op, clause)
            self.widest[op] = min(self.widest[op], self._most_selected(clause))
        if not isinstance(op, Aggregate):
            self._set_values(op, range(self.widest[op] + 1))
            return
        values = self.values[op.values]
        if any(is_number(value) and abs(value) > LARGEST_NUMBER for value in (*values, op.default)):
            raise self.refusal(op, f"it may average a number beyond {LARGEST_NUMBER:g}, which is the limit")
        alone = self._distinct(op, [*(mean([value]) for value in values), op.default])
        means = possible_means([value for value in values if is_number(value)], self.widest[op], MAX_VALUES)
        if (means is None or len(means) > MAX_COMPARED_VALUES) and (seen := self._occurring(op)):
            # A default such as 1.0 or False occurs too, but a mean that is whole is always an int.
            numbers = filter(is_number, (*alone, *seen.values()))
            means = [value for value in numbers if identity(value) == identity(rounded(Fraction(value)))]
        if means is None:
            raise self._too_many_values(op)
        self.means[op] = distinct(means)
        self._set_values(op, [*alone, *means])

    def _select(self, op: Attend, clause: Clause) -> np.ndarray:
        for side in (clause.keys, clause.queries):
            if (size := len(self.values[side])) > MAX_COMPARED_VALUES:
                limit = f"the limit for a key or query is {MAX_COMPARED_VALUES:,}"
                raise self.refusal(op, f"{self.layout.spell(side)} can take {size:,} values; {limit}")

        def compare(atom: Comparison) -> np.ndarray:
            (keys, by_key), (queries, by_query) = (
                self._part(clause.keys, atom.keys),
                self._part(clause.queries, atom.queries),
            )
            try:
                table = np.array([[bool(atom.predicate(key, query)) for key in keys] for query in queries])
            except Exception as error:
                raise self.refusal(op, f"its predicate fails on values that may occur ({error})") from error
            return table[np.ix_(by_query, by_key)]

        return combine(clause.condition, compare)

    def _part(self, whole: Op, part: Op) -> tuple[Sequence[Any], list[int]]:
        """A variable's values, and its code within each value of a tuple that holds it."""
        if whole is part:
            return self.values[part], list(range(len(self.values[part])))
        place = next(place for place, each in enumerate(whole.inputs) if each is part)
        code_of = numbering(self.values[part])
        return self.values[part], [code_of[identity(value[place])] for value in self.values[whole]]

    def _most_selected(self, clause: Clause) -> int:
        """A clause whose keys follow from the position alone selects only so many positions."""
        if clause.keys is indices:
            return int(self.selected[clause].sum(1).max())
        if (
            self.layout.stage[clause.keys] == 0
            and self.layout.sources.get(clause.keys, (tokens,))[0] is indices
        ):
            return int(self.selected[clause][:, self.maps[clause.keys]].sum(1).max())
        return self.max_length
