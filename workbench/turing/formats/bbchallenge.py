"""The one-line text of bbchallenge.org, such as `1RB1LB_1LA1RZ`."""

import re
from string import ascii_uppercase

from workbench.errors import InputError
from workbench.turing.machine import TuringMachine

_ENTRY = re.compile(r"([0-9])([LRS])([A-Z])")
_OPENING = re.compile(r"[0-9][A-Z]{2}|---|[^\s_]*[0-9][LR][A-Z]")
_UNDEFINED = "---"


def looks_like(text: str) -> bool:
    return bool(re.fullmatch(r"([0-9][A-Z]{2}|---|_){2,}", text.upper()))


def parse(text: str, name: str) -> TuringMachine:
    rows = _rows(text)
    if len(rows) > len(ascii_uppercase):
        raise InputError(f"the machine has {len(rows):,} states, and this format has letters for 26")
    rules, width = {}, len(rows[0])
    for state, row in zip(ascii_uppercase, rows, strict=False):
        if not row or len(row) % 3:
            raise InputError(
                f"state {state} is {row!r:.40}, which is not entries of three characters like 1RB"
            )
        if len(row) != width:
            raise InputError(f"state {state} has {len(row) // 3} entries, and state A has {width // 3}")
        if width > 30:
            raise InputError(f"the machine has {width // 3:,} symbols, and this format has digits for 10")
        for symbol in range(width // 3):
            entry = row[3 * symbol : 3 * symbol + 3]
            rules[state, str(symbol)] = _action(entry, state, str(symbol), width // 3)
    return TuringMachine(rules, start="A", blank="0", name=name)


def _rows(text: str) -> list[str]:
    """Each state's entries. Comments, and a title above the machine, are left out."""
    lines = [line for raw in text.upper().splitlines() if (line := raw.partition("#")[0].strip())]
    first = next((number for number, line in enumerate(lines) if _OPENING.match(line)), None)
    if first is None:
        raise InputError("found no machine: expected bbchallenge text like 1RB1LB_1LA1RZ, YAML or JFLAP")
    line, *others = lines[first:]
    if others:
        raise InputError(f"expected one machine on one line, but {others[0]!r:.40} follows it")
    if "_" not in line and len(line.split()) > 1:
        raise InputError("cannot tell where each state ends: put _ between states")
    return "".join(line.split()).split("_")


def _action(entry: str, state: str, symbol: str, n_symbols: int) -> tuple[str, str, str]:
    if entry == _UNDEFINED:
        # Reaching an undefined entry counts as a step, and changes nothing.
        return symbol, "S", "halt"
    if not (parts := _ENTRY.fullmatch(entry)):
        raise InputError(f"state {state} on {symbol} has {entry!r}; expected a digit, L or R, and a letter")
    if int(parts[1]) >= n_symbols:
        raise InputError(
            f"state {state} on {symbol} writes {parts[1]}, but the symbols end at {n_symbols - 1}"
        )
    return parts[1], parts[2], parts[3]
