"""Train the directions of an alignment search, and choose their number."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from probes import intervals
from probes.causal.interchange import Interchange, Rows, Step, projection
from probes.hooks.positions import take
from probes.hooks.running import IGNORE, moved

_MOST_RANK, _MOST_STEPS, _BATCH, _SURVEYED, _VALIDATED = 64, 300, 64, 512, 256
_RATE, _CHECK_EVERY, _PATIENCE, _PERFECT, _CLOSE = 0.05, 10, 3, 0.995, 0.02
_UNREAD, _IDLE, _FEW, _SLIMMER = 1e-3, 1e-2, 20, 0.2


@dataclass(frozen=True, eq=False)
class Goal:
    """What the swap should do, and the split of the pairs. `shuffle` gives each pair another's source."""

    targets: Int[Tensor, "pair out"]
    changes: Bool[Tensor, "pair out"]
    stays: Bool[Tensor, "pair out"]
    on_device: tuple[Tensor, Tensor]
    train: Rows
    validation: Rows
    test: Rows
    shuffle: Rows

    @classmethod
    def of(cls, targets: Tensor, before: Tensor, seed: int, device: torch.device) -> "Goal":
        generator, scored = torch.Generator().manual_seed(seed), targets != IGNORE
        changes, stays = scored & (targets != before), scored & (targets == before)
        rows = torch.randperm(len(targets), generator=generator)
        rows = rows[scored.any(1)[rows]]
        shuffle = torch.arange(len(targets)).index_copy(0, rows, rows.roll(1))
        # Dealt in turn, so that each part has its share of the pairs that should change.
        turn = torch.empty_like(rows)
        turn[changes.any(1)[rows].byte().argsort(stable=True)] = torch.arange(len(rows)) % 4
        train = torch.cat([rows[turn > 1], rows[turn == 1][_VALIDATED:]])
        # The two kinds of answer weigh the same, unless there are too few that stay to learn from.
        weights = changes / changes.sum() + stays / max(stays.sum(), changes.sum() / 4)
        there = moved(targets, device), moved(weights * len(rows), device)
        return cls(targets, changes, stays, there, train, rows[turn == 1][:_VALIDATED], rows[turn == 0], shuffle)

    def loss(self, logits: Tensor, rows: Rows) -> Tensor:
        targets, weights = (x[rows].flatten() for x in self.on_device)
        return (functional.cross_entropy(logits.flatten(0, 1), targets, reduction="none") * weights).sum()

    def run(self, pairs: Interchange, rows: Rows, step: Step) -> tuple[Int[Tensor, "pair out"], float, float]:
        """The answers under a swap, which are -100 in the other rows; the loss; and `Fit.margin`."""
        answers = torch.full_like(self.on_device[0], IGNORE)
        leads, loss = pairs.own.new_zeros(answers.shape), pairs.own.new_zeros(())
        for piece in pairs.pieces(rows):
            logits, wanted = pairs.logits(piece, step), self.on_device[0][piece].clamp(min=0)[..., None]
            answers[piece], loss = logits.argmax(-1), loss + self.loss(logits, piece)
            leads[piece] = logits.gather(2, wanted)[..., 0] - logits.scatter(2, wanted, -math.inf).amax(2)
        if math.isnan(mean := float(loss) / len(rows)):
            raise ValueError("the model's output holds NaN")
        lead, usual = (x[rows][self.changes[rows]].mean() for x in (leads.cpu(), pairs.margins))
        return answers.cpu(), mean, float((lead / usual).nan_to_num(0).clamp(0, 1))

    def scores(self, answers: Int[Tensor, "pair out"]) -> dict[str, Any]:
        """`score` is the lower of `accuracy` and `kept`, and `least` the low end of its interval."""
        moves, keeps = (
            intervals.proportion((x & (answers == self.targets)).sum(1).numpy(), x.sum(1).numpy())
            for x in (self.changes & (answers != IGNORE), self.stays & (answers != IGNORE))
        )
        worse = keeps if self.stays.any(1).sum() >= 4 * _FEW and keeps.value < moves.value else moves
        told = dict(zip(("accuracy", "low", "high"), moves, strict=True))
        return told | {"kept": keeps.value, "score": worse.value, "least": worse.low}


@dataclass(frozen=True, eq=False)
class Fit:
    """Scores on the validation pairs. `margin` is the target's lead, as a share of the intact answer's.

    Swapping most of a variable may already tip every answer, and only the margin shows that some is missing.
    """

    directions: Float[Tensor, "rank width"]
    score: float
    loss: float
    margin: float
    steps: int = 0

    def reaches(self, score: float, margin: float = 1) -> bool:
        return self.score >= score and self.margin >= margin - _SLIMMER


