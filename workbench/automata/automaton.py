"""The automaton: a total transition table, with names and a start state."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jaxtyping import Bool, Int
from pydantic import model_validator

from workbench.errors import InputError, unknown
from workbench.settings import Settings

if TYPE_CHECKING:
    import plotly.graph_objects as go

MAX_STATES, MAX_SYMBOLS, MAX_TRANSITIONS = 5_040, 1_024, 1_000_000
logger = logging.getLogger("workbench.automata")


class Automaton(Settings):
    """A deterministic automaton with no missing move. Make one with `load` or `from_table`."""

    name: str = "automaton"
    table: tuple[tuple[int, ...], ...]
    """`table[state][symbol]` is the next state."""
    start: int = 0
    states: tuple[str, ...]
    """The name of each state."""
    symbols: tuple[str, ...]
    """The name of each symbol."""
    accepting: tuple[int, ...] | None = None
    """The accepting states, if it is an acceptor."""
    outputs: tuple[str, ...] | None = None
    """What each state shows: a Moore machine's output, or the top of Dyck's stack."""
    probabilities: tuple[float, ...] | None = None
    """How often a task draws each symbol, unless told otherwise. None means uniformly."""
    sink: int | None = None
    """The state that was added to receive missing moves."""
    legal_only: bool = False
    """Whether a task draws only moves that avoid the sink."""
    layout: tuple[tuple[float, float], ...] | None = None
    """Where to draw each state."""
    notices: tuple[str, ...] = ()
    """What was changed or assumed on reading it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require_size(self.n_states, self.n_symbols)
        for field in ("table", "outputs", "layout"):
            if (values := getattr(self, field)) is not None and len(values) != self.n_states:
                raise ValueError(f"{field} has {len(values)} entries for {self.n_states} states")
        for number, row in enumerate(self.table):
            if len(row) != self.n_symbols:
                raise ValueError(f"row {number} of the table has {len(row)} entries, not {self.n_symbols}")
            self._require_states(f"row {number} of the table", row)
        self._require_states("start", [self.start])
        self._require_states("accepting", self.accepting or [])
        self._require_states("sink", [] if self.sink is None else [self.sink])
        for what, names in (("states", self.states), ("symbols", self.symbols)):
            name, count = Counter(names).most_common(1)[0]
            if count > 1:
                raise ValueError(f"{count} {what} are named {name!r}")
        if (p := self.probabilities) is not None and (
            len(p) != self.n_symbols or min(p) < 0 or abs(sum(p) - 1) > 1e-6
        ):
            raise ValueError(f"probabilities must be {self.n_symbols} non-negative numbers that sum to 1")
        return self

    def _require_states(self, what: str, numbers: Iterable[int]) -> None:
        last = self.n_states - 1
        for number in numbers:
            if not 0 <= number <= last:
                raise ValueError(f"{what} names state {number}, and the states are 0 to {last}")

    @property
    def n_states(self) -> int:
        return len(self.states)

    @property
    def n_symbols(self) -> int:
        return len(self.symbols)

    @property
    def moves(self) -> Int[np.ndarray, "state symbol"]:
        """The table as a new array."""
        return np.array(self.table, dtype=np.int64)

    @property
    def legal(self) -> Bool[np.ndarray, "state symbol"]:
        """The moves that a task may draw. Every state has at least one."""
        allowed = self.moves != (self.sink if self.legal_only else -1)
        return allowed | ~allowed.any(1, keepdims=True)

    def run(self, tokens: Any) -> Int[np.ndarray, "*batch pos"]:
        """The state after each token. Tokens are symbol numbers: a list, an array or a tensor."""
        tokens, moves = as_tokens(tokens, self.n_symbols), self.moves
        states, state = np.empty_like(tokens), np.full(tokens.shape[:-1], self.start)
        for place in range(tokens.shape[-1]):
            state = states[..., place] = moves[state, tokens[..., place]]
        return states

    def starting_at(self, state: int | str) -> Self:
        """The same automaton with another start state, given by name or number."""
        if isinstance(state, str) and state in self.states:
            return self.replace(start=self.states.index(state))
        if isinstance(state, str) and not state.isdecimal():
            raise unknown("state", state, self.states)
        return self.replace(start=state)

    def plot(self) -> "go.Figure":
        """Draw the state graph."""
        from workbench.automata.drawings.states import state_scene

        return state_scene(self).figure()

    def _repr_svg_(self) -> str | None:
        from workbench.automata.drawings.states import drawable, state_scene

        return state_scene(self).svg() if drawable(self) else None

    def __repr__(self) -> str:
        return f"Automaton({self.name!r}, {self.n_states} states, {self.n_symbols} symbols)"

    __str__ = __repr__


