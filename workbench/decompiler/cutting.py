"""The ways to shorten a program, and the refit that repairs it afterwards."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.decompiler.algebra import expanded, tidied
from workbench.decompiler.cases import Cases
from workbench.decompiler.code import DISTANCE, LOGITS, ONE, Code, Line, Term, divided
from workbench.decompiler.running import Execution, Meter, widened_to

Reads = tuple[str, ...]


class Cut(NamedTuple):
    """`term` cuts one term of a line, `line` all of them, and `variable` every term that reads it.

    `merge` has a select's aggregates use another select, and `linear` replaces a map by a linear one.
    """

    kind: str
    line: str
    reads: Reads = ()


def cuts_of(code: Code) -> Iterator[Cut]:
    readers: dict[str, int] = {}
    for name, line in code.lines.items():
        free = [term.reads for term in line.terms if term.reads != (ONE,) and not term.rule]
        yield from (Cut("term", name, reads) for reads in free)
        if len(free) > 1 and name != LOGITS:
            yield Cut("line", name)
        if line.kind == "map":
            yield Cut("linear", name)
        for read in (code.undivided(read) for reads in free for read in reads):
            readers[read] = readers.get(read, 0) + 1
    yield from (Cut("variable", name) for name, count in readers.items() if count > 1 and name != ONE)
    selects = {name: line for name, line in code.of_kind("select").items() if line.terms}
    for name, other in permutations(selects, 2):
        if selects[name].source.partition("H")[0] == selects[other].source.partition("H")[0]:
            yield Cut("merge", name, (other,))


def applied(cut: Cut, run: Execution) -> Code:
    """What is cut is replaced by its mean on the run's inputs."""
    code = run.code
    if cut.kind == "merge":
        return tidied(_merged(code, cut.line, cut.reads[0]))
    if cut.kind == "linear":
        linear = code.changed({cut.line: _linear(run, cut.line)})
        is_open = not any(
            code.is_sum(x) for line in code.of_kind("aggregate").values() for x in line.operands
        )
        return expanded(linear) if is_open else tidied(linear)
    lines = {}
    for name in code.lines if cut.kind == "variable" else [cut.line]:
        reads = [term.reads for term in code.lines[name].terms if term.reads != (ONE,) and not term.rule]
        if cut.kind == "variable":
            reads = [each for each in reads if cut.line in (code.undivided(read) for read in each)]
        if reads := [cut.reads] if cut.kind == "term" else reads:
            lines[name] = _without(run, name, reads)
    return tidied(code.changed(lines))


def _without(run: Execution, name: str, gone: list[Reads]) -> Line:
    old = run.code.lines[name]
    line = _reweighted(run, name, dict.fromkeys(gone, 0.0))
    if line.kind == "scale":
        # The variance that is lost goes into the floor, so that the scale keeps its size.
        everywhere = name in run.code.everywhere
        squares = [run.total(x, everywhere).square().mean(-1) for x in (old, line)]
        lost = (squares[0] - squares[1]).expand_as(run.used(everywhere))[run.used(everywhere)].mean()
        line = replace(line, after=line.after + lost.clamp(min=0))
    return line


def _reweighted(run: Execution, name: str, gains: Mapping[Reads, Tensor | float]) -> Line:
    """Each term's departure from its mean times a gain. A gain of 0.0 drops the term."""
    line = run.code.lines[name]
    kept = {term.reads for term in line.terms if not isinstance(gains.get(term.reads), float)}
    terms = []
    for term in line.terms:
        gain = gains.get(term.reads)
        if gain is None:
            terms.append(term)
            continue
        terms += [Term(term.reads, gain * term.table)] * (term.reads in kept)
        terms += [Term(part.reads, (1 - gain) * part.table) for part in _mean_parts(run, name, term, kept)]
    return line.with_terms(terms)


def _mean_parts(run: Execution, name: str, term: Term, kept: set[Reads]) -> Iterator[Term]:
    """The term less its centred form, as terms on constants. Under a norm, a constant is `one / scale`."""
    code, reads, everywhere = run.code, term.reads, name in run.code.everywhere
    if reads == (DISTANCE,):
        return
    places = [True, everywhere] if len(reads) == 2 else [everywhere]
    for averaged in list(product([False, True], repeat=len(reads)))[1:]:
        choices = [
            _constants(code, read) if is_mean else [read]
            for read, is_mean in zip(reads, averaged, strict=True)
        ]
        if (new := next((each for each in product(*choices) if each in kept), None)) is None:
            continue
        table = term.table * (-1) ** (sum(averaged) + 1)
        for side in (side for side, is_mean in enumerate(averaged) if is_mean):
            mean = run.mean(reads[side], places[side]) / run.mean(new[side], places[side])
            mean = widened_to(mean, table.shape[side])
            table = table @ mean[:, None] if side else mean[None] @ table
        yield Term(new, table)


