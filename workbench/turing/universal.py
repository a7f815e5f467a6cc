"""One queue machine that interprets any Turing machine whose table is in the queue.

The queue holds a row for each state, then the tape. A row is a `row` cell, then for each rule

    if SYMBOL, bit, bit, ..., write SYMBOL, move L|R|S

Only the current state's row is lit. A step finds the rule for the scanned symbol in that row, lights the
rule's cells, and obeys one of them on each turn of the queue. The bits, lowest first, say how many rows
lie between here and the next state's: every row is lit, and each bit puts out every other row that still
is. So states need no names, and their number is not limited by the control.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from workbench.errors import InputError
from workbench.turing.encoding import FREE, Encoding
from workbench.turing.machine import MOVES, TuringMachine
from workbench.turing.post import QueueMachine, QueueRule, Token

N_SYMBOLS = 8
_SYMBOLS = tuple(range(N_SYMBOLS))


class QueueCell(NamedTuple):
    kind: str
    value: Any = FREE
    lit: bool = False
    """On the tape, the lit cell is the one under the head."""

    def __str__(self) -> str:
        return f"{self.kind} {self.value}".strip() + "*" * self.lit


class Control(NamedTuple):
    job: str
    value: Any = FREE

    def __str__(self) -> str:
        return f"{self.job} {self.value}".strip()


_START = Control("move", "S")


class Universal(Encoding):
    def __init__(self, machine: TuringMachine) -> None:
        if len(machine.symbols) > N_SYMBOLS:
            raise InputError(
                f"the machine has {len(machine.symbols)} symbols; the universal model's limit is {N_SYMBOLS}"
            )
        self.machine, self.queue, self.description = machine, interpreter(), _describe(machine)
        self.overhead = len(self.description) + 1

    def prompt(self, tape: str, space: int) -> list[Token]:
        ring = [*map(self.machine.symbols.index, tape), *[FREE] * (space + 1 - len(tape))]
        cells = [QueueCell("tape", symbol, position == 0) for position, symbol in enumerate(ring)]
        return [(cell, _START) for cell in self.description + cells]

    def event(self, previous: Token, token: Token) -> str | None:
        job, value = token[1]
        if job in ("halt", "full"):
            return str(job)
        return str(value) if job == "move" and previous[1].job != "move" else None

    def view(self, window: Sequence[Token]) -> tuple[str, list[str]]:
        cells = [cell for cell, _ in window]
        try:
            first = next(
                n for n, cell in enumerate(cells) if cell.kind == "row" and cells[n - 1].kind == "tape"
            )
            cells = cells[first:] + cells[:first]
            rows, tape = ([cell for cell in cells if cell.kind == kind] for kind in ("row", "tape"))
            row, head = ([cell.lit for cell in part].index(True) for part in (rows, tape))
            ring = [FREE if cell.value == FREE else self.machine.symbols[cell.value] for cell in tape]
            return self.machine.states[row], ring[head:] + ring[:head]
        except (StopIteration, ValueError, IndexError):
            raise InputError("the model's tokens no longer describe a machine and its tape") from None

    def carried(self, token: Token) -> str:
        cell = token[0]
        if cell.kind != "tape":
            return "lit table" if cell.lit else "table"
        return FREE if cell.value == FREE else self.machine.symbols[cell.value]

    def turn(self, space: int) -> int:
        return space + self.overhead


def _describe(machine: TuringMachine) -> list[QueueCell]:
    cells, states = [], machine.states
    for row, state in enumerate(states):
        cells.append(QueueCell("row", lit=state == machine.start))
        for number, symbol in enumerate(machine.symbols):
            if (state, symbol) in machine.rules:
                write, move, target = machine.rules[state, symbol]
                skip = (states.index(target) - row - 1) % len(states)
                bits = [
                    QueueCell("bit", skip >> place & 1) for place in range((len(states) - 1).bit_length())
                ]
                cells += [
                    QueueCell("if", number),
                    *bits,
                    QueueCell("write", machine.symbols.index(write)),
                    QueueCell("move", move),
                ]
    return cells


@cache
def interpreter() -> QueueMachine:
    """`_step` as rules. Cells that a control treats alike share one."""
    values: dict[str, Sequence[Any]] = {"tape": (FREE, *_SYMBOLS), "row": [FREE], "bit": (0, 1)}
    values |= {"write": _SYMBOLS, "move": tuple(MOVES)}
    cells = [
        QueueCell(kind, value, lit) for kind in values for value in values[kind] for lit in (False, True)
    ]
    cells += [QueueCell("if", symbol) for symbol in _SYMBOLS]
    controls, rules = [_START], []
    for control in controls:  # The list grows as new controls are reached.
        groups = defaultdict(list)
        for cell in cells if control.job not in ("halt", "full") else ():
            pushed, following = _step(control, cell)
            groups[None if pushed == cell else pushed, following].append(cell)
            if following not in controls:
                controls.append(following)
        for (changed, following), popped in groups.items():
            then = {"control": following, **({} if changed is None else {"cell": changed})}
            rules.append(QueueRule({"control": [control], "popped_cell": popped}, then))
    return QueueMachine({"cell": cells}, {"control": controls}, rules, [(cell, _START) for cell in cells])


def _step(control: Control, cell: QueueCell) -> tuple[QueueCell, Control]:
    """The cell to push and the next control."""
    if cell.kind == "tape" and control.job not in ("match", "light"):
        return _on_tape(control, cell)
    lit, unlit = cell._replace(lit=True), cell._replace(lit=False)
    match control.job, cell.kind:
        case "find", "row" if cell.lit:
            return cell, Control("match", control.value)
        case "match", "if" if cell.value == control.value:
            return cell, Control("light")
        case "match", "row" | "tape":
            return cell, Control("halt")
        case "light", "bit" | "write" | "move":
            return lit, control
        case "light", _:
            return lit if cell.kind == "row" else cell, Control("relight")
        case "relight", "row":
            return lit, control
        # A bit becomes a sieve only at a row, so that it passes the rest of its own rule by.
        case "bit" | "sieve", "row" if cell.lit:
            return unlit if control.value else cell, Control("sieve", 1 - control.value)
        case "relight" | "sieve" | "fetch", "bit" | "write" | "move" if cell.lit:
            return unlit, Control(cell.kind, cell.value)
    return cell, control


def _on_tape(control: Control, cell: QueueCell) -> tuple[QueueCell, Control]:
    def scan(symbol: Any) -> tuple[QueueCell, Control]:
        return QueueCell("tape", symbol, True), Control("find", 0 if symbol == FREE else symbol)

    match control.job, control.value, cell.lit:
        case "write", symbol, True:
            return QueueCell("tape", symbol, True), Control("check" if cell.value == FREE else "fetch")
        case "check", _, False if cell.value == FREE:
            return cell, Control("fetch")
        case "check", _, True:
            return cell, Control("full")
        case ("move", "S", True) | ("land", _, _):
            return scan(cell.value)
        case "move", "R", True:
            return cell._replace(lit=False), Control("land")
        # The head cannot go back in a queue, so for a left move the whole ring goes forward under it.
        case "move", "L", True:
            return cell, Control("shift", cell.value)
        case "shift", carried, False:
            return QueueCell("tape", carried), Control("shift", cell.value)
        case "shift", carried, True:
            return scan(carried)
    return cell, control
