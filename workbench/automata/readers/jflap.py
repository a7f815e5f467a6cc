"""JFLAP's XML files: finite automata, and Moore and Mealy machines."""

import math
import re
from xml.etree import ElementTree

from workbench.automata.automaton import MAX_SYMBOLS, require_size
from workbench.automata.readers.sketch import Sketch, split_list, symbol_or_empty
from workbench.errors import InputError

_OTHER_TYPES = {
    "pda": "a pushdown automaton",
    "turing": "a Turing machine (try the `turing` command)",
    "turingbb": "a Turing machine",
    "grammar": "a grammar",
    "re": "a regular expression (pass it with --regex)",
}


def read_jflap(content: bytes) -> Sketch:
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"malformed XML: {error}") from None
    kind = (root.findtext("type") or "").strip().lower()
    if not kind:
        raise InputError("it has no <type> element, so it is not a JFLAP file")
    if kind not in ("fa", "moore", "mealy"):
        raise InputError(
            f"it holds {_OTHER_TYPES.get(kind, f'a JFLAP {kind!r:.40}')}, not a finite automaton"
        )
    sketch = Sketch()
    for state in root.iter("state"):
        _add_state(sketch, state)
    for transition in root.iter("transition"):
        source, target = ((transition.findtext(end) or "").strip() for end in ("from", "to"))
        for end, key in (("from", source), ("to", target)):
            if key not in sketch.states:
                raise InputError(f"a transition's <{end}> is {key!r}, and no state has that id")
        sketch.moves += [(source, symbol, target) for symbol in _symbols(transition.findtext("read") or "")]
    _spell_out_words(sketch)
    return sketch


def _add_state(sketch: Sketch, state: ElementTree.Element) -> None:
    key = state.get("id", "").strip()
    if not key or key in sketch.states:
        raise InputError(f"two states have the id {key!r}" if key else "a state has no id")
    sketch.states[key] = state.get("name") or f"q{key}"
    # These are empty elements, which are false.
    if state.find("initial") is not None:
        sketch.starts.append(key)
    if state.find("final") is not None:
        sketch.accepting.add(key)
    if (output := state.findtext("output")) is not None:
        sketch.outputs[key] = output
    try:
        x, y = float(state.findtext("x", "")), float(state.findtext("y", ""))
    except ValueError:
        return
    if math.isfinite(x + y):
        sketch.layout[key] = x, -y


def _symbols(label: str) -> list[str | None]:
    if not label.strip():
        return [" " if label == " " else None]
    symbols: list[str | None] = []
    for item in split_list(label):
        if span := re.fullmatch(r"\[(.)-(.)\]", item):
            codes = range(ord(span[1]), ord(span[2]) + 1)
            if not 0 < len(codes) <= MAX_SYMBOLS:
                raise InputError(f"the range {item} must hold 1 to {MAX_SYMBOLS:,} symbols")
            symbols += map(chr, codes)
        else:
            symbols.append(symbol_or_empty(item))
    return symbols


def _spell_out_words(sketch: Sketch) -> None:
    """JFLAP reads the label `ab` as a, then b. People also write `coin`, and mean one symbol."""
    labels = {symbol for _, symbol, _ in sketch.moves if symbol is not None}
    words = sorted(label for label in labels if len(label) > 1)
    if not words:
        return
    if not all(labels.issuperset(word) for word in words):
        sketch.notices.append(
            f"labels such as {words[0]!r} were read as single symbols, not letter by letter"
        )
        return
    sketch.notices.append(f"labels such as {words[0]!r} were read letter by letter, through added states")
    moves, sketch.moves = sketch.moves, []
    for number, (source, word, target) in enumerate(moves):
        letters = list(word) if word else [word]
        between = [f"{sketch.states[source]}~{number}.{place}" for place in range(1, len(letters))]
        sketch.states |= {key: key for key in between}
        require_size(len(sketch.states), 1)
        sketch.moves += zip([source, *between], letters, [*between, target], strict=True)
