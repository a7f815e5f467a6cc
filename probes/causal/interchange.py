"""Pairs of inputs at one site, run and scored again and again with part of the source swapped in."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from probes import intervals
from probes.causal import resuming
from probes.causal.interventions import Editor
from probes.causal.subspaces import shift_within
from probes.hooks.padding import padding_of, sees_padding
from probes.hooks.positions import take
from probes.hooks.running import IGNORE, Feed, batches, default_batch_size, moved
from probes.precision import widened

Rows = Int[Tensor, " row"]
# From the source's activation minus the base's, and the positions that it covers, to what is added.
Step = Callable[[Tensor, slice], Tensor]
_VALIDATED, _FEW = 256, 80


def projection(directions: Float[Tensor, "rank width"]) -> Step:
    return lambda gap, _: gap @ directions.to(gap).T @ directions.to(gap)


class Interchange:
    """`own` and `donated` are the base's and the source's activations at the marked `places`, where `filled`.

    `answers` are the model's on both, and `margins` their lead on the base. Use it under `evaluating`.
    """

    def __init__(self, editor: Editor, feeds: tuple[Feed, Feed], marks: Tensor, size: int | None) -> None:
        self.editor, self.feed, self.marks, self.site = editor, feeds[0], marks, editor.only_site()
        model, self.device, self._marked = editor.model, marks.device, marks.any(0).tolist()
        self._size = size or default_batch_size(model, self.feed.length)
        places = (~marks).byte().argsort(dim=1, stable=True)[:, : max(1, int(marks.sum(1).max()))]
        self.filled, self._slots = marks.gather(1, places), (marks.cumsum(1) - 1).clamp(min=0)
        self.places = places.where(self.filled, places[:, :1])
        self._layer = resuming.layer_fed_by(self.site) if resuming.can_resume(model, self.feed) else None
        self._padding = torch.zeros(len(marks), dtype=torch.long)
        if sees_padding(model, self.feed):
            self._padding = padding_of(self.feed).unique(dim=0, return_inverse=True)[1]
        packed, tops, streams = [], [], []
        for feed in feeds:
            for rows in batches(model, feed, size):
                seen, logits = editor.observe(feed[rows])
                packed.append(widened(take(seen[self.site].flatten(2), self.places[rows])))
                tops.append(logits.reshape(len(logits), -1, logits.shape[-1]).topk(2))
                streams += [seen[self.site]] * (self._layer is not None and feed is self.feed)
        self.own, self.donated = torch.cat(packed).chunk(2)
        self.width = self.own.shape[2]
        self.answers = torch.cat([top.indices[..., 0] for top in tops]).cpu().chunk(2)
        self.margins = -widened(torch.cat([top.values for top in tops])[: len(marks)]).diff()[..., 0].cpu()
        self._stream = torch.cat(streams) if streams else None

    def shuffled(self, order: Rows) -> Self:
        """Each pair with another's base or source as its source. The sources alone may all have one value."""
        other = copy.copy(self)
        other.donated = torch.cat([self.own, self.donated])[moved(order, self.device)]
        return other

    def pieces(self, rows: Rows) -> Iterator[Rows]:
        """Batches, on the device. A model that must run without its padding takes one length at a time."""
        for kind in self._padding[rows].unique():
            yield from moved(rows[self._padding[rows] == kind], self.device).split(self._size)

    def logits(self, rows: Rows, step: Step) -> Float[Tensor, "row out classes"]:
        feed, theirs = self.feed[rows], take(self.donated[rows], self._slots[rows])
        region = self.marks[rows][(..., *[None] * (self.editor.examples[self.site].ndim - 2))]
        swap = shift_within(region, lambda x, at: step(theirs[:, at] - x, at))
        if self._stream is None:
            changes = {self.site: lambda x, at: swap(x, at) if any(self._marked[at]) else x}
            logits = self.editor.run(feed, changes)
        else:
            stream = swap(self._stream[rows], slice(None)).to(self._stream.dtype)
            logits = self.editor.model(stream, feed.mask, start_at_layer=self._layer)
        return widened(logits.reshape(len(rows), -1, logits.shape[-1]))

    def reach(self, scored: Bool[Tensor, "pair out"]) -> Tensor:
        """Not the pairs with nothing to swap, nor, in a causal model, the answers before the swap."""
        marks = self.marks.cpu()
        some, earlier = marks.any(1, keepdim=True), marks.cumsum(1) == 0
        if not self.editor.aligned[self.site] or marks.shape != scored.shape:
            return some
        asked = earlier & scored & some
        rows = next(self.pieces(asked.sum(1).argsort(descending=True, stable=True)[:8]))
        moves = self.logits(rows, lambda gap, _: 0 * gap) != self.logits(rows, lambda gap, _: gap)
        return some if (moves.any(-1).cpu() & asked[rows.cpu()]).any() else ~earlier


