"""The tasks of the published models, as their authors describe them."""

from typing import Literal

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from workbench.task import UNSCORED, Batch, Task, scored_only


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
        return self.label((_draw(11, n, self.length, generator) - 5) % 11)

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        sums = ((tokens + 5) % 11 - 5).cumsum(1)
        return Batch(tokens, sums.sign() + 1, {"running sum": sums}, mask)


class Sorting(Task):
    length: int = 10
    gap: bool = False
    vocab, n_classes = _names(51, "SEP"), 52

    def draw(self, n: int, generator: Generator) -> Batch:
        values = _chance(n, 51, generator).argsort(1)[:, : self.length]
        if self.gap:
            low, high = (_chance(n, 8, generator).argsort(1)[:, :5] for _ in range(2))
            values = _joined(low, high + 43).gather(1, _chance(n, 10, generator).argsort(1))
        return self.label(values)

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        values = tokens[:, : self.length]
        ordered = values.sort().values
        batch = _answering(_joined(values, 51, ordered), ordered, self.length)
        return scored_only(batch, (ordered.diff() > 0).all(1) & (ordered[:, -1] < 51))

    def shifts(self) -> dict[str, Task]:
        return {"a wide gap": self.vary(gap=True)}


class Palindromes(Task):
    length: int = 20
    vocab, n_classes = _names(31, "START", "END"), 2

    def draw(self, n: int, generator: Generator) -> Batch:
        half, other = (_draw(31, n, self.length // 2, generator) for _ in range(2))
        redrawn = (_chance(n, 1, generator) < 0.5) & (_chance(n, self.length // 2, generator) < 0.5)
        return self.label(_joined(31, half, other.where(redrawn, half.flip(1)), 32))

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        values = tokens[:, 1 : self.length + 1]
        answers = (values == values.flip(1)).all(1, keepdim=True).long()
        return scored_only(
            _answering(_joined(31, values, 32), answers, self.length + 1), (values < 31).all(1)
        )


class Addition(Task):
    length: int = 4
    vocab, n_classes = _names(10, "+", "="), 10

    def draw(self, n: int, generator: Generator) -> Batch:
        return self._sum(*_draw(5000, n, 2, generator).split(1, 1))

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        digits = torch.stack([tokens[:, :4], tokens[:, 5:9]], 1)
        numbers = (digits * 10 ** torch.arange(3, -1, -1, device=tokens.device)).sum(-1)
        allowed = (digits < 10).flatten(1).all(1) & (numbers < 5000).all(1)
        return scored_only(self._sum(*numbers.split(1, 1)), allowed)

    def _sum(self, a: Tensor, b: Tensor) -> Batch:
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
        sizes = (self.length - _draw(50, n, 1, generator)).clamp(min=1)
        if self.operation == "copy":
            return self._prompted(_chance(n, 150, generator).argsort(1)[:, : self.length], sizes)
        sizes, longest = (sizes // self._strings).clamp(min=1), self.length // self._strings
        # The number of zeros is uniform, and a tie is skipped.
        zeros = (_chance(n, self._strings, generator) * (sizes + sizes % 2)).long()
        zeros += (sizes % 2 == 0) & (zeros >= sizes // 2)
        unused = torch.arange(longest, device=sizes.device) >= sizes
        order = _chance(n, longest * self._strings, generator).view(n, longest, -1) + unused[..., None]
        bits = order.argsort(1).argsort(1) >= zeros[:, None]
        return self._prompted(bits.flatten(1).long(), sizes * self._strings)

    def label(self, tokens: Tensor, mask: Tensor | None = None) -> Batch:
        """Reads the symbols between BOS and SEP, and writes the answer anew."""
        is_symbol = (tokens[:, 1:] < len(self.vocab) - 3).cummin(1).values
        return self._prompted(tokens[:, 1:], is_symbol.sum(1, keepdim=True))

    def shifts(self) -> dict[str, Task]:
        return {f"up to {length}": self.vary(length=length) for length in (100, 150)}

    @property
    def _strings(self) -> int:
        return 3 if self.operation == "interleaved" else 1

    def _prompted(self, symbols: Tensor, sizes: Tensor) -> Batch:
        bos, longest, strings = len(self.vocab) - 3, max(self.length, int(sizes.max())), self._strings
        symbols = pad(symbols, (0, longest - symbols.shape[1]))
        place = torch.arange(longest, device=sizes.device)
        used = place < sizes
        if self.operation == "copy":
            answer, answers = symbols, sizes
            allowed = (symbols.where(used, -1 - place).sort().values.diff() != 0).all(1)
        else:
            lead = torch.stack([((2 * symbols - 1) * used)[:, n::strings].sum(1) for n in range(strings)], 1)
            answer, answers = (lead > 0).long(), torch.full_like(sizes, strings)
            allowed = (lead != 0).all(1) & (sizes[:, 0] % strings == 0)
        place = torch.arange(3 + longest + answer.shape[1], device=sizes.device)
        written = answer.gather(1, (place - sizes - 2).clamp(0, answer.shape[1] - 1))
        prompt = pad(pad(symbols, (1, 0), value=bos), (0, 2 + answer.shape[1]))
        mask = place < 2 + sizes + answers
        whole = prompt.where(place <= sizes, written.where(place > sizes + 1, bos + 1)) * mask
        targets = whole[:, 1:].where(mask[:, 1:] & (place[:-1] > sizes), UNSCORED)
        return scored_only(Batch(whole[:, :-1].contiguous(), targets, mask=mask[:, :-1]), allowed)
