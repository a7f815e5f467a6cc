"""Turing machines with one tape that extends both ways, and the plain simulator."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from workbench.errors import InputError
from workbench.input_files import as_seen

MAX_STATES, MAX_SYMBOLS = 256, 32
MOVES = {"L": -1, "S": 0, "R": 1}

Rules = Mapping[tuple[str, str], tuple[str, str, str]]


@dataclass(frozen=True)
class Configuration:
    """A machine between two steps. Positions count from the input's first cell."""

    state: str
    head: int
    left: int
    """The position of `cells[0]`."""
    cells: str
    """Every cell that held input or has been written, blank or not. Its length is the space used."""

    def scanned(self, blank: str) -> str:
        """The symbol under the head."""
        return self.cells[self.head - self.left] if 0 <= self.head - self.left < len(self.cells) else blank


@dataclass(frozen=True)
class TuringMachine:
    """`rules[state, symbol]` is (symbol to write, move "L", "R" or "S", next state).

    A symbol is one character. The machine halts where it has no rule.
    """

    rules: Rules = field(repr=False)
    start: str
    blank: str
    name: str = "machine"
    tape: str = ""
    """The input to use when none is given."""
    accepting: frozenset[str] = frozenset()
    """The final states, in a format that marks them."""

    def __post_init__(self) -> None:
        for (state, symbol), action in self.rules.items():
            if len(action) != 3 or action[1] not in MOVES:
                raise InputError(
                    f"the rule for {state!r} on {symbol!r} is {action!r:.60}, not (write, L|R|S, state)"
                )
        for symbol in self.symbols:
            if not isinstance(symbol, str) or len(symbol) != 1:
                raise InputError(f"a symbol must be one character, and {symbol!r:.40} is not")
        for what, size, limit in (
            ("states", self.states, MAX_STATES),
            ("symbols", self.symbols, MAX_SYMBOLS),
        ):
            if len(size) > limit:
                raise InputError(f"the machine has {len(size):,} {what}; the limit is {limit}")

    @cached_property
    def states(self) -> tuple[str, ...]:
        """The start state, then the others."""
        named = (state for state, _ in self.rules), (state for _, _, state in self.rules.values())
        return tuple(dict.fromkeys([self.start, *named[0], *named[1]]))

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The blank, then the others."""
        read, written = (symbol for _, symbol in self.rules), (symbol for symbol, _, _ in self.rules.values())
        return tuple(dict.fromkeys([self.blank, *read, *written, *self.tape]))

    def checked(self, tape: str | None) -> str:
        """The input to run on: the given one, or else the machine's own."""
        if tape is None:
            return self.tape
        if not isinstance(tape, str):
            raise InputError(f"the input must be a string of symbols, not {type(tape).__name__}")
        tape = tape if set(tape) <= set(self.symbols) else as_seen(tape)
        for symbol in tape:
            if symbol not in self.symbols:
                known = ", ".join(map(repr, self.symbols))
                raise InputError(f"the input has the symbol {symbol!r}, and the machine knows only {known}")
        return tape

    def configurations(self, tape: str | None = None) -> Iterator[Configuration]:
        """The first configuration and the one after each step. It ends only if the machine halts."""
        now = Configuration(self.start, 0, 0, self.checked(tape))
        while True:
            yield now
            if (rule := self.rules.get((now.state, now.scanned(self.blank)))) is None:
                return
            write, move, state = rule
            at = now.head - now.left
            cells = now.cells[: max(at, 0)] + write + now.cells[at + 1 :]
            now = Configuration(state, now.head + MOVES[move], min(now.left, now.head), cells)
