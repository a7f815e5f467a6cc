"""Changes to inputs that stay within what a task allows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.failures.trials import distinct_rows, joined, real_tokens, typical, widened
from workbench.models.fitting import longest_first, unreadable
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task, scored_targets

Tokens = Int[Tensor, "batch pos"]
_STREAM, _CHECKED, _SURELY_SEEN = 120, 64, 8


def labelled(task: Task, tokens: Tokens, mask: Tensor | None) -> Batch:
    """`task.relabel`, with the inputs on which it raises left unscored."""
    try:
        batch = task.relabel(tokens.clone(), None if mask is None else mask.clone())
        targets = scored_targets(batch).long()
        return replace(batch, targets=targets[:, None] if targets.ndim == 1 else targets)
    except Exception:
        # A user's `label` was written for sound inputs, and may fail in any way on others.
        if len(tokens) == 1:
            return Batch(tokens, torch.full((1, 1), UNSCORED))
    halves = slice(len(tokens) // 2), slice(len(tokens) // 2, None)
    return joined([labelled(task, tokens[at], None if mask is None else mask[at]) for at in halves])


def annotated(task: Task, batch: Batch) -> Batch:
    """With the task's variables, as far as `relabel` and `annotate` give them."""
    with suppress(Exception):
        return task._annotated(replace(batch, latents=task.relabel(batch.tokens.clone(), batch.mask).latents))
    return batch


def why_no_edits(subject: Subject, task: Task) -> str | None:
    name = type(task).__name__
    if type(task).label is Task.label and type(task).relabel is Task.relabel:
        return f"{name} has no `label(tokens, mask)` method"
    drawn = subject.sample(_CHECKED, _STREAM, task)
    both = joined([drawn, labelled(task, drawn.tokens, drawn.mask)])
    tokens = both.tokens.where(real_tokens(both), -1)
    if not (torch.equal(*tokens.chunk(2)) and torch.equal(*both.targets.chunk(2))):
        return f"`{name}.label(tokens, mask)` does not give back the tokens and targets of the task's samples"
    if unreadable(subject.model, task, longest_first(joined([drawn]))[:2]):
        return f"{name} cannot run the model on tokens and a mask alone"
    return None


