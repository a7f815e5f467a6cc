"""The third pass: put a named rule in place of a table, and keep it only if the answers survive."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from workbench.decompiler.algebra import tidied
from workbench.decompiler.cases import Cases, Frame
from workbench.decompiler.code import DISTANCE, INDICES, LOGITS, ONE, TOKENS, Code, Line, Template, Term
from workbench.decompiler.running import Execution, Meter
from workbench.decompiler.templates import Grid, Labels, Relation, excepted, relations

_MOST_WEIGHED, _LARGEST_WEIGHT, _MOST_STEPS = 64, 12, 8


def named(code: Code, frame: Frame, cases: Cases, meter: Meter, survives: Callable[[Code], bool]) -> Code:
    """From the answer backwards, since a named line may leave earlier ones unread, and until none is left."""
    before = None
    while code is not before:
        before = code
        for name in [LOGITS, *reversed(code.of_kind("select"))]:
            if name in code.lines and not all(term.rule for term in code.lines[name].terms):
                run = Execution(code, cases.inputs, meter)
                lines = _readouts(run, frame, cases) if name == LOGITS else _selects(run, frame, name)
                code = next(filter(survives, (tidied(code.changed({name: x})) for x in lines)), code)
    return code


def flow_of(run: Execution, name: str, key: str, query: str, even: bool = False) -> Grid:
    """A select's attention on each pair of values of two histograms. With `even`, as if it were uniform."""
    everywhere, code = name in run.code.everywhere, run.code
    pattern = run.evenly(name, everywhere) if even else run.value(name, everywhere)
    used = run.used(everywhere)
    # An even mean over a whole sequence has one row for all its positions.
    moved = pattern @ run.value(key, True).expand(-1, pattern.shape[2], -1)
    flow = moved.expand(*used.shape, -1)[used].T @ run.rows(query, everywhere)
    keys, queries = (code.sizes[code.origin(each)] for each in (key, query))
    return pad(flow, (0, queries - flow.shape[1], 0, keys - flow.shape[0]))


def _histograms(code: Code, term: Term) -> tuple[str, str] | None:
    """A select's key and query without their scales, if their axes have names."""
    key, query = code.undivided(term.reads[0]), code.undivided(term.reads[-1])
    return (key, query) if code.is_histogram(key) and (query == ONE or code.is_histogram(query)) else None


def closest(key: str, query: str, labels: Labels, flow: Grid, even: Grid) -> list[tuple[float, Relation]]:
    """The relations that draw more of the attention than an even spread gives them, best first."""
    found = relations(key, query, labels, flow)
    gains = [(float(((flow - even) * each[1]).sum() / flow.sum()), each) for each in found]
    return sorted((each for each in gains if each[0] > 0), key=lambda each: -round(each[0], 3))


def _selects(run: Execution, frame: Frame, name: str) -> Iterator[Line]:
    """First one hard rule for the whole select, and then a rule with a strength for one of its terms."""
    code, line, soft = run.code, run.code.lines[name], []
    for term in (term for term in line.terms if not term.rule):
        others = [other for other in line.terms if other is not term]
        if term.reads == (DISTANCE,):
            soft.append(line.with_terms([*others, _by_distance(term, line)]))
        if (pair := _histograms(code, term)) is None:
            continue
        (key, query), labels = map(code.origin, pair), frame.labels(code.origin(pair[0]))
        flow, even = flow_of(run, name, *pair), flow_of(run, name, *pair, even=True)
        for gain, relation in closest(key, query, labels, flow, even)[:2]:
            amended = excepted(relation, labels, flow)
            for rule, holds in filter(None, [relation, amended] if gain > 0.2 else []):
                yield line.with_terms([Term(pair, holds.to(run.dtype), replace(rule, hard=True))])
            fitted = _with_strength(term, relation, even)
            soft += [line.with_terms([*others, fitted])] if fitted else []
    yield from soft


def _by_distance(term: Term, line: Line) -> Term:
    """ALiBi's penalty, or a window's three scores."""
    middle = len(term.table) // 2
    distance = torch.arange(-middle, middle + 1).abs()
    slope = float(term.table[middle + 1] - term.table[middle]) if middle else 0.0
    if term.table.allclose(slope * distance.to(term.table), rtol=1e-3):
        return replace(term, rule=Template("recent", "-abs(q - k)", 1, strength=-slope))
    newest, rest, oldest = (
        float(term.table[min(middle + n, 2 * middle)]) for n in (0, -1, (line.window or 1) - 1)
    )
    text = f"{newest:.3g} if k == q else {oldest:.3g} if k == q - {(line.window or 1) - 1} else {rest:.3g}"
    return replace(term, rule=Template("window", text, 3))


