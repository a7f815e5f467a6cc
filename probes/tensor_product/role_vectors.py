"""The ways to make role vectors from learned parameters: a free table, or powers of a matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Parameters = dict[str, Tensor]
_RANDOM_STARTS = 2


@dataclass(frozen=True)
class PairMeans:
    """A row for each filler or role, from the mean vectors of its pairs, and how often it occurs."""

    rows: Float[Tensor, "symbol k"]
    counts: Float[Tensor, " symbol"]

    def leading(self, width: int) -> Float[Tensor, "symbol width"]:
        """Orthonormal directions among the symbols, along which their rows differ most."""
        trust = self.counts.clamp(min=1).sqrt()[:, None]
        rows = torch.nn.functional.pad(self.rows * trust, (0, max(0, width - self.rows.shape[1])))
        return torch.linalg.qr(torch.linalg.svd(rows, full_matrices=False).U[:, :width] / trust).Q


class RoleVectors(ABC):
    """Vectors for the given roles. `width` is capped at `full_width`, beyond which it would add nothing."""

    tolerance = 2e-4
    """The search ends when a step lowers the error by less than this share."""

    def __init__(self, roles: Sequence[Any], width: int) -> None:
        self.roles = roles
        self.width = min(width, self.full_width)

    @property
    @abstractmethod
    def full_width(self) -> int:
        """The width at which `unconstrained` exists."""

    @abstractmethod
    def unconstrained(self) -> Parameters:
        """Parameters of full width, which can express whatever any others can, and so need no search."""

    @abstractmethod
    def starts(self, sketch: PairMeans, generator: torch.Generator) -> Iterator[Parameters]:
        """Where to start searching."""

    @abstractmethod
    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        """Every role's vector."""


class FreeVectors(RoleVectors):
    """A free vector for each role."""

    @property
    def full_width(self) -> int:
        return len(self.roles)

    def unconstrained(self) -> Parameters:
        return {"table": _eye(self.width)}

    def starts(self, sketch: PairMeans, generator: torch.Generator) -> Iterator[Parameters]:
        yield {"table": sketch.leading(self.width)}

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        return parameters["table"]


class _Powers(RoleVectors):
    """Roles that come from applying matrices again and again. The search has local minima, so it restarts."""

    # The search crosses long plateaus, too.
    tolerance = 1e-5

    @property
    def places(self) -> Tensor:
        return torch.tensor(self.roles)

    @property
    def full_width(self) -> int:
        return int(self.places.max()) + 1

    def starts(self, sketch: PairMeans, generator: torch.Generator) -> Iterator[Parameters]:
        yield self.estimate(sketch)
        for _ in range(_RANDOM_STARTS):
            drawn = {
                name: torch.randn(full.shape, generator=generator, dtype=torch.float64)
                for name, full in self.unconstrained().items()
            }
            # Powers of a rotation neither vanish nor blow up.
            yield {
                name: torch.nn.init.orthogonal_(x, generator=generator) if x.ndim == 2 else x
                for name, x in drawn.items()
            }

    @abstractmethod
    def estimate(self, sketch: PairMeans) -> Parameters:
        """Parameters that roughly agree with the sketch."""

    def runs(self, sketch: PairMeans, axis: int, size: int) -> Float[Tensor, "run size k"]:
        """The rows of every `size` roles in a line along one axis, scaled by how well the rarest is known."""
        places = self.places.reshape(len(self.roles), -1)
        number = {tuple(place): row for row, place in enumerate(places.tolist())}
        lines = places[:, None] + torch.arange(size)[:, None] * (torch.arange(places.shape[1]) == axis)
        found = torch.tensor([[number.get(tuple(place), -1) for place in line] for line in lines.tolist()])
        whole = found[(found >= 0).all(1)]
        return sketch.rows[whole] * sketch.counts[whole].amin(1).sqrt()[:, None, None]

    def recurrence(self, sketch: PairMeans, axis: int) -> Float[Tensor, "d d"]:
        """Prony's method: the companion matrix of the recurrence that the rows follow along an axis."""
        runs = self.runs(sketch, axis, self.width + 1).mT.flatten(0, 1)
        step = _shift(self.width)
        step[:, -1] = torch.linalg.pinv(runs[:, :-1]) @ runs[:, -1]
        return step

    def powers(self, matrix: Float[Tensor, "d d"], exponents: Tensor) -> Float[Tensor, "role d d"]:
        powers = [_eye(self.width)]
        for _ in range(int(exponents.max())):
            powers.append(matrix @ powers[-1])
        return torch.stack(powers)[exponents]


class Recursive(_Powers):
    """The role k places from one end is stepᵏ · first."""

    def unconstrained(self) -> Parameters:
        return {"step": _shift(self.width), "first": _eye(self.width)[0]}

    def estimate(self, sketch: PairMeans) -> Parameters:
        return self.unconstrained() | {"step": self.recurrence(sketch, 0)}

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        return self.powers(parameters["step"], self.places) @ parameters["first"]


class Summed(_Powers):
    """The role a places from the start and b from the end is Lᵃ v + Rᵇ w."""

    @property
    def full_width(self) -> int:
        return 2 * super().full_width

    def unconstrained(self) -> Parameters:
        step, basis = _shift(self.width), _eye(self.width)
        return {"L": step, "R": step, "v": basis[0], "w": basis[self.width // 2]}

    def estimate(self, sketch: PairMeans) -> Parameters:
        # The difference between neighbours along one axis, Lᵃ (L − 1) v, is free of the other's term.
        narrow, found = PairMeans(sketch.leading(self.width), sketch.counts), {}
        for axis, (matrix, vector) in enumerate((("L", "v"), ("R", "w"))):
            changes = self.runs(narrow, axis, 3).diff(dim=1)
            found[matrix] = (torch.linalg.pinv(changes[:, 0]) @ changes[:, 1]).T
            powers = self.powers(found[matrix], self.places[:, axis])
            found[vector] = torch.linalg.pinv(powers.flatten(0, 1)) @ narrow.rows.flatten()
        return found

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        a, b = self.places.T
        return (
            self.powers(parameters["L"], a) @ parameters["v"]
            + self.powers(parameters["R"], b) @ parameters["w"]
        )


class Multiplied(_Powers):
    """The role a places from the start and b from the end is the square matrix Lᵃ u Rᵇ, flattened."""

    def unconstrained(self) -> Parameters:
        step, first = _shift(self.width), _eye(self.width)[0]
        return {"L": step, "R": step.T, "u": first.outer(first)}

    def estimate(self, sketch: PairMeans) -> Parameters:
        return self.unconstrained() | {"L": self.recurrence(sketch, 0), "R": self.recurrence(sketch, 1).T}

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        a, b = self.places.T
        left, right = self.powers(parameters["L"], a), self.powers(parameters["R"], b)
        return (left @ parameters["u"] @ right).flatten(1)


def _eye(width: int) -> Float[Tensor, "d d"]:
    return torch.eye(width, dtype=torch.float64)


def _shift(width: int) -> Float[Tensor, "d d"]:
    return _eye(width).roll(1, 0)
