"""Readable conditions under which a model fails, found on some inputs and scored on others."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from probes.intervals import Estimate, proportion
from workbench.failures.conditions import Candidates, Conjunction, all_hold
from workbench.failures.editing import Edits, annotated, chosen
from workbench.failures.features import Feature, Features
from workbench.failures.search import Searched
from workbench.failures.trials import Trials, distinct_rows, joined, real_tokens
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

OWN, SHIFTED, EDITED = "the task's inputs", "shifted inputs", "edited inputs"
_MOST_RULES, _FEWEST_FAILURES, _LEAST_COVERAGE, _LEAST_RATIO = 3, 48, 0.1, 1.5
_MOST_WRONG, _MOST_RIGHT, _MOST_TOKENS, _WALKERS, _MOST_STEPS = 4000, 24_000, 2**18, 256, 60


@dataclass(frozen=True)
class Rule:
    """A condition on one answer. The figures are from `inputs` that it was not fitted to.

    `coverage` is the share of wrong answers that meet it, and `rate` the share that are wrong of those that
    meet it, with an interval from `low` to `high`. `otherwise` is the same share where it is not met.
    """

    text: str
    coverage: float
    rate: float
    low: float
    high: float
    otherwise: float
    inputs: str
    conditions: Conjunction = field(repr=False)

    def __str__(self) -> str:
        return (
            f"Where {self.text}, {self.rate:.0%} of answers are wrong ({self.otherwise:.2%} elsewhere). "
            f"That covers {self.coverage:.0%} of the mistakes on {self.inputs}."
        )


def meets(features: Features, conditions: Conjunction, batch: Batch) -> Bool[Tensor, "batch out"]:
    """Which answers of an annotated batch meet the conditions."""
    scored = batch.targets != UNSCORED
    return scored.masked_scatter(scored, torch.from_numpy(all_hold(conditions, features(batch, scored)[1])))


def find_rules(subject: Subject, features: Features, searched: Sequence[Searched]) -> tuple[Rule, ...]:
    own, shifts = searched[0], [one.sampled for one in searched[1:]]
    if own.sampled.fails.sum() >= _FEWEST_FAILURES or own.edits is None or not own.found_by_editing:
        rules = _of_samples(subject, features, [own.sampled], OWN)
    else:
        rules = _of_edits(subject, features, own, own.edits)
    if shifts and any(trials.fails.any() for trials in shifts):
        # The task's own inputs are the contrast, since all of a shift's may fail.
        pool = [own.sampled[: max(map(len, shifts))], *shifts]
        rules += _of_samples(subject, features, pool, SHIFTED, known=rules)
    return tuple(rules)


def _of_samples(
    subject: Subject, features: Features, pool: list[Trials], inputs: str, known: Sequence[Rule] = ()
) -> list[Rule]:
    halves = [_halves(trials) for trials in pool]
    found = _fitted(features, [fit for fit, _ in halves], known)
    if not found or not any(len(held) for _, held in halves):
        return []
    fresh = _Table.of(features, [held for _, held in halves])
    rules = [_rule(subject, fresh, one, inputs, *fresh.rates(one)) for one in found]
    return [rule for rule in rules if _stands(rule)]


def _of_edits(subject: Subject, features: Features, own: Searched, edits: Edits) -> list[Rule]:
    """For failures too rare to sample: those that were climbed to stand in, beside their neighbours."""
    (fit, held), (usual, fresh), rules = _halves(own.failures), _halves(own.sampled), []
    if min(map(len, (fit, held, usual, fresh))) < _FEWEST_FAILURES / 8:
        return []
    edited, is_new = edits.mutated(fit.batch[torch.arange(8 * _WALKERS) % len(fit)])
    near = [Trials.of(subject, edited[is_new], edits.task).distinct()] if is_new.any() else []
    parts = [Trials(x.task, annotated(x.task, x.batch), x.answers, x.margins) for x in (held, fit, *near)]
    tested, elsewhere = _Table.of(features, parts[:1]), _Table.of(features, [fresh])
    for conditions in _fitted(features, [*parts[1:], usual], ()):
        starts = parts[0].batch[meets(features, conditions, parts[0].batch).any(1)]
        if len(starts) and len(batch := _wandered(features, edits, conditions, starts, own.failures.batch)):
            rate = _Table.of(features, [Trials.of(subject, batch, edits.task)]).rates(conditions)[0]
            rules.append(_rule(subject, tested, conditions, EDITED, rate, elsewhere.rates(conditions)[1]))
    return [rule for rule in rules if _stands(rule)]


def _wandered(features: Features, edits: Edits, conditions: Conjunction, starts: Batch, seen: Batch) -> Batch:
    """New inputs that meet the conditions: the ends of random walks, which do not consult the model."""
    batch = starts[torch.arange(_WALKERS) % len(starts)]
    for _ in range(min(_MOST_STEPS, 4 * batch.tokens.shape[1])):
        edited, is_new = edits.mutated(batch)
        batch = chosen(
            is_new & meets(features, conditions, annotated(edits.task, edited)).any(1), edited, batch
        )
    rows = distinct_rows(joined([seen, batch])) - len(seen)
    return annotated(edits.task, batch[rows[rows >= 0]])


def _halves(trials: Trials) -> tuple[Trials, Trials]:
    """Split by a hash of the tokens, so that an input that was drawn twice is on one side."""
    tokens = trials.batch.tokens.long() * real_tokens(trials.batch)
    weights = torch.randint(2**20, tokens.shape[1:], generator=torch.Generator().manual_seed(0))
    first = (tokens * weights).sum(1) % 1021 % 2 == 0
    return trials[first], trials[~first]


@dataclass(frozen=True, eq=False)
class _Table:
    """The facts about some answers. Inputs with no mistake are thinned, and `weights` make up for that."""

    features: list[Feature]
    facts: np.ndarray
    wrong: np.ndarray
    sequences: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, features: Features, pool: Sequence[Trials]) -> "_Table":
        parts, names, first = [], list[Feature](), 0
        for trials in pool:
            most = max(16, _MOST_TOKENS // len(pool) // trials.batch.tokens.shape[1])
            for side in (trials[trials.fails], trials[~trials.fails]):
                if len(part := side[:most]):
                    names, facts = features(part.batch, part.scored)
                    rows, weight = first + part.scored.nonzero()[:, 0].numpy(), len(side) / len(part)
                    parts.append((facts, part.wrong[part.scored].numpy(), rows, np.full(len(rows), weight)))
                    first += len(part)
        return cls(names, *map(np.concatenate, zip(*parts, strict=True)))

    def rates(self, conditions: Conjunction) -> tuple[Estimate, float]:
        """The share of wrong answers where the conditions are met, and where they are not."""
        met = all_hold(conditions, self.facts)
        inside, outside = (
            [np.bincount(self.sequences, self.weights * rows * kind) for kind in (self.wrong, True)]
            for rows in (met, ~met)
        )
        return proportion(*inside), proportion(*outside).value


def _fitted(features: Features, pool: list[Trials], known: Sequence[Rule]) -> list[Conjunction]:
    """Each conjunction is for the wrong answers that the earlier ones leave."""
    if not any(trials.fails.any() for trials in pool):
        return []
    table, rng = _Table.of(features, pool), np.random.default_rng(0)
    totals = [table.weights[side].sum() for side in (table.wrong, ~table.wrong)]
    if not totals[1]:
        return []
    wrong, right = (
        _drawn(np.flatnonzero(side), table.weights[side], most, rng)
        for side, most in ((table.wrong, _MOST_WRONG), (~table.wrong, _MOST_RIGHT))
    )
    rows, weight = np.concatenate([wrong, right]), totals[1] / len(right) / (totals[0] / len(wrong))
    candidates = Candidates.of(table.features, table.facts[rows], table.wrong[rows])
    found: list[Conjunction] = []
    while len(found) < _MOST_RULES:
        covered = [all_hold(one, table.facts[wrong]) for one in (*(x.conditions for x in known), *found)]
        left = ~np.any([np.zeros(len(wrong), bool), *covered], 0)
        best = candidates.best(left, weight)
        if not best or (all_hold(best, table.facts[wrong]) & left).mean() < _LEAST_COVERAGE:
            break
        found.append(best)
    return found


def _drawn(rows: np.ndarray, weights: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Rows in proportion to their weights, by systematic sampling."""
    n, totals = min(most, round(weights.sum())), weights.cumsum()
    return np.asarray(rows[totals.searchsorted((np.arange(n) + rng.random()) / n * totals[-1])])


