"""Permutation groups that are small enough to list: their derived series, abelian factors and names.

Groups here often act on as many points as they have elements, where listing them is much faster than
the stabiliser chains of a computer algebra system. `b[a]` is a, then b.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from jaxtyping import Int

from workbench.automata.algebra.semigroup import closure, row_keys

Permutation = Int[np.ndarray, " point"]

# Each of these is the only perfect group of its order.
_PERFECT = {
    60: "A5",
    120: "SL(2,5)",
    168: "PSL(2,7)",
    360: "A6",
    504: "PSL(2,8)",
    660: "PSL(2,11)",
    2520: "A7",
}


def inverse(permutation: Permutation) -> Permutation:
    return permutation.argsort().astype(permutation.dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Group:
    """A group of permutations, with all its elements listed."""

    elements: Int[np.ndarray, "element point"]
    generators: Int[np.ndarray, "generator point"]

    @staticmethod
    def generated_by(permutations: Int[np.ndarray, "permutation point"]) -> "Group":
        listed = closure(permutations)
        return Group(listed.elements, listed.elements[listed.of_token[list(listed.generators)]])

    @property
    def order(self) -> int:
        return len(self.elements)

    @property
    def identity(self) -> Permutation:
        return np.arange(self.elements.shape[1], dtype=self.elements.dtype)

    def __repr__(self) -> str:
        return f"Group({self.name}, order {self.order:,})"

    @cached_property
    def derived(self) -> "Group":
        """The commutator subgroup: the normal closure of the generators' commutators."""
        wanted = [self.identity, *(b[a][inverse(a[b])] for a, b in combinations(self.generators, 2))]
        while True:
            group = Group.generated_by(np.array(wanted))
            members = set(row_keys(group.elements))
            conjugates = [g[h][inverse(g)] for h in group.generators for g in self.generators]
            if all(conjugate.tobytes() in members for conjugate in conjugates):
                return group
            wanted = [*group.generators, *conjugates]

    @property
    def series(self) -> list["Group"]:
        """The derived series, from the group itself down to where it stops."""
        return [self] if self.derived.order == self.order else [self, *self.derived.series]

    @property
    def solvable(self) -> bool:
        return self.series[-1].order == 1

    @cached_property
    def abelianisation(self) -> "AbelianFactor":
        """The quotient by the commutator subgroup, as a product of cyclic groups."""
        known, moduli = self.derived.elements, []
        kernel = set(row_keys(known))
        while len(known) < self.order:
            members = set(row_keys(known))
            exponent = math.lcm(*(_order_modulo(g, members) for g in self.generators))
            # An element of the largest order that meets the earlier factors trivially splits off a factor.
            # Generators are tried first, so that a token usually adds 1 to its counter.
            step = next(
                g
                for g in (*self.generators, *self.elements)
                if _order_modulo(g, members) == exponent == _order_modulo(g, kernel)
            )
            cosets = [known]
            for _ in range(exponent - 1):
                cosets.append(step[cosets[-1]])
            known = np.concatenate(cosets)
            moduli.append(exponent)
        return AbelianFactor(tuple(moduli), known, {key: row for row, key in enumerate(row_keys(known))})

    @cached_property
    def name(self) -> str:
        """Its usual name, where a few invariants settle that; otherwise its order."""
        orders = tuple(group.order for group in self.series)
        if self.derived.order == 1:
            return " × ".join(f"C{modulus}" for modulus in self.abelianisation.moduli) or "trivial"
        points = len({int(point) for g in self.generators for point in np.flatnonzero(g != self.identity)})
        if points <= 12 and math.factorial(points) in (self.order, 2 * self.order):
            return f"{'S' if math.factorial(points) == self.order else 'A'}{points}"
        if len(orders) == 1 and self.order in _PERFECT:
            return _PERFECT[self.order]
        squares = np.take_along_axis(self.elements, self.elements, 1)
        involutions = int((squares == self.identity).all(1).sum()) - 1
        small = {(6, 3, 3): "S3", (8, 2, 1): "Q8", (12, 4, 3): "A4", (24, 12, 9): "S4", (120, 60, 25): "S5"}
        small |= {(720, 360, 75): "S6", (5040, 2520, 231): "S7"}
        if name := small.get((self.order, self.derived.order, involutions)):
            return name
        half = self.order // 2
        if involutions == half + 1 - half % 2 and self._has_element_of_order(half):
            return f"D{self.order}"
        return f"a group of order {self.order:,}"

    def _has_element_of_order(self, order: int) -> bool:
        trivial = {self.identity.tobytes()}
        return any(_order_modulo(g, trivial) == order for g in self.elements)

    def obstacle(self) -> str:
        """Why a group that is not solvable is not."""
        core = self.series[-1]
        if core.order == self.order:
            return f"{self._titled()}, which is its own commutator subgroup"
        return f"{self._titled()}, whose derived series stops at {core._titled()}"

    def _titled(self) -> str:
        return self.name if self.name.startswith("a group") else f"{self.name} (order {self.order:,})"


@dataclass(frozen=True, eq=False)
class AbelianFactor:
    """Coordinates on a group modulo its commutator subgroup, in which multiplication is addition."""

    moduli: tuple[int, ...]
    elements: Int[np.ndarray, "element point"]
    """The group, coset by coset, with the first coordinate changing fastest."""
    rows: dict[bytes, int]

    def coordinates(self, element: Permutation) -> tuple[int, ...]:
        coset = self.rows[element.tobytes()] // self._coset_size
        return tuple(int(digit) for digit in np.unravel_index(coset, self.moduli, order="F"))

    def representative(self, coordinates: tuple[int, ...]) -> Permutation:
        coset = np.ravel_multi_index(coordinates, self.moduli, mode="wrap", order="F")
        return np.asarray(self.elements[coset * self._coset_size])

    @property
    def _coset_size(self) -> int:
        return len(self.elements) // math.prod(self.moduli)


def _order_modulo(element: Permutation, subgroup: Container[bytes]) -> int:
    power, order = element, 1
    while power.tobytes() not in subgroup:
        power, order = element[power], order + 1
    return order
