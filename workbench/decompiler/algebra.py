"""Changes to a program's form that leave its logits as they are."""

from dataclasses import replace
from itertools import product

from torch import Tensor

from workbench.decompiler.code import DISTANCE, LOGITS, ONE, Code, Line, Term, divided

Combination = list[tuple[str, Tensor | None]]
"""A sum of variable @ table, where None is the identity."""


def tidied(code: Code) -> Code:
    """With constant scales folded into the tables, equal lines made one, and unread lines dropped."""
    lines: dict[str, Line] = {}
    same: dict[str, str] = {}
    factors: dict[str, float] = {}
    first: dict[tuple[object, ...], str] = {}
    for name, line in code.lines.items():
        if any(read in same or read in factors for read in line.reads):
            terms = (_renamed(term, same, factors) for term in line.terms)
            if line.operands and (moved := line.operands[line.kind == "aggregate"]) in factors:
                factors[name] = factors[moved]
            line = replace(line.with_terms(terms), operands=tuple(same.get(x, x) for x in line.operands))
        if line.kind == "divide" and (scale := lines[line.operands[1]]).reads == (ONE,):
            size = float((scale.terms[0].table.square().mean() + scale.after).sqrt())
            same[name], factors[name] = line.operands[0], factors.get(name, 1) / size
        elif line.kind == "aggregate" and line.operands[1] == ONE and not lines[line.operands[0]].is_hard:
            same[name] = ONE
        elif not line.terms and (twin := first.setdefault(_identity(line), name)) != name:
            same[name] = twin
            if line.source not in lines[twin].source.split():
                lines[twin] = replace(lines[twin], source=f"{lines[twin].source} {line.source}")
        else:
            lines[name] = line
    needed = {LOGITS}
    for name in reversed(lines):
        if name in needed:
            needed.update(lines[name].reads)
    return replace(code, lines={name: line for name, line in lines.items() if name in needed})


def _identity(line: Line) -> tuple[object, ...]:
    return line.kind, line.operands, line.causal, line.window


def _renamed(term: Term, same: dict[str, str], factors: dict[str, float]) -> Term:
    table = term.table
    for factor in (factors[name] for name in term.reads if name in factors):
        table = table * factor
    return Term(tuple(same.get(name, name) for name in term.reads), table, term.rule)


def expanded(code: Code) -> Code:
    """With sums multiplied out, so that each table joins named variables.

    A rotary select keeps its query and its key as sums, since each is turned by its position.
    """
    lines: dict[str, Line] = {}
    opened: dict[str, Combination] = {}
    turned = {name for line in code.lines.values() if line.rotary for name in line.reads}
    for name, line in code.lines.items():
        if line.operands and (moved := line.operands[line.kind == "aggregate"]) in opened:
            opened[name] = []
            for part, table in opened[moved]:
                if line.kind == "aggregate":
                    new, operands = f"{name}({part})", (line.operands[0], part)
                else:
                    new, operands = divided(part, line.operands[1]), (part, line.operands[1])
                lines.setdefault(new, replace(line, operands=operands))
                opened[name].append((new, table))
            continue
        line = line.with_terms(part for term in line.terms for part in _opened(term, opened))
        if line.kind == "sum" and name != LOGITS and name not in turned:
            opened[name] = [(term.reads[0], term.table) for term in line.terms]
        else:
            lines[name] = line
    return tidied(replace(code, lines=lines))


def _opened(term: Term, opened: dict[str, Combination]) -> list[Term]:
    if not any(name in opened for name in term.reads):
        return [term]
    terms = []
    for parts in product(*(opened.get(name, [(name, None)]) for name in term.reads)):
        names, (left, *right) = zip(*parts, strict=True)
        table = term.table if left is None else left @ term.table
        terms.append(Term(names, table @ right[0].T if right and right[0] is not None else table))
    return terms


def absorbed(code: Code) -> Code:
    """A histogram sums to 1, so a term on it can take over the same term on the constant."""
    lines = {}
    for name, line in code.lines.items():
        terms = {term.reads: term for term in line.terms}
        for side in range(2 if line.kind == "select" else 1):
            for host in [term for term in terms.values() if not term.rule and term.reads != (DISTANCE,)]:
                unit = _total(code, host.reads[side])
                reads = (*host.reads[:side], unit, *host.reads[side + 1 :])
                if reads in terms and reads not in (host.reads, (ONE,)) and not terms[reads].rule:
                    terms[host.reads] = Term(host.reads, host.table + terms.pop(reads).table)
        lines[name] = line if len(terms) == len(line.terms) else line.with_terms(terms.values())
    return tidied(replace(code, lines=lines))


def _total(code: Code, name: str) -> str:
    """The variable that is the sum of this one's axes, or "" if the program has none."""
    line = code.lines.get(name)
    if line is None:
        return ONE if code.is_histogram(name) else ""
    if not line.operands:
        return ""
    first, second = line.operands
    operands = (first, _total(code, second)) if line.kind == "aggregate" else (_total(code, first), second)
    if line.kind == "aggregate" and operands[1] == ONE:
        return "" if code.lines[first].is_hard else ONE
    return next((other for other, found in code.lines.items() if found.operands == operands), "")
