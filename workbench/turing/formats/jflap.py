"""JFLAP's XML, for deterministic machines with one tape."""

from collections import Counter
from xml.etree.ElementTree import Element

from workbench.errors import InputError
from workbench.jflap import read_graph
from workbench.turing.machine import MOVES, TuringMachine

BLANK = "□"


def parse(content: bytes, name: str) -> TuringMachine:
    graph = read_graph(content, ["turing"], "a plain Turing machine")
    if (tapes := graph.root.findtext("tapes", "1").strip()) != "1":
        raise InputError(f"the machine has {tapes!r:.20} tapes, and only one is supported")
    # States that share a name are still different states.
    uses = Counter(graph.names.values())
    names = {key: own if uses[own] == 1 else f"{own} (id {key})" for key, own in graph.names.items()}
    starts, finals = graph.marked("initial"), frozenset(names[key] for key in graph.marked("final"))
    if len(starts) != 1:
        raise InputError(f"the machine needs one initial state, and has {len(starts)}")

    rules: dict[tuple[str, str], tuple[str, str, str]] = {}
    for source, target, element in graph.transitions:
        state, move = names[source], element.findtext("move", "").strip().upper()
        if move not in MOVES:
            raise InputError(f"a transition from {state!r} has the move {move!r:.40}; expected L, R or S")
        read, action = (
            _symbol(element, "read", state),
            (_symbol(element, "write", state), move, names[target]),
        )
        # JFLAP stops on entering a final state, whatever leaves it.
        if state not in finals and rules.setdefault((state, read), action) != action:
            raise InputError(f"the machine is nondeterministic: state {state!r} has two rules for {read!r}")
    return TuringMachine(rules, names[starts[0]], BLANK, name, accepting=finals)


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