def _with_strength(term: Term, relation: Relation, weights: Grid) -> Term | None:
    """The multiple of a relation that is nearest to a table, if it explains most of it."""
    rule, holds = relation
    table, ideal = (
        x - (x * weights).sum(0) / weights.sum(0).clamp(min=1e-12) for x in (term.table, holds.to(weights))
    )
    strength = float(f"{(table * ideal * weights).sum() / (ideal.square() * weights).sum():.3g}")
    if not ((table - strength * ideal).square() * weights).sum() < (table.square() * weights).sum() / 2:
        return None
    rule = replace(rule, strength=strength, numbers=rule.numbers + 1)
    return Term(term.reads, strength * holds.to(weights), rule)


def _readouts(run: Execution, frame: Frame, cases: Cases) -> Iterator[Line]:
    """The answer straight from one histogram, in place of all that follows it."""
    code, answers = run.code, cases.answers[cases.inputs.scored]
    for name in (name for name in code.lines if code.is_histogram(name) and code.origin(name) != INDICES):
        after = list(code.lines)[list(code.lines).index(name) :]
        sources = (code.lines[each].source for each in after if code.lines[each].kind == "map")
        source, labels = " ".join([*sources, "unembed"]), frame.labels(code.origin(name))
        if code.origin(name) == TOKENS:
            for term in _largest(name, labels, frame.classes, answers):
                yield Line("sum", source, (replace(term, table=term.table.to(run.dtype)),))
        if len(labels) <= _MOST_WEIGHED and 1 < len(answers.unique()) <= _MOST_STEPS:
            yield from _thresholds(run, name, source, answers)


def _largest(name: str, labels: Labels, classes: tuple[str, ...], answers: Tensor) -> Iterator[Term]:
    same = torch.tensor([[label == each for each in classes] for label in labels])
    answered = same & (torch.bincount(answers, minlength=len(classes)) > 0)
    if same[:, answers].any(0).all():
        yield Term((name,), same, Template("largest", ""))
        if not answered.equal(same):
            yield Term((name,), answered, Template("largest", ""))


def _direction(run: Execution, name: str) -> Tensor:
    """The direction in a histogram to which the logits are most sensitive."""
    moved = Execution(run.code, run.inputs, run.meter)
    with torch.enable_grad():
        leaf = run.value(name, False).expand(*run.inputs.asked.shape, -1).clone().requires_grad_()
        moved.known[name, False] = leaf
        logits = moved.logits.log_softmax(-1)[run.inputs.scored]
        if not logits.requires_grad:
            return leaf.new_zeros(leaf.shape[2]).detach()
        slopes = torch.autograd.grad((logits.amax(1) - logits.mean(1)).sum(), leaf)[0][run.inputs.scored]
    return torch.linalg.svd((slopes - slopes.mean(1, keepdim=True)).nan_to_num(), full_matrices=False).Vh[0]


def _thresholds(run: Execution, name: str, source: str, answers: Tensor) -> Iterator[Line]:
    """Small whole weights along that direction, and steps on their sum."""
    rows, direction, n_classes = run.rows(name, False), _direction(run, name), run.logits.shape[2]
    direction = direction * ((rows - rows.mean(0)) @ direction @ answers.to(rows)).sign()
    direction = direction - direction.median()
    for largest in range(1, _LARGEST_WEIGHT + 1):
        exact = direction * largest / direction.abs().max()
        if not (exact - exact.round()).abs().max() < 0.25:
            continue
        weights = exact.round().to(rows)
        totals, classes = rows @ weights, answers.unique().tolist()
        classes.sort(key=lambda number: float(totals[answers == number].median()))
        steps = [
            _best_step(totals[answers == low], totals[answers == high]) for low, high in pairwise(classes)
        ]
        if steps == sorted(steps):
            edges, bounds = (
                torch.tensor([-torch.inf, *steps, torch.inf]).to(rows),
                rows.new_zeros(2, n_classes),
            )
            bounds[:, classes] = torch.stack([edges[:-1], edges[1:]])
            rule = Template("threshold", "", int(weights.count_nonzero()) + len(steps))
            yield Line("threshold", source, (Term((name,), weights[:, None], rule),), after=bounds)


def _best_step(low: Tensor, high: Tensor) -> float:
    """Midway between two neighbouring values, with the fewest on the wrong side."""
    values = torch.cat([low, high]).round(decimals=5).unique()
    steps = (values[:-1] + values[1:]) / 2 if len(values) > 1 else values
    wrong = torch.searchsorted(high.sort().values, steps) - torch.searchsorted(low.sort().values, steps)
    return float(f"{steps[wrong.argmin()]:.4g}")