class Goal:
    """Which answers a swap should change and which it should keep, and the three parts of the pairs."""

    def __init__(self, targets: Tensor, before: Tensor, seed: int, device: torch.device) -> None:
        n, scored, self.targets = len(targets), targets != IGNORE, targets
        self.changes, self.stays = scored & (targets != before), scored & (targets == before)
        rows = torch.randperm(n, generator=torch.Generator().manual_seed(seed))
        rows = rows[scored.any(1)[rows]]
        self.shuffle = torch.arange(n).index_copy(
            0, rows, rows.roll(1) + torch.arange(len(rows)) // 4 % 2 * n
        )
        # Dealt in turn, so that each part has its share of the pairs that should change.
        turn = self.changes.any(1)[rows].byte().argsort(stable=True).argsort() % 4
        self.test, self.validation = rows[turn == 0], rows[turn == 1][:_VALIDATED]
        self.train = torch.cat([rows[turn > 1], rows[turn == 1][_VALIDATED:]])
        # The two kinds of answer weigh the same, unless there are too few that stay to learn from.
        weights = self.changes / self.changes.sum() + self.stays / max(
            self.stays.sum(), self.changes.sum() / 4
        )
        self._targets, self._weights = moved(targets, device), moved(weights * len(rows), device)

    def loss(self, logits: Tensor, rows: Rows) -> Tensor:
        losses = cross_entropy(logits.flatten(0, 1), self._targets[rows].flatten(), reduction="none")
        return (losses * self._weights[rows].flatten()).sum()

    def scores(self, pairs: Interchange, rows: Rows, directions: Tensor | None) -> dict[str, Any]:
        """Of a swap, or without `directions` of the whole site's.

        `score` is the lower of `accuracy` and `kept`, and `least` the low end of its interval. `margin` is
        the target's lead, over an intact answer's; `stirred` is how many of the answers move at all.
        """
        step = (lambda gap, _: gap) if directions is None else projection(moved(directions, pairs.device))
        given, leads = torch.full_like(self._targets, IGNORE), pairs.own.new_zeros(self.targets.shape)
        loss = pairs.own.new_zeros(())
        for piece in pairs.pieces(rows):
            logits, wanted = pairs.logits(piece, step), self._targets[piece].clamp(min=0)[..., None]
            given[piece], loss = logits.argmax(-1), loss + self.loss(logits, piece)
            leads[piece] = logits.gather(2, wanted)[..., 0] - logits.scatter(2, wanted, -math.inf).amax(2)
        if loss.isnan():
            raise ValueError("the model's output holds NaN")
        given, changes = given.cpu()[rows], self.changes[rows]
        moves, keeps = (
            intervals.proportion((kind & (given == self.targets[rows])).sum(1).numpy(), kind.sum(1).numpy())
            for kind in (changes, self.stays[rows])
        )
        worse = keeps if self.stays.any(1).sum() >= _FEW and keeps.value < moves.value else moves
        margin = leads.cpu()[rows][changes].mean() / pairs.margins[rows][changes].mean()
        return dict(zip(("accuracy", "low", "high"), moves, strict=True)) | {
            "kept": keeps.value, "score": worse.value, "least": worse.low, "loss": float(loss) / len(rows),
            "margin": float(margin.nan_to_num(0).clamp(0, 1)),
            "stirred": float((given != pairs.answers[0][rows])[changes].double().mean()),
        }  # fmt: skip
