"""Contextual counting (Golkar et al. 2024): count the ones inside each bracketed region."""

from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Int
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

from workbench.errors import InputError
from workbench.task import UNSCORED, Batch, Task

ZERO, ONE, OPEN, CLOSE, BOS = range(5)
TOKEN_NAMES = ("0", "1", "[", "]", "BoS")


class Counting(Task):
    """`[ 0 ] [ 1 0 1 ] 0 [ 1 ] 1 [ ] 0` has the answers 0, 2, 1, 0.

    The delimiters take distinct uniform positions, so regions may be empty or adjacent.
    Latents: `region` (from 1, on the bits inside it; 0 elsewhere), `segment` (delimiters so far,
    the token's own included) and `count` (ones so far in the region).
    """

    kind: ClassVar[str] = "counting"

    length: int = Field(default=512, ge=2, le=65_536)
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
        return TOKEN_NAMES if self.bos else TOKEN_NAMES[:BOS]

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
        targets = torch.nn.functional.pad(
            ones_before[:, 1::2] - ones_before[:, ::2], (0, self.max_regions - self.regions), value=UNSCORED
        )
        return Batch(torch.nn.functional.pad(tokens, (int(self.bos), 0), value=BOS), targets)

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        # Padding is the token 0 on the right, which changes no count.
        numbers = torch.arange(1, self.max_regions + 1, device=tokens.device)
        counts = ((regions_of(tokens)[..., None] == numbers) & (tokens == ONE)[..., None]).sum(1)
        present = numbers <= (tokens == CLOSE).sum(1, keepdim=True)
        return Batch(tokens, counts.where(present, UNSCORED), mask=mask)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        tokens, region = batch.tokens, regions_of(batch.tokens)
        ones = (tokens == ONE).cumsum(1)
        count = (ones - (ones * (tokens == OPEN)).cummax(1).values) * (region > 0)
        return {"region": region, "segment": segments_of(tokens), "count": count}

    def tokenize(self, text: str) -> list[int]:
        tokens = super().tokenize(text)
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
        return [BOS] * (self.bos and bool(tokens)) + tokens

    def vary(self, **changes: Any) -> Self:
        if changes.get("bos", self.bos) != self.bos:
            raise InputError("`bos` cannot vary for one model, since it changes the vocabulary")
        return super().vary(**changes)

    def shortest_length(self) -> int:
        return 2 * self.regions

    def model_shape(self) -> dict[str, int]:
        return super().model_shape() | {"n_ctx": self.length + self.bos, "n_prompts": self.max_regions}

    def default_model(self) -> dict[str, Any]:
        sizes = {"n_layers": 1, "d_model": 32, "n_heads": 1, "d_mlp": 64, "decoder_d_mlp": 64}
        return {"kind": "encoder-decoder", "positions": "none", **sizes}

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


def segments_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The number of delimiters up to and including each token."""
    return ((tokens == OPEN) | (tokens == CLOSE)).cumsum(1)


def regions_of(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The region that each bit lies in, from 1. Delimiters and bits outside every region get 0."""
    segment = segments_of(tokens)
    return (segment + 1) // 2 * ((segment % 2 == 1) & (tokens <= ONE))


TASK = Counting
