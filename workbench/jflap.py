"""What JFLAP's XML files share: a type, states and transitions. Each study reads the labels its own way."""

from collections.abc import Collection
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from workbench.errors import InputError
from workbench.input_files import as_seen

_TYPES = {
    **dict.fromkeys(("fa", "moore", "mealy"), "a finite automaton (try the `automaton` command)"),
    "turing": "a Turing machine (try the `turing` command)",
    "turingbb": "a Turing machine made of building blocks",
    "pda": "a pushdown automaton",
    "grammar": "a grammar",
    "re": "a regular expression (pass it to `automaton --regex`)",
}


@dataclass(frozen=True)
class JflapGraph:
    """States go by their ids, since two may share a name. A transition is (from, to, its element)."""

    root: Element
    states: dict[str, Element]
    transitions: list[tuple[str, str, Element]]

    @property
    def names(self) -> dict[str, str]:
        return {key: state.get("name") or f"q{key}" for key, state in self.states.items()}

    def marked(self, tag: str) -> list[str]:
        """The states that are "initial" or "final". Those elements are empty, and so false."""
        return [key for key, state in self.states.items() if state.find(tag) is not None]


def read_graph(content: bytes, types: Collection[str], what: str) -> JflapGraph:
    """A file of one of these JFLAP types. `what` names them in the error for any other."""
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"malformed XML: {error}") from None
    for element in root.iter():
        element.text = element.text and as_seen(element.text)
        element.attrib = {name: as_seen(value) for name, value in element.attrib.items()}
    kind = root.findtext("type", "").strip().lower()
    if not kind and root.tag == "structure" and "type" in root.attrib:
        raise InputError("it is in JFLAP 8's format, which is not supported: draw and save it in JFLAP 7")
    if not kind:
        raise InputError("it has no <type> element, so it is not a JFLAP file")
    if kind not in types:
        raise InputError(f"it holds {_TYPES.get(kind, f'a JFLAP {kind!r:.40}')}, not {what}")
    # Some files have no <automaton> element, and some hold a Turing machine's states as blocks.
    body = next(root.iterfind("automaton"), root)
    if body.find("*//transition") is not None or body.find("*//block") is not None:
        raise InputError("the machine is made of building blocks, which are not supported")
    states = {}
    for state in (*body.iterfind("state"), *body.iterfind("block")):
        key = state.get("id", "").strip()
        if not key or key in states:
            raise InputError(f"two states have the id {key!r:.40}" if key else "a state has no id")
        states[key] = state
    transitions = []
    for transition in body.iterfind("transition"):
        ends = {end: transition.findtext(end, "").strip() for end in ("from", "to")}
        for end, key in ends.items():
            if key not in states:
                raise InputError(f"a transition's <{end}> is {key!r:.40}, and no state has that id")
        transitions.append((ends["from"], ends["to"], transition))
    return JflapGraph(root, states, transitions)
