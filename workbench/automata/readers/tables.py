"""CSV files, in long form (a row per move) or wide form (a row per state, a column per symbol)."""

import re

from workbench.automata.readers.edges import require_finite
from workbench.automata.readers.sketch import Sketch, split_list, symbol_or_empty
from workbench.errors import InputError
from workbench.input_files import Row, csv_rows, look_alikes, row_width

# Headers are compared without case, punctuation or the word "state".
_ROLES = {
    "source": ("source", "from", "", "current", "present", "src", "origin", "old"),
    "symbol": ("symbol", "input", "inputsymbol", "trigger", "token", "event", "letter", "action", "read"),
    "target": ("target", "to", "next", "destination", "dest", "dst", "new"),
}
_SYMBOL_HEADERS = ("label", "on", "char", "character", "sym", "transition")
_FLAGS = {
    "starts": ("start", "initial", "isstart", "isinitial"),
    "accepting": ("accepting", "accept", "final", "isaccepting", "isaccept", "isfinal"),
}
_YES, _NO = {"1", "true", "yes", "y", "x", "*", "✓"}, {"0", "false", "no", "n", "", "-"}
_NO_MOVE = {"", "-", "–", "—", "∅", "{}"}
_NOTES = ("note", "notes", "comment", "comments", "description", "remark", "remarks")
_MEMORY_HEADER = re.compile(r"(?:stack|pop|push|write|tape)(?:top|symbols?)?|topofstack")
_STATE_HEADER = re.compile(r"(?i)(current.?)?states?")
_MARKS = re.compile(r"(?:(?:->|→|=>|>|\*)\s*)*")


def read_csv(content: bytes) -> Sketch:
    rows = csv_rows(content, _is_long_header)
    if not any(row_width(cells) > 1 for _, cells in rows):
        raise InputError("it holds no table of two or more columns")
    for place, (_, cells) in enumerate(rows):
        if _is_long_header(cells):
            return _read_long(cells, [row for row in rows[place + 1 :] if row[1] != cells])
    place = _wide_header(rows)
    header, body = rows[place][1], [row for row in rows[place + 1 :] if row[1] != rows[place][1]]
    found = _columns(header)
    if len(found) == 2:
        # Two of the three names make a long table with a column missing, unless it works as a wide one.
        missing = next(role for role in _ROLES if role not in found)
        names = ", ".join(name or "state" for name in _ROLES[missing][:4])
        fault = InputError(f"the {missing} column is missing: no header is one of {names}")
        if row_width(header) == 2:
            raise fault
        try:
            return _read_wide(header, body)
        except InputError:
            raise fault from None
    return _read_wide(header, body)


def _plain(header: str) -> str:
    return re.sub(r"[\W_]|states?", "", header.lower())


def _columns(header: list[str]) -> dict[str, int]:
    """The column of each role that the header names."""
    names = [_plain(cell) if re.search(r"[^\W_]", cell) else None for cell in header]
    known = {**_ROLES, "symbol": _ROLES["symbol"] + _SYMBOL_HEADERS}
    found = {role: [names.index(name) for name in known[role] if name in names] for role in known}
    return {role: columns[0] for role, columns in found.items() if columns}


def _is_long_header(cells: list[str]) -> bool:
    return len(_columns(cells)) == len(_ROLES)


def _wide_header(rows: list[Row]) -> int:
    """The header's place, below any titles and notes."""
    widest = max(row_width(cells) for _, cells in rows[1:] or rows)
    full = [place for place, (_, cells) in enumerate(rows) if row_width(cells) >= max(2, widest)]
    named = [place for place in full[:10] if any(map(_STATE_HEADER.fullmatch, rows[place][1]))]
    return (named or full)[0]


def _flag_columns(header: list[str], body: list[Row], taken: set[int]) -> dict[str, int]:
    return {
        flag: column
        for column, cell in enumerate(header)
        for flag, names in _FLAGS.items()
        if _plain(cell) in names
        and column not in taken
        and all(cells[column].lower() in _YES | _NO for _, cells in body)
    }


def _add_state(sketch: Sketch, cell: str, flags: dict[str, str]) -> str:
    """Textbooks put an arrow before the start state and a star before an accepting one."""
    name = _MARKS.sub("", cell, count=1) or cell
    marks = cell.removesuffix(name)
    sketch.states.setdefault(name, name)
    if marks.strip("* ") or flags.get("starts", "").lower() in _YES:
        sketch.starts.append(name)
    if "*" in marks or flags.get("accepting", "").lower() in _YES:
        sketch.accepting.add(name)
    return name


