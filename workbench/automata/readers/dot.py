"""Graphviz files: acceptors, and Moore and Mealy machines."""

import html
import re
import warnings
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from workbench.automata.readers.edges import add_edges
from workbench.automata.readers.sketch import Sketch
from workbench.errors import InputError
from workbench.input_files import as_seen

# The parser reads some 20 kB a second, and doubles its time with each level of nesting.
MAX_CHARACTERS, MAX_NESTING = 200_000, 4

Attributes = dict[str, str]
_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_ID = rf"(?:{_QUOTED}|[\w.]++)"
_ATTRIBUTES = rf'\[(?:{_QUOTED}|[^\]\["])*+\]'
_COMMENT = r"//[^\n]*|#[^\n]*|/\*.*?(?:\*/|\Z)"
_NODE_LIST = rf"(?P<nodes>{_ID}(?:\s*,\s*{_ID})++)(?P<rest>\s*(?:{_ATTRIBUTES}|->))?"
_PIECES = re.compile(rf"{_COMMENT}|{_ATTRIBUTES}|(?P<arrow>->\s*)?{_NODE_LIST}|{_ID}|[{{}}]", re.DOTALL)


def read_dot(content: bytes) -> Sketch:
    nodes: dict[str, Attributes] = {}
    edges: list[tuple[str, str, Attributes]] = []
    _walk(_parse(as_seen(content.decode())), {"node": {}, "edge": {}}, nodes, edges)
    entered = {target for _, target, _ in edges}
    labelled = {source for source, _, attributes in edges if attributes.get("label", "").strip()}
    markers = {
        key
        for key, attributes in nodes.items()
        if key not in entered and (key.startswith("__start") or _is_marker(key, attributes, key in labelled))
    }
    sketch = Sketch(starts=[target for source, target, _ in edges if source in markers])
    _add_states(sketch, {key: attributes for key, attributes in nodes.items() if key not in markers})
    if len(set(sketch.states.values())) < len(sketch.states):
        sketch.states = {key: key for key in sketch.states}
    labels = [
        (source, attributes.get("label", "").strip(), target)
        for source, target, attributes in edges
        if source not in markers and "invis" not in attributes.get("style", "")
    ]
    add_edges(sketch, labels)
    return sketch


def _parse(text: str) -> Mapping[str, Any]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"it has {len(text):,} characters; the limit for DOT is {MAX_CHARACTERS:,}")
    braces = [{"{": 1, "}": -1}.get(piece[0], 0) for piece in _PIECES.finditer(text)]
    if max(accumulate(braces), default=0) > MAX_NESTING:
        raise InputError(f"its braces nest more than {MAX_NESTING} deep, which is the limit")
    with warnings.catch_warnings():
        # pydot calls pyparsing by deprecated names.
        warnings.simplefilter("ignore")
        from pydot.dot_parser import ParseException, graphparser

        try:
            # pydot's own entry points print a syntax error and return None.
            graphs = graphparser.parse_string(_PIECES.sub(_without_node_list, text), parse_all=True)
        except ParseException as error:
            raise InputError(f"malformed DOT at line {error.lineno}: {error.line.strip()!r:.60}") from None
        except TypeError:
            raise InputError("malformed DOT: an attribute has a reserved name") from None
    if len(graphs) > 1:
        raise InputError(f"it holds {len(graphs)} graphs; keep one")
    if graphs[0].get_type() != "digraph":
        raise InputError("it is an undirected graph, and an automaton is a digraph")
    return dict(graphs[0].obj_dict)


def _without_node_list(piece: re.Match[str]) -> str:
    """Graphviz allows `a, b [shape=box]` and `a, b -> c`, and pydot does not."""
    if piece["nodes"] is None:
        return piece[0]
    names, rest = re.findall(_ID, piece["nodes"]), piece["rest"] or ""
    if piece["arrow"] or rest.endswith("->"):
        return f"{piece['arrow'] or ''}{{{' '.join(names)}}}{rest}"
    return " ".join(name + rest for name in names)


def _walk(
    graph: Mapping[str, Any],
    inherited: dict[str, Attributes],
    nodes: dict[str, Attributes],
    edges: list[tuple[str, str, Attributes]],
) -> list[str]:
    """Collect a graph's statements in the file's order, and return the nodes that it mentions."""
    defaults, mentioned = {kind: dict(attributes) for kind, attributes in inherited.items()}, []

    def mention(point: Any) -> list[str]:
        if not isinstance(point, str):
            keys = _walk(point, defaults, nodes, edges)
        else:
            keys = [_text(re.split(rf"({_ID}):.*", point)[1] if re.match(rf"{_ID}:", point) else point)]
            # A default applies to the nodes that first appear after it.
            nodes.setdefault(keys[0], dict(defaults["node"]))
        mentioned.extend(keys)
        return keys

    groups = [group for kind in ("nodes", "edges", "subgraphs") for group in graph[kind].values()]
    for statement in sorted((s for group in groups for s in group), key=lambda s: s["sequence"]):
        attributes = {_text(name): _text(value or "") for name, value in statement["attributes"].items()}
        if statement["type"] == "edge":
            sources, targets = map(mention, statement["points"])
            edges += [(a, b, defaults["edge"] | attributes) for a in sources for b in targets]
        elif statement["type"] != "node":
            mention(statement)
        elif statement["name"] in ("node", "edge", "graph"):
            defaults.setdefault(statement["name"], {}).update(attributes)
        else:
            nodes[mention(statement["name"])[0]].update(attributes)
    return mentioned


def _text(value: str) -> str:
    if value.startswith('"'):
        escapes = {'"': '"', "\\": "\\", "n": "\n", "l": "\n", "r": "\n"}
        return _unescaped(re.sub(r"\\(lambda|.)", lambda code: escapes.get(code[1], code[0]), value[1:-1]))
    if value.startswith("<"):
        # In LearnLib's HTML labels, a line break comes before the output.
        value = re.sub(r"(?i)<br\s*/?>", " / ", value[1:-1])
        return _unescaped(re.sub(r"<[^<>]*>", "", value))
    return value


def _unescaped(text: str) -> str:
    """Graphviz draws `&epsilon;` as ε in any label, and needs the semicolon."""
    return as_seen(re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text))


def _is_marker(key: str, attributes: Attributes, has_labelled_edge: bool) -> bool:
    """Whether a node that nothing enters is only the tail of the start arrow."""
    unseen = attributes.get("shape", "").lower() == "point" or "invis" in attributes.get("style", "")
    bare = attributes.get("shape", "").lower() in ("none", "plaintext", "plain")
    blank = not attributes.get("label", key).strip()
    named = key.strip("_").lower() in ("start", "init", "initial")
    return unseen or (bare and blank) or ((bare or blank or named) and not has_labelled_edge)


def _add_states(sketch: Sketch, nodes: dict[str, Attributes]) -> None:
    labels = {
        key: attributes.get("label", key).replace("\\N", key).strip() for key, attributes in nodes.items()
    }
    # A slash with no spaces may be part of a name, unless every state has one.
    slash = "/" if all("/" in label[1:] for label in labels.values()) else r"\s/"
    for key, label in labels.items():
        record = re.fullmatch(r"\{?([^|]*)\|(.*?)\}?", label, re.DOTALL)
        if moore := record or re.fullmatch(rf"(.+?){slash}(.*)", label, re.DOTALL):
            label, sketch.outputs[key] = moore[1], moore[2].strip()
        sketch.states[key] = " ".join(label.split()) or key
        if nodes[key].get("shape", "").lower().startswith("double") or nodes[key].get("peripheries") == "2":
            sketch.accepting.add(key)
