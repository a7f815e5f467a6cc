"""RASP embedded in Python. Operators only build a graph; the interpreter and the compiler give it meaning."""

import copy
import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from workbench.errors import InputError, unknown

if TYPE_CHECKING:
    from workbench.rasp.display import Flow, Selection
    from workbench.rasp.layout import Layout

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


def _binary(function: Callable[[Any, Any], Any], symbol: str, reflected: bool = False) -> Any:
    def method(self: "SOp", other: Any) -> "SOp":
        return _apply(function, (other, self) if reflected else (self, other), f"({{}} {symbol} {{}})")

    return method


def _both_ways(function: Callable[[Any, Any], Any], symbol: str) -> tuple[Any, Any]:
    return _binary(function, symbol), _binary(function, symbol, reflected=True)


class SOp:
    """A sequence operator, with one value per position. Any of them is a program: call it on a sequence.

    Arithmetic and comparisons act on each position, and `&`, `|`, `^` and `~` are logical.
    """

    # Makes `numpy_number * sop` call our operator.
    __array_ufunc__ = None

    def __init__(self, inputs: tuple["SOp", ...], name: str | None = None) -> None:
        self.inputs, self.name = inputs, name
        self.depth: int = 1 + max((each.depth for each in inputs), default=-1)
        if self.depth > MAX_DEPTH:
            raise InputError(f"the program nests more than {MAX_DEPTH} operations, which is the limit")

    def __call__(self, sequence: Iterable[Any], causal: bool = False) -> list[Any]:
        """The values on a sequence. With `causal`, no position selects a later one."""
        from workbench.rasp.interpreter import Evaluation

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
    def layout(self) -> "Layout":
        from workbench.rasp.layout import Layout

        return Layout(self)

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
        from workbench.rasp.display import flow

        return flow(self, sequence, causal)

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


class Map(SOp):
    """A function of the inputs' values at one position. `template` spells it, with `{}` for each input."""

    def __init__(self, function: Callable[..., Any], inputs: tuple[SOp, ...], template: str) -> None:
        super().__init__(inputs)
        self.function, self.template = function, template


class Attend(SOp):
    """An operation that looks at other positions, and so needs a head."""

    def __init__(self, selector: "Selector", *values: SOp) -> None:
        if not isinstance(selector, Selector):
            raise InputError(f"a selector made by select(...) is needed, not a {type(selector).__name__}")
        operands = (side for atom in selector.comparisons for side in (atom.keys, atom.queries))
        super().__init__((*operands, *values))
        self.selector = selector


class Width(Attend):
    """The number of selected positions."""


class Aggregate(Attend):
    """The mean of the selected values."""

    def __init__(self, selector: "Selector", values: SOp, default: Any) -> None:
        super().__init__(selector, values)
        self.values, self.default = values, default


class Selector:
    """Which keys each query attends to. Combine them with `&`, `|` and `~`; call one to see its matrix."""

    comparisons: tuple["Comparison", ...]
    symbol = ""
    parts: tuple["Selector", ...] = ()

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


class Comparison(Selector):
    def __init__(self, keys: SOp, queries: SOp, predicate: Callable[[Any, Any], Any]) -> None:
        self.keys, self.queries, self.predicate = keys, queries, predicate
        self.comparisons = (self,)


class Combination(Selector):
    def __init__(self, symbol: str, *parts: Selector) -> None:
        if not all(isinstance(part, Selector) for part in parts):
            raise InputError(f"{symbol} joins a selector only to another selector")
        self.symbol, self.parts = symbol, parts
        self.comparisons = tuple(atom for part in parts for atom in part.comparisons)
        if len(self.comparisons) > MAX_COMPARISONS:
            raise InputError(
                f"the selector joins more than {MAX_COMPARISONS} comparisons, which is the limit"
            )


def combine(selector: Selector, matrix_of: Callable[[Comparison], Any]) -> Any:
    """A selector's boolean array, given that of each of its comparisons."""
    if isinstance(selector, Comparison):
        return matrix_of(selector)
    parts = [combine(part, matrix_of) for part in selector.parts]
    if selector.symbol == "~":
        return ~parts[0]
    return parts[0] & parts[1] if selector.symbol == "&" else parts[0] | parts[1]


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


def function_name(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "f"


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
