"""The ways to make role vectors from learned parameters: a free table, or powers of a matrix."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Parameters = dict[str, Tensor]
_RESTARTS = 3


class RoleVectors(ABC):
    """Vectors for the given roles. `width` is capped at `full_width`, beyond which it would add nothing."""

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
    def starts(self, guess: Float[Tensor, "role width"], generator: torch.Generator) -> Iterator[Parameters]:
        """Where to start searching. `guess` holds the leading directions among the roles."""

    @abstractmethod
    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        """Every role's vector."""


class Table(RoleVectors):
    """A free vector for each role."""

    @property
    def full_width(self) -> int:
        return len(self.roles)

    def unconstrained(self) -> Parameters:
        return {"table": _eye(self.width)}

    def starts(self, guess: Float[Tensor, "role width"], generator: torch.Generator) -> Iterator[Parameters]:
        yield {"table": guess}

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        return parameters["table"]


class _Powers(RoleVectors):
    """Roles that come from applying matrices again and again. The search has local minima, so it restarts."""

    @property
    def places(self) -> Tensor:
        return torch.tensor(self.roles)

    @property
    def full_width(self) -> int:
        return int(self.places.max()) + 1

    def starts(self, guess: Float[Tensor, "role width"], generator: torch.Generator) -> Iterator[Parameters]:
        for _ in range(_RESTARTS):
            drawn = {
                name: torch.randn(full.shape, generator=generator, dtype=torch.float64)
                for name, full in self.unconstrained().items()
            }
            # Powers of a rotation neither vanish nor blow up.
            yield {name: torch.linalg.qr(x).Q if x.ndim == 2 else x for name, x in drawn.items()}

    def powers(self, matrix: Float[Tensor, "d d"], exponents: Tensor) -> Float[Tensor, "role d d"]:
        powers = [_eye(self.width)]
        for _ in range(int(exponents.max())):
            powers.append(matrix @ powers[-1])
        return torch.stack(powers)[exponents]


class Recursive(_Powers):
    """The role k places from one end is stepᵏ · first."""

    def unconstrained(self) -> Parameters:
        return {"step": _shift(self.width), "first": _eye(self.width)[0]}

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

    def __call__(self, parameters: Parameters) -> Float[Tensor, "role d_role"]:
        a, b = self.places.T
        return (self.powers(parameters["L"], a) @ parameters["u"] @ self.powers(parameters["R"], b)).flatten(
            1
        )


def _eye(width: int) -> Float[Tensor, "d d"]:
    return torch.eye(width, dtype=torch.float64)


def _shift(width: int) -> Float[Tensor, "d d"]:
    return _eye(width).roll(1, 0)
