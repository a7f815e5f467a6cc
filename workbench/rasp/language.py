"""RASP embedded in Python. Operators only build a graph; the interpreter and the compiler give it meaning."""

import copy
import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from workbench.errors import InputError, unknown
from workbench.rasp import graph
from workbench.rasp.graph import PREDICATES, function_name
from workbench.rasp.interpreter import Evaluation
from workbench.rasp.layout import Layout

if TYPE_CHECKING:
    from workbench.rasp.display import Flow, Selection


def _binary(function: Callable[[Any, Any], Any], symbol: str, reflected: bool = False) -> Any:
    def method(self: "SOp", other: Any) -> "SOp":
        return _apply(function, (other, self) if reflected else (self, other), f"({{}} {symbol} {{}})")

    return method


def _both_ways(function: Callable[[Any, Any], Any], symbol: str) -> tuple[Any, Any]:
    return _binary(function, symbol), _binary(function, symbol, reflected=True)


class SOp(graph.Op):
    """A sequence operator, with one value per position. Any of them is a program: call it on a sequence.

    Arithmetic and comparisons act on each position, and `&`, `|`, `^` and `~` are logical.
    """

    # Makes `numpy_number * sop` call our operator.
    __array_ufunc__ = None

    def __call__(self, sequence: Iterable[Any], causal: bool = False) -> list[Any]:
        """The values on a sequence. With `causal`, no position selects a later one."""
        return Evaluation(sequence, causal).values(self)

    def map(self, function: Callable[[Any], Any]) -> "SOp":
        """Apply a function to each value. It must depend on that value alone."""
        return zip_map(function, self)

    def named(self, name: str) -> "SOp":
        """A copy with a name, which labels its latent, its subspace and its row in displays."""
        if not isinstance(name, str) or not name or "." in name:
            raise InputError(f"a variable's name must be text without a full stop, not {name!r:.40}")
        twin = copy.copy(self) if self.inputs else Map(lambda value: value, (self,), "{}")
        twin.__dict__.pop("layout", None)
        twin.name = name
        return twin

    @cached_property
    def layout(self) -> Layout:
        return Layout(self, (tokens, indices))

    def describe(self) -> str:
        return self.layout.describe(self)

    @property
    def layers(self) -> int:
        """The layers that the program needs."""
        return self.layout.n_layers

    @property
    def heads(self) -> int:
        """The heads that its busiest layer needs, given a BoS token."""
        return self.layout.n_heads

    def flow(self, sequence: Iterable[Any], causal: bool = False) -> "Flow":
        """Every head and variable on an example, layer by layer. It displays in a notebook."""
        # Drawing loads torch and Plotly, which running a program does not need.
        from workbench.rasp.display import flow

        return flow(self.layout, sequence, causal)

    def __repr__(self) -> str:
        return self.layout.listing()

    def __bool__(self) -> NoReturn:
        raise InputError("a sequence has no single truth value: use &, | and ~, or where(condition, a, b)")

    def __neg__(self) -> "SOp":
        return Map(operator.neg, (self,), "-{}")

    def __abs__(self) -> "SOp":
        return Map(abs, (self,), "abs({})")

    def __invert__(self) -> "SOp":
        return Map(operator.not_, (self,), "~{}")

    def __round__(self, digits: int | None = None) -> "SOp":
        return _apply(round, (self, digits), "round({})" if digits is None else "round({}, {})")

    __add__, __radd__ = _both_ways(operator.add, "+")
    __sub__, __rsub__ = _both_ways(operator.sub, "-")
    __mul__, __rmul__ = _both_ways(operator.mul, "*")
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, "//")
    __mod__, __rmod__ = _both_ways(operator.mod, "%")
    __pow__, __rpow__ = _both_ways(operator.pow, "**")
    __and__, __rand__ = _both_ways(lambda a, b: bool(a and b), "&")
    __or__, __ror__ = _both_ways(lambda a, b: bool(a or b), "|")
    __xor__, __rxor__ = _both_ways(lambda a, b: bool(a) != bool(b), "^")
    __eq__, __ne__ = _binary(operator.eq, "=="), _binary(operator.ne, "!=")
    __lt__, __le__ = _binary(operator.lt, "<"), _binary(operator.le, "<=")
    __gt__, __ge__ = _binary(operator.gt, ">"), _binary(operator.ge, ">=")
    __hash__ = object.__hash__


class Map(SOp, graph.Map): ...


