"""The plain interpreter, which defines what a program means."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.rasp.graph import Aggregate, Comparison, Condition, Map, Op, Width, combine
from workbench.rasp.values import as_sequence, mean, plain


class Evaluation:
    """The values of operations on one sequence, each computed once."""

    def __init__(self, sequence: Iterable[Any], causal: bool = False) -> None:
        self.sequence, self.causal = as_sequence(sequence), causal
        self._known: dict[Op, list[Any]] = {}

    def values(self, op: Op) -> list[Any]:
        if op not in self._known:
            # Inputs first, so that a level of nesting takes one frame of Python's stack, and not six.
            for each in op.inputs:
                self.values(each)
            self._known[op] = self._compute(op)
        return self._known[op]

    def matrix(self, selector: Condition) -> list[list[bool]]:
        selected = combine(selector, self._compare)
        return list((np.tril(selected) if self.causal else selected).tolist())

    def _compute(self, op: Op) -> list[Any]:
        if isinstance(op, Width):
            return [sum(row) for row in self.matrix(op.selector)]
        if isinstance(op, Aggregate):
            rows = [list(compress(self.values(op.values), row)) for row in self.matrix(op.selector)]
            return [_call(op, at, mean, row) if row else op.default for at, row in enumerate(rows)]
        if isinstance(op, Map):
            columns = zip(*map(self.values, op.inputs), strict=True)
            return [_call(op, at, op.function, *column) for at, column in enumerate(columns)]
        if not op.inputs and op.name in ("tokens", "indices"):
            return self.sequence if op.name == "tokens" else list(range(len(self.sequence)))
        raise InputError("build programs from tokens and indices, and not from SOp itself")

    def _compare(self, atom: Comparison) -> np.ndarray:
        keys, queries = self.values(atom.keys), self.values(atom.queries)
        rows = [[bool(_call(atom, at, atom.predicate, k, q)) for k in keys] for at, q in enumerate(queries)]
        return np.array(rows, dtype=bool).reshape(len(queries), len(keys))


def _call(op: Op | Condition, position: int, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return plain(function(*arguments))
    except Exception as error:
        what = op.describe() if isinstance(op, Op) else repr(op)
        raise InputError(f"{what} is undefined at position {position}: {error}") from error