def _read_long(header: list[str], body: list[Row]) -> Sketch:
    sketch, columns, targets = Sketch(), _columns(header), []
    flags = _flag_columns(header, body, set(columns.values()))
    _require_finite_columns(header, body)
    for line, cells in body:
        source, symbol, target = (cells[columns[role]] for role in _ROLES)
        if row_width(cells) == 1 and source not in sketch.states:
            sketch.notices.append(f"line {line} holds no move, and was skipped")
            continue
        if row_width(cells) > row_width(header):
            raise InputError(f"line {line} has more cells than the header; quote any cell with a separator")
        if not source or not symbol:
            hint = "source" if symbol else "symbol; write ε for an empty move"
            raise InputError(f"line {line} has no {hint}")
        source = _add_state(sketch, source, {flag: cells[column] for flag, column in flags.items()})
        targets.append((source, symbol, target))
    labels = dict.fromkeys(label for _, label, _ in targets)
    require_finite(list(labels))
    for source, label, cell in targets:
        # A cell holds one symbol, such as the pair `0,1`, unless it lists symbols that other rows have.
        symbols = items if labels.keys() >= set(items := split_list(label)) else [label]
        for target in _targets(cell, sketch):
            target = _add_state(sketch, target, {})
            sketch.moves += [(source, symbol_or_empty(symbol), target) for symbol in symbols]
    left, entered = ({move[end] for move in sketch.moves} for end in (0, 2))
    for one, other in look_alikes(sketch.states):
        if not {one, other} <= left & entered:
            raise InputError(
                f"the states {one!r} and {other!r} look alike: spell them one way, or rename one"
            )
    return sketch


def _require_finite_columns(header: list[str], body: list[Row]) -> None:
    for column, name in enumerate(header):
        fractions = (re.search(r"0[.,]\d", cells[column]) for _, cells in body)
        if _MEMORY_HEADER.fullmatch(_plain(name)):
            raise InputError(f"the column {name!r} works a stack or tape: this is not a finite automaton")
        if _plain(name) in ("probability", "prob") and any(fractions):
            raise InputError("its moves carry probabilities, and so it has no transition table")


def _read_wide(header: list[str], body: list[Row]) -> Sketch:
    first = next((column for column, cell in enumerate(header) if _STATE_HEADER.fullmatch(cell)), 0)
    order = [first, *(c for c, cell in enumerate(header) if c != first and cell.lower() not in _NOTES)]
    header, body = [header[c] for c in order], [(line, [cells[c] for c in order]) for line, cells in body]
    sketch, flags = Sketch(), _flag_columns(header, body, {0})
    names = {_MARKS.sub("", cells[0], count=1) for _, cells in body}
    for column in flags.values():
        if _plain(header[column]) in ("start", "accept") and all(cells[column] in names for _, cells in body):
            raise InputError(
                f"the column {header[column]!r} could be a symbol or a flag: "
                "call a flag 'initial' or 'accepting', and a symbol something else"
            )
    symbols = {c: cell for c, cell in enumerate(header) if c and c not in flags.values()}
    output = next((c for c, cell in symbols.items() if cell.lower() == "output"), None)
    symbols = {column: symbol for column, symbol in symbols.items() if column != output}
    sketch.symbols = [symbol for symbol in symbols.values() if symbol_or_empty(symbol) is not None]
    mentioned = {target for _, cells in body for c in symbols for target in _targets(cells[c], sketch)}
    rows = []
    for line, cells in body:
        if row_width(cells) == 1 and cells[0] not in mentioned and cells[0] in names:
            sketch.notices.append(f"line {line} holds no move, and was skipped")
            continue
        known = len(sketch.states)
        state = _add_state(sketch, cells[0], {flag: cells[column] for flag, column in flags.items()})
        if not state or len(sketch.states) == known:
            raise InputError(
                f"line {line} {f'repeats the state {state!r}' if state else 'names no state'}; "
                "a table with a row per move needs the columns source, symbol and target"
            )
        if output is not None:
            sketch.outputs[state] = cells[output]
        rows.append((line, state, cells))
    for line, state, cells in rows:
        for column, symbol in symbols.items():
            for target in _targets(cells[column], sketch):
                target = target if target in sketch.states else _MARKS.sub("", target, count=1)
                if target not in sketch.states:
                    raise InputError(f"line {line} moves to {target!r}, and that state has no row")
                sketch.moves.append((state, symbol_or_empty(symbol), target))
    return sketch


def _targets(cell: str, sketch: Sketch) -> list[str]:
    """A cell names one state, none, or several, as in `{q0, q1}`."""
    if cell in sketch.states:
        return [cell]
    # pandas writes whole numbers this way in a column that has gaps.
    if cell.endswith(".0") and cell[:-2] in sketch.states:
        return [cell[:-2]]
    if cell in _NO_MOVE:
        return []
    return split_list(cell[1:-1] if cell.startswith("{") and cell.endswith("}") else cell)