@dataclass(frozen=True, eq=False)
class Edits:
    """An edited input is allowed if `relabel` scores it, and it keeps the frame that all samples share.

    The frame is the lengths, the tokens that a position can hold, and those, such as a separator, of which
    every input has the same number. It is checked here because many a `label` takes it for granted.
    """

    task: Task
    samples: Batch
    alphabet: Bool[Tensor, "pos token"]
    markers: Int[Tensor, " marker"]
    lengths: Int[Tensor, " length"]
    generator: torch.Generator

    @classmethod
    def of(cls, subject: Subject, task: Task, stream: int = 0) -> Self | None:
        """None if the task cannot label edited inputs."""
        if why_no_edits(subject, task):
            return None
        samples = typical(subject, task, _STREAM)
        tokens, real = samples.tokens.long(), real_tokens(samples)
        seen = torch.zeros(tokens.shape[1], len(task.vocab)).scatter_add(1, tokens.T, real.T.float())
        varies = (seen > 0).sum(1, keepdim=True) > 1
        frequency = (seen * varies).sum(0) / (seen * varies).sum().clamp(min=1)
        by_chance = varies & (frequency > 0) & (seen.sum(1, keepdim=True) * frequency < _SURELY_SEEN)
        first = tokens[0, real[0]].unique()
        counts = _counts(samples, first)
        generator = torch.Generator().manual_seed(subject.seed_for(_STREAM) + 2**20 * stream)
        markers, lengths = first[(counts == counts[0]).all(0)], real.sum(1).unique()
        return cls(task, samples, (seen > 0) | by_chance, markers, lengths, generator)

    def chance(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def places(self, batch: Batch) -> Int[Tensor, "batch 1"]:
        """A random position of each input, among those that can hold more than one token."""
        free = real_tokens(batch) & (self.alphabet.sum(1) > 1)
        return (self.chance(*free.shape) + free).argmax(1, keepdim=True)

    def mutated(self, batch: Batch) -> tuple[Batch, Bool[Tensor, " batch"]]:
        """Each input with one random edit, and whether that gave another allowed input."""
        tokens, n = batch.tokens, len(batch)
        here, there, place = self.places(batch), self.places(batch), torch.arange(tokens.shape[1])
        old, other = tokens.gather(1, here), tokens.gather(1, there)
        new = (self.chance(n, len(self.task.vocab)) + self.alphabet[here[:, 0]]).argmax(1, keepdim=True)
        new, run = new.to(tokens.dtype), self.run_from(here)
        donor = self.samples.tokens[torch.randint(len(self.samples), (n,), generator=self.generator)]
        moves = [
            tokens.scatter(1, here, new),
            tokens.scatter(1, here, new),
            # Tokens that are next in number are often next in value.
            tokens.scatter(1, here, (old + (self.chance(n, 1) - 0.5).sign().to(old)) % len(self.task.vocab)),
            tokens.scatter(1, here, other),
            tokens.scatter(1, here, other).scatter(1, there, old),
            # Renaming a value everywhere keeps which positions are equal.
            new.where(tokens == old, tokens),
            donor.where(run, tokens),
            new.where(run & self.alphabet[place, new.long()], tokens),
        ]
        return self.applied(batch, self.any_of(moves), batch.mask)

    def run_from(self, start: Int[Tensor, "batch 1"]) -> Bool[Tensor, "batch pos"]:
        """A stretch of positions, as likely to be 1 or 2 long as 8 to 16."""
        width = len(self.alphabet)
        after = torch.arange(width) - start
        return (after >= 0) & (after < width ** self.chance(len(start), 1))

    def any_of(self, moves: list[Tensor]) -> Tensor:
        n = len(moves[0])
        return torch.stack(moves)[torch.randint(len(moves), (n,), generator=self.generator), torch.arange(n)]

    def reweighted(self, n: int) -> Batch:
        """Up to n inputs, each drawn with token probabilities of its own."""
        start = self.samples[torch.arange(n) % len(self.samples)]
        size, free = len(self.task.vocab), ~torch.isin(start.tokens, self.markers)
        odds = (-(-self.chance(n, size)).log1p()) ** (0.5 + 1.5 * self.chance(n, 1)) + 1e-9
        odds = odds.index_fill(1, self.markers.long(), 1e-30)
        tokens = start.tokens.long()
        # Positions that can hold the same tokens are drawn together.
        for letters, columns in _groups(self.alphabet):
            drawn = torch.multinomial(odds * letters, len(columns), True, generator=self.generator)
            tokens = tokens.index_copy(1, columns, drawn)
        batch, is_allowed = self.applied(start, tokens.to(start.tokens).where(free, start.tokens), start.mask)
        return batch[is_allowed]

    def everything(self, most: int) -> Batch | None:
        """Every allowed input, if they have one length and the frame leaves at most this many."""
        sizes = self.alphabet.sum(1)
        if not real_tokens(self.samples).all() or sizes.double().prod() > most:
            return None
        tokens = torch.cartesian_prod(*(row.nonzero()[:, 0] for row in self.alphabet)).view(-1, len(sizes))
        mask = None if self.samples.mask is None else torch.ones_like(tokens, dtype=torch.bool)
        batch, is_allowed = self._checked(tokens.to(self.samples.tokens), mask)
        return batch[is_allowed][distinct_rows(batch[is_allowed])]

    def applied(
        self, old: Batch, tokens: Tokens, mask: Tensor | None
    ) -> tuple[Batch, Bool[Tensor, " batch"]]:
        """The edited inputs with their answers, or the old ones where an edit is not allowed."""
        real = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
        new, is_allowed = self._checked(tokens.where(real, old.tokens), mask)
        changed = (new.tokens.where(real_tokens(new), -1) != old.tokens.where(real_tokens(old), -1)).any(1)
        return chosen(is_allowed & changed, new, old), is_allowed & changed

    def _checked(self, tokens: Tokens, mask: Tensor | None) -> tuple[Batch, Bool[Tensor, " batch"]]:
        width, like = tokens.shape[1], self.samples
        framed = self._is_framed(Batch(tokens, tokens, mask=mask))
        # The task is shown only inputs in the frame: the first sample stands in for the others.
        tokens = tokens.where(framed[:, None], like.tokens[0])
        mask = None if mask is None else mask.where(framed[:, None], real_tokens(like)[0])
        batch = labelled(self.task, tokens, mask)
        real = real_tokens(batch)
        fitted = Batch(
            widened(batch.tokens, width, 0).to(like.tokens),
            widened(batch.targets, like.targets.shape[1], UNSCORED),
            mask=None if like.mask is None else widened(real, width, False),
        )
        fits = torch.isin(real.sum(1), self.lengths) & ~real[:, width:].any(1)
        answered = (fitted.targets != UNSCORED).any(1) & (fitted.targets < self.task.n_classes).all(1)
        return fitted, framed & fits & answered

    def _is_framed(self, batch: Batch) -> Bool[Tensor, " batch"]:
        held = self.alphabet[torch.arange(len(self.alphabet)), batch.tokens.long()] | ~real_tokens(batch)
        marked = _counts(batch, self.markers) == _counts(self.samples[:1], self.markers)
        return held.all(1) & marked.all(1)


def chosen(rows: Bool[Tensor, " batch"], new: Batch, old: Batch) -> Batch:
    """`new` in these rows, and `old` in the others."""
    mask = None if old.mask is None else real_tokens(new).where(rows[:, None], old.mask.bool())
    tokens, targets = (getattr(new, x).where(rows[:, None], getattr(old, x)) for x in ("tokens", "targets"))
    return Batch(tokens, targets, mask=mask)


def _counts(batch: Batch, of: Int[Tensor, " token"]) -> Int[Tensor, "batch token"]:
    return ((batch.tokens[..., None] == of) & real_tokens(batch)[..., None]).sum(1)


def _groups(alphabet: Bool[Tensor, "pos token"]) -> list[tuple[Tensor, Tensor]]:
    kinds, which = alphabet.unique(dim=0, return_inverse=True)
    return [(kind, (which == n).nonzero()[:, 0]) for n, kind in enumerate(kinds) if kind.any()]
