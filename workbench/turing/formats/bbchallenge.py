"""The one-line text of bbchallenge.org, such as `1RB1LB_1LA1RZ`."""

import re
from string import ascii_uppercase

from workbench.errors import InputError
from workbench.input_files import as_seen
from workbench.turing.machine import TuringMachine

_ENTRY = re.compile(r"([0-9])([LRS])([A-Z])")
_OPENING = re.compile(r"[0-9][A-Z]{2}|---|[^\s_]*[0-9][LR][A-Z]")
_UNDEFINED = "---"
_NEARLY_AN_ENTRY = "[0-9][A-Z]{2}|---"


def looks_like(text: str) -> bool:
    """Whether typed text is a machine, perhaps with its result after it, and not a file's name."""
    return bool(re.fullmatch(rf"(\s*({_NEARLY_AN_ENTRY}|_)){{2,}}+(\s.*)?", as_seen(text).upper(), re.DOTALL))


def parse(text: str, name: str) -> TuringMachine:
    rows = _rows(as_seen(text))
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
    line = _without_result(line)
    if "_" in line or len(line.split()) == 1:
        return "".join(line.split()).split("_")
    # Tables in papers put one space between entries, and more between states.
    rows = re.split(r"\s{2,}|\t", line)
    if len(rows) > 1 and all(len(row) > 3 for row in rows):
        return ["".join(row.split()) for row in rows]
    return _grouped(line.split())


def _without_result(line: str) -> str:
    """Lists of machines follow each with what it does, as in `Halt 6 3`. A mistyped entry is no result."""
    end = max((entry.end() for entry in re.finditer(_NEARLY_AN_ENTRY, line)), default=0)
    is_result = re.match(r"[\s,;:|(]++[^_]", line[end:]) and not re.search("[0-9][LR]", line[end:])
    return line[:end] if is_result else line


def _grouped(entries: list[str]) -> list[str]:
    """Evenly spaced entries, as rows: the one way in which each symbol is written and each state entered."""
    parts = [_ENTRY.fullmatch(entry) for entry in entries if entry != _UNDEFINED]
    width = 1 + max((int(part[1]) for part in parts if part), default=0)
    rows = ["".join(entries[start : start + width]) for start in range(0, len(entries), width)]
    entered = {part[3] for part in parts if part}
    if (
        not all(parts)
        or width < 2
        or len(entries) % width
        or not entered >= set(ascii_uppercase[1 : len(rows)])
    ):
        raise InputError("cannot tell where each state ends: put _ between states")
    return rows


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
