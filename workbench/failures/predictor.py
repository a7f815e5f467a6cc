"""Trees that give a model's answers, wrong ones included, from plain facts about the input."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from threadpoolctl import threadpool_limits
from torch import Tensor

from workbench.errors import InputError
from workbench.failures.editing import Edits, annotated, labelled
from workbench.failures.features import Features
from workbench.failures.trials import Trials, has_flat_targets, is_aligned, marked_first, real_tokens, widened
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task
from workbench.threads import free_threads

_STREAM, _SHARE, _MOST_ANSWERS, _HELD_OUT, _TOKENS_AT_ONCE = 131, 0.3, 300_000, 10, 2**17


class Match(NamedTuple):
    """`matched`: the model's wrong answers that were predicted. `real`: predicted mistakes that it makes."""

    matched: float
    real: float

    @classmethod
    def of(cls, truth: Tensor, answers: Tensor, predicted: Tensor) -> Self:
        wrong, expected = ((given != truth) & (truth != UNSCORED) for given in (answers, predicted))
        return cls(
            float((predicted == answers)[wrong].double().mean()), float(wrong[expected].double().mean())
        )


@dataclass(frozen=True, eq=False)
class Predictor:
    """It holds recorded answers, and no model. The trees are fitted on first use."""

    task: Task
    features: Features
    recorded: tuple[Trials, ...]

    @classmethod
    def of(cls, subject: Subject, samples: Sequence[Trials], features: Features) -> Self:
        """To samples of the task and its shifts, add inputs of each length with random token odds."""
        tasks = {trials.batch.tokens.shape[1]: trials.task for trials in reversed(samples)}
        recorded, others = list(samples), max(1, len(tasks) - 1)
        for width, task in tasks.items():
            share = _SHARE if width == subject.width else _SHARE / 2 / others
            if edits := Edits.of(subject, task, _STREAM):
                batch = edits.reweighted(subject.rows(share, width, least=32, most=16_384))
                recorded += [Trials.of(subject, annotated(task, batch), task)] if len(batch) else []
        return cls(subject.task, features, tuple(recorded))

    @cached_property
    def longest(self) -> int:
        """The most tokens in a recorded input."""
        return max(int(real_tokens(trials.batch).sum(1).max()) for trials in self.recorded)

    def __call__(self, tokens: Tensor, mask: Tensor | None = None) -> Int[Tensor, "batch out"]:
        """Lined up with a batch's targets, and -100 where nothing is scored."""
        tokens = torch.atleast_2d(torch.as_tensor(tokens))
        if tokens.ndim != 2 or tokens.is_floating_point() or not tokens.numel():
            raise InputError(f"tokens must be whole numbers of shape [batch, pos], not {list(tokens.shape)}")
        if mask is not None and torch.as_tensor(mask).numel() != tokens.numel():
            raise InputError(f"the mask must have the shape of the tokens, {list(tokens.shape)}")
        mask = None if mask is None else torch.as_tensor(mask).cpu().bool().view_as(tokens)
        given = Batch(tokens.cpu().long(), tokens.cpu(), mask=mask)
        real = real_tokens(given)
        if ((given.tokens < 0) | (given.tokens >= len(self.task.vocab)))[real].any():
            raise InputError(f"tokens must be from 0 to {len(self.task.vocab) - 1}")
        # Many a `label` takes the padding to be on the right.
        order = marked_first(real)
        closed_up = Batch(
            given.tokens.gather(1, order), tokens, mask=None if mask is None else mask.gather(1, order)
        )
        answers = self.answers(batch := self._labelled(closed_up))
        if has_flat_targets(self.task):
            return answers[:, 0].to(tokens.device)
        return (answers.scatter(1, order, answers) if is_aligned(batch) else answers).to(tokens.device)

    def chances(self, batch: Batch) -> Float[Tensor, " answer"]:
        """That each scored answer of an annotated batch is wrong."""
        return torch.cat([torch.from_numpy(self._trees.risk(x)) for x in self._facts(batch)])

    @cached_property
    def match(self) -> Match:
        """On the tenth of the recorded inputs that the trees were not fitted to."""
        parts = [trials[::_HELD_OUT] for trials in self.recorded]
        columns = [(part.batch.targets, part.answers, self.answers(part.batch)) for part in parts]
        return Match.of(*(torch.cat([x.flatten() for x in column]) for column in zip(*columns, strict=True)))

    def _labelled(self, given: Batch) -> Batch:
        """By the task, or by the shift that allows the most inputs. The others are left unscored."""
        tokens, width = given.tokens.where(real_tokens(given), 0), given.tokens.shape[1]
        options = []
        for trials in sorted(self.recorded, key=lambda trials: trials.batch.tokens.shape[1] != width):
            batch = labelled(trials.task, tokens, given.mask)
            options.append((int((batch.targets != UNSCORED).any(1).sum()), trials.task, batch))
            if options[-1][0] == len(batch):
                break
        allowed, task, batch = max(options, key=lambda option: option[0])
        if not allowed:
            raise InputError(f"{type(self.task).__name__} and its shifts allow none of these inputs")
        if is_aligned(batch):
            mask = widened(real_tokens(batch), width, False)
            batch = Batch(widened(batch.tokens, width, 0), widened(batch.targets, width, UNSCORED), mask=mask)
        return annotated(task, batch)

    def _facts(self, batch: Batch) -> list[np.ndarray]:
        rows = max(1, _TOKENS_AT_ONCE // batch.tokens.shape[1])
        parts = (batch[at : at + rows] for at in range(0, len(batch), rows))
        return [self.features(part, part.targets != UNSCORED)[1] for part in parts]

    def answers(self, batch: Batch) -> Int[Tensor, "batch out"]:
        """For a batch that has its right answers and its latents."""
        if (length := int(real_tokens(batch).sum(1).max())) > self.longest:
            checked = f"the model's answers were recorded up to {self.longest} tokens"
            warnings.warn(f"{checked}, so those predicted for {length} are unchecked", stacklevel=4)
        scored, facts = batch.targets != UNSCORED, np.concatenate(self._facts(batch))
        answers = self._trees.answers(facts, batch.targets[scored].long().numpy())
        return batch.targets.long().masked_scatter(scored, torch.from_numpy(answers))

    @cached_property
    def _trees(self) -> "_Trees":
        most = _even_share([int(trials.scored.sum()) for trials in self.recorded], _MOST_ANSWERS)
        parts = [trials[torch.arange(len(trials)) % _HELD_OUT > 0] for trials in self.recorded]
        parts = [part[part.scored.sum(1).cumsum(0) <= most] for part in parts]
        facts = np.concatenate([x for part in parts for x in self._facts(part.batch)])
        answers = torch.cat([part.answers[part.scored] for part in parts]).numpy()
        return _Trees.of(facts, torch.cat([part.wrong[part.scored] for part in parts]).numpy(), answers)


def _even_share(sizes: list[int], total: int) -> int:
    """The cap on each size that brings their sum to the total."""
    ordered = np.sort(sizes)
    return int(((total - np.cumsum(ordered) + ordered) // np.arange(len(sizes), 0, -1)).max())


@contextmanager
def _torchs_threads() -> Iterator[None]:
    """scikit-learn would use every core, free or not."""
    with free_threads(), threadpool_limits(torch.get_num_threads(), "openmp"):
        yield


@dataclass(frozen=True, eq=False)
class _Trees:
    """Boosted trees say whether an answer is wrong, and a forest says which wrong answer it is."""

    whether: Any
    which: Any
    rate: float

    @classmethod
    def of(cls, facts: np.ndarray, wrong: Bool[np.ndarray, " answer"], answers: np.ndarray) -> Self:
        from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier

        if not wrong.any():
            return cls(None, None, 0.0)
        whether = HistGradientBoostingClassifier(
            learning_rate=0.3, max_iter=80, max_leaf_nodes=127, l2_regularization=1, early_stopping=False
        )
        # Each leaf holds a number for each class.
        leaves = max(64, 2**18 // len(np.unique(answers[wrong])))
        which = ExtraTreesClassifier(8, max_features=0.5, min_samples_leaf=2, max_leaf_nodes=leaves)
        whether.random_state = which.random_state = 0
        # The forest warns of many classes among few rows, which is usual here.
        with warnings.catch_warnings(action="ignore", category=UserWarning), _torchs_threads():
            which.fit(facts[wrong], answers[wrong])
            return cls(None if wrong.all() else whether.fit(facts, wrong), which, float(wrong.mean()))

    def risk(self, facts: np.ndarray) -> np.ndarray:
        if self.whether is None:
            return np.full(len(facts), self.rate)
        with _torchs_threads():
            return np.asarray(self.whether.predict_proba(facts)[:, 1])

    def answers(self, facts: np.ndarray, truth: np.ndarray) -> np.ndarray:
        rows, answers = self.risk(facts) > 0.5, truth.copy()
        if rows.any():
            votes = self.which.predict_proba(facts[rows]) - (self.which.classes_ == truth[rows, None])
            answers[rows] = self.which.classes_[votes.argmax(1)]
        return answers
