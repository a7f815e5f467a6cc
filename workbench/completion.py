"""Tasks in which a model reads a prompt and writes an answer, each of any length."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from random import Random
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from workbench.errors import InputError, unknown
from workbench.task import UNSCORED, Batch, Task

SEPARATOR, END = "|", "<end>"
_SURVEYED = 4096


class Completion(Task):
    """Subclass this with `symbols`, `prompt` and `solve`. A sequence is `PROMPT | ANSWER <end>`.

        class Reverse(wb.Completion):
            length: int = 6
            symbols = "abc"

            def prompt(self, rng):
                return rng.choices(self.symbols, k=rng.randint(1, self.length))

            def solve(self, prompt):
                return prompt[::-1]

    Each token of the answer, and `<end>`, is the target at the position before it. The boolean latents are
    `prompt`, `separator`, `answer` (its tokens) and `scored` (the separator and those).
    """

    @property
    @abstractmethod
    def symbols(self) -> Iterable[Any]:
        """Whatever prompts and answers are made of, such as letters or numbers."""

    @abstractmethod
    def prompt(self, rng: Random) -> Iterable[Any]:
        """The symbols of a random prompt."""

    @abstractmethod
    def solve(self, prompt: list[Any]) -> Iterable[Any]:
        """The symbols of a prompt's answer."""

    @property
    def vocab(self) -> tuple[str, ...]:
        names = (*map(str, self.symbols), SEPARATOR, END)
        if len(set(names)) < len(names) or any(name.split() != [name] for name in names):
            rule = f"must differ from one another and from {SEPARATOR} and {END}, and hold no spaces"
            raise InputError(f"{type(self).__name__}.symbols {rule}")
        return names

    @property
    def n_classes(self) -> int:
        return len(self.vocab)

    @property
    def stop(self) -> int:
        """The number of `<end>`, for `generate`."""
        return len(self.vocab) - 1

    @cached_property
    def width(self) -> int:
        """The most tokens in a sample: those of the longest of 4,096. A longer sequence is drawn again."""
        rng, numbers = Random(0), self._numbers()
        return max(len(self._sequence(self.prompt(rng), numbers)) for _ in range(_SURVEYED))

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        rng = Random(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
        rows, width, numbers = list[list[int]](), self.width, self._numbers()
        while len(rows) < n:
            if len(row := self._sequence(self.prompt(rng), numbers)) <= width:
                rows.append(row)
        return self._padded(rows, width).to(generator.device)

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        """Each prompt with its right answer, whatever followed it."""
        symbols, numbers, rows = list(self.symbols), self._numbers(), []
        for row, real in zip(tokens.cpu(), torch.ones_like(tokens) if mask is None else mask, strict=True):
            typed = [*row[real.cpu().bool()].tolist(), len(symbols)]
            if self.stop in (prompt := typed[: typed.index(len(symbols))]):
                raise InputError(f"{END} cannot be part of a prompt: it ends an answer")
            rows.append(self._sequence([symbols[token] for token in prompt], numbers))
        return self._padded(rows, max(map(len, rows))).to(tokens.device)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        real = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
        separator = real & (batch.tokens == self.stop - 1)
        scored = real & (separator.cumsum(1) > 0)
        return {
            "prompt": real & ~scored,
            "separator": separator,
            "answer": scored & ~separator,
            "scored": scored,
        }

    def name_class(self, number: int) -> str:
        return self.vocab[number] if number < self.n_classes else str(number)

    def default_recipe(self) -> dict[str, Any]:
        # `prompt` may not hold at other lengths, and most mix short prompts in by themselves.
        return {"curriculum": "none", "optimizer": "muon"}

    def model_shape(self) -> dict[str, int]:
        return {"d_vocab": self.n_classes, "d_vocab_out": self.n_classes, "n_ctx": self.width}

    def forward(self, model: torch.nn.Module, batch: Batch) -> tuple[Tensor, Tensor | float]:
        if getattr(getattr(model, "cfg", None), "causal", None) is False:
            raise InputError("the model sees later tokens, and so would read the answer: use a causal model")
        return super().forward(model, batch)

    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.vocab[:-2])}

    def _sequence(self, prompt: Iterable[Any], numbers: dict[str, int]) -> list[int]:
        prompt = list(prompt)
        if not isinstance(answer := self.solve(prompt.copy()), Iterable):
            raise InputError(f"{type(self).__name__}.solve gave {answer!r:.40}: return a list of symbols")
        try:
            asked, answered = ([numbers[str(symbol)] for symbol in part] for part in (prompt, answer))
        except KeyError as error:
            raise unknown("symbol", error.args[0], numbers) from None
        return [*asked, len(numbers), *answered]

    def _padded(self, rows: Sequence[list[int]], width: int) -> Batch:
        whole = torch.tensor([row + [self.stop] * (width + 1 - len(row)) for row in rows])
        tokens, mask = whole[:, :-1].contiguous(), whole[:, :-1] != self.stop
        scored = mask & ((tokens == self.stop - 1).cumsum(1) > 0)
        return Batch(tokens, whole[:, 1:].where(scored, UNSCORED), mask=mask)


Completion.__class_vars__.add("symbols")
