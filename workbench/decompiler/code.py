"""A program as the passes see it: lines that each define one variable, in the order of computation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

ONE, TOKENS, INDICES, PROMPTS, DISTANCE, LOGITS = "one", "tokens", "indices", "prompts", "distance", "logits"
Kind = Literal["sum", "map", "scale", "divide", "select", "aggregate", "threshold", "lookup"]


@dataclass(frozen=True)
class Template:
    """The name of a table, and its spelling. A hard rule in a select keeps only the keys where it holds."""

    word: str
    text: str
    numbers: int = 0
    hard: bool = False
    strength: float = 1.0


@dataclass(frozen=True, eq=False)
class Term:
    """One variable times a table, or in a select `key · table · query`."""

    reads: tuple[str, ...]
    table: Tensor
    rule: Template | None = None


@dataclass(frozen=True, eq=False)
class Line:
    """With x the sum of its terms, a line's value is, by its kind:

    sum         x
    map         activation(x) @ after
    scale       sqrt(mean(x²) + after), a norm's divisor
    select      softmax(x) over the keys in sight
    threshold   1 for the class whose interval, a column of `after`, holds x
    lookup      row c of `after`, where the second term holds c for each position and count of the first
    divide      operands[0] / operands[1]
    aggregate   operands[0] @ operands[1]
    """

    kind: Kind
    source: str
    terms: tuple[Term, ...] = ()
    operands: tuple[str, ...] = ()
    after: Any = None
    causal: bool = False
    window: int | None = None
    rotary: bool = False

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return (*self.operands, *(name for term in self.terms for name in term.reads))

    @property
    def read_at_keys(self) -> tuple[str, ...]:
        return tuple(term.reads[0] for term in self.terms) if self.kind == "select" else self.operands[1:2]

    @property
    def is_hard(self) -> bool:
        return any(term.rule and term.rule.hard for term in self.terms)

    def with_terms(self, terms: Iterable[Term]) -> "Line":
        """Terms that read the same variables become one."""
        joined: dict[tuple[str, ...], Term] = {}
        for term in terms:
            same = joined.get(term.reads)
            joined[term.reads] = term if same is None else Term(term.reads, same.table + term.table)
        # A score that is the same for every key does nothing.
        idle = [reads for reads in joined if self.kind == "select" and reads[0] == ONE]
        return replace(self, terms=tuple(term for reads, term in joined.items() if reads not in idle))


@dataclass(frozen=True, eq=False)
class Code:
    """`sizes` gives the width of each input variable. The last line is the logits."""

    lines: Mapping[str, Line]
    sizes: Mapping[str, int]
    activation: str

    def changed(self, lines: Mapping[str, Line]) -> "Code":
        return replace(self, lines={**self.lines, **lines})

    def of_kind(self, kind: Kind) -> dict[str, Line]:
        return {name: line for name, line in self.lines.items() if line.kind == kind}

    @cached_property
    def everywhere(self) -> set[str]:
        """The variables that some select or aggregate reads, and so are needed at every position."""
        needed: set[str] = set()
        for name, line in reversed(list(self.lines.items())):
            if name in needed:
                needed.update(line.reads)
            elif line.kind in ("select", "aggregate"):
                needed.update(line.read_at_keys)
        return needed

    @cached_property
    def terms(self) -> int:
        """Query-key products, aggregated variables, projections, and inputs to maps and scales.

        A sum that is still in brackets counts as it would if it were multiplied out.
        """
        parts, total = dict.fromkeys(self.sizes, 1) | {ONE: 0}, 0
        for name, line in self.lines.items():
            if line.kind == "select":
                pairs = ((term.reads[0], term.reads[-1]) for term in line.terms)
                total += sum(parts[k] * (parts[q] + (q == ONE or self.is_sum(q))) for k, q in pairs)
            elif line.kind == "divide":
                parts[name] = max(1, parts[line.operands[0]])
            elif line.kind == "aggregate":
                parts[name] = parts[line.operands[1]]
                total += parts[name]
            elif line.kind == "sum" and name != LOGITS:
                parts[name] = sum(parts[read] for read in line.reads)
            else:
                parts[name], total = 1, total + sum(parts[read] for read in line.reads)
        return total

    def is_sum(self, name: str) -> bool:
        return name in self.lines and self.lines[name].kind == "sum"

    def origin(self, name: str) -> str:
        """The variable whose axes this one has: averaging and dividing keep them."""
        line = self.lines.get(name)
        if line is None or not line.operands:
            return name
        return self.origin(line.operands[line.kind == "aggregate"])

    def undivided(self, name: str) -> str:
        line = self.lines.get(name)
        return line.operands[0] if line and line.kind == "divide" else name

    def is_histogram(self, name: str) -> bool:
        """Whether it is a one-hot input or an average of one."""
        line = self.lines.get(name)
        if line is None:
            return name in (TOKENS, INDICES, PROMPTS)
        return line.kind == "aggregate" and self.is_histogram(line.operands[1])


def divided(name: str, scale: str) -> str:
    return f"{name}/{scale}"
