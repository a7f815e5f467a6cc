"""The heads that read a region's ones: what they attend to, and the answers when that is changed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import probes
from probes.hooks.running import default_batch_size, moved
from probes.hooks.sites import beside_pattern
from workbench.counting.encoder_output import decode, encode
from workbench.counting.samples import share
from workbench.counting.task import CLOSE, Counting, regions_of_ones
from workbench.errors import Unsupported
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

LEAST_DROP = 0.2
Shift = Float[Tensor, "batch region key"]


@dataclass(frozen=True, eq=False)
class CountingHeads:
    """Some heads of one layer, or all if `heads` is None, on one batch. Make it with `CountingHeads.of`."""

    subject: Subject[Counting]
    batch: Batch
    layer: str
    heads: tuple[int, ...] | None = None

    @classmethod
    def of(cls, subject: Subject[Counting], batch: Batch) -> "CountingHeads":
        """The first decoder layer; in a decoder-only model, the one that most needs the counted ones.

        Of that layer's heads, those that each need them are kept, or all if none does alone.
        """
        if isinstance(subject.model, EncoderDecoder):
            return cls(
                subject, batch, next(layer.name for layer in subject.anatomy.layers if layer.in_decoder)
            )
        # Ties go to the later layer.
        layers = [cls(subject, batch, name) for name in reversed(subject.anatomy.patterns)]
        whole = min(layers, key=lambda layer: share(layer.right_when_blind))
        bar = share(whole.answers() == whole.counts) - LEAST_DROP
        every = range(whole.pattern(batch[:1]).shape[1])
        needed = tuple(head for head in every if share(replace(whole, heads=(head,)).right_when_blind) <= bar)
        return replace(whole, heads=needed or tuple(every))

    @property
    def site(self) -> str:
        return self.subject.anatomy.patterns[self.layer]

    @property
    def in_decoder(self) -> bool:
        return isinstance(self.subject.model, EncoderDecoder)

    @property
    def types(self) -> list[str]:
        """The names of the keys' types. What `wb.adapt` puts before the input is one more."""
        return [*self.subject.task.vocab, *["prefix"] * bool(self.subject.offset)]

    @cached_property
    def regions(self) -> int:
        """A typed sequence need not have as many as the task."""
        return int((self.batch.tokens[0] == CLOSE).sum())

    @cached_property
    def keys(self) -> Int[Tensor, "batch key"]:
        prefix = torch.full((len(self.batch), self.subject.offset), len(self.types) - 1)
        return torch.cat([prefix, self.batch.tokens], 1)

    @cached_property
    def region_of_ones(self) -> Int[Tensor, "batch key"]:
        return torch.nn.functional.pad(
            regions_of_ones(self.batch.tokens), (self.subject.offset, 0), value=UNSCORED
        )

    @cached_property
    def counted(self) -> Bool[Tensor, "batch region key"]:
        return self.region_of_ones[:, None] == torch.arange(1, self.regions + 1)[:, None]

    @cached_property
    def counts(self) -> Int[Tensor, "batch region"]:
        return self.counted.sum(2)

    @cached_property
    def right_when_blind(self) -> Bool[Tensor, "batch region"]:
        """Which answers are right with the counted ones hidden."""
        return self.answers(torch.where(self.counted, -math.inf, 0.0)) == self.counts

    def roles(self) -> tuple[Int[Tensor, "batch key"], list[str]]:
        """Each key's type, with the ones of each region set apart, and the names of these roles."""
        region, names = self.region_of_ones, ["1 outside" if name == "1" else name for name in self.types]
        inside = [f"1 in region {number}" for number in range(1, self.regions + 1)]
        return self.keys.where(region == UNSCORED, len(names) - 1 + region), names + inside

    def queries(self, batch: Batch) -> Int[Tensor, "batch region"]:
        """The row of the attention pattern that gives each region's answer."""
        if self.in_decoder:
            return torch.arange(self.regions).expand(len(batch), -1)
        return self.subject.task.answer_positions(batch.tokens)[:, : self.regions] + self.subject.offset

    def pattern(self, batch: Batch) -> Float[Tensor, "batch head region key"]:
        rows = []
        for part in self._parts(len(batch)):
            whole = self.subject.capture(batch[part], self.site, store=False)[self.site]
            if not self.in_decoder and whole.shape[2:] != (batch.tokens.shape[1] + self.subject.offset,) * 2:
                raise Unsupported(f"the attention of {self.layer} is not between the input's positions")
            rows.append(whole.take_along_dim(self.queries(batch[part])[:, None, :, None], 2))
        chosen = torch.cat(rows) if self.heads is None else torch.cat(rows)[:, list(self.heads)]
        return chosen.to(torch.promote_types(chosen.dtype, torch.float32))

    def answers(self, shift: Shift | None = None) -> Int[Tensor, "batch region"]:
        """The model's answers, with `shift` added to these heads' scores from each answering position."""
        if shift is None or self.in_decoder or self.layer == self.subject.anatomy.layers[-1].name:
            shift = torch.zeros(self.counted.shape) if shift is None else shift
            return torch.cat([self._answers(part, shift[part]) for part in self._parts(len(self.batch))])
        # Later layers could carry one region's edit into another's answer, so each gets a pass of its own.
        own = torch.eye(self.regions, dtype=torch.bool)[..., None]
        parts = self._parts(len(self.batch))
        passes = [
            torch.cat([self._answers(part, shift[part].where(one, 0)) for part in parts]) for one in own
        ]
        return torch.stack(passes, 1).diagonal(dim1=1, dim2=2)

    def _answers(self, part: slice, shift: Shift) -> Int[Tensor, "batch region"]:
        subject, queries = self.subject, self.queries(self.batch[part])
        with probes.edit(
            subject.anatomy.model, beside_pattern(self.site, "scores"), partial(self._add, queries, shift)
        ):
            if self.in_decoder:
                return decode(subject, self._memory[part]).argmax(-1)
            return subject.answers(self.batch[part]).gather(1, queries - subject.offset)

    def _add(self, queries: Tensor, shift: Shift, scores: Float[Tensor, "batch head query key"]) -> Tensor:
        rows, heads = torch.arange(len(scores)), torch.tensor(self.heads or range(scores.shape[1]))
        where = (rows[:, None, None], heads[:, None], queries[:, None])
        scores[tuple(moved(x, scores.device) for x in where)] += moved(shift[:, None], scores.device)
        return scores

    @cached_property
    def _memory(self) -> Float[Tensor, "batch pos d_model"]:
        return encode(self.subject, self.batch)

    def _parts(self, n: int) -> list[slice]:
        """Each is one call of the model, so that an edit knows which sequences it meets."""
        rows = n if self.in_decoder else default_batch_size(self.subject.model, self.subject.width)
        return [slice(start, start + rows) for start in range(0, n, rows)]
