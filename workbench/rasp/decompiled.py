"""A fully named decompiled program as RASP."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, reduce
from operator import and_
from typing import Any

from workbench.decompiler.cases import logits_of
from workbench.decompiler.code import INDICES, LOGITS, ONE, TOKENS, Term
from workbench.decompiler.program import Program
from workbench.errors import InputError
from workbench.rasp.language import Selector, SOp, aggregate, always, indices, select, tokens, zip_map
from workbench.rasp.tables import Refused

_CHECKED, _MOST_SHARES = 16, 32


def from_program(program: Program) -> SOp:
    """What `wb.decompile` found, as RASP that reads the task's token names and gives its class names.

    `Refused` says why not, if the program has a table without a name or a select with finite scores.
    """
    if not isinstance(program, Program):
        raise InputError(f"from_program takes what wb.decompile returns, not a {type(program).__name__}")
    if not program.named:
        tables = ", ".join(list(program._listing.tables)[:3]) or "a bias"
        raise Refused(f"RASP cannot hold tables without a name ({tables}): use program.save, or a named rung")
    if program._frame.prompts or program._frame.prefix:
        raise Refused("RASP has no decoder and no prefix, and this program has one: use program.save")
    if any(line.terms and not line.is_hard for line in program._code.of_kind("select").values()):
        raise Refused("RASP selects a key or does not, and this program weighs keys: use program.save")
    translator = _Translator(program)
    for translate in (translator.one_value, translator.by_shares):
        with suppress(InputError):
            if _agrees(answer := translate().named("answer"), program):
                return answer
    raise Refused("the program averages tokens where RASP needs a single one: use program.save")


def _agrees(answer: SOp, program: Program) -> bool:
    inputs, frame = program._sample.inputs[:_CHECKED], program._frame
    for row, wanted in enumerate(logits_of(program._code, inputs).argmax(-1)):
        given = answer([frame.task.vocab[token] for token in inputs.tokens[row, inputs.real[row]].tolist()])
        asked = zip(*(x[inputs.scored[row]].tolist() for x in (inputs.asked[row], wanted)), strict=True)
        if any(given[place] != frame.classes[number] for place, number in asked):
            return False
    return True


class _Translator:
    """A histogram becomes its one value, or None if nothing is selected; or else a mean of numbers."""

    def __init__(self, program: Program) -> None:
        self.code, self.names, self.classes = program._code, program._listing.names, program._frame.classes
        self.vocab, self.last = program._frame.task.vocab, program._code.lines[LOGITS]
        self.read, self.table = self.last.terms[0].reads[0], self.last.terms[0].table
        self.value, self.selector = cache(self._value), cache(self._selector)

    def one_value(self) -> SOp:
        if self.last.kind == "threshold":
            return self.by_shares()
        classes = dict(zip(self.vocab, (self.classes[n] for n in self.table.argmax(1).tolist()), strict=True))

        def largest(token: str | None) -> str:
            return self.classes[0] if token is None else classes[token]

        return self.value(self.read).map(largest)

    def by_shares(self) -> SOp:
        columns, bounds = self.table.long().T, self.last.after
        if self.last.kind == "threshold":
            steps = list(zip(self.classes, *bounds.tolist(), strict=True))

            def threshold(mean: float) -> str:
                return next(name for name, low, high in steps if low <= mean < high)

            return self._mean(self.read, columns[0].tolist()).map(threshold)
        numbers = columns.any(1).nonzero()[:, 0].tolist()
        if len(numbers) > _MOST_SHARES:
            raise Refused(f"more than {_MOST_SHARES} shares to compare")

        def largest(*leads: float) -> str:
            return self.classes[numbers[(0, *leads).index(max(0, *leads))]]

        leads = (self._mean(self.read, (columns[n] - columns[numbers[0]]).tolist()) for n in numbers[1:])
        return zip_map(largest, *leads)

    def _value(self, name: str) -> SOp:
        if name in (TOKENS, INDICES, ONE):
            return indices if name == INDICES else tokens
        selector, moved = self.code.lines[name].operands
        return aggregate(self.selector(selector), self.value(moved), None).named(self.names[name])

    def _mean(self, name: str, weights: list[int]) -> SOp:
        if name != TOKENS:
            selector, moved = self.code.lines[name].operands
            return aggregate(self.selector(selector), self._mean(moved, weights)).named(self.names[name])
        by_token = dict(zip(self.vocab, weights, strict=True))

        def weight(token: str) -> int:
            return by_token[token]

        return tokens.map(weight).named("weights")

    def _selector(self, name: str) -> Selector:
        line = self.code.lines[name]

        def near(key: int, query: int) -> bool:
            return abs(query - key) < (line.window or 0)

        parts = [
            select(self.value(t.reads[0]), self.value(t.reads[1]), self._predicate(t)) for t in line.terms
        ]
        parts += [select(indices, indices, "<=")] * line.causal + [select(indices, indices, near)] * bool(
            line.window
        )
        return reduce(and_, parts) if parts else select(indices, indices, always)

    def _predicate(self, term: Term) -> Any:
        holds = term.table.expand(-1, len(self.vocab) if term.reads[1] == ONE else -1).bool().tolist()
        key_axes, query_axes = (self._axes(read) for read in term.reads)

        def predicate(key: Any, query: Any) -> bool:
            return key is not None and query is not None and holds[key_axes[key]][query_axes[query]]

        predicate.__name__ = term.rule.word if term.rule else "holds"
        return predicate

    def _axes(self, name: str) -> Mapping[Any, int]:
        labels = range(self.code.sizes[INDICES]) if self.code.origin(name) == INDICES else self.vocab
        return {label: axis for axis, label in enumerate(labels)}
