"""Failures to show: grouped by the rule that they meet, and shrunk to their simplest form."""

from collections.abc import Sequence
from functools import partial

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from workbench.failures.climbing import complexity, shrink
from workbench.failures.editing import annotated, labelled
from workbench.failures.features import Features
from workbench.failures.rules import Rule, meets
from workbench.failures.search import Searched
from workbench.failures.trials import Trials, distinct_rows, is_aligned, joined, real_tokens
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

OTHER = "other"
COLUMNS = ["shift", "cause", "shrunk", "input", "position", "right", "answer", "mistakes"]
_MOST_KEPT, _MOST_KEPT_IN_SHIFTS, _SHRUNK_OF_A_CAUSE, _SHARE, _MOST_ROUNDS = 128, 8, 2, 0.06, 80


def examples_of(
    subject: Subject, features: Features, rules: Sequence[Rule], searched: Sequence[Searched]
) -> tuple[Batch, pd.DataFrame]:
    """The batch's rows are the table's first. The table goes on with shifted inputs that cannot join them."""
    failing = [one for one in searched if len(one.failures)]
    if not failing:
        return searched[0].sampled.batch[:0], pd.DataFrame(columns=COLUMNS)
    batches, tables, apart = list[Batch](), list[pd.DataFrame](), list[pd.DataFrame]()
    for one in failing:
        is_own = one is searched[0]
        found = one.failures[: _MOST_KEPT if is_own else _MOST_KEPT_IN_SHIFTS]
        shrunk = _shrunk(subject, features, rules, one, found, _SHARE if is_own else _SHARE / len(failing))
        both = Trials.joined([shrunk, found])
        rows = distinct_rows(both.batch)
        rows = rows[complexity(both.batch[rows]).argsort(stable=True)]
        table = _table(features, rules, both[rows]).assign(
            shift=one.name, shrunk=(rows < len(shrunk)).numpy()
        )
        if is_own or _still_fail(
            subject, joined([*batches, both.batch[rows]]), searched[0].edits is not None
        ):
            batches.append(both.batch[rows])
            tables.append(table)
        else:
            apart.append(table)
    batch = joined(batches) if batches else searched[0].sampled.batch[:0]
    return batch, pd.concat(tables + apart, ignore_index=True)[COLUMNS]


def _causes(
    features: Features, rules: Sequence[Rule], trials: Trials
) -> tuple[Tensor, Int[Tensor, " batch"]]:
    """The first rule that one of an input's wrong answers meets, or `len(rules)`; and that answer."""
    batch = annotated(trials.task, trials.batch) if rules else trials.batch
    met = [meets(features, rule.conditions, batch) & trials.wrong for rule in rules]
    first = torch.stack([*met, trials.wrong], 1).flatten(1).byte().argmax(1)
    return first // batch.targets.shape[1], first % batch.targets.shape[1]


def _shrunk(
    subject: Subject, features: Features, rules: Sequence[Rule], one: Searched, found: Trials, share: float
) -> Trials:
    """The simplest few of each cause, simplified further while they fail for the same cause."""
    if one.edits is None or found.batch.tokens.shape[1] != len(one.edits.alphabet):
        return found[:0]
    found = found[complexity(found.batch).argsort(stable=True)]
    causes = _causes(features, rules, found)[0]
    rows = torch.cat([(causes == cause).nonzero()[:_SHRUNK_OF_A_CAUSE, 0] for cause in causes.unique()])

    def holds(batch: Batch, starts: Tensor) -> Tensor:
        trials = Trials.of(subject, batch, found.task)
        return trials.fails & (_causes(features, rules, trials)[0] == causes[rows][starts])

    runs = subject.rows(share, found.batch.tokens.shape[1], least=64, most=128 * _MOST_ROUNDS)
    ends = Trials.of(subject, shrink(one.edits, found.batch[rows], holds, runs), found.task)
    return ends[ends.fails]


def _still_fail(subject: Subject, batch: Batch, has_label: bool) -> bool:
    """Whether the inputs, padded to one length, keep their right answers and the model's mistakes."""
    if has_label:
        both = joined([batch, labelled(subject.task, batch.tokens, batch.mask)])
        if not torch.equal(*both.targets.chunk(2)):
            return False
    try:
        return bool(((subject.answers(batch) != batch.targets) & (batch.targets != UNSCORED)).any(1).all())
    except ValueError:
        return False


def _table(features: Features, rules: Sequence[Rule], trials: Trials) -> pd.DataFrame:
    task: Task = trials.task
    causes, outputs = _causes(features, rules, trials)
    at = partial(torch.gather, dim=1, index=outputs[:, None])
    places = at(real_tokens(trials.batch).cumsum(1) - 1)[:, 0] if is_aligned(trials.batch) else outputs
    columns = {
        "cause": [(*(rule.text for rule in rules), OTHER)[cause] for cause in causes],
        "input": task.decode(trials.batch),
        "position": places.numpy(),
        "right": [task.name_class(int(number)) for number in at(trials.batch.targets)],
        "answer": [task.name_class(int(number)) for number in at(trials.answers)],
        "mistakes": trials.wrong.sum(1).numpy(),
    }
    return pd.DataFrame(columns)
