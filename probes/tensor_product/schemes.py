"""Role schemes: the role that each item of a sequence takes, and how the roles' vectors are made."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from probes.tensor_product.role_vectors import FreeVectors, Multiplied, Recursive, RoleVectors, Summed
from probes.tensor_product.sequences import ABSENT, Numbered, Symbols, numbered

RoleFunction = Callable[[list[Any]], Sequence[Hashable]]
Roles = str | RoleFunction | Symbols
"""A scheme's name, a function from one sequence to its roles, or the roles themselves."""


@dataclass(frozen=True)
class Scheme:
    """`assign` is None where the roles are given with the sequences."""

    name: str
    assign: Callable[[Numbered], Numbered] | None
    vectors: type[RoleVectors] = FreeVectors

    def roles(self, fillers: Numbered, given: Numbered | None) -> Numbered:
        if given is not None:
            return given
        if self.assign is None:
            raise ValueError("this fit was given its roles, so give these sequences' too, as roles=...")
        return self.assign(fillers)


def _from_start(fillers: Numbered) -> Int[Tensor, "batch pos"]:
    return (fillers.present.cumsum(1) - 1).clamp(min=0)


def _from_end(fillers: Numbered) -> Int[Tensor, "batch pos"]:
    return fillers.present.sum(1, keepdim=True) - fillers.present.cumsum(1)


def _left_to_right(fillers: Numbered) -> Numbered:
    return Numbered(_from_start(fillers), tuple(range(fillers.ids.shape[1]))).only(fillers.present)


def _right_to_left(fillers: Numbered) -> Numbered:
    return Numbered(_from_end(fillers), tuple(range(fillers.ids.shape[1] + 1))).only(fillers.present)


def _pairs(first: Tensor, second: Tensor, names: Sequence[Any], fillers: Numbered) -> Numbered:
    codes, ids = (first * len(names) + second).unique(return_inverse=True)
    pairs = tuple((names[code // len(names)], names[code % len(names)]) for code in codes.tolist())
    return Numbered(ids, pairs).only(fillers.present)


def _bidirectional(fillers: Numbered) -> Numbered:
    return _pairs(_from_start(fillers), _from_end(fillers), range(fillers.ids.shape[1] + 1), fillers)


def _wickel(fillers: Numbered) -> Numbered:
    """The fillers on either side, with None at the ends."""
    gaps_last = (~fillers.present).argsort(dim=1, stable=True)
    packed = torch.nn.functional.pad(fillers.ids.gather(1, gaps_last) + 1, (1, 1))
    place = _from_start(fillers)
    return _pairs(packed.gather(1, place), packed.gather(1, place + 2), (None, *fillers.names), fillers)


def _bag_of_words(fillers: Numbered) -> Numbered:
    return Numbered(torch.zeros_like(fillers.ids), (0,)).only(fillers.present)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("left-to-right", _left_to_right),
        Scheme("right-to-left", _right_to_left),
        Scheme("bidirectional", _bidirectional),
        Scheme("wickel", _wickel),
        Scheme("bag-of-words", _bag_of_words),
        Scheme("recursive-left-to-right", _left_to_right, Recursive),
        Scheme("recursive-right-to-left", _right_to_left, Recursive),
        Scheme("summed", _bidirectional, Summed),
        Scheme("multiplied", _bidirectional, Multiplied),
    )
}


def scheme_for(roles: Roles, name: str | None = None) -> Scheme:
    if isinstance(roles, str):
        key = "-".join(roles.lower().replace("_", " ").split())
        if key not in SCHEMES:
            raise ValueError(f"unknown role scheme {roles!r}; choose from: {', '.join(SCHEMES)}")
        return Scheme(name or key, SCHEMES[key].assign, SCHEMES[key].vectors)
    if callable(roles):
        return Scheme(name or getattr(roles, "__name__", "function"), _by_function(roles))
    return Scheme(name or "given", None)


def _by_function(function: RoleFunction) -> Callable[[Numbered], Numbered]:
    def assign(fillers: Numbered) -> Numbered:
        rows = []
        for sequence in fillers.lists():
            roles = function(sequence)
            rows.append(roles.tolist() if isinstance(roles, Tensor | np.ndarray) else list(roles))
            if len(rows[-1]) != len(sequence):
                raise ValueError(f"the role function gave {len(rows[-1])} roles for {len(sequence)} fillers")
        packed, ids = numbered(rows, "role"), torch.full_like(fillers.ids, ABSENT)
        ids[fillers.present] = packed.ids[packed.present]
        return Numbered(ids, packed.names)

    return assign


def given_roles(roles: Symbols, fillers: Numbered) -> Numbered:
    """Roles that come with the sequences. An item whose role is -100 is left out."""
    given = numbered(roles, "role")
    if given.ids.shape != fillers.ids.shape:
        raise ValueError(
            f"the roles have shape {list(given.ids.shape)}, and the fillers {list(fillers.ids.shape)}"
        )
    if (
        not isinstance(roles, Tensor | np.ndarray)
        and (short := (fillers.present & ~given.present).any(1)).any()
    ):
        raise ValueError(f"sequence {int(short.nonzero()[0])} has fewer roles than fillers")
    return given.only(fillers.present)
