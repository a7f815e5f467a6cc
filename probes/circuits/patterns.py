"""Ideal attention patterns, and how far a real one matches them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

Pattern = Float[Tensor, "batch query key"]
Cells = Bool[Tensor, "batch query key"]
Queries = Bool[Tensor, "batch query"]
# A head that leaves less than this off the first token matches no rule well.
_LEAST_AWAKE = 0.2


class Ideal(NamedTuple):
    """A pattern, and the queries at which it says anything."""

    pattern: Pattern
    speaks: Queries

    def in_place_of(self, real: Pattern) -> Pattern:
        return self.pattern.to(real).where(self.speaks[..., None], real)


@dataclass(frozen=True, eq=False)
class Attending:
    """One head's attention on some sequences, and the `queries` whose attention can reach an answer."""

    pattern: Pattern
    tokens: Int[Tensor, "batch pos"]
    real: Bool[Tensor, "batch pos"]
    queries: Queries

    @cached_property
    def place(self) -> Int[Tensor, "batch 1 key"]:
        return (self.real.cumsum(1) - 1)[:, None]

    @cached_property
    def visible(self) -> Cells:
        cells = self.real[:, None] & self.real[..., None]
        return cells & ((self.pattern * cells).triu(1).any() | (self.place <= self.place.mT))

    @cached_property
    def first(self) -> Cells:
        """Many heads rest on the first token, whatever else they do."""
        return self.visible & (self.place == 0)

    @property
    def back(self) -> Int[Tensor, "batch query key"]:
        return self.place.mT - self.place

    @property
    def off_centre(self) -> Int[Tensor, "batch query key"]:
        """0 where the key is the query's mirror image in the sequence."""
        return self.place.mT + self.place + 1 - self.real.sum(1)[:, None, None]

    @property
    def same(self) -> Cells:
        return self.tokens[:, None] == self.tokens[..., None]

    def commonest(self, codes: Int[Tensor, "#batch #query key"], among: Cells | bool = True) -> int:
        """The code whose cells hold the most attention beyond an even share."""
        cells = self.visible & self.queries[..., None] & among
        excess = (self.pattern - 1 / self.visible.sum(2, keepdim=True).clamp(min=1)).where(
            cells & ~self.first, 0
        )
        codes, lowest = codes.expand_as(cells).flatten().cpu(), int(codes.min())
        return int((codes - lowest).bincount(excess.flatten().cpu()).argmax()) + lowest

    def evenly(self, selected: Cells, rest: float = 0.0) -> Ideal:
        """Even attention on the selected keys, where the first token weighs `rest` times as much as one."""
        selected = selected & self.visible
        weights = selected.to(self.pattern).masked_fill(self.first & ~selected, rest)
        return Ideal(weights / weights.sum(2, keepdim=True).clamp(min=1e-30), selected.any(2))

    def rest(self, selected: Cells) -> float:
        """The first token's weight in the real pattern, beside that of a selected key."""
        others = selected & self.visible & (self.queries & ~(selected & self.first).any(2))[..., None]
        each = (self.pattern * others).sum(2) / others.sum(2).clamp(min=1)
        return float((self.pattern * self.first).sum(2)[others.any(2)].sum() / each.sum().clamp(min=1e-9))

    def match(self, ideal: Ideal) -> Float[Tensor, ""]:
        """The share of attention that lies where the ideal puts it, with the first token set aside."""
        cells = self.visible & ~self.first & (ideal.speaks & self.queries)[..., None]
        real, wanted = self.pattern * cells, ideal.pattern * cells
        counted = wanted.any(2, keepdim=True)
        wanted = wanted * real.sum(2, keepdim=True) / wanted.sum(2, keepdim=True).clamp(min=1e-30)
        return torch.minimum(real, wanted).sum() / (real * counted).sum().maximum(
            _LEAST_AWAKE * counted.sum() + 1e-6
        )


class IdealPattern(NamedTuple):
    role: str
    detail: str
    keys: Callable[[Attending], Cells]
    by_position: bool = False


def rules(seen: Attending) -> Iterator[IdealPattern]:
    """Each role, with the distance, centre or token that suits this head best. The plainest come first."""
    back, centre = seen.commonest(seen.back), seen.commonest(seen.off_centre, seen.back != 0)
    token = seen.commonest(seen.tokens[:, None])

    def mirror_or_self(x: Attending) -> Cells:
        mirror = (x.off_centre == centre) & x.visible
        return torch.where((mirror & ~x.same).any(2, keepdim=True), x.back == 0, mirror)

    yield IdealPattern("uniform mean", "", lambda x: ~x.first, True)
    distance = f"{abs(back)} {'ahead' if back < 0 else 'back'}" if back else "itself"
    yield IdealPattern(
        *(("previous token", "") if back == 1 else ("fixed offset", distance)), lambda x: x.back == back, True
    )
    yield IdealPattern("mirror", "", lambda x: x.off_centre == centre, True)
    yield IdealPattern("mirror", "if the tokens are equal, else itself", mirror_or_self)
    yield IdealPattern("attends to one token", f"token {token}", lambda x: x.tokens[:, None] == token)
    yield IdealPattern("duplicate token", "", lambda x: x.same & (x.back != 0))
    yield IdealPattern("duplicate token", "itself included", lambda x: x.same)
    yield IdealPattern("induction", "", lambda x: (x.same & (x.back != 0)).roll(1, 2) & (x.place > 0))
