"""A queue machine made for one Turing machine: its rules are that machine's table.

The queue holds the ring from the head onwards. The control holds back the cell read last, so that a left
move can still mark it; the queue then turns until the mark comes round. A right move takes one token, a
left move a window of them, and a stay one more.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workbench.turing.encoding import FREE, Encoding
from workbench.turing.machine import MOVES, TuringMachine
from workbench.turing.post import QueueMachine, QueueRule, Token

_BOTH = (False, True)
_PHASES = ("start", *MOVES, "seek", "halt", "full")
# The popped cell is under the head if the last move was to the right, or if it bears the mark.
_UNDER_HEAD: tuple[dict[str, Any], ...] = ({"phase": ["start", "R"]}, {"popped_mark": [True]})


class _Fields(NamedTuple):
    symbol: str
    mark: bool
    state: str
    held: str
    phase: str
    probing: bool
    """A free cell was just used, and its left neighbour is not free: so its right neighbour must be."""


_PHASE = _Fields._fields.index("phase")


class Direct(Encoding):
    def __init__(self, machine: TuringMachine) -> None:
        self.machine, symbols = machine, (FREE, *machine.symbols)
        self.queue = QueueMachine(
            cell={"symbol": symbols, "mark": _BOTH},
            control={"state": machine.states, "held": symbols, "phase": _PHASES, "probing": _BOTH},
            rules=[*_steps(machine), *_housekeeping(machine)],
            prompt_tokens=[self._initial(symbol) for symbol in symbols],
            copies={"symbol": "held", "held": "popped_symbol"},
        )

    def prompt(self, tape: str, space: int) -> list[Token]:
        return [self._initial(symbol) for symbol in [*tape, *[FREE] * (space - len(tape))]]

    def event(self, previous: Token, token: Token) -> str | None:
        return None if token[_PHASE] in ("start", "seek") else str(token[_PHASE])

    def view(self, window: Sequence[Token]) -> tuple[str, list[str]]:
        newest = _Fields(*window[-1])
        return newest.state, [newest.held, *(token[0] for token in window)]

    def carried(self, token: Token) -> str:
        return _Fields(*token).held

    def turn(self, space: int) -> int:
        return space + 1

    def _initial(self, symbol: str) -> Token:
        return _Fields(symbol, False, self.machine.start, FREE, "start", False)


def _steps(machine: TuringMachine) -> Iterator[QueueRule]:
    """The machine's table, for each way of arriving at a cell."""
    # Each case is a symbol, what must be seen for it, and whether the next cell must then be free.
    cases: list[tuple[str, dict[str, Any], bool]] = [
        (machine.blank, {"popped_symbol": [FREE], "held": [FREE]}, False),
        (machine.blank, {"popped_symbol": [FREE], "held": machine.symbols}, True),
        *((symbol, {"popped_symbol": [symbol], "probing": [False]}, False) for symbol in machine.symbols),
    ]
    for state in machine.states:
        for symbol, seen, probing in cases:
            then: dict[str, Any] = {"mark": False, "phase": "halt", "probing": False}
            if (state, symbol) in machine.rules:
                write, move, target = machine.rules[state, symbol]
                then = {
                    "mark": move == "L",
                    "state": target,
                    "held": write,
                    "phase": move,
                    "probing": probing,
                }
            for arrival in _UNDER_HEAD:
                yield QueueRule({"state": [state], **seen, **arrival}, then)


def _housekeeping(machine: TuringMachine) -> Iterator[QueueRule]:
    """Turning the queue in search of the mark, and noticing that the ring is full."""
    entered = {
        move: list(dict.fromkeys(q for _, m, q in machine.rules.values() if m in move))
        for move in ("S", "LS")
    }
    for room in ({"popped_symbol": [FREE]}, {"popped_symbol": machine.symbols, "probing": [False]}):
        for phases, states, mark in ((["L", "seek"], entered["LS"], False), (["S"], entered["S"], True)):
            when: dict[str, Any] = {"popped_mark": [False], "phase": phases, "state": states, **room}
            yield QueueRule(when, {"mark": mark, "phase": "seek", "probing": False})
    full = _Fields(FREE, False, machine.start, FREE, "full", False)
    yield QueueRule({"probing": [True], "popped_symbol": machine.symbols}, full._asdict())