def as_tokens(tokens: Any, n_symbols: int) -> Int[np.ndarray, "*batch pos"]:
    """Symbol numbers as a checked array."""
    array = np.asarray(tokens.cpu() if hasattr(tokens, "cpu") else tokens)
    valid = array.size == 0 or (array.dtype.kind in "iub" and array.min() >= 0 and array.max() < n_symbols)
    if array.ndim == 0 or not valid:
        raise InputError(f"tokens must be a sequence of symbol numbers, 0 to {n_symbols - 1}")
    return array.astype(np.int64)


def require_automaton(given: object) -> None:
    if not isinstance(given, Automaton):
        raise InputError(f"{given!r:.40} is not an Automaton: make one with `load` or `from_table`")


def require_size(n_states: int, n_symbols: int) -> None:
    """Refuse an automaton that is empty or past the limits, before its table is made."""
    sizes = ("states", n_states, MAX_STATES), ("symbols", n_symbols, MAX_SYMBOLS)
    for what, size, limit in (*sizes, ("transitions", n_states * n_symbols, MAX_TRANSITIONS)):
        if size == 0:
            raise InputError(f"the automaton has no {what}")
        if size > limit:
            raise InputError(f"the automaton has more than {limit:,} {what}, which is the limit")


def from_table(
    table: Any,
    start: int | str = 0,
    *,
    states: Sequence[str] | None = None,
    symbols: Sequence[str] | None = None,
    **details: Any,
) -> Automaton:
    """An automaton from `table[state][symbol]`, the next state's number. None is a move to an added sink.

    `details` are other fields of `Automaton`, such as `name`, `accepting` or `probabilities`.

    >>> from_table([[0, 1], [1, 0]]).run([1, 0, 1]).tolist()
    [1, 1, 0]
    """
    rows = table.tolist() if hasattr(table, "tolist") else table
    if not isinstance(rows, list | tuple) or not all(isinstance(r, list | tuple | np.ndarray) for r in rows):
        raise InputError("a table is a list with a row per state, and a row has the next state per symbol")
    width = len(rows[0]) if rows else 0
    require_size(len(rows), width)
    names = [str(name) for name in (range(len(rows)) if states is None else states)]
    letters = [str(name) for name in (range(width) if symbols is None else symbols)]
    missing = sum(target is None for row in rows for target in row)
    filled = [[number if target is None else target for target in row] for number, row in enumerate(rows)]
    # Checked before the sink exists, so that a number one too large is not taken for it.
    details |= {"table": filled, "states": names, "symbols": letters}
    automaton = Automaton(**details).starting_at(start)
    if missing:
        automaton = _with_sink(automaton, rows, missing)
    for notice in automaton.notices:
        logger.warning("notice: %s: %s", automaton.name, notice)
    return automaton


def _with_sink(automaton: Automaton, rows: Sequence[Any], missing: int) -> Automaton:
    sink, name = automaton.n_states, "sink"
    while name in automaton.states:
        name += "'"
    changes: dict[str, Any] = {"sink": sink, "states": (*automaton.states, name)}
    changes["table"] = [[sink if target is None else target for target in row] for row in rows]
    changes["table"].append([sink] * automaton.n_symbols)
    if automaton.outputs is not None:
        changes["outputs"] = (*automaton.outputs, name)
    if automaton.layout is not None:
        points = np.array(automaton.layout)
        gap = max(np.ptp(points, axis=0).max() / 2.5, 1.0)
        changes["layout"] = (*automaton.layout, (points[:, 0].mean(), points[:, 1].min() - gap))
    if not automaton.legal_only:
        notice = f"it is partial, so the state {name!r} was added to receive {missing:,} missing move(s)"
        changes["notices"] = (*automaton.notices, notice)
    return automaton.replace(**changes)