def _rule(
    subject: Subject, fresh: _Table, conditions: Conjunction, inputs: str, rate: Estimate, otherwise: float
) -> Rule:
    weights = fresh.weights * fresh.wrong
    coverage = float(weights @ all_hold(conditions, fresh.facts) / max(weights.sum(), 1))
    return Rule(
        _text(subject.task, fresh.features, conditions), coverage, *rate, otherwise, inputs, conditions
    )


def _stands(rule: Rule) -> bool:
    return rule.coverage >= _LEAST_COVERAGE and rule.low > _LEAST_RATIO * rule.otherwise


def _text(task: Task, features: list[Feature], conditions: Conjunction) -> str:
    phrases = []
    for column in dict.fromkeys(condition.column for condition in conditions):
        feature, ours = features[column], [one for one in conditions if one.column == column]
        low = max((one.value for one in ours if one.relation != "≤"), default=None)
        high = min((one.value for one in ours if one.relation != "≥"), default=None)
        first, last = (x if x is None else _value(task, feature, x) for x in (low, high))
        more, less = ("or later", "or earlier") if feature.kind == "place" else ("or more", "or less")
        span = (
            f"{last} {less}" if low is None else f"{first} {more}" if high is None else f"{first} to {last}"
        )
        phrases.append(feature.phrase.format(first if low == high else span))
    return ", and ".join(phrases)


def _value(task: Task, feature: Feature, value: float) -> str:
    match feature.kind:
        case "token":
            return f"`{task.vocab[int(value)]}`"
        case "class":
            return f"`{task.name_class(int(value))}`"
        case "flag":
            return "a" if value else "no"
        case "share":
            return f"{100 * value:g}%"
    return f"{value:g}"