class Learner:
    """Directions are kept on the CPU, where every device's QR is."""

    def __init__(self, pairs: Interchange, goal: Goal, seed: int) -> None:
        self.pairs, self.goal, self.generator = pairs, goal, torch.Generator().manual_seed(seed)

    def _gradient(self, rows: Rows, step: Step, leaf: Tensor) -> Tensor:
        with torch.enable_grad():
            loss = self.goal.loss(self.pairs.logits(rows, step), rows)
        if not loss.requires_grad:
            raise ValueError("no gradient reaches the site: the model's forward must not use no_grad or detach")
        return torch.autograd.grad(loss, leaf, materialize_grads=True)[0]

    @cached_property
    def _survey(self) -> tuple[Float[Tensor, "axis width"], Float[Tensor, "axis axis"]]:
        """The axes to search among, and the best directions to first order, best first.

        A free search can join a part that varies and is never read to one that is read and never varies
        (Makelov et al. 2024). So it gets only what is both: of the differences between source and base, the
        part in the span of the gradients, and of that, the principal axes that move the loss.
        """
        pairs, gradients, gaps = self.pairs, [], []
        # A saturated softmax hides a gradient at both ends, and shows it somewhere in between.
        way = moved(torch.rand(len(pairs.marks), 1, 1, generator=self.generator), pairs.marks.device)
        for rows in pairs.pieces(self.goal.train[:_SURVEYED]):
            nudge = pairs.own.new_zeros(*pairs.marks[rows].shape, pairs.own.shape[2]).requires_grad_()
            slope = self._gradient(rows, lambda gap, at: way[rows] * gap + nudge[:, at], nudge)  # noqa: B023
            filled = pairs.filled[rows][..., None]
            gradients.append((take(slope, pairs.places[rows]) * filled).flatten(0, 1))
            gaps.append(((pairs.donated[rows] - pairs.own[rows]) * filled).flatten(0, 1))
        slope, gap = (torch.cat(parts).cpu().double().nan_to_num(0, 0, 0) for parts in (gradients, gaps))
        # A few pairs on a cliff would otherwise decide everything.
        sizes = slope.norm(dim=1, keepdim=True)
        slope = slope / sizes.clamp(min=sizes[sizes > 0].median().nan_to_num(1))
        power, read = torch.linalg.eigh(slope.T @ slope)
        read = read[:, power >= _UNREAD**2 * power[-1]]
        axes = read @ torch.linalg.eigh((gap @ read).T @ (gap @ read))[1]
        influence = (gap @ axes).norm(dim=0) * (slope @ axes).norm(dim=0)
        axes = axes[:, influence >= _IDLE * influence.max()]
        gain = -(slope @ axes).T @ (gap @ axes)
        return axes.T.float(), torch.linalg.eigh(gain + gain.T)[1].T.flip(0).float()

    def _checked(self, directions: Tensor, rows: Rows) -> Fit:
        answers, *rest = self.goal.run(self.pairs, rows, projection(moved(directions, self.pairs.marks.device)))
        return Fit(directions, self.goal.scores(answers)["score"], *rest)

    def test(self, fit: Fit) -> dict[str, Any]:
        step = projection(moved(fit.directions, self.pairs.marks.device))
        return self.goal.scores(self.goal.run(self.pairs, self.goal.test, step)[0])

    def fit(self, rank: int, steps: int) -> Fit:
        """Train from the first-order solution, until the swap is perfect or stops improving."""
        (axes, start), goal = self._survey, self.goal
        free = start[:rank].clone().requires_grad_()
        optimiser = torch.optim.Adam([free], _RATE, betas=(0.8, 0.95))

        def directions() -> Tensor:
            return torch.linalg.qr(free.T)[0].T @ axes

        best, stale, done = self._checked(directions(), goal.validation), 0, 0
        lowest = best.loss
        while done + _CHECK_EVERY <= min(steps, _MOST_STEPS) and stale < _PATIENCE and len(free) < len(axes):
            if best.reaches(_PERFECT) and self._checked(best.directions, goal.train[:_VALIDATED]).reaches(_PERFECT):
                break
            for _ in range(_CHECK_EVERY):
                with torch.enable_grad():
                    step = projection(directions().to(self.pairs.marks.device))
                rows = goal.train[torch.randperm(len(goal.train), generator=self.generator)[:_BATCH]]
                free.grad = sum(self._gradient(piece, step, free) for piece in self.pairs.pieces(rows))
                optimiser.step()
            now, done = self._checked(directions(), goal.validation), done + _CHECK_EVERY
            stale = 0 if now.loss < 0.95 * lowest or now.score > best.score + _CLOSE else stale + 1
            optimiser.param_groups[0]["lr"] /= 2 if stale else 1
            best, lowest = max(best, now, key=lambda fit: (fit.score, -fit.loss)), min(lowest, now.loss)
        return replace(best, steps=done)

    def search(self, rank: int | None, steps: int) -> tuple[list[Fit], Fit]:
        """Every rank that was tried, and the smallest that does about as well as the best."""
        most, fits = min(_MOST_RANK, len(self._survey[0])), dict[int, Fit]()
        n_pairs = int(self.goal.changes[self.goal.validation].any(1).sum())
        if rank is not None:
            return [fit := self.fit(rank, steps)], fit
        rank = 1
        while rank not in fits:
            fits[rank] = self.fit(rank, steps - sum(fit.steps for fit in fits.values()))
            tried, top = sorted(fits), max(fit.score for fit in fits.values())
            slack = max(_CLOSE, math.sqrt(top * (1 - top) / n_pairs))
            widest = max(fit.margin for fit in fits.values() if fit.score >= top - slack)
            best = next(k for k in tried if fits[k].reaches(top - slack, widest))
            done = any(fit.reaches(1 - _CLOSE) for fit in fits.values())
            below = max((k for k in tried if k < best), default=0)
            above = min((k for k in tried if k > best), default=best)
            improving = min(tried, key=lambda k: fits[k].loss) in tried[-2:]
            if not done and tried[-1] < most and improving:
                rank = min(2 * tried[-1], most)
            elif best - below > 1:
                rank = (below + best + 1) // 2
            elif not done:
                rank = (best + above) // 2
        return [fits[k] for k in tried], fits[best]
