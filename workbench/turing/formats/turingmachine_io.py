"""The YAML of turingmachine.io.

It is read as a tree of nodes, not as Python values: lists serve as keys there, and `0011` is not a number.
"""

import re
import unicodedata

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from workbench.errors import InputError, unknown
from workbench.input_files import ODD_SPACE, as_seen
from workbench.turing.machine import MAX_STATES, MAX_SYMBOLS, TuringMachine

MAX_DEPTH = 16
_DIRECTIONS = {"l": "L", "r": "R", "s": "S", "n": "S"}
_SETTINGS = ("input", "blank", "start state", "table", "synonyms", "name", "positions")


def parse(text: str, name: str) -> TuringMachine:
    top = _settings(_compose(text))
    if "name" in top and not _is_null(top["name"]):
        name = _text(top["name"], "the name")
    if "source code" in top:
        try:
            return _machine(_settings(_compose(_text(top["source code"], "the source code"))), name)
        except InputError as error:
            raise InputError(f"in the source code, {error}") from None
    return _machine(top, name)


def _machine(top: dict[str, Node], name: str) -> TuringMachine:
    for key in top:
        # A misspelt `input` would otherwise run the machine on an empty tape.
        if key not in _SETTINGS:
            raise unknown("setting", key[:40], _SETTINGS)
    for key in ("blank", "start state", "table"):
        if key not in top or _is_null(top[key]):
            raise InputError(f"the machine has no {key!r}")
    table, synonyms = _named(top["table"], "the table"), _named(top.get("synonyms"), "the synonyms")
    if len(table) > MAX_STATES:
        raise InputError(f"the machine has {len(table):,} states; the limit is {MAX_STATES}")
    start = _text(top["start state"], "the start state")
    if start not in table:
        raise unknown("start state", start, table)

    rules = {}
    for state, row in table.items():
        entries = _pairs(row, f"state {state!r}")
        if len(entries) > MAX_SYMBOLS:
            raise _at(row, f"state {state!r} reads {len(entries):,} symbols; the limit is {MAX_SYMBOLS}")
        for key, action in entries:
            write, move, target = _action(action, synonyms)
            if target is not None and target not in table:
                raise _at(action, str(unknown("state", target, table)))
            for symbol in _symbols(key):
                if (state, symbol) in rules:
                    raise _at(key, f"state {state!r} has two rules for {symbol!r}")
                rules[state, symbol] = (symbol if write is None else write, move, target or state)
    tape = "" if "input" not in top or _is_null(top["input"]) else _text(top["input"], "the input")
    return TuringMachine(rules, start, _text(top["blank"], "the blank"), name, tape)


def _action(node: Node, synonyms: dict[str, Node]) -> tuple[str | None, str, str | None]:
    """What to write, the move and the next state. None leaves the symbol or the state as it is."""
    if isinstance(node, ScalarNode):
        node = synonyms.get(node.value, node)
    if isinstance(node, ScalarNode):
        if node.value.lower() not in _DIRECTIONS:
            raise _at(node, str(unknown("action", node.value[:40], ["L", "R", "S", *synonyms])))
        return None, _DIRECTIONS[node.value.lower()], None
    parts = _settings(node, "an action")
    write = parts.pop("write", None)
    if len(parts) != 1 or not parts.keys() <= _DIRECTIONS.keys():
        raise _at(node, f"an action takes one of L, R and S, and perhaps write; found {list(parts)!s:.60}")
    ((direction, target),) = parts.items()
    return (
        None if write is None else _text(write, "the symbol to write"),
        _DIRECTIONS[direction],
        None if _is_null(target) else _text(target, "the next state"),
    )


def _symbols(key: Node) -> list[str]:
    if isinstance(key, SequenceNode):
        symbols = [_text(item, "a symbol") for item in key.value]
    else:
        text = _text(key, "a symbol")
        symbols = text.split(",") if len(text) > 1 else [text]
    if len(symbols) > MAX_SYMBOLS:
        raise _at(key, f"a rule lists {len(symbols):,} symbols; the limit is {MAX_SYMBOLS}")
    return symbols


def _require_plain_signs(text: str) -> None:
    """YAML takes a web page's spaces and quotes for letters, and then fails on another line or not at all."""
    for number, line in enumerate(text.splitlines(), 1):
        code = re.sub(r"(^|[ \t])#.*|^name: .*", "", line)
        if sign := ODD_SPACE.search(code) or re.search("[‘“](?=[^‘“]*[’”])", code):
            name, plain = unicodedata.name(sign[0]).lower(), "space" if sign[0].isspace() else "quote"
            raise InputError(f"line {number} has U+{ord(sign[0]):04X} ({name}): type a plain {plain} instead")


def _compose(text: str) -> Node | None:
    _require_plain_signs(text)
    text = as_seen(text)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise InputError(f"the YAML is nested more than {MAX_DEPTH} deep")
        node: Node | None = yaml.compose(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise InputError(f"line {line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return node


def _settings(node: Node | None, what: str = "the document") -> dict[str, Node]:
    """A mapping whose keys are the format's own words, in any letter case."""
    named = _named(node, what)
    settings = {key.lower().replace("_", " ").replace("-", " "): value for key, value in named.items()}
    if len(settings) != len(named):
        raise InputError(f"{what} has one key in two spellings")
    return settings


def _named(node: Node | None, what: str) -> dict[str, Node]:
    named = {}
    for key, value in _pairs(node, what):
        if (name := _text(key, f"a key of {what}")) in named:
            raise _at(key, f"{what} has {name!r:.40} twice")
        named[name] = value
    return named


def _pairs(node: Node | None, what: str) -> list[tuple[Node, Node]]:
    if node is None or _is_null(node):
        return []
    if not isinstance(node, MappingNode):
        raise _at(node, f"{what} must be a mapping")
    return list(node.value)


def _text(node: Node, what: str) -> str:
    if not isinstance(node, ScalarNode):
        raise _at(node, f"{what} must be plain text")
    return str(node.value)


def _is_null(node: Node) -> bool:
    return isinstance(node, ScalarNode) and node.style is None and node.value in ("", "~", "null")


def _at(node: Node, message: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {message}")
