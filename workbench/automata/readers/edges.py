"""The labels on a graph's edges: lists of inputs, Mealy's outputs, and signs of a stack or tape."""

import re

from workbench.automata.readers.sketch import Sketch, split_list, symbol_or_empty
from workbench.errors import InputError

Edge = tuple[str, str, str]
"""Source, label and target."""

_STACK_OR_TAPE = re.compile(
    r"""
    ,.*\S \s* (->|→) \s* \S  # a, Z -> AZ
    | ^\S\w* \s*, [^,/;]+ ; [^,/]+$  # a, Z; AZ
    | (->|→) .* / \s* \[  # a -> Z / [A, Z]
    | (->|→) (.*,)? \s* [LR]$  # a -> b, R
    """,
    re.VERBOSE,
)
_TAPE = re.compile(r"\S+\s*[/;|]\s*\S+\s*[,;/|]\s*[LRSN]")
_REWRITE = re.compile(r"\S\w*\s*,\s*([^,/|\s]+)\s*[/|]\s*([^/|]*)")
_PUSH_OR_POP = re.compile(r"(?i)[/,;:|]\s*(?:push|pop)(?:\s*[(\[]\s*[^)\]\s]|\(\)\)|\s+\S{1,2}$)")


def require_finite(labels: list[str]) -> None:
    """Refuse labels that work a stack or a tape, or carry probabilities."""
    lines = [line.strip()[:200] for label in labels for line in label.splitlines() if line.strip()]
    suspects = [line for line in lines if _STACK_OR_TAPE.search(line)]
    # In a machine that models a stack's interface, `push(1)` is an input, and so comes first.
    if not any(re.match(r"(?i)push|pop", line) for line in lines):
        suspects += filter(_PUSH_OR_POP.search, lines)
    if all(map(_TAPE.fullmatch, lines)):
        suspects += lines
    # `a, Z / AZ` has the form of two inputs and an output, but it replaces Z by a longer or an empty word.
    rewrites = [_REWRITE.fullmatch(line) for line in lines if symbol_or_empty(line)]
    for rewrite in filter(None, rewrites if all(rewrites) else []):
        popped, pushed = symbol_or_empty(rewrite[1]), symbol_or_empty(rewrite[2])
        if not popped or not pushed or (popped in pushed and popped != pushed):
            suspects.append(rewrite[0])
    if suspects:
        raise InputError(
            f"the label {suspects[0]!r:.60} works a stack or tape: this is not a finite automaton"
        )
    weights = [re.search(r"(?:^|:)\s*([01](?:\.\d+)?|\.\d+)$", label[-40:]) for label in labels]
    if all(weights) and any(weight and 0 < float(weight[1]) < 1 for weight in weights):
        raise InputError("its edges carry probabilities, and a probabilistic model has no transition table")


def add_edges(sketch: Sketch, edges: list[Edge]) -> None:
    """Add a move for each input on each edge. Outputs are dropped."""
    for source, label, target in edges:
        if not label:
            raise InputError(f"the edge {source!r} -> {target!r} has no label; write ε for an empty move")
    require_finite([label for _, label, _ in edges])
    lines = [(a, line.strip(), b) for a, label, b in edges for line in label.splitlines() if line.strip()]
    # A slash with no spaces may be part of a symbol, as in `SYN/ACK`, unless every edge has one.
    moves = _moves(lines, "/" if all("/" in label[1:] for _, label, _ in edges) else " /")
    for sign in ("|", ";", ":", "->", "→"):
        if lines and all(sign in line[1:] and "/" not in line for _, line, _ in lines):
            as_mealy = _moves(lines, sign)
            is_mealy = _is_total(as_mealy) and not _is_total(moves)
            moves = as_mealy if is_mealy else moves
            reading = "was read as an output" if is_mealy else "was read as input; write a / before an output"
            sketch.notices.append(f"in labels such as {lines[0][1]!r:.60}, what follows {sign!r} {reading}")
    sketch.moves += [(source, symbol_or_empty(symbol), target) for source, symbol, target in moves]


def _moves(lines: list[Edge], before_output: str) -> list[Edge]:
    def inputs(line: str) -> list[str]:
        if before_output not in line[1:]:
            return split_list(line)
        items = split_list(line)
        pairs = items if all(before_output in item[1:] for item in items) else [line]
        return [s for pair in pairs for s in split_list(pair[0] + pair[1:].partition(before_output)[0])]

    return [(source, symbol, target) for source, line, target in lines for symbol in inputs(line)]


def _is_total(moves: list[Edge]) -> bool:
    """Whether each state has exactly one move on each symbol."""
    states, symbols = ({move[part] for move in moves} for part in (0, 1))
    return len(moves) == len({move[:2] for move in moves}) == len(states) * len(symbols)
