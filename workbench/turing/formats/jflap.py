"""JFLAP's XML, for deterministic machines with one tape."""

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from workbench.errors import InputError
from workbench.turing.machine import MOVES, TuringMachine

BLANK = "□"


def parse(content: bytes, name: str) -> TuringMachine:
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"not valid XML: {error}") from None
    kind = root.findtext("type", "").strip()
    if kind.lower() != "turing":
        raise InputError(f"its JFLAP type is {kind or 'missing'!r:.40}, not 'turing'")
    if (tapes := root.findtext("tapes", "1").strip()) != "1":
        raise InputError(f"the machine has {tapes!r:.20} tapes, and only one is supported")
    body = next(root.iterfind("automaton"), root)
    states = [*body.iterfind("state"), *body.iterfind("block")]
    if body.find("*//transition") is not None or body.find("*//block") is not None:
        raise InputError("the machine is made of building blocks, which are not supported")
    names = _names(states)
    starts, finals = (
        [names[state.get("id", "").strip()] for state in states if state.find(tag) is not None]
        for tag in ("initial", "final")
    )
    if len(starts) != 1:
        raise InputError(f"the machine needs one initial state, and has {len(starts)}")

    transitions = [_transition(element, names) for element in body.iterfind("transition")]
    rules: dict[tuple[str, str], tuple[str, str, str]] = {}
    for state, read, write, move, target in transitions:
        # JFLAP stops on entering a final state, whatever leaves it.
        if state in finals:
            continue
        if rules.setdefault((state, read), (write, move, target)) != (write, move, target):
            raise InputError(f"the machine is nondeterministic: state {state!r} has two rules for {read!r}")
    return TuringMachine(rules, starts[0], BLANK, name, accepting=frozenset(finals))


def _names(states: list[Element]) -> dict[str, str]:
    """Each id's name. States that share a name are still different states."""
    names = {state.get("id", "").strip(): state.get("name", "") for state in states}
    if len(names) != len(states) or "" in names:
        raise InputError("every state needs an id of its own")
    names = {key: name or f"q{key}" for key, name in names.items()}
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} (id {key})" for key, name in names.items()}


def _transition(element: Element, names: dict[str, str]) -> tuple[str, str, str, str, str]:
    ends = [element.findtext(tag, "").strip() for tag in ("from", "to")]
    for end in ends:
        if end not in names:
            raise InputError(f"a transition names the state id {end!r:.40}, which does not exist")
    state, target = (names[end] for end in ends)
    move = element.findtext("move", "").strip().upper()
    if move not in MOVES:
        raise InputError(f"a transition from {state!r} has the move {move!r:.40}; expected L, R or S")
    read, write = (_symbol(element, tag, state) for tag in ("read", "write"))
    return state, read, write, move, target


def _symbol(element: Element, tag: str, state: str) -> str:
    text = element.findtext(tag)
    if text is None:
        raise InputError(f"a transition from {state!r} has no <{tag}>")
    symbol = text if text == " " else text.strip() or BLANK
    if len(symbol) > 1 or symbol == "~":
        raise InputError(
            f"a transition from {state!r} has <{tag}> {symbol!r:.40}: write one symbol a transition, "
            "as JFLAP's shorthands (~, !, variables) are not supported"
        )
    return symbol
