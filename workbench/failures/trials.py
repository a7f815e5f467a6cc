"""Inputs with a model's answers to them, and how near each came to being wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from probes.hooks.running import default_batch_size
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

_TINY, _SHORT = 1e-9, 16


def real_tokens(batch: Batch) -> Bool[Tensor, "batch pos"]:
    return torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask.bool()


def marked_first(marks: Bool[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The order of positions that moves the unmarked ones, such as padding, to the right."""
    return (~marks).byte().argsort(dim=1, stable=True)


def is_aligned(batch: Batch) -> bool:
    """Whether there is a target at each position."""
    return batch.targets.shape == batch.tokens.shape


def typical(subject: Subject, task: Task, stream: int) -> Batch:
    """Enough samples to show what the task's inputs have in common."""
    width = subject.sample(2, stream, task).tokens.shape[1]
    return subject.sample(min(2048, max(64, 2**18 // width)), stream, task)


def has_flat_targets(task: Task) -> bool:
    """Whether a classifier's task gives its one target without an axis for it."""
    return task.sample(2, device="cpu").targets.ndim == 1


def widened(values: Tensor, width: int, fill: float) -> Tensor:
    """Padded or cut, on the right."""
    return pad(values, (0, width - values.shape[1]), value=fill)


def joined(batches: Sequence[Batch]) -> Batch:
    """One batch, padded on the right, and without latents."""
    width, outputs = (max(getattr(b, name).shape[1] for b in batches) for name in ("tokens", "targets"))
    mask = torch.cat([widened(real_tokens(b), width, False) for b in batches])
    return Batch(
        torch.cat([widened(b.tokens, width, 0) for b in batches]),
        torch.cat([widened(b.targets, outputs, UNSCORED) for b in batches]),
        mask=None if mask.all() and all(b.mask is None for b in batches) else mask,
    )


def distinct_rows(batch: Batch) -> Int[Tensor, " row"]:
    """The first of each different input. Padding makes no difference."""
    real = real_tokens(batch)
    tokens = batch.tokens.long().where(real, -1).gather(1, marked_first(real))
    return _first_of_each(tokens)[0].sort().values


def _first_of_each(table: Int[Tensor, "row column"]) -> tuple[Tensor, Tensor]:
    """The first of each different row, and which of those each row is."""
    rows = np.ascontiguousarray(table.long().numpy()).view(f"V{8 * table.shape[1]}")[:, 0]
    _, first, which = np.unique(rows, return_index=True, return_inverse=True)
    return torch.tensor(first), torch.tensor(which)


@dataclass(frozen=True, eq=False)
class Trials:
    """A margin is the right answer's lead in logits, at the input's weakest answer: negative if it fails."""

    task: Task
    batch: Batch
    answers: Int[Tensor, "batch out"]
    margins: Float[Tensor, " batch"]

    @classmethod
    def of(cls, subject: Subject, batch: Batch, task: Task) -> "Trials":
        # Short inputs repeat. Each need run only once, unless the task's `forward` reads more than tokens.
        if batch.tokens.shape[1] <= _SHORT and type(task).forward is Task.forward:
            first, which = _first_of_each(torch.cat([batch.tokens, real_tokens(batch), batch.targets], 1))
            if len(first) < len(batch):
                once = cls.of(subject, batch[first], task)
                return cls(task, batch, once.answers[which], once.margins[which])
        rows = 8 * default_batch_size(subject.model, batch.tokens.shape[1])
        parts = [_leads(subject, batch[at : at + rows], task) for at in range(0, len(batch), rows)]
        answers, margins = (torch.cat(column) for column in zip(*parts, strict=True))
        # A scratchpad's answers are those of the logits until its first mistake. A user's may be anything.
        rerun = (margins <= 0) | (not type(task).answer.__module__.startswith("workbench."))
        if not task._answers_by_logits and rerun.any():
            answers[rerun] = subject.answers(batch[rerun], task)
        fails = ((answers != batch.targets) & (batch.targets != UNSCORED)).any(1)
        return cls(task, batch, answers, margins.clamp(max=-_TINY).where(fails, margins.clamp(min=_TINY)))

    @classmethod
    def joined(cls, parts: Sequence["Trials"]) -> "Trials":
        """Of one task."""
        batch = joined([part.batch for part in parts])
        answers = torch.cat([widened(part.answers, batch.targets.shape[1], 0) for part in parts])
        if len({part.batch.tokens.shape[1] for part in parts}) == 1:
            shared = [name for name in parts[0].batch.latents if all(name in p.batch.latents for p in parts)]
            columns = {name: [part.batch.latents[name] for part in parts] for name in shared}
            batch = replace(batch, latents={name: torch.cat(column) for name, column in columns.items()})
        return cls(parts[0].task, batch, answers, torch.cat([part.margins for part in parts]))

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, rows: slice | Tensor) -> "Trials":
        return Trials(self.task, self.batch[rows], self.answers[rows], self.margins[rows])

    @cached_property
    def scored(self) -> Bool[Tensor, "batch out"]:
        return self.batch.targets != UNSCORED

    @property
    def wrong(self) -> Bool[Tensor, "batch out"]:
        return (self.answers != self.batch.targets) & self.scored

    @property
    def fails(self) -> Bool[Tensor, " batch"]:
        return self.margins < 0

    def distinct(self) -> "Trials":
        return self[distinct_rows(self.batch)] if len(self) else self

    def weakest(self, n: int) -> "Trials":
        """Failures as they come, so that the grossest do not crowd out the rest; then the nearest misses."""
        return self[self.margins.clamp(min=0).argsort(stable=True)[: 4 * n]].distinct()[:n]


def _leads(subject: Subject, batch: Batch, task: Task) -> tuple[Tensor, Tensor]:
    scored, logits = batch.targets != UNSCORED, subject.logits(batch, task)
    if logits.shape[:-1] != scored.shape:
        # Only the task's own `answer` can read these.
        return batch.targets.long().clone(), torch.ones(len(batch))
    # A varied task may have answers past the model's classes.
    chosen = pad(logits[scored].float(), (0, 1), value=-torch.inf)
    truth = batch.targets[scored].long().clamp(max=chosen.shape[1] - 1)[:, None]
    leads = chosen.gather(1, truth)[:, 0] - chosen.scatter(1, truth, -torch.inf).amax(1)
    margins = torch.full(scored.shape, torch.inf).masked_scatter(scored, leads.nan_to_num(0, 1e9, -1e9))
    answers = batch.targets.long().masked_scatter(scored, chosen.argmax(1))
    return answers, margins.amin(1)