def _constants(code: Code, name: str) -> list[str]:
    if (line := code.lines.get(name)) and line.kind == "divide" and line.operands[0] != ONE:
        return [divided(ONE, line.operands[1]), ONE]
    return [] if name == ONE else [ONE]


def _merged(code: Code, name: str, other: str) -> Code:
    lines = {
        key: replace(line, operands=(other, line.operands[1])) if name in line.operands else line
        for key, line in code.lines.items()
    }
    lines[other] = replace(lines[other], source=f"{lines[other].source} {lines[name].source}")
    ordered: dict[str, Line] = {}

    def place(key: str) -> None:
        if key in lines and key not in ordered:
            for read in lines[key].reads:
                place(read)
            ordered[key] = lines[key]

    for key in lines:
        place(key)
    return replace(code, lines=ordered)


def _linear(run: Execution, name: str) -> Line:
    """Least squares from a map's inputs to its output."""
    line, everywhere = run.code.lines[name], name in run.code.everywhere
    columns = [run.rows(term.reads[0], everywhere).double() for term in line.terms]
    x = torch.cat(columns, 1)
    run.meter.work += 1e-10 * x.shape[1] ** 2 * (len(x) + x.shape[1])
    gram = x.T @ x
    gram += torch.diag(1e-7 * gram.diagonal() + 1e-9)
    solved = torch.linalg.solve(gram, x.T @ run.rows(name, everywhere).double()).to(run.dtype)
    tables = zip(line.terms, solved.split([column.shape[1] for column in columns]), strict=True)
    terms = (Term(term.reads, widened_to(table.T, len(term.table)).T) for term, table in tables)
    return Line("sum", line.source, tuple(terms))


def refitted(code: Code, cases: Cases, meter: Meter, steps: int) -> Code:
    """Fit one gain for each term, and the constants, to the model's logits. Tables are only scaled."""
    run = Execution(code, cases.inputs, meter)
    gains: dict[str, dict[Reads, Tensor]] = {}
    shifts: dict[tuple[str, Reads], Tensor] = {}
    for name, line in code.lines.items():
        for term in (term for term in line.terms if not term.rule):
            if term.reads != (ONE,):
                gains.setdefault(name, {})[term.reads] = torch.ones((), dtype=run.dtype, requires_grad=True)
            if code.undivided(term.reads[-1]) == ONE:
                shifts[name, term.reads] = term.table.new_zeros(term.table.shape, requires_grad=True)
    floors = {name: torch.zeros((), dtype=run.dtype, requires_grad=True) for name in code.of_kind("scale")}
    heat = torch.zeros((), dtype=run.dtype, requires_grad=True)
    free = [heat, *shifts.values(), *floors.values(), *(g for each in gains.values() for g in each.values())]

    def built() -> Code:
        lines = {}
        for name in (name for name, line in code.lines.items() if any(not t.rule for t in line.terms)):
            line = _reweighted(run, name, gains.get(name, {}))
            moved = (Term(t.reads, shifts[name, t.reads]) for t in line.terms if (name, t.reads) in shifts)
            line = line.with_terms([*line.terms, *moved])
            if name == LOGITS:
                line = line.with_terms(replace(t, table=t.table * heat.exp()) for t in line.terms)
            lines[name] = replace(line, after=line.after * floors[name].exp()) if name in floors else line
            meter.work += 2e-4 * len(line.terms)
        return code.changed(lines)

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = Execution(built(), cases.inputs, meter).logits[cases.inputs.scored]
        # The logarithm makes the step's size independent of how small the loss already is.
        value = (cases.divergence(logits) + 1e-7).log()
        value.backward()
        for weight in free:
            weight.grad = None if weight.grad is None else weight.grad.nan_to_num(0, 0, 0)
        return value

    if not gains.get(LOGITS):
        return code
    optimizer = torch.optim.LBFGS(free, max_iter=steps, max_eval=steps, line_search_fn="strong_wolfe")
    with torch.enable_grad():
        optimizer.step(loss)
    with torch.no_grad():
        return built() if all(weight.isfinite().all() for weight in free) else code
