"""Sequences to fit on and unseen ones to score on, and how a model's answers to them are scored."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes.intervals import proportion
from workbench.binding.corpus import DIGITS, Split
from workbench.binding.task import Binding
from workbench.errors import InputError, Unsupported
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

FITTED_SEQUENCES, TEST_SEQUENCES = 10_000, 2_000
# Below this, a test sequence could hold a role that the fit has not seen.
_LEAST_EFFORT = 0.2


def require_splits(task: Binding) -> None:
    """A subclass may change the answers in `label`. The fits know only the splits' own sequences."""
    name = type(task).__name__
    own, plain = task.sample(256, device="cpu"), Binding.draw(task, 256, torch.Generator().manual_seed(0))
    if not (own.tokens.equal(plain.tokens) and own.targets.equal(plain.targets)):
        raise Unsupported(f"{name} draws other sequences or answers than its splits and `label` give")
    if own.mask is None or own.targets.shape != own.tokens.shape or own.tokens.max() >= DIGITS:
        raise Unsupported(f"{name} does not give masked digits with one target for each")


def binding_subject(model: nn.Module, task: Task) -> Subject[Binding]:
    if not isinstance(task, Binding):
        raise InputError(f"this analysis needs a Binding task, not {type(task).__name__}")
    require_splits(task)
    return Subject.of(model, task)


def fit_and_test(subject: Subject[Binding]) -> tuple[Batch, Bool[Tensor, " batch"]]:
    """Training sequences and then test ones, and which are the test ones."""
    parts = _sequences(subject, "train", FITTED_SEQUENCES), _sequences(subject, "test", TEST_SEQUENCES)
    tokens, targets, mask = (
        torch.cat([vars(part)[x] for part in parts]) for x in ("tokens", "targets", "mask")
    )
    return Batch(tokens, targets, mask=mask), torch.arange(len(tokens)) >= len(parts[0])


def _sequences(subject: Subject[Binding], split: Split, n: int) -> Batch:
    """The split's first. Any seed but 0 shuffles within each length, so that the few short ones stay in."""
    pool = subject.task.sequences(split)
    rows, lengths = torch.arange(len(pool)), real(pool).sum(1)
    if subject.seed:
        shuffled = torch.randperm(len(pool), generator=torch.Generator().manual_seed(subject.seed))
        rows[lengths.argsort(stable=True)] = shuffled[lengths[shuffled].argsort(stable=True)]
    return pool[rows[: round(n * max(subject.effort, _LEAST_EFFORT))]]


def real(batch: Batch) -> Bool[Tensor, "batch pos"]:
    return torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask


def all_right(given: Int[Tensor, "batch out"], batch: Batch) -> Bool[Tensor, " batch"]:
    return ((given == batch.targets) | (batch.targets == UNSCORED)).all(1)


def with_interval(right: Bool[Tensor, " batch"]) -> dict[str, float]:
    """An accuracy over sequences and its 95% interval, as columns of a table."""
    hits = right.double().numpy()
    return dict(zip(("accuracy", "low", "high"), proportion(hits, np.ones_like(hits)), strict=True))
