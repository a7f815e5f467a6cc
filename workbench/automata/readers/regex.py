"""Regular expressions, in Python's syntax, as minimal automata."""

import re
import string
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce

from automata.fa.dfa import DFA

from workbench.automata.automaton import MAX_SYMBOLS, Automaton, from_table
from workbench.automata.readers.sketch import Sketch, natural_order, symbol_or_empty
from workbench.errors import InputError
from workbench.input_files import as_seen

MAX_PATTERN, MAX_NESTING, MAX_MOVES = 1_000, 50, 50_000
_REPEAT = r"[*+?]|\{(?:\d+|\d*,\d*)\}"
_CODE = r"\\(?:x\w\w|u\w{4}|U\w{8}|N\{.*?\}|.)"
_TOKEN = re.compile(
    rf"(?:{_REPEAT})[?+]?|\(\?:|\(\?P<\w+>|\(\?|\[\^?\]?(?:\\.|[^\]])*\]|{_CODE}|.", re.DOTALL
)
_SYNTAX = re.compile(rf"(?:{_REPEAT})[?+]?|[()|]|\(\?.*")
_OPEN_ENDED = re.compile(r"\.|\[\^.*|\\[DSW]|\[.*\\[DSW].*", re.DOTALL)

Piece = Callable[[int], int]
"""Adds moves that leave a state and never come back to it, and returns the state in which they end."""


def from_regex(pattern: str, symbols: str = "") -> Automaton:
    """The minimal automaton that accepts the strings that a pattern matches in full.

    The alphabet is the pattern's own characters and `symbols`; `.` and `[^...]` range over it.

    >>> from_regex("(0|10*1)*").table
    ((0, 1), (1, 0))
    """
    tokens = _tokens(as_seen(pattern))
    atoms = {token for token in tokens if not _SYNTAX.fullmatch(token)}
    alphabet = natural_order(set(as_seen(symbols)).union(*map(_letters, atoms)))
    if not 0 < len(alphabet) <= MAX_SYMBOLS:
        raise InputError(f"a pattern must name 1 to {MAX_SYMBOLS:,} symbols; --symbols adds some")
    thompson = _Thompson({atom: [x for x in alphabet if _compile(atom).fullmatch(x)] for atom in atoms})
    final = str(thompson.parse(tokens)(0))
    subsets, table = Sketch(moves=thompson.moves).determinised(["0"], alphabet)
    return _minimal(table, {q for q, subset in enumerate(subsets) if final in subset}, alphabet, pattern)


def _compile(pattern: str) -> re.Pattern[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return re.compile(pattern, re.ASCII | re.DOTALL)


def _tokens(pattern: str) -> list[str]:
    if len(pattern) > MAX_PATTERN:
        raise InputError(f"the pattern has {len(pattern):,} characters; the limit is {MAX_PATTERN:,}")
    try:
        _compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise InputError(f"malformed regular expression: {error}") from None
    tokens = _TOKEN.findall(pattern)
    tokens = tokens[tokens[:1] == ["^"] : len(tokens) - (tokens[-1:] == ["$"])]
    for token in tokens:
        if re.fullmatch(rf"[$^]|\(\?|\\[\dAZbB]|(?:{_REPEAT})\+", token):
            raise InputError(
                f"{token!r} is not supported: a pattern has no inner anchors, look-arounds, flags, "
                "back-references or possessive repeats"
            )
    return tokens


def _letters(atom: str) -> set[str]:
    """The characters that an atom names. One that matches all but a few names those few."""
    named = "[" + atom[2:].replace("^", r"\^", atom[2:3] == "^") if atom.startswith("[^") else atom
    if _OPEN_ENDED.fullmatch(named):
        return set()
    narrow = named.isascii() and not re.search(r"\\[xuUN]", named)
    return set(_compile(named).findall(string.printable if narrow else "".join(map(chr, range(0x20000)))))


class _Thompson:
    """Thompson's construction. automata-lib's has another syntax, and copies the automaton at each repeat."""

    def __init__(self, letters: dict[str, list[str]]) -> None:
        self.letters, self.n_states = letters, 1
        self.moves: list[tuple[str, str | None, str]] = []

    def parse(self, tokens: list[str]) -> Piece:
        groups: list[list[list[Piece]]] = [[[]]]
        for token in tokens:
            if token in self.letters:
                groups[-1][-1].append(partial(self._read, self.letters[token]))
            elif token.startswith("("):
                groups.append([[]])
            elif token == ")":
                branches = groups.pop()
                groups[-1][-1].append(partial(self._either, branches))
            elif token == "|":
                groups[-1].append([])
            else:
                groups[-1][-1].append(partial(self._repeat, groups[-1][-1].pop(), token))
            if len(groups) > MAX_NESTING + 1:
                raise InputError(f"the pattern's groups nest more than {MAX_NESTING} deep, the limit")
        return partial(self._either, groups[0])

    def _join(self, sources: list[int], symbols: Sequence[str | None] = (None,)) -> int:
        """A new state that each source reaches on each symbol."""
        self.moves += [(str(q), symbol, str(self.n_states)) for q in sources for symbol in symbols]
        self.n_states += 1
        if len(self.moves) + self.n_states > MAX_MOVES:
            raise InputError(
                f"with its repeats written out, the pattern passes the limit of {MAX_MOVES:,} parts"
            )
        return self.n_states - 1

    def _read(self, letters: list[str], state: int) -> int:
        return self._join([state], letters)

    def _either(self, branches: list[list[Piece]], state: int) -> int:
        return self._join([reduce(lambda q, piece: piece(q), branch, state) for branch in branches])

    def _repeat(self, piece: Piece, count: str, state: int) -> int:
        # A lazy repeat matches the same strings as a greedy one.
        low, comma, high = {"*": ",", "+": "1,", "?": ",1"}.get(count[0], count.strip("{}?")).partition(",")
        for _ in range(int(low or 0)):
            state = piece(state)
        if comma and not high:
            loop = self._join([state])
            end = piece(loop)
            self.moves.append((str(end), None, str(loop)))
            return self._join([loop])
        ends = [state]
        for _ in range(int(low or 0), int(high or 0)):
            ends.append(piece(ends[-1]))
        return self._join(ends)


def _minimal(table: list[list[int | None]], final: set[int], alphabet: list[str], pattern: str) -> Automaton:
    moves = {
        q: {s: to for s, to in zip(alphabet, row, strict=True) if to is not None}
        for q, row in enumerate(table)
    }
    dfa = DFA(
        states=set(moves),
        input_symbols=set(alphabet),
        transitions=moves,
        initial_state=0,
        final_states=final,
        allow_partial=True,
    ).minify()
    # States are numbered breadth first, so that one language always gives one table.
    order = [dfa.initial_state]
    number = {dfa.initial_state: 0}
    for state in order:
        for symbol in alphabet:
            if (to := dfa.transitions[state].get(symbol)) is not None and to not in number:
                number[to] = len(order)
                order.append(to)
    rows = [[number.get(dfa.transitions[state].get(symbol)) for symbol in alphabet] for state in order]
    accepting = sorted(number[state] for state in dfa.final_states)
    notices = [
        f"{symbol!r} was read as a letter; write () for the empty string"
        for symbol in alphabet
        if symbol in pattern and symbol_or_empty(symbol) is None
    ]
    return from_table(rows, symbols=alphabet, accepting=accepting, name=pattern, notices=notices)
