"""An automaton as a file gives it, which may be partial or nondeterministic, and its completion."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from workbench.automata.automaton import MAX_STATES, MAX_TRANSITIONS, Automaton, from_table, require_size
from workbench.errors import InputError, unknown

# Epsilon, lambda and their look-alikes, also as LaTeX, OpenFst and FAdo write them.
_EMPTY_WORD = re.compile(r"[εɛєԑ∊∈λ]|[$<@]?\\?(?:eps|(?:var)?epsilon|lambda)[$>]?")
# Bounds the time of the subset construction when the subsets are few but large.
_MAX_VISITS = 30_000_000


@dataclass
class Sketch:
    """States go by the file's own identifiers. A move on the symbol None reads nothing."""

    states: dict[str, str] = field(default_factory=dict)
    """The name of each identifier."""
    moves: list[tuple[str, str | None, str]] = field(default_factory=list)
    symbols: list[str] | None = None
    """The alphabet, if the file lists it. Otherwise it is the moves' symbols, sorted."""
    starts: list[str] = field(default_factory=list)
    accepting: set[str] = field(default_factory=set)
    outputs: dict[str, str] = field(default_factory=dict)
    layout: dict[str, tuple[float, float]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def complete(self, name: str, start: int | str | None = None) -> Automaton:
        """The total, deterministic automaton."""
        symbols = self.symbols or natural_order({s for _, s, _ in self.moves if s is not None})
        require_size(len(self.states), len(symbols))
        names = self._distinct_names()
        notices, starts = list(self.notices), self._starts(names, start)
        if not starts:
            starts = [next(iter(self.states))]
            notices.append(f"no start state is marked, so it starts in {names[starts[0]]!r}")
        if joined := [symbol for symbol in symbols if re.fullmatch(r"\w+(?:\s*[,|;/]\s*\w+)+", symbol)]:
            notices.append(f"labels such as {joined[0]!r:.60} were read as single symbols")
        targets = self.targets()
        empty_moves = any(symbol is None for _, symbol in targets)
        if len(starts) == 1 and not empty_moves and all(len(found) == 1 for found in targets.values()):
            order = natural_order(names) if all(key.isdecimal() for key in names) else list(names)
            subsets, first = [frozenset([key]) for key in order], order.index(starts[0])
            number = {key: q for q, key in enumerate(order)}
            table = [
                [next((number[to] for to in targets.get((q, s), ())), None) for s in symbols] for q in order
            ]
            labels = [names[key] for key in order]
            outputs = [self.outputs.get(key, "") for key in order] if self.outputs else None
            layout = [self.layout[key] for key in order] if self.layout.keys() >= set(order) else None
        else:
            (subsets, table), first = self.determinised(starts, symbols), 0
            labels = [_braced(names[key] for key in subset) for subset in subsets]
            outputs = layout = None
            notices.append(f"it is nondeterministic, and was determinised to {len(subsets):,} state(s)")
        accepting = (
            [q for q, subset in enumerate(subsets) if subset & self.accepting] if self.accepting else None
        )
        details = {"accepting": accepting, "outputs": outputs, "layout": layout, "notices": notices}
        return from_table(table, first, states=labels, symbols=symbols, name=name, **details)

    def targets(self) -> dict[tuple[str, str | None], set[str]]:
        found = defaultdict(set)
        for source, symbol, target in self.moves:
            if not (symbol is None and source == target):
                found[source, symbol].add(target)
        return dict(found)

    def determinised(
        self, starts: list[str], symbols: list[str]
    ) -> tuple[list[frozenset[str]], list[list[int | None]]]:
        """The subset construction. Ours, because a library's cannot be stopped at a limit."""
        targets, visits = self.targets(), 0

        def closed(states: Iterable[str]) -> frozenset[str]:
            nonlocal visits
            seen = set(states)
            queue = list(seen)
            for state in queue:
                onward = targets.get((state, None), set())
                visits += 5 + len(onward)
                queue += (new := onward - seen)
                seen |= new
            return frozenset(seen)

        limit = min(MAX_STATES, MAX_TRANSITIONS // max(1, len(symbols)))
        subsets = [closed(starts)]
        number: dict[frozenset[str], int | None] = {frozenset(): None, subsets[0]: 0}
        table: list[list[int | None]] = []
        for subset in subsets:
            table.append([])
            for symbol in symbols:
                reached = [to for state in subset for to in targets.get((state, symbol), ())]
                visits += 2 * len(subset) + len(reached)
                if (after := closed(reached)) not in number:
                    number[after] = len(subsets)
                    subsets.append(after)
                table[-1].append(number[after])
                if len(subsets) > limit or visits > _MAX_VISITS:
                    reach = min(limit, len(subsets) - 1)
                    raise InputError(
                        f"determinising it gives more than {reach:,} states, the limit at its size"
                    )
        return subsets, table

    def _distinct_names(self) -> dict[str, str]:
        distinct = len(set(self.states.values())) == len(self.states)
        return self.states if distinct else {key: f"{name}#{key}" for key, name in self.states.items()}

    def _starts(self, names: dict[str, str], start: int | str | None) -> list[str]:
        if start is None:
            return list(dict.fromkeys(self.starts))
        keys = {key: key for key in names} | {name: key for key, name in names.items()}
        if str(start) in keys and (isinstance(start, str) or all(key.isdecimal() for key in names)):
            return [keys[str(start)]]
        if isinstance(start, int) and 0 <= start < len(names):
            return [list(names)[start]]
        raise unknown("state", start, names.values())


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted, with q2 before q10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def split_list(label: str) -> list[str]:
    """The items of `a, b`, `a | b` or `a; b`.

    A sign inside brackets, as in `ACK(V,0)`, or on its own, is part of a symbol. So is a bar or semicolon
    that joins words, as in `SYN|ACK`.
    """
    if letters := re.fullmatch(r"\s*\S\s*([,|;])\s*\S\s*(?:\1\s*\S\s*)*", label):
        return re.findall(rf"(?:^|[{letters[1]}])\s*(\S)\s*", label)
    items, depth = [""], 0
    for place, letter in enumerate(label):
        if depth == 0 and (letter == "," or label.startswith(("| ", "; "), place)):
            items.append("")
        else:
            depth += (letter in "([{") - (letter in ")]}")
            items[-1] += letter
    items = [item.strip() for item in items]
    return items if all(items) else [label.strip()]


def symbol_or_empty(label: str) -> str | None:
    return None if _EMPTY_WORD.fullmatch(unicodedata.normalize("NFKC", label).lower()) else label


def _braced(names: Iterable[str]) -> str:
    return "{" + ",".join(natural_order(names)) + "}"
