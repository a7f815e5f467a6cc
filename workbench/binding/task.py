"""Rearranging digits (McCoy et al. 2019): tasks that need each symbol bound to its place."""

from typing import Any, ClassVar, Literal, Self

import torch
from jaxtyping import Bool, Int
from pydantic import Field, PositiveInt, model_serializer, model_validator
from torch import Tensor

from workbench.binding.corpus import DIGITS, LONGEST, Split, corpus
from workbench.errors import InputError
from workbench.task import UNSCORED, Batch, Task

Operation = Literal["copy", "reverse", "sort", "interleave"]


class Binding(Task):
    """`3 1 4 2` is copied, reversed to `2 4 1 3`, sorted to `1 2 3 4` or interleaved to `3 2 1 4`.

    Sequences have up to `length` digits, and are padded on the right. Training draws from 40,000
    distinct sequences, and `sample` from 5,000 others. Latents: `from_start` and `from_end`, each
    token's place from 0, and -100 on padding.
    """

    kind: ClassVar[str] = "binding"
    argument: ClassVar[str | None] = "operation"

    operation: Operation
    """What to do with the digits: copy, reverse, sort or interleave."""
    length: int = Field(default=6, ge=2, le=LONGEST)
    """Length of the longest sequence."""
    min_length: PositiveInt = 1
    """Length of the shortest."""
    split: Split = "test"
    """The sequences to score on. Training always takes the train split."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.min_length > self.length:
            raise ValueError(f"min_length {self.min_length} is more than the length of {self.length}")
        return self

    @model_serializer(mode="wrap")
    def _recorded(self, dump: Any) -> dict[str, Any]:
        """Run folders of version 1 have no `min_length`, and must still match their task."""
        return {name: x for name, x in dump(self).items() if (name, x) != ("min_length", 1)}

    @property
    def vocab(self) -> tuple[str, ...]:
        return tuple(str(digit) for digit in range(DIGITS))

    @property
    def n_classes(self) -> int:
        return DIGITS

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        pool = corpus(self.min_length, self.length, self.split, generator.device)
        rows = pool[torch.randint(len(pool), (n,), generator=generator, device=generator.device)]
        return self.label(rows.clamp(min=0), rows >= 0)

    def sequences(self, split: Split, n: int | None = None) -> Batch:
        """A whole split on the CPU, or its first n sequences. None occurs twice."""
        rows = corpus(self.min_length, self.length, self.replace(split=split).split, torch.device("cpu"))[:n]
        return self._annotated(self.label(rows.clamp(min=0), rows >= 0))

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask
        targets = tokens.gather(1, self._sources(tokens, mask))
        return Batch(tokens, targets.where(mask, UNSCORED), mask=mask)

    def _sources(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]
    ) -> Int[Tensor, "batch out"]:
        """The input position that each output repeats. Padding stays where it is."""
        place = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        last = mask.sum(1, keepdim=True) - 1
        match self.operation:
            case "copy":
                source = place
            case "reverse":
                source = last - place
            case "sort":
                source = tokens.where(mask, DIGITS).argsort(dim=1, stable=True)
            case "interleave":
                source = torch.where(place % 2 == 0, place // 2, last - place // 2)
        return source.where(mask, place)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        mask = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
        seen = mask.cumsum(1)
        places = {"from_start": seen - 1, "from_end": seen[:, -1:] - seen}
        return {name: place.where(mask, UNSCORED) for name, place in places.items()}

    def tokenize(self, text: str) -> list[int]:
        tokens = super().tokenize(text.replace(",", " "))
        if len(tokens) > self.length:
            raise InputError(
                f"the sequence has {len(tokens)} digits, and the task at most {self.length}: vary its length"
            )
        return tokens

    def for_training(self) -> Self:
        return self.replace(split="train")

    def shifts(self) -> dict[str, Task]:
        """One length at a time, since the lengths that a model has seen would hide a failure on others."""
        lengths = {max(2, self.length // 2), min(self.length + 1, LONGEST), min(2 * self.length, LONGEST)}
        return {f"length {n}": self.vary(length=n, min_length=n) for n in sorted(lengths)}

    def shortest_length(self) -> int:
        return max(2, self.min_length)

    def model_shape(self) -> dict[str, int]:
        return super().model_shape() | {"n_prompts": self.length}

    def default_model(self) -> dict[str, Any]:
        # A transformer, if one is asked for, must see the whole input before its first output.
        transformer = {"n_layers": 2, "n_heads": 4, "causal": False}
        return {"kind": "gru-encoder-decoder", "d_model": 60, "d_embed": 10, **transformer}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 6000, "batch_size": 128, "lr": 5e-3, "curriculum": "none", "block_steps": 100}


TASK = Binding
