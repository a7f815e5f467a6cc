"""Contextual counting (Golkar et al. 2024): count the ones inside each bracketed region."""

from typing import Any, ClassVar, Literal, Self

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import pad

from probes.hooks.calling import rehearsal
from workbench.errors import InputError
from workbench.pairs import paired_at
from workbench.task import UNSCORED, Batch, Task, scored_only

ZERO, ONE, OPEN, CLOSE, BOS = range(5)
TOKEN_NAMES = ("0", "1", "[", "]", "BoS")
_LONGEST = 65_536


class Counting(Task):
    """`[ 0 ] [ 1 0 1 ] 0 [ 1 ] 1 [ ] 0` has the answers 0, 2, 1, 0.

    The delimiters take distinct uniform positions, so regions may be empty or adjacent.
    Latents: `region` (from 1, on the bits inside it; 0 elsewhere), `segment` (delimiters so far,
    the token's own included) and `count` (ones so far in the region).
    """

    kind: ClassVar[str] = "counting"

    length: int = Field(default=512, ge=2, le=_LONGEST)
    """Sequence length, not counting BoS."""
    regions: PositiveInt = 4
    """Number of bracketed regions."""
    bos: bool = True
    """Whether a beginning-of-sequence token comes first."""
    density: float = Field(default=0.5, ge=0, le=1)
    """Probability that a bit is 1."""
    max_regions: PositiveInt = Field(default_factory=lambda given: given.get("regions", 1))
    """Number of answers that the model gives; `regions` unless given."""
    max_count: int = Field(
        ge=0, default_factory=lambda given: given.get("length", 2) - 2 * given.get("regions", 1)
    )
    """Largest count that the model can answer; the largest possible unless given."""
    answers_at: Literal["prompts", "brackets", "queries"] = "prompts"
    """Where the targets stand: one for each region, at each `]`, or at tokens Q1, Q2... after the input."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if 2 * self.regions > self.length:
            raise ValueError(f"{self.regions} regions need a length of {2 * self.regions}, not {self.length}")
        if self.regions > self.max_regions:
            raise ValueError(
                f"{self.regions} regions are more than the {self.max_regions} that the model answers"
            )
        return self

    @property
    def vocab(self) -> tuple[str, ...]:
        return (*TOKEN_NAMES[: BOS + self.bos], *(f"Q{n + 1}" for n in range(len(self._queries))))

    @property
    def n_classes(self) -> int:
        return self.max_count + 1

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        device = generator.device
        tokens = (torch.rand(n, self.length, generator=generator, device=device) < self.density).long()
        order = torch.rand(n, self.length, generator=generator, device=device)
        places = order.topk(2 * self.regions).indices.sort().values
        delimiters = OPEN + torch.arange(2 * self.regions, device=device) % 2
        tokens.scatter_(1, places, delimiters.expand(n, -1))
        ones_before = (tokens == ONE).cumsum(1).gather(1, places)
        counts = pad(
            ones_before[:, 1::2] - ones_before[:, ::2], (0, self.max_regions - self.regions), value=UNSCORED
        )
        tokens = pad(tokens, (int(self.bos), 0), value=BOS)
        if self.answers_at == "queries":
            queries = self._queries.start + torch.arange(self.regions, device=device)
            tokens = torch.cat([tokens, queries.expand(n, -1)], 1)
        return Batch(tokens, self._targets(counts, tokens))

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        real = _unpadded(tokens, mask)
        numbers = torch.arange(1, self.max_regions + 1, device=tokens.device)
        counts = ((regions_of(real)[..., None] == numbers) & (real == ONE)[..., None]).sum(1)
        present = numbers <= (real == CLOSE).sum(1, keepdim=True)
        return Batch(tokens, self._targets(counts.where(present, UNSCORED), real), mask=mask)

    def relabel(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Batch:
        """Scores only inputs with the task's BoS, queries and number of regions, and no nested brackets."""
        real, bos = _unpadded(tokens, mask), int(self.bos)
        place = (torch.ones_like(tokens) if mask is None else mask.to(tokens)).cumsum(1) - 1
        query = place + self.regions - 1 - place[:, -1:]
        frame = (self._queries.start + query).where((query >= 0) & (self.answers_at == "queries"), ZERO)
        frame = _unpadded(frame.where(place >= bos, BOS), mask)
        depth = ((real == OPEN).long() - (real == CLOSE).long()).cumsum(1)
        sound = (real.where(real > CLOSE, ZERO) == frame) & (depth >= 0) & (depth <= 1) & (real >= 0)
        allowed = sound.all(1) & (depth[:, -1] == 0) & ((real == CLOSE).sum(1) == self.regions)
        return scored_only(self.label(tokens, mask), allowed)

    def counterfactual(
        self, base: Batch, source: Batch, variable: str, position: int
    ) -> Int[Tensor, "batch out"]:
        """With the source's `count`, a region counts on from that. With its `region`, a 1 counts there."""
        if variable not in ("count", "region"):
            raise InputError("only `count` and `region` can be swapped at one token")
        real, tokens = paired_at(base, source, position), _unpadded(base.tokens, base.mask)
        ours, theirs = (
            {name: x[:, position, None] for name, x in self.annotate(side).items()} for side in (base, source)
        )
        numbers = torch.arange(1, self.max_regions + 1, device=tokens.device)
        inside = (ours["region"] == numbers).long()
        if variable == "count":
            change = inside * (theirs["count"] - ours["count"])
        else:
            change = ((theirs["region"] == numbers).long() - inside) * (tokens[:, position, None] == ONE)
        targets = base.targets + self._targets(change, tokens)
        return targets.where(real & (base.targets != UNSCORED) & (targets <= self.max_count), UNSCORED)

    def answer_positions(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch region"]:
        """Where a decoder-only model gives each region's count; 0 for a region that is absent."""
        numbers = torch.arange(1, self.max_regions + 1, device=tokens.device)
        return (self._asked(tokens)[..., None] == numbers).long().argmax(1)

    def forward(
        self, model: nn.Module, batch: Batch
    ) -> tuple[Float[Tensor, "batch out classes"], Tensor | float]:
        """With one target a region, a model that has an output at every position is read at each `]`."""
        logits, penalty = super().forward(model, batch)
        by_region = self.answers_at == "prompts" and batch.targets.shape[1:] == (self.max_regions,)
        if not by_region or logits.shape[:-1] != batch.tokens.shape:
            return logits, penalty
        if logits.shape[1] == self.max_regions > 1:
            # With as many tokens as prompts, only another length tells which of them the outputs follow.
            with rehearsal():
                shorter = super().forward(model, Batch(batch.tokens[:1, 1:], batch.targets[:1]))[0]
            if shorter.shape[1] == self.max_regions:
                return logits, penalty
        places = self.answer_positions(_unpadded(batch.tokens, batch.mask)).to(logits.device)
        return logits.gather(1, places[..., None].expand(-1, -1, logits.shape[2])), penalty

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        tokens, region = batch.tokens, regions_of(batch.tokens)
        ones = (tokens == ONE).cumsum(1)
        count = (ones - (ones * (tokens == OPEN)).cummax(1).values) * (region > 0)
        return {"region": region, "segment": segments_of(tokens), "count": count}

    def tokenize(self, text: str) -> list[int]:
        tokens = [token for token in super().tokenize(text) if token not in self._queries]
        tokens = tokens[1:] if tokens[:1] == [BOS] else tokens
        opened_at = None
        for place, token in enumerate(tokens, 1):
            if token == BOS:
                raise InputError(f"BoS can only come first, and token {place} is one")
            if token == OPEN and opened_at is not None:
                raise InputError(f"nested brackets: token {place} opens inside the '[' at token {opened_at}")
            if token == CLOSE and opened_at is None:
                raise InputError(f"unbalanced brackets: the ']' at token {place} closes nothing")
            if token in (OPEN, CLOSE):
                opened_at = place if token == OPEN else None
        if opened_at is not None:
            raise InputError(f"unbalanced brackets: the '[' at token {opened_at} is never closed")
        if tokens.count(OPEN) > self.max_regions:
            raise InputError(
                f"the sequence has {tokens.count(OPEN)} regions; the task has {self.max_regions}"
            )
        return [BOS] * (self.bos and bool(tokens)) + tokens + list(self._queries[: tokens.count(OPEN)])

    def vary(self, **changes: Any) -> Self:
        if changes.get("bos", self.bos) != self.bos:
            raise InputError("`bos` cannot vary for one model, since it changes the vocabulary")
        if changes.get("answers_at", self.answers_at) != self.answers_at:
            raise InputError(
                "`answers_at` cannot vary for one model, since it changes the outputs; use `replace`"
            )
        return super().vary(**changes)

    def shifts(self) -> dict[str, Task]:
        """Those of shorter, longer, fewer_regions, sparse and dense that change the task."""
        changes: dict[str, dict[str, Any]] = {
            # Length 512 gives the paper's 300.
            "shorter": {"length": max(2 * self.regions, round(self.length * 300 / 512))},
            "longer": {"length": min(_LONGEST, self.length * 3 // 2)},
            "fewer_regions": {"regions": max(1, self.regions - 1)},
            "sparse": {"density": round(0.6 * self.density, 4)},
            "dense": {"density": round(1 - 0.6 * (1 - self.density), 4)},
        }
        return {name: task for name, change in changes.items() if (task := self.vary(**change)) != self}

    def shortest_length(self) -> int:
        return 2 * self.regions

    def model_shape(self) -> dict[str, int]:
        width = self.length + self.bos + len(self._queries)
        return super().model_shape() | {"n_ctx": width, "n_prompts": self.max_regions}

    def default_model(self) -> dict[str, Any]:
        shared = {"positions": "none", "d_model": 32, "n_heads": 1, "d_mlp": 64}
        if self.answers_at != "prompts":
            return {"kind": "transformer", **shared, **self.defaults_for("transformer")}
        return {"kind": "encoder-decoder", "n_layers": 1, **shared, "decoder_d_mlp": 64}

    def defaults_for(self, kind: str) -> dict[str, Any]:
        # One layer finds each token's region, and a second counts.
        return {"n_layers": 2} if kind == "transformer" else {}

    def default_recipe(self) -> dict[str, Any]:
        return {
            "steps": max(3000, 48 * self.length),
            "optimizer": "muon",
            "start_length": 4 * self.regions,
            "growth": 1 / 16,
            "grow_at": 0.9,
            "full_rate_length": 48,
            "readout": "cumulative",
        }

    def quick_recipe(self) -> dict[str, Any]:
        # An exact count of hundreds takes many times longer for each further point of accuracy.
        target = round(min(0.994, max(0.96, 1 - self.length / 12_800)), 3)
        # Long inputs need a gentler Muon, and short ones stall more often at the higher AdamW rate.
        lr, full_rate_length = (0.01, 40) if self.length <= 128 else (0.02, 24)
        limit = {"stop_at": target, "block_steps": 10, "warmup": 20}
        return limit | {"lr": lr, "full_rate_length": full_rate_length}

    @property
    def _queries(self) -> range:
        """The numbers of the query tokens."""
        return range(BOS + self.bos, BOS + self.bos + self.max_regions * (self.answers_at == "queries"))

    def _asked(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """The region, from 1, whose count is asked for at each position; 0 where none is."""
        if self.answers_at == "queries":
            return (tokens + 1 - self._queries.start).clamp(min=0)
        return (tokens == CLOSE) * (tokens == CLOSE).cumsum(1)

    def _targets(self, counts: Int[Tensor, "batch region"], tokens: Int[Tensor, "batch pos"]) -> Tensor:
        if self.answers_at == "prompts":
            return counts
        return pad(counts, (1, 1), value=UNSCORED).gather(
            1, self._asked(tokens).clamp(max=self.max_regions + 1)
        )


def _unpadded(tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None) -> Tensor:
    """Padding as the token 0, which changes no count."""
    return tokens if mask is None else tokens.where(mask.to(tokens.device, torch.bool), ZERO)


def segments_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The number of delimiters up to and including each token."""
    return ((tokens == OPEN) | (tokens == CLOSE)).cumsum(1)


def regions_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The region that each bit lies in, from 1. Delimiters and bits outside every region get 0."""
    segment = segments_of(tokens)
    return (segment + 1) // 2 * ((segment % 2 == 1) & (tokens <= ONE))


def regions_of_ones(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The region of each 1 that lies in one, and -100 on every other token."""
    region = regions_of(tokens)
    return region.where((region > 0) & (tokens == ONE), UNSCORED)


TASK = Counting
