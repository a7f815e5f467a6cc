"""The fourth pass: a program in RASP's notation, with names for its variables and its tables."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from textwrap import TextWrapper

from torch import Tensor

from workbench.decompiler.cases import Frame
from workbench.decompiler.code import DISTANCE, INDICES, LOGITS, ONE, Code, Line, Term

_COMMENT_COLUMN = 64
_NOTE = TextWrapper(88, initial_indent="    # ", subsequent_indent="    #   ")


def percent(share: float) -> str:
    """Rounded down, so that only a perfect score reads 100%."""
    return "" if math.isnan(share) else f"{math.floor(share * 1000 + 1e-9) / 10:g}%"


@dataclass(frozen=True, eq=False)
class ProgramText:
    """`notes` are comments, by line."""

    code: Code
    frame: Frame
    notes: Mapping[str, Sequence[str]]

    @cached_property
    def names(self) -> dict[str, str]:
        """An identifier for each variable. A quotient is spelt out where it is used."""
        names = {name: name for name in self.code.sizes}
        for name, line in self.code.lines.items():
            if line.kind == "divide":
                names[name] = f"{names[line.operands[0]]} / {names[line.operands[1]]}"
                continue
            word = self._word(name, line, names)
            numbered = (word if n == 1 else f"{word}_{n}" for n in count(1))
            names[name] = next(each for each in numbered if each not in names.values())
        return names

    def _word(self, name: str, line: Line, names: dict[str, str]) -> str:
        if line.kind == "aggregate":
            select, moved = line.operands[0], names[self.code.undivided(line.operands[1])]
            how = names[select] if self.code.lines[select].terms else "mean"
            return f"{how}_{'value' if self.code.is_sum(line.operands[1]) else moved.split()[0]}"
        if line.kind == "select" and not line.terms:
            return "so_far" if line.causal else "everywhere"
        if line.kind == "select" and len(line.terms) == 1 and line.terms[0].rule:
            return line.terms[0].rule.word
        if line.kind == "scale":
            return f"scale{1 + list(self.code.of_kind('scale')).index(name)}"
        part = {"Q": "_query", "K": "_key", "V": "_input"}.get(name.rpartition(".")[2], "")
        return "answer" if name == LOGITS else line.source.split()[0] + part

    @cached_property
    def tables(self) -> dict[str, tuple[str, Term]]:
        """The terms that have no rule, with their line, under the names T1, T2 and so on."""
        terms = [(name, term) for name, line in self.code.lines.items() for term in line.terms]
        unnamed = [(name, term) for name, term in terms if not term.rule and term.reads != (ONE,)]
        return {f"T{number}": each for number, each in enumerate(unnamed, 1)}

    def shown(self, term: Term) -> Tensor:
        """Its table, without the positions that the task never reaches."""
        reached = (slice(self.frame.width if self.code.origin(x) == INDICES else None) for x in term.reads)
        return term.table[tuple(reached)]

    @cached_property
    def numbers(self) -> int:
        """How many a reader would have to look up."""
        lines = self.code.lines.values()
        terms = sum(t.rule.numbers if t.rule else self.shown(t).numel() for line in lines for t in line.terms)
        return terms + sum(line.after.numel() for line in lines if line.kind in ("map", "scale"))

    def lines(self) -> Iterator[str]:
        tables = {(name, term.reads): table for table, (name, term) in self.tables.items()}
        for name, line in self.code.lines.items():
            if line.kind == "divide":
                continue
            parts = [
                self._term(line, t, tables.get((name, t.reads))) for t in line.terms if t.reads != (ONE,)
            ]
            parts = [f"indices, {parts[0]}, T1"] if line.kind == "lookup" else parts
            opening, closing = self._brackets(name, line)
            start = f"{self.names[name]} = {opening}"
            rows = [f"{' ' * (len(start) - 2)}+ {part}" for part in parts[1:]]
            rows = [start + (parts[0] if parts else self._without_terms(line)), *rows]
            rows[-1] += " + bias" * (bool(parts) and ONE in line.reads and line.kind != "select") + closing
            rows[0] = f"{rows[0]:<{_COMMENT_COLUMN}}  # {', '.join(dict.fromkeys(line.source.split()))}"
            if line.kind == "threshold":
                yield f"weights = { ({x: int(w) for x, w in self._weights(line.terms[0]).items() if w}) }"
            yield from rows
            yield from (row for note in self.notes.get(name, ()) for row in _NOTE.wrap(note))

    def _without_terms(self, line: Line) -> str:
        if line.kind == "aggregate":
            return f"aggregate({self.names[line.operands[0]]}, {self.names[line.operands[1]]})"
        if line.kind == "select":
            return f"select(indices, indices, {'<=' if line.causal else 'always'})"
        return "bias"

    def _term(self, line: Line, term: Term, table: str | None) -> str:
        reads = [self.names[name] for name in term.reads]
        if line.kind == "select":
            reads = [INDICES, INDICES] if term.reads == (DISTANCE,) else reads
            times = f"{term.rule.strength:.3g} * " if term.rule and not term.rule.hard else ""
            call = "rotary_select" if line.rotary else "select"
            return f"{times}{call}({', '.join(reads)}, {term.rule.text if term.rule else table})"
        if not term.rule:
            return f"project({reads[0]}, {table})"
        weights = self._weights(term)
        if line.kind == "lookup":
            return f"count({reads[0]}, {max(weights, key=weights.__getitem__)!r})"
        if line.kind == "threshold":
            return f"project({reads[0]}, weights)"
        ignored = [label for label, weight in weights.items() if not weight]
        return reads[0] + (f", ignoring={ignored}" if ignored else "")

    def _weights(self, term: Term) -> dict[str | int, float]:
        labels = self.frame.labels(self.code.origin(term.reads[0]))
        return dict(zip(labels, term.table.sum(1).tolist(), strict=True))

    def _brackets(self, name: str, line: Line) -> tuple[str, str]:
        if line.kind == "threshold":
            steps = sorted((low, n) for n, (low, high) in enumerate(line.after.T.tolist()) if low < high)
            spelt = "".join(f" < {low:.4g} <= {self.frame.classes[n]!r}" for low, n in steps[1:])
            return "threshold(", f", {self.frame.classes[steps[0][1]]!r}{spelt})"
        call = {"map": "mlp", "scale": "rms", "lookup": "lookup"}.get(line.kind, "largest" * (name == LOGITS))
        return (f"{call}(", ")") if call else ("", "")
