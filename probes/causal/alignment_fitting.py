"""Train the directions of an alignment search, and choose their number."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import eigh, qr

from probes.causal.interchange import Goal, Interchange, Rows, Step, projection
from probes.hooks.positions import take
from probes.hooks.running import moved

_MOST_RANK, _MOST_STEPS, _BATCH, _SURVEYED = 64, 300, 64, 256
_RATE, _ROUND, _PATIENCE, _PERFECT, _CLOSE, _SLIMMER = 0.05, 10, 3, 0.995, 0.02, 0.2
_UNREAD, _FAINT, _IDLE = 1e-3, 0.2, 1e-2


@dataclass(frozen=True, eq=False)
class FittedDirections:
    """Directions with their `Goal.scores` on the validation pairs."""

    directions: Float[Tensor, "rank width"]
    score: float
    loss: float
    margin: float
    steps: int = 0

    def reaches(self, score: float, margin: float = 1) -> bool:
        """Swapping most of a variable may tip every answer; only the margin shows what is missing."""
        return self.score >= score and self.margin >= margin - _SLIMMER


class DirectionSearch:
    """The directions stay on the CPU, since not every device has QR."""

    def __init__(self, pairs: Interchange, goal: Goal, seed: int) -> None:
        self.pairs, self.goal, self.seed, self.cut_short = pairs, goal, seed, False
        self._generator = torch.Generator().manual_seed(seed)

    def _gradient(self, rows: Rows, step: Step, leaf: Tensor) -> Tensor:
        with torch.enable_grad():
            loss = self.goal.loss(self.pairs.logits(rows, step), rows)
        if not loss.requires_grad:
            raise ValueError(
                "no gradient reaches the site: the model's forward must not use no_grad or detach"
            )
        return torch.autograd.grad(loss, leaf, materialize_grads=True)[0]

    def _checked(self, directions: Tensor, rows: Rows) -> FittedDirections:
        scores = self.goal.scores(self.pairs, rows, directions)
        return FittedDirections(directions, scores["score"], scores["loss"], scores["margin"])

    @cached_property
    def _axes(self) -> tuple[Float[Tensor, "axis width"], list[Float[Tensor, "width width"]]]:
        """The basis to search in, and two starts: directions in the order of their gain to first order.

        A free search can join a part that varies and is never read to one that is read and never varies
        (Makelov et al. 2024). So this has only what is both: of the differences between source and base, the
        part in the span of the gradients, and of that, the principal axes that move the loss. The first
        start also leaves out what is read faintly, as a loud copy is through the scale of a norm.
        """
        pairs, slopes, gaps = self.pairs, [], []
        # A saturated softmax hides a gradient at both ends, and shows it somewhere in between.
        way = moved(torch.rand(len(pairs.marks), 1, 1, generator=self._generator), pairs.device)
        for rows in pairs.pieces(self.goal.train[: max(_SURVEYED, 4 * pairs.width)]):
            nudge = pairs.own.new_zeros(*pairs.marks[rows].shape, pairs.width).requires_grad_()
            slope = self._gradient(rows, lambda gap, at: way[rows] * gap + nudge[:, at], nudge)  # noqa: B023
            slopes.append(take(slope, pairs.places[rows]) * pairs.filled[rows][..., None])
            gaps.append((pairs.donated[rows] - pairs.own[rows]) * pairs.filled[rows][..., None])
        slope, gap = (torch.cat(x).flatten(0, 1).cpu().double().nan_to_num(0, 0, 0) for x in (slopes, gaps))
        # A few pairs on a cliff would otherwise decide everything.
        sizes = slope.norm(dim=1, keepdim=True)
        slope = slope / sizes.clamp(min=sizes[sizes > 0].median().nan_to_num(1))
        (power, basis), spread, kept, starts = eigh(slope.T @ slope), gap.T @ gap, [], []
        for least in (_FAINT, _UNREAD):
            read = basis[:, power >= least**2 * power[-1]]
            axes = read @ eigh(read.T @ spread @ read)[1]
            influence = (gap @ axes).norm(dim=0) * (slope @ axes).norm(dim=0)
            kept.append(axes := axes[:, influence >= _IDLE * influence.max()])
            loss, rest = (slope @ axes).T @ (gap @ axes), qr(axes, "complete")[0][:, axes.shape[1] :]
            # A rank that is asked for may be more than is needed. The stillest directions then fill it up.
            parts = axes @ eigh(loss + loss.T)[1], rest @ eigh(rest.T @ spread @ rest)[1]
            starts.append(torch.cat(parts, 1))
        both, sizes, _ = torch.linalg.svd(torch.cat(kept, 1), full_matrices=False)
        return both[:, sizes > _FAINT].T.float(), [start.T.float() for start in starts]

    def fit(self, rank: int, steps: int) -> FittedDirections:
        """Train from the first-order solution, until the swap is perfect or stops improving."""
        (axes, starts), pairs, goal, stale, done = self._axes, self.pairs, self.goal, 0, 0
        best = self._checked(starts[0][:rank], goal.validation)
        if not best.reaches(_PERFECT):
            best = min(best, self._checked(starts[1][:rank], goal.validation), key=lambda fit: fit.loss)
        free, lowest = (best.directions @ axes.T).requires_grad_(), best.loss
        optimiser = torch.optim.Adam([free], _RATE, betas=(0.8, 0.95))
        while rank < len(axes) and stale < _PATIENCE and done < _MOST_STEPS:
            if best.reaches(_PERFECT) and self._checked(best.directions, goal.train[:_SURVEYED]).reaches(
                _PERFECT
            ):
                break
            if done + _ROUND > steps:
                self.cut_short = True
                break
            for _ in range(_ROUND):
                with torch.enable_grad():
                    directions = qr(free.T)[0].T @ axes
                there = moved(directions.detach(), pairs.device).requires_grad_()
                rows = goal.train[torch.randperm(len(goal.train), generator=self._generator)[:_BATCH]]
                slope = torch.stack([self._gradient(x, projection(there), there) for x in pairs.pieces(rows)])
                free.grad = torch.autograd.grad(directions, free, slope.sum(0).cpu().nan_to_num(0, 0, 0))[0]
                optimiser.step()
            now, done = self._checked(qr(free.T)[0].T @ axes, goal.validation), done + _ROUND
            stale = 0 if now.loss < 0.95 * lowest or now.score > best.score + _CLOSE else stale + 1
            optimiser.param_groups[0]["lr"] /= 2 if stale else 1
            best, lowest = max(best, now, key=lambda fit: (fit.score, -fit.loss)), min(lowest, now.loss)
        return replace(best, steps=done)

    def search(self, rank: int | None, steps: int) -> tuple[list[FittedDirections], FittedDirections]:
        """Double the rank while that helps, then bisect. All fits, and the smallest near the best."""
        if rank is not None:
            return [fit := self.fit(rank, steps)], fit
        most, fits, rank = min(_MOST_RANK, len(self._axes[0])), dict[int, FittedDirections](), 1
        n_pairs = int(self.goal.changes[self.goal.validation].any(1).sum())
        while rank not in fits:
            fits[rank] = self.fit(rank, steps - sum(fit.steps for fit in fits.values()))
            tried, top = sorted(fits), max(fit.score for fit in fits.values())
            enough = top - max(_CLOSE, 2 * math.sqrt(top * (1 - top) / n_pairs))
            widest = max(fit.margin for fit in fits.values() if fit.score >= enough)
            best = next(k for k in tried if fits[k].reaches(enough, widest))
            below = max((k for k in tried if k < best), default=0)
            done = any(fit.reaches(1 - _CLOSE) for fit in fits.values())
            if not done and tried[-1] < most and min(tried, key=lambda k: fits[k].loss) in tried[-2:]:
                rank = min(2 * tried[-1], most)
            elif top >= 0.5 and best - below > 1:
                rank = (below + best + 1) // 2
            elif top >= 0.4 and not done:
                # A rank that is too high has to swap something else too, so the right one may lie between.
                rank = (best + min((k for k in tried if k > best), default=best)) // 2
        return [fits[k] for k in tried], fits[best]
