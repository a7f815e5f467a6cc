"""Affine functions of named quantities: the expressions in which hand-set weights are written."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Source:
    """A run of coordinates in a model: of the stream, the one-hot token or position, a head or an MLP."""

    kind: Literal["stream", "token", "position", "head", "mlp"]
    start: int
    size: int
    layer: int = 0
    head: int = 0

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)


def as_float(values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu")


@dataclass(frozen=True, eq=False)
class Affine:
    """A vector that is affine in some sources. Use `+`, `-`, `*` by numbers, `@` by a matrix, and `[...]`.

    A vector of width one broadcasts, as in torch.
    """

    terms: dict[Source, Float[Tensor, "_size width"]]
    bias: Float[Tensor, " width"]

    # Makes `array * affine` call our operator, instead of numpy treating us as a sequence.
    __array_ufunc__ = None

    @staticmethod
    def of(source: Source) -> "Affine":
        return Affine({source: torch.eye(source.size, dtype=torch.float64)}, as_float([0] * source.size))

    @property
    def width(self) -> int:
        return len(self.bias)

    def __add__(self, other: Any) -> "Affine":
        other = constant(other)
        bias = self.bias + other.bias
        terms = {source: matrix.expand(-1, len(bias)) for source, matrix in self.terms.items()}
        for source, matrix in other.terms.items():
            terms[source] = terms[source] + matrix if source in terms else matrix.expand(-1, len(bias))
        return Affine(terms, bias)

    def __mul__(self, factor: Any) -> "Affine":
        factor = as_float(factor)
        return Affine({source: matrix * factor for source, matrix in self.terms.items()}, self.bias * factor)

    def __matmul__(self, matrix: Any) -> "Affine":
        matrix = as_float(matrix).reshape(self.width, -1)
        return Affine({source: term @ matrix for source, term in self.terms.items()}, self.bias @ matrix)

    def __getitem__(self, index: Any) -> "Affine":
        index = [index] if isinstance(index, int) else index
        return Affine({source: matrix[:, index] for source, matrix in self.terms.items()}, self.bias[index])

    def __neg__(self) -> "Affine":
        return self * -1

    def __sub__(self, other: Any) -> "Affine":
        return self + -constant(other)

    def __rsub__(self, other: Any) -> "Affine":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def sum(self) -> "Affine":
        return self @ torch.ones(self.width)


def constant(values: Any) -> Affine:
    """Numbers as an `Affine`. One that is an `Affine` already passes through."""
    return values if isinstance(values, Affine) else Affine({}, as_float(values).reshape(-1))


def concat(*parts: Any) -> Affine:
    """Affine vectors and numbers, end to end."""
    vectors = [constant(part) for part in parts]
    bias = torch.cat([vector.bias for vector in vectors])
    terms: dict[Source, Tensor] = {}
    start = 0
    for vector in vectors:
        for source, matrix in vector.terms.items():
            if source not in terms:
                terms[source] = bias.new_zeros(source.size, len(bias))
            terms[source][:, start : start + vector.width] = matrix
        start += vector.width
    return Affine(terms, bias)
