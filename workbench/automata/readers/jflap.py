"""JFLAP's XML files: finite automata, and Moore and Mealy machines."""

import math
import re
from contextlib import suppress

from workbench.automata.automaton import MAX_SYMBOLS, require_size
from workbench.automata.readers.sketch import Sketch, split_list, symbol_or_empty
from workbench.errors import InputError
from workbench.jflap import read_graph


def read_jflap(content: bytes) -> Sketch:
    graph = read_graph(content, ["fa", "moore", "mealy"], "a finite automaton")
    sketch = Sketch(graph.names, starts=graph.marked("initial"), accepting=set(graph.marked("final")))
    for key, state in graph.states.items():
        if (output := state.findtext("output")) is not None:
            sketch.outputs[key] = output
        with suppress(ValueError):
            x, y = float(state.findtext("x", "")), float(state.findtext("y", ""))
            if math.isfinite(x + y):
                sketch.layout[key] = x, -y
    for source, target, transition in graph.transitions:
        sketch.moves += [(source, symbol, target) for symbol in _symbols(transition.findtext("read", ""))]
    _spell_out_words(sketch)
    return sketch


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


def _is_name(word: str) -> bool:
    """`coin` and `0-9` are names. `yy`, `0110` and `cab` are strings over an alphabet of a few symbols."""
    codes = {ord(letter) for letter in word if not letter.isdigit()}
    return not word.isalnum() or (len(codes) > 2 and max(codes) - min(codes) > 3)


def _spell_out_words(sketch: Sketch) -> None:
    """JFLAP reads the label `ab` as a, then b. People also write `coin`, and mean one symbol."""
    labels = {symbol for _, symbol, _ in sketch.moves if symbol is not None}
    words = sorted(label for label in labels if len(label) > 1)
    if not words:
        return
    if any(_is_name(word) for word in words if not labels.issuperset(word)):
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
