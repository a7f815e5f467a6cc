"""Regular expressions, in Python's syntax, as minimal automata."""

import re
import string
import warnings

from automata.base.exceptions import AutomatonException, RegexException
from automata.fa.dfa import DFA
from automata.fa.nfa import NFA

from workbench.automata.automaton import MAX_SYMBOLS, Automaton, from_table
from workbench.automata.readers.sketch import Sketch, natural_order
from workbench.errors import InputError

MAX_PATTERN, MAX_EXPANDED = 1_000, 5_000
_REPEAT = r"[*+?]|\{(?:\d+|\d*,\d*)\}"
_CODE = r"\\(?:x\w\w|u\w{4}|U\w{8}|N\{.*?\}|.)"
_TOKEN = re.compile(
    rf"(?:{_REPEAT})[?+]?|\(\?:|\(\?P<\w+>|\(\?|\[\^?\]?(?:\\.|[^\]])*\]|{_CODE}|.", re.DOTALL
)
_SYNTAX = re.compile(rf"(?:{_REPEAT})[?+]?|[()|]|\(\?.*")
_OPEN_ENDED = re.compile(r"\.|\[\^.*|\\[DSW]|\[.*\\[DSW].*", re.DOTALL)
# Each symbol reaches the library as a private character, so that it cannot be taken for an operator.
_PRIVATE = 0xE000


def from_regex(pattern: str, symbols: str = "") -> Automaton:
    """The minimal automaton that accepts the strings that a pattern matches in full.

    The alphabet is the pattern's own characters and `symbols`; `.` and `[^...]` range over it.

    >>> from_regex("(0|10*1)*").table
    ((0, 1), (1, 0))
    """
    tokens = _tokens(pattern)
    atoms = {token for token in tokens if not _SYNTAX.fullmatch(token)}
    alphabet = natural_order(set(symbols).union(*map(_letters, atoms)))
    if not 0 < len(alphabet) <= MAX_SYMBOLS:
        raise InputError(f"a pattern must name 1 to {MAX_SYMBOLS:,} symbols; --symbols adds some")
    private = {letter: chr(_PRIVATE + number) for number, letter in enumerate(alphabet)}
    classes = {atom: "".join(private[x] for x in alphabet if _compile(atom).fullmatch(x)) for atom in atoms}
    try:
        nfa = NFA.from_regex(_for_the_library(tokens, classes), input_symbols=set(private.values()))
    except (AutomatonException, RegexException) as error:
        raise InputError(f"the pattern is not supported: {error}") from None
    moves = [(str(q), s or None, str(to)) for q, row in nfa.transitions.items() for s in row for to in row[s]]
    subsets, table = Sketch(moves=moves).determinised([str(nfa.initial_state)], list(private.values()))
    final = set(map(str, nfa.final_states))
    return _minimal(table, {q for q, subset in enumerate(subsets) if subset & final}, alphabet, pattern)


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


def _for_the_library(tokens: list[str], classes: dict[str, str]) -> str:
    """The pattern in automata-lib's syntax, with repeats written out and empty branches as `()`."""
    groups: list[list[str]] = [[]]
    for token in tokens:
        if token in classes:
            # A character past the alphabet is never read, and so matches nothing.
            groups[-1].append(f"[{classes[token] or chr(_PRIVATE + MAX_SYMBOLS)}]")
        elif token.startswith("("):
            groups.append([])
        elif token == ")":
            inner = groups.pop()
            groups[-1].append(_group(inner))
        elif token == "|":
            groups[-1].append(token)
        else:
            groups[-1][-1] = _repeated(groups[-1][-1], token)
        if sum(len(part) for group in groups for part in group) > 10 * MAX_EXPANDED:
            raise _too_long()
    return _group(groups[0])


def _group(parts: list[str]) -> str:
    branches = "".join("\n" if part == "|" else part for part in parts).split("\n")
    return "(" + "|".join(branch or "()" for branch in branches) + ")"


def _repeated(atom: str, repeat: str) -> str:
    if repeat[0] != "{":
        return f"({atom}{repeat[0]})"
    low, comma, high = repeat.strip("{}?").partition(",")
    needed, optional = int(low or 0), int(high) - int(low or 0) if high else 0
    if (needed + optional) * max(1, atom.count("[")) > MAX_EXPANDED:
        raise _too_long()
    tail = f"{atom}*" if comma and not high else f"({atom}" * optional + ")?" * optional
    return f"({atom * needed}{tail})"


def _too_long() -> InputError:
    return InputError(
        f"with its repeats written out, the pattern is past the limit of {MAX_EXPANDED:,} symbols"
    )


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
    return from_table(rows, symbols=alphabet, accepting=accepting, name=pattern)
