"""A program as plain data. The interpreter and the compiler read this; `language` gives it operators."""

import operator
from collections.abc import Callable
from typing import Any

from workbench.errors import InputError

MAX_DEPTH = 200
MAX_COMPARISONS = 64
PREDICATES = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Op:
    """An operation with one value per position. Only `tokens` and `indices` have no inputs."""

    def __init__(self, inputs: tuple["Op", ...], name: str | None = None) -> None:
        self.inputs, self.name = inputs, name
        self.depth: int = 1 + max((each.depth for each in inputs), default=-1)
        if self.depth > MAX_DEPTH:
            raise InputError(f"the program nests more than {MAX_DEPTH} operations, which is the limit")

    def describe(self) -> str:
        return self.name or "an operation"


class Map(Op):
    """A function of the inputs' values at one position. `template` spells it, with `{}` for each input."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[Op, ...], template: str) -> None:
        super().__init__(inputs)
        self.function, self.template = function, template


class Attend(Op):
    """An operation that looks at other positions, and so needs a head."""

    def __init__(self, selector: "Condition", *values: Op) -> None:
        if not isinstance(selector, Condition):
            raise InputError(f"a selector made by select(...) is needed, not a {type(selector).__name__}")
        operands = (side for atom in selector.comparisons for side in (atom.keys, atom.queries))
        super().__init__((*operands, *values))
        self.selector = selector


class Width(Attend):
    """The number of selected positions."""


class Aggregate(Attend):
    """The mean of the selected values."""

    def __init__(self, selector: "Condition", values: Op, default: Any) -> None:
        super().__init__(selector, values)
        self.values, self.default = values, default


class Condition:
    """Which keys each query attends to."""

    comparisons: tuple["Comparison", ...]
    symbol = ""
    parts: tuple["Condition", ...] = ()

    def __invert__(self) -> "Condition":
        return self.parts[0] if self.symbol == "~" else Combination("~", self)


class Comparison(Condition):
    def __init__(self, keys: Op, queries: Op, predicate: Callable[[Any, Any], Any]) -> None:
        self.keys, self.queries, self.predicate = keys, queries, predicate
        self.comparisons = (self,)


class Combination(Condition):
    def __init__(self, symbol: str, *parts: Condition) -> None:
        if not all(isinstance(part, Condition) for part in parts):
            raise InputError(f"{symbol} joins a selector only to another selector")
        self.symbol, self.parts = symbol, parts
        self.comparisons = tuple(atom for part in parts for atom in part.comparisons)
        if len(self.comparisons) > MAX_COMPARISONS:
            raise InputError(
                f"the selector joins more than {MAX_COMPARISONS} comparisons, which is the limit"
            )


def combine(selector: Condition, matrix_of: Callable[[Comparison], Any]) -> Any:
    """A selector's boolean array, given that of each of its comparisons."""
    if isinstance(selector, Comparison):
        return matrix_of(selector)
    parts = [combine(part, matrix_of) for part in selector.parts]
    if selector.symbol == "~":
        return ~parts[0]
    return parts[0] & parts[1] if selector.symbol == "&" else parts[0] | parts[1]


def function_name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "f"