class Width(SOp, graph.Width): ...


class Aggregate(SOp, graph.Aggregate): ...


class Selector(graph.Condition):
    """Which keys each query attends to. Combine them with `&`, `|` and `~`; call one to see its matrix."""

    parts: tuple["Selector", ...]

    def __call__(self, sequence: Iterable[Any], causal: bool = False) -> "Selection":
        """A list of rows, one per query, which a notebook shows as a matrix."""
        from workbench.rasp.display import selection

        return selection(self, sequence, causal)

    def __and__(self, other: "Selector") -> "Selector":
        return Combination("&", self, other)

    def __or__(self, other: "Selector") -> "Selector":
        return Combination("|", self, other)

    def __invert__(self) -> "Selector":
        # Two negations cancel, so that the limit on comparisons bounds the nesting too.
        return self.parts[0] if self.symbol == "~" else Combination("~", self)

    def __bool__(self) -> NoReturn:
        raise InputError("a selector has no single truth value: combine selectors with &, | and ~")

    def __repr__(self) -> str:
        return Width(self).layout.spell_selector(self)


class Comparison(Selector, graph.Comparison): ...


class Combination(Selector, graph.Combination): ...


def _literal(value: Any) -> str:
    return f"{value!r:.40}".replace("{", "{{").replace("}", "}}")


def _apply(function: Callable[..., Any], arguments: tuple[Any, ...], template: str) -> SOp:
    """A map whose arguments may include constants."""
    if any(isinstance(argument, Selector) for argument in arguments):
        raise InputError("a selector is not a sequence: pass it to aggregate or selector_width first")
    inputs = tuple(argument for argument in arguments if isinstance(argument, SOp))
    if len(inputs) == len(arguments) > 0:
        return Map(function, inputs, template)

    def filled(*values: Any) -> Any:
        given = iter(values)
        return function(*(next(given) if isinstance(each, SOp) else each for each in arguments))

    slots = ("{}" if isinstance(each, SOp) else _literal(each) for each in arguments)
    return Map(filled, inputs or (tokens,), template.format(*slots))


def _sequence(value: Any) -> SOp:
    if isinstance(value, list):
        raise InputError("a list is not a sequence operator: build one from tokens or indices")
    return value if isinstance(value, SOp) else _apply(lambda same: same, (value,), "{}")


def zip_map(function: Callable[..., Any], *inputs: Any) -> SOp:
    """Apply a function to the values of several sequences, position by position."""
    if not callable(function) or isinstance(function, SOp | Selector):
        raise InputError(f"a map needs a function, not a {type(function).__name__}")
    return _apply(function, inputs, f"{function_name(function)}({', '.join(['{}'] * len(inputs))})")


def where(condition: SOp, chosen: Any, otherwise: Any) -> SOp:
    """`chosen` at the positions where the condition holds, and `otherwise` at the rest."""
    return _apply(lambda test, a, b: a if test else b, (condition, chosen, otherwise), "where({}, {}, {})")


def select(keys: Any, queries: Any, predicate: Callable[[Any, Any], Any] | str) -> Selector:
    """Row q, column k is `predicate(keys[k], queries[q])`. The predicate may be "==", "<" and so on."""
    if isinstance(predicate, str):
        if predicate not in PREDICATES:
            raise unknown("predicate", predicate, PREDICATES)
        predicate = PREDICATES[predicate]
    if not callable(predicate) or isinstance(predicate, SOp | Selector):
        raise InputError(
            f"select(keys, queries, predicate) needs a function last, not {type(predicate).__name__}"
        )
    return Comparison(_sequence(keys), _sequence(queries), predicate)


def aggregate(selector: Selector, values: Any, default: Any = 0) -> SOp:
    """The mean of each row's selected values, or `default` if there are none.

    True counts as 1. Values that are not numbers pass through, provided that a row's all agree.
    """
    if isinstance(default, SOp | Selector):
        raise InputError("the default must be one value, not a sequence or a selector")
    return Aggregate(selector, _sequence(values), default)


def selector_width(selector: Selector) -> SOp:
    """The number of positions that each row selects."""
    return Width(selector)


def always(key: Any, query: Any) -> bool:
    return True


tokens = SOp((), "tokens")
"""The input."""
indices = SOp((), "indices")
"""The positions, from 0."""
length = selector_width(select(tokens, tokens, always)).named("length")
"""The input's length, at every position. It takes a head."""
