"""Pairs of inputs at one site, run again and again with part of the source's activation swapped in."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.causal import resuming
from probes.causal.interventions import Editor
from probes.causal.subspaces import shift_within
from probes.hooks.padding import padding_of, sees_padding
from probes.hooks.positions import take
from probes.hooks.running import Feed, batches, default_batch_size, moved
from probes.precision import widened

Rows = Int[Tensor, " row"]
# From the source's activation minus the base's, and the positions that these cover, to what is added.
Step = Callable[[Tensor, slice], Tensor]


def projection(directions: Float[Tensor, "rank width"]) -> Step:
    return lambda gap, _: gap @ directions.to(gap).T @ directions.to(gap)


class Interchange:
    """Use it under `evaluating`. Rows are numbered on the CPU.

    `own` and `donated` hold the base's and the source's activations at the marked positions, which are moved
    to the front; `filled` says which of those places a pair has. `answers` are the model's on both sides,
    and `margins` their lead over the next class on the base.
    """

    def __init__(
        self, editor: Editor, feeds: tuple[Feed, Feed], marks: Bool[Tensor, "pair pos"], batch_size: int | None
    ) -> None:
        self.editor, self.feed, self.marks, self.site = editor, feeds[0], marks, editor.only_site()
        model: Any = editor.model
        self.size = batch_size or default_batch_size(model, self.feed.length)
        places = (~marks).byte().argsort(dim=1, stable=True)[:, : max(1, int(marks.sum(1).max()))]
        self.filled = marks.gather(1, places)
        self.places, self.slots = places.where(self.filled, places[:, :1]), (marks.cumsum(1) - 1).clamp(min=0)
        self._marked = marks.any(0).tolist()
        self._layer = resuming.layer_fed_by(self.site) if resuming.can_resume(model, self.feed) else None
        self._padding = torch.zeros(len(marks), dtype=torch.long)
        if sees_padding(model, self.feed):
            self._padding = padding_of(self.feed).unique(dim=0, return_inverse=True)[1]
        packed, tops, streams = [], [], []
        for feed in feeds:
            for rows in batches(model, feed, batch_size):
                seen, logits = editor.observe(feed[rows])
                packed.append(widened(take(seen[self.site].flatten(2), self.places[rows])))
                tops.append(logits.reshape(len(logits), -1, logits.shape[-1]).topk(2))
                streams += [seen[self.site]] * (self._layer is not None and feed is self.feed)
        self.own, self.donated = torch.cat(packed).chunk(2)
        self.answers = torch.cat([top.indices[..., 0] for top in tops]).cpu().chunk(2)
        self.margins = -widened(torch.cat([top.values for top in tops])[: len(marks)]).diff()[..., 0].cpu()
        self._stream = torch.cat(streams) if streams else None

    def with_sources(self, order: Rows) -> Self:
        other = copy.copy(self)
        other.donated = self.donated[moved(order, self.marks.device)]
        return other

    def pieces(self, rows: Rows) -> Iterator[Rows]:
        """Batches, on the device. A model that must run without its padding takes one length at a time."""
        for kind in self._padding[rows].unique():
            yield from moved(rows[self._padding[rows] == kind], self.marks.device).split(self.size)

    def logits(self, rows: Rows, step: Step) -> Float[Tensor, "row out classes"]:
        """For one of `pieces`."""
        feed, theirs = self.feed[rows], take(self.donated[rows], self.slots[rows])
        region = self.marks[rows][(..., *[None] * (self.editor.examples[self.site].ndim - 2))]
        swap = shift_within(region, lambda x, at: step(theirs[:, at] - x, at))
        if self._stream is not None:
            stream = swap(self._stream[rows], slice(None)).to(self._stream.dtype)
            logits = self.editor.model(stream, feed.mask, start_at_layer=self._layer)
        else:
            logits = self.editor.run(feed, {self.site: lambda x, at: swap(x, at) if any(self._marked[at]) else x})
        return widened(logits.reshape(len(rows), -1, logits.shape[-1]))
