"""The tasks of the published models, as their authors describe them."""

from typing import Literal

import torch
from torch import Generator, Tensor

from workbench.task import UNSCORED, Batch, Task


def _names(n: int, *special: str) -> tuple[str, ...]:
    return (*map(str, range(n)), *special)


def _draw(high: int, n: int, length: int, generator: Generator) -> Tensor:
    return torch.randint(high, (n, length), generator=generator, device=generator.device)


def _chance(n: int, length: int, generator: Generator) -> Tensor:
    return torch.rand(n, length, generator=generator, device=generator.device)


def _joined(*parts: Tensor | int) -> Tensor:
    """Blocks of tokens side by side, where a number stands for a column of that token."""
    like = next(part for part in parts if isinstance(part, Tensor))
    return torch.cat([like.new_full((len(like), 1), p) if isinstance(p, int) else p for p in parts], 1)


def _answering(tokens: Tensor, answers: Tensor, start: int) -> Batch:
    targets = torch.full_like(tokens, UNSCORED)
    targets[:, start : start + answers.shape[1]] = answers
    return Batch(tokens, targets)


class RunningSum(Task):
    length: int = 20
    vocab, n_classes = (*_names(6), "-5", "-4", "-3", "-2", "-1"), 3

    def draw(self, n: int, generator: Generator) -> Batch:
        values = _draw(11, n, self.length, generator) - 5
        return Batch(values % 11, values.cumsum(1).sign() + 1, {"running sum": values.cumsum(1)})


class Sorting(Task):
    length: int = 10
    gap: bool = False
    vocab, n_classes = _names(51, "SEP"), 52

    def draw(self, n: int, generator: Generator) -> Batch:
        values = _chance(n, 51, generator).argsort(1)[:, : self.length]
        if self.gap:
            low, high = (_chance(n, 8, generator).argsort(1)[:, :5] for _ in range(2))
            values = _joined(low, high + 43).gather(1, _chance(n, 10, generator).argsort(1))
        ordered = values.sort().values
        return _answering(_joined(values, 51, ordered), ordered, self.length)

    def shifts(self) -> dict[str, Task]:
        return {"a wide gap": self.vary(gap=True)}


class Palindromes(Task):
    length: int = 20
    vocab, n_classes = _names(31, "START", "END"), 2

    def draw(self, n: int, generator: Generator) -> Batch:
        half, other = (_draw(31, n, self.length // 2, generator) for _ in range(2))
        redrawn = (_chance(n, 1, generator) < 0.5) & (_chance(n, self.length // 2, generator) < 0.5)
        second = other.where(redrawn, half.flip(1))
        answers = (second == half.flip(1)).all(1, keepdim=True).long()
        return _answering(_joined(31, half, second, 32), answers, self.length + 1)


class Addition(Task):
    length: int = 4
    vocab, n_classes = _names(10, "+", "="), 10

    def draw(self, n: int, generator: Generator) -> Batch:
        a, b = _draw(5000, n, 2, generator).split(1, 1)
        places = 10 ** torch.arange(3, -1, -1, device=a.device)
        first, second, total = (x // places % 10 for x in (a, b, a + b))
        batch = _answering(_joined(first, 10, second, 11, total), total, 9)
        carries = _answering(batch.tokens, (a % places + b % places >= places).long(), 9).targets
        return Batch(batch.tokens, batch.targets, {"carry": carries})


class Pair(Task):
    """`a b`, and at the last position the larger or the sum."""

    length: int = 2
    values: int
    operation: Literal["max", "sum"]

    @property
    def vocab(self) -> tuple[str, ...]:
        return _names(self.values)

    @property
    def n_classes(self) -> int:
        return self.values

    def draw(self, n: int, generator: Generator) -> Batch:
        return self.label(_draw(self.values, n, 2, generator))

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        answers = tokens.amax(1) if self.operation == "max" else tokens.sum(1) % self.values
        return _answering(tokens, answers[:, None], 1)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        return {"answer": batch.targets}


class Prompted(Task):
    """BOS, from `length` − 49 to `length` symbols, SEP, then the answer, teacher-forced and padded."""

    length: int = 50
    operation: Literal["copy", "majority", "interleaved"]

    @property
    def vocab(self) -> tuple[str, ...]:
        return _names(150 if self.operation == "copy" else 2, "BOS", "SEP", "EOS")

    @property
    def n_classes(self) -> int:
        return len(self.vocab)

    def draw(self, n: int, generator: Generator) -> Batch:
        answers = {"copy": self.length, "majority": 1, "interleaved": 3}[self.operation]
        bos, width = len(self.vocab) - 3, 2 + self.length + answers
        tokens = torch.zeros(n, width, dtype=torch.long, device=generator.device)
        targets, mask = torch.full_like(tokens, UNSCORED), torch.zeros_like(tokens, dtype=torch.bool)
        for row, size in enumerate((self.length - _draw(50, n, 1, generator)[:, 0]).tolist()):
            symbols, answer = self._example(size, generator)
            sequence, sep = _joined(bos, symbols, bos + 1, answer)[0], symbols.shape[1] + 1
            tokens[row, : len(sequence)], mask[row, : len(sequence)] = sequence, True
            targets[row, sep : len(sequence) - 1] = answer[0]
        return Batch(tokens, targets, mask=mask)

    def shifts(self) -> dict[str, Task]:
        return {f"up to {length}": self.vary(length=length) for length in (100, 150)}

    def _example(self, size: int, generator: Generator) -> tuple[Tensor, Tensor]:
        if self.operation == "copy":
            values = _chance(1, 150, generator).argsort(1)[:, :size]
            return values, values
        strings = 3 if self.operation == "interleaved" else 1
        size = max(1, size // strings)
        # The number of zeros is uniform, and a tie is skipped.
        zeros = _draw(size + size % 2, strings, 1, generator)
        zeros += (size % 2 == 0) & (zeros >= size // 2)
        bits = (_chance(strings, size, generator).argsort(1) >= zeros).long()
        return bits.T.reshape(1, -1), (2 * zeros < size).long().T
