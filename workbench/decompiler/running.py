"""Run a program on a batch, computing each line only where it is needed and only if it has changed."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property, reduce
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from workbench.decompiler.code import DISTANCE, INDICES, LOGITS, ONE, TOKENS, Code, Line, Term
from workbench.models.layers import ACTIVATIONS
from workbench.models.positions import rotate

# Work is counted in seconds of a typical core, and never timed, so that a seed fixes the result.
_PER_CALL, _PER_ENTRY, _PER_PRODUCT = 2e-5, 5e-10, 3e-11


@dataclass(frozen=True, eq=False)
class Inputs:
    """Sequences padded on the right. `asked` holds the positions, or prompts, whose answers are wanted."""

    tokens: Int[Tensor, "batch pos"]
    real: Bool[Tensor, "batch pos"]
    asked: Int[Tensor, "batch out"]
    scored: Bool[Tensor, "batch out"]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """These rows, without the padding that all of them have."""
        parts = {field.name: getattr(self, field.name)[rows] for field in fields(self)}
        width, outputs = (max(1, int(parts[name].any(0).sum())) for name in ("real", "scored"))
        return type(self)(
            **{n: x[:, : width if n in ("tokens", "real") else outputs] for n, x in parts.items()}
        )


@dataclass
class Meter:
    work: float = 0.0


class Execution:
    """The variables of a program on some inputs. It borrows what an earlier run on them has in common."""

    def __init__(
        self, code: Code, inputs: Inputs, meter: Meter | None = None, earlier: "Execution | None" = None
    ) -> None:
        self.code, self.inputs, self.meter = code, inputs, meter or Meter()
        self.dtype = code.lines[LOGITS].terms[0].table.dtype
        self.meter.work += _PER_CALL * len(code.lines)
        self.known: dict[tuple[str, bool], Tensor] = {}
        self._means: dict[tuple[str, bool], Tensor] = {}
        if earlier is not None:
            same = set(code.sizes)
            for name, line in code.lines.items():
                if earlier.code.lines.get(name) is line and same.issuperset(line.reads):
                    same.add(name)
            self.known = {key: x for key, x in earlier.known.items() if key[0] in same}
            self._means = {key: x for key, x in earlier._means.items() if key[0] in same}

    @cached_property
    def logits(self) -> Float[Tensor, "batch out classes"]:
        return self.value(LOGITS, False).expand(*self.inputs.asked.shape, -1)

    def value(self, name: str, everywhere: bool) -> Float[Tensor, "#batch #pos axis"]:
        """A variable at every position, or at those that are asked for."""
        if (name, everywhere) not in self.known:
            line = self.code.lines.get(name)
            if line is None:
                found = self._input(name, everywhere)
            elif not everywhere and name in self.code.everywhere:
                whole = self.value(name, True).expand(*self.inputs.tokens.shape, -1)
                found = whole[torch.arange(len(whole))[:, None], self.inputs.asked]
            else:
                found = self._line(line, everywhere)
            self.known[name, everywhere] = self._counted(found, passes=2)
        return self.known[name, everywhere]

    def used(self, everywhere: bool) -> Bool[Tensor, "batch pos"]:
        return self.inputs.real if everywhere else self.inputs.scored

    def rows(self, name: str, everywhere: bool) -> Float[Tensor, "row axis"]:
        used = self.used(everywhere)
        return self._counted(self.value(name, everywhere).expand(*used.shape, -1)[used], passes=3)

    def mean(self, name: str, everywhere: bool) -> Float[Tensor, " axis"]:
        if (name, everywhere) not in self._means:
            self._means[name, everywhere] = self.rows(name, everywhere).mean(0)
        return self._means[name, everywhere]

    def in_sight(self, line: Line, everywhere: bool) -> Bool[Tensor, "#batch #query key"]:
        distance, real = self._distance(everywhere), self.inputs.real[:, None]
        if line.causal:
            # Padding is on the right, where no real token looks.
            return (distance >= 0) & (distance < line.window) if line.window else distance >= 0
        # Padding sees itself, so that no row of the softmax is empty.
        return (real & (distance.abs() < line.window)) | (distance == 0) if line.window else real

    def evenly(self, select: str, everywhere: bool) -> Float[Tensor, "#batch #query key"]:
        """A select's weights if all its scores were equal."""
        seen = self.in_sight(self.code.lines[select], everywhere).to(self.dtype)
        return seen / seen.sum(-1, keepdim=True)

    def total(self, line: Line, everywhere: bool) -> Float[Tensor, "#batch #pos axis"]:
        return _sum(self._times(self.value(term.reads[0], everywhere), term.table) for term in line.terms)

    def _places(self, everywhere: bool) -> Int[Tensor, "#batch pos"]:
        return torch.arange(self.inputs.tokens.shape[1])[None] if everywhere else self.inputs.asked

    def _distance(self, everywhere: bool) -> Int[Tensor, "#batch query key"]:
        return self._places(everywhere)[..., None] - self._places(True)

    def _input(self, name: str, everywhere: bool) -> Tensor:
        if name == ONE:
            return torch.ones(1, 1, 1, dtype=self.dtype)
        tokens, numbers = self.inputs.tokens, self._places(everywhere)
        if name == TOKENS:
            numbers = tokens if everywhere else tokens.gather(1, numbers)
        # Positions past the batch's last are left out, and `_times` skips their rows of a table.
        return torch.eye(tokens.shape[1] if name == INDICES else self.code.sizes[name], dtype=self.dtype)[
            numbers
        ]

    def _line(self, line: Line, everywhere: bool) -> Tensor:
        if line.kind == "divide":
            return self.value(line.operands[0], everywhere) / self.value(line.operands[1], everywhere)
        if line.kind == "aggregate":
            pattern, values = self.value(line.operands[0], everywhere), self.value(line.operands[1], True)
            values = values.expand(-1, pattern.shape[2], -1)
            return self._counted(pattern @ values, inner=pattern.shape[2] * max(1, 32 // values.shape[2]))
        if line.kind == "select":
            return self._counted(self._pattern(line, everywhere), passes=3)
        if line.kind == "lookup":
            places, (counted, answers) = self._places(everywhere), line.terms
            shares = self._times(self.value(counted.reads[0], everywhere), counted.table)[..., 0]
            return line.after[answers.table[places, (shares * (places + 1)).round().long()].long()]
        x = self.total(line, everywhere)
        if line.kind == "map":
            return self._times(self._counted(ACTIVATIONS[self.code.activation](x), passes=2), line.after)
        if line.kind == "scale":
            return (x.square().mean(-1, keepdim=True) + line.after).sqrt()
        if line.kind == "threshold":
            return ((line.after[0] <= x) & (x < line.after[1])).to(self.dtype)
        return x

    def _pattern(self, line: Line, everywhere: bool) -> Tensor:
        seen, scores = self.in_sight(line, everywhere), self._scores(line, everywhere)
        if line.is_hard:
            chosen = (seen & (scores > 0.5)).to(self.dtype)
            return chosen / chosen.sum(-1, keepdim=True).clamp(min=1)
        return (scores + torch.where(seen, 0, -torch.inf)).softmax(-1)

    def _scores(self, line: Line, everywhere: bool) -> Tensor:
        by_key: dict[str, list[Term]] = {}
        for term in line.terms:
            by_key.setdefault(term.reads[0], []).append(term)
        parts = []
        for key, terms in by_key.items():
            if key == DISTANCE:
                parts.append(terms[0].table[self._distance(everywhere) + self.code.sizes[DISTANCE] // 2])
                continue
            keys = self.value(key, True)
            asks = [
                self._times(self.value(t.reads[1], everywhere), t.table[: keys.shape[2]].T) for t in terms
            ]
            queries = _sum(asks)
            if line.rotary:
                queries, keys = self._rotated(queries, everywhere), self._rotated(keys, True)
            parts.append(self._counted(queries @ keys.mT, inner=keys.shape[2]))
        return _sum(parts) if parts else torch.zeros(1, 1, 1, dtype=self.dtype)

    def _rotated(self, x: Tensor, everywhere: bool) -> Tensor:
        places, width = self._places(everywhere), x.shape[2]
        units = (
            torch.eye(2, dtype=self.dtype)[0].repeat(width // 2).expand(1, self.inputs.real.shape[1], 1, -1)
        )
        turns = torch.view_as_complex(rotate(units, 0)[0, :, 0].unflatten(-1, (-1, 2)))[places]
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2)

    def _times(self, x: Tensor, table: Tensor) -> Tensor:
        return self._counted(x @ table[: x.shape[-1]], passes=2, inner=x.shape[-1])

    def _counted(self, x: Tensor, passes: int = 1, inner: int = 0) -> Tensor:
        work = _PER_CALL + x.numel() * x.element_size() / 4 * (passes * _PER_ENTRY + inner * _PER_PRODUCT)
        self.meter.work += work * (3 if x.requires_grad else 1)
        return x


def _sum(parts: Iterable[Tensor]) -> Tensor:
    """Of tensors that nothing else holds, so that one of them can take the result."""
    return reduce(lambda total, x: total.add_(x) if total.shape == x.shape else total + x, parts)


def widened_to(x: Tensor, size: int) -> Tensor:
    """With zeros for the positions that a batch did not reach."""
    return pad(x, (0, size - x.shape[-1]))
